"""`subagents send`."""

from typing import Annotated

from cyclopts import Parameter

from subagents.cli.app import load_app
from subagents.cli.exits import OK, WAITING
from subagents.cli.flags import AppFlag, ConfigFlag, DetachFlag, JsonFlag
from subagents.cli.follow_ups import FollowUp
from subagents.cli.output.terminal import json_line, say
from subagents.cli.places import ANYWHERE, PlaceFlags, Target, resolve, tell_how_to_go_on
from subagents.client.handles.run import Run
from subagents.client.handles.supervisor import Supervisor
from subagents.client.requests import Steer


def send(
    target: Target,
    message: Annotated[str, Parameter(help="The next message in the run's session.")],
    /,
    *,
    detach: DetachFlag = False,
    config: ConfigFlag = None,
    app: AppFlag = None,
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> int:
    follow_up = FollowUp(load_app(app), config, detach, json)

    async def start(supervisor: Supervisor) -> Run:
        return await (await supervisor.get_run(latest.run_id)).send(message)

    with follow_up.open_places(where) as places:
        [found] = resolve(places, [target], prefer=False)
        place, latest = found.place, found.place.latest_in_session(found.run)
        if place.is_live or latest.status.ended:
            return follow_up.start_and_print(place, start)
        place.call(Steer(latest.run_id, message))
        say(json_line(latest) if json else latest.run_id)
        tell_how_to_go_on(place)
        return OK if detach else WAITING

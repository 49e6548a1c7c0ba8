"""`subagents retry`."""

from typing import Annotated

from cyclopts import Parameter

from subagents.cli.app import load_app
from subagents.cli.flags import AppFlag, ConfigFlag, DetachFlag, JsonFlag, OutFlag
from subagents.cli.follow_ups import FollowUp
from subagents.cli.output.results_file import check_for_group
from subagents.cli.places import ANYWHERE, PlaceFlags, resolve_group
from subagents.client.handles.group import Group
from subagents.client.handles.supervisor import Supervisor
from subagents.errors import InvalidRequest


def retry(
    group: Annotated[str, Parameter(help="A group's id or its start, a label or `last`.")] = "last",
    /,
    *,
    total_usd: Annotated[
        float | None, Parameter(help="A new cap on the cost of the group and all its retries.")
    ] = None,
    out: OutFlag = None,
    detach: DetachFlag = False,
    config: ConfigFlag = None,
    app: AppFlag = None,
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> int:
    if out and detach:
        raise InvalidRequest(
            "--out can't be used with --detach; use `subagents result --out` later"
        )
    follow_up = FollowUp(load_app(app), config, detach, json)

    async def start(supervisor: Supervisor) -> Group:
        return await (await supervisor.get_group(found.run.run_id)).retry(total_usd=total_usd)

    with follow_up.open_places(where) as places:
        found = resolve_group(places, group)
        out = out and check_for_group(found.place, found.run.run_id, out)
        return follow_up.start_and_print(found.place, start, out)

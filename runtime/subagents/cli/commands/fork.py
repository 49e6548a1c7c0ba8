"""`subagents fork`."""

from typing import Annotated

from cyclopts import Parameter

from subagents.cli.app import load_app
from subagents.cli.flags import (
    AgentFlag,
    AppFlag,
    ConfigFlag,
    DetachFlag,
    JsonFlag,
    LabelFlag,
    ModelFlag,
    PriorityFlag,
    RunTimeoutFlag,
    ThinkingFlag,
    checked_timeout,
)
from subagents.cli.follow_ups import FollowUp
from subagents.cli.places import ANYWHERE, PlaceFlags, Target, resolve
from subagents.client.handles.run import Run
from subagents.client.handles.spawn_options import SpawnKeywords
from subagents.client.handles.supervisor import Supervisor


def fork(
    target: Target,
    turn: Annotated[int, Parameter(help="How many of the model's replies to keep.")],
    message: Annotated[str | None, Parameter(help="What to tell the fork after those.")] = None,
    /,
    *,
    model: ModelFlag = None,
    agent: AgentFlag = None,
    thinking: ThinkingFlag = None,
    timeout: RunTimeoutFlag = None,
    label: LabelFlag = None,
    priority: PriorityFlag = None,
    detach: DetachFlag = False,
    config: ConfigFlag = None,
    app: AppFlag = None,
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> int:
    options = SpawnKeywords(
        model=model,
        agent_id=agent,
        thinking=thinking,
        run_timeout_seconds=checked_timeout(timeout),
        label=label,
        priority=priority,
    )

    follow_up = FollowUp(load_app(app), config, detach, json)

    async def start(supervisor: Supervisor) -> Run:
        return await (await supervisor.get_run(found.run.run_id)).fork(turn, message, **options)

    with follow_up.open_places(where) as places:
        [found] = resolve(places, [target], prefer=False)
        return follow_up.start_and_print(found.place, start)

"""`subagents update`."""

from typing import Annotated

from cyclopts import Parameter

from subagents.cli.exits import FAILED, OK
from subagents.cli.flags import JsonFlag, ModelFlag, PriorityFlag, ThinkingFlag, checked_timeout
from subagents.cli.output.results import print_change
from subagents.cli.places import (
    ANYWHERE,
    PlaceFlags,
    Target,
    group_of,
    open_places,
    resolve,
    tell_how_to_go_on,
)
from subagents.client.requests import UpdateGroup, UpdateRun
from subagents.client.session_tools.arguments import convert
from subagents.domain.options import GroupUpdate, RunUpdate
from subagents.errors import InvalidRequest


def update(
    target: Target,
    /,
    *,
    model: ModelFlag = None,
    thinking: ThinkingFlag = None,
    turns: Annotated[int | None, Parameter(help="A run's budget of model turns.")] = None,
    tokens: Annotated[int | None, Parameter(help="A run's budget of tokens.")] = None,
    usd: Annotated[float | None, Parameter(help="A run's budget in USD.")] = None,
    timeout: Annotated[float | None, Parameter(help="Seconds that a run may take in all.")] = None,
    priority: PriorityFlag = None,
    total_usd: Annotated[float | None, Parameter(help="What a group may spend in all.")] = None,
    max_concurrent: Annotated[int | None, Parameter(help="A group's members at once.")] = None,
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> int:
    budget = _given(turns=turns, tokens=tokens, usd=usd) or None
    seconds = checked_timeout(timeout)
    of_run = _given(model=model, thinking=thinking, budget=budget, run_timeout_seconds=seconds)
    of_group = _given(total_usd=total_usd, max_concurrent=max_concurrent)
    with open_places(where) as places:
        [found] = resolve(places, [target], prefer=True)
        is_group = group_of(found) is not None
        if is_group and of_run:
            raise InvalidRequest("a group takes only --total-usd, --max-concurrent and --priority")
        if of_group and not is_group:
            raise InvalidRequest("--total-usd and --max-concurrent are for a group; that is a run")
        run_id, given = found.run.run_id, {**of_run, **of_group, "priority": priority}
        if is_group:
            is_updated = found.place.call(UpdateGroup(run_id, convert(given, GroupUpdate)))
        else:
            is_updated = found.place.call(UpdateRun(run_id, convert(given, RunUpdate)))
        print_change(found.run, "updated", is_updated, json)
        if is_updated:
            tell_how_to_go_on(found.place)
    return OK if is_updated else FAILED


def _given(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}

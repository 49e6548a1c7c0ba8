"""`subagents pause` and `subagents unpause`."""

from typing import Annotated

from cyclopts import Parameter

from subagents.cli.exits import FAILED, OK
from subagents.cli.flags import JsonFlag
from subagents.cli.output.terminal import json_line, say
from subagents.cli.places import (
    ANYWHERE,
    PlaceFlags,
    Target,
    at_work,
    open_places,
    resolve,
    tell_how_to_go_on,
)
from subagents.client.requests import Pause, PauseAll
from subagents.domain.tenants import checked_tenant
from subagents.domain.views import PAUSE_DETAILS
from subagents.errors import InvalidRequest

AllFlag = Annotated[bool, Parameter(help="The whole supervisor, with the runs spawned later.")]
TenantFlag = Annotated[str | None, Parameter(help="One tenant, with the runs spawned later.")]


def pause(
    *targets: Target,
    all: AllFlag = False,
    tenant: TenantFlag = None,
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> int:
    return _change(True, targets, all, tenant, where, json)


def unpause(
    *targets: Target,
    all: AllFlag = False,
    tenant: TenantFlag = None,
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> int:
    return _change(False, targets, all, tenant, where, json)


def _change(
    on: bool,
    targets: tuple[str, ...],
    everything: bool,
    tenant: str | None,
    where: PlaceFlags,
    as_json: bool,
) -> int:
    """The exit code is `FAILED` if a run had already ended, or is still paused after a resume."""
    if bool(targets) + everything + (tenant is not None) != 1:
        raise InvalidRequest("name the runs or groups, or give --all, or give --tenant")
    tenant = None if tenant is None else checked_tenant(tenant)
    done, code = "paused" if on else "resumed", OK
    with open_places(where) as places:
        chosen = resolve(places, targets, prefer=True)
        for found in chosen:
            run_id = found.run.run_id
            has_changed = found.place.call(Pause(run_id, on))
            run = found.place.info(run_id)
            words = done if has_changed else "unchanged"
            if not on and run.detail in PAUSE_DETAILS:
                words, code = f"{words}; it is {run.detail}", FAILED
            elif run.status.ended:
                words, code = f"{words}; it is {run.status}", code if has_changed else FAILED
            report = {"run_id": run_id, done: has_changed}
            say(json_line(report) if as_json else f"{run_id} {words}")
        whole_places = [] if targets else at_work(places, where)
        for place in whole_places:
            has_changed = place.call(PauseAll(tenant, on))
            whose = f"tenant {tenant}" if tenant else place
            words = f"{whose} {done if has_changed else 'unchanged'}"
            say(json_line({"tenant": tenant, done: has_changed}) if as_json else words)
        if not on:
            for place in dict.fromkeys([*whole_places, *(found.place for found in chosen)]):
                tell_how_to_go_on(place)
    return code

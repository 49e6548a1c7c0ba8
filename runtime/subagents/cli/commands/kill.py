"""`subagents kill`."""

from typing import Annotated

from cyclopts import Parameter

from subagents.cli.flags import JsonFlag
from subagents.cli.output.results import print_change
from subagents.cli.places import ANYWHERE, Found, PlaceFlags, Target, at_work, open_places, resolve
from subagents.client.requests import Kill
from subagents.domain.lifecycle import Status
from subagents.errors import InvalidRequest


def kill(
    *targets: Target,
    all: Annotated[bool, Parameter(help="Every live run, whoever spawned it.")] = False,
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> None:
    if all == bool(targets):
        raise InvalidRequest("name the runs to kill, or give --all")
    with open_places(where) as places:
        if all:
            places = at_work(places, where)
            # A group goes in one step, however many members it has.
            groups = [(p, g.group_id) for p in places for g in p.groups() if not g.status.ended]
            _kill([Found(place, place.info(id)) for place, id in groups], json)
            _kill([Found(place, run) for place in places for run in place.unfinished()], json)
        else:
            _kill(resolve(places, targets, prefer=True), json)


def _kill(chosen: list[Found], as_json: bool) -> None:
    # Those that hold a slot go last, or another would start as each slot came free.
    for found in sorted(chosen, key=lambda found: found.run.status is Status.RUNNING):
        print_change(found.run, "killed", found.place.call(Kill(found.run.run_id)), as_json)

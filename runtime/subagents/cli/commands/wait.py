"""`subagents wait`."""

import math
import time
from collections.abc import Iterator
from typing import Annotated

import msgspec
from cyclopts import Parameter

from subagents.cli.client import Client
from subagents.cli.exits import FAILED, OK
from subagents.cli.flags import JsonFlag, SessionFlag, checked_timeout
from subagents.cli.output.table import wait_line
from subagents.cli.output.terminal import json_line, say, tell, warn
from subagents.cli.output.transcript import Story, work_lines
from subagents.cli.places import ANYWHERE, PlaceFlags, Target, at_work, open_places, resolve
from subagents.client.requests import Acknowledge, AwaitAnnounces
from subagents.client.session_tools.results import page
from subagents.domain.announce import quote
from subagents.domain.lifecycle import Status
from subagents.domain.text import one_line
from subagents.errors import InvalidRequest

# The exit code of timeout(1).
STILL_RUNNING = 124
_POLL_SECONDS = 0.1
# Past this many runs, one list of a place's unfinished runs is cheaper than asking after each.
_MOST_POLLED_SINGLY = 4
_PENDING_PAGE = 1000


def wait(
    *targets: Target,
    count: Annotated[int | None, Parameter(help="Return once this many have ended.")] = None,
    timeout: Annotated[float | None, Parameter(help="Give up after these seconds.")] = None,
    session: SessionFlag = "main",
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> int:
    if count is not None and count < 1:
        raise InvalidRequest("--count must be 1 or more")
    deadline = time.monotonic() + (checked_timeout(timeout) or math.inf)
    with open_places(where) as places:
        if targets:
            awaited = {f.run.run_id: f.place for f in resolve(places, targets, prefer=True)}
        else:
            places = at_work(places, where)
            awaited = {id: place for place in places for id in _unheard(place, session)}
        if not awaited:
            tell("subagents: nothing to wait for")
        code = _print_endings(awaited, count, deadline, session, json)
        # Announces are listed a page at a time, and a failure may be on the next.
        while len(awaited) >= _PENDING_PAGE and not (targets or count or code == STILL_RUNNING):
            awaited = {id: p for p in places if p.has_server for id in _unheard(p, session)}
            code = max(code, _print_endings(awaited, None, deadline, session, json))
    return code


def _print_endings(
    awaited: dict[str, Client], count: int | None, deadline: float, session: str, as_json: bool
) -> int:
    code, left = OK, min(count or len(awaited), len(awaited))
    for place, story in endings(awaited, deadline):
        _print_ended(story, as_json)
        acknowledge(place, story.run.run_id, session)
        code = code if story.run.status is Status.SUCCESS else FAILED
        if not (left := left - 1):
            break
    if left:
        tell(f"subagents: the time ran out with {left} still to end")
    return STILL_RUNNING if left else code


def acknowledge(place: Client, run_id: str, session: str) -> None:
    """Acknowledge a printed result, if it is this session's and a server has it."""
    if place.has_server:
        place.call(Acknowledge(place.requester(session), (run_id,)))


def _unheard(place: Client, session: str) -> list[str]:
    """The ids of the pending announces, and of the unfinished runs and groups.

    Announces are read last, so that a run which ends meanwhile is among them. Groups are included
    because a member that has ended has no announce of its own.
    """
    whose = session if place.has_server else ""
    live = [run.run_id for run in reversed(place.unfinished(whose))]
    live += [group.group_id for group in reversed(place.groups(whose)) if not group.status.ended]
    if not place.has_server:
        return live
    pending = place.call(AwaitAnnounces(place.requester(session), _PENDING_PAGE, 0))
    return [*(each.id for each in pending if each.kind in ("result", "group")), *live]


def endings(awaited: dict[str, Client], deadline: float) -> Iterator[tuple[Client, Story]]:
    """Each run as it ends. It says what a run waits for, and raises if its place has stopped."""
    awaited, told, stopped = dict(awaited), set[str](), set[Client]()
    while True:
        began = time.monotonic()
        for place in dict.fromkeys(awaited.values()):
            ids = [run_id for run_id, where in awaited.items() if where is place]
            listed = (
                {run.run_id: run for run in place.unfinished()}
                if len(ids) > _MOST_POLLED_SINGLY
                else {}
            )
            for run_id in ids:
                story = Story(listed[run_id]) if run_id in listed else place.story(run_id)
                if story.outcome:
                    yield awaited.pop(run_id), story
                elif story.run.status is Status.WAITING and run_id not in told:
                    told.add(run_id)
                    warn(wait_line(story.run))
            if place in stopped and place in awaited.values():
                raise place.not_running()
            # Read it once more, as a command exits as soon as its last run has ended.
            if place in awaited.values() and not place.is_owned():
                stopped.add(place)
        if not stopped.isdisjoint(awaited.values()):
            continue
        if not awaited or (now := time.monotonic()) >= deadline:
            return
        time.sleep(min(max(_POLL_SECONDS, min(now - began, 1) * 3), deadline - now))


def _print_ended(story: Story, as_json: bool) -> None:
    run, outcome = story.run, story.outcome
    assert outcome
    facts = page(outcome, 0, 0) | {"result": outcome.result, "output": outcome.output}
    if as_json:
        extra = {name: facts.get(name) for name in ("reason", "result", "output", "notes")}
        extra |= {"branch": outcome.branch, "changed_files": outcome.changed_files}
        extra["verified"] = outcome.verified
        say(json_line(msgspec.to_builtins(run) | extra))
        return
    say(f'Sub-agent "{one_line(run.label or run.task, 60)}" ({run.run_id})')
    say(f"Status: {run.status}\nResult:\n{quote(outcome.result)}")
    for line in work_lines(outcome):
        say(line)
    say(f"Notes: {facts.get('notes', 'none')}\nStats: {facts['stats']}\n")

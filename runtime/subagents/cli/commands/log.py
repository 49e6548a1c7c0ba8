"""`subagents log`."""

import queue
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter

from subagents import events
from subagents.cli.flags import JsonFlag
from subagents.cli.output.groups import counts
from subagents.cli.output.model_requests import print_requests
from subagents.cli.output.table import print_runs
from subagents.cli.output.terminal import json_line, say, tell
from subagents.cli.output.transcript import LogPrinter
from subagents.cli.places import ANYWHERE, Found, PlaceFlags, Target, group_of, open_places, resolve
from subagents.client.model_requests import rebuilt
from subagents.client.queries import GetRequests, ListMembers, ListSteps
from subagents.client.transcripts import GrowingTranscript
from subagents.domain.transcript import AssistantTurn, Entry
from subagents.errors import InvalidRequest
from subagents.server.address import MAX_ROWS

_POLL_SECONDS = 0.25
_STEPS_A_READ = 200
_RECENT_REPLIES = 16


def log(
    target: Target = "last",
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f", help="Go on until the run ends.")] = False,
    requests: Annotated[bool, Parameter(help="Show what its model was sent instead.")] = False,
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> None:
    if follow and requests:
        raise InvalidRequest("give --follow or --requests, not both")
    with open_places(where) as places:
        [found] = resolve(places, [target], prefer=False)
        if requests:
            sent = rebuilt(found.place.query(GetRequests(found.run.run_id)))
            if json:
                for request in sent:
                    say(json_line(request))
            else:
                print_requests(sent)
        elif group_of(found):
            _print_members(found, follow, json)
        else:
            _print_transcript(found, LogPrinter(json), follow and not found.run.status.ended)


def _print_members(found: Found, follow: bool, as_json: bool) -> None:
    """A group has no transcript of its own."""
    was_live, has_stopped = found.place.is_live, False
    while (group := group_of(found)) and follow and not group.status.ended:
        if has_stopped:
            raise found.place.stopped()
        time.sleep(_POLL_SECONDS)
        has_stopped = was_live and not found.place.is_owned()
    start = 0
    while members := found.place.runs(ListMembers(found.run.run_id, MAX_ROWS, start)):
        start += len(members)
        if as_json:
            say("\n".join(map(json_line, members)))
        else:
            print_runs(members)
    if group:
        tell(f"subagents: group {group.group_id}: {counts(group)}")


def _print_transcript(found: Found, printer: LogPrinter, follow: bool) -> None:
    place, run_id = found.place, found.run.run_id
    transcript, after, was_live = GrowingTranscript(), 0, place.is_live
    draft = _Draft(place.events_of(run_id) if follow else queue.SimpleQueue(), printer)
    if follow and not was_live:
        tell(f"subagents: {place} has no server, so steps show as they are stored")

    def new_entries() -> Iterator[Entry]:
        nonlocal after
        while steps := place.query(ListSteps(run_id, after, _STEPS_A_READ)):
            after = steps[-1].number
            yield from (step.entry for step in steps)

    has_stopped = False
    while True:
        story = place.story(run_id)  # first, so that the steps of an ended run are complete
        for entry in transcript.add(new_entries()):
            printer.entry(entry)
            draft.note_stored(entry)
        if story.outcome or not follow:
            break
        if has_stopped:
            raise place.stopped()
        printer.still_live(story.run)
        draft.print_until_news(story.run.model or "")
        has_stopped = was_live and not place.is_owned()
    if story.outcome and place.latest_in_session(story.run).status.ended:
        for entry in transcript.end():
            printer.entry(entry)
    printer.end(story)


class _Draft:
    """Prints the reply in flight, from its events.

    A terminal can't take text back, as the dashboard can. So this holds back any text that
    begins a reply which was already printed from the store, ahead of its events.
    """

    def __init__(self, heard: queue.SimpleQueue[events.Event], printer: LogPrinter) -> None:
        self._heard, self._printer = heard, printer
        self._stored: deque[str] = deque(maxlen=_RECENT_REPLIES)
        self._text, self._printed = "", 0
        self._is_whole, self._is_over = True, False

    def note_stored(self, entry: Entry) -> None:
        if isinstance(entry, AssistantTurn):
            self._stored.append(entry.text)

    def print_until_news(self, model: str) -> None:
        """Returns at a call's start or failure, and soon anyway, as some steps have no event."""
        if self._is_over:  # if it was stored, it has been printed whole by now
            self._printer.discard()
            self._text, self._printed, self._is_over = "", 0, False
        deadline = time.monotonic() + _POLL_SECONDS
        with suppress(queue.Empty):
            while (seconds := deadline - time.monotonic()) > 0:
                match self._heard.get(timeout=seconds):
                    case events.TextDelta(text=text):
                        self._add(text, model)
                    case events.Missed():
                        self._is_whole, self._is_over = False, True
                        return
                    case events.ModelCalled() | events.ModelFailed():
                        self._is_whole = self._is_over = True
                        return

    def _add(self, text: str, model: str) -> None:
        self._text += text
        if self._is_whole and not any(reply.startswith(self._text) for reply in self._stored):
            self._printer.text(self._text[self._printed :], model)
            self._printed = len(self._text)

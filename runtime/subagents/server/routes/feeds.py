"""The server-sent streams: of events, of the list of runs, and of one transcript.

The last two read the store again when an event comes, so a missed event loses nothing.
"""

import re
from collections.abc import Awaitable, Callable, Hashable, Iterator
from functools import partial
from typing import Any
from zlib import crc32

import attrs
import msgspec
import trio

from subagents import events
from subagents.client.backend import Backend, EventFilter, EventStream
from subagents.client.queries import GetLoad, GetStory, ListSteps
from subagents.client.transcripts import GrowingTranscript
from subagents.domain.history import ending_of
from subagents.domain.transcript import AssistantTurn, Entry, Message, Started, ToolResult
from subagents.domain.views import StoredStep
from subagents.errors import InvalidRequest, NotFound
from subagents.runloop import open_plain_nursery, wall_time
from subagents.server.routes.audience import Audience, Backlog, Heard
from subagents.server.routes.route import Feed, FeedEvent, event
from subagents.server.routes.runs import ListedRun, facts_of

_TABLE_SECONDS = 0.25
# Each refresh reads every row, so a longer table is read less often, to bound the cost.
_ROWS_A_SECOND = 4000
_LOAD_SECONDS = 1
_AGEING_SECONDS = 30
_TEXT_SECONDS = 0.03
_STEPS_A_READ = 50
_BUFFERED_EVENTS = 100_000
_WRITE_BYTES = 64 * 1024


class EventRelay:
    """Sends events as they are. A client that falls behind loses the oldest, and is told."""

    def __init__(self, audience: Audience, run_id: str | None, text: bool, last_id: str) -> None:
        self._audience, self._run_id, self._text, self._last_id = audience, run_id, text, last_id
        self._backlog, self._news = Backlog(), trio.Event()

    async def __call__(self, feed: Feed) -> None:
        backlog, last_id = self._backlog, self._last_id
        with self._audience.resuming(backlog, self._hear, self._run_id, self._text, last_id):
            while True:
                if not (backlog.events or backlog.dropped):
                    self._news = trio.Event()
                    await self._news.wait()
                await self._audience.turn()
                batch = []
                if backlog.dropped:
                    batch.append(event("Missed", events.Missed(backlog.dropped), "0"))
                backlog.dropped, left = 0, backlog.bytes - _WRITE_BYTES
                while backlog.events and backlog.bytes > left:
                    batch.append(backlog.take())
                await feed.send(*batch)

    def _hear(self, heard: Heard) -> None:
        self._backlog.add(heard)
        self._news.set()


class RunsFollower:
    """Sends every row, and then those that change or go, each time with the supervisor's load.

    Clients whose `query` is the same share their reads.
    """

    def __init__(
        self,
        backend: Backend,
        audience: Audience,
        query: Hashable,
        read: Callable[[], Awaitable[list[ListedRun]]],
    ) -> None:
        self._backend, self._audience = backend, audience
        self._query, self._read = query, read
        self._changed, self._changed_at = trio.Event(), trio.current_time()

    async def __call__(self, feed: Feed) -> None:
        audience, read_at = self._audience, -float("inf")
        sent: dict[str, object] = {}
        with audience.listening(self._hear, None, text=False):
            while True:
                rows, gone, now = [], [], trio.current_time()
                if self._changed.is_set() or now > read_at + _AGEING_SECONDS:
                    since = self._changed_at if self._changed.is_set() else now
                    self._changed, read_at = trio.Event(), now
                    runs = await audience.read(self._query, since, self._read)
                    before, sent = sent, {run.run_id: _changing_fields(run) for run in runs}
                    rows = [run for run in runs if before.get(run.run_id) != sent[run.run_id]]
                    gone = [run_id for run_id in before if run_id not in sent]
                load = await audience.read("load", now, partial(self._backend.query, GetLoad()))
                update = {"now": wall_time(), "runs": rows, "gone": gone, "load": load}
                await feed.send(event("runs", update, str(update["now"])))
                await trio.sleep(max(_TABLE_SECONDS, len(sent) / _ROWS_A_SECOND))
                with trio.move_on_after(_LOAD_SECONDS - _TABLE_SECONDS):
                    await self._changed.wait()

    def _hear(self, _: Heard) -> None:
        self._changed_at = trio.current_time()
        self._changed.set()


def _changing_fields(run: ListedRun) -> object:
    """What counts as a change to a row. Its clocks don't, as a reader advances those itself."""
    return run.status, run.detail, run.model, run.tool, run.usage, run.cost, run.started_at


class _Draft:
    """The reply in flight. `whole` is false if some of it was missed."""

    def __init__(self, whole: bool) -> None:
        self.whole = whole
        self.unsent: list[str] = []


@attrs.define
class Position:
    """What a reader of a transcript has: the steps up to `after`, and `chars` of a reply's text.

    It is each event's id. The text's `checksum` shows whether that reply is still in flight.
    """

    after: int
    chars: int = 0
    checksum: int = 0

    def __str__(self) -> str:
        return f"{self.after}.{self.chars}.{self.checksum}"

    @classmethod
    def parse(cls, event_id: str) -> "Position":
        if not re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18}){2}", event_id):
            raise InvalidRequest("Last-Event-ID is not the id of an event of this stream")
        return cls(*map(int, event_id.split(".")))


class TranscriptFollower:
    """Sends each of a session's entries up to a run's end, and the text of a reply in flight."""

    def __init__(self, backend: Backend, audience: Audience, run_id: str, start: Position) -> None:
        self._backend, self._audience, self._run_id, self._at = backend, audience, run_id, start
        self._transcript = GrowingTranscript()
        # The run of the latest step, its running time by then, and the same for each open call.
        self._step_run_id, self._elapsed = run_id, 0.0
        self._calls_began: dict[str, float] = {}
        self._draft = _Draft(whole=True)
        self._is_resuming_text = start.chars > 0
        self._facts: dict[str, Any] = {}
        self._stale = True
        self._news = trio.Event()

    async def __call__(self, feed: Feed) -> None:
        with self._backend.events(EventFilter(_BUFFERED_EVENTS, True, self._run_id)) as stream:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._listen, stream)
                await self._send_all(feed)
                nursery.cancel_scope.cancel()

    async def _listen(self, stream: EventStream) -> None:
        async for happened in stream:
            self._hear(happened)

    async def _send_all(self, feed: Feed) -> None:
        draft, look_at = self._draft, 0.0
        while True:
            await self._audience.turn()
            self._news = trio.Event()
            if self._stale:
                self._stale, look_at = False, trio.current_time() + _LOAD_SECONDS
                if await self._catch_up(feed, was_replaced=draft is not self._draft):
                    return
            if not self._stale and (draft := self._draft).unsent:
                await feed.send(*self._text_events(draft))
            await trio.sleep(_TEXT_SECONDS)
            # A steer or a note is stored without an event.
            with trio.move_on_at(look_at):
                await self._news.wait()
            self._stale |= trio.current_time() >= look_at

    def _hear(self, happened: events.Event) -> None:
        if isinstance(happened, events.TextDelta):
            self._draft.unsent.append(happened.text)
        else:
            self._stale = True
        if isinstance(happened, events.Missed):
            self._draft = _Draft(whole=False)
        elif isinstance(happened, events.ModelCalled | events.ModelAnswered | events.ModelFailed):
            self._draft = _Draft(whole=True)
        self._news.set()

    def _text_events(self, draft: _Draft) -> Iterator[FeedEvent]:
        """A reader who comes back to the same reply gets only the part that it lacks."""
        text, draft.unsent, at = "".join(draft.unsent), [], self._at
        if self._is_resuming_text and crc32(text[: at.chars].encode()) == at.checksum:
            text, self._is_resuming_text = text[at.chars :], False
        elif self._is_resuming_text:
            yield self._discard()
        if text:
            at.chars, at.checksum = at.chars + len(text), crc32(text.encode(), at.checksum)
            yield self._event("text", {"text": text, "whole": draft.whole})

    async def _catch_up(self, feed: Feed, was_replaced: bool) -> bool:
        """Send what has been stored since the last time. Gives whether the run has ended."""
        # In this order, so that the steps of a run that has ended are complete.
        try:
            story = await self._backend.query(GetStory(self._run_id))
        except NotFound:
            return True
        info, facts = story.run.info, facts_of(story)
        while steps := await self._backend.query(
            ListSteps(self._run_id, self._at.after, _STEPS_A_READ, with_later_runs=False)
        ):
            batch = [each for step in steps for each in self._step_events(step)]
            if self._is_resuming_text:  # Its reply may be over. If not, the text comes again.
                batch.append(self._discard())
            await feed.send(*batch, self._event("cursor", {"after": self._at.after}))
        if info.status.ended and not story.outcome:
            self._stale = True
            self._news.set()
            return False
        batch = list(map(self._entry_event, self._transcript.end())) if story.outcome else []
        if self._at.chars and was_replaced:
            batch.append(self._discard())
        if facts != self._facts:
            self._facts = facts
            batch.append(self._event("facts", facts))
        await feed.send(*batch, self._event("run", info))
        return info.status.ended

    def _step_events(self, step: StoredStep) -> list[FeedEvent]:
        """Only the last event's id is past the step, so a reader cut off midway gets it again."""
        entries = list(self._transcript.add([entry := step.entry]))
        earlier = list(map(self._entry_event, entries[:-1]))
        self._at.after, self._step_run_id, self._elapsed = step.number, step.run_id, step.elapsed
        if isinstance(entry, AssistantTurn):
            self._forget_text()
            self._calls_began = {call.id: step.elapsed for call in entry.calls}
        elif isinstance(entry, Started):
            self._calls_began[entry.call_id] = step.elapsed
        return [*earlier, *map(self._entry_event, entries[-1:])]

    def _discard(self) -> FeedEvent:
        self._forget_text()
        return self._event("discard", {})

    def _forget_text(self) -> None:
        self._at.chars, self._at.checksum, self._is_resuming_text = 0, 0, False

    def _entry_event(self, entry: Entry) -> FeedEvent:
        data = msgspec.to_builtins(entry) | {"run_id": self._step_run_id, "elapsed": self._elapsed}
        if isinstance(entry, ToolResult):
            data["ending"] = ending_of(entry)
            if entry.call_id in self._calls_began and not entry.unfinished:
                data["took"] = self._elapsed - self._calls_began[entry.call_id]
        return self._event("message" if isinstance(entry, Message) else "entry", data)

    def _event(self, name: str, data: object) -> FeedEvent:
        return event(name, data, str(self._at))

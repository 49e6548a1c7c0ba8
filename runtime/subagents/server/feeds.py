"""Live views. Events only say when to look again, so a slow reader skips ahead to the truth."""

from collections.abc import AsyncIterable, Awaitable, Callable

import trio

from subagents import events
from subagents.api.run import Run
from subagents.api.supervisor import Supervisor
from subagents.domain.runs import RunInfo
from subagents.domain.transcript import AssistantTurn
from subagents.runloop import open_plain_nursery, wall_time
from subagents.server.replies import Feed
from subagents.server.transcripts import Unseen

_TABLE_SECONDS = 0.25
# Each look reads every row, so a longer table is read less often, and costs the runs no more.
_ROWS_A_SECOND = 4000
_LOAD_SECONDS = 1
_AGEING_SECONDS = 30
_TEXT_SECONDS = 0.03


async def follow_runs(
    supervisor: Supervisor, read: Callable[[], Awaitable[list[RunInfo]]], feed: Feed
) -> None:
    """Send every row, and then those that change or go, each time with the supervisor's load."""
    changed = trio.Event()

    async def watch() -> None:
        async for _ in stream:
            changed.set()

    with supervisor.events(buffer=1, text=False) as stream:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(watch)
            sent: dict[str, object] = {}
            read_at = -float("inf")
            while True:
                rows, gone = [], []
                if changed.is_set() or trio.current_time() > read_at + _AGEING_SECONDS:
                    changed, read_at = trio.Event(), trio.current_time()
                    runs = await read()
                    before, sent = sent, {run.run_id: _facts(run) for run in runs}
                    rows = [run for run in runs if before.get(run.run_id) != sent[run.run_id]]
                    gone = [run_id for run_id in before if run_id not in sent]
                update = {"now": wall_time(), "runs": rows, "gone": gone}
                await feed.send("runs", update | {"load": await supervisor.load()})
                await trio.sleep(max(_TABLE_SECONDS, len(sent) / _ROWS_A_SECOND))
                with trio.move_on_after(_LOAD_SECONDS - _TABLE_SECONDS):
                    await changed.wait()


def _facts(run: RunInfo) -> object:
    """A row without its clocks, which a reader can keep going by itself."""
    return run.status, run.detail, run.model, run.tool, run.usage, run.cost


class _Draft:
    """The reply in flight. `whole` is false if it began before anyone was watching."""

    def __init__(self, whole: bool) -> None:
        self.whole = whole
        self.unsent: list[str] = []
        self.shown = False


class TranscriptFollower:
    """Sends a run's messages, each once, and between them the text of the reply in flight."""

    def __init__(self, supervisor: Supervisor, run: Run) -> None:
        self._supervisor, self._run = supervisor, run
        self._draft = _Draft(whole=False)
        self._stale = True
        self._news = trio.Event()
        self._unseen = Unseen()

    async def __call__(self, feed: Feed) -> None:
        with self._supervisor.events() as stream:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._watch, stream)
                await self._relay(feed)
                nursery.cancel_scope.cancel()

    async def _watch(self, stream: AsyncIterable[events.Event]) -> None:
        async for event in stream:
            if isinstance(event, events.Missed):
                self._draft = _Draft(whole=False)
            elif event.run_id != self._run.run_id:
                continue
            elif isinstance(event, events.TextDelta):
                self._draft.unsent.append(event.text)
            elif isinstance(event, events.ModelCalled | events.ModelAnswered | events.ModelFailed):
                self._draft = _Draft(whole=True)
            self._stale = self._stale or not isinstance(event, events.TextDelta)
            self._news.set()

    async def _relay(self, feed: Feed) -> None:
        draft = self._draft
        while True:
            self._news = trio.Event()
            if self._stale:
                self._stale, was_replaced = False, draft is not self._draft
                # In this order, so that the history of a run that has ended is complete.
                info = await self._run.info()
                for message in self._unseen(await self._supervisor.history(info.session_key)):
                    draft.shown = draft.shown and not isinstance(message, AssistantTurn)
                    await feed.send("message", message)
                if draft.shown and was_replaced:
                    draft.shown = False
                    await feed.send("discard", {})
                await feed.send("run", info)
                if info.status.ended:
                    return
            if not self._stale and (draft := self._draft).unsent:
                text, draft.unsent, draft.shown = "".join(draft.unsent), [], True
                await feed.send("text", {"text": text, "whole": draft.whole})
            await trio.sleep(_TEXT_SECONDS)
            await self._news.wait()

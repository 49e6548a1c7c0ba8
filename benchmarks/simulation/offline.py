"""Commands on a store whose host is down."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.simulation import history as h
from benchmarks.simulation.oracles import replies
from benchmarks.simulation.requests import verdict_for
from benchmarks.simulation.world import World
from subagents import RunInfo, Status, SubagentsError
from subagents.client import requests
from subagents.client.backends.offline import OfflineBackend
from subagents.client.queries import SearchRuns
from subagents.domain.views import RunSearch
from subagents.store.reader import Reader


class Offline:
    """It is also the store that the commands open."""

    name = "the simulated store"

    def __init__(self, world: World) -> None:
        self._world, self._record, self._stored = world, world.record, world.record.stored
        self._backend = OfflineBackend(self, Path("offline"))

    @contextmanager
    def open_reader(self) -> Iterator[Reader]:
        yield Reader(self._world.database.connection, self._world.wall_time())

    @contextmanager
    def open_database(self) -> Iterator[Any]:
        yield self._world.database

    async def run(self, command: h.Steer | h.Kill | h.Settle | h.Pause) -> None:
        record, now = self._record, self._record.now()
        record.trace("offline", command)
        record.faults["command on a stopped store"] += 1
        record.begin("offline")
        while self._world.refusing:  # the host's faults don't reach a command
            self._stored.refuse_steps(self._world.refusing.pop(), False)
        if isinstance(command, h.Settle):
            await self._settle(command)
        elif (run := self._stored.named(command.target)) is None:
            pass
        elif isinstance(command, h.Pause):
            await self._backend.call(requests.Pause(run.id, command.on))
            is_stored = run.status or run.is_closing or run.is_paused_by_hand == command.on
            record.check(is_stored, "accepted means committed", command)
        elif isinstance(command, h.Kill):
            record.notes[run.id].kill_asked_at = now
            for each in self._stored.unfinished.values():
                record.notes[each.id].killed_offline = True
            record.begin(f"killing {run.id}", 0)
            replies.killed(record, run, await self._backend.call(requests.Kill(run.id)), now)
        elif run.kind != "group":
            text = f"{command.name}!"
            record.interrupted_at.setdefault(run.id, -1)
            record.begin(f"steering {run.session}", 0)
            was_taken = await self._backend.call(requests.Steer(run.id, text, command.interrupt))
            replies.steered(record, run, text, was_taken, now)
        record.end("offline")
        self._search()

    async def _settle(self, command: h.Settle) -> None:
        if not (chosen := verdict_for(self._record, command)):
            return
        question, verdict, text = chosen
        self._record.offered[question.id].add((verdict, text))
        try:
            settled = await self._backend.call(requests.Settle(None, question.id, verdict, text))
        except SubagentsError as error:
            is_gone = question.run.state.erased or question.run.id not in self._stored.runs
            self._record.check(is_gone, "a refusal has a cause", repr(error))
        else:
            replies.settled(self._record, question, (verdict, text), settled)

    def _search(self) -> None:
        """Searching by a status finds just the runs that are shown with it."""
        everything = self._found()
        ids = [info.run_id for info in reversed(everything)]
        self._record.check(ids == list(self._stored.runs), "a search finds every run")
        for status in Status:
            found = self._found(status)
            shown = [info for info in everything if info.status == status]
            self._record.check(found == shown, "a search agrees with each run's status", status)

    def _found(self, *statuses: Status) -> list[RunInfo]:
        search = SearchRuns(RunSearch(statuses=statuses), 1000)
        return [run.info for run in self._backend.query_now(search)]

"""Where tasks wait for runs to end. A run that nobody waits for costs nothing here."""

from weakref import WeakValueDictionary

from msgspec import Struct

from subagents.domain.runs import Outcome, RunSpec
from subagents.errors import SupervisorClosed
from subagents.future import Future
from subagents.store.records import RunRow

_ENDED: Future[Outcome | None] = Future()
_ENDED.succeed(None)


class RunTicket(Struct, frozen=True, weakref=True):
    """A stored run, and a future for its outcome. If that gives None, read it from the store."""

    spec: RunSpec
    outcome: Future[Outcome | None]
    warnings: tuple[str, ...] = ()


class StillEnding(Struct, frozen=True):
    """A session's run is past steering, and a message can follow it once it has ended."""

    ticket: RunTicket


class Outcomes:
    """The futures of unfinished runs, for as long as someone holds them."""

    def __init__(self) -> None:
        self._futures: WeakValueDictionary[str, Future[Outcome | None]] = WeakValueDictionary()
        self._closed = False

    def ticket_for(self, spec: RunSpec, warnings: tuple[str, ...] = ()) -> RunTicket:
        """For a run that has yet to end. For any other, its future would never be set."""
        return RunTicket(spec, self.future_of(spec.run_id), warnings)

    def ticket_for_row(self, row: RunRow) -> RunTicket:
        return self.ended(row.spec) if row.outcome else self.ticket_for(row.spec)

    def ended(self, spec: RunSpec) -> RunTicket:
        return RunTicket(spec, _ENDED)

    def conclude(self, run_id: str, outcome: Outcome | Exception | None) -> None:
        if (future := self._futures.pop(run_id, None)) is None:
            return
        if isinstance(outcome, Exception):
            future.fail(outcome)
        else:
            future.succeed(outcome)

    def next_change(self, group_id: str) -> Future[Outcome | None]:
        """A future that is set when another member of a group ends."""
        return self.future_of(f"a member of {group_id}")

    def conclude_members(self, group_id: str, run_ids: frozenset[str]) -> None:
        self.conclude(f"a member of {group_id}", None)
        for run_id in run_ids.intersection(self._futures) if run_ids else ():
            self.conclude(run_id, None)

    def close(self) -> None:
        """Fail every wait, now and from now on."""
        self._closed = True
        for run_id in list(self._futures):
            self.conclude(run_id, _stopped())

    def future_of(self, run_id: str) -> Future[Outcome | None]:
        """It is set only if the run ends from now on."""
        if (future := self._futures.get(run_id)) is None:
            future = Future()
            if self._closed:
                future.fail(_stopped())
            else:
                self._futures[run_id] = future
        return future


def _stopped() -> SupervisorClosed:
    return SupervisorClosed("the supervisor stopped before the run ended")

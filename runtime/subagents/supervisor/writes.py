"""Storing what a running run does."""

from collections.abc import Callable
from functools import partial

from subagents.domain.transcript import Entry
from subagents.errors import StoreError
from subagents.store.operations import Append, Finish, Leave
from subagents.store.store import Store, Unavailable
from subagents.store.transaction import Operation
from subagents.supervisor.budgets import Budgets
from subagents.supervisor.run import LiveRun

_WITH_STEPS = (Append, Finish, Leave)


class Writes:
    """Each write is tried until it commits, unless the store refuses it for good.

    `on_failure` hears of each failed try, and of a refusal.
    """

    def __init__(
        self, store: Store, budgets: Budgets, on_failure: Callable[[LiveRun, StoreError], None]
    ) -> None:
        self._store, self._budgets, self._on_failure = store, budgets, on_failure

    def add_up(self, run: LiveRun, entries: tuple[Entry, ...]) -> None:
        """Count entries in a run's totals. Any step cancels the estimate for an open call."""
        for entry in entries:
            run.progress.open_call = None
            run.progress.tally.add(entry)

    def append(self, run: LiveRun, *entries: Entry) -> None:
        self.add_up(run, entries)
        self.submit(run, Append(run.steps(entries)))

    def submit(
        self, run: LiveRun, write: Operation[None], then: Callable[[], None] | None = None
    ) -> None:
        """Submit a write. The cost of its steps counts toward budgets even before it commits."""
        usd = 0.0
        for entry in write.steps.entries if isinstance(write, _WITH_STEPS) else ():
            usd += getattr(entry, "cost", None) or 0
        if usd:
            self._budgets.count_unstored(run.spec, 1, usd)
        self._store.submit(write, partial(self._written, run, usd, then))

    def _written(
        self, run: LiveRun, usd: float, then: Callable[[], None] | None, failure: StoreError | None
    ) -> None:
        if usd and not isinstance(failure, Unavailable):
            self._budgets.count_unstored(run.spec, -1, -usd)
        if failure:
            self._on_failure(run, failure)
        elif then:
            then()

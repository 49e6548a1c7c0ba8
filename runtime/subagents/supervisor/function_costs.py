"""What running functions are likely to spend of the budgets that they share.

A function reports a cost only after spending it, so it can be held back only as it starts. It may
also run for days and spend nothing. So its reservation delays only other functions, is ignored
while it waits for a person, and expires after ten minutes.
"""

import math

import attrs
import trio

from subagents.supervisor.budgets import FIRST_RESERVATION_USD, Account, Budget, Budgets, Mean
from subagents.supervisor.run import LiveRun

_LAPSE_SECONDS = 600


@attrs.frozen
class _Reservation:
    accounts: tuple[Account, ...]
    usd: float
    lapses_at: float


class FunctionCosts:
    """Each run of a function reserves what its recent runs cost."""

    def __init__(self, budgets: Budgets) -> None:
        self._budgets = budgets
        self._running: dict[LiveRun, _Reservation] = {}
        self._means: dict[str | None, Mean] = {}

    def reserve(self, run: LiveRun, budgets: list[Budget]) -> bool:
        """False if it must wait. With nothing else reserved, it never has to."""
        if run in self._running or not budgets:
            return True
        mean, now = self._means.get(run.spec.runtime), trio.current_time()
        usd = mean.usd if mean else FIRST_RESERVATION_USD
        needed = _unspent(run, usd)
        for budget in budgets:
            reserved = self._budgets.reserved(budget.account) + sum(
                _unspent(other, each.usd)
                for other, each in self._running.items()
                if budget.account in each.accounts and now < each.lapses_at and not other.waits_for
            )
            if reserved and needed and not budget.has_room_for(reserved + needed):
                return False
        accounts = tuple(budget.account for budget in budgets)
        self._running[run] = _Reservation(accounts, usd, now + _LAPSE_SECONDS)
        return True

    def learn(self, run: LiveRun) -> None:
        """Take in the cost of a run whose function has returned."""
        name, usd = run.spec.runtime, run.progress.tally.known_cost
        self._means[name] = self._means.get(name, Mean()).including(usd)

    def release(self, run: LiveRun) -> None:
        self._running.pop(run, None)

    def next_lapse(self, now: float) -> float:
        times = (each.lapses_at for each in self._running.values())
        return min((time for time in times if time > now), default=math.inf)


def _unspent(run: LiveRun, usd: float) -> float:
    return max(0, usd - run.progress.tally.known_cost)

"""The counts that admission and the daily budgets need, so that neither has to read the store."""

from subagents.domain.runs import RunSpec
from subagents.domain.transcript import Entry
from subagents.policy.admission import Counts
from subagents.runloop import wall_time
from subagents.store.operations import Recovered
from subagents.store.records import day_of


class Ledger:
    """Each requester's unfinished runs and today's spend, and the next free row number."""

    def __init__(self, recovered: Recovered) -> None:
        self.parked = sum(recovered.parked.values())
        self._unfinished = dict(recovered.parked)
        for lane, size in recovered.queued.items():
            self._unfinished[lane.requester] = self._unfinished.get(lane.requester, 0) + size
        self._day, self._usd = day_of(wall_time()), recovered.spent_today
        self._last_number = recovered.last_number

    def next_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def counts(self, requester: str, payer: str) -> Counts:
        return Counts(self._unfinished.get(requester, 0), self.spent_by(payer))

    def count_in(self, requester: str) -> None:
        """From admission on, so that a spawn counts while it is still being stored."""
        self._unfinished[requester] = self._unfinished.get(requester, 0) + 1

    def count_out(self, requester: str) -> None:
        if (left := self._unfinished.pop(requester, 0) - 1) > 0:
            self._unfinished[requester] = left

    def spent_by(self, payer: str) -> float:
        return self.spent_today().get(payer, 0) if self._usd else 0

    def spent_today(self) -> dict[str, float]:
        """USD by requester, in this UTC day."""
        if (day := day_of(wall_time())) != self._day:
            self._day, self._usd = day, {}
        return self._usd

    def charge(self, spec: RunSpec, entry: Entry) -> None:
        if cost := getattr(entry, "cost", None):
            today = self.spent_today()
            today[spec.billed_to] = today.get(spec.billed_to, 0) + cost

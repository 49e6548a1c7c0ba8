"""The counts that admission and the daily budgets need, so that neither has to read the store."""

from collections import Counter

from subagents.domain.groups import GroupTerms
from subagents.domain.runs import RunSpec
from subagents.domain.tenants import tenant_of
from subagents.domain.transcript import Entry
from subagents.policy.admission import Counts
from subagents.runloop import wall_time
from subagents.store.operations import Recovered
from subagents.store.records import OpenGroup, day_of


class Ledger:
    """Each requester's unfinished runs, today's spend, the open groups, and the next row number."""

    def __init__(self, recovered: Recovered) -> None:
        self.parked = sum(recovered.parked.values())
        self.groups = {group.group_id: group for group in recovered.groups}
        self._unfinished = dict(recovered.parked)
        for group in recovered.groups:
            self._count(group.requester, not group.terms.counts_members)
        for lane, size in recovered.queued.items():
            self._count(lane.requester, size * self._is_counted(lane.group))
        for group in recovered.groups:
            self._count(group.requester, -group.set_aside * (not group.terms.counts_members))
        self._day, self._usd = day_of(wall_time()), recovered.spent_today
        self._tenants_usd: dict[str, float] = {}
        for requester, usd in self._usd.items():
            self._charge_tenant(tenant_of(requester), usd)
        self._last_number = recovered.last_number
        self._erasures: Counter[str | None] = Counter()

    def next_number(self, followed_by: int = 0) -> int:
        """A free number, with this many more after it."""
        self._last_number += 1 + followed_by
        return self._last_number - followed_by

    def counts(self, requester: str, payer: str) -> Counts:
        live, tenant = self._unfinished.get(requester, 0), tenant_of(requester)
        is_being_erased = tenant in self._erasures
        return Counts(live, self.spent_by(payer), self.spent_by_tenant(tenant), is_being_erased)

    def mark_erasing(self, tenant: str, on: bool) -> None:
        self._erasures += Counter({tenant: 1 if on else -1})

    def forget_spend(self, tenant: str) -> None:
        if self._tenants_usd.pop(tenant, None):
            self._usd = {who: usd for who, usd in self._usd.items() if tenant_of(who) != tenant}

    def spent_by_tenant(self, tenant: str | None) -> float:
        return self._tenants_usd.get(tenant, 0) if tenant and self.spent_today() else 0

    def count_in(self, spec: RunSpec, terms: GroupTerms | None = None) -> None:
        """From admission on, so that a spawn counts while it is still being stored.

        A group counts as one child, or else each of its members does.
        """
        if terms:
            self.groups[spec.run_id] = OpenGroup(
                spec.run_id, spec.requester, terms, 0, bool(spec.after)
            )
        self._count(spec.requester, terms.size if terms and terms.counts_members else 1)

    def count_out(self, spec: RunSpec) -> None:
        if group := self.groups.pop(spec.run_id, None):
            self._count(spec.requester, -(not group.terms.counts_members))
        else:
            self._count(spec.requester, -self._is_counted(spec.group))

    def count_members_out(self, group_id: str, members: int) -> None:
        self._count(self.groups[group_id].requester, -members * self._is_counted(group_id))

    def spent_by(self, payer: str) -> float:
        return self.spent_today().get(payer, 0) if self._usd else 0

    def spent_today(self) -> dict[str, float]:
        """USD by requester, in this UTC day."""
        if (day := day_of(wall_time())) != self._day:
            self._day, self._usd, self._tenants_usd = day, {}, {}
        return self._usd

    def charge(self, spec: RunSpec, entry: Entry) -> None:
        if cost := getattr(entry, "cost", None):
            today = self.spent_today()
            today[spec.billed_to] = today.get(spec.billed_to, 0) + cost
            self._charge_tenant(spec.tenant, cost)
            if group := self.groups.get(spec.group or ""):
                group.usd += cost

    def _charge_tenant(self, tenant: str | None, usd: float) -> None:
        if tenant:
            self._tenants_usd[tenant] = self._tenants_usd.get(tenant, 0) + usd

    def _is_counted(self, group_id: str | None) -> bool:
        group = self.groups.get(group_id) if group_id else None
        return group is None or group.terms.counts_members

    def _count(self, requester: str, change: int) -> None:
        if (count := self._unfinished.pop(requester, 0) + change) > 0:
            self._unfinished[requester] = count

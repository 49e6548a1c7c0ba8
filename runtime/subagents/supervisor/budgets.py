"""The USD budgets that runs share, and what the calls in flight have reserved of them."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import attrs

from subagents.bounded_cache import BoundedCache
from subagents.domain import groups, session_keys
from subagents.domain.runs import RunSpec
from subagents.domain.transcript import ModelReply, Usage
from subagents.policy import tenants
from subagents.policy.in_force import Policy
from subagents.policy.limits import Allowance
from subagents.supervisor.registry import Registry

# Until a model has answered once, a call reserves the price of its longest reply, or at least $1.
_LONGEST_REPLY_TOKENS = 128_000
FIRST_RESERVATION_USD = 1.0
_RECENT_CALLS = 16
_ROUNDING_USD = 1e-9


class Account(NamedTuple):
    """Whose spending a budget limits."""

    kind: Literal["group", "requester", "tenant"]
    name: str


class Budget(NamedTuple):
    account: Account
    limit: float
    spent: float

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.limit

    def has_room_for(self, usd: float) -> bool:
        return self.spent + usd <= self.limit + _ROUNDING_USD

    @property
    def refusal(self) -> str:
        """Why a run ends once this is spent."""
        match self.account.kind:
            case "group":
                return groups.over_budget(self.limit).error or ""
            case "requester":
                return f"its requester spent today's ${self.limit:g} (budget.usdPerDay)"
            case "tenant":
                return tenants.over_budget(self.limit)


@attrs.frozen
class _Reservation:
    """`input_usd` is the part of `usd` that could be worked out beforehand."""

    accounts: tuple[Account, ...]
    model: str
    usd: float
    input_usd: float


@attrs.frozen
class Mean:
    """A moving mean of costs. For a model, it leaves out the predicted price of the input."""

    usd: float = 0
    calls: int = 0

    def including(self, usd: float) -> "Mean":
        calls = min(self.calls + 1, _RECENT_CALLS)
        return Mean(self.usd + (usd - self.usd) / calls, calls)


class Budgets:
    """Keeps the calls in flight from together passing a budget that none would pass alone.

    A reservation lasts for one call, which waits for no other run, so waiting for one can't
    deadlock. It never refuses a call: only money that has been spent does.

    An ACP agent reserves nothing, and `function_costs.py` has the rule for functions.
    """

    def __init__(self, policy: Policy, registry: Registry) -> None:
        self._policy, self._registry = policy, registry
        # How many writes with a cost have yet to commit for each account that has any, and the USD.
        self._unstored: dict[Account, tuple[int, float]] = {}
        self._reservations: dict[str, _Reservation] = {}
        # How many calls are in flight for each account that has any, and what they have reserved.
        self._in_flight: dict[Account, tuple[int, float]] = {}
        self._means: BoundedCache[str, Mean] = BoundedCache(4096)
        self.configure()

    def configure(self) -> None:
        agents = self._policy.config.all_agents
        self._has_daily_budget = any(a.subagents.budget.usd_per_day is not None for a in agents)

    def of(self, spec: RunSpec) -> list[Budget]:
        """The budgets that a run shares with others. Its group's comes first."""
        if not (spec.group or self._has_daily_budget or spec.tenant):
            return []
        config = self._policy.config
        limits: list[tuple[Account, float | None]] = []
        if group := self._registry.groups.get(spec.group) if spec.group else None:
            limits.append((Account("group", group.group_id), group.terms.total_usd))
        if self._has_daily_budget:
            agent = config.agent(session_keys.agent_of(config, spec.requester))
            limits.append(
                (Account("requester", spec.billed_to), agent.subagents.budget.usd_per_day)
            )
        if tenant := spec.tenant:
            limits.append((Account("tenant", tenant), tenants.daily_budget(config, tenant)))
        return [
            Budget(each, limit, self.spent(each)) for each, limit in limits if limit is not None
        ]

    def spent(self, account: Account) -> float:
        """What is stored, and what is on its way to the store."""
        registry, (kind, name) = self._registry, account
        if kind == "group":
            stored = registry.groups[name].usd + registry.groups[name].terms.earlier_usd
        elif kind == "tenant":
            stored = registry.spent_by_tenant(name)
        else:
            stored = registry.spent_today().get(name, 0)
        return stored + self._unstored.get(account, (0, 0))[1]

    def count_unstored(self, spec: RunSpec, writes: int, usd: float) -> None:
        accounts = [Account("requester", spec.billed_to)]
        accounts += [Account("tenant", tenant)] if (tenant := spec.tenant) else []
        accounts += [Account("group", spec.group)] if spec.group else []
        _count(self._unstored, accounts, writes, usd)

    def allowances(self, spec: RunSpec) -> tuple[Allowance, Allowance]:
        """The daily budget that has least left, and the group's."""
        daily: Allowance = (0, None)
        group = daily
        for account, limit, spent in sorted(self.of(spec), key=lambda b: b.spent - b.limit):
            if account.kind == "group":
                group = spent, limit
            else:
                daily = spent, limit
        return daily, group

    def reserve(self, run_id: str, budgets: list[Budget], model: str, input_tokens: int) -> bool:
        """Set a call's likely cost aside. False if it must wait for calls in flight to end."""
        input_usd = self._policy.price(model, Usage(input_tokens))
        usd = self._likely_cost(model, input_tokens, input_usd)
        for budget in budgets:
            calls, reserved = self._in_flight.get(budget.account, (0, 0))
            if calls and usd and not budget.has_room_for(reserved + usd):
                return False
        # The largest limit already holds back every other call, and keeps the sums finite.
        usd = min(usd, max(budget.limit for budget in budgets))
        accounts = tuple(budget.account for budget in budgets)
        self._reservations[run_id] = _Reservation(accounts, model, usd, input_usd or 0)
        _count(self._in_flight, accounts, 1, usd)
        return True

    def reserved(self, account: Account) -> float:
        return self._in_flight.get(account, (0, 0))[1]

    def learn(self, run_id: str, reply: ModelReply) -> None:
        """Take in the cost of a reserved call that has ended well."""
        if (reservation := self._reservations.get(run_id)) is None or reply.cost is None:
            return
        model, output = reservation.model, reply.usage.output if reply.usage else 0
        # A cached input costs less than was foreseen, which mustn't hide the cost of the output.
        output_usd = min(reply.cost, self._policy.price(model, Usage(output=output)) or 0)
        unforeseen = max(output_usd, reply.cost - reservation.input_usd)
        self._means[model] = self._means.get(model, Mean()).including(unforeseen)

    def release(self, run_id: str) -> bool:
        """Give back a run's reservation, and say whether it had one."""
        if reservation := self._reservations.pop(run_id, None):
            _count(self._in_flight, reservation.accounts, -1, -reservation.usd)
        return reservation is not None

    def _likely_cost(self, model: str, input_tokens: int, input_usd: float | None) -> float:
        if mean := self._means.get(model):
            return (input_usd or 0) + mean.usd
        longest = self._policy.config.model(model).max_tokens or _LONGEST_REPLY_TOKENS
        if (most := self._policy.price(model, Usage(input_tokens, longest))) is None:
            return math.inf
        return max(most, FIRST_RESERVATION_USD) if most else 0


def _count(
    totals: dict[Account, tuple[int, float]], accounts: Iterable[Account], count: int, usd: float
) -> None:
    """An account is dropped with its last item, so that rounding leaves nothing behind."""
    for account in accounts:
        count_before, usd_before = totals.pop(account, (0, 0))
        if count_before + count:
            totals[account] = count_before + count, usd_before + usd

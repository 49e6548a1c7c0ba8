"""Tokens and cost, as they are added up by tenant, day and model. Every database asks this."""

from msgspec import Struct

from subagents.domain.transcript import Entry, Spent, Usage

_NO_TOKENS = Usage()


class DailyUsage(Struct, frozen=True):
    """The calls to one model on one UTC day, such as "2026-01-31".

    `usage` and `cost` (USD) add up what is known. `unknown_cost` counts the calls that `cost`
    leaves out.
    """

    day: str
    model: str
    calls: int
    usage: Usage
    cost: float
    unknown_cost: int


class TenantUsage(Struct, frozen=True):
    """One tenant's calls over some days, as in `DailyUsage`. The host's own have the tenant ""."""

    tenant: str
    calls: int
    usage: Usage
    cost: float
    unknown_cost: int


def billed_call(entry: Entry) -> tuple[str, Usage, float | None] | None:
    """The model, tokens and cost of the call that an entry records, if it records one."""
    model, usage = getattr(entry, "model", None), getattr(entry, "usage", None)
    if not (usage or isinstance(entry, Spent) or (model and hasattr(entry, "cost"))):
        return None
    return model or "unknown", usage or _NO_TOKENS, getattr(entry, "cost", None)

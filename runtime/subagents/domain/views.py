"""The searches, rows and sums that a store and its clients both speak of."""

from typing import Literal

from msgspec import Struct

from subagents.domain.lifecycle import Reason, Status
from subagents.domain.metadata import Metadata
from subagents.domain.transcript import Entry, Usage

NO_LIMIT = 2**62
# The `detail` of a paused run, by what paused it.
PAUSED = "paused"
PAUSED_AT_LIMIT = "paused at its limit"
PAUSED_WITH_ITS = {whole: f"paused with its {whole}" for whole in ("group", "tenant", "supervisor")}
PAUSE_DETAILS = (PAUSED, PAUSED_AT_LIMIT, *PAUSED_WITH_ITS.values())


class RunSearch(Struct, frozen=True, kw_only=True):
    """What a run must match; None matches any.

    `text` is an id's start, or in a label, a task or a tenant. `before` is a row's number.
    A run that waits while it holds a slot is stored as `running`.
    """

    text: str | None = None
    id_prefix: str | None = None
    label: str | None = None
    session_key: str | None = None
    requester: str | None = None
    statuses: tuple[Status, ...] = ()
    reason: Reason | None = None
    before: int | None = None
    waits_for_code: bool = False
    metadata: Metadata = ()
    with_groups: bool = True


class StoredStep(Struct, frozen=True, gc=False):
    """An entry with its place. `elapsed` is its run's seconds of running time by then."""

    number: int
    run_id: str
    elapsed: float
    entry: Entry


class Waits(Struct, frozen=True):
    """How many runs have left their slots to wait for a model, and the open questions by kind."""

    for_model: int
    questions: dict[str, int]
    next_expiry: float | None


class StoredSteer(Struct, frozen=True, gc=False):
    """A steer that the child has yet to read."""

    text: str
    interrupt: bool = False


class DailyUsage(Struct, frozen=True):
    """The calls to one model on one day.

    Attributes:
        day: The UTC date, such as "2026-01-31".
        model: A `provider/model` name.
        calls: How many calls there were.
        usage, cost: Their tokens and their USD, as far as those are known.
        unknown_cost: How many of the calls `cost` leaves out.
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


class WaitEnding(Struct, frozen=True):
    """`answer` is a completed wait's, as JSON, until the first of its runs is forgotten."""

    status: Literal["completed", "cancelled"]
    answer: str | None = None

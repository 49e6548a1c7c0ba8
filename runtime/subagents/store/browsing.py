"""The reads that serve an operator: searching, paging and adding up all that is stored."""

from typing import Protocol

from msgspec import Struct

from subagents.domain.lifecycle import Reason, Status
from subagents.domain.transcript import Entry
from subagents.store.records import RunRow, StoredSteer
from subagents.store.usage import DailyUsage, TenantUsage


class RunSearch(Struct, frozen=True, kw_only=True):
    """What a run must match; None matches any. `text` is an id's start, or in a label or task.

    `before` is a row's number. A run that waits while it holds a slot is stored as `running`.
    """

    text: str | None = None
    id_prefix: str | None = None
    label: str | None = None
    session_key: str | None = None
    requester: str | None = None
    statuses: tuple[Status, ...] = ()
    reason: Reason | None = None
    before: int | None = None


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


class Browsing(Protocol):
    """A part of `Reader`."""

    def search_runs(self, search: RunSearch, limit: int) -> list[RunRow]:
        """Newest first, archived or not."""

    def steps_after(
        self, session: int, after: int, limit: int, last_run: int | None = None
    ) -> list[StoredStep]:
        """A session's steps with a number above `after`, without any that are corrupt.

        With `last_run`, a row's number, those of later runs are left out.
        """

    def unread_steers(self, run: int) -> list[StoredSteer]: ...

    def has_question(self, question_id: str) -> bool:
        """Whether it is stored, open or settled."""

    def waits(self) -> Waits: ...

    def dependent_count(self) -> int:
        """How many runs are parked until those that they come after have ended."""

    def daily_usage(self, first_day: int) -> list[DailyUsage]:
        """By day, and then by model."""

    def tenant_usage(self, first_day: int, limit: int) -> list[TenantUsage]:
        """Those that spent most come first."""

    def last_number(self) -> int:
        """The highest number of a run or a steer."""

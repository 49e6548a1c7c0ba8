"""Pausing and resuming a run, a group, a tenant or the whole supervisor.

A run with a pause of its own leaves the queue. Under any other pause it stays in its lane, so that
no row need be written for it.
"""

from typing import Any, ClassVar

from msgspec.json import encode
from msgspec.structs import replace

from subagents.domain.lifecycle import (
    ALL_TENANTS,
    CLOSING,
    FOR_MEMBERS,
    FOR_MODEL,
    IN_QUEUE,
    NOT_PAUSED,
    PAUSED,
    PausedBy,
)
from subagents.errors import Forbidden
from subagents.store import groups
from subagents.store.changes import PauseChanged, ScopePaused
from subagents.store.operations import moves, outages, outbox
from subagents.store.records import Progress, RunRow
from subagents.store.rows import IS_PAUSED, run_numbered, unfinished, unfinished_with_id
from subagents.store.transaction import Operation, Transaction


class Pause(Operation[bool], frozen=True):
    """Pause a run or a group. Gives False if that was so already, or it is too late."""

    run_id: str
    by: PausedBy

    def apply(self, tx: Transaction) -> bool:
        row = changeable(tx, self.run_id)
        return row is not None and mark(tx, row, row.paused | self.by)


class PauseAtLimit(Operation[None], frozen=True):
    """Pause a run or a group and announce why, unless it has been updated since its `revision`."""

    is_retried: ClassVar[bool] = True
    run_id: str
    revision: int
    why: str

    def apply(self, tx: Transaction) -> None:
        row = changeable(tx, self.run_id)
        is_current = row is not None and row.spec.revision == self.revision
        if row and is_current and mark(tx, row, row.paused | PausedBy.LIMIT):
            outbox.insert_pause(tx, row, self.why)


class Resume(Operation[bool | Forbidden], frozen=True):
    """Resume a run or a group. If it was paused at a limit and is still there, it stays paused."""

    run_id: str
    by: PausedBy

    def apply(self, tx: Transaction) -> bool | Forbidden:
        if (row := changeable(tx, self.run_id)) is None:
            return False
        if PausedBy.OPERATOR in row.paused and self.by is not PausedBy.OPERATOR:
            return Forbidden("only the operator can lift the operator's pause")
        return mark(tx, row, PausedBy.LIMIT if stays_at_limit(tx, row) else NOT_PAUSED)


class PauseScope(Operation[bool], frozen=True):
    """Pause or resume a tenant, or `ALL_TENANTS`. Gives False if that was so already."""

    scope: str
    on: bool

    def apply(self, tx: Transaction) -> bool:
        insert = "INSERT INTO pauses VALUES (?) ON CONFLICT DO NOTHING"
        write = insert if self.on else "DELETE FROM pauses WHERE scope = ?"
        if not tx.db.execute(write, (self.scope,)).rowcount:
            return False
        tx.report(ScopePaused(self.scope, self.on))
        change_clocks = _stop_outage_clocks if self.on else restart_outage_clocks
        if self.scope == ALL_TENANTS:
            change_clocks(tx, "TRUE", {})
        else:
            change_clocks(tx, "+tenant = :tenant", {"tenant": self.scope})
        return True


def changeable(tx: Transaction, run_id: str) -> RunRow | None:
    """A run's or a group's row, or None once its ending is stored."""
    row = unfinished_with_id(tx.db, run_id)
    return row if row and row.state != CLOSING else None


def covers(tx: Transaction, row: RunRow) -> bool:
    """Whether any pause holds a run back."""
    return tx.db.exists(f"runs WHERE number = ? AND {IS_PAUSED}", (row.number,))


def stays_at_limit(tx: Transaction, row: RunRow) -> bool:
    """Whether a run or a group is paused at a limit that it still meets.

    A daily budget isn't known here. A run that resumes and meets that one pauses again.
    """
    if PausedBy.LIMIT not in row.paused:
        return False
    if row.state != FOR_MEMBERS:
        return bool(unfinished(tx.db, row.number).progress.tally.spent_budget(row.spec))
    total_usd = groups.terms_of(tx.db, row.number).total_usd
    return total_usd is not None and groups.spent(tx.db, row.number) >= total_usd


def mark(tx: Transaction, row: RunRow, paused: PausedBy) -> bool:
    """Store who has paused a run or a group, and requeue it. Gives whether that is a change."""
    if paused == row.paused:
        return False
    tx.db.execute("UPDATE runs SET paused = ? WHERE number = ?", (int(paused), row.number))
    if PausedBy.LIMIT in row.paused & ~paused:
        outbox.withdraw_pause(tx, row.spec.run_id)
    row = replace(row, paused=paused)
    if row.state == FOR_MEMBERS:
        (_stop_outage_clocks if paused else restart_outage_clocks)(tx, *members_of(tx, row))
    elif row.state in IN_QUEUE or (row.state == PAUSED and not paused):
        row = requeue(tx, row)
    tx.report(PauseChanged(row))
    return True


def requeue(tx: Transaction, row: RunRow) -> RunRow:
    """Put a run where it now belongs. If it was waiting for a model, that wait is over."""
    if row.state == FOR_MODEL:
        progress = row.progress or Progress()
        seconds = moves.count_model_wait(tx, row, progress, row.elapsed)
        row = replace(row, elapsed=round(row.elapsed + seconds, 3))
        tx.db.execute(
            "UPDATE runs SET elapsed = ?, progress = ? WHERE number = ?",
            (row.elapsed, encode(progress), row.number),
        )
    after_restart = tx.db.scalar("SELECT after_restart FROM runs WHERE number = ?", (row.number,))
    return moves.enqueue(tx, row, bool(after_restart))


def members_of(tx: Transaction, group: RunRow) -> tuple[str, dict[str, Any]]:
    """A condition for a group's members, and its values."""
    return groups.MEMBERS, groups.span_of(tx.db, group.number)


def restart_outage_clocks(tx: Transaction, where: str, values: dict[str, Any]) -> None:
    """An outage counts against these queued runs only from now, as they couldn't start anyway."""
    if outages.load(tx.db):
        update = f"UPDATE runs SET queued_at = :now WHERE lane IS NOT NULL AND {where}"
        tx.db.execute(update, {**values, "now": tx.now})


def _stop_outage_clocks(tx: Transaction, where: str, values: dict[str, Any]) -> None:
    """Requeue the runs that wait for a model, so that their timeouts stop during the pause."""
    query = f"SELECT number FROM runs INDEXED BY runs_for_model WHERE reason = 'model' AND {where}"
    for (number,) in sorted(tx.db.execute(query, values).fetchall()):
        requeue(tx, run_numbered(tx.db, number))

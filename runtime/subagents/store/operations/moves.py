"""The only writer of a run's phase. Every move is looked up in `domain/lifecycle.py`'s table."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.json import encode
from msgspec.structs import replace

from subagents.domain import lifecycle
from subagents.domain.conclusion import Conclusion
from subagents.domain.lifecycle import (
    FOR_MODEL,
    FOR_TIME,
    IN_QUEUE,
    PARKED,
    QUEUED,
    RUNNING,
    State,
    Trigger,
)
from subagents.domain.runs import RunSpec
from subagents.domain.text import casefold_label
from subagents.store import metadata
from subagents.store.changes import DeadlineSet, Moved
from subagents.store.connection import Fenced, Lookup
from subagents.store.records import Lane, Progress, RunRow, lane_of
from subagents.store.rows import name_of
from subagents.store.transaction import Transaction

# Stored times are rounded more coarsely than the clock that set the timer.
TOLERANCE = 0.001

_INSERT = (
    "INSERT INTO runs (number, session, position, id, requester, agent, label, idempotency_key, "
    "thread, cleanup, group_number, spec, phase, reason, attempt, lane, queued_at, started_at)"
)
_MARKS = f"({', '.join('?' * 18)})"
_INSERT_ONE = f"{_INSERT} VALUES {_MARKS}"
_GUARD = "WHERE number = ? AND (phase = ? AND attempt = ? OR ?)"
_MOVE = (
    "UPDATE runs SET phase = ?, reason = ?, attempt = ?, lane = ?, queued_at = ?, "
    f"started_at = coalesce(started_at, ?), after_restart = NULLIF(?, FALSE) {_GUARD}"
)
_END = (
    "UPDATE runs SET phase = ?, reason = ?, attempt = ?, lane = NULL, queued_at = NULL, "
    "after_restart = NULL, progress = NULL, due_at = NULL, "
    f"status = ?, ended_at = ?, archive_at = ?, erase_at = ?, outcome = ?, result = ? {_GUARD}"
)
_ATTEMPT = Lookup("runs", "number", "attempt", "phase = 'running'")


def add(tx: Transaction, spec: RunSpec, number: int, session: int, trigger: Trigger) -> RunRow:
    """Store a new run."""
    state = lifecycle.next_state(None, trigger)
    lane = lane_of(spec) if state == QUEUED else None
    tx.db.defer(_INSERT_ONE, _columns(spec, number, session, None, state, lane))
    if spec.metadata:
        metadata.add(tx.db, [(number, spec)])
    row = RunRow(spec, number, session, state, int(state == RUNNING), lane)
    _report(tx, None, row)
    return row


def add_members(tx: Transaction, group: int, specs: Iterable[RunSpec]) -> dict[Lane, int]:
    """Queue a group's members, with the numbers after its own. Gives how many each lane got.

    There may be 100,000, so they are reported as a whole, and alike ones share a lane's object.
    """
    state = lifecycle.next_state(None, Trigger.NEEDS_SLOT)
    lanes: dict[object, Lane] = {}
    sizes: dict[Lane, int] = {}
    with_metadata = []

    def rows() -> Iterator[tuple[Any, ...]]:
        for number, spec in enumerate(specs, group + 1):
            if (lane := lanes.get(alike := (spec.agent_id, spec.models, spec.priority))) is None:
                lane = lanes[alike] = lane_of(spec)
            sizes[lane] = sizes.get(lane, 0) + 1
            if spec.metadata:
                with_metadata.append((number, spec))
            yield _columns(spec, number, number, group, state, lane)

    tx.db.insert_rows(_INSERT, _MARKS, rows())
    metadata.add(tx.db, with_metadata)
    return sizes


def move(tx: Transaction, row: RunRow, trigger: Trigger, after_restart: bool = False) -> RunRow:
    """Raises `Fenced` if the stored phase or attempt isn't `row`'s. A start adds an attempt."""
    state = lifecycle.next_state(row.state, trigger)
    lane = _lane_for(row, state) if state in IN_QUEUE else None
    attempt, queued_at = row.attempt + (state == RUNNING), tx.now if lane else None
    started_at = tx.now if state == RUNNING and attempt == 1 else None
    new = (*state, attempt, lane and name_of(lane), queued_at, started_at, after_restart)
    guard = (row.number, row.state.phase, row.attempt, row.is_damaged)
    tx.db.defer(_MOVE, (*new, *guard), only_row=row.number)
    moved = replace(row, state=state, attempt=attempt, lane=lane, queued_at=queued_at)
    _report(tx, row, moved)
    return moved


def end(tx: Transaction, row: RunRow, conclusion: Conclusion) -> None:
    """As `move`, for a run's last move, which stores the outcome in the same statement."""
    state, outcome = lifecycle.next_state(row.state, Trigger.ENDS), conclusion.outcome
    # A run that is to be erased at once is erased when its announce is acknowledged, not swept.
    erase_at = None if conclusion.erase_at == conclusion.ended_at else conclusion.erase_at
    times = (conclusion.ended_at, conclusion.archive_at, erase_at)
    brief = encode(replace(outcome, result="", output=None))
    whole = encode((outcome.result, outcome.output))
    new = (*state, row.attempt, str(outcome.status), *times, brief, whole)
    guard = (row.number, row.state.phase, row.attempt, row.is_damaged)
    tx.db.defer(_END, (*new, *guard), only_row=row.number)
    _report(tx, row, replace(row, state=state, lane=None, queued_at=None))


def enqueue(tx: Transaction, row: RunRow, after_restart: bool = False) -> RunRow:
    """Queue a run that waits for nothing else, unless it has a pause of its own."""
    return move(tx, row, Trigger.PAUSES if row.paused else Trigger.NEEDS_SLOT, after_restart)


def is_early(tx: Transaction, spec: RunSpec) -> bool:
    return spec.start_at is not None and spec.start_at > tx.now


def set_due_at_start(tx: Transaction, row: RunRow) -> None:
    """Deadlines are acted on up to `TOLERANCE` early, and a run must never start early."""
    set_due(tx, row.number, (row.spec.start_at or 0) + TOLERANCE)


def set_due(tx: Transaction, number: int, due_at: float) -> None:
    stored = due_at if due_at < math.inf else None
    tx.db.execute("UPDATE runs SET due_at = ? WHERE number = ?", (stored, number))
    if stored is not None:
        tx.report(DeadlineSet(stored))


def count_model_wait(tx: Transaction, row: RunRow, progress: Progress, elapsed: float) -> float:
    """Add a wait that ends now to `progress`. Gives the part of it that is running time."""
    waited = max(0, tx.now - (row.queued_at or tx.now))
    counted = min(waited, max(0, row.spec.timeout - elapsed)) if row.spec.timeout else waited
    progress.idle += counted
    progress.waited += 0 if progress.paced else waited
    return counted


def next_due(tx: Transaction) -> float | None:
    due_at = tx.db.scalar("SELECT min(due_at) FROM runs WHERE due_at IS NOT NULL")
    return None if due_at is None else float(due_at)


def end_queued(tx: Transaction, where: str, also_set: str, values: dict[str, Any]) -> None:
    """End many queued runs in one statement. The caller reports them as a whole."""
    state = lifecycle.next_state(QUEUED, Trigger.ENDS)
    tx.db.execute(
        f"UPDATE runs SET phase = '{state.phase}', lane = NULL, queued_at = NULL, due_at = NULL, "
        f"{also_set} WHERE phase = '{QUEUED.phase}' AND {where}",
        values,
    )


def check_is_running(tx: Transaction, row: RunRow) -> None:
    """Raises `Fenced` unless this attempt is the run's current one."""
    if tx.db.expect(_ATTEMPT, row.number, likely=(row.attempt,)) != (row.attempt,):
        raise Fenced


def _lane_for(row: RunRow, state: State) -> Lane:
    if state == FOR_MODEL and row.progress and row.progress.models_left:
        # Even a suspect waits with its models, as the suspects' lane is never held back for one.
        return lane_of(replace(row.spec, models=row.progress.models_left))
    return lane_of(row.spec, row.crashes)


def _report(tx: Transaction, before: RunRow | None, after: RunRow) -> None:
    tx.report(Moved(before, after))
    if after.state == FOR_TIME:
        set_due_at_start(tx, after)
    # The parked runs are counted, so that opening a store needn't read them.
    if change := (after.state in PARKED) - (before is not None and before.state in PARKED):
        requester = after.spec.requester
        tx.db.execute(
            "INSERT INTO parked_counts VALUES (?, ?) "
            "ON CONFLICT (requester) DO UPDATE SET runs = parked_counts.runs + excluded.runs",
            (requester, change),
        )
        if change < 0:
            query = "DELETE FROM parked_counts WHERE requester = ? AND runs <= 0"
            tx.db.execute(query, (requester,))


def _columns(
    spec: RunSpec, number: int, session: int, group: int | None, state: State, lane: Lane | None
) -> tuple[Any, ...]:
    """A new run's values for `_INSERT`."""
    starts, label = state == RUNNING, spec.label and casefold_label(spec.label)
    return (
        *(number, session, number, spec.run_id, spec.requester, spec.agent_id),
        *(label, spec.idempotency_key, spec.thread, spec.cleanup),
        *(group, encode(spec), *state, int(starts), lane and name_of(lane)),
        *(spec.created_at if lane else None, spec.created_at if starts else None),
    )

"""Moving a run into and out of the queue, and the guard on an attempt."""

from msgspec.structs import replace

from subagents.store.operations import Claim, ClaimLead, Fenced, Left
from subagents.store.records import Attempt, Unfinished, lane_of, waits_for_host
from subagents.store.sql.connection import Connection
from subagents.store.sql.inputs import attach_results
from subagents.store.sql.rows import FOR_ANSWER, RUNNING, run_numbered, unfinished

# Assignments that take a run out of the queue. Its `position` stays, for when it comes back.
OUT_OF_QUEUE = "lane = NULL, queued_at = NULL, delayed = NULL, parked = NULL, after_restart = NULL"


def fenced(db: Connection, attempt: Attempt) -> Fenced | None:
    """None if the run is running this attempt."""
    query = f"SELECT attempt FROM runs WHERE number = ? AND {RUNNING}"
    rows = db.expect(query, (attempt.row,), likely=(current := [(attempt.number,)]))
    if rows == current:
        return None
    return Fenced(replace(attempt, number=rows[0][0]) if rows else None)


def claim(db: Connection, op: Claim) -> Unfinished | None:
    query = (
        "SELECT position, number FROM runs WHERE requester = ? AND lane = ? "
        "AND +ended_at IS NULL ORDER BY position LIMIT 1"
    )
    heads = [db.execute(query, (lane.requester, lane.name)) for lane in op.lanes]
    first = min((row for head in heads for row in head), default=None)
    return begin_attempt(db, first[1], op.now) if first else None


def claim_lead(db: Connection, op: ClaimLead) -> Unfinished | None:
    row = db.execute(
        "SELECT number FROM runs WHERE id = ? AND parked IS NOT NULL", (op.run_id,)
    ).fetchone()
    if row is None:
        return None
    run = begin_attempt(db, row[0], op.now)
    count_parked(db, run.requester, -1)
    return run


def begin_attempt(db: Connection, number: int, now: float | None = None) -> Unfinished:
    """The attempt is counted before it can do any harm, so that one which crashes the host is.

    `now` is None for an attempt that only ends the run.
    """
    run = unfinished(db, number, next_attempt=True)
    db.execute(
        f"UPDATE runs SET state = 'running', attempt = ?, {OUT_OF_QUEUE}, "
        "started_at = coalesce(started_at, ?) WHERE number = ?",
        (run.attempt.number, now if run.attempt.number == 1 else None, number),
    )
    return attach_results(db, run) if run.spec.after and not run.problem else run


def enqueue(
    db: Connection,
    number: int,
    crashes: int,
    now: float,
    *,
    delayed: bool = False,
    to_back: bool = False,
) -> Left:
    """Queue a run that is running or was parked. A lead's run is parked for its host instead."""
    row = run_numbered(db, number)
    spec = row.spec
    if waits_for_host(spec):
        return set_parked(db, number)
    if delayed and row.progress and row.progress.models_left:
        # Even a suspect waits with its models, as the suspects' lane is never held back for one.
        spec, crashes = replace(spec, models=row.progress.models_left), 0
    lane, position = lane_of(spec, crashes), None
    if to_back:
        query = "SELECT max(position) + 1 FROM runs WHERE requester = ? AND lane = ?"
        position = db.execute(query, (lane.requester, lane.name)).fetchone()[0]
    db.execute(
        "UPDATE runs SET state = replace(state, 'running', 'queued'), lane = ?, "
        "position = coalesce(?, position, number), "
        "queued_at = ?, delayed = ?, parked = NULL WHERE number = ?",
        (lane.name, position, now, delayed or None, number),
    )
    return Left(run_numbered(db, number), lane)


def set_parked(db: Connection, number: int) -> Left:
    db.execute(
        f"UPDATE runs SET state = 'queued', parked = {FOR_ANSWER} WHERE number = ?", (number,)
    )
    row = run_numbered(db, number)
    count_parked(db, row.spec.requester, 1)
    return Left(row, None)


def wake(db: Connection, number: int, now: float) -> Left | None:
    """Queue a run if it is parked."""
    query = "SELECT requester, crashes FROM runs WHERE number = ? AND parked IS NOT NULL"
    if (row := db.execute(query, (number,)).fetchone()) is None:
        return None
    count_parked(db, row[0], -1)
    return enqueue(db, number, row[1], now)


def count_parked(db: Connection, requester: str, change: int) -> None:
    db.execute(
        "INSERT INTO parked_counts VALUES (?, ?) "
        "ON CONFLICT (requester) DO UPDATE SET runs = parked_counts.runs + excluded.runs",
        (requester, change),
    )
    if change < 0:
        db.execute("DELETE FROM parked_counts WHERE requester = ? AND runs <= 0", (requester,))

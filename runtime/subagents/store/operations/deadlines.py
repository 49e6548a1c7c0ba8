"""Every stored deadline: a start, a question's expiry, a wait for a model, and its timeout.

A run's `due_at` is never later than its next deadline. An earlier one only costs an extra check.
"""

import math
from collections.abc import Mapping

from msgspec import Struct

from subagents.domain.conclusion import waited_too_long
from subagents.domain.lifecycle import FOR_MEMBERS, FOR_MODEL, FOR_TIME, Status
from subagents.domain.runs import Ending
from subagents.store.changes import GroupReleased
from subagents.store.operations import endings, moves, pauses, questions
from subagents.store.operations.moves import TOLERANCE, set_due
from subagents.store.records import Lane, Progress, RunRow
from subagents.store.rows import name_of, run_numbered
from subagents.store.transaction import Operation, Transaction

_CHUNK = 200


class ModelHold(Struct, frozen=True):
    """No model of a lane has been usable `since`, and none will be `until`. `why` is the cause."""

    since: float
    until: float
    max_wait: float
    why: str


class PassDeadlines(Operation[float], frozen=True):
    """Act on some deadlines that have passed. Gives the time of the next, or infinity.

    A wait for a model counts only while its lane is in `holds`. The deadlines in the `changed`
    lanes are worked out again.
    """

    holds: Mapping[Lane, ModelHold]
    changed: tuple[Lane, ...]

    def apply(self, tx: Transaction) -> float:
        db, due, lanes = tx.db, tx.now + TOLERANCE, dict.fromkeys(self.changed)
        query = f"SELECT number, session FROM runs WHERE due_at <= ? ORDER BY due_at LIMIT {_CHUNK}"
        for number, session in db.execute(query, (due,)).fetchall():
            questions.expire(tx, session, number, due)
            row = run_numbered(db, number)
            if row.state in (FOR_TIME, FOR_MEMBERS):
                _start_on_time(tx, row)
                continue
            if row.lane and row.lane in self.holds:
                lanes[row.lane] = None
            end_if_overdue(tx, row, self.holds.get(row.lane) if row.lane else None)
        for lane in lanes:
            _end_overdue_in_lane(tx, lane, self.holds[lane])
        due_at = moves.next_due(tx)
        return math.inf if due_at is None else due_at


def _start_on_time(tx: Transaction, row: RunRow) -> None:
    set_due(tx, row.number, math.inf)
    if row.state == FOR_TIME:
        moves.enqueue(tx, row)
    elif not tx.db.exists("dependencies WHERE dependent = ? AND NOT met", (row.number,)):
        pauses.restart_outage_clocks(tx, *pauses.members_of(tx, row))
        tx.report(GroupReleased(row.spec.run_id))


def end_if_overdue(tx: Transaction, row: RunRow, hold: ModelHold | None) -> bool:
    """Gives whether it ended the run. If not, it stores the run's next deadline."""
    verdict = _ending_or_deadline(row, hold, tx.now)
    if isinstance(verdict, Ending):
        endings.end_row(tx, row.number, verdict)
        return True
    query = "SELECT min(expires_at) FROM questions WHERE session = ? AND run = ?"
    expiry = tx.db.scalar(query, (row.session, row.number))
    set_due(tx, row.number, verdict if expiry is None else min(verdict, expiry))
    return False


def _end_overdue_in_lane(tx: Transaction, lane: Lane, hold: ModelHold) -> None:
    """Runs that have started each have their own deadline. The others fall due in queue order."""
    db, whose = tx.db, (lane.requester, name_of(lane))
    in_lane = "SELECT number FROM runs WHERE requester = ? AND lane = ? AND"
    for (number,) in db.execute(f"{in_lane} reason = 'model'", whose).fetchall():
        end_if_overdue(tx, run_numbered(db, number), hold)
    query = f"{in_lane} reason IS NULL ORDER BY position LIMIT {_CHUNK}"
    for place, (number,) in enumerate(db.execute(query, whose).fetchall(), 1):
        if place == _CHUNK:  # the next commit goes on from here
            set_due(tx, number, tx.now)
        elif not end_if_overdue(tx, run_numbered(db, number), hold):
            return


def _ending_or_deadline(row: RunRow, hold: ModelHold | None, now: float) -> Ending | float:
    progress, queued_at = row.progress or Progress(), row.queued_at or 0
    times_out_at = gives_up_at = math.inf
    began = max(queued_at, hold.since) if hold else queued_at
    # A run's timeout goes on through its turn at a model, but not through a wait for a slot.
    if row.spec.timeout and row.state == FOR_MODEL and (hold or progress.paced):
        times_out_at = (queued_at if progress.paced else began) + row.spec.timeout - row.elapsed
    if times_out_at <= now + TOLERANCE:
        return Ending(Status.TIMEOUT)
    if hold:
        gives_up_at = began + hold.max_wait - progress.waited
        if gives_up_at <= now + TOLERANCE or gives_up_at < hold.until - TOLERANCE:
            return waited_too_long(hold.why, hold.max_wait)
    return min(gives_up_at, times_out_at)

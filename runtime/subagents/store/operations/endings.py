"""The one way for a run to end, and all that follows for its group and the runs after it.

It all commits together, so a crash never leaves a dependent behind, or a group unannounced.
"""

from enum import Enum, auto
from functools import partial
from typing import ClassVar

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import astuple, replace

from subagents.domain import groups as domain
from subagents.domain.announce import is_announced
from subagents.domain.conclusion import Conclusion, conclude, retention_of
from subagents.domain.lifecycle import (
    CLOSING,
    FOR_MEMBERS,
    FOR_MODEL,
    FOR_RUNS,
    RUNNING,
    Status,
    Trigger,
)
from subagents.domain.runs import Ending, Kind, interrupted
from subagents.domain.tally import Tally
from subagents.domain.transcript import EndDecided, Entry
from subagents.store import groups
from subagents.store.changes import Closing, Ended, GroupReleased, GroupStopped
from subagents.store.connection import Lookup
from subagents.store.groups import MEMBERS
from subagents.store.operations import moves, outbox, questions, retention, retries, steps
from subagents.store.records import CORRUPT, Progress, RunRow
from subagents.store.rows import (
    lane_named,
    run_numbered,
    unfinished,
    unfinished_with_id,
    unread_steers,
)
from subagents.store.transaction import Operation, Transaction

_NEVER_STARTED = (
    f"{MEMBERS} AND lane IS NOT NULL AND attempt = 0 AND number NOT IN (SELECT run FROM steers)"
)
_TIES = Lookup(
    "runs",
    "number",
    "group_number, EXISTS (SELECT 1 FROM steers WHERE run = runs.number), "
    "EXISTS (SELECT 1 FROM questions WHERE session = runs.session AND expires_at IS NOT NULL), "
    "EXISTS (SELECT 1 FROM dependencies WHERE dependent = runs.number) "
    "OR EXISTS (SELECT 1 FROM dependencies WHERE dependency = runs.number)",
)
_GOES_ON = Lookup("groups", "number", "unfinished != 0")
_LAST_NTH = "(SELECT last_nth FROM groups WHERE groups.number = :group)"
_NUMBER_ENDING = f"UPDATE runs SET ended_nth = {_LAST_NTH} WHERE number = :run"


class Ties(Struct, frozen=True):
    """What else must be updated when a run ends. `group` is its group's number.

    `group_goes_on` is only a guess, which saves a read if it is right.
    """

    group: int | None = None
    has_steers: bool = False
    has_questions: bool = False
    has_dependencies: bool = False
    group_goes_on: bool = False


def ties_of(tx: Transaction, row: RunRow) -> Ties:
    return Ties(*tx.db.look_up(_TIES, row.number) or ())


def likely_ties(tx: Transaction, row: RunRow, group_goes_on: bool) -> Ties:
    """As `ties_of`, for a run that is likely to have none but its group."""
    found = tx.db.expect(_TIES, row.number, likely=(row.group_number, False, False, False))
    return replace(Ties(*found or ()), group_goes_on=group_goes_on)


def end(
    tx: Transaction, row: RunRow, progress: Progress, elapsed: float, ending: Ending, ties: Ties
) -> None:
    """End a run. If it may have a worktree open, only its ending is stored until that is closed."""
    has_started = row.attempt > 0 or row.session != row.number
    if not (row.spec.worktree and has_started):
        _conclude(tx, row, progress, elapsed, ending, ties)
        return
    steps.save_progress(tx, row, progress, elapsed)
    steps.insert(tx, row, (EndDecided(*astuple(ending)),), elapsed)
    questions.close_all(tx, row)
    moves.move(tx, row, Trigger.MUST_CLOSE)
    tx.report(Closing(row.spec, progress.tally.changed_files))


def end_row(tx: Transaction, number: int, ending: Ending, closes_worktree: bool = True) -> None:
    """End a run that has no child, from what is stored of it."""
    run = unfinished(tx.db, number)
    row, progress, elapsed = run.row, run.progress, run.elapsed
    if bill := progress.open_call:  # its host died during this call
        progress.open_call = None
        progress.tally.add(bill)
        steps.add(tx, row, (bill,), elapsed)
    if row.state == FOR_MODEL:
        elapsed += moves.count_model_wait(tx, row, progress, elapsed)
    elapsed = round(elapsed, 3)
    if closes_worktree and retries.start_again(tx, row, progress.tally, ending):
        return
    finish = end if closes_worktree and row.state != CLOSING else _conclude
    ties = ties_of(tx, row)
    finish(tx, row, progress, elapsed, progress.tally.ending or ending, ties)


class RowEnd(Enum):
    ENDED = auto()
    TOO_LATE = auto()
    IS_RUNNING = auto()


class EndRow(Operation[RowEnd], frozen=True):
    """End a run that isn't running.

    With `at_once`, as when its writes fail, it ends in any phase, and its worktree is left open.
    """

    is_retried: ClassVar[bool] = True
    run_id: str
    ending: Ending
    at_once: bool = False

    def apply(self, tx: Transaction) -> RowEnd:
        row = unfinished_with_id(tx.db, self.run_id)
        if row is None or row.spec.kind is Kind.GROUP:
            return RowEnd.TOO_LATE
        if not self.at_once and row.state in (RUNNING, CLOSING):
            return RowEnd.IS_RUNNING if row.state == RUNNING else RowEnd.TOO_LATE
        end_row(tx, row.number, self.ending, closes_worktree=not self.at_once)
        return RowEnd.ENDED


class StoreClosing(Operation[None], frozen=True):
    """Store what became of a closing run's worktree, and so end it."""

    is_retried: ClassVar[bool] = True
    run_id: str
    entries: tuple[Entry, ...]

    def apply(self, tx: Transaction) -> None:
        if (row := unfinished_with_id(tx.db, self.run_id)) and row.state == CLOSING:
            steps.insert(tx, row, self.entries, row.elapsed)
            end_row(tx, row.number, interrupted(CORRUPT))  # used only if its ending is lost


class StopGroup(Operation[bool], frozen=True):
    """End a group's members that hold no slot. Gives False if it is too late."""

    group_id: str
    ending: Ending

    def apply(self, tx: Transaction) -> bool:
        row = unfinished_with_id(tx.db, self.group_id)
        return bool(row and row.state == FOR_MEMBERS and _stop_group(tx, row.number, self.ending))


def follow_stopped_group(tx: Transaction, row: RunRow) -> None:
    """End a member that has just left memory, if its group was stopped while it was running."""
    if ending := groups.member_stopped_by(tx.db, row.spec):
        tx.follow_ups.append(partial(EndRow(row.spec.run_id, ending).apply, tx))


def release_if_ready(tx: Transaction, number: int) -> None:
    """Start or fail a dependent, if all that it comes after have ended."""
    waits = tx.db.execute(
        "SELECT met, status, coalesce(label, id) FROM dependencies "
        "JOIN runs ON number = dependency WHERE dependent = ? ORDER BY dependency",
        (number,),
    ).fetchall()
    if not (waits and all(met for met, *_ in waits)):
        return
    row = run_numbered(tx.db, number)
    failed = [(name, status) for _, status, name in waits if status != "success"]
    ending = (
        domain.dependency_failed(*failed[0]) if failed and not row.spec.allow_failures else None
    )
    if row.state == FOR_MEMBERS and ending:
        _stop_group(tx, number, ending)
    elif row.state == FOR_MEMBERS:
        # A group that has a `due_at` is released later, at its `start_at`.
        if tx.db.exists("runs WHERE number = ? AND due_at IS NULL", (number,)):
            tx.report(GroupReleased(row.spec.run_id))
    elif row.state == FOR_RUNS and ending:
        end_row(tx, number, ending)
    elif row.state == FOR_RUNS and moves.is_early(tx, row.spec):
        moves.move(tx, row, Trigger.NEEDS_TIME)
    elif row.state == FOR_RUNS:
        moves.enqueue(tx, row)


def _conclude(
    tx: Transaction, row: RunRow, progress: Progress, elapsed: float, ending: Ending, ties: Ties
) -> None:
    unread = [s.text for s in unread_steers(tx.db, row.number).values()] if ties.has_steers else ()
    tally, waits = progress.tally, (progress.waited, progress.idle)
    conclusion = conclude(row.spec, tally, ending, elapsed, unread, tx.archive, tx.now, *waits)
    _store_outcome(tx, row, conclusion, ties)


def _store_outcome(tx: Transaction, row: RunRow, end: Conclusion, ties: Ties) -> None:
    db, outcome, erases_at_once = tx.db, end.outcome, end.erase_at == end.ended_at
    moves.end(tx, row, end)
    tx.report(Ended(row.spec, end))
    if ties.has_steers:
        db.execute("DELETE FROM steers WHERE run = ?", (row.number,))
    if ties.has_questions:
        questions.close_all(tx, row)
    if row.spec.on_limit == "pause":
        outbox.withdraw_pause(tx, row.spec.run_id)
    if end.announce:
        outbox.insert(tx, end.announce, row.session if erases_at_once else None)
    elif erases_at_once:
        retention.erase_once_announced(db, row.session)
    if ties.group is not None:
        is_unpriced = outcome.turns > 0 and outcome.cost is None
        _count_members(tx, ties.group, outcome.status, 1, 1, is_unpriced)
        db.execute(_NUMBER_ENDING, {"group": ties.group, "run": row.number})
        _close_or_stop_group(tx, ties.group, outcome.status, ties.group_goes_on)
    if ties.has_dependencies:
        db.execute("DELETE FROM dependencies WHERE dependent = ?", (row.number,))
        _meet_dependencies(tx, "dependency = ?", (row.number,))


def _meet_dependencies(tx: Transaction, where: str, values: object) -> None:
    query = f"SELECT DISTINCT dependent FROM dependencies WHERE {where} ORDER BY dependent"
    for (dependent,) in tx.db.execute(query, values).fetchall():
        tx.follow_ups.append(partial(release_if_ready, tx, dependent))
    tx.db.execute(f"UPDATE dependencies SET met = TRUE WHERE {where}", values)


def _count_members(
    tx: Transaction, group: int, status: Status, count: int, places: int, is_unpriced: bool = False
) -> None:
    """Count ended members, which take this many `places` in the order of its endings."""
    succeeded, killed = count * (status is Status.SUCCESS), count * (status is Status.KILLED)
    tx.db.execute(
        "UPDATE groups SET unfinished = unfinished - ?, last_nth = last_nth + ?, "
        "succeeded = succeeded + ?, killed = killed + ?, is_unpriced = is_unpriced OR ? "
        "WHERE number = ?",
        (count, places, succeeded, killed, is_unpriced, group),
    )


def _close_or_stop_group(
    tx: Transaction, group: int, status: Status, likely_goes_on: bool = False
) -> None:
    """Close a group after its last member, or stop it at a failure if it is to fail fast."""
    db, has_failed = tx.db, status in (Status.FAILURE, Status.TIMEOUT)
    goes_on = db.expect(_GOES_ON, group, (True,)) if likely_goes_on else db.look_up(_GOES_ON, group)
    if goes_on != (True,):
        tx.follow_ups.append(partial(_close_group, tx, group))
    elif has_failed and groups.terms_of(db, group).fail_fast and not groups.stopped_by(db, group):
        _stop_group(tx, group, domain.STOPPED_AT_FAILURE)


def _stop_group(tx: Transaction, number: int, ending: Ending) -> bool:
    """Gives False if the group is already stopped, unless this is the first kill.

    A kill overrides an earlier stop, since one for a spent budget lets the calls in flight finish.
    """
    earlier = groups.stopped_by(tx.db, number)
    if earlier and (earlier.status is Status.KILLED or ending.status is not Status.KILLED):
        return False
    tx.db.execute("UPDATE groups SET stopped_by = ? WHERE number = ?", (encode(ending), number))
    tx.follow_ups.append(partial(end_members, tx, number, ending))
    return True


def end_members(tx: Transaction, number: int, ending: Ending) -> None:
    """End a stopped group's members that aren't running."""
    db, group = tx.db, run_numbered(tx.db, number).spec
    span = groups.span_of(db, number)
    query = f"SELECT lane, count(*) FROM runs WHERE {_NEVER_STARTED} GROUP BY lane"
    lanes = {lane_named(group.requester, name): size for name, size in db.execute(query, span)}
    ids = frozenset(
        row[0] for row in db.execute(f"SELECT id FROM runs WHERE {_NEVER_STARTED}", span)
    )
    tx.report(GroupStopped(group.run_id, ending, lanes, ids))
    if ids:
        # They have nothing of their own to report, so one statement gives them all one outcome.
        blank = replace(group, run_id="", label=None, announce="never", changes=())
        end = conclude(blank, Tally(), ending, 0, (), tx.archive, tx.now)
        _count_members(tx, number, ending.status, len(ids), span["size"])
        moves.end_queued(
            tx,
            _NEVER_STARTED,
            "status = :status, ended_at = :now, archive_at = :archive_at, outcome = :outcome, "
            "erase_at = CASE WHEN cleanup = 'delete' THEN :now END, result = :result, "
            f"ended_nth = {_LAST_NTH} - :size + number - :group",
            {
                **span,
                "status": ending.status.value,
                "now": tx.now,
                "archive_at": end.archive_at,
                "outcome": encode(end.outcome),
                "result": encode(("", None)),
            },
        )
        _close_or_stop_group(tx, number, ending.status)
        _meet_dependencies(
            tx,
            "NOT met AND dependency BETWEEN :group + 1 AND :group + :size "
            "AND (SELECT ended_at FROM runs WHERE number = dependency) IS NOT NULL",
            span,
        )
    query = f"SELECT id FROM runs WHERE {MEMBERS} AND +ended_at IS NULL ORDER BY number"
    for (run_id,) in db.execute(query, span).fetchall():
        EndRow(run_id, ending).apply(tx)


def _close_group(tx: Transaction, number: int) -> None:
    db, now, row = tx.db, tx.now, run_numbered(tx.db, number)
    spec, info, members = row.spec, groups.info(db, row), groups.for_digest(db, number)
    outcome = domain.group_outcome(spec, info, groups.stopped_by(db, number), members, now)
    announce = None
    if is_announced(spec, outcome.status, "") or (
        spec.announce == "errors" and groups.has_missed_steer(db, number)
    ):
        announce = domain.announce_group(spec, outcome, members, info.total)
    end = Conclusion(outcome, announce, now, *retention_of(spec, outcome.status, tx.archive, now))
    _store_outcome(tx, row, end, ties_of(tx, row))

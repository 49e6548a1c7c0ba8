"""Starting a failed run again under the same id, as its spawn's `retries` allow."""

import math
from collections.abc import Iterable

from subagents.domain.lifecycle import FOR_ANSWER, IN_QUEUE, RUNNING, Reason, Status
from subagents.domain.runs import Ending, Kind, RunSpec, detail_of
from subagents.domain.tally import Tally
from subagents.domain.text import one_line
from subagents.domain.transcript import AssistantTurn, Deferred, Entry, Note, Started, UserTurn
from subagents.domain.verification import CHECK_ID
from subagents.store import groups
from subagents.store.operations import moves, questions, steps
from subagents.store.records import Progress, RunRow
from subagents.store.rows import entry_of, run_numbered
from subagents.store.transaction import Transaction

_FAILED_TRY = "An earlier try ended as "


def start_again(tx: Transaction, row: RunRow, tally: Tally, ending: Ending) -> bool:
    """Queue the run afresh in place of this ending, if it may be. Gives whether it was."""
    db, spec = tx.db, row.spec
    if tally.failed_tries >= spec.retries or row.session != row.number:
        return False
    ending = tally.earned(spec, ending)
    has_failed = ending.status in (Status.FAILURE, Status.TIMEOUT)
    if not has_failed or ending.reason in (Reason.BUDGET, Reason.DEPENDENCY):
        return False
    if row.is_damaged or row.state not in (RUNNING, FOR_ANSWER, *IN_QUEUE):
        return False
    if groups.member_stopped_by(db, spec):
        return False
    query = "SELECT number, entry FROM steps WHERE session = ? ORDER BY number"
    stored = db.execute(query, (row.session,)).fetchall()
    entries = {number: entry for number, data in stored if (entry := entry_of(db, number, data))}
    if len(entries) < len(stored) or not entries or _has_had_effect(spec, entries.values()):
        return False

    if row.state == RUNNING:
        moves.check_is_running(tx, row)
    _, *later = entries
    note = Note(_FAILED_TRY + one_line(detail_of(ending) or ending.status, 200))
    kept = {number: entries[number] for number in later if _outlasts_its_try(entries[number])}
    # The note goes in first, so that no step's number is ever used again.
    steps.insert(tx, row, (note,))
    dropped = [(row.session, number) for number in later if number not in kept]
    db.executemany("DELETE FROM steps WHERE session = ? AND number = ?", dropped)
    questions.close_all(tx, row)
    questions.free_call_ids(tx, row)
    db.execute("DELETE FROM kept_results WHERE session = ?", (row.session,))
    fresh = tally.for_next_try()
    for entry in (*kept.values(), note):
        fresh.add(entry)
    steps.save_progress(tx, row, Progress(fresh), 0)
    reset = "UPDATE runs SET crashes = 0, summary_step = NULL WHERE number = ?"
    db.execute(reset, (row.number,))
    moves.set_due(tx, row.number, math.inf)
    moves.enqueue(tx, run_numbered(db, row.number))
    return True


def _outlasts_its_try(entry: Entry) -> bool:
    """The notes of earlier tries are kept. So are steers, which are part of the task."""
    if isinstance(entry, Note):
        return entry.text.startswith(_FAILED_TRY)
    return isinstance(entry, UserTurn) and entry.steer is not None


def _has_had_effect(spec: RunSpec, entries: Iterable[Entry]) -> bool:
    """Whether a call has started that may not run twice. Only our own loop knows which may."""
    if spec.kind is not Kind.AGENT:
        return any(isinstance(entry, AssistantTurn) and entry.calls for entry in entries)
    started: set[str] = set()
    for entry in entries:
        if isinstance(entry, Started) and not entry.is_repeatable:
            started.add(entry.call_id)
        elif isinstance(entry, Deferred):  # its start was taken back
            started.difference_update(entry.call_ids)
    return any(not call_id.startswith(CHECK_ID) for call_id in started)

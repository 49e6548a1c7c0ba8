"""One attempt of a run: its start, its steps, and how it leaves memory.

Each write names the attempt's `row`, and raises `Fenced` once the run has moved on from it.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import ClassVar

from msgspec import Struct, field
from msgspec.structs import replace

from subagents.domain import context
from subagents.domain.lifecycle import FOR_HOST, FOR_MODEL, Status, Trigger
from subagents.domain.runs import Ending, File, Kind
from subagents.domain.transcript import Entry
from subagents.errors import StoreError
from subagents.store.changes import LaneEmptied
from subagents.store.operations import (
    deadlines,
    endings,
    moves,
    pauses,
    questions,
    request_parts,
    retries,
    steps,
)
from subagents.store.operations.attachments import attach_results
from subagents.store.records import Lane, Progress, RunRow, Unfinished
from subagents.store.rows import (
    all_unfinished,
    name_of,
    run_numbered,
    unfinished,
    unfinished_with_id,
    unread_steers,
)
from subagents.store.transaction import Operation, Transaction


class Started(Struct, frozen=True):
    """A run on a new attempt, and its row as it was before that."""

    run: Unfinished
    before: RunRow


class Claim(Operation[list[Started | None]], frozen=True):
    """For each of the `choices`, begin the next attempt of the first run in its lanes, if any."""

    choices: Sequence[tuple[Lane, ...]]

    def apply(self, tx: Transaction) -> list[Started | None]:
        query = (
            "SELECT position, number FROM runs WHERE requester = ? AND lane = ? "
            "AND +ended_at IS NULL ORDER BY position LIMIT ?"
        )
        wanted = Counter(chain.from_iterable(self.choices))
        limits = [(lane.requester, name_of(lane), most) for lane, most in wanted.items()]
        heads = dict(zip(wanted, map(deque, tx.db.read_each(query, limits)), strict=True))
        numbers: list[int | None] = []
        for lanes in self.choices:
            first = min(filter(None, map(heads.get, lanes)), key=itemgetter(0), default=None)
            numbers.append(first.popleft()[1] if first else None)
        runs = iter(all_unfinished(tx.db, [number for number in numbers if number is not None]))
        started = [None if number is None else _start(tx, next(runs)) for number in numbers]
        for lanes, number in zip(self.choices, numbers, strict=True):
            if number is None:
                for lane in lanes:
                    tx.report(LaneEmptied(lane))
        return started


class ClaimLead(Operation[Started | None], frozen=True):
    """Begin the next attempt of a lead's run, if it is waiting for its host."""

    run_id: str

    def apply(self, tx: Transaction) -> Started | None:
        row = unfinished_with_id(tx.db, self.run_id)
        if row is None or row.state != FOR_HOST:
            return None
        return _start(tx, unfinished(tx.db, row.number))


def _start(tx: Transaction, run: Unfinished) -> Started:
    """The attempt is stored before it runs, so it counts even if it crashes the host."""
    before, run = run.row, replace(run, row=moves.move(tx, run.row, Trigger.STARTS))
    if before.spec.after and not run.problem:
        run = attach_results(tx.db, run)
    return Started(run, before)


class StepWrites(Struct, gc=False):
    """Numbers one attempt's writes of steps, so that none is stored after one that was refused.

    A transcript with a gap would misreport what its model was sent, and mislead a later message.
    """

    count: int = 0
    first_refused: float = math.inf


class NewSteps(Struct, frozen=True, gc=False):
    """An attempt's row, entries for its transcript, and the run's running time so far.

    `request_parts` are those that a `Requested` among the entries is the first to name, by digest.
    """

    row: RunRow
    entries: tuple[Entry, ...]
    elapsed: float
    request_parts: tuple[tuple[int, bytes], ...] = ()
    writes: StepWrites = field(default_factory=StepWrites)
    nth: int = 0

    def store(self, tx: Transaction) -> None:
        if self.nth > self.writes.first_refused:
            raise StoreError("an earlier step was refused")
        if self.request_parts:
            request_parts.insert(tx.db, self.row.session, self.request_parts)
        steps.add(tx, self.row, self.entries, self.elapsed)


class _WithSteps(Operation[None], frozen=True, gc=False):
    is_retried: ClassVar[bool] = True
    steps: NewSteps

    def on_refused(self) -> None:
        writes = self.steps.writes
        writes.first_refused = min(writes.first_refused, self.steps.nth)


class Append(_WithSteps, frozen=True, gc=False):
    """Add steps.

    A `Summary` comes with the run's `progress`, as no step before it is loaded again.
    `kept_result` is the whole of a tool's result that was cut. It lasts as the steps do, or until
    newer ones in its session take it past the limits in `domain.context`.
    """

    clears_crashes: bool = False
    progress: Progress | None = None
    kept_result: File | None = None

    def apply(self, tx: Transaction) -> None:
        row, elapsed = self.steps.row, self.steps.elapsed
        moves.check_is_running(tx, row)
        self.steps.store(tx)
        if self.progress:
            steps.save_progress(tx, row, self.progress, elapsed)
        if file := self.kept_result:
            _keep_result(tx, row.session, file)
        if self.clears_crashes:
            tx.db.execute("UPDATE runs SET crashes = 0 WHERE number = ?", (row.number,))


def _keep_result(tx: Transaction, session: int, file: File) -> None:
    db = tx.db
    db.execute("INSERT INTO kept_results VALUES (NULL, ?, ?, ?)", (session, file.name, file.data))
    db.execute(
        "DELETE FROM kept_results WHERE number IN (SELECT number FROM (SELECT number, "
        "count(*) OVER newer AS files, sum(size) OVER newer AS bytes FROM "
        "(SELECT number, length(data) AS size FROM kept_results WHERE session = ?) AS kept "
        "WINDOW newer AS (ORDER BY number DESC)) AS counted WHERE files > ? OR bytes > ?)",
        (session, context.MOST_KEPT_RESULTS, context.MOST_KEPT_BYTES),
    )


class Leave(_WithSteps, frozen=True, kw_only=True):
    """Store the last steps of a run that leaves memory, and have it wait for what it `needs`.

    `asked` are the calls whose questions it waits on. If one of those has been settled, or a steer
    interrupts, it is queued instead. A run keeps its place in the queue, unless it goes `to_back`.
    """

    progress: Progress
    crashes: int
    needs: Trigger = Trigger.NEEDS_SLOT
    asked: tuple[str, ...] = ()
    to_back: bool = False
    for_restart: bool = False

    def apply(self, tx: Transaction) -> None:
        moves.check_is_running(tx, self.steps.row)
        self.steps.store(tx)
        self.start_waiting(tx)

    def start_waiting(self, tx: Transaction) -> None:
        db, number, needs = tx.db, self.steps.row.number, self.needs
        steps.save_progress(tx, self.steps.row, self.progress, self.steps.elapsed)
        db.execute("UPDATE runs SET crashes = ? WHERE number = ?", (self.crashes, number))
        row = run_numbered(db, number)
        if needs is Trigger.NEEDS_ANSWER:
            is_interrupted = any(steer.interrupt for steer in unread_steers(db, number).values())
            # A function waits as a row only once it has returned, when it can read no steer.
            is_interrupted &= not row.spec.is_function
            if is_interrupted or not questions.are_open(tx, row, self.asked):
                needs = Trigger.NEEDS_SLOT
        row = put_back(tx, row, needs, self.for_restart)
        if row.lane and self.to_back:
            db.execute(
                "UPDATE runs SET position = (SELECT max(position) + 1 FROM runs "
                "WHERE requester = ? AND lane = ?) WHERE number = ?",
                (row.lane.requester, name_of(row.lane), number),
            )
        if row.state == FOR_MODEL and self.progress.paced:
            deadlines.end_if_overdue(tx, row, None)


def put_back(tx: Transaction, row: RunRow, needs: Trigger, after_restart: bool) -> RunRow:
    """Queue a run whose child has gone, or have it wait. A lead always waits for its host."""
    needs = Trigger.NEEDS_HOST if row.spec.kind is Kind.LEAD else needs
    if needs is Trigger.NEEDS_SLOT or (needs is Trigger.NEEDS_MODEL and pauses.covers(tx, row)):
        row = moves.enqueue(tx, row, after_restart)
    else:
        row = moves.move(tx, row, needs, after_restart)
    endings.follow_stopped_group(tx, row)
    return row


class Finish(_WithSteps, frozen=True, gc=False):
    """Store a run's last steps and its ending. One that `is_killed` is never tried again.

    `group_goes_on` says that other members of its group are likely to end after it.
    """

    progress: Progress
    crashes: int
    ending: Ending
    is_killed: bool = False
    group_goes_on: bool = False

    def apply(self, tx: Transaction) -> None:
        row, elapsed = self.steps.row, self.steps.elapsed
        ties = endings.likely_ties(tx, row, self.group_goes_on)
        self.steps.store(tx)
        # A steer came while the child was writing its final reply, so it runs again to read it.
        # A function that has returned is never called again, so its steer is reported instead.
        if ties.has_steers and self.ending.status is Status.SUCCESS and not row.spec.is_function:
            moves.check_is_running(tx, row)
            Leave(steps=self.steps, progress=self.progress, crashes=self.crashes).start_waiting(tx)
        elif self.is_killed or not retries.start_again(tx, row, self.progress.tally, self.ending):
            endings.end(tx, row, self.progress, elapsed, self.ending, ties)

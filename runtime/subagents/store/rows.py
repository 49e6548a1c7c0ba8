"""Turning rows into records. A corrupt one is set aside, and comes back as a stand-in."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.json import Decoder
from msgspec.structs import replace

from subagents.domain.attachments import with_quotations
from subagents.domain.lifecycle import (
    ALL_TENANTS,
    ENDED,
    IN_QUEUE,
    MOVES,
    NOT_PAUSED,
    QUEUED,
    RUNNING,
    PausedBy,
    State,
    Status,
    status_of,
)
from subagents.domain.runs import File, Outcome, RunSpec
from subagents.domain.transcript import Entry, Requested
from subagents.domain.views import StoredSteer
from subagents.store.connection import Connection, Row
from subagents.store.records import (
    CORRUPT,
    Lane,
    Progress,
    RunRow,
    Unfinished,
    stand_in_outcome,
    stand_in_spec,
)

HAS_PENDING_ANNOUNCE = (
    "EXISTS (SELECT 1 FROM runs AS sibling JOIN outbox ON outbox.id = sibling.id "
    "WHERE sibling.session = runs.session)"
)
# Archiving is this predicate and no timer, so it holds across restarts. The sweep later marks such
# runs `shelved`, only so that an index can pass over them.
ARCHIVED = f"(coalesce(archive_at <= :now, FALSE) AND NOT {HAS_PENDING_ANNOUNCE})"
# Always true. It lets SQLite use the indexes that have `shelved` ahead of `ended_at`.
ON_ANY_SHELF = "shelved IN (FALSE, TRUE)"
# Running or closing. It doesn't go by the phase, so a row whose phase is corrupt is found too.
ACTIVE = "ended_at IS NULL AND lane IS NULL AND reason IS NULL"
# The second part is always true of a tenant, and lets SQLite use the indexes that leave out ''.
OF_TENANT = "tenant = :tenant AND tenant != ''"
NOT_A_GROUP = "NOT EXISTS (SELECT 1 FROM groups WHERE groups.number = runs.number)"
# The pause that covers a run, other than its own.
PAUSED_WITH = (
    f"CASE WHEN EXISTS (SELECT 1 FROM pauses WHERE scope = '{ALL_TENANTS}') THEN 'supervisor' "
    "WHEN EXISTS (SELECT 1 FROM pauses WHERE scope = runs.tenant) THEN 'tenant' "
    "WHEN EXISTS (SELECT 1 FROM runs AS own WHERE own.number = runs.group_number "
    "AND own.paused != 0) THEN 'group' END"
)
IS_PAUSED = f"(paused != 0 OR {PAUSED_WITH} IS NOT NULL)"
# A group that can't begin yet is shown as a run is: waiting for other runs, or for its time.
_SHOWN_REASON = (
    "CASE WHEN reason IS NULL OR reason != 'members' THEN reason "
    "WHEN EXISTS (SELECT 1 FROM dependencies WHERE dependent = runs.number AND NOT met) "
    "THEN 'runs' WHEN due_at IS NOT NULL THEN 'time' ELSE reason END"
)

# The number of the only part of an attachment that a group's members have in common.
WHOLE_FILE = -1

_COLUMNS = (
    "id, requester, agent, spec, number, session, phase, reason, attempt, lane, progress, elapsed, "
    "crashes, queued_at, started_at, outcome, ended_at, erased, paused, group_number"
)
_STATES: dict[tuple[str, str | None], State] = {state: state for state in MOVES if state}
_CORRUPT_STEER = StoredSteer("(corrupt)", interrupt=True)
_RESUMPTION = (
    f"SELECT {_COLUMNS}, after_restart, abandoned, progress_step, "
    "(SELECT summary_step FROM runs AS opener WHERE opener.number = runs.session) "
    "FROM runs WHERE number = ?"
)
_STEPS = (
    "SELECT number, run, elapsed, entry FROM steps WHERE session = ? AND number >= ? "
    "ORDER BY number"
)
_STEERS = "SELECT number, text, interrupts FROM steers WHERE run = ? ORDER BY number"
_FILES = (
    "SELECT rowid, CAST(name AS BLOB), data, shared, (SELECT data FROM shared_parts "
    f"WHERE shared = attachments.shared AND part = {WHOLE_FILE}) "
    "FROM attachments WHERE session = ? ORDER BY rowid"
)

_RESULT = Decoder(tuple[str, Any])
_ENTRY: Decoder[Entry] = Decoder(Entry)
_SPEC = Decoder(RunSpec)
_OUTCOME = Decoder(Outcome)
_PROGRESS = Decoder(Progress)
_JSON = Decoder(tuple[Any])
_TEXT = Decoder(str)


def select_runs(
    db: Connection, where: str, limit: int, order: str = "number DESC", **values: Any
) -> list[RunRow]:
    rows = db.execute(
        f"SELECT {_COLUMNS}, {ARCHIVED}, CASE WHEN ended_at IS NULL THEN {PAUSED_WITH} END, "
        f"{_SHOWN_REASON} FROM runs WHERE {where} ORDER BY {order} LIMIT :limit",
        {"now": 0, **values, "limit": limit},
    ).fetchall()
    return [_run_row(db, *row) for row in rows]


def run_numbered(db: Connection, number: int) -> RunRow:
    row = db.execute(f"SELECT {_COLUMNS} FROM runs WHERE number = ?", (number,)).fetchone()
    return _run_row(db, *row)


def unfinished_with_id(db: Connection, run_id: str) -> RunRow | None:
    query = f"SELECT {_COLUMNS} FROM runs WHERE id = ? AND ended_at IS NULL"
    row = db.execute(query, (run_id,)).fetchone()
    return row and _run_row(db, *row)


def with_status(status: Status) -> str:
    """SQL for the runs that are shown with this status."""
    if status.ended:
        return f"status = '{status}'"
    states = [state for state in MOVES if state and status_of(state) is status]
    reasons = ", ".join(f"'{state.reason}'" for state in states if state.reason)
    by_phase = [f"phase = '{state.phase}'" for state in states if not state.reason]
    in_states = " OR ".join([*by_phase, f"{_SHOWN_REASON} IN ({reasons})"])
    joint = "OR" if status is Status.WAITING else "AND NOT"
    return f"({in_states}) {joint} (phase IN ('queued', 'waiting') AND {IS_PAUSED})"


@lru_cache(maxsize=1024)
def name_of(lane: Lane) -> str:
    """A lane as it is stored, beside its requester."""
    head = ("!" if lane.suspects else "") + lane.agent_id + (lane.group and f" {lane.group}")
    head += "" if lane.priority is None else f"\t{lane.priority}"
    return "\n".join((head, *lane.models))


@lru_cache(maxsize=1024)
def lane_named(requester: str, name: str) -> Lane:
    head, *models = name.split("\n")
    head, _, number = head.partition("\t")
    priority = int(number) if number.removeprefix("-").isdecimal() else None
    agent_id, _, group = head.removeprefix("!").partition(" ")
    return Lane(requester, agent_id, group, tuple(models), head.startswith("!"), priority)


def last_number(db: Connection) -> int:
    query = "SELECT max(number) FROM runs UNION ALL SELECT max(number) FROM steers"
    return int(max(number or 0 for (number,) in db.execute(query)))


def entry_of(db: Connection, step: int, record: bytes) -> Entry | None:
    """A stored step's entry, or None if it is corrupt."""
    return db.decode(_ENTRY, record, f"step {step}")


def paged_steps(db: Connection, query: str, session: int, start: int, size: int) -> Iterator[Any]:
    """The rows of a query that takes a session, the last step's number, and a limit."""
    while page := db.execute(query, (session, start, size)).fetchall():
        yield from page
        if len(page) < size:
            return
        start = page[-1][0]


def _run_row(
    db: Connection,
    run_id: str,
    requester: str,
    agent: str,
    stored_spec: bytes,
    number: int,
    session: int,
    phase: str,
    reason: str | None,
    attempt: int,
    lane: str | None,
    progress: bytes | None,
    elapsed: float,
    crashes: int,
    queued_at: float | None,
    started_at: float | None,
    outcome: bytes,
    ended_at: float | None,
    erased: bool,
    paused: int,
    group_number: int | None,
    archived: bool = False,
    paused_with: str | None = None,
    shown_reason: str | None = None,
) -> RunRow:
    spec = _spec(db, run_id, requester, agent, stored_spec)
    started_at = started_at if _are_numbers(started_at) else None
    if ended_at is not None:
        return RunRow(
            spec,
            number,
            session,
            ENDED,
            started_at=started_at,
            outcome=_outcome(db, spec, outcome),
            ended_at=ended_at if _are_numbers(ended_at) else 0,
            archived=archived > 0,
            erased=erased == 1,
        )
    state, is_damaged = _STATES.get((phase, reason)), False
    if state is None or (state in IN_QUEUE) != (lane is not None):
        db.set_aside(f"the phase of run {run_id}", "it is not a phase", repr((phase, reason)))
        state, is_damaged = QUEUED if lane is not None else RUNNING, True
    if not _are_numbers(attempt, crashes, elapsed):
        counts = repr((attempt, crashes, elapsed))
        db.set_aside(f"the counts of run {run_id}", "one is not a number", counts)
        attempt, crashes, elapsed, is_damaged = 0, 0, 0, True
    is_held_group = shown_reason not in (None, reason) and not is_damaged
    return RunRow(
        spec,
        number,
        session,
        state,
        attempt,
        None if lane is None else lane_named(requester, lane),
        _progress(db, progress, number),
        elapsed,
        crashes,
        queued_at if _are_numbers(queued_at) else None,
        started_at,
        is_damaged=is_damaged,
        paused=_paused_by(paused),
        paused_with=paused_with,
        group_number=group_number,
        shown_as=_STATES.get((phase, shown_reason)) if is_held_group else None,
    )


def _paused_by(stored: object) -> PausedBy:
    """A corrupt value is a pause, so that an operator decides whether the run goes on."""
    if stored == 0:
        return NOT_PAUSED
    return PausedBy(stored) if isinstance(stored, int) and 0 < stored < 8 else PausedBy.OPERATOR


def _outcome(db: Connection, spec: RunSpec, stored: bytes) -> Outcome:
    outcome = db.decode(_OUTCOME, stored, f"the outcome of run {spec.run_id}")
    if outcome and not outcome.run_id:  # it ended with the rest of its group, before it had started
        return replace(outcome, run_id=spec.run_id, session_key=spec.session_key, label=spec.label)
    return outcome or stand_in_outcome(spec)


def whole_outcomes(db: Connection, rows: Sequence[RunRow]) -> Iterator[Outcome]:
    """Ended runs' outcomes, with their results."""
    query, numbers = "SELECT result FROM runs WHERE number = ?", [(row.number,) for row in rows]
    for row, ((stored,),) in zip(rows, db.read_each(query, numbers), strict=True):
        outcome = row.outcome or stand_in_outcome(row.spec)
        if whole := db.decode(_RESULT, stored, f"the result of run {row.spec.run_id}"):
            yield replace(outcome, result=whole[0], output=whole[1])
        else:
            yield replace(outcome, notes=(*outcome.notes, f"No result: {CORRUPT}"))


class _Resumption(NamedTuple):
    """A row, and how to go on from it. `progress` counts the steps up to `counted`."""

    row: RunRow
    progress: Progress
    counted: int
    first_step: int
    after_restart: bool
    is_abandoned: bool


def unfinished(db: Connection, number: int) -> Unfinished:
    """A run with its session's history from the last summary on, as the row has it now."""
    return all_unfinished(db, [number])[0]


def all_unfinished(db: Connection, numbers: Sequence[int]) -> list[Unfinished]:
    """As `unfinished`, in two round trips for any number of runs."""
    found = db.read_each(_RESUMPTION, [(number,) for number in numbers])
    runs = [_resumption(db, columns) for (columns,) in found]
    steps = db.read_each(_STEPS, [(run.row.session, run.first_step) for run in runs])
    steers = db.read_each(_STEERS, [(run.row.number,) for run in runs])
    files = db.read_each(_FILES, [(run.row.session,) for run in runs])
    return [_unfinished(db, *parts) for parts in zip(runs, steps, steers, files, strict=True)]


def _resumption(db: Connection, stored: Row) -> _Resumption:
    *columns, after_restart, abandoned, counted, first_step = stored
    row = _run_row(db, *columns)
    if (progress := row.progress) is None:
        # If a stored progress is corrupt, even the steps before the summary are counted again.
        progress, counted, first_step = Progress(), 0, 0 if counted else first_step
    return _Resumption(
        row, progress, counted, first_step or 0, bool(after_restart), bool(abandoned)
    )


def _unfinished(
    db: Connection,
    resumption: _Resumption,
    step_rows: list[Row],
    steer_rows: list[Row],
    file_rows: list[Row],
) -> Unfinished:
    row, progress, counted, _, after_restart, is_abandoned = resumption
    number, elapsed, history = row.number, row.elapsed, []
    is_intact = bool(row.spec.models or row.spec.runtime) and not row.is_damaged
    for step, run, at, record in step_rows:
        if (entry := db.decode(_ENTRY, record, f"step {step}")) is None:
            is_intact = False
            continue
        history.append(entry)
        if run == number and step > counted and not isinstance(entry, Requested):
            progress.open_call = None
            progress.tally.add(entry)
            elapsed = max(elapsed, at) if _are_numbers(at) else elapsed
    steers, files = _steers(db, steer_rows), _files(db, file_rows)
    problem = "the host was away for too long (maxAbsenceHours)" if is_abandoned else None
    if not (is_intact and history) or _CORRUPT_STEER in steers.values() or None in files:
        problem = CORRUPT
    whole_files = tuple(filter(None, files))
    if whole_files and history:
        history[0] = with_quotations(history[0], whole_files)
    return Unfinished(
        row, progress, tuple(history), whole_files, steers, elapsed, after_restart, problem
    )


def unread_steers(db: Connection, number: int) -> dict[int, StoredSteer]:
    return _steers(db, db.execute(_STEERS, (number,)).fetchall())


def _are_numbers(*values: object) -> bool:
    """SQLite lets any column hold any type, so a damaged row may have text in place of one."""
    return all(isinstance(value, int | float) for value in values)


def _steers(db: Connection, rows: list[Row]) -> dict[int, StoredSteer]:
    steers = {}
    for number, record, interrupts in rows:
        text = db.decode(_TEXT, record, f"steer {number}")
        steers[number] = _CORRUPT_STEER if text is None else StoredSteer(text, bool(interrupts))
    return steers


def attachments_of(db: Connection, session: int) -> list[File | None]:
    return _files(db, db.execute(_FILES, (session,)).fetchall())


def _files(db: Connection, rows: list[Row]) -> list[File | None]:
    files: list[File | None] = []
    for number, name, data, shared, common in rows:
        text = name.decode(errors="replace")
        data = data if common is None else common
        if text.encode() == name and "/" not in text and isinstance(data, bytes):
            files.append(
                File(text, data, shared) if common is None else File(text, data, is_common=True)
            )
        else:
            db.set_aside(f"attachment {number}", "it is not a file's name and content", name)
            files.append(None)
    return files


def _progress(db: Connection, stored: bytes | None, number: int) -> Progress | None:
    """A corrupt one loses nothing, as it can be added up again from the steps."""
    return None if stored is None else db.decode(_PROGRESS, stored, f"the progress of run {number}")


def _spec(db: Connection, run_id: str, requester: str, agent: str, stored: bytes) -> RunSpec:
    spec = db.decode(_SPEC, stored, f"run {run_id}")
    if spec and spec.route and not db.decode(_JSON, f"[{spec.route}]".encode(), f"route {run_id}"):
        spec = None
    if spec and (spec.run_id, spec.requester) != (run_id, requester):
        db.set_aside(f"run {run_id}", "its id or its requester differs from its row's", stored)
        spec = None
    return spec or stand_in_spec(run_id, requester, agent)

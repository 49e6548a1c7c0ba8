"""Every read. A corrupt record comes back as a stand-in that says so, and never as an exception."""

from contextlib import closing
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder
from msgspec.structs import replace

from subagents.domain import session_keys
from subagents.domain.announce import Announce, announce_of
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.runs import File, Outcome, RunInfo, RunSpec, detail_of, info_of
from subagents.domain.tally import Tally
from subagents.domain.text import folded
from subagents.domain.transcript import Entry, Message, ToolResult
from subagents.store.sqlite.database import Database

CORRUPT = "its stored record is corrupt, and was set aside in the store's `damaged` table"

HAS_PENDING_ANNOUNCE = (
    "EXISTS (SELECT 1 FROM runs AS sibling JOIN outbox ON outbox.id = sibling.id "
    "WHERE sibling.session = runs.session)"
)
# Archiving is this predicate and no timer, so it holds across restarts. The sweep later marks such
# runs `shelved`, only so that an index can pass over them.
_ARCHIVED = f"(ifnull(archive_at <= :now, 0) AND NOT {HAS_PENDING_ANNOUNCE})"
# Always true. It lets SQLite use the indexes that have `shelved` ahead of `ended_at`.
ON_ANY_SHELF = "shelved IN (0, 1)"

_SPEC = Decoder(RunSpec)
_OUTCOME = Decoder(Outcome)
_RESULT = Decoder(tuple[str, Any])
_ENTRY: Decoder[Entry] = Decoder(Entry)
_ANNOUNCE = Decoder(Announce)
_JSON = Decoder(tuple[Any])
_TEXT = Decoder(str)


class Record(Struct, frozen=True):
    """A stored run. Its outcome lacks the result, which `outcome` reads."""

    spec: RunSpec
    number: int
    session: int
    outcome: Outcome | None
    state: str
    ended_at: float | None
    archived: bool
    erased: bool

    def info(self) -> RunInfo:
        if (end := self.outcome) is None:
            unknown: dict[str, Any] = {"usage": None, "cost": None, "runtime": 0}
            status = Status.RUNNING if self.state == "running" else Status.QUEUED
            return info_of(self.spec, status, last_activity=self.spec.created_at, **unknown)
        return info_of(
            self.spec,
            end.status,
            detail=detail_of(end),
            model=end.model,
            usage=end.usage,
            cost=end.cost,
            runtime=end.runtime,
            last_activity=self.ended_at,
        )


class Session(Struct, frozen=True):
    history: tuple[Entry, ...]
    files: tuple[File, ...]
    intact: bool


class Unfinished(Struct, frozen=True):
    spec: RunSpec
    number: int
    session: int
    was_running: bool
    attempt: int
    crashes: int
    elapsed: float
    tally: Tally
    steers: dict[int, str]
    intact: bool


class Startup(Struct, frozen=True):
    last_number: int
    last_seen: float | None
    spent_today: dict[str, float]
    unfinished: list[Unfinished]
    pending: list[tuple[str, str]]  # the id and requester of each announce


def day_of(time: float) -> int:
    return int(time // 86400)


def startup(db: Database, now: float, with_pending: bool = False) -> Startup:
    """What a supervisor needs in order to open. Its cost follows unfinished runs, not history."""
    last_number, last_seen = db.execute(
        "SELECT max((SELECT ifnull(max(number), 0) FROM runs), "
        "(SELECT ifnull(max(number), 0) FROM steers)), (SELECT last_seen FROM host)"
    ).fetchone()
    spent = db.execute("SELECT requester, usd FROM spend WHERE day = ?", (day_of(now),)).fetchall()
    rows = db.execute(
        "SELECT id, requester, agent, spec, number, session, state, attempt, crashes, elapsed "
        "FROM runs INDEXED BY runs_by_end WHERE shelved = 0 AND ended_at IS NULL ORDER BY number"
    ).fetchall()
    unfinished = [_unfinished(db, row) for row in rows]
    return Startup(
        last_number, last_seen, dict(spent), unfinished, pending_ids(db) if with_pending else []
    )


def _unfinished(db: Database, row: tuple[Any, ...]) -> Unfinished:
    spec = _spec(db, *row[:4])
    number, first, state, attempt, crashes, elapsed = row[4:]
    intact, tally, steers = bool(spec.models), Tally(), {}
    query = "SELECT number, elapsed, entry FROM steps WHERE session = ? AND run = ? ORDER BY number"
    for step, at, record in db.execute(query, (first, number)).fetchall():
        elapsed = max(elapsed, at)
        if entry := db.decode(_ENTRY, record, f"step {step}"):
            tally.add(entry)
        else:
            intact = False
    query = "SELECT number, text FROM steers WHERE run = ? ORDER BY number"
    for steer, record in db.execute(query, (number,)).fetchall():
        text = db.decode(_TEXT, record, f"steer {steer}")
        steers[steer] = text or "(corrupt)"
        intact = intact and text is not None
    running = state == "running"
    return Unfinished(
        spec, number, first, running, attempt, crashes, elapsed, tally, steers, intact
    )


def history(db: Database, first: int) -> list[Entry | None]:
    """A session's entries. None stands for a corrupt one."""
    query = "SELECT number, entry FROM steps WHERE session = ? ORDER BY number"
    rows = db.execute(query, (first,)).fetchall()
    return [db.decode(_ENTRY, record, f"step {step}") for step, record in rows]


def newest_messages(db: Database, first: int, limit: int, with_tools: bool) -> list[Message]:
    """Newest first. Without tools, that is only what was said."""
    query = "SELECT number, entry FROM steps WHERE session = ? ORDER BY number DESC"
    with closing(db.execute(query, (first,))) as rows:
        entries = (db.decode(_ENTRY, record, f"step {step}") for step, record in rows)
        messages = (entry for entry in entries if isinstance(entry, Message))
        wanted = (m for m in messages if with_tools or (m.text and not isinstance(m, ToolResult)))
        return list(islice(wanted, limit))


def session(db: Database, first: int) -> Session:
    entries = history(db, first)
    query = "SELECT name, data FROM attachments WHERE session = ? ORDER BY rowid"
    files = tuple(File(*row) for row in db.execute(query, (first,)).fetchall())
    return Session(tuple(filter(None, entries)), files, bool(entries) and None not in entries)


def by_id(db: Database, run_id: str, now: float) -> Record | None:
    return _first(db, "id = :id", id=run_id, now=now)


def by_session(db: Database, key: str, now: float) -> Record | None:
    """The latest run of the session with this key."""
    where = "session = (SELECT session FROM runs WHERE id = :id) AND NOT superseded"
    record = _first(db, where, id=session_keys.first_run_id(key), now=now)
    return record if record and record.spec.session_key == key else None


def by_thread(db: Database, thread: str, now: float) -> Record | None:
    return _first(db, "thread = :thread AND NOT superseded", thread=thread, now=now)


def by_key(db: Database, requester: str, key: str) -> Record | None:
    where = "requester = :requester AND idempotency_key = :key"
    return _first(db, where, requester=requester, key=key, now=0)


def by_label(db: Database, requester: str, label: str, now: float, limit: int) -> list[Record]:
    where = (
        "requester = :requester AND label = :label AND shelved = 0 "
        f"AND NOT superseded AND NOT {_ARCHIVED}"
    )
    return _select(db, where, limit, requester=requester, label=folded(label), now=now)


def by_prefix(
    db: Database, requester: str | None, prefix: str, now: float, limit: int
) -> list[Record]:
    where = "id >= :id AND id < :id || '~' AND (:requester IS NULL OR +requester = :requester)"
    return _select(db, where, limit, requester=requester, id=prefix, now=now)


def newest(db: Database, requester: str, now: float) -> Record | None:
    last = "SELECT max(number) FROM runs WHERE requester = :requester AND shelved = 0"
    return _first(db, f"number = ({last}) AND NOT {_ARCHIVED}", requester=requester, now=now)


def listed(
    db: Database,
    now: float,
    limit: int,
    requester: str | None = None,
    ended_since: float = 0,
    archived_too: bool = False,
) -> list[Record]:
    """Unfinished runs, then those that ended last: up to `limit` of each, newest first."""
    whose = "" if requester is None else "requester = :requester AND "
    shown = ON_ANY_SHELF if archived_too else f"shelved = 0 AND NOT erased AND NOT {_ARCHIVED}"
    values: dict[str, Any] = {"requester": requester, "since": ended_since, "now": now}
    return [
        *_select(db, f"{whose}shelved = 0 AND ended_at IS NULL", limit, **values),
        *_select(db, f"{whose}ended_at >= :since AND {shown}", limit, "ended_at DESC", **values),
    ]


def unannounced(db: Database, requester: str, limit: int) -> list[Record]:
    """The oldest runs whose announce is still pending."""
    oldest = "SELECT id FROM outbox WHERE requester = :requester ORDER BY number LIMIT :limit"
    return _select(db, f"id IN ({oldest})", limit, "+ended_at", requester=requester, now=0)


def agent_ids(db: Database) -> list[str]:
    return [row[0] for row in db.execute("SELECT DISTINCT agent FROM runs ORDER BY agent")]


def outcome(db: Database, run_id: str) -> Outcome | None:
    """A run's outcome with its whole result; None if it hasn't ended or is no longer kept."""
    record = by_id(db, run_id, 0)
    if record is None or record.outcome is None:
        return None
    stored = db.execute("SELECT result FROM runs WHERE id = ?", (run_id,)).fetchone()[0]
    if (whole := db.decode(_RESULT, stored, f"the result of run {run_id}")) is None:
        return replace(record.outcome, notes=(*record.outcome.notes, f"No result: {CORRUPT}"))
    return replace(record.outcome, result=whole[0], output=whole[1])


def pending_ids(db: Database) -> list[tuple[str, str]]:
    """The id and requester of every pending announce."""
    return db.execute("SELECT id, requester FROM outbox ORDER BY number").fetchall()


def pending_count(db: Database) -> int:
    return int(db.execute("SELECT count(*) FROM outbox").fetchone()[0])


def pending(db: Database, requester: str, limit: int) -> list[Announce]:
    query = "SELECT id, requester, announce FROM outbox WHERE requester = ? ORDER BY number LIMIT ?"
    return [_announce(db, *row) for row in db.execute(query, (requester, limit)).fetchall()]


def pending_by_id(db: Database, announce_id: str) -> Announce | None:
    query = "SELECT id, requester, announce FROM outbox WHERE id = ?"
    row = db.execute(query, (announce_id,)).fetchone()
    return _announce(db, *row) if row else None


def _announce(db: Database, announce_id: str, requester: str, stored: bytes) -> Announce:
    if announce := db.decode(_ANNOUNCE, stored, f"announce {announce_id}"):
        return announce
    record, ended = by_id(db, announce_id, 0), outcome(db, announce_id)
    spec = record.spec if record else _stand_in(announce_id, requester, "unknown")
    return announce_of(spec, ended or _corrupt_outcome(spec))


def _first(db: Database, where: str, **values: Any) -> Record | None:
    return next(iter(_select(db, where, 1, **values)), None)


def _select(
    db: Database, where: str, limit: int, order: str = "number DESC", **values: Any
) -> list[Record]:
    rows = db.execute(
        f"SELECT id, requester, agent, spec, number, session, outcome, state, ended_at, "
        f"{_ARCHIVED}, erased FROM runs WHERE {where} ORDER BY {order} LIMIT :limit",
        values | {"limit": limit},
    ).fetchall()
    records = []
    for *head, number, first, stored, state, ended_at, archived, erased in rows:
        spec, ended = _spec(db, *head), None
        if ended_at is not None:
            ended = db.decode(_OUTCOME, stored, f"the outcome of run {spec.run_id}")
            ended = ended or _corrupt_outcome(spec)
        records.append(
            Record(spec, number, first, ended, state, ended_at, bool(archived), bool(erased))
        )
    return records


def _spec(db: Database, run_id: str, requester: str, agent: str, stored: bytes) -> RunSpec:
    spec = db.decode(_SPEC, stored, f"run {run_id}")
    if spec and spec.route and not db.decode(_JSON, f"[{spec.route}]".encode(), f"route {run_id}"):
        spec = None
    return spec or _stand_in(run_id, requester, agent)


def _stand_in(run_id: str, requester: str, agent: str) -> RunSpec:
    key = session_keys.child_key(agent, run_id)
    return RunSpec(run_id, key, requester, agent, "(corrupt record)", 0, (), "", 0)


def _corrupt_outcome(spec: RunSpec) -> Outcome:
    return Outcome(
        run_id=spec.run_id,
        session_key=spec.session_key,
        status=Status.FAILURE,
        reason=Reason.INTERRUPTED,
        error=CORRUPT,
        notes=(f"No outcome: {CORRUPT}",),
    )

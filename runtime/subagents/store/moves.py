"""Every write. Each is one move in a run's life, and commits whole or not at all."""

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import replace

from subagents.domain.announce import Announce
from subagents.domain.runs import Outcome
from subagents.domain.text import folded
from subagents.domain.transcript import Entry, UserTurn
from subagents.policy.admission import Admitted
from subagents.store import queries
from subagents.store.sqlite.database import Database

_SWEEP_CHUNK = 200


class Place(Struct, frozen=True, gc=False):
    """The row numbers of a run, and of its session's first run."""

    run: int
    session: int


class Finish(Struct, frozen=True):
    outcome: Outcome
    announce: Announce | None
    ended_at: float
    archive_at: float | None
    erase_at: float | None


def accept(db: Database, admitted: Admitted, number: int) -> Place:
    """Store a new session's first run."""
    for file in admitted.files:
        db.execute("INSERT INTO attachments VALUES (?, ?, ?)", (number, file.name, file.data))
    return _insert_run(db, admitted, Place(number, number))


def accept_follow_up(db: Database, admitted: Admitted, number: int, previous: str) -> Place | None:
    """Store a session's next run, unless `previous` has been followed or erased meanwhile."""
    rows = db.execute(
        "UPDATE runs SET superseded = 1, erase_at = NULL "
        "WHERE id = ? AND ended_at IS NOT NULL AND NOT superseded AND NOT erased RETURNING session",
        (previous,),
    ).fetchall()
    if not rows:
        return None
    db.execute("UPDATE outbox SET erases = NULL WHERE id = ?", (previous,))
    return _insert_run(db, admitted, Place(number, rows[0][0]))


def _insert_run(db: Database, admitted: Admitted, place: Place) -> Place:
    spec = admitted.spec
    db.execute(
        "INSERT INTO runs (number, id, session, requester, agent, label, idempotency_key, thread, "
        "spec) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            place.run,
            spec.run_id,
            place.session,
            spec.requester,
            spec.agent_id,
            spec.label and folded(spec.label),
            spec.idempotency_key,
            spec.thread,
            encode(spec),
        ),
    )
    add_step(db, place, admitted.opening, 0)
    return place


def begin(db: Database, place: Place, attempt: int) -> None:
    db.execute(
        "UPDATE runs SET state = 'running', attempt = ? WHERE number = ? AND ended_at IS NULL",
        (attempt, place.run),
    )


def begin_from_history(db: Database, place: Place, attempt: int) -> queries.Session:
    """Count the attempt before it can do any harm, and load what it continues from."""
    begin(db, place, attempt)
    return queries.session(db, place.session)


def requeue(db: Database, place: Place, elapsed: float, crashes: int) -> None:
    db.execute(
        "UPDATE runs SET state = 'queued', elapsed = ?, crashes = ? "
        "WHERE number = ? AND ended_at IS NULL",
        (elapsed, crashes, place.run),
    )


def clear_crashes(db: Database, place: Place) -> None:
    db.execute("UPDATE runs SET crashes = 0 WHERE number = ?", (place.run,))


def add_steer(db: Database, place: Place, number: int, text: str) -> None:
    db.execute("INSERT INTO steers VALUES (?, ?, ?)", (number, place.run, encode(text)))


def add_step(db: Database, place: Place, entry: Entry, elapsed: float) -> None:
    """Append to the transcript. A steer moves there in the same step, so it is seen once."""
    db.execute(
        "INSERT INTO steps VALUES (NULL, ?, ?, ?, ?)",
        (place.session, place.run, elapsed, encode(entry)),
    )
    if isinstance(entry, UserTurn) and entry.steer is not None:
        db.execute("DELETE FROM steers WHERE number = ?", (entry.steer,))


def add_spend(db: Database, day: int, requester: str, usd: float) -> None:
    db.execute(
        "INSERT INTO spend VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET usd = usd + excluded.usd",
        (day, requester, usd),
    )


def finish(db: Database, place: Place, attempt: int, end: Finish, has_steers: bool) -> None:
    """Store the outcome and its announce together, unless the run has already ended."""
    outcome = end.outcome
    erases_at_once = end.erase_at == end.ended_at
    changed = db.execute(
        "UPDATE runs SET state = ?, ended_at = ?, archive_at = ?, erase_at = ?, outcome = ?, "
        "result = ? WHERE number = ? AND attempt = ? AND ended_at IS NULL",
        (
            outcome.status.value,
            end.ended_at,
            end.archive_at,
            None if erases_at_once else end.erase_at,
            encode(replace(outcome, result="", output=None)),
            encode((outcome.result, outcome.output)),
            place.run,
            attempt,
        ),
    ).rowcount
    if not changed:
        return
    if has_steers:
        db.execute("DELETE FROM steers WHERE run = ?", (place.run,))
    if end.announce:
        post(db, end.announce, place.session if erases_at_once else None)
    elif erases_at_once:
        _erase_once_settled(db, place.session)


def post(db: Database, announce: Announce, erases: int | None = None) -> None:
    db.execute(
        "INSERT INTO outbox VALUES (NULL, ?, ?, ?, ?)",
        (announce.id, announce.requester, erases, encode(announce)),
    )


def acknowledge(db: Database, requester: str, ids: tuple[str, ...]) -> None:
    for announce_id in ids:
        for (erases,) in db.execute(
            "DELETE FROM outbox WHERE id = ? AND requester = ? RETURNING erases",
            (announce_id, requester),
        ).fetchall():
            if erases is not None:
                _erase_once_settled(db, erases)


def sweep(db: Database, now: float, retain_seconds: float) -> float | None:
    """Erase, forget and shelve some of the sessions that are due. Returns when more will be."""
    due = (
        "SELECT session FROM runs WHERE {} <= ? AND NOT superseded "
        f"AND NOT {queries.HAS_PENDING_ANNOUNCE} LIMIT {_SWEEP_CHUNK}"
    )
    erased = db.execute(due.format("erase_at"), (now,)).fetchall()
    for (session,) in erased:
        _erase(db, session)
    times = [db.execute("SELECT min(erase_at) FROM runs WHERE erase_at > ?", (now,)).fetchone()[0]]
    forgotten = []
    if retain_seconds:
        cutoff, any_shelf = now - retain_seconds, queries.ON_ANY_SHELF
        forgotten = db.execute(due.format(f"{any_shelf} AND ended_at"), (cutoff,)).fetchall()
        for (session,) in forgotten:
            _erase(db, session)
            db.execute("DELETE FROM runs WHERE session = ?", (session,))
        oldest = f"SELECT min(ended_at) + ? FROM runs WHERE {any_shelf} AND ended_at > ?"
        times.append(db.execute(oldest, (retain_seconds, cutoff)).fetchone()[0])
    shelved = db.execute(
        "UPDATE runs SET shelved = 1 WHERE number IN (SELECT number FROM runs "
        f"WHERE archive_at <= ? AND NOT shelved AND NOT {queries.HAS_PENDING_ANNOUNCE} LIMIT ?)",
        (now, _SWEEP_CHUNK),
    ).rowcount
    db.execute("DELETE FROM spend WHERE day < ?", (queries.day_of(now),))
    if _SWEEP_CHUNK in (len(erased), len(forgotten), shelved):
        return now
    return min(filter(None, times), default=None)


def mark_seen(db: Database, now: float) -> None:
    db.execute("UPDATE host SET last_seen = ?", (now,))


def _erase_once_settled(db: Database, session: int) -> None:
    """Now, or by the sweep if an earlier run of the session has yet to be announced."""
    if not db.execute(
        "UPDATE runs SET erase_at = ended_at "
        f"WHERE session = ? AND NOT superseded AND {queries.HAS_PENDING_ANNOUNCE}",
        (session,),
    ).rowcount:
        _erase(db, session)


def _erase(db: Database, session: int) -> None:
    db.execute("DELETE FROM steps WHERE session = ?", (session,))
    db.execute("DELETE FROM attachments WHERE session = ?", (session,))
    db.execute("UPDATE runs SET erased = 1, erase_at = NULL WHERE session = ?", (session,))

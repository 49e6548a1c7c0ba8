"""Erasing, forgetting and shelving old sessions. One with a pending announce is left alone."""

from subagents.store import damaged, metadata
from subagents.store.connection import Connection
from subagents.store.operations import attachments, clients, request_parts
from subagents.store.records import day_of
from subagents.store.rows import HAS_PENDING_ANNOUNCE, ON_ANY_SHELF
from subagents.store.transaction import Operation, Transaction

_CHUNK = 200
# A member outlasts its group's own run, and a run or a group outlasts all that come after it.
_MAY_GO = (
    f"{ON_ANY_SHELF} AND NOT EXISTS (SELECT 1 FROM runs AS sibling "
    "WHERE sibling.session = runs.session "
    "AND (sibling.group_number IN (SELECT number FROM groups) "
    "OR sibling.number IN (SELECT dependency FROM dependencies) "
    f"OR {attachments.HAS_RESULTS_TO_SHARE.format(id='sibling.id')}))"
)


class Sweep(Operation[float | None], frozen=True):
    """Erase, forget and shelve some sessions that are due. Gives when more will be, or None."""

    retain_seconds: float

    def apply(self, tx: Transaction) -> float | None:
        db, now, retain_seconds = tx.db, tx.now, self.retain_seconds
        due = (
            "SELECT session FROM runs WHERE {} <= ? AND NOT superseded "
            f"AND NOT {HAS_PENDING_ANNOUNCE} LIMIT {_CHUNK}"
        )
        erased = db.execute(due.format("erase_at"), (now,)).fetchall()
        _erase(db, erased)
        times = [db.scalar("SELECT min(erase_at) FROM runs WHERE erase_at > ?", (now,))]
        forgotten = []
        if retain_seconds:
            cutoff = now - retain_seconds
            forgotten = db.execute(due.format(f"{_MAY_GO} AND ended_at"), (cutoff,)).fetchall()
            forget(db, forgotten)
            oldest = f"SELECT min(ended_at) + ? FROM runs WHERE {ON_ANY_SHELF} AND ended_at > ?"
            times.append(db.scalar(oldest, (retain_seconds, cutoff)))
        if erased or forgotten:
            damaged.erase_orphans(db)
        shelved = db.execute(
            "UPDATE runs SET shelved = TRUE WHERE number IN (SELECT number FROM runs "
            f"WHERE archive_at <= ? AND NOT shelved AND NOT {HAS_PENDING_ANNOUNCE} LIMIT ?)",
            (now, _CHUNK),
        ).rowcount
        db.execute("DELETE FROM spend WHERE day < ?", (day_of(now),))
        clients.forget_old_receipts(db, now)
        # Once a group is forgotten its members may be too, so the sweep goes round again.
        if forgotten or _CHUNK in (len(erased), shelved):
            return now
        return min(filter(None, times), default=None)


def erase_once_announced(db: Connection, session: int) -> None:
    """Erase a session now, or leave it to the sweep if one of its announces is still pending."""
    if not db.execute(
        "UPDATE runs SET erase_at = ended_at "
        f"WHERE session = ? AND NOT superseded AND {HAS_PENDING_ANNOUNCE}",
        (session,),
    ).rowcount:
        _erase(db, [(session,)])
        damaged.erase_orphans(db)


def forget(db: Connection, sessions: list[tuple[int]]) -> None:
    """Delete all that is stored of these sessions, their runs' rows included."""
    _delete_contents(db, sessions)
    metadata.erase(db, sessions)
    db.executemany("DELETE FROM wait_endings WHERE session = ?", sessions)
    db.executemany("DELETE FROM runs WHERE session = ?", sessions)
    db.executemany("DELETE FROM groups WHERE number = ?", sessions)


def _erase(db: Connection, sessions: list[tuple[int]]) -> None:
    """Delete these sessions' transcripts and files, but keep their runs' outcomes."""
    _delete_contents(db, sessions)
    db.executemany("UPDATE runs SET erased = TRUE, erase_at = NULL WHERE session = ?", sessions)


def _delete_contents(db: Connection, sessions: list[tuple[int]]) -> None:
    attachments.erase(db, sessions)
    request_parts.erase(db, sessions)
    for table in ("steps", "kept_results", "questions"):
        db.executemany(f"DELETE FROM {table} WHERE session = ?", sessions)

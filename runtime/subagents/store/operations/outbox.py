"""The announces that have yet to be acknowledged."""

from typing import ClassVar

from msgspec.json import Decoder, encode

from subagents.domain.announce import Announce, announce_pause, recipient_of
from subagents.store.changes import Announced, Withdrawn
from subagents.store.connection import Connection, Lookup
from subagents.store.operations import retention
from subagents.store.records import RunRow
from subagents.store.transaction import Operation, Transaction

_ERASES = Lookup("outbox", "id", "requester, erases", "erases IS NOT NULL")
_ANNOUNCE = Decoder(Announce)


def insert(tx: Transaction, announce: Announce, erases: int | None = None) -> None:
    """`erases` is a session to erase once the announce is acknowledged."""
    # `Acknowledge` reads `erases`, perhaps in this same commit, so that write can't be deferred.
    write = tx.db.defer if erases is None else tx.db.execute
    values = (announce.id, recipient_of(announce), erases, encode(announce))
    write("INSERT INTO outbox VALUES (NULL, ?, ?, ?, ?)", values)
    tx.report(Announced(announce))


def insert_pause(tx: Transaction, row: RunRow, why: str) -> None:
    """Each pause's announce gets a new id, as a host drops an id that it has seen."""
    announce_id = f"{row.spec.run_id}-paused-{row.spec.revision}-{int(tx.now * 1000)}"
    insert(tx, announce_pause(row.spec, why, announce_id))


def withdraw_pause(tx: Transaction, run_id: str) -> None:
    query = "SELECT id FROM outbox WHERE id > :start AND id < :start || '~'"
    if found := tx.db.execute(query, {"start": f"{run_id}-paused-"}).fetchall():
        tx.db.executemany("DELETE FROM outbox WHERE id = ?", found)
        tx.report(Withdrawn(tuple(row[0] for row in found)))


def repair_addresses(db: Connection) -> None:
    """Give a row whose id or requester is corrupt the right ones, or it would never be found.

    Only the rows that match no run or question are read: the corrupt ones, and messages.
    """
    matches = "SELECT 1 FROM {} WHERE id = outbox.id AND +requester = outbox.requester"
    for number, stored, *address in db.execute(
        "SELECT number, announce, id, requester FROM outbox "
        f"WHERE NOT EXISTS ({matches.format('runs')}) "
        f"AND NOT EXISTS ({matches.format('questions')})"
    ).fetchall():
        if announce := db.decode(_ANNOUNCE, stored, f"announce {address[0]}"):
            right = (announce.id, recipient_of(announce))
        else:
            query = "SELECT id, requester FROM runs WHERE id = ?"
            right = db.execute(query, address[:1]).fetchone()
        if right and list(right) != address:
            problem = "its id or its requester differs from its row's"
            db.set_aside(f"announce {right[0]}", problem, repr(address))
            db.execute(
                "UPDATE outbox SET id = :id, requester = :requester WHERE number = :number AND "
                "NOT EXISTS (SELECT 1 FROM outbox WHERE id = :id AND number != :number)",
                {"id": right[0], "requester": right[1], "number": number},
            )


class Post(Operation[bool], frozen=True):
    """Put an announce that belongs to no run in the outbox."""

    announce: Announce

    def apply(self, tx: Transaction) -> bool:
        insert(tx, self.announce)
        return True


class Acknowledge(Operation[None], frozen=True, gc=False):
    """Take a requester's announces out of the outbox."""

    is_retried: ClassVar[bool] = True
    requester: str
    ids: tuple[str, ...]

    def apply(self, tx: Transaction) -> None:
        db = tx.db
        for announce_id in self.ids:
            erasing = db.expect(_ERASES, announce_id, likely=None)
            db.defer(
                "DELETE FROM outbox WHERE id = ? AND +requester = ?", (announce_id, self.requester)
            )
            if erasing and erasing[0] == self.requester:
                retention.erase_once_announced(db, erasing[1])

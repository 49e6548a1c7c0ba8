"""The announces that have yet to be acknowledged."""

from msgspec.json import encode

from subagents.domain.announce import Announce, recipient_of
from subagents.store.operations import Acknowledge, Post
from subagents.store.sql import retention
from subagents.store.sql.connection import Connection


def insert(db: Connection, announce: Announce, erases: int | None = None) -> None:
    """`erases` is a session to erase once the announce is acknowledged."""
    db.execute(
        "INSERT INTO outbox VALUES (NULL, ?, ?, ?, ?)",
        (announce.id, recipient_of(announce), erases, encode(announce)),
    )


def post(db: Connection, write: Post) -> None:
    insert(db, write.announce)


def acknowledge(db: Connection, write: Acknowledge) -> None:
    query = "SELECT erases FROM outbox WHERE id = ? AND +requester = ?"
    for announce_id in write.ids:
        for (erases,) in db.expect(query, (announce_id, write.requester), likely=[(None,)]):
            db.execute("DELETE FROM outbox WHERE id = ?", (announce_id,))
            if erases is not None:
                retention.erase_once_announced(db, erases)

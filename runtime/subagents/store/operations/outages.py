"""The models that are cooling down, stored so that a restart remembers when each outage began."""

from collections.abc import Sequence

from msgspec.json import Decoder, encode

from subagents.store.connection import Connection
from subagents.store.records import Outage
from subagents.store.transaction import Operation, Transaction

_OUTAGES = Decoder(list[Outage])


def load(db: Connection) -> list[Outage]:
    stored = db.scalar("SELECT outages FROM host")
    return (stored and db.decode(_OUTAGES, stored, "the list of outages")) or []


def save(db: Connection, outages: Sequence[Outage]) -> None:
    db.execute("UPDATE host SET outages = ?", (encode(outages),))


class SaveOutages(Operation[None], frozen=True):
    """Replace the list of cooling models."""

    outages: tuple[Outage, ...]

    def apply(self, tx: Transaction) -> None:
        save(tx.db, self.outages)

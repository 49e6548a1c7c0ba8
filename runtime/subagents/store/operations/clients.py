"""What is stored for clients in other processes: receipts, and the owner's address."""

from typing import TypeVar

from msgspec.json import encode

from subagents.store.connection import Connection
from subagents.store.records import RunRow
from subagents.store.transaction import Operation, Transaction

T = TypeVar("T")

# Far longer than any client goes on sending a request again.
_RECEIPT_SECONDS = 24 * 3600


class WithReceipt(Operation[T], frozen=True):
    """Apply an operation and, if it took effect, store a receipt. A second one is refused.

    `run_id` is the run that the request is answered with, if any.
    """

    operation: Operation[T]
    key: str
    run_id: str | None

    def apply(self, tx: Transaction) -> T:
        result = self.operation.apply(tx)
        if result is True or isinstance(result, RunRow):
            tx.db.defer("INSERT INTO receipts VALUES (?, ?, ?)", (self.key, self.run_id, tx.now))
        return result


class AddKillReceipt(Operation[None], frozen=True):
    """Store a kill's receipt before the run's ending. It counts only once the run is killed.

    After a crash between the two commits, the repeated request kills the run again.
    """

    key: str
    run_id: str

    def apply(self, tx: Transaction) -> None:
        tx.db.execute(
            "INSERT INTO receipts SELECT ?, NULL, ? FROM runs WHERE id = ? AND outcome IS NULL "
            "ON CONFLICT DO NOTHING",
            (self.key, tx.now, self.run_id),
        )


class FindReceipt(Operation[str | bool], frozen=True):
    """Gives the id of the receipt's run if it names one, or else whether the receipt exists."""

    key: str

    def apply(self, tx: Transaction) -> str | bool:
        query = "SELECT run_id FROM receipts WHERE id = ?"
        found = tx.db.execute(query, (self.key,)).fetchone()
        return found is not None and (found[0] or True)


def forget_old_receipts(db: Connection, now: float) -> None:
    db.execute("DELETE FROM receipts WHERE made_at < ?", (now - _RECEIPT_SECONDS,))


class StoreAddress(Operation[None], frozen=True):
    """Store the owner's server with the lease. Clients ignore it once `holder` loses the lease."""

    holder: str
    url: str
    key: str

    def apply(self, tx: Transaction) -> None:
        address = encode((self.holder, self.url, self.key)).decode()
        tx.db.execute("UPDATE lease SET address = ?", (address,))

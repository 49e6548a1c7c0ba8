"""The mark on a store that has been copied, which keeps its runs from running in both places."""

from subagents.errors import StoreError
from subagents.store.connection import Connection


def mark(db: Connection, copied_to: str | None) -> None:
    db.execute("UPDATE host SET copied_to = ?", (copied_to,))


def refusal_if_copied(db: Connection) -> StoreError | None:
    if (place := db.scalar("SELECT copied_to FROM host")) is None:
        return None
    return StoreError(
        f"{db.name} was copied to {place}, where its runs go on. To use this original again, stop "
        "using the copy, and run `subagents copy-state --undo` with the original's directory or URL"
    )

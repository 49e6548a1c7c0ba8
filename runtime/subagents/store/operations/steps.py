"""Adding to a run's transcript, with what its entries cost."""

from collections.abc import Iterable

from msgspec.json import encode
from msgspec.structs import astuple

from subagents.domain.transcript import (
    AssistantTurn,
    Entry,
    ModelReply,
    Note,
    Saved,
    Spent,
    Summary,
    Usage,
    UserTurn,
)
from subagents.store.changes import Charged
from subagents.store.records import Progress, RunRow, day_of
from subagents.store.transaction import Transaction

_MAY_BE_BILLED = ModelReply | Note | Spent
_NO_TOKENS = Usage()
_TOTALS = ("calls", "unpriced_calls", "usd", "input", "output", "cache_read", "cache_write")
_ADD_USAGE = (
    "INSERT INTO usage VALUES (?, ?, ?, 1, ?, ?, ?, ?, ?, ?) ON CONFLICT (tenant, day, model) "
    f"DO UPDATE SET {', '.join(f'{name} = usage.{name} + excluded.{name}' for name in _TOTALS)}"
)
_ADD_SPEND = (
    "INSERT INTO spend VALUES (?, ?, ?) "
    "ON CONFLICT (day, requester) DO UPDATE SET usd = spend.usd + excluded.usd"
)
_ADD_TO_GROUP = (
    "UPDATE groups SET usd = usd + ? "
    "WHERE number = (SELECT group_number FROM runs WHERE number = ?)"
)
# Each save deletes the one before it, so the search never goes further back than that.
_FORGET_EARLIER_SAVE = (
    "DELETE FROM steps WHERE session = :session AND number = (SELECT number FROM steps "
    "WHERE session = :session AND run = :run AND substr(entry, 1, length(:start)) = :start "
    "ORDER BY number DESC LIMIT 1 OFFSET 1)"
)
_START_OF_A_SAVE = b'{"role":"saved"'


def insert(tx: Transaction, row: RunRow, entries: Iterable[Entry], elapsed: float = 0) -> None:
    """`elapsed` is the run's running time so far."""
    for entry in entries:
        values = (row.session, row.number, elapsed, encode(entry))
        tx.db.defer("INSERT INTO steps VALUES (NULL, ?, ?, ?, ?)", values)
        if type(entry) is Summary:
            tx.db.execute(
                "UPDATE runs SET summary_step = "
                "(SELECT max(number) FROM steps WHERE session = runs.number) WHERE number = ?",
                (row.session,),
            )
        elif type(entry) is Saved:
            whose = {"session": row.session, "run": row.number, "start": _START_OF_A_SAVE}
            tx.db.execute(_FORGET_EARLIER_SAVE, whose)


def add(tx: Transaction, row: RunRow, entries: tuple[Entry, ...], elapsed: float) -> None:
    """Store what a run has done, and what that cost. A steer among the entries is now read."""
    insert(tx, row, entries, elapsed)
    db, spec = tx.db, row.spec
    for entry in entries:
        if type(entry) is AssistantTurn:
            answered = "INSERT INTO models_that_answered VALUES (?) ON CONFLICT DO NOTHING"
            db.defer_once(answered, (entry.model,))
        elif type(entry) is UserTurn and entry.steer is not None:
            db.execute("DELETE FROM steers WHERE number = ?", (entry.steer,))
        if not isinstance(entry, _MAY_BE_BILLED):
            continue
        if not (entry.usage or entry.model or isinstance(entry, Spent)):
            continue  # it records no model call
        cost, day = entry.cost, day_of(tx.now)
        totals = (int(cost is None), cost or 0.0, *astuple(entry.usage or _NO_TOKENS))
        db.defer(_ADD_USAGE, (spec.tenant or "", day, entry.model or "unknown", *totals))
        if cost:
            db.defer(_ADD_SPEND, (day, spec.billed_to, cost))
            if spec.group:
                db.defer(_ADD_TO_GROUP, (cost, row.number))
            tx.report(Charged(spec, cost, day))


def save_progress(tx: Transaction, row: RunRow, progress: Progress, elapsed: float) -> None:
    """Store totals that count every step so far."""
    tx.db.execute(
        "UPDATE runs SET elapsed = ?, progress = ?, "
        "progress_step = (SELECT max(number) FROM steps WHERE session = runs.session) "
        "WHERE number = ?",
        (elapsed, encode(progress), row.number),
    )

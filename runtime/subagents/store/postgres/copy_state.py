"""Copying a stopped store, whole, between a state directory and a namespace.

The original is marked just before the copy commits, so no failure leaves both able to run.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from subagents.errors import StoreError
from subagents.store import copies
from subagents.store.connection import Connection
from subagents.store.postgres.address import Address
from subagents.store.postgres.connection import PostgresConnection
from subagents.store.postgres.database import open_for_command
from subagents.store.postgres.wire import Failed
from subagents.store.sqlite.connection import explained, open_for_writing
from subagents.store.sqlite.database import has_database

_LEASE_SECONDS = 30
_PAGE = 200


def copy_to_postgres(state_dir: Path, address: Address) -> int:
    """Gives the number of runs. Raises `StoreError`, having copied nothing."""
    _require_store(state_dir)
    with ExitStack() as stack:
        stack.enter_context(explained(state_dir))
        target = stack.enter_context(_transaction(address, may_create=True))
        _require_empty(target)
        source = stack.enter_context(open_for_writing(state_dir))
        _require_original(source)
        for table, columns in _tables(source).items():
            query = (
                "SELECT attname, format_type(atttypid, NULL), attidentity != '' FROM pg_attribute "
                "WHERE attrelid = CAST(? AS regclass)"
            )
            described = {name: rest for name, *rest in target.execute(query, (table,))}
            kinds = [described[column][0] for column in columns]
            order = " ORDER BY rowid" if table == "attachments" else ""
            rows = source.execute(f"SELECT {', '.join(columns)} FROM {table}{order}")
            target.execute(f"DELETE FROM {table}")
            target.executemany(_insert(table, columns), (list(map(_as, kinds, r)) for r in rows))
            if "number" in columns and described["number"][1]:
                sequence = f"pg_get_serial_sequence('{table}', 'number')"
                target.execute(f"SELECT setval({sequence}, max(number)) FROM {table}")
        runs = _count_runs(target)
        copies.mark(source, address.name)
        return runs


def copy_to_sqlite(address: Address, state_dir: Path) -> int:
    """Gives the number of runs. Raises `StoreError`, having copied nothing."""
    with explained(state_dir), ExitStack() as stack:
        with _transaction(address, may_create=False) as source:
            _require_original(source)
            target = stack.enter_context(open_for_writing(state_dir))
            _require_empty(target)
            export(source, target)
            copies.mark(source, os.fsencode(state_dir).decode(errors="replace"))
        target.commit()
        return _count_runs(target)


def undo_copy(original: Path | Address) -> None:
    """Let a store that was copied run again."""
    if isinstance(original, Address):
        with _transaction(original, may_create=False) as namespace:
            copies.mark(namespace, None)
        return
    _require_store(original)
    with open_for_writing(original) as folder, explained(original):
        copies.mark(folder, None)


def export(source: PostgresConnection, target: sqlite3.Connection) -> None:
    """Replace all of `target`, from inside a transaction of `source`. The caller commits it."""
    target.execute("BEGIN IMMEDIATE")
    for table, columns in _tables(target).items():
        order = " ORDER BY session, rowid" if table == "attachments" else ""
        query = f"SELECT {', '.join(columns)} FROM {table}{order}"
        source.queue(f"DECLARE copied NO SCROLL CURSOR FOR {query}".encode())
        target.execute(f"DELETE FROM {table}")
        page = 1 if table == "shared_parts" else _PAGE  # each of those is a megabyte or more
        while rows := source.queue(b"FETCH %d FROM copied" % page).fetchall():
            target.executemany(_insert(table, columns), rows)
        source.queue(b"CLOSE copied")


def _require_store(state_dir: Path) -> None:
    """Opening it for writing would make one."""
    if not has_database(state_dir):
        raise StoreError(f"{state_dir} holds no sub-agent state")


def _require_original(db: Connection) -> None:
    if refusal := copies.refusal_if_copied(db):
        raise refusal


@contextmanager
def _transaction(address: Address, may_create: bool) -> Iterator[PostgresConnection]:
    with open_for_command(address, _LEASE_SECONDS, may_create) as database:
        try:
            database.connection.begin()
            yield database.connection
            database.end_transaction()
        except Failed as error:
            raise StoreError(f"the copy failed at {address.name}: {error}") from None


def _tables(connection: sqlite3.Connection) -> dict[str, list[str]]:
    """Each table's columns, without the generated ones."""
    tables: dict[str, list[str]] = {}
    for table, column in connection.execute(
        "SELECT own.name, info.name FROM sqlite_master AS own, pragma_table_info(own.name) AS info "
        "WHERE own.type = 'table' AND own.name NOT LIKE 'sqlite%'"
    ):
        tables.setdefault(table, []).append(column)
    return tables


def _insert(table: str, columns: list[str]) -> str:
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"


def _as(kind: str, value: Any) -> Any:
    """SQLite has no booleans, and may hold anything where a corrupt record was set aside."""
    if value is not None and kind == "boolean":
        return bool(value)
    if value is not None and kind == "bytea" and not isinstance(value, bytes):
        return str(value).encode()
    return value


def _require_empty(db: Connection) -> None:
    for table in ("runs", "outbox", "usage"):
        if db.exists(table):
            raise StoreError(f"{db.name} already holds sub-agent state; copy to an empty one")


def _count_runs(db: Connection) -> int:
    return int(db.scalar("SELECT count(*) FROM runs"))

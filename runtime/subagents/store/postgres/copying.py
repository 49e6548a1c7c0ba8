"""Copying a stopped store, whole, between a state directory and a namespace."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from subagents.errors import StoreError
from subagents.store.postgres.address import Address
from subagents.store.postgres.connection import PostgresConnection
from subagents.store.postgres.database import open_database
from subagents.store.postgres.lease import Lease
from subagents.store.postgres.wire import Failed
from subagents.store.sql.connection import Connection
from subagents.store.sqlite.connection import (
    explained,
    locked,
    open_for_writing,
    open_read_only,
)

_LEASE_SECONDS = 30
_PAGE = 200


def copy_to_postgres(state_dir: Path, address: Address) -> int:
    """Gives the number of runs. Raises `StoreError`, having copied nothing."""
    with (
        explained(state_dir),
        _stopped(state_dir) as source,
        _transaction(address, may_create=True) as target,
    ):
        _require_empty(target)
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
        return _count_runs(target)


def copy_to_sqlite(address: Address, state_dir: Path) -> int:
    """Gives the number of runs. Raises `StoreError`, having copied nothing."""
    with (
        _transaction(address, may_create=False) as source,
        open_for_writing(state_dir) as target,
        explained(state_dir),
    ):
        _require_empty(target)
        export(source, target)
        return _count_runs(target)


def export(source: PostgresConnection, target: sqlite3.Connection) -> None:
    """Replace all of `target`, from inside a transaction of `source`."""
    target.execute("BEGIN IMMEDIATE")
    for table, columns in _tables(target).items():
        order = " ORDER BY session, rowid" if table == "attachments" else ""
        query = f"SELECT {', '.join(columns)} FROM {table}{order}"
        source.queue(f"DECLARE copied NO SCROLL CURSOR FOR {query}".encode())
        target.execute(f"DELETE FROM {table}")
        while rows := source.queue(b"FETCH %d FROM copied" % _PAGE).fetchall():
            target.executemany(_insert(table, columns), rows)
        source.queue(b"CLOSE copied")
    target.execute("COMMIT")


@contextmanager
def _stopped(state_dir: Path) -> Iterator[sqlite3.Connection]:
    with open_read_only(state_dir):  # no lock file is made where there is no store
        pass
    with locked(state_dir), open_read_only(state_dir) as connection:
        yield connection


@contextmanager
def _transaction(address: Address, may_create: bool) -> Iterator[PostgresConnection]:
    with closing(Lease(address, _LEASE_SECONDS)) as lease:
        lease.take(may_create)
        with open_database(lease) as database:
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
        if db.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchall():
            raise StoreError(f"{db.name} already holds sub-agent state; copy to an empty one")


def _count_runs(db: Connection) -> int:
    return int(db.execute("SELECT count(*) FROM runs").fetchone()[0])

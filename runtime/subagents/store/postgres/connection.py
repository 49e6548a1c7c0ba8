"""Running the shared statements in few round trips.

A statement is only queued. The queue is sent when someone looks at a result, and `expect` lets the
common operations go on without looking, so a batch of them is one message.
"""

import hashlib
from binascii import hexlify
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from psycopg.pq.abc import PGresult

from subagents.store.postgres.address import Address
from subagents.store.postgres.dialect import translate
from subagents.store.postgres.wire import Wire, rows_of
from subagents.store.sql.connection import Connection

_MOST_QUEUED_BYTES = 1 << 20
_TYPE_NAMES = {
    type(None): "unknown",
    bool: "boolean",
    int: "bigint",
    float: "float8",
    str: "text",
    bytes: "bytea",
}
_PREPARED = b"SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_backend_pid()::text"
# A plan outlives the tables' statistics, and one that scans a table while it is small would go on
# doing so. Each statement has an index, so the planner is told to use it.
_SETTINGS = {
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    "bytea_output": "hex",
    "extra_float_digits": "1",
}

_translate = lru_cache(maxsize=1024)(translate)


class QueuedRows:
    """The result of a statement that may not have been sent yet."""

    __slots__ = ("_flush", "result")

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self.result: PGresult | None = None

    @property
    def rowcount(self) -> int:
        return self._arrived().command_tuples or 0

    def fetchone(self) -> Any:
        return next(iter(self), None)

    def fetchall(self) -> list[Any]:
        return rows_of(self._arrived())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchall())

    def _arrived(self) -> PGresult:
        if self.result is None:
            self._flush()
        assert self.result is not None
        return self.result


class PostgresConnection(Connection):
    """A transaction at a time in one namespace. Every setting lasts only as long as that.

    Statements are prepared in SQL, under names made from their text. Behind a pooler each
    transaction may get another backend, so it first asks which ones that backend has.
    """

    def __init__(self, address: Address, wire: Wire, longest_pause: float) -> None:
        self.name, self.writable = address.name, True
        self.has_written = False
        # While this is a list, `expect` doesn't wait, and adds what it said to be checked later.
        self.guesses: list[tuple[QueuedRows, list[Any]]] | None = None
        self._wire = wire
        self._statements: list[bytes] = []
        self._rows: list[QueuedRows] = []
        self._queued_bytes = 0
        self._prepared: set[bytes] = set()
        self._own_backend: int | None = None
        # The timeouts free the rows of an owner that is frozen or cut off inside a transaction.
        settings = _SETTINGS | {
            "search_path": address.schema,
            "idle_in_transaction_session_timeout": str(round(longest_pause * 1000)),
            "tcp_user_timeout": str(round(longest_pause * 1000)),
        }
        self._begin = [b"BEGIN ISOLATION LEVEL READ COMMITTED"]
        self._begin += [f"SET LOCAL {name} = {value}".encode() for name, value in settings.items()]

    def begin(self) -> None:
        self.has_written = False
        for statement in self._begin:
            self.queue(statement)
        if self._own_backend != self._wire.backend:
            self._learn_what_is_prepared()

    def roll_back(self, savepoint: bytes | None = None) -> None:
        """Drop what is queued. Some of it may have been statements to prepare."""
        self._forget()
        if savepoint:
            self.queue(b"ROLLBACK TO " + savepoint)
            self._learn_what_is_prepared()
        else:
            self._wire.exchange(b"ROLLBACK")

    def close(self) -> None:
        self._forget()
        self._wire.close()

    def execute(self, statement: str, values: Any = (), /) -> QueuedRows:
        text, keys = _translate(statement)
        values = [values[key] for key in keys]
        name, preparation, is_write = _plan(text, tuple(map(type, values)))
        literals = b",".join(map(self._literal, values))
        if name not in self._prepared:
            self._prepared.add(name)
            self.queue(preparation)
        self.has_written |= is_write
        return self.queue(b"EXECUTE %b(%b)" % (name, literals) if keys else b"EXECUTE " + name)

    def executemany(self, statement: str, values: Iterable[Any], /) -> None:
        for some in values:
            self.execute(statement, some)

    def expect(self, statement: str, values: Any, likely: list[Any] | None) -> list[Any]:
        rows = self.execute(statement, values)
        if likely is None or self.guesses is None:
            return rows.fetchall()
        self.guesses.append((rows, likely))
        return likely

    def field(self, column: str, path: str) -> str:
        return f"field_of({column}, '{path}')"

    def queue(self, statement: bytes) -> QueuedRows:
        """Add one statement, in PostgreSQL's own SQL, to the next message."""
        if self._queued_bytes > _MOST_QUEUED_BYTES:
            self.flush()
        self._statements.append(statement)
        self._rows.append(rows := QueuedRows(self.flush))
        self._queued_bytes += len(statement)
        return rows

    def flush(self) -> None:
        statements, waiting = self._statements, self._rows
        self._statements, self._rows, self._queued_bytes = [], [], 0
        if statements:
            results = self._wire.exchange(b";".join(statements))
            for rows, result in zip(waiting, results, strict=True):
                rows.result = result

    def _forget(self) -> None:
        self._statements, self._rows, self._queued_bytes = [], [], 0
        self._own_backend = None

    def _learn_what_is_prepared(self) -> None:
        self._prepared = {name.encode() for (name,) in self.queue(_PREPARED)}
        is_direct = b"%d" % self._wire.backend in self._prepared
        self._own_backend = self._wire.backend if is_direct else None

    def _literal(self, value: object) -> bytes:
        if isinstance(value, int):
            return b"%r" % value if isinstance(value, bool) else b"%d" % value
        if isinstance(value, str):
            return self._wire.quote(value)
        if isinstance(value, bytes):
            return b"E'\\\\x%b'" % hexlify(value)
        if isinstance(value, float):
            return b"'%r'" % float(value)
        assert value is None
        return b"NULL"


@lru_cache(maxsize=1024)
def _plan(text: str, types: tuple[type, ...]) -> tuple[bytes, bytes, bool]:
    """A statement's name for values of these types, the SQL to prepare it, and if it writes."""
    names = ", ".join(map(_type_name, types))
    definition = f"({names}) AS {text}" if names else f"AS {text}"
    name = f"subagents_{hashlib.sha256(definition.encode()).hexdigest()[:20]}"
    return name.encode(), f"PREPARE {name} {definition}".encode(), not text.startswith("SELECT")


def _type_name(kind: type) -> str:
    for base in kind.__mro__:
        if base in _TYPE_NAMES:
            return _TYPE_NAMES[base]
    raise TypeError(f"a {kind.__name__} can't be stored")

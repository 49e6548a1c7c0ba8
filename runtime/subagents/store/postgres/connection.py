"""Running the shared statements in few round trips.

A statement is only queued. The queue is sent when someone looks at a result, and `expect` lets the
common operations go on without looking, so a batch of them is one round trip.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.pq.abc import PGresult

from subagents.store.connection import Connection, Fenced, Lookup, Row
from subagents.store.postgres.address import Address
from subagents.store.postgres.dialect import translate
from subagents.store.postgres.wire import Statement, Wire, encode_text, rows_of

_MOST_QUEUED_BYTES = 1 << 20
_BYTES_OF_A_STATEMENT = 100
_TYPE_NAMES = {bool: "bool", int: "int8", float: "float8", str: "text", bytes: "bytea"}
_TYPE_IDS = {kind: psycopg.postgres.types[name].oid for kind, name in _TYPE_NAMES.items()}
_TYPE_IDS[type(None)] = 0  # the server works it out
# A plan outlives the tables' statistics, and one that scans a table while it is small would go on
# doing so. Each statement has an index, so the planner is told to use it.
_SETTINGS = {
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    "bytea_output": "hex",
    "extra_float_digits": "1",
    "log_parameter_max_length_on_error": "0",
}
# These keep values out of the log of a server that logs all statements, and of a refused row.
_SUPERUSER_SETTINGS = {"log_parameter_max_length": "0", "log_error_verbosity": "terse"}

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
    """A transaction at a time in one namespace. Every setting lasts only as long as that."""

    def __init__(self, address: Address, wire: Wire, longest_pause: float) -> None:
        self.name, self.writable = address.name, True
        self.has_written = False
        # While this is a list, `expect` doesn't wait. It adds its guess here, to be checked later.
        self.guesses: list[tuple[QueuedRows, Row | None]] | None = None
        self._wire = wire
        self._statements: list[tuple[Statement, list[bytes | None]]] = []
        self._rows: list[QueuedRows] = []
        self._queued_bytes = 0
        self._take_mark = f"SELECT pg_advisory_xact_lock_shared{address.mark}"
        # The timeouts free the rows of an owner that is frozen or cut off inside a transaction.
        settings = _SETTINGS | {
            "search_path": address.schema,
            "idle_in_transaction_session_timeout": str(round(longest_pause * 1000)),
            "tcp_user_timeout": str(round(longest_pause * 1000)),
        }
        calls = [f"set_config('{name}', '{value}', true)" for name, value in settings.items()]
        calls += [
            f"CASE current_setting('is_superuser') WHEN 'on' THEN set_config('{name}', '{value}', "
            "true) END"
            for name, value in _SUPERUSER_SETTINGS.items()
        ]
        self._set_up = f"SELECT {', '.join(calls)}"

    def begin(self) -> None:
        self.queue(b"BEGIN ISOLATION LEVEL READ COMMITTED")
        self.execute(self._set_up)
        if self.writable:  # lets the next owner find this transaction, if it is left open
            self.execute(self._take_mark)
        self.has_written = False

    def roll_back(self, savepoint: bytes | None = None) -> None:
        self._forget()
        if savepoint:
            self.queue(b"ROLLBACK TO " + savepoint)
            self.flush()
        else:
            self._wire.exchange(b"ROLLBACK")

    def close(self) -> None:
        self._forget()
        self._wire.close()

    def execute(self, statement: str, values: Any = (), /) -> QueuedRows:
        text, keys = _translate(statement)
        values = [values[key] for key in keys]
        plan, is_write = _plan(text, tuple(map(type, values)))
        self.has_written |= is_write
        return self._queue(plan, list(map(_encode, values)))

    def executemany(self, statement: str, values: Iterable[Any], /) -> None:
        for some in values:
            self.execute(statement, some)

    def read_each(self, query: str, values: Iterable[Any]) -> Iterator[list[Row]]:
        return map(QueuedRows.fetchall, [self.execute(query, some) for some in values])

    def defer(self, statement: str, values: Any, only_row: int | None = None) -> None:
        if only_row is None:
            self.execute(statement, values)
        elif not self._guess(self.execute(f"{statement} RETURNING TRUE", values), (True,)):
            raise Fenced

    def expect(self, lookup: Lookup, key: int | str, likely: Row | None) -> Row | None:
        return self._guess(self.execute(lookup.statement, (key,)), likely)

    def _guess(self, rows: QueuedRows, likely: Row | None) -> Row | None:
        if self.guesses is None:
            row: Row | None = rows.fetchone()
            return row
        self.guesses.append((rows, likely))
        return likely

    def field(self, column: str, path: str) -> str:
        return f"field_of({column}, '{path}')"

    def contains(self, text: str, name: str, choices: Sequence[str]) -> tuple[str, str]:
        # In the SQL_ASCII encoding, a class in brackets would match bytes.
        parts = (f"({'|'.join(map(re.escape, each))})" for each in choices)
        return f"{text} ~ :{name}", "".join(parts)

    def queue(self, statement: bytes) -> QueuedRows:
        """Add one statement, in PostgreSQL's own SQL, to the next round trip."""
        return self._queue(Statement(statement), [])

    def _queue(self, statement: Statement, values: list[bytes | None]) -> QueuedRows:
        if self._queued_bytes > _MOST_QUEUED_BYTES:
            self.flush()
        self._statements.append((statement, values))
        self._rows.append(rows := QueuedRows(self.flush))
        self._queued_bytes += _BYTES_OF_A_STATEMENT + sum(map(len, filter(None, values)))
        return rows

    def flush(self) -> None:
        statements, waiting = self._statements, self._rows
        self._forget()
        if statements:
            results = self._wire.execute_all(statements)
            for rows, result in zip(waiting, results, strict=True):
                rows.result = result

    def _forget(self) -> None:
        self._statements, self._rows, self._queued_bytes = [], [], 0


def _encode(value: object) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return encode_text(value)
    if isinstance(value, int):
        return b"%d" % value
    assert isinstance(value, float)
    return b"%r" % float(value)


@lru_cache(maxsize=1024)
def _plan(text: str, kinds: tuple[type, ...]) -> tuple[Statement, bool]:
    """The statement for values of these types, and whether it writes."""
    types = tuple(map(_type_id, kinds))
    formats = tuple(int(each == _TYPE_IDS[bytes]) for each in types)  # bytes go as they are
    name = f"subagents_{hashlib.sha256(f'{types} {text}'.encode()).hexdigest()[:20]}"
    return Statement(text.encode(), name.encode(), types, formats), not text.startswith("SELECT")


def _type_id(kind: type) -> int:
    for base in kind.__mro__:
        if base in _TYPE_IDS:
            return _TYPE_IDS[base]
    raise TypeError(f"a {kind.__name__} can't be stored")

"""One connection to the server: many statements go in one message, and no wait is endless."""

import re
import select
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGconn, PGresult

from subagents.forks import keep_from_forks
from subagents.store.postgres.address import Address

_TICK_MILLISECONDS = 50
_READ_ONLY, _STARTING_UP, _BAD_VALUE = "25006", "57P03", "22"
# These are matched against the start of an SQLSTATE.
_PASSING = ("08", "40", "57P", "25P03", "53300", _READ_ONLY)
_FAULTS_OF_AN_OPERATION = ("21", "22", "23", "42", "54")
_ABOUT_THE_SCHEMA = ("42501", "42P01")  # a permission or a table has gone
# A failure to connect has no SQLSTATE, so one is chosen from its message.
_REFUSALS = {
    "session is read-only": _READ_ONLY,
    "in hot standby mode": _READ_ONLY,
    "the database system is": _STARTING_UP,
}
_CAN_CLOSE_STATEMENTS = pq.version() >= 170000

# Text can't hold NUL, so it is stored as this noncharacter and "0", and the mark itself with "1".
_MARK = "\ufdd0"


class Statement(NamedTuple):
    """SQL with `$1`, `$2` and so on. One with a `name` is prepared, and used again."""

    text: bytes
    name: bytes = b""
    types: tuple[int, ...] = ()
    formats: tuple[int, ...] = ()


class Failed(Exception):
    """The server refused a statement or, with no `code`, couldn't be reached."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code

    @property
    def is_passing(self) -> bool:
        """Whether a new connection may well succeed, as after a restart."""
        return not self.code or self.code.startswith(_PASSING)

    @property
    def is_not_ready(self) -> bool:
        """Whether the server is there, but is still waking or is yet to become the primary."""
        return self.code in (_READ_ONLY, _STARTING_UP)

    @property
    def is_operations_fault(self) -> bool:
        return self.code.startswith(_FAULTS_OF_AN_OPERATION) and self.code not in _ABOUT_THE_SCHEMA


class Wire:
    """Connects when it is first used, and again after `close`.

    `gives_up` is asked while it waits, with the seconds for which the server has been silent.
    """

    def __init__(
        self, address: Address, gives_up: Callable[[float], bool], *, writes: bool = True
    ) -> None:
        self._address, self._gives_up, self._writes = address, gives_up, writes
        self._connection: psycopg.Connection[Any] | None = None
        self._is_pooled: bool | None = None
        self._prepared: set[bytes] = set()
        self.answered_at = 0.0

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection, self._is_pooled = None, None
            self._prepared.clear()

    def exchange(self, statements: bytes) -> list[PGresult]:
        """Each statement's result, for one round trip. Raises `Failed` at the first that fails.

        The server starts on none of them until it has all. They must hold no stored value.
        """
        with self._talking() as connection:
            connection.send_query(statements)
            results = self._results(connection, commands=1)
        return self._checked(results)

    def execute_all(self, queue: Sequence[tuple[Statement, list[bytes | None]]]) -> list[PGresult]:
        """As `exchange`, but values are sent apart from the SQL, since a server may log that."""
        if self._is_pooled is None:  # a pooler makes up the id that it gives for its process
            ((backend,),) = rows_of(self.exchange(b"SELECT pg_backend_pid()")[0])
            self._is_pooled = backend != self._connected().backend_pid
        with self._talking() as connection:
            if self._is_pooled and connection.transaction_status == pq.TransactionStatus.IDLE:
                self._prepared.clear()  # each transaction may get another backend
            connection.enter_pipeline_mode()
            commands, places = 0, []
            for statement, values in queue:
                commands += self._send(connection, statement, values)
                places.append(commands - 1)
            connection.pipeline_sync()
            results = self._results(connection, commands + 1)
            connection.exit_pipeline_mode()
        self._checked(results)
        return [results[place] for place in places]

    def _send(self, connection: PGconn, statement: Statement, values: list[bytes | None]) -> int:
        """Gives the number of commands that it took. The last is the statement itself."""
        text, name, types, formats = statement
        if not (name and _CAN_CLOSE_STATEMENTS):
            connection.send_query_params(text, values, types, formats)
            return 1
        if is_new := name not in self._prepared:
            self._prepared.add(name)
            connection.send_close_prepared(name)  # the backend may have it already
            connection.send_prepare(name, text, types)
        connection.send_query_prepared(name, values, formats)
        return 3 if is_new else 1

    @contextmanager
    def _talking(self) -> Iterator[PGconn]:
        connection = self._connected()
        try:
            yield connection
        except Failed:
            self.close()
            raise
        except psycopg.Error as error:
            self.close()
            raise Failed(self._address.without_secrets(str(error))) from None
        self.answered_at = time.monotonic()

    def _results(self, connection: PGconn, commands: int) -> list[PGresult]:
        while connection.flush():
            self._wait(connection, select.POLLIN | select.POLLOUT)
        results = []
        while commands:
            while connection.is_busy():
                self._wait(connection, select.POLLIN)
            if (result := connection.get_result()) is None:
                commands -= 1
            else:
                results.append(result)
        return results

    def _checked(self, results: list[PGresult]) -> list[PGresult]:
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                self._prepared.clear()  # the server skipped the statements after this one
                raise self._refusal(result)
        return results

    def _connected(self) -> PGconn:
        if self._connection is None:
            try:
                self._connection = self._address.connect(self._writes)
            except (psycopg.Error, UnicodeError) as error:
                raise self._failure_to_connect(error) from None
            keep_from_forks(self._connection.fileno())
        return self._connection.pgconn

    def _failure_to_connect(self, error: Exception) -> Failed:
        text = str(error)
        code = next((code for words, code in _REFUSALS.items() if words in text), "")
        # A serverless database holds its first connections while it wakes.
        if "timeout expired" in text and not self._address.has_own_timeout:
            code = code or _STARTING_UP
        return Failed(self._address.without_secrets(text), code)

    def _wait(self, connection: PGconn, events: int) -> None:
        began, poll = time.monotonic(), select.poll()
        poll.register(connection.socket, events)
        while not poll.poll(_TICK_MILLISECONDS):
            if self._gives_up(time.monotonic() - began):
                # A pooler holds a statement while the server behind it wakes.
                raise Failed("the server doesn't answer", _STARTING_UP)
        connection.consume_input()

    def _refusal(self, result: PGresult) -> Failed:
        """Only the first line is kept, as the others may quote a record."""
        code = result.error_field(pq.DiagnosticField.SQLSTATE) or b""
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        text = message.decode(errors="replace")
        if code.decode().startswith(_BAD_VALUE):
            text = re.sub(r'".*"', "(left out)", text, flags=re.DOTALL)
        return Failed(self._address.without_secrets(text), code.decode())


def encode_text(text: str) -> bytes:
    if "\0" in text or _MARK in text:
        text = text.replace(_MARK, f"{_MARK}1").replace("\0", f"{_MARK}0")
    return text.encode()


def rows_of(result: PGresult) -> list[Any]:
    loaders = [_LOADERS.get(result.ftype(column), _text) for column in range(result.nfields)]
    return [
        tuple(
            [
                None if (value := result.get_value(row, column)) is None else load(value)
                for column, load in enumerate(loaders)
            ]
        )
        for row in range(result.ntuples)
    ]


def _text(value: bytes) -> str:
    text = value.decode(errors="replace")
    return text.replace(f"{_MARK}0", "\0").replace(f"{_MARK}1", _MARK) if _MARK in text else text


_LOADERS_BY_NAME: dict[str, Callable[[bytes], object]] = {
    "bool": lambda value: value == b"t",
    "bytea": lambda value: bytes.fromhex(value[2:].decode()),
    "int4": int,
    "int8": int,
    "float8": float,
    "numeric": lambda value: float(value) if b"." in value else int(value),
}
_LOADERS = {psycopg.postgres.types[name].oid: load for name, load in _LOADERS_BY_NAME.items()}

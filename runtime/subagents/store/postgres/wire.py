"""One connection to the server: many statements go in one message, and no wait is endless."""

import select
import time
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGconn, PGresult

from subagents.store.postgres.address import Address

_TICK_MILLISECONDS = 50
# By the start of an SQLSTATE.
_PASSING = ("08", "40", "57P", "25P03", "53300")
_FAULTS_OF_A_JOB = ("21", "22", "23", "42", "54")
_ABOUT_THE_SCHEMA = ("42501", "42P01")  # a permission or a table has gone

# Text can't hold NUL, so it is stored as this noncharacter and "0", and the mark itself with "1".
_MARK = "\ufdd0"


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
    def is_a_jobs_fault(self) -> bool:
        return self.code.startswith(_FAULTS_OF_A_JOB) and self.code not in _ABOUT_THE_SCHEMA


class Wire:
    """Connects when it is first used, and again after `close`.

    `gives_up` is asked while it waits, with the seconds for which the server has been silent.
    """

    def __init__(self, address: Address, gives_up: Callable[[float], bool]) -> None:
        self._address, self._gives_up = address, gives_up
        self._connection: psycopg.Connection[Any] | None = None
        self.answered_at = 0.0

    @property
    def backend(self) -> int:
        """The id that the server gave for its process. A pooler makes one up."""
        return self._connected().backend_pid

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def quote(self, text: str) -> bytes:
        if "\0" in text or _MARK in text:
            text = text.replace(_MARK, f"{_MARK}1").replace("\0", f"{_MARK}0")
        return pq.Escaping(self._connected()).escape_literal(text.encode())

    def exchange(self, statements: bytes) -> list[PGresult]:
        """Each statement's result, for one round trip. Raises `Failed` at the first that fails."""
        connection, results = self._connected(), list[PGresult]()
        try:
            connection.send_query(statements)
            while connection.flush():
                self._wait(connection, select.POLLIN | select.POLLOUT)
            while True:
                while connection.is_busy():
                    self._wait(connection, select.POLLIN)
                if (result := connection.get_result()) is None:
                    break
                results.append(result)
        except (psycopg.Error, Failed) as error:
            self.close()
            raise Failed(self._address.without_secrets(str(error))) from None
        self.answered_at = time.monotonic()
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise self._refusal(result)
        return results

    def _connected(self) -> PGconn:
        if self._connection is None:
            try:
                self._connection = self._address.connect()
            except (psycopg.Error, UnicodeError) as error:
                raise Failed(self._address.without_secrets(str(error))) from None
        return self._connection.pgconn

    def _wait(self, connection: PGconn, events: int) -> None:
        began, poll = time.monotonic(), select.poll()
        poll.register(connection.socket, events)
        while not poll.poll(_TICK_MILLISECONDS):
            if self._gives_up(time.monotonic() - began):
                raise Failed("the server doesn't answer")
        connection.consume_input()

    def _refusal(self, result: PGresult) -> Failed:
        """Only the first line is kept, as the others may quote a record."""
        code = result.error_field(pq.DiagnosticField.SQLSTATE) or b""
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        return Failed(
            self._address.without_secrets(message.decode(errors="replace")), code.decode()
        )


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

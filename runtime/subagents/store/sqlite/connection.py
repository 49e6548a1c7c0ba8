"""Opening the database file: its lock, its privacy and its settings."""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec.json import encode

from subagents.errors import StateDirInUse, StoreError
from subagents.forks import exclusive_lock
from subagents.store.connection import Connection, Fenced, Lookup, Row
from subagents.store.sqlite.migrations import MIGRATIONS, migrate, stored_version

DATABASE_NAME = "subagents.db"
LOCK_NAME = "subagents.lock"
# A kill or a suspend can sit through three commits, and must still answer within five seconds.
_BUSY_MILLISECONDS = 1500
_ROWS_PER_INSERT = 50
_OLDEST_SQLITE = (3, 34)


class WrongGuess(Exception):
    """A row that was expected is not what is stored."""


class SqliteConnection(sqlite3.Connection, Connection):
    """A connection that runs the shared statements as they are.

    Each call into SQLite costs more than most statements do. So while it `is_guessing`, deferred
    writes and expected rows wait, and `flush` makes one call for each kind of them.
    """

    name = "the in-memory store"
    writable = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_guessing = self._has_waiting = False
        self._expected: dict[Lookup, dict[int | str, Row | None]] = {}
        # Each statement's values, by its text and whether each must change a row.
        self._deferred = defaultdict[tuple[str, bool], list[Any]](list)
        self._changed_rows: set[int | None] = set()
        self._deferred_once: set[tuple[str, Row]] = set()

    def execute(self, statement: str, values: Any = (), /) -> sqlite3.Cursor:
        if self._has_waiting:
            self.flush()
        return super().execute(statement, values)

    def executemany(self, statement: str, values: Iterable[Any], /) -> sqlite3.Cursor:
        if self._has_waiting:
            self.flush()
        return super().executemany(statement, values)

    def defer(self, statement: str, values: Any, only_row: int | None = None) -> None:
        self._deferred[statement, only_row is not None].append(values)
        self._changed_rows.add(only_row)
        self._has_waiting = True
        if not self.is_guessing:
            self.flush()

    def defer_once(self, statement: str, values: Row) -> None:
        if (statement, values) not in self._deferred_once:
            self._deferred_once.add((statement, values))
            self.defer(statement, values)

    def expect(self, lookup: Lookup, key: int | str, likely: Row | None) -> Row | None:
        if not self.is_guessing or key in self._changed_rows:
            return self.look_up(lookup, key)
        if self._expected.setdefault(lookup, {}).setdefault(key, likely) != likely:
            raise WrongGuess
        self._has_waiting = True
        return likely

    def flush(self) -> None:
        """Check the guesses, and then make the deferred writes. Raises `WrongGuess` or `Fenced`."""
        expected, deferred = self._expected, self._deferred
        self._forget()
        for lookup, guesses in expected.items():
            found = super().execute(_for_many_keys(lookup), (encode(list(guesses)).decode(),))
            rows = {row[0]: row[1:] for row in found}
            if rows != {key: row for key, row in guesses.items() if row}:
                raise WrongGuess
        for (statement, is_guarded), values in deferred.items():
            if super().executemany(statement, values).rowcount != len(values) and is_guarded:
                raise Fenced

    def rollback(self) -> None:
        self._forget()
        super().rollback()

    def _forget(self) -> None:
        self._expected, self._deferred, self._changed_rows = {}, defaultdict(list), set()
        self._deferred_once, self._has_waiting = set(), False

    def insert_rows(self, opening: str, marks: str, rows: Iterable[tuple[Any, ...]]) -> None:
        """Many to a statement, as each statement opens every index of its table anew."""
        rest = iter(rows)
        while some := list(islice(rest, _ROWS_PER_INSERT)):
            statement = f"{opening} VALUES {', '.join([marks] * len(some))}"
            self.execute(statement, list(chain.from_iterable(some)))

    def field(self, column: str, path: str) -> str:
        text = f"CAST({column} AS TEXT)"
        return f"iif(json_valid({text}), json_extract({text}, '$.{path}'), NULL)"

    def contains(self, text: str, name: str, choices: Sequence[str]) -> tuple[str, str]:
        parts = (f"[{each}]" if len(each) > 1 or each in "*?[" else each for each in choices)
        return f"{text} GLOB :{name}", f"*{''.join(parts)}*"


@cache
def _for_many_keys(lookup: Lookup) -> str:
    return (
        f"SELECT {lookup.key}, {lookup.columns} FROM {lookup.table} "
        f"WHERE {lookup.key} IN (SELECT value FROM json_each(?)) AND {lookup.condition}"
    )


def explain(name: str, error: sqlite3.Error) -> str:
    if is_damage(error):
        advice = "Restore it from a backup, or move the state directory away to start afresh"
        return f"{name} is damaged ({error}). {advice}"
    return f"{name} can't be used: {error}"


def primary_code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_damage(error: sqlite3.Error) -> bool:
    """Whether trying again is useless, unlike after a full disk or an I/O error."""
    return primary_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextmanager
def open_for_writing(state_dir: Path | None) -> Iterator[SqliteConnection]:
    """The one writable connection to a state directory, or to a database in memory."""
    with ExitStack() as stack:
        with explained(state_dir):
            if state_dir is None:
                connection = stack.enter_context(_connect(":memory:"))
                connection.execute("PRAGMA secure_delete = OFF")
                migrate(connection, 0)
            else:
                state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(locked(state_dir))
                path = state_dir / DATABASE_NAME
                # SQLite gives its WAL files the database's permissions.
                if not path.exists():
                    path.touch(0o600)
                if not os.access(path, os.W_OK):
                    raise StoreError(f"{path} is read-only")
                connection = stack.enter_context(_connect(path.as_uri()))
                connection.name = str(path)
                version = stored_version(connection, connection.name)
                connection.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
                    "PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 16777216;"
                )
                migrate(connection, version)
                connection.execute(f"PRAGMA busy_timeout = {_BUSY_MILLISECONDS}")
        yield connection


@contextmanager
def open_read_only(state_dir: Path) -> Iterator[SqliteConnection]:
    """A connection that takes no lock and changes nothing.

    An older format is copied to a temporary database and migrated there, as an older release may
    still be running on it.
    """
    path = state_dir.absolute() / DATABASE_NAME
    if not path.is_file():
        raise StoreError(f"{state_dir} holds no sub-agent state")
    with explained(state_dir), ExitStack() as stack:
        connection = stack.enter_context(_connect(f"{path.as_uri()}?mode=ro"))
        if (version := stored_version(connection, str(path))) < len(MIGRATIONS):
            original, connection = connection, stack.enter_context(_connect(""))
            original.backup(connection)
            migrate(connection, version)
        connection.name, connection.writable = str(path), False
        yield connection


@contextmanager
def open_temporary(version: int) -> Iterator[SqliteConnection]:
    """An empty database of this format, which is deleted on leaving."""
    with _connect("") as connection:
        connection.executescript(";".join(MIGRATIONS[:version]))
        yield connection


def _connect(uri: str) -> closing[SqliteConnection]:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise StoreError(
            f"SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later is needed, but this Python has "
            f"{sqlite3.sqlite_version}. Use a Python with a newer one, or PostgreSQL"
        )
    connection = sqlite3.connect(
        uri, uri=True, isolation_level=None, check_same_thread=False, factory=SqliteConnection
    )
    # One bad byte must not fail a whole query.
    connection.text_factory = partial(str, encoding="utf-8", errors="replace")
    return closing(connection)


@contextmanager
def explained(state_dir: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise StoreError(f"the state directory {state_dir} can't be used: {reason}") from None
    except sqlite3.Error as error:
        raise StoreError(explain(str((state_dir or Path()) / DATABASE_NAME), error)) from None


@contextmanager
def locked(state_dir: Path) -> Iterator[None]:
    """The kernel drops this lock when the process dies, so there is never a stale one."""
    with ExitStack() as stack:
        descriptor = os.open(state_dir / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600)
        stack.callback(os.close, descriptor)
        try:
            stack.enter_context(exclusive_lock(descriptor, wait=False))
        except BlockingIOError:
            raise StateDirInUse(
                f"the state directory {state_dir} is in use by another supervisor; stop that one, "
                "or choose another directory"
            ) from None
        yield

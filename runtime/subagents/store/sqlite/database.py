"""Opening the database: its lock, its privacy, its settings, and records that won't decode."""

import fcntl
import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from subagents.errors import StateDirInUse, StoreError
from subagents.store.sqlite.migrations import MIGRATIONS, migrate, stored_version

T = TypeVar("T")

DATABASE_NAME = "subagents.db"
_LOCK_NAME = "subagents.lock"

log = logging.getLogger("subagents.store")


class Database(sqlite3.Connection):
    name = "the in-memory store"
    writable = True

    def decode(self, decoder: msgspec.json.Decoder[T], record: bytes, place: str) -> T | None:
        """A stored record, or None if it is corrupt; then a copy is set aside and reported."""
        try:
            return decoder.decode(record)
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
            log.error("%s: %s is corrupt, and is set aside: %s", self.name, place, error)
            if self.writable:
                self.execute(
                    "INSERT OR IGNORE INTO damaged VALUES (?, ?, ?)", (place, str(error), record)
                )
            return None


def explain(name: str, error: sqlite3.Error) -> StoreError:
    if is_damage(error):
        advice = "Restore it from a backup, or move the state directory away to start afresh"
        return StoreError(f"{name} is damaged ({error}). {advice}")
    return StoreError(f"{name} can't be used: {error}")


def is_damage(error: sqlite3.Error) -> bool:
    """Whether trying again is useless, unlike after a full disk or an I/O error."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextmanager
def open_database(state_dir: Path | None) -> Iterator[Database]:
    """The one writable connection to a state directory, or a database in memory."""
    with ExitStack() as stack:
        with _explained(state_dir):
            if state_dir is None:
                database = stack.enter_context(_connect(":memory:"))
                # No commit can fail here, so nothing is ever rolled back.
                database.executescript("PRAGMA journal_mode = OFF; PRAGMA secure_delete = OFF")
                migrate(database, 0)
            else:
                state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(_locked(state_dir))
                path = state_dir / DATABASE_NAME
                # SQLite gives its WAL files the database's permissions.
                if not path.exists():
                    path.touch(0o600)
                if not os.access(path, os.W_OK):
                    raise StoreError(f"{path} is read-only")
                database = stack.enter_context(_connect(path.as_uri()))
                database.name = str(path)
                version = stored_version(database, database.name)
                database.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
                    "PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 16777216;"
                )
                migrate(database, version)
        yield database


@contextmanager
def open_for_reading(state_dir: Path) -> Iterator[Database]:
    """A connection that takes no lock and resumes nothing, for looking at a state directory."""
    path = state_dir.absolute() / DATABASE_NAME
    if not path.is_file():
        raise StoreError(f"{state_dir} holds no sub-agent state")
    with _explained(state_dir), _connect(f"{path.as_uri()}?mode=ro") as database:
        database.name, database.writable = str(path), False
        if stored_version(database, database.name) < len(MIGRATIONS):
            raise StoreError(f"{path} has an older format; open it once with `subagents resume`")
        yield database


def _connect(uri: str) -> closing[Database]:
    return closing(
        sqlite3.connect(
            uri, uri=True, isolation_level=None, check_same_thread=False, factory=Database
        )
    )


@contextmanager
def _explained(state_dir: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise StoreError(f"the state directory {state_dir} can't be used: {reason}") from None
    except sqlite3.Error as error:
        raise explain(str((state_dir or Path()) / DATABASE_NAME), error) from None


@contextmanager
def _locked(state_dir: Path) -> Iterator[None]:
    """The kernel drops this lock when the process dies, so there is never a stale one."""
    descriptor = os.open(state_dir / _LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StateDirInUse(
                f"the state directory {state_dir} is in use by another supervisor; stop that one, "
                "or choose another directory"
            ) from None
        yield
    finally:
        os.close(descriptor)

"""SQLite as a `Database`: a batch of operations as one transaction, and its failures."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from subagents.errors import StoreError, describe
from subagents.store.operations import AcceptGroup, Scrub
from subagents.store.reader import Reader
from subagents.store.sqlite.connection import (
    DATABASE_NAME,
    SqliteConnection,
    WrongGuess,
    explain,
    explained,
    is_damage,
    open_for_writing,
    open_read_only,
    primary_code,
)
from subagents.store.store import Unavailable
from subagents.store.transaction import Applied, Batch, Operation, refusal

# These say that a statement or its values are wrong. Any other code is about the file or the disk.
_FAULTS_OF_AN_OPERATION = (
    0,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_TOOBIG,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_RANGE,
)
_LARGE_GROUP = 1000
# A wrong guess costs a second pass, and more tend to follow it. So guessing stops for a while.
_COMMITS_AFTER_A_WRONG_GUESS = 8


class SqliteDatabase:
    """The database of a state directory, or one in memory."""

    def __init__(self, connection: SqliteConnection, path: Path | None) -> None:
        self.connection = connection
        self.blocks = path is not None
        self.statements_done = threading.Event()
        self._commits_without_guesses = 0
        self._files = [str(path), f"{path}-wal"] if path else []
        connection.execute("SELECT 1 FROM host").fetchall()  # the log is made at the first read
        self._identity = _identity_of(self._files)

    def commit(self, batch: Batch) -> list[Applied]:
        try:
            return self._commit(batch)
        finally:
            self.statements_done.set()

    def _commit(self, batch: Batch) -> list[Applied]:
        if not batch.writes:
            return self._without_writes(batch, None)
        name = self.connection.name
        try:
            applied = self._transaction(batch)
        except sqlite3.Error as error:
            self.connection.rollback()
            if not is_damage(error):
                return self._without_writes(batch, Unavailable(explain(name, error)))
            failure = StoreError(explain(name, error))
        else:
            # SQLite goes on writing to a file that has been deleted, where nobody will find it.
            if _identity_of(self._files) == self._identity:
                if self._files and Scrub in map(type, batch.operations):
                    scrubbed = Applied(self._scrub())
                    pairs = zip(batch.operations, applied, strict=True)
                    return [scrubbed if type(each) is Scrub else own for each, own in pairs]
                return applied
            failure = StoreError(f"{name} was removed or replaced while it was in use")
        if any(operation.is_retried for operation in batch.operations):
            raise failure
        return self._without_writes(batch, failure)

    def _transaction(self, batch: Batch) -> list[Applied]:
        """Savepoints are slow, so they are used only once an operation has failed."""
        connection = self.connection
        for operation in batch.operations:
            if type(operation) is AcceptGroup and len(operation.members) > _LARGE_GROUP:
                self.statements_done.set()  # it would outlast the loop's pause anyway
        self._commits_without_guesses -= 1
        applied = self._all_at_once(batch, guessing=self._commits_without_guesses < 0)
        if applied is None:
            connection.execute("BEGIN IMMEDIATE")
            applied = [self._do_alone(operation, batch) for operation in batch.operations]
        self.statements_done.set()
        connection.execute("COMMIT")
        return applied

    def _all_at_once(self, batch: Batch, guessing: bool) -> list[Applied] | None:
        """None, with the transaction rolled back, if an operation failed by its own fault."""
        connection = self.connection
        connection.execute("BEGIN IMMEDIATE")
        connection.is_guessing = guessing
        try:
            applied = [batch.apply(operation, connection) for operation in batch.operations]
            connection.flush()
            return applied
        except WrongGuess:
            connection.rollback()
            self._commits_without_guesses = _COMMITS_AFTER_A_WRONG_GUESS
            return self._all_at_once(batch, guessing=False)
        except Exception as error:
            if primary_code(error) not in _FAULTS_OF_AN_OPERATION:
                raise
            connection.rollback()
            return None
        finally:
            connection.is_guessing = False

    def _scrub(self) -> StoreError | None:
        """`secure_delete` misses the log, and the copies that a row left when it changed pages."""
        try:
            # The log is emptied first too, so that a reader who pins it doesn't cost a rewrite.
            if self._empty_log():
                self.connection.execute("VACUUM")
                if self._empty_log():
                    return None
            why = "another program is reading it"
        except (sqlite3.Error, OSError) as error:
            why = str(error)
        return StoreError(f"{self.connection.name} still holds deleted rows ({why}); try again")

    def _empty_log(self) -> bool:
        is_busy, *_ = self.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        return not is_busy

    def _do_alone(self, operation: Operation[object], batch: Batch) -> Applied:
        self.connection.execute("SAVEPOINT job")
        try:
            applied = batch.apply(operation, self.connection)
        except Exception as error:
            if primary_code(error) not in _FAULTS_OF_AN_OPERATION:
                raise
            self.connection.execute("ROLLBACK TO job")
            operation.on_refused()
            applied = self._own_failure(error)
        self.connection.execute("RELEASE job")
        return applied

    def _without_writes(self, batch: Batch, failure: StoreError | None) -> list[Applied]:
        return [Applied(failure) if op.writes else self._read(op, batch) for op in batch.operations]

    def _read(self, query: Operation[object], batch: Batch) -> Applied:
        try:
            return batch.apply(query, self.connection)
        except Exception as error:
            return self._own_failure(error)

    def _own_failure(self, error: Exception) -> Applied:
        name = self.connection.name
        if isinstance(error, sqlite3.Error) and primary_code(error) not in _FAULTS_OF_AN_OPERATION:
            return Applied(StoreError(explain(name, error)))
        return Applied(refusal(name, error, describe(error)))


def _identity_of(files: list[str]) -> list[int] | None:
    try:
        return [os.stat(file).st_ino for file in files]  # noqa: PTH116 - this runs at each commit
    except OSError:
        return None


@contextmanager
def open_database(state_dir: Path | None) -> Iterator[SqliteDatabase]:
    """Lock and migrate a state directory's database, or make one in memory. Raises `StoreError`."""
    with open_for_writing(state_dir) as connection:
        with explained(state_dir):
            database = SqliteDatabase(connection, state_dir and state_dir / DATABASE_NAME)
        yield database


@contextmanager
def open_reader(state_dir: Path) -> Iterator[Reader]:
    """Look at a state directory, in use or not, without changing it. Raises `StoreError`."""
    with open_read_only(state_dir) as connection:
        yield Reader(connection, time.time())


def has_database(state_dir: Path) -> bool:
    return os.access(state_dir / DATABASE_NAME, os.F_OK)

"""The lease that says who owns a namespace. It is one row, timed by the database's clock.

Each use of the row is one message, so a frozen or cut-off owner never holds its lock.
"""

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from subagents.errors import StateDirInUse, StoreError
from subagents.store.postgres.address import Address
from subagents.store.postgres.migrations import FORMAT, LEASE, MIGRATIONS
from subagents.store.postgres.wire import Failed, Wire, rows_of

# Fractions of the lease's length. What is left after `_TRUSTED_FOR` is for the children to stop in.
_RENEW_AFTER, _SILENCE_ALLOWED, _TRUSTED_FOR = 0.15, 0.3, 0.7
_RETRY_SECONDS = 0.1
_OPENING_SILENCE_SECONDS = 10
_RELEASE_SECONDS = 1
_OLDEST_SERVER = 13
# SQLSTATEs for a schema or a table that already exists, and for one that doesn't.
_MADE_MEANWHILE = ("23505", "42P06", "42P07", "42710")
GONE = ("42P01", "3F000")

_WAKING_SECONDS, _WAKING_PAUSE_SECONDS = 60, 0.2

T = TypeVar("T")

log = logging.getLogger("subagents.store")


class NotReady(StoreError):
    """The server is waking, or is read-only, as it is for a moment during a failover."""


class Patience:
    """How long to go on trying to open a namespace whose server is `NotReady`."""

    def __init__(self, is_endless: bool = False) -> None:
        self._deadline = math.inf if is_endless else time.monotonic() + _WAKING_SECONDS
        self._has_warned = False

    def bear(self, error: NotReady) -> None:
        """Raises `error` once it has gone on for too long."""
        if time.monotonic() > self._deadline:
            raise error
        if not self._has_warned:
            log.warning("%s; waiting for it", error)
            self._has_warned = True


def once_ready(attempt: Callable[[], T]) -> T:
    """Repeat `attempt` while the server is `NotReady`, for a limited time. It blocks."""
    patience = Patience()
    while True:
        try:
            return attempt()
        except NotReady as error:
            patience.bear(error)
        time.sleep(_WAKING_PAUSE_SECONDS)


def unusable(address: Address, error: Failed) -> StoreError:
    kind = NotReady if error.is_not_ready else StoreError
    return kind(f"{address.name} can't be used: {error}")


class Lease:
    """A claim on a namespace, which a thread of its own renews, however long a commit takes."""

    def __init__(self, address: Address, seconds: float) -> None:
        self.address, self.seconds = address, seconds
        self.epoch = self.batch = 0
        self.has_waited = False
        # How many renewals have failed, and the last reason.
        self.breaks, self.trouble = 0, "the lease wasn't renewed in time"
        # Why the lease has been lost for good, if it has.
        self.loss: str | None = None
        self.closing_since: float | None = None
        self.holder, self._format = uuid.uuid4().hex, 0
        self._table = f"{address.schema}.lease"
        self._trusted_until = 0.0
        self._patience: float = _OPENING_SILENCE_SECONDS
        self._wire = Wire(address, lambda silence: silence > self._patience)
        self._stop = threading.Event()

    @property
    def is_held(self) -> bool:
        return self.loss is None and time.monotonic() < self._trusted_until

    def hurry(self) -> None:
        self.closing_since = self.closing_since or time.monotonic()

    def close(self) -> None:
        """Close the connection, unless the lease was `kept`: then its thread does that."""
        if not self._stop.is_set():
            self._wire.close()

    def take(self, may_create: bool = True) -> None:
        """Raises `StoreError`. After `StateDirInUse` or `NotReady`, it is worth asking again."""
        try:
            if not self.has_waited:
                self._find_or_create(may_create)
            began = time.monotonic()
            taken = self._ask(
                f"UPDATE {self._table} SET holder = '{self.holder}', epoch = epoch + 1, "
                f"{self._extension} WHERE holder IS NULL OR holder = '{self.holder}' "
                "OR expires_at < clock_timestamp() RETURNING epoch, batch, format"
            )
        except Failed as error:
            if not (self.has_waited and error.is_passing):
                raise unusable(self.address, error) from None
            taken = []
        if not taken:
            self.has_waited = True
            raise StateDirInUse(
                f"{self.address.name} is in use by another supervisor, or by one that died too "
                "recently for its lease to have ended; stop that one, choose another namespace, "
                "or wait as a standby"
            )
        self.epoch, self.batch, self._format = taken[0]
        self._trusted_until = began + self.seconds * _TRUSTED_FOR

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Renew a lease that has been taken, migrate under it, and hand it over at the end."""
        self._patience = self.seconds * _SILENCE_ALLOWED
        self._end_stale_transactions()
        thread = threading.Thread(target=self._keep, name="subagents-lease", daemon=True)
        thread.start()
        try:
            self._migrate()
            yield
        finally:
            self._stop.set()
            thread.join(_RELEASE_SECONDS)

    def fence(self) -> bytes:
        """SQL that counts the next batch. It violates NOT NULL if the lease has been lost."""
        return (
            f"UPDATE {self._table} SET batch = CASE WHEN {self._is_mine} "
            f"AND batch = {self.batch} THEN batch + 1 END"
        ).encode()

    def has_committed(self, wire: Wire) -> bool:
        """Whether the batch whose COMMIT got no answer was applied. If not, it never will be.

        That COMMIT may still be on its way, so its number is skipped. Raises `Failed`.
        """
        before, applied, void = self.batch, self.batch + 1, self.batch + 2
        rows = ask(
            wire,
            f"UPDATE {self._table} SET batch = CASE batch WHEN {before} THEN {void} ELSE batch END "
            f"WHERE {self._is_mine} RETURNING batch",
        )
        if not rows:
            self._lose_to_another()
        elif rows[0][0] not in (applied, void):
            self.loss = (
                f"{self.address.name} has lost commits, as after a restore or a failover to a "
                "replica that was behind. Open it again to go on from what it has"
            )
        else:
            self.batch = rows[0][0]
        return self.batch == applied

    @property
    def _is_mine(self) -> str:
        return f"holder = '{self.holder}' AND epoch = {self.epoch}"

    @property
    def _extension(self) -> str:
        return f"expires_at = clock_timestamp() + interval '{self.seconds:f} seconds'"

    def _ask(self, statement: str) -> list[Any]:
        return ask(self._wire, statement)

    def _keep(self) -> None:
        pause = self.seconds * _RENEW_AFTER
        while self.loss is None and not self._stop.wait(pause):
            pause = self.seconds * _RENEW_AFTER if self._renew() else _RETRY_SECONDS
        for _ in range(2):  # the first may only find that the connection has gone
            with suppress(Failed):
                self._ask(f"UPDATE {self._table} SET holder = NULL WHERE {self._is_mine}")
                break
        self._wire.close()

    def _renew(self) -> bool:
        began = time.monotonic()
        renewal = f"UPDATE {self._table} SET {self._extension} WHERE {self._is_mine} RETURNING 1"
        try:
            if self._ask(renewal):
                self._trusted_until = began + self.seconds * _TRUSTED_FOR
            else:
                self._lose_to_another()
        except Failed as error:
            self.breaks, self.trouble = self.breaks + 1, str(error)
            if error.code in GONE:
                self.loss = f"{self.address.name} was removed while it was in use"
            return False
        return True

    def _lose_to_another(self) -> None:
        self.loss = f"another supervisor has taken over {self.address.name}"

    def _find_or_create(self, may_create: bool, is_second_look: bool = False) -> None:
        address = self.address
        ((version, encoding, syncs, has_schema, tables, is_ours),) = self._ask(
            "SELECT current_setting('server_version_num')::int / 10000, "
            "current_setting('server_encoding'), current_setting('synchronous_commit') != 'off', "
            "count(space.oid) > 0, count(relname), bool_or(relname = 'lease' AND EXISTS "
            "(SELECT 1 FROM pg_attribute WHERE attrelid = class.oid AND attname = 'batch')) "
            "FROM pg_namespace AS space LEFT JOIN pg_class AS class ON relnamespace = space.oid "
            f"WHERE nspname = '{address.schema_name}'"
        )
        if version < _OLDEST_SERVER or encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"{address.name} needs PostgreSQL {_OLDEST_SERVER} or later and the UTF8 encoding, "
                f"but has {version} and {encoding}"
            )
        if not (syncs or is_second_look):
            log.warning("%s has synchronous_commit off, so its crash may lose runs", address.name)
        if is_ours:
            check_format(address, self._ask(f"SELECT format FROM {self._table}")[0][0])
        elif tables:
            raise StoreError(
                f"the schema {address.schema} is another program's; choose another namespace"
            )
        elif not may_create:
            raise StoreError(f"{address.name} holds no sub-agent state")
        else:
            creation = "" if has_schema else f"CREATE SCHEMA {address.schema};"
            try:
                self._ask(f"{creation} SET LOCAL search_path = {address.schema}; {LEASE}")
            except Failed as error:
                if is_second_look or error.code not in _MADE_MEANWHILE:
                    raise
                self._find_or_create(may_create, is_second_look=True)

    def _end_stale_transactions(self) -> None:
        """A former owner that froze while sending a batch would hold its rows for ever.

        The server doesn't count such a transaction as idle, so no timeout ends it.
        """
        with suppress(Failed):
            self._ask(
                "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_database ON oid = database "
                "WHERE datname = current_database() AND locktype = 'advisory' "
                f"AND (classid, objid) = {self.address.mark}"
            )

    def _migrate(self) -> None:
        """In one transaction, so that a failure changes nothing."""
        check_format(self.address, self._format)
        if scripts := [script for number, script in MIGRATIONS.items() if number > self._format]:
            wire = Wire(self.address, lambda silence: not self.is_held)
            try:
                ask(
                    wire,
                    f"SET LOCAL search_path = {self.address.schema}; {';'.join(scripts)}; "
                    f"UPDATE lease SET format = {FORMAT}; {self.fence().decode()}",
                )
            except Failed as error:
                raise StoreError(f"{self.address.name} can't be set up: {error}") from None
            finally:
                wire.close()
            self.batch += 1


def check_format(address: Address, found: int) -> None:
    if found > FORMAT:
        raise StoreError(
            f"{address.name} has format {found}, from a newer release; this one reads up to "
            f"format {FORMAT}. Upgrade trio-subagents"
        )


def ask(wire: Wire, statements: str) -> list[Any]:
    """The last statement's rows, from a transaction that is one message."""
    try:
        message = f"BEGIN ISOLATION LEVEL READ COMMITTED; {statements}; COMMIT"
        return rows_of(wire.exchange(message.encode())[-2])
    except Failed:
        wire.close()
        raise

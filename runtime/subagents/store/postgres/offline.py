"""A namespace as an `OfflineStore`. A read needs no lease, and a write takes it for a moment."""

import json
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from subagents.errors import StoreError
from subagents.store.connection import Connection
from subagents.store.offline import Owner
from subagents.store.postgres.address import Address
from subagents.store.postgres.connection import PostgresConnection
from subagents.store.postgres.copy_state import export
from subagents.store.postgres.database import PostgresDatabase, open_for_command
from subagents.store.postgres.lease import GONE, ask, check_format, once_ready, unusable
from subagents.store.postgres.migrations import FORMAT, MIGRATIONS
from subagents.store.postgres.wire import Failed, Wire
from subagents.store.reader import Reader
from subagents.store.sqlite.connection import open_temporary
from subagents.store.sqlite.migrations import migrate

_PATIENCE_SECONDS = 10
_NO_SUCH_COLUMN = "42703"


class OfflineNamespace:
    def __init__(self, address: Address) -> None:
        self.name, self._address = address.name, address
        self._wire = Wire(address, lambda silence: silence > _PATIENCE_SECONDS, writes=False)
        self._connection = PostgresConnection(address, self._wire, _PATIENCE_SECONDS)
        self._connection.writable = False

    def exists(self) -> bool:
        return self._look()[0] in MIGRATIONS

    def owner(self) -> Owner | None:
        return self._look()[1]

    def is_owned(self) -> bool:
        return self.owner() is not None

    @contextmanager
    def open_reader(self) -> Iterator[Reader]:
        if (found := self._look()[0]) not in MIGRATIONS:
            raise StoreError(f"{self.name} holds no sub-agent state")
        try:
            self._connection.begin()
            with nullcontext(self._connection) if found == FORMAT else self._migrated(found) as db:
                yield Reader(db, time.time())
            self._connection.roll_back()
        except BaseException as error:
            self.close()
            if isinstance(error, Failed):
                raise unusable(self._address, error) from None
            raise

    def open_database(self) -> AbstractContextManager[PostgresDatabase]:
        return open_for_command(self._address, _PATIENCE_SECONDS, may_create=False)

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _migrated(self, found: int) -> Iterator[Connection]:
        """A temporary copy in the current format, as an older release may own the namespace."""
        with open_temporary(found) as copy:
            export(self._connection, copy)
            copy.commit()
            migrate(copy, found)
            copy.name, copy.writable = self.name, False
            yield copy

    def _look(self) -> tuple[int, Owner | None]:
        """The format, which is 0 if there is no store, and the owner."""
        return once_ready(self._read_lease)

    def _read_lease(self, is_second_try: bool = False) -> tuple[int, Owner | None]:
        try:
            ((found, holder, until, is_running, address),) = ask(
                self._wire,
                "SELECT format, holder, expires_at::text, expires_at > clock_timestamp(), "
                "to_jsonb(lease) ->> 'address' "  # format 2 has no such column
                f"FROM {self._address.schema}.lease",
            )
        except Failed as error:
            self.close()
            if error.code in (*GONE, _NO_SUCH_COLUMN):
                return 0, None
            # A connection that has worked may have been closed since, as by a restart.
            if error.is_passing and self._wire.answered_at and not is_second_try:
                return self._read_lease(is_second_try=True)
            raise unusable(self._address, error) from None
        check_format(self._address, found)
        writer, url, key = json.loads(address or '["", "", ""]')
        server = (url, key) if url and writer == holder else None
        return found, Owner(holder, until, server) if holder and is_running else None

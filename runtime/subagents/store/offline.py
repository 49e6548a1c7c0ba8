"""A store as a command sees it from outside, with no supervisor of its own."""

import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import attrs

from subagents.errors import StateDirInUse
from subagents.store.reader import Reader
from subagents.store.sqlite import database as sqlite
from subagents.store.sqlite.connection import LOCK_NAME, explained, locked
from subagents.store.store import Database


class Owner(NamedTuple):
    """The holder of a current lease. Each renewal changes `until`.

    `server` is its server's URL and key, if it runs one.
    """

    holder: str
    until: str
    server: tuple[str, str] | None = None


class OfflineStore(Protocol):
    """Its methods block, and raise `StoreError`."""

    @property
    def name(self) -> str: ...

    def exists(self) -> bool: ...

    def owner(self) -> Owner | None:
        """Always None for SQLite, which has no lease."""

    def is_owned(self) -> bool: ...

    def open_reader(self) -> AbstractContextManager[Reader]:
        """Changes nothing, and works while a supervisor has the store."""

    def open_database(self) -> AbstractContextManager[Database]:
        """Resumes nothing. Raises `StateDirInUse` while a supervisor has the store."""

    def close(self) -> None:
        """Let go of any connection. A later call makes another."""


@attrs.frozen
class OfflineFolder:
    """The SQLite store of a state directory."""

    _folder: Path
    name: str

    def exists(self) -> bool:
        return sqlite.has_database(self._folder)

    def owner(self) -> None:
        return None

    def is_owned(self) -> bool:
        with explained(self._folder), suppress(StateDirInUse), locked(self._folder):
            return False
        return True

    def open_reader(self) -> AbstractContextManager[Reader]:
        return sqlite.open_reader(self._folder)

    def open_database(self) -> AbstractContextManager[Database]:
        return sqlite.open_database(self._folder)

    def close(self) -> None:
        pass


def note_holder(state_dir: Path, holder: str) -> None:
    """Record the lease's holder, so commands can tell if this folder's socket is the owner's."""
    with explained(state_dir):
        descriptor = os.open(state_dir / LOCK_NAME, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with os.fdopen(descriptor, "w", encoding="ascii") as file:
            file.write(holder)


def noted_holder(state_dir: Path) -> str | None:
    with suppress(OSError):
        return (state_dir / LOCK_NAME).read_text("ascii", "replace")
    return None

"""The backend of a store that no supervisor has open."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import attrs
from msgspec.structs import replace

from subagents.child.hooks import INSIDE_CHILD
from subagents.client import requests
from subagents.client.backend import (
    EventFilter,
    EventStream,
    Instant,
    NoOwner,
    Query,
    Request,
    check_authority,
    narrowed,
    not_found,
)
from subagents.client.backends.local.backend import LocalBackend
from subagents.client.backends.local.offline_mode import open_offline_owner
from subagents.client.backends.reads import ANSWERS, Reading
from subagents.client.backends.storage import require_driver
from subagents.config.loading import load_config
from subagents.config.settings import Config
from subagents.domain.output_types import OutputTypes
from subagents.domain.views import NO_LIMIT
from subagents.errors import Forbidden
from subagents.store import lead_journal
from subagents.store.offline import OfflineFolder, OfflineStore, Owner, noted_holder
from subagents.store.reader import Reader
from subagents.store.sqlite.connection import DATABASE_NAME
from subagents.tools.shell.child_mark import is_marked

T = TypeVar("T")


@attrs.frozen
class OfflineBackend:
    """Its queries block, take no lock and never wait, so they need no event loop.

    To steer, kill, pause, update or settle it opens a supervisor that starts nothing, and raises
    `StateDirInUse` if another has the store. Anything else raises `NoOwner`. Nobody knows the last
    supervisor's config, so the default limits apply.
    """

    _store: OfflineStore
    state_dir: Path | None
    scope: str | None = None

    @classmethod
    def of_folder(cls, state_dir: Path, name: str = "") -> "OfflineBackend":
        return cls(OfflineFolder(state_dir, name or str(state_dir)), state_dir)

    @classmethod
    def of_namespace(cls, url: str, namespace: str, state_dir: Path | None) -> "OfflineBackend":
        require_driver()
        from subagents.store.postgres.address import Address
        from subagents.store.postgres.offline import OfflineNamespace

        return cls(OfflineNamespace(Address(url, namespace)), state_dir)

    @property
    def name(self) -> str:
        return self._store.name

    def exists(self) -> bool:
        return self._store.exists()

    def lease_holder(self) -> Owner | None:
        """None also for a store that has no lease."""
        return self._store.owner()

    def is_owned(self) -> bool:
        return self._store.is_owned()

    def lease_holder_is_local(self) -> bool:
        """Whether the supervisor that has the lease keeps its files in `state_dir`."""
        owner = self._store.owner()
        return bool(owner and self.state_dir and owner.holder == noted_holder(self.state_dir))

    def lead_journal(self) -> Path | None:
        """The file of a lead that a store of format 1 has yet to take in."""
        path = self.state_dir and self.state_dir / lead_journal.NAME
        return path if path and path.exists() else None

    def check_readable(self) -> None:
        self._read(lambda reader: None)

    def close(self) -> None:
        """Let go of any connection. A later call makes another."""
        self._store.close()

    has_config = False

    @property
    def config(self) -> Config:
        return load_config()

    @property
    def output_types(self) -> OutputTypes:
        raise self._no_owner()

    def now(self) -> float:
        return time.time()

    def within(self, tenant: str | None) -> "OfflineBackend":
        return attrs.evolve(self, scope=narrowed(self.scope, tenant))

    async def query(self, query: Query[T]) -> T:
        return self.query_now(query)

    def query_now(self, query: Query[T]) -> T:
        check_authority(query, self.scope, INSIDE_CHILD.get())
        if type(query) not in ANSWERS:
            raise self._no_owner()

        def answer(reader: Reader) -> T:
            reading = Reading(reader)
            result = reading.answer(query)
            for record, _ in reading.unfinished:
                record.info = replace(record.info, detail=record.info.detail or "unfinished")
            return result

        return self._read(answer)

    def ended_members(self, wait: requests.AwaitMembers) -> requests.EndedMembers:
        """Raises `NoOwner` if it would have to wait."""

        def read(reader: Reader) -> requests.EndedMembers:
            has_ended = Reading(reader).row(wait.group_id).outcome is not None
            members, cursor = reader.ended_members(wait.group_id, wait.cursor, NO_LIMIT)
            if not (members or has_ended):
                raise self._no_owner()
            return requests.EndedMembers(members, cursor)

        return self._read(read)

    async def call(self, request: Request[T]) -> T:
        check_authority(request, self.scope, INSIDE_CHILD.get())
        if is_marked():
            raise Forbidden("a sub-agent, or a process that one started, can't change a store")
        # An id that isn't here is refused without the lock, which another program may have.
        if isinstance(request, requests.Settle):
            if not self._read(lambda reader: reader.has_question(request.question_id)):
                raise not_found("question", request.question_id)
        elif isinstance(
            request, requests.Steer | requests.Kill | requests.Pause | requests.UpdateRun
        ):
            self._read(lambda reader: Reading(reader).row(request.run_id))
        elif isinstance(request, requests.UpdateGroup):
            self._read(lambda reader: Reading(reader).row(request.group_id))
        elif not isinstance(request, requests.PauseAll):
            raise self._no_owner()
        database = self._store.open_database()
        is_database = not isinstance(self._store, OfflineFolder)
        async with open_offline_owner(database, self.state_dir, self.config, is_database) as owner:
            return cast("T", await LocalBackend(owner, self.scope).call(request))

    def call_now(self, request: Instant[T]) -> T:
        raise self._no_owner()

    def events(self, wanted: EventFilter) -> EventStream:
        raise self._no_owner()

    def _no_owner(self) -> NoOwner:
        return NoOwner(f"no supervisor has {self.name} open")

    def _read(self, read: Callable[[Reader], T]) -> T:
        with self._store.open_reader() as reader:
            return read(reader if self.scope is None else reader.within(self.scope))


def folders_with_stores(root: Path) -> list[Path]:
    return [path.parent for path in sorted(root.glob(f"**/{DATABASE_NAME}"))]

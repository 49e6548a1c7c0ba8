"""The store's one thread. All that is submitted while a commit runs goes into the next commit."""

import logging
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import trio
from msgspec import Struct

from subagents.backoff import Backoff
from subagents.domain.conclusion import ArchivePolicy
from subagents.env import current_env
from subagents.errors import StoreError, SupervisorClosed
from subagents.future import Future
from subagents.runloop import run_blocking, wait_future
from subagents.store.changes import Change
from subagents.store.operations import MarkSeen
from subagents.store.reader import Reader
from subagents.store.transaction import Applied, Batch, Operation, Transaction

T = TypeVar("T")

_RETRY_DELAY = Backoff(first=0.1, longest=5)
_HEARTBEAT_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 0.025

log = logging.getLogger("subagents.store")


class Query(Operation[T], frozen=True):
    """A read. It sees every operation that was submitted before it."""

    writes: ClassVar[bool] = False
    read: Callable[[Reader], T]

    def apply(self, tx: Transaction) -> T:
        return self.read(Reader(tx.db, tx.now))


class Unavailable(StoreError):
    """The store can't be written for now, as on a full disk. No operation is at fault."""


class Database(Protocol):
    """One kind of database. It is called from one thread at a time."""

    @property
    def blocks(self) -> bool:
        """Whether a commit can wait for a disk or a network, and so needs a thread."""

    @property
    def statements_done(self) -> threading.Event | None:
        """Set in each commit once the loop should go on. None if it should never pause."""

    def commit(self, batch: Batch) -> list[Applied]:
        """Apply the operations in order, in one transaction.

        One that fails by its own fault gives a `StoreError`, and the others commit. If nothing
        can be written, each write gives `Unavailable`, and queries are still tried. Raises
        `StoreError` if an operation that must be retried never could commit.
        """


class Lease(Protocol):
    """A claim on a database that other machines share. It ends unless it is renewed."""

    holder: str
    seconds: float
    trouble: str
    # Why the lease has been lost for good, if it has.
    loss: str | None
    closing_since: float | None

    @property
    def is_held(self) -> bool:
        """Whether the lease is sure to last at least as long as it takes to stop the children."""

    def hurry(self) -> None:
        """The supervisor is closing, so a commit mustn't wait long for a silent server."""


class Committed(Struct, Generic[T], frozen=True):
    """An operation's result and changes. `then` gets the result after the changes are applied."""

    result: T | StoreError
    changes: Sequence[Change]
    then: Callable[[T | StoreError], None] | None


_Job = tuple[Operation[object], Callable[[Any], None] | None]


class Store:
    """Applies operations in the order of their submission.

    Every result goes to `post`, the supervisor's mailbox, even one that a task waits for. So
    nobody can read of a change before the supervisor has heard of it.
    """

    def __init__(
        self, database: Database, thread: Executor | None, post: Callable[[Committed[object]], None]
    ) -> None:
        self._database, self._thread, self._post = database, thread, post
        self.lease: Lease | None = None
        # How long ended runs are shown. The supervisor keeps this up to date with its config.
        self.archive = ArchivePolicy(0, {})
        # Whether it records that its host is up, which a command on a stopped store doesn't.
        self.has_heartbeat = True
        # Whether a read waits for an unreachable database to come back, instead of failing.
        self.reads_outlast_outages = False
        self._jobs: list[_Job] = []
        self._submitted = trio.Event()
        self._awaited: set[Future[Any]] = set()
        self._closed = False

    def submit(
        self, operation: Operation[T], then: Callable[[T | StoreError], None] | None = None
    ) -> None:
        """Queue an operation without waiting. The supervisor's task gives `then` its result.

        While an operation that `is_retried` can't be written, `then` gets `Unavailable` for each
        try, with the real result still to come.
        """
        if not self._jobs:
            self._submitted.set()
        self._jobs.append((operation, then))

    async def read(self, read: Callable[[Reader], T]) -> T:
        """Call `read` in the store's thread, after every job so far. Cancelling changes nothing."""
        try:
            return await self._wait_for(Query(read), cancellable=True)
        except Unavailable:
            if not (self.reads_outlast_outages and (lease := self.lease)):
                raise
        while not (lease.is_held or lease.loss or lease.closing_since):  # noqa: ASYNC110
            await trio.sleep(_RETRY_DELAY.first)
        return await self._wait_for(Query(read), cancellable=True)

    async def write(self, operation: Operation[T]) -> T:
        """An operation's result. Cancelling works only until it has been submitted."""
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self._wait_for(operation, cancellable=False)

    def close(self) -> None:
        """Fail whoever is waiting, and whoever asks from now on."""
        self._closed = True
        for future in self._awaited:
            future.fail(SupervisorClosed("the supervisor is closed"))

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        """Commit until cancelled."""
        env = current_env()
        failures, next_heartbeat = 0, env.wall_time() + _HEARTBEAT_SECONDS
        retries: list[_Job] = []
        while True:
            if retries:
                with trio.move_on_after(_RETRY_DELAY.after(failures)):
                    await self._submitted.wait()
            else:
                await self._submitted.wait()
            jobs, self._jobs, self._submitted = retries + self._jobs, [], trio.Event()
            now = env.wall_time()
            if now >= next_heartbeat and jobs[0][0].writes and self.has_heartbeat:
                jobs.append((MarkSeen(), None))
                next_heartbeat = now + _HEARTBEAT_SECONDS
            batch = Batch([operation for operation, _ in jobs], now, self.archive)
            retries = self._report(jobs, await env.commit(self._commit, batch), bool(retries))
            failures = failures + 1 if retries else 0
            del jobs, batch

    def _report(self, jobs: list[_Job], applied: list[Applied], is_failing: bool) -> list[_Job]:
        """Post each job's result, and give the jobs that must be tried again."""
        retries: list[_Job] = []
        for (operation, then), done in zip(jobs, applied, strict=True):
            result, changes = done.result, done.changes
            if operation.is_retried and isinstance(result, Unavailable):
                if not (retries or is_failing):
                    log.error("%s; retrying until it can be written", result)
                retries.append((operation, then))
            if then or changes:
                self._post(Committed(result, changes, then))
        return retries

    async def _commit(self, batch: Batch) -> list[Applied]:
        """The loop pauses briefly while the statements run, and goes on while the disk syncs.

        Each statement gives up the interpreter's lock. Winning that back from a busy loop costs
        more than the statement, and can take a whole turn of the loop.
        """
        if self._thread is None:
            return self._database.commit(batch)
        if done := self._database.statements_done:
            done.clear()
        applied = self._thread.submit(self._database.commit, batch)
        if done:
            done.wait(_LONGEST_PAUSE_SECONDS)
        return applied.result() if applied.done() else await wait_future(applied)

    async def _wait_for(self, operation: Operation[T], cancellable: bool) -> T:
        if self._closed:
            raise SupervisorClosed("the supervisor is closed")
        future: Future[T] = Future()
        self._awaited.add(future)
        self.submit(operation, future.resolve)
        try:
            return await future.wait(cancellable=cancellable)
        finally:
            self._awaited.remove(future)


@asynccontextmanager
async def open_store(
    opening: AbstractContextManager[Database], post: Callable[[Committed[object]], None]
) -> AsyncIterator[Store]:
    """Raises `StoreError`. In memory, jobs run inline, with no thread."""
    stack = ExitStack()
    try:
        database: Database = await run_blocking(stack.enter_context, opening)
        thread = None
        if database.blocks:
            thread = stack.enter_context(current_env().threads(1, "subagents-store"))
        yield Store(database, thread, post)
    finally:
        with trio.CancelScope(shield=True):
            await run_blocking(stack.close)

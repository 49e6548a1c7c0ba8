"""The store's one thread. All that is submitted while a commit runs goes into the next commit."""

import logging
import sqlite3
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import trio

from subagents.errors import StoreError
from subagents.runloop import clock_is_virtual, run_blocking, wait_future, wall_time
from subagents.store.moves import mark_seen
from subagents.store.sqlite.database import Database, explain, is_damage, open_database

P = ParamSpec("P")
T = TypeVar("T")

_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 5
_HEARTBEAT_SECONDS = 60

log = logging.getLogger("subagents.store")


class Need(Enum):
    READ = auto()
    OFFER = auto()
    """A write that may be refused, since its caller can be told."""
    INSIST = auto()
    """A write of something that has happened. It is retried, in order, until it commits."""


# The function, its arguments, and who gets its result or, at each failure, a `StoreError`.
Job = tuple[Need, Callable[..., Any], tuple[Any, ...], Callable[[Any], None] | None]


Post = Callable[[Callable[[Any], None], Any], None]


class Store:
    """Runs jobs in the order of submission. Each result goes to its callback through `post`."""

    def __init__(self, database: Database, thread: ThreadPoolExecutor | None, post: Post) -> None:
        self._database = database
        self._thread = thread
        self._post = post
        self._jobs: list[Job] = []
        self._submitted = trio.Event()
        self._next_heartbeat = 0.0

    def submit(
        self,
        need: Need,
        then: Callable[[T | StoreError], None] | None,
        function: Callable[Concatenate[Database, P], T],
        /,
        *args: P.args,
        **_: P.kwargs,
    ) -> None:
        """Queue a job without waiting. `then` is called after the commit."""
        self._jobs.append((need, function, args, then))
        self._submitted.set()

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        """Commit until cancelled."""
        delay, retries = _FIRST_RETRY_SECONDS, list[Job]()
        while True:
            if retries:
                with trio.move_on_after(delay):
                    await self._submitted.wait()
                delay = min(delay * 2, _LONGEST_RETRY_SECONDS)
            else:
                delay = _FIRST_RETRY_SECONDS
                await self._submitted.wait()
            batch, self._jobs, self._submitted = retries + self._jobs, [], trio.Event()
            was_failing, retries = bool(retries), []
            for job, result in zip(batch, await self._run(batch), strict=True):
                need, _, _, then = job
                if need is Need.INSIST and isinstance(result, StoreError):
                    if not (retries or was_failing):
                        log.error("%s; retrying until it can be written", result)
                    retries.append(job)
                if then:
                    self._post(then, result)
            del batch, job, result

    async def _run(self, batch: list[Job]) -> list[Any]:
        seen_at = None
        if (now := wall_time()) >= self._next_heartbeat and batch[0][0] is not Need.READ:
            seen_at, self._next_heartbeat = now, now + _HEARTBEAT_SECONDS
        if self._thread is None:
            return _commit(self._database, batch, seen_at)
        return await wait_future(self._thread.submit(_commit, self._database, batch, seen_at))


def _commit(database: Database, batch: list[Job], seen_at: float | None) -> list[Any]:
    """Run a batch as one transaction. If that fails, every write fails, and reads still work."""
    try:
        database.execute("BEGIN")
        results = [function(database, *args) for _, function, args, _ in batch]
        if seen_at:
            mark_seen(database, seen_at)
        database.execute("COMMIT")
        return results
    except sqlite3.Error as error:
        database.rollback()
        failure = explain(database.name, error)
        if is_damage(error) and any(job[0] is Need.INSIST for job in batch):
            raise failure from None
        if not (is_damage(error) or isinstance(error, sqlite3.OperationalError)):
            raise
    return [_read(database, job) if job[0] is Need.READ else failure for job in batch]


def _read(database: Database, job: Job) -> Any:
    try:
        return job[1](database, *job[2])
    except sqlite3.Error as error:
        return explain(database.name, error)


@asynccontextmanager
async def open_store(state_dir: Path | None, post: Post) -> AsyncIterator[Store]:
    """Raises `StoreError`. In memory or on a virtual clock, jobs run inline, with no thread."""
    stack = ExitStack()
    try:
        database = await run_blocking(stack.enter_context, open_database(state_dir))
        thread = None
        if state_dir is not None and not clock_is_virtual():
            thread = stack.enter_context(ThreadPoolExecutor(1, "subagents-store"))
        yield Store(database, thread, post)
    finally:
        with trio.CancelScope(shield=True):
            await run_blocking(stack.close)

"""The worktrees of one supervisor. Git runs in threads, so a child that stops needn't wait."""

import logging
import re
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent import futures
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import attrs
import trio
from msgspec.structs import replace

from subagents.config.settings import Config
from subagents.domain.prompt import FORKED
from subagents.domain.runs import RunSpec
from subagents.domain.session_keys import first_run_id
from subagents.domain.text import one_line
from subagents.domain.transcript import (
    AssistantTurn,
    Entry,
    Note,
    Started,
    Summary,
    UserTurn,
    WorktreeClosed,
)
from subagents.env import current_env
from subagents.protocol.child_messages import GRACE_SECONDS
from subagents.runloop import run_blocking, wait_future
from subagents.workplaces import scratch
from subagents.workplaces.spawn_folder import filters_of_stored_run
from subagents.workplaces.worktree import Worktree

T = TypeVar("T")

_THREADS = 32

log = logging.getLogger("subagents.runs")


class Worktrees:
    """Opens and closes worktrees below `root`. One session's jobs run in the order of asking."""

    def __init__(self, config: Config, root: Path, is_durable: bool) -> None:
        self._config, self._root, self._is_durable = config, root, is_durable
        self._threads = current_env().threads(_THREADS, "subagents-git")
        self._latest_job: dict[str, futures.Future[object]] = {}
        # Without a durable store, the runs whose worktrees are open. `aclose` saves their work.
        self._open: dict[str, RunSpec] = {}

    async def open(self, spec: RunSpec, history: Sequence[Entry]) -> tuple[Path, bool]:
        """The worktree's root, and whether it may lack work, as after a takeover.

        Raises `GitError` or `OSError`. Cancelling ends only the wait.
        """
        saved = (e for e in reversed(history) if isinstance(e, WorktreeClosed) and e.commit)
        last, was_open = next(saved, None), _has_open_work(history)
        if not self._is_durable:
            self._open[spec.run_id] = spec
        opening = self._submit(spec, lambda: self._with_filters(spec).open(last, was_open))
        return self._worktree_of(spec).root, await wait_future(opening)

    async def close(self, spec: RunSpec, written: Sequence[str]) -> tuple[Entry, ...]:
        """The entries that say what became of the run's changes. The last is `WorktreeClosed`."""
        worktree = self._worktree_of(spec)
        try:
            entries = await wait_future(self._start_closing(spec, written))
        except Exception as error:  # one run's trouble mustn't reach the supervisor
            why = f"its worktree is kept at {worktree.root}, as {one_line(repr(error), 300)}"
            return (WorktreeClosed(error=why),)
        worktree.forget()
        return entries

    def is_here(self, spec: RunSpec) -> bool:
        return self._worktree_of(spec).root.exists()

    async def sessions(self) -> list[str]:
        """For each worktree on the disk, how the id of its session's first run begins."""
        return await run_blocking(scratch.worktree_sessions, self._root)

    async def discard(self, spec: RunSpec) -> None:
        """Remove what a session has left on our disk, with the work that is on no branch."""
        await wait_future(self._submit(spec, self._worktree_of(spec).discard))

    async def aclose(self) -> None:
        """Without a state directory no run will resume, so each one's work goes to its branch."""
        for spec in list(self._open.values()):
            self._submit(spec, partial(_log_what_is_left, self._start_closing(spec, None)))
            self._submit(spec, self._worktree_of(spec).forget)
        self._threads.shutdown(wait=False)
        with trio.move_on_after(GRACE_SECONDS, shield=True):
            for job in list(self._latest_job.values()):
                with suppress(Exception):
                    await wait_future(job)
        with suppress(OSError):
            self._root.rmdir()

    def _start_closing(
        self, spec: RunSpec, written: Sequence[str] | None
    ) -> futures.Future[tuple[Entry, ...]]:
        self._open.pop(spec.run_id, None)
        subject = one_line(self._config.redact(spec.label or spec.summary), 72).replace("\0", "")
        message = f"{subject}\n\nSub-agent run: {spec.run_id}\n"
        return self._submit(spec, lambda: self._with_filters(spec).close(message, written))

    def _with_filters(self, spec: RunSpec) -> Worktree:
        """Release 0.2.0 didn't look for filters at the spawn, so its runs do that now."""
        worktree = self._worktree_of(spec)
        if worktree.spec.filters is not None:
            return worktree
        filters = filters_of_stored_run(self._config, spec)
        return attrs.evolve(worktree, spec=replace(worktree.spec, filters=filters))

    def _worktree_of(self, spec: RunSpec) -> Worktree:
        assert spec.worktree is not None
        # The session's id makes the name ours alone, and its label makes it easy to tell apart.
        session = first_run_id(spec.session_key)
        words = "-".join(re.findall(r"[a-z0-9]+", (spec.label or "").lower()))[:40].strip("-")
        branch = f"{spec.worktree.branch_prefix}{words}{'-' * bool(words)}{session[:8]}"
        return Worktree(spec.worktree, scratch.worktree(self._root.resolve(), session), branch)

    def _submit(self, spec: RunSpec, work: Callable[[], T]) -> futures.Future[T]:
        self._latest_job = {key: job for key, job in self._latest_job.items() if not job.done()}
        earlier = self._latest_job.get(spec.session_key)

        def in_turn() -> T:
            futures.wait([earlier] if earlier else [])
            return work()

        job = self._threads.submit(in_turn)
        self._latest_job[spec.session_key] = job  # type: ignore[assignment]
        return job


def _log_what_is_left(closing: futures.Future[tuple[Entry, ...]]) -> None:
    """Log the notes and errors of a stopped run's worktree, as no outcome will report them."""
    for entry in closing.result():
        if isinstance(entry, Note):
            log.warning("a stopped run's worktree: %s", entry.text)
        elif isinstance(entry, WorktreeClosed) and entry.error:
            log.warning("a stopped run: %s", entry.error)


def _has_open_work(history: Sequence[Entry]) -> bool:
    """Whether the child may have changed something since its worktree was last closed."""
    for entry in reversed(history):
        if isinstance(entry, WorktreeClosed) or entry == UserTurn(FORKED):
            break
        if isinstance(entry, Started | Summary) or (
            isinstance(entry, AssistantTurn) and entry.calls
        ):
            return True
    return False


@asynccontextmanager
async def open_worktrees(config: Config, root: Path, is_durable: bool) -> AsyncIterator[Worktrees]:
    worktrees = current_env().part(Worktrees)(config, root, is_durable)
    try:
        yield worktrees
    finally:
        await worktrees.aclose()

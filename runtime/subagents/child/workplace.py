"""Gives a child of any kind its folders, and ends what its attempt leaves running."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

import attrs
import trio
from msgspec.structs import replace

from subagents.child.attachments import AttachmentFolders
from subagents.child.full_disk import retry_while_disk_is_full
from subagents.child.link import Link, MustWait, RunFailed
from subagents.domain.lifecycle import Reason
from subagents.domain.prompt import WORKTREE_REMADE
from subagents.domain.runs import WorktreeSpec
from subagents.domain.text import storable
from subagents.domain.transcript import Note
from subagents.policy.tenants import TENANTS_FOLDER
from subagents.protocol.child_messages import Start
from subagents.runloop import run_blocking
from subagents.tools.attempt import AttemptScope, WorktreePaths
from subagents.tools.files.workspace import open_folder
from subagents.workplaces import scratch
from subagents.workplaces.git import GitError
from subagents.workplaces.worktrees import Worktrees


@attrs.frozen
class Workplaces:
    """What a worker needs to set a run up. One on a cluster has no `worktrees`."""

    nursery: trio.Nursery
    scratch: Path
    worktrees: Worktrees | None

    def discard_tmp(self, run_id: str) -> None:
        if unused := scratch.set_aside(scratch.private_tmp(self.scratch, run_id)):
            self.nursery.start_soon(run_blocking, scratch.remove_tree, unused)


class ChildKind(Protocol):
    """The agent loop, a host's function or an ACP agent."""

    async def run(self, start: Start, link: Link, attachments: Path | None) -> None:
        """As for a `Driver`. `attachments` is the folder that has its files, if it has any."""


@attrs.frozen
class InWorkplace:
    """The `Driver` that gives any kind of child its folders and its `AttemptScope`."""

    _kind: ChildKind
    _places: Workplaces
    _attachments: AttachmentFolders

    async def run(self, start: Start, link: Link) -> None:
        spec, places = start.spec, self._places
        private_tmp = scratch.private_tmp(places.scratch, spec.run_id) if spec.sandbox else None
        scope = link.attempt_scope = AttemptScope(places.nursery, link, private_tmp)
        if spec.tenant:
            await _make_workspace(start.run_id, spec.workspace)
        if spec.worktree:
            start = await self._enter_worktree(start, link, scope, spec.worktree)
        elif spec.cwd:
            start = _working_in(start, spec.cwd)
        try:
            if start.files:
                async with self._attachments.write_for_attempt(start, link) as folder:
                    await self._kind.run(start, link, folder)
            else:
                await self._kind.run(start, link, None)
        except MustWait:
            private_tmp = None  # it is kept for the next attempt
            raise
        finally:
            await scope.aclose()
            for note in scope.notes:
                link.record_last(Note(note))
            if private_tmp:
                places.discard_tmp(spec.run_id)

    async def _enter_worktree(
        self, start: Start, link: Link, scope: AttemptScope, worktree: WorktreeSpec
    ) -> Start:
        root, may_lack_work = await self._open_worktree(start)
        if may_lack_work:
            await link.commit(WORKTREE_REMADE)
            start = replace(start, history=(*start.history, WORKTREE_REMADE))
        git_dirs = tuple(map(Path, worktree.all_git_dirs))
        scope.worktree = WorktreePaths(root, Path(worktree.checkout), git_dirs)
        return _working_in(start, str(root / worktree.subfolder))

    async def _open_worktree(self, start: Start) -> tuple[Path, bool]:
        """The supervisor closes the worktree, since a run can end while it has no child."""
        assert self._places.worktrees is not None, "admission refuses a worktree on a cluster"
        opening = partial(self._places.worktrees.open, start.spec, start.history)
        try:
            return await retry_while_disk_is_full(start.run_id, opening)
        except (GitError, OSError) as error:
            why = storable(f"its worktree could not be made: {error}")
            raise RunFailed(Reason.INTERNAL_ERROR, why) from None


def _working_in(start: Start, folder: str) -> Start:
    return replace(start, spec=replace(start.spec, workspace=folder))


async def _make_workspace(run_id: str, path: str) -> None:
    """Make a tenant's folder without following links, which could lead to another tenant's.

    This runs on the loop, as it takes less time than handing it to a thread.
    """

    async def make() -> None:
        with open_folder(Path(path), create=True):
            _hide_from_git(Path(path).parent)

    try:
        await retry_while_disk_is_full(run_id, make)
    except OSError as error:
        why = storable(f"its tenant's workspace {path} could not be made: {error.strerror}")
        raise RunFailed(Reason.INTERNAL_ERROR, why) from None


def _hide_from_git(above: Path) -> None:
    """The tenants' folders may be in the host's checkout, where `git add` would take them."""
    if above.name == TENANTS_FOLDER:
        with suppress(OSError), (above / ".gitignore").open("x") as file:
            file.write("/*\n")  # a plain * would hide each tenant's files from its own `rg` too


@asynccontextmanager
async def open_workplaces(
    nursery: trio.Nursery, root: Path, worktrees: Worktrees | None
) -> AsyncIterator[Workplaces]:
    """Removes every private `/tmp` on leaving, and on entering those that a crash left."""
    await run_blocking(scratch.clear_private_tmps, root)
    try:
        yield Workplaces(nursery, root, worktrees)
    finally:
        with trio.CancelScope(shield=True):
            await run_blocking(scratch.clear_private_tmps, root)

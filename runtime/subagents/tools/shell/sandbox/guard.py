"""What each sandboxed command is kept from, as found in its folders when it starts."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import attrs

from subagents.config.settings import Config
from subagents.policy.tenants import TENANTS_FOLDER, configured_folders, folders_near
from subagents.runloop import in_thread
from subagents.tools.files import git_controls
from subagents.tools.files.credential_files import may_hold_credentials
from subagents.tools.files.survey import other_names, survey
from subagents.tools.files.workspace import Workspace, open_folder
from subagents.tools.shell.processes import Command, Process
from subagents.tools.shell.sandbox import bubblewrap
from subagents.tools.shell.sandbox.git import COMMIT_VARIABLES, assuming_unchanged, files_for_git
from subagents.tools.shell.sandbox.git_guard import GitGuard
from subagents.tools.shell.sandbox.git_guard_standby import standing_by
from subagents.tools.shell.sandbox.mount_sources import MountSources
from subagents.tools.shell.sandbox.mounts import Guarded


class Sandboxes:
    """The sandboxed commands that are running, across reloads of the config."""

    def __init__(self) -> None:
        self._running: dict[_Watch, Process] = {}
        self.config: Config | None = None

    def reconfigure(self, config: Config) -> None:
        """Kill the commands that can see a new tenant's folder, as it is too late to mask it."""
        self.config = config
        for watch, process in self._running.items():
            watch.kill_if_outdated(config, process)

    def command(
        self,
        argv: Sequence[str],
        config: Config,
        workspace: Workspace,
        cwd: Path,
        shared: bubblewrap.Shared,
        *,
        is_tenant: bool,
    ) -> Command:
        """The command that runs `argv` in the sandbox. It reads the disk, so use a thread."""
        _reserve_tenants_folders(config, workspace, shared)
        tops = list(workspace.read_paths)
        if workspace.access != "none":
            tops.append(workspace.root)
        if worktree := workspace.worktree:
            tops += [worktree.root, *worktree.git_dirs]
        found = survey(tops, {*workspace.hidden, *workspace.enclosing})
        secret = {*found.credentials, *found.unlistable, *other_names(found, tops)}
        masked = sorted(path for path in secret if not workspace.grants(path))
        git = None
        if workspace.access == "rw":
            # A worktree's repository is writable even if the workspace is one folder of it.
            writable = attrs.evolve(workspace, root=worktree.root) if worktree else workspace
            git = GitGuard.before_command(writable, found, shared.own_repositories)
        read_only = git.read_only if git else []
        # Most credential files are known by their own name, wherever their folder is moved to.
        pinned = [path for path in masked if not may_hold_credentials(f"/{path.name}")]
        # Git can't work without its config, so it gets one with the credentials left out.
        shown = {p: git_controls.without_credentials(p) for p in masked if _is_git_config(p)}
        unread = [path for path in masked if path not in shown]
        shown |= files_for_git(workspace, found.repositories, unread, is_tenant=is_tenant)
        files = {path: bubblewrap.unnamed_file(data) for path, data in shown.items()}
        replaced = {path: file.fileno() for path, file in files.items()}
        modes, sources = bubblewrap.filter_for(workspace), MountSources()
        guarded = Guarded(masked, read_only, [*read_only, *pinned], replaced)
        variables = bubblewrap.ENVIRONMENT
        if worktree and git:
            without_stand_in = [p for p in (*masked, *workspace.hidden) if p not in shown]
            argv = _with_masks_assumed_unchanged(argv, worktree.root, without_stand_in, shared)
            variables = variables | COMMIT_VARIABLES
        inherited: list[IO[bytes] | MountSources] = [*files.values(), modes, sources]
        try:
            command = bubblewrap.sandboxed(argv, workspace, cwd, shared, guarded, modes, sources)
        except BaseException:
            for file in inherited:
                file.close()
            raise
        watch = _Watch(self, config, workspace, git, shared.notes, inherited)
        return attrs.evolve(command, environment=variables, watchers=[watch])

    def add(self, watch: "_Watch", process: Process) -> None:
        self._running[watch] = process
        if self.config:
            watch.kill_if_outdated(self.config, process)

    def remove(self, watch: "_Watch") -> None:
        self._running.pop(watch, None)


@attrs.frozen(eq=False)
class _Watch:
    """Follows one command: it closes the files that it inherited, and runs the Git check after."""

    _sandboxes: Sandboxes
    _config: Config
    _workspace: Workspace
    _git: GitGuard | None
    _notes: list[str]
    _inherited: list[IO[bytes] | MountSources]
    _standby: ExitStack = attrs.field(factory=ExitStack, init=False)

    def started(self, process: Process) -> None:
        for file in self._inherited:
            file.close()
        if self._git:
            self._standby.enter_context(standing_by(self._git, self._workspace.root))
        self._sandboxes.add(self, process)

    async def ended(self) -> None:
        self._sandboxes.remove(self)
        if self._git:
            with self._standby:
                self._notes.extend(await in_thread(self._git.disarm))

    def kill_if_outdated(self, config: Config, process: Process) -> None:
        reachable = _reachable(self._workspace)
        if set(folders_near(config, *reachable)) - set(folders_near(self._config, *reachable)):
            self._notes.append("[A command was killed, as a new config hides more. Run it again.]")
            process.kill()


def _with_masks_assumed_unchanged(
    argv: Sequence[str], worktree: Path, masked: Sequence[Path], shared: bubblewrap.Shared
) -> Sequence[str]:
    inside = {path for path in masked if worktree in path.parents and path.exists()}
    new = sorted(inside - shared.unchanged_for_git)
    shared.unchanged_for_git.update(new)
    return assuming_unchanged(new, worktree, argv)


def _is_git_config(path: Path) -> bool:
    return path.name in git_controls.CONFIGS and git_controls.is_git_directory(path.parent)


def _reachable(workspace: Workspace) -> list[str]:
    return [str(path) for path in (workspace.root, *workspace.read_paths)]


def _reserve_tenants_folders(
    config: Config, workspace: Workspace, shared: bubblewrap.Shared
) -> None:
    """A sandbox can mask only what is there when it starts, and a tenant may come at any time."""
    reachable = _reachable(workspace)
    in_use = {folder.path for folder in configured_folders(config)}
    for path in map(Path, sorted(in_use.intersection(folders_near(config, *reachable)))):
        if path not in shared.reserved and any(map(path.is_relative_to, reachable)):
            with suppress(OSError):
                shared.until_end.enter_context(_reserved(path))
                shared.reserved.add(path)


@contextmanager
def _reserved(path: Path) -> Iterator[None]:
    """Keep the folder in existence. If it is still empty, the last run to need it removes it.

    Removing it sooner would lift other sandboxes' masks, so each run holds a shared lock on it.
    """
    lock = _locked_folder(path)
    try:
        yield
    finally:
        with suppress(OSError), open_folder(path.parent) as above:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.name == TENANTS_FOLDER:
                os.rmdir(path.name, dir_fd=above)
        os.close(lock)


def _locked_folder(path: Path) -> int:
    while True:
        with open_folder(path, create=True) as folder:
            lock = os.open(".", os.O_RDONLY, dir_fd=folder)
        with suppress(OSError):  # where there are no locks, it is never removed
            fcntl.flock(lock, fcntl.LOCK_SH)
        if os.fstat(lock).st_nlink:  # else another run has just removed it
            return lock
        os.close(lock)

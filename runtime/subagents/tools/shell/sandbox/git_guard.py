"""Keeps a sandboxed command from leaving anything that the user's own Git would run.

What exists is mounted read-only. No mount can guard a link, a missing file or a new repository,
so those are checked when the command ends.
"""

import logging
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import attrs

from subagents.domain.git_config import config_text
from subagents.tools.files import git_controls, other_vcs
from subagents.tools.files.survey import Survey, survey
from subagents.tools.files.workspace import Workspace, open_folder

log = logging.getLogger("subagents.tools")

_RUNS_NOTHING = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|autocrlf"
    r"|eol|precomposeunicode|sparsecheckout(cone)?|worktree)|user\.(name|email)|index\.sparse"
    r"|extensions\.(objectformat|refstorage|worktreeconfig)|init\.defaultbranch|commit\.gpgsign"
    r"|(remote|submodule)\..*\.(url|fetch|active)|branch\..*\.(remote|merge|rebase)|pull\.rebase"
)


@attrs.frozen
class GitGuard:
    """The state of a workspace's repositories before one command.

    `own` are the Git directories that the run's commands made. They stay writable, so that it can
    finish setting them up, and are checked after every command.
    """

    _workspace: Workspace
    _own: set[Path]
    _users_directories: set[Path]
    _controls: set[Path]
    _unlistable: set[Path]
    _links: dict[Path, Path]
    _missing: list[Path]
    read_only: list[Path]

    @classmethod
    def before_command(cls, workspace: Workspace, found: Survey, own: set[Path]) -> "GitGuard":
        root, directories = workspace.root, set[Path]()
        repositories = []
        for folder in (*root.parents, *found.repositories):
            if users := set(git_controls.git_directories(folder)) - own:
                repositories.append(folder)
                directories |= users
        for each in (each for each in directories if each.is_relative_to(root)):
            with suppress(OSError), open_folder(each / "hooks", create=True):
                pass
        controls = git_controls.controls(repositories)
        controls |= other_vcs.controls([*root.parents, *found.repositories])
        inside = sorted(path for path in controls if path.is_relative_to(root))
        links = {path: path.readlink() for path in inside if os.path.islink(path)}  # noqa: PTH114
        missing = [path for path in inside if not os.path.lexists(path)]
        read_only = [path for path in inside if path not in links and path not in missing]
        if not controls.isdisjoint(root.parents):
            read_only = [root]
        return cls(
            workspace, own, directories, controls, found.unlistable, links, missing, read_only
        )

    def disarm(self) -> list[str]:
        """Rename what the command left for Git to run. Returns a note for each.

        It can't tell who wrote a file, so a hook that the user puts in a new repository meanwhile
        is renamed too.
        """
        notes = []
        for path in self._unsafe_paths():
            try:
                kept = _set_aside(path, self._links.get(path))
            except OSError as error:
                log.error("%s may run a sub-agent's command: %s", path, error)
            else:
                log.warning("a sandboxed command left %s to be obeyed; it is now %s", path, kept)
                shown = self._workspace.show(path)
                notes.append(f"[{shown} would be obeyed outside the sandbox, so it is now {kept}.]")
        return notes

    def _unsafe_paths(self) -> Iterator[Path]:
        for link, target in self._links.items():
            with suppress(OSError):
                if not link.is_symlink() or link.readlink() != target:
                    yield link
        for path in self._missing:
            # None of its parent folders was a link before the command.
            first_link = next(filter(os.path.islink, reversed(path.parents)), None)
            if os.path.lexists(path) and (first_link or not _is_harmless(path)):
                yield first_link or path
        for folder in self._survey().repositories:
            for config in other_vcs.configs_in(folder):
                is_new = config not in self._controls and os.path.lexists(config)
                if is_new and config.is_relative_to(self._workspace.root):
                    yield config
            for directory in git_controls.git_directories(folder):
                is_ours = directory.is_relative_to(self._workspace.root)
                if is_ours and directory not in self._users_directories and _is_used(directory):
                    self._own.add(directory)
                    parts = (directory / name for name in (*git_controls.CONFIGS, "hooks"))
                    yield from (p for p in parts if os.path.lexists(p) and not _is_harmless(p))

    def _survey(self) -> Survey:
        """Open up the folders that the command made unlistable, as one could hide a repository."""
        workspace, tried = self._workspace, set(self._unlistable)
        while closed := (found := survey([workspace.root], workspace.hidden)).unlistable - tried:
            tried |= closed
            for path in closed:
                with suppress(OSError), open_folder(path) as folder:
                    _give_owner_access(folder)
        return found


def _is_used(directory: Path) -> bool:
    """A `.git` file may point to any folder, but Git uses only one with `refs` or `commondir`."""
    return any(os.path.lexists(directory / name) for name in ("refs", "commondir"))


def _is_harmless(path: Path) -> bool:
    try:
        if path.is_symlink() or not os.access(path, os.R_OK):
            return False
        if path.is_dir():
            return all(each.suffix == ".sample" for each in path.iterdir())
    except OSError:
        return False
    keys = (key for key, _ in git_controls.settings_of(path))
    return path.name in git_controls.CONFIGS and all(map(_RUNS_NOTHING.fullmatch, keys))


def _set_aside(path: Path, link_target: Path | None) -> str:
    """Returns its new name. A link is put back, and a config keeps its harmless settings."""
    settings = git_controls.settings_of(path) if path.name in git_controls.CONFIGS else ()
    kept = f"{path.name}.disarmed-{secrets.token_hex(4)}"
    with open_folder(path.parent) as folder:
        _give_owner_access(folder)
        with suppress(FileNotFoundError):
            os.rename(path.name, kept, src_dir_fd=folder, dst_dir_fd=folder)
        if link_target:
            os.symlink(link_target, path.name, dir_fd=folder)
        elif harmless := [each for each in settings if _RUNS_NOTHING.fullmatch(each[0])]:
            made = os.open(path.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
            with os.fdopen(made, "wb") as file:
                file.write(os.fsencode(config_text(harmless)))
    return kept


def _give_owner_access(folder: int) -> None:
    opened = Path(f"/proc/self/fd/{folder}")
    if (mode := opened.stat().st_mode) & stat.S_IRWXU != stat.S_IRWXU:
        opened.chmod(stat.S_IMODE(mode) | stat.S_IRWXU)

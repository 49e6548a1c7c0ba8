"""Which files a sandbox sees, as bubblewrap's options. A later mount covers an earlier one."""

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import attrs

from subagents.tools.files.workspace import Workspace
from subagents.tools.shell.sandbox.mount_sources import MountSources

Options = list[str | Path]

_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
# Not all of /etc: it holds keys and password hashes, which a host that runs as root could read.
_SETTINGS = (
    *("alternatives", "ld.so.*", "passwd", "group", "nsswitch.conf", "hosts", "localtime"),
    *("os-release", "mime.types", "protocols", "services", "fonts", "ssl/certs", "ssl/openssl.cnf"),
    *("python3*", "perl", "java*", "chromium.d"),
)


@attrs.frozen
class Guarded:
    """The paths that one command is kept from.

    It can't read those that are `masked`, change those that are `read_only`, or move the folders
    above those that are `pinned`. At each path in `replaced` it sees what that descriptor holds.
    """

    masked: Sequence[Path] = ()
    read_only: Sequence[Path] = ()
    pinned: Sequence[Path] = ()
    replaced: Mapping[Path, int] = attrs.Factory(dict)


def mount_options(
    workspace: Workspace, tmp: Path | None, guarded: Guarded, sources: MountSources
) -> list[str]:
    """`sources` opens the paths that a child could swap for a link. Raises `OSError`."""
    system = [path for name in _SYSTEM if (path := Path("/", name)).exists()]
    system += [path for pattern in _SETTINGS for path in Path("/etc").glob(pattern)]
    base = [*_tmp_mounts(workspace, tmp), *_system_mounts(system)]
    own = _own_mounts(workspace, guarded, system)
    sealing = _sealing([*base, *own])
    return list(map(str, [*base, *sources.opened(own, workspace), *sealing]))


def _tmp_mounts(workspace: Workspace, tmp: Path | None) -> Options:
    if tmp is None:
        return ["--tmpfs", "/tmp"]
    # The folders that lead to a mount below /tmp are made afresh for each command, so that one
    # can't leave a link there for the next.
    mounted = [workspace.root, *workspace.read_paths, *workspace.session_folders]
    mounted += _git_paths(workspace)
    tops = {Path(*path.parts[:3]) for path in mounted if Path("/tmp") in path.parents}
    fresh = [part for top in sorted(tops) if top.is_dir() for part in ("--tmpfs", str(top))]
    return ["--bind", tmp, "/tmp", *fresh]


def _system_mounts(system: Sequence[Path]) -> Options:
    mounts: Options = []
    for path in system:
        if path.is_symlink() and path.name in _SYSTEM:
            mounts += ["--symlink", path.readlink(), path]
        else:
            mounts += _in_place("--ro-bind-try", path)
    return mounts


def _own_mounts(workspace: Workspace, guarded: Guarded, system: Sequence[Path]) -> Options:
    """The read paths and the workspace, and then the masks over them."""
    root, worktree, has_workspace = workspace.root, workspace.worktree, workspace.access != "none"
    # File tools only read a worktree's repository, but commands commit to it.
    repository = worktree.root / ".git" if worktree and workspace.access == "rw" else None
    read_paths = [path for path in workspace.read_paths if path != repository]
    inner = [path for path in read_paths if path.is_relative_to(root)]
    outer = [*(worktree.git_dirs if worktree else ()), *(p for p in read_paths if p not in inner)]
    mounts = _in_place("--ro-bind-try", *outer)
    visible = [*system, *inner, *outer, *_git_paths(workspace)]

    # A read path may hold the workspace, or the protected folder that the workspace is in.
    to_cover = workspace.enclosing if has_workspace else (*workspace.enclosing, root)
    covered = [path for path in to_cover if _below(path, outer) and path.is_dir()]
    if covered:
        mounts += ["--tmpfs", min(covered)]
    if worktree:  # Git needs all of it, though the workspace may be one folder
        mounts += _in_place("--ro-bind", worktree.root)
    if has_workspace:
        bind = "--bind" if workspace.access == "rw" else "--ro-bind"
        pinned = [*workspace.hidden, *inner, *guarded.pinned]
        mounts += _in_place(bind, root, *_folders_above(root, pinned))
        visible.append(root)
    if repository:  # as a mount point, it can't be swapped for a link
        mounts += _in_place("--bind-try", repository, *_folders_above(repository, guarded.pinned))
    mounts += _in_place("--ro-bind-try", *inner, *guarded.read_only)

    mounts += _masks(workspace, guarded, visible, covered)
    # What `readPaths` names inside a masked folder is shown again on top of the mask.
    named = (path for path in workspace.read_paths if _below(path, guarded.masked))
    granted = [path for path in named if not workspace.hides(path)]
    mounts += _in_place("--ro-bind-try", *granted, *workspace.session_folders)
    return [*mounts, "--dev", "/dev", "--proc", "/proc"]


def _masks(
    workspace: Workspace, guarded: Guarded, visible: Sequence[Path], covered: Sequence[Path]
) -> Options:
    """Hide the guarded paths that are below a `visible` one, and not yet `covered`."""
    mounts: Options = []
    masked: list[Path] = []
    for path in sorted({*workspace.hidden, *guarded.masked}):
        is_covered = _below(path, covered) and not path.is_relative_to(workspace.root)
        if _below(path, visible) and not (is_covered or _below(path, masked)) and path.exists():
            masked.append(path)
            if path not in guarded.replaced:
                mounts += ["--tmpfs", path] if path.is_dir() else ["--ro-bind", "/dev/null", path]
    for path, descriptor in guarded.replaced.items():
        if path in masked or not _below(path, masked):
            mode = "0700" if os.access(path, os.X_OK) else "0600"  # Git records which it is
            mounts += ["--perms", mode, "--ro-bind-data", str(descriptor), path]
    return mounts


def _sealing(mounts: Options) -> Options:
    """Remount read-only each tmpfs that hides a folder, as writes there would use memory."""
    covers: list[Path] = []
    for option, path in pairwise(mounts):
        if option in ("--tmpfs", "--bind", "--bind-try", "--ro-bind", "--ro-bind-try"):
            covers = [each for each in covers if not each.is_relative_to(path)]  # now out of sight
            if option == "--tmpfs" and path != "/tmp":
                covers.append(Path(path))
    return [part for path in (*covers, "/proc", "/") for part in ("--remount-ro", str(path))]


def _in_place(option: str, *paths: Path) -> Options:
    """Mount each path where it is on the host."""
    mounts: Options = []
    for path in paths:
        mounts += [option, path, path]
    return mounts


def _git_paths(workspace: Workspace) -> list[Path]:
    return [*workspace.worktree.git_dirs, workspace.worktree.root] if workspace.worktree else []


def _below(path: Path, folders: Sequence[Path]) -> bool:
    return path in folders or not set(folders).isdisjoint(path.parents)


def _folders_above(root: Path, guarded: Sequence[Path]) -> list[Path]:
    """These become mount points, which can't be renamed to carry a path away from its mount."""
    above = {folder for path in guarded if path.exists() for folder in path.parents}
    return sorted(folder for folder in above if root in folder.parents)

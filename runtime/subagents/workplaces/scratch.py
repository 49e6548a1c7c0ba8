"""The folders that runs get in the scratch directory, and their removal.

A state directory may hold a user's own files. So only what is known to be ours is removed: a folder
in the scratch directory that is named for a run or a session.
"""

import os
import re
import shutil
import stat
import uuid
from contextlib import suppress
from pathlib import Path

_PRIVATE_TMP = re.compile(r"tmp-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_WORKTREE = re.compile(r"(?:worktree|ignored)-([0-9a-f]{8})([0-9a-f]{4})")


def private_tmp(scratch: Path, run_id: str) -> Path:
    """What a sandboxed run sees as `/tmp`."""
    return scratch / f"tmp-{run_id}"


def worktree(scratch: Path, first_run_id: str) -> Path:
    """All of a session's runs get the same path, since its transcript mentions it."""
    return scratch / f"worktree-{uuid.UUID(first_run_id).hex[:12]}"


def beside(worktree: Path, kind: str) -> Path:
    """Another folder of a worktree's session, which its child can't reach."""
    return worktree.with_name(worktree.name.replace("worktree", kind))


def worktree_sessions(scratch: Path) -> list[str]:
    """For each session with a worktree or its ignored files, how its first run's id begins."""
    found = (_WORKTREE.fullmatch(folder.name) for folder in scratch.glob("*-*"))
    return sorted({"-".join(name.groups()) for name in found if name})


def set_aside(folder: Path) -> Path | None:
    """Rename a private `/tmp`, if it exists, so that a new one can be made while it is removed."""
    with suppress(OSError):
        return folder.rename(private_tmp(folder.parent, str(uuid.uuid4())))
    return None


def clear_private_tmps(scratch: Path) -> None:
    with suppress(OSError):
        for folder in scratch.iterdir():
            if _PRIVATE_TMP.fullmatch(folder.name):
                remove_tree(folder)


def remove_tree(folder: Path) -> None:
    """Remove what can be of a folder that we made, following no link. Some caches are read-only."""
    with suppress(OSError, RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
        if folder.is_symlink() or not folder.exists():
            return
        folder.chmod(stat.S_IRWXU)
        for parent, names, _ in os.walk(folder):
            for inner in (Path(parent, name) for name in names):
                if not inner.is_symlink():
                    inner.chmod(stat.S_IRWXU)
        shutil.rmtree(folder, ignore_errors=True)

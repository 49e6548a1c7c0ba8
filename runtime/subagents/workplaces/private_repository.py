"""Repositories that borrow the user's objects, and have refs, a stash and a config of their own.

A child gets one in its worktree's `.git`. Our `git` never opens that one. It works in a
`WorkingRepository`, into which the child's objects and refs are copied as plain files.
"""

import hashlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs

from subagents.domain.git_config import config_text
from subagents.domain.runs import WorktreeSpec
from subagents.workplaces.filters import Filters, rules_for_child, settings_for_child
from subagents.workplaces.git import Git

# What the user's config says of files and of the user. None of these names a program.
_INHERITED_KEYS = re.compile(
    r"core\.(autocrlf|eol|symlinks|filemode|ignorecase|precomposeunicode|excludesfile"
    r"|attributesfile|sparsecheckout|sparsecheckoutcone)|(user|author|committer)\.(name|email)"
)
_HISTORY = re.compile(
    r"HEAD|packed-refs|shallow|(refs|logs|reftable)/.*|sharedindex\.\w+"
    r"|objects/([0-9a-f]{2}/[0-9a-f]+|pack/[\w-]+\.(pack|idx))"
)


def create_for_child(
    git_dir: Path, spec: WorktreeSpec, user: Git, branch: str, refs: Mapping[str, str]
) -> None:
    """The child has the user's remotes, settings and hooks, and can change only its own copy."""
    settings = {"include.path": f"{spec.git_dir}/config", **settings_for_child(user, spec)}
    _create(git_dir, spec, user, branch, refs, settings)
    (git_dir / "info/attributes").write_bytes(os.fsencode(rules_for_child(user, spec)))
    (git_dir / "lfs").mkdir()
    with suppress(FileNotFoundError, NotADirectoryError, shutil.Error):  # such as a broken link
        samples = shutil.ignore_patterns("*.sample")
        shutil.copytree(Path(spec.git_dir, "hooks"), git_dir / "hooks", ignore=samples)


@attrs.frozen
class WorkingRepository:
    """A temporary repository that only we write, whose files are those of a worktree."""

    git: Git
    git_dir: Path
    filters: Filters

    def copy_history(self, childs_git_dir: Path) -> None:
        for name, file in plain_files(childs_git_dir):
            if _HISTORY.fullmatch(name) or name == "index":
                copy = self.git_dir / ("childs-index" if name == "index" else name)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)


@contextmanager
def working_repository(
    parent: Path, spec: WorktreeSpec, user: Git, files: Path, branch: str, start: str
) -> Iterator[WorkingRepository]:
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
        git_dir = Path(folder)
        _create(git_dir, spec, user, branch, {f"refs/heads/{branch}": start}, {})
        git = Git.of(git_dir, files).setting(["core.fsync=none", "index.sparse=false"])
        filters = Filters(spec, user, git, git_dir)
        filters.turn_off()
        yield WorkingRepository(git, git_dir, filters)


def copy_lfs_objects(childs_git_dir: Path, spec: WorktreeSpec, user: Git) -> None:
    """Give the user's repository the large files of the child's own commits."""
    store = Path(spec.git_dir, user.config.get("lfs.storage") or "lfs", "objects")
    for name, file in plain_files(childs_git_dir):
        oid = file.name
        if name != f"lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}":
            continue
        if not (target := store / oid[:2] / oid[2:4] / oid).exists():
            with file.open("rb") as content:
                if hashlib.file_digest(content, "sha256").hexdigest() != oid:
                    continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=store.parent) as folder:
                Path(shutil.copy(file, folder)).replace(target)


def plain_files(folder: Path) -> Iterator[tuple[str, Path]]:
    """The regular files below a folder, with their relative names. It follows no link."""
    for parent, _, names in () if folder.is_symlink() else os.walk(folder):
        for file in (Path(parent, name) for name in sorted(names)):
            if stat.S_ISREG(file.lstat().st_mode):
                yield str(file.relative_to(folder)), file


def _create(
    git_dir: Path,
    spec: WorktreeSpec,
    user: Git,
    branch: str,
    refs: Mapping[str, str],
    settings: Mapping[str, str],
) -> None:
    """It is written by hand, as `git init` would follow templates and a default ref format."""
    for folder in ("objects/info", "objects/pack", "refs/heads", "info"):
        (git_dir / folder).mkdir(parents=True, exist_ok=True)
    config = {key: value for key, value in user.config.items() if _INHERITED_KEYS.fullmatch(key)}
    if len(spec.base) == 64:
        config |= {"core.repositoryformatversion": "1", "extensions.objectformat": "sha256"}
    # Commits that the child leaves behind are found in the reflog.
    config = {**settings, **config, "core.bare": "false", "core.logallrefupdates": "true"}
    files = {
        "HEAD": f"ref: refs/heads/{branch}\n",
        "config": config_text(config.items()),
        "objects/info/alternates": f"{spec.git_dir}/objects\n",
        "packed-refs": "".join(f"{commit} {ref}\n" for ref, commit in refs.items()),
    }
    for name, text in files.items():
        (git_dir / name).write_bytes(os.fsencode(text))
    copied = dict.fromkeys(("shallow", "info/exclude"), spec.git_dir)
    for name, source in (copied | {"info/sparse-checkout": spec.checkout_git_dir}).items():
        with suppress(FileNotFoundError):
            shutil.copyfile(Path(source, name), git_dir / name)

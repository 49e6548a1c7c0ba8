"""Making one session's worktree, and turning it into a branch. Every call here blocks.

Both can be cut short by a crash at any point, and called again.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import attrs
from msgspec.structs import replace

from subagents.domain.runs import WorktreeSpec
from subagents.domain.text import first_few, storable
from subagents.domain.transcript import Entry, Note, WorktreeClosed
from subagents.forks import exclusive_lock
from subagents.workplaces import scratch
from subagents.workplaces.checkout import Checkout
from subagents.workplaces.git import GitError
from subagents.workplaces.private_repository import plain_files
from subagents.workplaces.scratch import remove_tree


@attrs.frozen(slots=False)
class Worktree:
    """A folder of ours, and the branch in the user's repository that gets its work."""

    spec: WorktreeSpec
    root: Path
    branch: str

    def open(self, last: WorktreeClosed | None, was_open: bool) -> bool:
        """Check the files out, unless they are there. Raises `GitError` or `OSError`.

        `last` is the latest closing that saved work. Gives whether work may be missing, because
        the worktree `was_open` and has gone, or because that closing's commit has.
        """
        with _locked(self.root):
            if self._holds_work:
                self._adopt_if_linked()
                return False
        checkout = self._checkout
        self._remove_files()
        if folder := checkout.checked_out_at():
            raise GitError(f"its branch {self.branch} is checked out at {folder}")
        start = tip = checkout.user.find(checkout.ref)
        if last and (tip is None or last.branch != self.branch):
            start = checkout.user.find(f"{last.commit}^{{commit}}")
        lacks_work = bool(last and not start)
        start = start or self.spec.base
        if tip is None:  # the branch keeps the user's `git gc` from dropping what is borrowed
            checkout.user("update-ref", "-m", "subagents: start", checkout.ref, start, "")
        checkout.fill(start)
        for name, file in plain_files(self._ignored_files):
            if os.path.realpath(copy := self.root / name) == str(copy) and not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, copy)
        (self.root / self.spec.subfolder).mkdir(parents=True, exist_ok=True)
        self._partial_mark.unlink()
        return was_open or lacks_work

    def close(self, message: str, written: Sequence[str] | None) -> tuple[Entry, ...]:
        """Save the work and remove the folder, and say what came of that. Then call `forget`.

        `written` are the files that file tools changed, which are kept even in an ignored cache.
        If that is unknown, every ignored file is kept.
        """
        names = tuple(os.path.normpath(Path(self.spec.subfolder, p)) for p in written or ())
        is_gone = not (os.path.lexists(self.root) or self._partial_mark.exists())
        try:
            # A closing would have removed a branch that has no work.
            was_unclosed = (
                is_gone and self._checkout.user.find(self._checkout.ref) == self.spec.base
            )
            with _locked(self.root):
                branch, problems = self._save(message, None if written is None else names)
            closed, notes = self._settle_branches(branch)
        except (GitError, OSError) as error:
            why = f"its branch {self.branch} could not be read: {error}"
            if self._holds_work:
                why = self._kept([f"its changes could not be committed: {error}"])
            return (WorktreeClosed(files=names, error=storable(why)),)
        if ignored := [name for name, _ in plain_files(self._ignored_files)]:
            notes.append(f"Ignored by Git, so kept in {self._ignored_files}: {_some(ignored)}")
        error_text = self._kept(problems) if problems else None
        if is_gone and (lost := sorted({*names} - {*closed.files, *ignored})):
            error_text = f"its worktree was gone, so these are not on the branch: {_some(lost)}"
        elif was_unclosed:
            error_text = "its worktree was gone, with any changes that it had"
        closed = replace(closed, error=error_text and storable(error_text))
        return (*(Note(storable(note)) for note in notes), closed)

    def forget(self) -> None:
        """Drop the mark by which a repeated `close` tells a removed worktree from a lost one."""
        if not os.path.lexists(self.root):
            with suppress(OSError):
                self._partial_mark.unlink()

    def discard(self) -> None:
        """Remove all that is on our disk, saved or not."""
        self._remove_files()
        remove_tree(self._ignored_files)
        self.forget()

    @cached_property
    def _checkout(self) -> Checkout:
        records = scratch.beside(self.root, "records")
        return Checkout(self.spec, self.root, records, self.branch, self.root)

    @property
    def _ignored_files(self) -> Path:
        return scratch.beside(self.root, "ignored")

    @property
    def _linked_git_dir(self) -> Path:
        """Where release 0.2.0 had Git keep this worktree's HEAD and index."""
        return Path(self.spec.git_dir, "worktrees", self.root.name)

    @property
    def _partial_mark(self) -> Path:
        """It exists while the folder is being filled or removed, when missing files aren't work."""
        return self.root.with_suffix(".partial")

    @property
    def _holds_work(self) -> bool:
        return os.path.lexists(self.root) and not os.path.lexists(self._partial_mark)

    def _save(self, message: str, names: Sequence[str] | None) -> tuple[str, list[str]]:
        """Gives the branch that has the work, and the reasons to keep the folder."""
        branch = self.branch
        if self._holds_work:
            self._adopt_if_linked()
            saved = self._checkout.save(message, None if names is None else self._written(names))
            if saved.problems:
                return saved.branch, saved.problems
            for path in saved.ignored:
                self._keep_ignored(path)
            branch = saved.branch
        self._remove_files()
        return branch, []

    def _written(self, names: Sequence[str]) -> list[Path]:
        """These files, and those written by earlier runs of the session in a kept worktree."""
        with (self._checkout.records / "written").open("a+b") as listed:
            listed.writelines(b"\0" + os.fsencode(name) for name in names)
            listed.seek(0)
            names = os.fsdecode(listed.read()).split("\0")[1:]
        restored = (name for name, _ in plain_files(self._ignored_files))
        return [self.root / name for name in (*names, *restored)]

    def _keep_ignored(self, path: Path) -> None:
        """Move an ignored file aside. A commit could publish a secret, or replace the user's."""
        self._ignored_files.mkdir(mode=0o700, exist_ok=True)
        for file in [each for _, each in plain_files(path)] if path.is_dir() else [path]:
            kept = self._ignored_files / file.relative_to(self.root)
            kept.parent.mkdir(parents=True, exist_ok=True)
            try:
                file.replace(kept)
            except PermissionError:  # its folder is read-only
                kept.unlink(missing_ok=True)
                shutil.copy2(file, kept)

    def _adopt_if_linked(self) -> None:
        if (self._linked_git_dir / "HEAD").exists():
            self._checkout.adopt(self._linked_git_dir)
            self._unlink()

    def _unlink(self) -> None:
        """Remove Git's record of a linked worktree. `git worktree prune` would take others too."""
        (self._linked_git_dir / "HEAD").unlink(missing_ok=True)
        remove_tree(self._linked_git_dir)

    def _remove_files(self) -> None:
        self.root.parent.mkdir(mode=0o700, exist_ok=True)
        self._partial_mark.touch()
        self._unlink()
        remove_tree(self.root)
        remove_tree(self._checkout.records)

    def _settle_branches(self, branch: str) -> tuple[WorktreeClosed, list[str]]:
        """What the branch holds, and notes on the others. A branch with no work on it goes."""
        closed, notes = WorktreeClosed(), []
        for path, checkout in _with_submodules("", self._checkout):
            user, base = checkout.user, checkout.spec.base
            refs = user.refs(checkout.ref, f"{checkout.ref}-*")
            tips = {ref.removeprefix("refs/heads/"): commit for ref, commit in refs.items()}
            if tips.get(self.branch) == base:
                del tips[self.branch]
                if not checkout.checked_out_at():
                    with _locked(checkout.spec.git_dir):  # Git won't wait long for `packed-refs`
                        user("update-ref", "-d", checkout.ref, base)
            if not path and (tip := tips.pop(branch, None)):
                files = user.names("diff-tree", "-r", "-z", "--name-only", base, tip)
                closed = WorktreeClosed(branch, tip, tuple(map(storable, files)))
            if tips:
                what = f"Its work in the submodule {path}" if path else "Other work that it left"
                notes.append(f"{what} is on the branch{'es' * (len(tips) > 1)} {_some([*tips])}")
        return closed, notes

    def _kept(self, problems: Sequence[str]) -> str:
        return f"its worktree is kept at {self.root}, as {_some(problems)}"


def _with_submodules(path: str, checkout: Checkout) -> Iterator[tuple[str, Checkout]]:
    yield path, checkout
    for inner, submodule in checkout.submodules().items():
        yield from _with_submodules(str(Path(path, inner)), submodule)


@contextmanager
def _locked(folder: str | Path) -> Iterator[None]:
    """Excludes other threads and other hosts, and writes nothing. Not every file system can."""
    with ExitStack() as held:
        with suppress(OSError):
            held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            held.enter_context(exclusive_lock(descriptor))
        yield


def _some(names: Sequence[str]) -> str:
    return first_few(names, 340)

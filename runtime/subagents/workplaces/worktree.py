"""Making one session's worktree, and turning it into a branch. Every call here blocks.

Both can be cut short by a crash at any point, and called again.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs

from subagents.domain.runs import WorktreeSpec
from subagents.domain.text import one_line, storable
from subagents.domain.transcript import Entry, Note, WorktreeClosed
from subagents.workplaces.git import Git, GitError
from subagents.workplaces.scratch import remove_tree

_SUBMODULE_MODE = "160000"


@attrs.frozen
class Worktree:
    """A folder of ours, and the branch that is checked out in it."""

    spec: WorktreeSpec
    root: Path
    branch: str

    def open(self, last_commit: str | None, was_open: bool) -> bool:
        """Have the files there. `last_commit` is the session's work, should its branch be gone.

        Gives whether work may be missing: it `was_open` and is gone, or that commit is.
        Raises `GitError` or `OSError`.
        """
        if self._holds_work:
            return False
        spec, repository = self.spec, Git.of(self.spec.git_dir)
        self.root.parent.mkdir(mode=0o700, exist_ok=True)
        self.remove()
        self._partial_mark.touch()
        what: tuple[str | Path, ...] = (self.root, self.branch)
        lacks_commit = False
        if not repository.find(self._ref):
            start = last_commit and repository.find(f"{last_commit}^{{commit}}")
            lacks_commit = bool(last_commit and not start)
            what = ("-b", self.branch, self.root, start or spec.base)
        # Git fails if it meets another worktree's record half written. The slow part comes after.
        with _locked(spec.git_dir):
            repository("worktree", "add", "-q", "--no-checkout", *what)
        Git.of(self._record, self.root)("reset", "-q", "--hard")
        (self.root / spec.subfolder).mkdir(parents=True, exist_ok=True)
        self._partial_mark.unlink()
        return was_open or lacks_commit

    def close(self, message: str, written: Sequence[str]) -> tuple[Entry, ...]:
        """Commit the changes and remove the folder, and say what came of that.

        `written` are the files that file tools changed, of which Git may ignore some.
        """
        notes: list[Note] = []
        try:
            with _locked(self.root):
                unsaved: list[str] = []
                if was_there := self._holds_work:
                    git = Git.of(self._record, self.root)
                    unsaved = self._commit(git, message)
                    notes += self._ignored(git, written)
                if unsaved:
                    notes.append(self._kept(f"{_some(unsaved)} is a repository of its own"))
                else:
                    self.remove()
            closed = self._settle_branch()
            if not was_there and (lost := set(self._from_root(written)) - set(closed.files)):
                names = _some(sorted(lost))
                notes.append(Note(f"Not on the branch, as its worktree was gone: {names}"))
            return (*notes, closed)
        except (GitError, OSError) as error:
            if self._holds_work:
                notes.append(self._kept(f"its changes could not be committed: {error}"))
            else:
                notes.append(Note(storable(f"The branch could not be read: {error}")))
            return (*notes, WorktreeClosed(self.branch, None, self._from_root(written)))

    @property
    def _ref(self) -> str:
        return f"refs/heads/{self.branch}"

    @property
    def _record(self) -> Path:
        """The worktree's own Git directory, which Git names after its folder."""
        return Path(self.spec.git_dir, "worktrees", self.root.name)

    @property
    def _partial_mark(self) -> Path:
        """It exists while the folder is being filled or removed, when missing files aren't work."""
        return self.root.with_suffix(".partial")

    @property
    def _holds_work(self) -> bool:
        return os.path.lexists(self.root) and not os.path.lexists(self._partial_mark)

    def _commit(self, git: Git, message: str) -> list[str]:
        """Gives the repositories inside it, whose files a commit can't hold."""
        tree, unsaved = self._write_tree(git)
        # The child may have made commits of its own, on this branch or on another.
        tip, head = git.find(self._ref), git.find("HEAD")
        parents = [head or tip or self.spec.base]
        if tip and tip != parents[0] and git("rev-list", "-1", tip, f"^{parents[0]}", "--"):
            parents.append(tip)
        commit = parents[0]
        if len(parents) > 1 or tree != git.find(f"{commit}^{{tree}}"):
            flags = [part for parent in parents for part in ("-p", parent)]
            commit = git.with_identity()("commit-tree", *flags, tree, given=message)
        if commit != tip:
            git("update-ref", "-m", "subagents: commit", self._ref, commit, tip or "")
        return unsaved

    def _write_tree(self, git: Git) -> tuple[str, list[str]]:
        # A copy of the index, as a `git` of the child's that was killed leaves the real one locked.
        with tempfile.TemporaryDirectory(dir=self._record) as folder:
            index = shutil.copy2(self._record / "index", folder)
            git = attrs.evolve(git, variables={"GIT_INDEX_FILE": str(index)})
            staged = git.names("ls-files", "-z", "--stage")
            inner = [row.partition("\t")[2] for row in staged if row.startswith(_SUBMODULE_MODE)]
            untracked = git.names("ls-files", "-z", "--others", "--exclude-standard")
            inner += [path.removesuffix("/") for path in untracked if path.endswith("/")]
            # Git would look into each of them under its own config, which the child wrote.
            paths = "\0".join([".", *(f":(exclude,literal){path}" for path in inner)])
            # A worktree is as sparse as its checkout, and a child may write outside that part.
            flags = ["--sparse"] * (self._record / "info/sparse-checkout").exists()
            git(
                "add", "--all", *flags, "--pathspec-from-file=-", "--pathspec-file-nul", given=paths
            )
            return git("write-tree"), [path for path in inner if _has_content(self.root / path)]

    def _ignored(self, git: Git, written: Sequence[str]) -> list[Note]:
        there = [f"./{path}" for path in self._from_root(written) if (self.root / path).exists()]
        with suppress(GitError):  # one of them may be in a submodule by now
            asked = "\0".join(there)
            if there and (
                paths := git.names("check-ignore", "-z", "--stdin", given=asked, may_lack=True)
            ):
                names = _some([path.removeprefix("./") for path in paths])
                return [Note(f"Not on the branch, as Git ignores it: {names}")]
        return []

    def remove(self) -> None:
        """Only this folder and its record. `git worktree prune` would take the user's too."""
        if not any(map(os.path.lexists, (self.root, self._record, self._partial_mark))):
            return
        self.root.parent.mkdir(mode=0o700, exist_ok=True)
        self._partial_mark.touch()
        remove_tree(self.root)
        with _locked(self.spec.git_dir):
            remove_tree(self._record)
            with suppress(OSError):
                self._record.parent.rmdir()
        if not os.path.lexists(self.root):
            self._partial_mark.unlink()

    def _settle_branch(self) -> WorktreeClosed:
        """What the branch holds. If that is no change, the branch goes."""
        spec, repository = self.spec, Git.of(self.spec.git_dir)
        if (tip := repository.find(self._ref)) is None:
            return WorktreeClosed()
        files = repository.names("diff-tree", "-r", "-z", "--name-only", spec.base, tip)
        if files or self._holds_work:
            return WorktreeClosed(self.branch, tip, tuple(map(storable, files)))
        with _locked(spec.git_dir):
            repository("branch", "-q", "-D", self.branch)
        return WorktreeClosed()

    def _from_root(self, written: Sequence[str]) -> tuple[str, ...]:
        return tuple(str(Path(self.spec.subfolder, path)) for path in written)

    def _kept(self, why: str) -> Note:
        return Note(storable(f"The worktree is kept at {self.root}, as {why}"))


@contextmanager
def _locked(folder: str | Path) -> Iterator[None]:
    """Excludes other threads and other hosts, and writes nothing. Not every file system can."""
    descriptor = None
    try:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


def _some(paths: Sequence[str]) -> str:
    return one_line(storable(", ".join(paths)), 200)

"""One repository's files in a worktree: checking them out, and saving all the work in them.

A submodule is another `Checkout` inside the first. Every call here blocks.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path

import attrs
import msgspec
from msgspec.structs import replace

from subagents.domain.runs import WorktreeSpec
from subagents.workplaces import private_repository, trees
from subagents.workplaces.git import Git, GitError
from subagents.workplaces.ignored_files import files_worth_keeping
from subagents.workplaces.private_repository import WorkingRepository
from subagents.workplaces.scratch import remove_tree
from subagents.workplaces.trees import SUBMODULE_MODE, IndexEntry

# Where Git holds commits that no ref has. Each has a name for the place, a pattern for its files in
# a Git directory, and a pattern for the commits in such a file.
_PLACES_OUTSIDE_REFS = (
    ("stash", r"logs/refs/stash", r"^\w+ (\w+) "),
    ("stash", r"MERGE_AUTOSTASH|rebase-\w+/autostash", r"^\w+$"),
    ("head", r"rebase-\w+/orig-head|worktrees/[^/]+/HEAD", r"^\w+$"),
    # A commit that was amended or rebased has been replaced, so it doesn't count as left behind.
    ("earlier", r"logs/HEAD", r"^(\w+) [^\t\n]*\t(?:checkout|reset): "),
)


class _Record(msgspec.Struct):
    """What we know of a checkout, kept where its child can't write."""

    start: str
    # The tips of the user's refs at the start. Their history is not the child's work.
    known: list[str]
    # The commits that we made, by the child's HEAD that each is on top of.
    commits: dict[str, str] = {}
    # What we have set the user's branch to. Any other value there is the user's own.
    published: list[str] = []


@attrs.define
class Saved:
    """What came of saving. `head` has the files as they are, and `branch` is the one to merge.

    `problems` say what work is only in the folder. `ignored` are files that Git won't take.
    """

    start: str
    head: str
    branch: str
    problems: list[str] = attrs.Factory(list)
    ignored: list[Path] = attrs.Factory(list)


@attrs.frozen(slots=False)
class Checkout:
    """`folder` has the files and the child's repository. `records` is a folder of ours."""

    spec: WorktreeSpec
    folder: Path
    records: Path
    branch: str
    worktree_root: Path

    @cached_property
    def user(self) -> Git:
        """The user's repository."""
        return Git.of(self.spec.checkout_git_dir)

    @property
    def ref(self) -> str:
        return f"refs/heads/{self.branch}"

    def submodules(self) -> dict[str, "Checkout"]:
        found = {}
        for number, spec in enumerate(self.spec.submodules):
            path = os.path.relpath(spec.checkout, self.spec.checkout)
            folder, records = self.folder / path, self.records / str(number)
            found[path] = attrs.evolve(self, spec=spec, folder=folder, records=records)
        return found

    def fill(self, start: str) -> None:
        """Check `start` out in a folder that is empty."""
        self.folder.mkdir(exist_ok=True)
        self._begin(start, self.folder / ".git")
        with self._working_repository(self.folder, start) as repository:
            entries = trees.check_out(repository, self.folder, start)
            for folder in (self.records, self.folder / ".git"):
                shutil.copy2(repository.git_dir / "index", folder)
        for path, submodule in self.submodules().items():
            if (entry := entries.get(path)) and entry.mode == SUBMODULE_MODE:
                submodule.fill(entry.id)

    def adopt(self, linked: Path) -> None:
        """Give a private repository to a worktree that release 0.2.0 linked to the user's."""
        old, git_dir = Git.of(linked), self.folder / ".git"
        head = old("symbolic-ref", "-q", "HEAD", may_lack=True)
        head = f"ref: {head}" if head else old("rev-parse", "HEAD")
        remove_tree(draft := self.records / "adopted")
        self._begin(self.user.find(self.ref) or self.spec.base, draft)
        for name, file in private_repository.plain_files(linked):
            if not re.fullmatch(r"commondir|gitdir|config.worktree|reftable/.*|.*\.lock", name):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, draft / name)
        (draft / "HEAD").write_bytes(os.fsencode(f"{head}\n"))
        # Its files were checked out unfiltered, and only this index says which are untouched.
        old.with_index(Path(shutil.copy2(linked / "index", self.records)))(
            "update-index", "--no-split-index"
        )
        remove_tree(git_dir)
        git_dir.unlink(missing_ok=True)
        draft.rename(git_dir)

    def save(self, message: str, written: Sequence[Path] | None) -> Saved:
        """Put all the child's work on branches in the user's repository.

        Ignored files are reported, but in a cache only if they are `written`. None is every file.
        """
        record = msgspec.json.decode((self.records / "record.json").read_bytes(), type=_Record)
        childs_git_dir = self._git_dir_in(self.folder)
        with self._working_repository(self.folder, record.start) as repository:
            git = repository.git
            shutil.copy2(self.records / "index", repository.git_dir)
            repository.copy_history(childs_git_dir)
            refs = git.refs()
            tip = refs.pop(self.ref, record.start)
            saved = Saved(record.start, git.find("HEAD^{commit}") or tip, self.branch)
            try:
                tree = self._write_tree(repository, saved, message, written)
                saved.head = self._commit(git, record, saved.head, tree, message)
            except GitError as error:  # the child's own commits can still be saved
                saved.problems.append(f"its changes could not be committed: {error}")

            fetched = [commit for ref, commit in refs.items() if ref.startswith("refs/remotes/")]
            known = [*record.known, *fetched]
            result = saved.head if self._head_is_result(git, saved.head, tip, known) else tip
            left = _other_work(git, _tips(childs_git_dir, refs, saved.head), result, known)
            self._send(repository, [result, *left], record)
        private_repository.copy_lfs_objects(childs_git_dir, self.spec, self.user)
        if not self._move_branch(record, result):
            saved.branch = self._add_branch("new", result)
        for commit, place in left.items():
            self._add_branch(place, commit)
        return saved

    def checked_out_at(self) -> str:
        """The folder in which the user has our branch checked out, if any."""
        return self.user("for-each-ref", "--format=%(worktreepath)", self.ref)

    def _begin(self, start: str, git_dir: Path) -> None:
        refs = self.user.refs("refs/heads", "refs/tags", "refs/remotes")
        refs.pop(self.ref, None)
        self.records.mkdir(parents=True, exist_ok=True)
        self._store(_Record(start, sorted({self.spec.base, *refs.values()})))
        refs[self.ref] = start
        private_repository.create_for_child(git_dir, self.spec, self.user, self.branch, refs)

    def _store(self, record: _Record) -> None:
        (draft := self.records / "record.draft").write_bytes(msgspec.json.encode(record))
        draft.replace(self.records / "record.json")

    def _working_repository(
        self, folder: Path, start: str
    ) -> AbstractContextManager[WorkingRepository]:
        return private_repository.working_repository(
            self.records, self.spec, self.user, folder, self.branch, start
        )

    def _git_dir_in(self, folder: Path) -> Path:
        """Git may move a submodule's repository into that of the project around it."""
        link = folder / ".git"
        if link.is_symlink() or not link.is_file():
            return link
        target = os.fsdecode(link.read_bytes()).removeprefix("gitdir: ").rstrip("\n")
        git_dir = Path(os.path.realpath(folder / target))
        return git_dir if git_dir.is_relative_to(self.worktree_root) else link

    def _write_tree(
        self,
        repository: WorkingRepository,
        saved: Saved,
        message: str,
        written: Sequence[Path] | None,
    ) -> str:
        git, childs_index = repository.git, repository.git_dir / "childs-index"
        git = git.setting(["core.sparseCheckout=false"])
        tracked = trees.read_index(git.with_index(childs_index) if childs_index.exists() else git)
        inner = self._save_submodules(tracked, saved, message, written)
        tree, untracked = trees.write_tree(repository, self.folder, tracked)
        saved.problems += [f"{path} is a repository of its own" for path in untracked]
        ignored = [self.folder / p for p in git.names("ls-files", "-z", "-o", "--directory")]
        if written is not None:
            by_tools = {path for path in written if self.folder in path.parents}
            in_tree = git.names("ls-files", "-z") if by_tools else []
            by_tools -= {self.folder / path for path in in_tree}
            ignored = sorted(
                {*by_tools, *(file for path in ignored for file in files_worth_keeping(path))}
            )
        saved.ignored += [
            path
            for path in ignored
            if _is_real(path) and not any(path.is_relative_to(self.folder / p) for p in inner)
        ]
        return tree

    def _save_submodules(
        self,
        tracked: dict[str, IndexEntry],
        saved: Saved,
        message: str,
        written: Sequence[Path] | None,
    ) -> list[str]:
        """Point each submodule's entry at its work. Gives the paths of those that were saved."""
        ours, inner = self.submodules(), []
        for path, entry in list(tracked.items()):
            folder = self.folder / path
            if entry.mode != SUBMODULE_MODE:
                continue
            if not (_is_real(folder) and folder.is_dir()):
                if not entry.is_outside_sparse_checkout:
                    del tracked[path]
            elif not any(folder.iterdir()):
                continue
            elif (submodule := ours.get(path)) and (submodule.records / "index").exists():
                part = submodule.save(message, written)
                saved.problems += [f"in {path}, {problem}" for problem in part.problems]
                saved.ignored += part.ignored
                inner.append(path)
                if part.head != part.start:
                    tracked[path] = IndexEntry(SUBMODULE_MODE, part.head)
            elif not self._is_plain_clone(folder, entry.id):
                saved.problems.append(f"{path} is a repository of its own")
        return inner

    def _is_plain_clone(self, folder: Path, commit: str) -> bool:
        """Whether a submodule that the child cloned has `commit`, and no work of its own."""
        plain = attrs.evolve(self, spec=replace(self.spec, base=commit, filters=()))
        with suppress(GitError), plain._working_repository(folder, commit) as repository:
            git = repository.git
            repository.copy_history(self._git_dir_in(folder))
            git("read-tree", commit)
            tree, inner = trees.write_tree(repository, folder, trees.read_index(git))
            if not inner and tree == git.find(f"{commit}^{{tree}}"):
                return not git("rev-list", "-1", "--reflog", "HEAD", "--not", "--remotes", "--tags")
        return False

    def _commit(self, git: Git, record: _Record, head: str, tree: str, message: str) -> str:
        """It builds on our earlier commit, if a crash or a kept worktree has left one."""
        earlier = record.commits.get(head)
        parent = earlier if earlier and git.find(f"{earlier}^{{commit}}") else head
        if tree != git.find(f"{parent}^{{tree}}"):
            parent = git.with_identity()("commit-tree", "-p", parent, tree, given=message)
            record.commits[head] = parent
        return parent

    def _head_is_result(self, git: Git, head: str, tip: str, known: list[str]) -> bool:
        """Whether HEAD is the work to merge. A child off its branch may only be looking around."""
        if head == tip or git("symbolic-ref", "-q", "HEAD", may_lack=True) == self.ref:
            return True
        adds_work = bool(git.commits([head], [tip, *known]))
        return adds_work and (tip == self.spec.base or not git.commits([tip], [head]))

    def _send(self, repository: WorkingRepository, tips: list[str], record: _Record) -> None:
        """Copy the work's objects to the user's repository, and record the first tip as ours.

        Unpacking names each object by its content, so a child can't forge one.
        """
        if set(tips) != {record.start}:
            given = "".join(f"{tip}\n" for tip in (*tips, f"^{self.spec.base}"))
            prefix = repository.git_dir / "work"
            name = repository.git("pack-objects", "-q", "--revs", "--local", prefix, given=given)
            for each in name.split():
                self.user("unpack-objects", "-q", given=Path(f"{prefix}-{each}.pack"))
        record.published.append(tips[0])
        self._store(record)

    def _move_branch(self, record: _Record, commit: str) -> bool:
        """Gives False if the user has taken the branch, by committing on it or checking it out."""
        now = self.user.find(self.ref)
        if now == commit or (now is None and commit == self.spec.base):
            return True
        if now and (now not in (record.start, *record.published) or self.checked_out_at()):
            return commit == record.start
        self.user("update-ref", "-m", "subagents: commit", self.ref, commit, now or "")
        return True

    def _add_branch(self, name: str, commit: str) -> str:
        """With the commit in its name, a branch never replaces one that has other work."""
        words = re.findall(r"[A-Za-z0-9]+", name)
        branch = "-".join([self.branch, "-".join(words)[:40].strip("-"), commit[:7]])
        if not self.user.find(ref := f"refs/heads/{branch}"):
            self.user("update-ref", "-m", "subagents: keep", ref, commit, "")
        return branch


def _other_work(
    git: Git, tips: Iterable[tuple[str, str]], result: str, known: list[str]
) -> dict[str, str]:
    """The commits that hold work which `result` lacks, each with a word for where it was."""
    kept: dict[str, str] = {}
    seen = {result, *known}
    for place, tip in tips:
        if tip in seen:
            continue
        seen.add(tip)
        commit = git.find(f"{tip}^{{commit}}")
        if commit and git.commits([commit], [result, *kept, *known]):
            was_squashed = place == "earlier" and not git("diff-tree", commit, result)
            if not was_squashed:
                kept[commit] = place
    return kept


def _tips(childs_git_dir: Path, refs: dict[str, str], head: str) -> Iterator[tuple[str, str]]:
    """Everywhere that Git can hold a commit, with a word for the place."""
    for ref, commit in refs.items():
        if not ref.startswith("refs/remotes/"):
            yield ref.split("/", 2)[-1], commit
    yield "head", head
    files = dict(private_repository.plain_files(childs_git_dir))
    for place, names, commits in _PLACES_OUTSIDE_REFS:
        for name in filter(re.compile(names).fullmatch, files):
            found = re.findall(commits, os.fsdecode(files[name].read_bytes()), re.MULTILINE)
            yield from ((place, commit) for commit in reversed(found))


def _is_real(path: Path) -> bool:
    """Whether it exists, with no link on the way to it."""
    return os.path.realpath(path) == str(path) and path.exists()

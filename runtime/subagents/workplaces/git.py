"""Runs `git` so that it starts no program that a repository names. Every call here blocks."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import attrs

from subagents.domain.git_config import FALLBACK_IDENTITY, parse_setting
from subagents.domain.text import one_line

_SECONDS = 600
_SETTINGS = (
    "core.hooksPath=/dev/null",
    "hook.reference-transaction.enabled=false",
    "hook.post-index-change.enabled=false",
    "core.fsmonitor=false",
    "core.ignoreStat=false",  # or no change to a tracked file would be noticed
    "core.untrackedCache=false",
    "core.splitIndex=false",
    "core.safecrlf=false",
    "core.fsync=objects,reference",  # a worktree is removed as soon as its commit is made
    "commit.gpgSign=false",
    "submodule.recurse=false",
)
_VARIABLES = {
    "GIT_ALLOW_PROTOCOL": "",  # a partial clone would start its remote's programs to fetch
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
    "LC_ALL": "C",
}
_FILTER_OFF = ("clean=", "smudge=", "process=", "required=false")
# Git's other variables say where a repository is, or how to read a path.
_KEPT_VARIABLES = ("GIT_CONFIG_", "GIT_AUTHOR_", "GIT_COMMITTER_", "GIT_EXEC_", "GIT_CEILING_")
_SKIPPED_FILES = re.compile(rb"^(Ignoring path|warning: could not open directory) ", re.MULTILINE)


class GitError(Exception):
    """Git failed, or could not be started."""


@attrs.frozen
class Git:
    """Call it with a command's arguments, for that command's output. Raises `GitError`.

    `config` is what the repository's config says, and `settings` override it.
    """

    folder: str | Path
    options: tuple[str, ...] = ()
    config: Mapping[str, str] = {}
    settings: tuple[str, ...] = ()
    variables: Mapping[str, str] = {}

    @classmethod
    def of(cls, git_dir: str | Path, work_tree: str | Path | None = None) -> "Git":
        """Naming the Git directory keeps a `.git` that a child wrote from being read."""
        places = [f"--git-dir={git_dir}"]
        if work_tree:
            places.append(f"--work-tree={work_tree}")
        git = cls(work_tree or git_dir, tuple(places))
        git = attrs.evolve(
            git, config=dict(map(parse_setting, git.names("config", "-z", "--list")))
        )
        return git.setting(f"hook.{name}.enabled=false" for name in git.sections("hook"))

    def __call__(
        self,
        *arguments: str | Path,
        given: str | Path = "",
        may_lack: bool = False,
        may_skip: bool = True,
    ) -> str:
        """`given` is its input, or a file that holds it.

        With `may_lack`, the exit code that means "there is none" gives empty output. Without
        `may_skip`, it is an error for Git to pass over a file with only a warning.
        """
        settings = [part for each in (*_SETTINGS, *self.settings) for part in ("-c", each)]
        with ExitStack() as opened:
            stdin = _as_input(given, opened)
            try:
                done = subprocess.run(
                    ["git", "-C", self.folder, *settings, *self.options, *arguments],
                    stdin=stdin,
                    env=_environment() | dict(self.variables),
                    capture_output=True,
                    timeout=_SECONDS,
                    start_new_session=True,  # so that Ctrl-C doesn't cut a commit short
                    check=False,
                )
            except FileNotFoundError:
                raise GitError("git is not on PATH") from None
            except subprocess.TimeoutExpired:
                raise GitError(f"git {arguments[0]} took over {_SECONDS} s") from None
        has_failed = done.returncode and not (may_lack and done.returncode == 1)
        if has_failed or (not may_skip and _SKIPPED_FILES.search(done.stderr)):
            said = done.stderr.decode(errors="replace").replace("fatal: ", "")
            said = one_line(said.replace("Ignoring path", "Git refuses the path"), 300)
            raise GitError(said or f"git {arguments[0]} gave exit code {done.returncode}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    def sections(self, kind: str) -> list[str]:
        """The names in the config's `[kind "name"]` sections."""
        keys = (key.removeprefix(f"{kind}.") for key in self.config if key.startswith(f"{kind}."))
        names = sorted({key.rpartition(".")[0] for key in keys} - {""})
        if odd := next((name for name in names if "=" in name), None):
            raise GitError(f"the {kind} {odd} can't be turned off")
        return names

    def setting(self, settings: Iterable[str]) -> "Git":
        return attrs.evolve(self, settings=(*self.settings, *settings))

    def without_filters(self) -> "Git":
        names = self.sections("filter")
        return self.setting(f"filter.{name}.{off}" for name in names for off in _FILTER_OFF)

    def with_index(self, index: Path) -> "Git":
        return attrs.evolve(self, variables={**self.variables, "GIT_INDEX_FILE": str(index)})

    def with_identity(self) -> "Git":
        """The same, with our own name wherever the user has none that Git accepts."""
        missing = (key for key in FALLBACK_IDENTITY if key not in self.config)
        git = self.setting(f"{key}={FALLBACK_IDENTITY[key]}" for key in missing)
        variables = dict(self.variables)
        for role in ("AUTHOR", "COMMITTER"):
            try:
                git("var", f"GIT_{role}_IDENT")
            except GitError:
                variables[f"GIT_{role}_NAME"] = FALLBACK_IDENTITY["user.name"]
        return attrs.evolve(git, variables=variables)

    def names(self, *arguments: str, given: Iterable[str] = (), may_skip: bool = True) -> list[str]:
        """The output of a command whose input and output end each item with NUL."""
        items = "".join(f"{item}\0" for item in given)
        return self(*arguments, given=items, may_skip=may_skip).split("\0")[:-1]

    def find(self, revision: str) -> str | None:
        """The id of what `revision` names, if anything."""
        return self("rev-parse", "-q", "--verify", revision, may_lack=True) or None

    def refs(self, *patterns: str) -> dict[str, str]:
        """The id that each ref has, by its full name."""
        rows = self("for-each-ref", "--format=%(refname) %(objectname)", *patterns).split("\n")
        return dict(row.split(" ") for row in rows if row)

    def commits(self, tips: Iterable[str], without: Iterable[str]) -> set[str]:
        """The commits in the history of `tips` that aren't in that of `without`."""
        given = "".join([*(f"{tip}\n" for tip in tips), *(f"^{tip}\n" for tip in without)])
        return set(self("rev-list", "--ignore-missing", "--stdin", given=given).split())


def _as_input(given: str | Path, opened: ExitStack) -> IO[bytes] | int:
    """Never a pipe: a fork of the host would hold it open, and Git would wait for its end."""
    if isinstance(given, Path):
        return opened.enter_context(given.open("rb"))
    if not given:
        return subprocess.DEVNULL
    file = opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(os.fsencode(given))
    file.seek(0)
    return file


def _environment() -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith(_KEPT_VARIABLES)
    }
    # A relative entry would find programs in the folder that Git works in.
    path = os.pathsep.join(filter(os.path.isabs, os.get_exec_path()))
    return kept | _VARIABLES | {"PATH": path}

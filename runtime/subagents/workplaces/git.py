"""Runs `git` so that it starts no program that a repository names. Every call here blocks."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

import attrs

from subagents.domain.text import one_line

_SECONDS = 600
_SETTINGS = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.ignoreStat=false",  # or no change to a tracked file would be noticed
    "core.untrackedCache=false",
    "core.safecrlf=false",
    "commit.gpgSign=false",
    "submodule.recurse=false",
)
_FILTER_OFF = ("clean=", "smudge=", "process=", "required=false")
_IDENTITY = {"user.name": "Sub-agent", "user.email": "subagent@localhost"}
# Git's other variables say where a repository is, or how to read a path.
_KEPT_VARIABLES = ("GIT_CONFIG_", "GIT_AUTHOR_", "GIT_COMMITTER_", "GIT_EXEC_", "GIT_CEILING_")


class GitError(Exception):
    """Git failed, or could not be started."""


@attrs.frozen
class Git:
    """Call it with a command's arguments, for that command's output. Raises `GitError`."""

    folder: str | Path
    options: tuple[str, ...] = ()
    variables: Mapping[str, str] = {}

    @classmethod
    def of(cls, git_dir: str | Path, work_tree: str | Path | None = None) -> "Git":
        """Naming the Git directory keeps a `.git` that a child wrote from being read."""
        places = [f"--git-dir={git_dir}", *[f"--work-tree={work_tree}"] * bool(work_tree)]
        git = cls(work_tree or git_dir, tuple(places))
        keys = git.names("config", "-z", "--list", "--name-only")
        filters = {key.rpartition(".")[0] for key in keys if key.startswith("filter.")}
        if odd := next((name for name in filters if "=" in name), None):
            raise GitError(f"{odd} can't be turned off")
        settings = [f"{name}.{off}" for name in filters - {"filter"} for off in _FILTER_OFF]
        settings += [f"{key}={value}" for key, value in _IDENTITY.items() if key not in keys]
        return cls(git.folder, (*places, *(part for each in settings for part in ("-c", each))))

    def __call__(self, *arguments: str | Path, given: str = "", may_lack: bool = False) -> str:
        """With `may_lack`, the exit code that means "there is none" gives empty output."""
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name.startswith(_KEPT_VARIABLES)
        }
        environment |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
        settings = [part for each in _SETTINGS for part in ("-c", each)]
        try:
            done = subprocess.run(
                ["git", "-C", self.folder, *settings, *self.options, *arguments],
                input=os.fsencode(given),
                env=environment | dict(self.variables),
                capture_output=True,
                timeout=_SECONDS,
                start_new_session=True,  # so that Ctrl-C doesn't cut a commit short
                check=False,
            )
        except FileNotFoundError:
            raise GitError("git is not on PATH") from None
        except subprocess.TimeoutExpired:
            raise GitError(f"git {arguments[0]} took over {_SECONDS} s") from None
        if done.returncode and not (may_lack and done.returncode == 1):
            said = one_line(done.stderr.decode(errors="replace").replace("fatal: ", ""), 300)
            raise GitError(said or f"git {arguments[0]} gave exit code {done.returncode}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    def with_identity(self) -> "Git":
        """The same, with our own name wherever Git refuses the user's, such as an empty one."""
        variables = dict(self.variables)
        for role in ("AUTHOR", "COMMITTER"):
            try:
                self("var", f"GIT_{role}_IDENT")
            except GitError:
                variables[f"GIT_{role}_NAME"] = _IDENTITY["user.name"]
        return attrs.evolve(self, variables=variables)

    def names(self, *arguments: str, given: str = "", may_lack: bool = False) -> list[str]:
        """The output of a command that ends each item with NUL."""
        return self(*arguments, given=given, may_lack=may_lack).split("\0")[:-1]

    def find(self, revision: str) -> str | None:
        """The id of what `revision` names, if anything."""
        return self("rev-parse", "-q", "--verify", revision, may_lack=True) or None

"""The flags that several commands take, and reading their values."""

import os
from datetime import datetime
from pathlib import Path
from typing import Annotated

import attrs
from cyclopts import Parameter

from subagents.client.backends.storage import DEFAULT_NAMESPACE
from subagents.config.files import user_path
from subagents.config.schema import Thinking
from subagents.domain.runs import OnLimit
from subagents.errors import InvalidRequest

CONFIG_VARIABLE = "SUBAGENTS_CONFIG"
DATABASE_VARIABLE = "SUBAGENTS_DATABASE"

ConfigFlag = Annotated[Path | None, Parameter(help="A JSON5 config file.", env_var=CONFIG_VARIABLE)]
AppFlag = Annotated[
    str | None, Parameter(help="module:name of your tools, models and hooks for open_supervisor.")
]
StateDirFlag = Annotated[
    Path | None, Parameter(help="Where to keep state. Default: a free directory of your own.")
]
NamespaceFlag = Annotated[str, Parameter(help="Which of the database's stores to use.")]
OutFlag = Annotated[
    Path | None, Parameter(help="Write a row for each member of the group to this .csv or .jsonl.")
]
JsonFlag = Annotated[bool, Parameter(help="Print one JSON object a line.")]
ModelFlag = Annotated[str | None, Parameter(help="An alias, or provider/model.")]
TaskTypeFlag = Annotated[str | None, Parameter(help="A route, which picks the model.")]
AgentFlag = Annotated[str | None, Parameter(help="The configured agent to run as.")]
ThinkingFlag = Annotated[Thinking | None, Parameter(help="How hard the model thinks.")]
CwdFlag = Annotated[Path | None, Parameter(help="The folder to work in. Default: the workspace.")]
WorktreeFlag = Annotated[bool, Parameter(help="Work in a Git worktree, on a new branch.")]
VerifyFlag = Annotated[
    str | None, Parameter(help="A shell command that must pass before a result counts.")
]
BaseRefFlag = Annotated[str | None, Parameter(help="Where the worktree starts. Default: HEAD.")]
PriorityFlag = Annotated[int | None, Parameter(help="A higher one starts sooner. Default: 0.")]
StartAtFlag = Annotated[
    str | None, Parameter(help="When to start: seconds since the epoch, or 2030-01-31T09:00Z.")
]
OnLimitFlag = Annotated[OnLimit | None, Parameter(help="What to do at a budget. Default: fail.")]
LabelFlag = Annotated[str | None, Parameter(help="A short name, usable as a target.")]
RunTimeoutFlag = Annotated[float | None, Parameter(help="Seconds that it may run.")]
SessionFlag = Annotated[str, Parameter(help="The requester to act as.")]
DetachFlag = Annotated[
    bool, Parameter(help="Print the new id, and don't wait. It needs a live host.")
]


@Parameter(name="*")
@attrs.frozen(kw_only=True)
class DatabaseFlags:
    """The flags that choose a store in PostgreSQL. An empty URL chooses none."""

    database: Annotated[
        str | None,
        Parameter(help="The PostgreSQL URL of the state.", env_var=DATABASE_VARIABLE),
    ] = attrs.field(default=None, repr=False)
    namespace: NamespaceFlag = DEFAULT_NAMESPACE


NO_DATABASE = DatabaseFlags()


def absolute(folder: Path | None) -> str | None:
    """A command's folder is relative to the current directory, and not to the workspace."""
    return str(user_path(folder).absolute()) if folder else None


def default_config() -> Path | None:
    """The file that SUBAGENTS_CONFIG names, for commands that look elsewhere before using it."""
    return Path(named) if (named := os.environ.get(CONFIG_VARIABLE)) else None


def checked_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not 0 <= seconds <= 1e15:
        raise InvalidRequest("--timeout takes a number of seconds, or 0 for no limit")
    return seconds


def checked_verify(command: str | None) -> dict[str, str] | None:
    """An empty command, as from an unset variable, is refused: it would accept any result."""
    if command is not None and not command.strip():
        raise InvalidRequest('--verify takes a command, as in: --verify "pytest -q"')
    return None if command is None else {"command": command}


def read_attachment(path: Path, limit: int) -> bytes:
    """Reads at most one byte over `limit`, which is enough for the file to be refused."""
    try:
        with user_path(path).open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise InvalidRequest(f"--attach {path}: {error.strerror}") from None


def start_time(written: str | None) -> float | None:
    """Seconds since the epoch. A time with no zone is this machine's."""
    if written is None:
        return None
    try:
        is_number = written.replace(".", "", 1).isdecimal()
        return float(written) if is_number else datetime.fromisoformat(written).timestamp()
    except ValueError:
        problem = "--start-at takes seconds since the epoch, or an ISO 8601 time"
        raise InvalidRequest(problem) from None

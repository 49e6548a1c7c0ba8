"""Where commands keep their state: a directory each, with what `resume` needs to know."""

import fcntl
import itertools
import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

import attrs
import msgspec
import platformdirs
from msgspec import Struct

from subagents.config.files import user_path
from subagents.config.settings import Config
from subagents.domain.runs import RunSpec
from subagents.domain.transcript import Entry
from subagents.errors import StateDirInUse, StoreError
from subagents.lead.agent import Brief
from subagents.store.reader import NO_LIMIT
from subagents.store.sqlite.database import has_database, open_reader

_JOB_NAME = "command.json"
# Release 0.1.0 kept a lead's transcript here, and not in the store.
_JOURNAL_NAME = "lead.jsonl"


class Job(Struct, frozen=True, forbid_unknown_fields=True):
    """How a command was started. Paths are bytes, as they need not be UTF-8."""

    cwd: bytes
    config: bytes | None = None
    lead: Brief | None = None


class StateDir:
    """A state directory. Anyone may look at one, and only who has claimed it changes it."""

    def __init__(self, path: Path) -> None:
        self.path = user_path(path).absolute()
        self._journal = self.path / _JOURNAL_NAME

    @property
    def resume_command(self) -> str:
        return f"subagents resume --state-dir {shlex.quote(str(self.path))}"

    @property
    def has_job(self) -> bool:
        """Whether a command left its work here, and not a server or a Python host."""
        return (self.path / _JOB_NAME).exists() and self.read_job() is not None

    @property
    def has_lead(self) -> bool:
        """Whether a lead has begun here, and its answer is still to be printed."""
        if self._journal.exists():
            return True
        job = self.read_job() if (self.path / _JOB_NAME).exists() else None
        if not (job and (lead := job.lead) and has_database(self.path)):
            return False
        with open_reader(self.path) as reader:
            return reader.run(lead.id) is not None

    def leftovers(self) -> tuple[list[RunSpec], set[str]]:
        """The unfinished runs, and the requesters that have those or a pending announce."""
        if not has_database(self.path):
            return [], set()
        with open_reader(self.path) as reader:
            records = reader.unfinished_runs(limit=NO_LIMIT)
            unheard = {requester for _, requester in reader.pending_ids()}
        return [r.spec for r in records], unheard | {r.spec.requester for r in records}

    def is_settled(self) -> bool:
        """Whether there is nothing to resume. Raises `StoreError` if that can't be read."""
        with self._explained():
            return not (self.has_lead or self.leftovers()[1])

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other commands out. A supervisor's own lock comes too late: opening one resumes."""
        with ExitStack() as stack:
            with self._explained():
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                file = stack.enter_context(_private(self.path / _JOB_NAME, "ab"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise StateDirInUse(
                        f"the state directory {self.path} is in use by another command"
                    ) from None
                self._require_own_files()
            yield

    def _require_own_files(self) -> None:
        """A user's folder may hold files with our names, which a command would overwrite."""
        try:
            job = self.read_job()
        except StoreError:
            raise self._not_ours(_JOB_NAME) from None
        if job and not job.cwd.startswith(b"/"):
            raise self._not_ours(_JOB_NAME)
        if self._journal.exists() and not (job and job.lead):
            raise self._not_ours(_JOURNAL_NAME)

    def _not_ours(self, name: str) -> StoreError:
        return StoreError(
            f"{self.path / name} is another program's file, or is damaged. Move it, or choose "
            "another state directory"
        )

    def read_job(self) -> Job | None:
        """None if the work here is a server's or a Python host's."""
        with self._explained():
            data = (self.path / _JOB_NAME).read_bytes()
            return msgspec.json.decode(data, type=Job) if data else None

    def write_job(self, job: Job) -> None:
        with self._explained(), _private(self.path / _JOB_NAME, "wb") as file:
            file.write(msgspec.json.encode(job) + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def forget_job(self) -> None:
        """The file itself stays, as it is also the lock."""
        with self._explained():
            os.truncate(self.path / _JOB_NAME, 0)

    def read_journal(self) -> list[Entry]:
        """The steps of a lead that release 0.1.0 began. One that a crash cut short is left out."""
        with self._explained():
            data = self._journal.read_bytes() if self._journal.exists() else b""
            return msgspec.json.Decoder(Entry).decode_lines(data[: data.rfind(b"\n") + 1])

    def forget_lead(self) -> None:
        with self._explained():
            self._journal.unlink(missing_ok=True)
        self.forget_job()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        problem = f"the state directory {self.path} can't be used"
        try:
            yield
        except FileExistsError:
            raise StoreError(f"{problem}: it is not a directory") from None
        except OSError as error:
            raise StoreError(f"{problem}: {error.strerror}") from None
        except msgspec.DecodeError as error:
            raise StoreError(f"{problem}: a command's own file is damaged ({error})") from None


def state_root() -> Path:
    """The platform's place for this program's state. `run` and `delegate` use `runs/` in it."""
    return platformdirs.user_state_path("subagents")


def server_dir() -> Path:
    return state_root() / "server"


def mcp_root() -> Path:
    return state_root() / "mcp"


def protecting_state(config: Config) -> Config:
    """Put every command's state, and a server's token, as far from a child as the config is."""
    return attrs.evolve(config, files=(*config.files, os.path.realpath(state_root())))


def numbered_dirs() -> list[StateDir]:
    paths = [path for path in state_root().glob("runs/*/") if path.name.isdecimal()]
    return [StateDir(path) for path in sorted(paths, key=lambda path: int(path.name))]


@contextmanager
def claim_settled(chosen: Path | None) -> Iterator[StateDir]:
    """The chosen directory, or else the first numbered one, if it holds no other command's work."""
    if chosen:
        with (directory := StateDir(chosen)).claimed():
            if not directory.is_settled():
                raise StoreError(
                    f"{directory.path} holds unfinished work. Finish it first with "
                    f"`{directory.resume_command}`, or choose another directory"
                )
            yield directory
        return
    for number in itertools.count(1):
        directory = StateDir(state_root() / "runs" / str(number))
        # Looked at before the claim too, which would turn away a `resume` of it.
        if _is_reusable(directory):
            with ExitStack() as stack:
                try:
                    stack.enter_context(directory.claimed())
                except StateDirInUse:
                    continue
                if _is_reusable(directory):
                    yield directory
                    return


def _is_reusable(directory: StateDir) -> bool:
    """One that isn't there is, so that a root which can't be used fails at the claim."""
    try:
        if os.path.lexists(directory.path / _JOB_NAME):
            directory.read_job()  # a claim would refuse a damaged one
        return directory.is_settled()
    except StoreError:
        return not os.access(directory.path, os.F_OK)


def _private(path: Path, mode: Literal["ab", "wb"]) -> BinaryIO:
    path.touch(0o600)
    return path.open(mode)

"""Where commands keep their state: a directory each, with what `resume` needs to know."""

import hashlib
import itertools
import math
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

import attrs
import msgspec
import platformdirs
from msgspec import Struct

from subagents.cli.flags import DATABASE_VARIABLE, NO_DATABASE, DatabaseFlags
from subagents.cli.output.terminal import tell, warn
from subagents.cli.startup import importing
from subagents.client.backends.offline import OfflineBackend
from subagents.client.backends.storage import DEFAULT_NAMESPACE
from subagents.client.lead.agent import Brief
from subagents.client.queries import GetLeftovers, GetRun, Leftovers
from subagents.config.files import user_path
from subagents.config.settings import Config
from subagents.errors import InvalidRequest, NotFound, StateDirInUse, StoreError
from subagents.forks import exclusive_lock

_JOB_NAME = "command.json"
_POLL_SECONDS = 0.1
# A live owner renews its lease sooner than this, so the user is told only of a dead one.
_SILENT_WAIT_SECONDS = 2


class Job(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a command was started. Paths are bytes, as they need not be UTF-8."""

    cwd: bytes
    config: bytes | None = None
    lead: Brief | None = None
    began_at: float | None = None
    app: str | None = None
    out: bytes | None = None


class StateDir:
    """A state directory and its store, which is in it or else in a database.

    Any command may read one. Only the command that has claimed it may change it.
    """

    def __init__(self, path: Path, chosen: DatabaseFlags = NO_DATABASE) -> None:
        self.path = user_path(path).absolute()
        self.database, self.namespace = chosen.database or None, chosen.namespace
        if self.database:
            self.store = _namespace(chosen, self.path)
        else:
            self.store = OfflineBackend.of_folder(self.path, str(user_path(path)))

    def __str__(self) -> str:
        return self.store.name

    @property
    def flags(self) -> str:
        """The flags that point another command here, each after a space. The URL is left out."""
        flags = ""
        if self.database != (os.environ.get(DATABASE_VARIABLE) or None):
            flags += " --database URL" if self.database else " --database="
        if self.namespace != DEFAULT_NAMESPACE:
            flags += f" --namespace={self.namespace}"
        if not (self.database and self.path == _folder_for(self.store, self.namespace)):
            flags += f" --state-dir {shlex.quote(str(self.path))}"
        return flags

    def flags_for_more_work(self) -> str:
        """`flags`, plus the job's --config and --app, which are forgotten once the job is done."""
        job, flags = self.read_job(), self.flags
        if job and job.config:
            flags += f" --config {shlex.quote(os.fsdecode(job.config))}"
        if job and job.app:
            flags += f" --app {shlex.quote(job.app)}"
        return flags

    @property
    def resume_command(self) -> str:
        return f"subagents resume{self.flags}"

    @property
    def lease_holder_is_local(self) -> bool:
        """Whether a server or a socket here would be this store's, and not another's."""
        return not self.database or self.store.lease_holder_is_local()

    def outlast_dead_owner(self) -> None:
        """Wait until any lease on the store has ended, or is renewed by an owner that lives."""
        first, to_tell = self.store.lease_holder(), time.monotonic() + _SILENT_WAIT_SECONDS
        while first and self.store.lease_holder() == first:
            if time.monotonic() > to_tell:
                tell(f"subagents: waiting for the lease on {self} to end")
                to_tell = math.inf
            time.sleep(_POLL_SECONDS)

    def owned_elsewhere(self) -> StateDirInUse:
        return StateDirInUse(
            f"{self} is in use by another supervisor. To reach that one, give its --state-dir, or "
            "the --url of its server"
        )

    @property
    def has_job(self) -> bool:
        """Whether a command left its work here, and not a server or a Python host."""
        return (self.path / _JOB_NAME).exists() and self.read_job() is not None

    @property
    def has_lead(self) -> bool:
        """Whether a lead has begun here, and its answer is still to be printed."""
        if self.store.lead_journal():
            return True
        job = self.read_job() if (self.path / _JOB_NAME).exists() else None
        if not (job and (lead := job.lead) and self.store.exists()):
            return False
        try:
            return bool(self.store.query_now(GetRun(lead.id)))
        except NotFound:
            return False

    def leftovers(self) -> Leftovers:
        return self.store.query_now(GetLeftovers()) if self.store.exists() else Leftovers([], set())

    def is_settled(self) -> bool:
        """Whether there is nothing to resume. Raises `StoreError` if that can't be read."""
        with self._as_store_errors():
            return not (self.has_lead or self.leftovers().requesters)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock out other commands. A supervisor's lock won't do, as opening one resumes runs."""
        with closing(self.store), ExitStack() as stack:
            with self._as_store_errors():
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                file = stack.enter_context(_open_private(self.path / _JOB_NAME, "ab"))
                try:
                    stack.enter_context(exclusive_lock(file.fileno(), wait=False))
                except BlockingIOError:
                    raise StateDirInUse(
                        f"the state directory {self.path} is in use by another command"
                    ) from None
                self._require_own_files()
            self.outlast_dead_owner()
            if self.store.lease_holder():
                raise StateDirInUse(
                    f"{self} is in use by another supervisor; stop that one, or choose another "
                    "namespace"
                )
            yield

    def _require_own_files(self) -> None:
        """A user's folder may hold files with our names, which a command would overwrite."""
        try:
            job = self.read_job()
        except StoreError:
            raise self._not_ours(_JOB_NAME) from None
        if job and not job.cwd.startswith(b"/"):
            raise self._not_ours(_JOB_NAME)
        if (journal := self.store.lead_journal()) and not (job and job.lead):
            raise self._not_ours(journal.name)

    def _not_ours(self, name: str) -> StoreError:
        return StoreError(
            f"{self.path / name} is another program's file, or is damaged. Move it, or choose "
            "another state directory"
        )

    def read_job(self) -> Job | None:
        """None if the work here is a server's or a Python host's."""
        with self._as_store_errors():
            data = (self.path / _JOB_NAME).read_bytes()
            return msgspec.json.decode(data, type=Job) if data else None

    def write_job(self, job: Job) -> None:
        with self._as_store_errors(), _open_private(self.path / _JOB_NAME, "wb") as file:
            file.write(msgspec.json.encode(job) + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def forget_job(self) -> None:
        """The file itself stays, as it is also the lock."""
        with self._as_store_errors():
            os.truncate(self.path / _JOB_NAME, 0)

    @contextmanager
    def _as_store_errors(self) -> Iterator[None]:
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


def chosen_dir(path: Path | None, chosen: DatabaseFlags) -> StateDir | None:
    """What the flags name, if anything. A namespace has a default folder for its local files."""
    if not chosen.database:
        if chosen.namespace != DEFAULT_NAMESPACE:
            raise InvalidRequest(f"--namespace needs --database, or {DATABASE_VARIABLE}")
        return StateDir(path) if path else None
    directory = StateDir(path or _folder_for(_namespace(chosen), chosen.namespace), chosen)
    if OfflineBackend.of_folder(directory.path).exists():
        unused = f"the SQLite store in {directory.path}"
        warn(f"using {directory}. For {unused}, give an empty --database=")
    return directory


def _namespace(chosen: DatabaseFlags, state_dir: Path | None = None) -> OfflineBackend:
    with importing():
        return OfflineBackend.of_namespace(chosen.database or "", chosen.namespace, state_dir)


def _folder_for(store: OfflineBackend, namespace: str) -> Path:
    """Two databases may each have a namespace of one name."""
    digest = hashlib.sha256(store.name.encode()).hexdigest()[:8]
    return state_root() / "namespaces" / f"{namespace}-{digest}"


def protecting_state(config: Config) -> Config:
    """Keep children from every command's state and a server's token, as from the config file."""
    return attrs.evolve(config, files=(*config.files, os.path.realpath(state_root())))


def numbered_dirs() -> list[StateDir]:
    paths = [path for path in state_root().glob("runs/*/") if path.name.isdecimal()]
    return [StateDir(path) for path in sorted(paths, key=lambda path: int(path.name))]


@contextmanager
def claim_settled(chosen: StateDir | None) -> Iterator[StateDir]:
    """The chosen directory, or else the first numbered one, if it holds no other command's work."""
    if chosen:
        with chosen.claimed():
            if not chosen.is_settled():
                kind = "namespace" if chosen.database else "directory"
                raise StoreError(
                    f"{chosen} holds unfinished work. Finish it first with "
                    f"`{chosen.resume_command}`, or choose another {kind}"
                )
            yield chosen
        return
    for number in itertools.count(1):
        directory = StateDir(state_root() / "runs" / str(number))
        # Checked before claiming too, as even a brief claim could turn away a `resume`.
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
    """A missing directory counts as reusable, so that the claim reports an unusable root."""
    try:
        if os.path.lexists(directory.path / _JOB_NAME):
            directory.read_job()  # a claim would refuse a damaged one
        return directory.is_settled()
    except StoreError:
        return not os.access(directory.path, os.F_OK)


def _open_private(path: Path, mode: Literal["ab", "wb"]) -> BinaryIO:
    path.touch(0o600)
    return path.open(mode)

"""How commands find a server in its state directory."""

import fcntl
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from subagents.config.settings import Config
from subagents.errors import ConfigError, StoreError
from subagents.forks import exclusive_lock

DEFAULT_PORT = 7733
MAX_ROWS = 10_000  # in one list of runs
TOKEN_VARIABLE = "SUBAGENTS_TOKEN"
TOKEN_NAME = "token"
_ADDRESS_NAME = "server.json"


class Address(msgspec.Struct, frozen=True):
    """Where a server listens (`url`), and the bearer `token` that it needs."""

    url: str
    token: str

    def __repr__(self) -> str:
        return f"Address({self.url!r}, ...)"


def choose_token(given: str | None, config: Config, state_dir: Path | None) -> str:
    """Raises `ConfigError` or `StoreError`."""
    if given is not None:
        return checked_token(given, "the token")
    if from_environment := os.environ.get(TOKEN_VARIABLE):
        return checked_token(from_environment, TOKEN_VARIABLE)
    configured = config.document.server.token
    if problem := config.unresolved(configured):
        raise ConfigError(f"server.token: {problem}")
    if isinstance(configured, str):
        return checked_token(configured, "server.token")
    generated = secrets.token_urlsafe(32)
    if state_dir is None:
        return generated
    path = state_dir / TOKEN_NAME
    with _explained(path):
        if not path.exists():
            with _written_and_locked(path, generated.encode()):
                pass
        return checked_token(path.read_text("utf-8-sig", "replace"), str(path))


def checked_token(written: str, source: str) -> str:
    """Raises `ConfigError`, which never quotes the token."""
    if not re.fullmatch(r"[!-~]+", written.strip()):
        raise ConfigError(f"{source} must be one word of printable ASCII")
    return written.strip()


@contextmanager
def published(address: Address, state_dir: Path) -> Iterator[None]:
    """Let `find` see this server for the length of the block."""
    path = state_dir / _ADDRESS_NAME
    with ExitStack() as stack:
        with _explained(path):
            if os.path.lexists(path) and not _is_an_address(path):
                raise StoreError(
                    f"{path} is another program's file. Move it, or choose another state directory"
                )
            ours = stack.enter_context(_written_and_locked(path, msgspec.json.encode(address)))
        try:
            yield
        finally:
            # A standby in the same folder may have taken over, and put its own file there.
            with suppress(FileNotFoundError):
                if os.path.samestat(path.stat(), ours):
                    path.unlink()


def find(state_dir: Path) -> Address | None:
    """The server that runs on this directory now. Raises `StoreError`.

    A killed server leaves its file but not its lock, so the token never goes to whatever has
    taken its port since.
    """
    path = state_dir / _ADDRESS_NAME
    with _explained(path), suppress(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            if os.geteuid() not in (0, os.fstat(file.fileno()).st_uid):
                raise StoreError(f"{path} belongs to another user") from None
            return msgspec.json.decode(file.read(), type=Address)
    return None


def _is_an_address(path: Path) -> bool:
    """Whether this is, to the byte, what a server that was killed would have left."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError), path.open("rb") as file:
        data = file.read(64 * 1024)
        return msgspec.json.encode(msgspec.json.decode(data, type=Address)) == data
    return False


@contextmanager
def _written_and_locked(path: Path, content: bytes) -> Iterator[os.stat_result]:
    """The file appears whole and private, and is locked for the length of the block."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}")
    with os.fdopen(descriptor, "wb", buffering=0) as file, exclusive_lock(descriptor):
        file.write(content)
        os.fsync(descriptor)
        Path(temporary).replace(path)
        yield os.fstat(descriptor)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, msgspec.DecodeError) as error:
        raise StoreError(f"{path} can't be used: {getattr(error, 'strerror', error)}") from None

"""`connect`: the handles of a supervisor that another process runs."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from subagents.child.hooks import INSIDE_CHILD
from subagents.client.backend import NoOwner
from subagents.client.backends.remote.backend import ClientState, RemoteBackend
from subagents.client.backends.remote.connection import open_connection
from subagents.client.backends.remote.whereabouts import Place
from subagents.client.backends.storage import DEFAULT_NAMESPACE
from subagents.client.handles.checks import checked_duration
from subagents.client.handles.supervisor import Supervisor
from subagents.config.files import user_path
from subagents.config.loading import load_config
from subagents.errors import ConfigError, Forbidden
from subagents.runloop import run_blocking
from subagents.tools.shell.child_mark import is_marked

TIMEOUT_SECONDS = 30


@asynccontextmanager
async def connect(
    url: str | None = None,
    *,
    token: str | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    database: str | None = None,
    namespace: str = DEFAULT_NAMESPACE,
    timeout: float = TIMEOUT_SECONDS,
) -> AsyncIterator[Supervisor]:
    """Give the `Supervisor` that another process runs, for the length of an `async with` block.

    Name either its server or its store. Leaving the block, or cancelling it, leaves the runs alone.

    While the store changes owners, a call waits and then applies once. Waits go on, and event
    streams go on after a `Missed`. With no owner, a client that has the store reads, steers, kills,
    pauses and settles there; other calls raise `SupervisorClosed` once the time is up.

    Args:
        url: The address of its server.
        token: That server's, by default from the variable `SUBAGENTS_TOKEN`. A tenant's token
            reaches only that tenant.
        state_dir: Its state directory, on this machine.
        database, namespace: Its store in PostgreSQL.
        timeout: How many seconds a call waits for an owner.

    Raises `ConfigError` for bad arguments, `Forbidden` for a bad token or inside a child, and
    `SupervisorClosed` if a server doesn't answer in time.
    """
    check_is_no_child()
    place = _place(url, token, state_dir, database, namespace)
    state = ClientState(await run_blocking(load_config))
    async with open_connection(place, checked_duration("timeout", timeout)) as connection:
        with suppress(NoOwner):
            await connection.greet()
        scope = connection.greeting.scope if connection.greeting else None
        yield Supervisor(RemoteBackend(connection, state, scope))


def check_is_no_child() -> None:
    if INSIDE_CHILD.get() or is_marked():
        raise Forbidden("a sub-agent, or a process that one started, can't connect to a supervisor")


def real_folder(state_dir: str | os.PathLike[str] | None) -> Path | None:
    return None if state_dir is None else Path(os.path.realpath(user_path(state_dir)))


def _place(
    url: str | None,
    token: str | None,
    state_dir: str | os.PathLike[str] | None,
    database: str | None,
    namespace: str,
) -> Place:
    if (url is None) == (state_dir is None and database is None):
        raise ConfigError("connect needs a server's url, or else a state_dir or a database")
    if database is None and namespace != DEFAULT_NAMESPACE:
        raise ConfigError("namespace: it needs a database")
    if url is None:
        if token is not None:  # ignoring a tenant's would give it every tenant's runs
            raise ConfigError("token: it needs a url. Whoever has the store is the operator")
        return Place(state_dir=real_folder(state_dir), database=database, namespace=namespace)
    if not (isinstance(url, str) and url.lower().startswith(("http://", "https://"))):
        raise ConfigError("url: it must start with http:// or https://; a folder is state_dir")
    token = (os.environ.get("SUBAGENTS_TOKEN", "") if token is None else token).strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigError("token: give the server's, or set SUBAGENTS_TOKEN")
    return Place(url, token)

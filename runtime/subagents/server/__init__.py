"""A supervisor over HTTP: the session tools, MCP, events, metrics and the dashboard."""

from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import trio

from subagents.errors import SubagentsError, missing_extra
from subagents.runloop import import_off_loop
from subagents.server.address import DEFAULT_PORT, Address

if TYPE_CHECKING:  # a command that only looks for a server needs no runtime
    from subagents.client.handles.supervisor import Supervisor

__all__ = ["Address", "serve"]


async def serve(
    supervisor: "Supervisor | Any",
    *,
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    token: str | None = None,
    task_status: trio.TaskStatus[Address] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve a supervisor over HTTP, until cancelled or until the supervisor closes.

    Cancelling closes every connection at once, and leaves the runs alone.

    Args:
        supervisor: A trio or an asyncio `Supervisor`. Under asyncio, make this call a task.
        host, port: Where to listen. Port 0 takes any free one.
        token: The operator's bearer token. By default it is the first there is of the variable
            `SUBAGENTS_TOKEN`, `server.token` in the config, and a generated one, which a state
            directory keeps.
        task_status: Its `started` method is given the `Address`, which `nursery.start` returns.
            Under asyncio, pass any object with that method.

    Raises `ConfigError` for an unusable token or address, `StoreError` if the state directory can't
    be written, and `SubagentsError` without the `server` extra.
    """
    if not hasattr(supervisor, "_backend"):
        await _serve_from_asyncio(supervisor, host, port, token, task_status)
        return
    try:
        await import_off_loop("subagents.server.http.app")
    except ModuleNotFoundError:
        raise SubagentsError(missing_extra("The server", "server")) from None
    from subagents.server.http.app import run

    await run(supervisor, host, port, token, task_status)


async def _serve_from_asyncio(
    handle: Any, host: str, port: int, token: str | None, task_status: trio.TaskStatus[Address]
) -> None:
    """The server runs on the supervisor's own thread."""
    import asyncio

    call_soon = asyncio.get_running_loop().call_soon_threadsafe
    status: Any = SimpleNamespace(started=lambda address: call_soon(task_status.started, address))
    await handle._thread.call(
        partial(serve, handle._inner, host=host, port=port, token=token, task_status=status)
    )

"""`open_supervisor` and `connect`, for asyncio."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from subagents.aio.handles import Supervisor
from subagents.aio.host_loop import HostChannel, HostLoop, HostModel
from subagents.aio.job import on_host_loop
from subagents.aio.trio_thread import TrioThread
from subagents.channels.protocol import Channel
from subagents.child.function import JobFunction, checked_functions
from subagents.child.hooks import ApprovalRequest, AroundModel, AroundTool
from subagents.client import lifespan, remote_supervisor
from subagents.client.backends.storage import DEFAULT_NAMESPACE
from subagents.client.host_code import check_host_code
from subagents.config.loading import ConfigSource
from subagents.models.protocol import Model
from subagents.supervisor.host import Credentials, VerifierFunction
from subagents.supervisor.outbox import Sink
from subagents.tools.decorator import tool
from subagents.tools.tool import Tool


@asynccontextmanager
async def open_supervisor(
    config: ConfigSource = None,
    *,
    state_dir: str | os.PathLike[str] | None = None,
    tools: Iterable[Tool | Callable[..., Any]] = (),
    models: Mapping[str, Model] | None = None,
    on_announce: Sink | None = None,
    approve: Callable[[ApprovalRequest], Awaitable[bool | str] | bool | str] | None = None,
    channels: Mapping[str, Channel] | None = None,
    tracer_provider: object = None,
    runtimes: Mapping[str, JobFunction] | None = None,
    credentials: Credentials | None = None,
    database: str | None = None,
    namespace: str = DEFAULT_NAMESPACE,
    standby: bool = False,
    shared: bool = False,
    around_tool: AroundTool | None = None,
    around_model: AroundModel | None = None,
    verifiers: Mapping[str, VerifierFunction] | None = None,
) -> AsyncIterator[Supervisor]:
    """`subagents.open_supervisor` for an asyncio host, with the same arguments and errors.

    Async tools, `models`, `on_announce`, `approve`, `channels`, `runtimes`, `credentials`, hooks
    and verifiers run on the caller's loop, where a kill or a timeout cancels them; a plain verifier
    or `credentials` function runs in a thread.

    Cancelling the block stops the runs, to resume later.

    A handle's method is either cancelled, as its docstring describes, or returns its result: a
    cancellation that comes too late to stop it arrives at the task's next `await`.

    A tool sees none of the host's context variables, and neither it nor a task that it starts can
    spawn. Whatever it raises, even `SystemExit`, is an error result. A `Tool` made without `@tool`
    runs on the caller's loop only if it has `any_loop`. A task that hasn't ended five seconds after
    its cancellation is cancelled again and abandoned.
    """
    arguments = dict(locals())
    check_host_code(arguments)
    thread = TrioThread()
    manager = lifespan.open_supervisor(**bridged(HostLoop(), thread, arguments))
    async with thread.enter(manager) as supervisor:
        yield Supervisor(thread, supervisor)


@asynccontextmanager
async def connect(
    url: str | None = None,
    *,
    token: str | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    database: str | None = None,
    namespace: str = DEFAULT_NAMESPACE,
    timeout: float = remote_supervisor.TIMEOUT_SECONDS,
) -> AsyncIterator[Supervisor]:
    """`subagents.connect` for asyncio, with the same arguments and errors."""
    manager = remote_supervisor.connect(**locals())
    thread = TrioThread()
    async with thread.enter(manager) as supervisor:
        yield Supervisor(thread, supervisor)


def bridged(host: HostLoop, thread: TrioThread, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments of `open_supervisor`, with the host's code in them made to run on its loop."""

    def each(wrap: Callable[[Any], Any]) -> Callable[[Mapping[str, Any]], Any]:
        return lambda named: {name: wrap(own) for name, own in named.items()}

    def tools(given: Iterable[Any]) -> list[Tool]:
        made = dict.fromkeys(own if isinstance(own, Tool) else tool(own) for own in given)
        return list(map(host.tool, made))

    wrappers: dict[str, Callable[[Any], Any]] = {
        "tools": tools,
        # What is not a model goes through as it is, to be refused by name.
        "models": each(lambda own: HostModel(host, own) if hasattr(own, "complete") else own),
        "on_announce": lambda sink: partial(host.call, sink),
        "approve": lambda hook: partial(host.call, hook),
        "channels": each(partial(HostChannel, host)),
        "runtimes": lambda own: each(partial(on_host_loop, host, thread))(checked_functions(own)),
        "credentials": host.unless_plain,
        "around_tool": partial(host.around, thread),
        "around_model": partial(host.around, thread),
        "verifiers": each(host.unless_plain),
    }
    return {
        name: wrappers[name](value) if name in wrappers else value
        for name, value in arguments.items()
        if value is not None
    }

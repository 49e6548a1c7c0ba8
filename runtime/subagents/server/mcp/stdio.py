"""MCP on this process's standard input and output."""

from typing import Any, Self, cast
from weakref import WeakValueDictionary

import trio
from mcp.server.stdio import stdio_server

from subagents.client.handles.requester import Requester
from subagents.runloop import open_plain_nursery
from subagents.server.mcp.courier import Listener
from subagents.server.mcp.handshake import Pipes
from subagents.server.mcp.task_methods import Context
from subagents.server.mcp.tools import envelope_of, mcp_server


class _Wire:
    """Replaces the SDK's stdin and stdout, which can't be cancelled or say what was sent."""

    def __init__(self, pipes: Pipes, session: trio.CancelScope) -> None:
        self._pipes, self._session = pipes, session
        self._listeners: WeakValueDictionary[object, Listener] = WeakValueDictionary()

    def listener(self, context: Context) -> Listener:
        self._listeners[context.request_id] = listener = Listener()
        return listener

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        if not (line := await self._pipes.read()):
            raise StopAsyncIteration
        # The SDK stops a call that is still running, but not a reply that is waiting to be written.
        if listener := self._listeners.get(envelope_of(line).cancels):
            listener.left()
        return line

    async def write(self, line: str) -> None:
        try:
            await self._pipes.write(line)
        except BrokenPipeError:
            self._session.cancel()
            return
        sent = envelope_of(line)
        if sent.is_result and (listener := self._listeners.get(sent.id)):
            listener.replied()

    async def flush(self) -> None:
        """`write` has done it."""


async def serve_session(requester: Requester, pipes: Pipes) -> None:
    """Serve until the client closes either pipe."""
    async with open_plain_nursery() as nursery:
        wire = _Wire(pipes, nursery.cancel_scope)
        server = mcp_server(nursery, lambda _: requester, wire.listener)
        async with stdio_server(cast("Any", wire), cast("Any", wire)) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
        nursery.cancel_scope.cancel()

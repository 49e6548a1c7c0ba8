"""MCP on this process's standard input and output."""

import os
from typing import Any, Self, cast
from weakref import WeakValueDictionary

import trio
from mcp.server.stdio import stdio_server

from subagents.api.requester import Requester
from subagents.runloop import open_plain_nursery
from subagents.server.mcp_tools import Context, Listener, envelope_of, mcp_server


class _Wire:
    """In place of the SDK's own files, which can't be cancelled and don't say what was sent."""

    def __init__(self, session: trio.CancelScope) -> None:
        self._session = session
        self._listeners: WeakValueDictionary[object, Listener] = WeakValueDictionary()
        # Never closed, as an abandoned thread may still be blocked on either.
        self._input = os.fdopen(os.dup(0), encoding="utf-8", errors="replace", closefd=False)
        self._output = os.dup(1)
        os.dup2(2, 1)  # a stray print must not reach the client

    def listener(self, context: Context) -> Listener:
        self._listeners[context.request_id] = listener = Listener()
        return listener

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        if not (
            line := await trio.to_thread.run_sync(self._input.readline, abandon_on_cancel=True)
        ):
            raise StopAsyncIteration
        # The SDK stops a call that is still running, but not a reply that is waiting to be written.
        if listener := self._listeners.get(envelope_of(line).cancels):
            listener.left()
        return line

    async def write(self, line: str) -> None:
        try:
            await trio.to_thread.run_sync(self._write, line, abandon_on_cancel=True)
        except BrokenPipeError:
            self._session.cancel()
            return
        sent = envelope_of(line)
        if sent.is_result and (listener := self._listeners.get(sent.id)):
            listener.replied()

    async def flush(self) -> None:
        """`write` has done it."""

    def _write(self, line: str) -> None:
        # A lasting buffer would keep what a broken pipe refused, and fail again at exit.
        with open(self._output, "w", encoding="utf-8", closefd=False) as output:
            output.write(line)


async def serve_stdio(requester: Requester) -> None:
    """Serve until the client closes either pipe. This takes over standard output for good."""
    async with open_plain_nursery() as nursery:
        wire = _Wire(nursery.cancel_scope)
        server = mcp_server(nursery, lambda _: requester, wire.listener)
        async with stdio_server(cast("Any", wire), cast("Any", wire)) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
        nursery.cancel_scope.cancel()

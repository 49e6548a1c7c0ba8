"""MCP on this process's standard input and output."""

import os
from typing import Any, Self, cast
from weakref import WeakValueDictionary

import msgspec
import trio
from mcp.server.stdio import stdio_server

from subagents.api.requester import Requester
from subagents.runloop import open_plain_nursery
from subagents.server.mcp_tools import Context, mcp_server


class _Sent(msgspec.Struct):
    id: int | str | None = None
    result: msgspec.Raw = msgspec.Raw()


class _Wire:
    """In place of the SDK's own files, which can't be cancelled and don't say what was sent."""

    def __init__(self, session: trio.CancelScope) -> None:
        self._session = session
        self._receipts: WeakValueDictionary[object, trio.Event] = WeakValueDictionary()
        # Never closed, as an abandoned thread may still be blocked on either.
        self._input = os.fdopen(os.dup(0), encoding="utf-8", errors="replace", closefd=False)
        self._output = os.dup(1)
        os.dup2(2, 1)  # a stray print must not reach the client

    def receipt(self, context: Context) -> trio.Event:
        self._receipts[context.request_id] = receipt = trio.Event()
        return receipt

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        if line := await trio.to_thread.run_sync(self._input.readline, abandon_on_cancel=True):
            return line
        raise StopAsyncIteration

    async def write(self, line: str) -> None:
        try:
            await trio.to_thread.run_sync(self._write, line, abandon_on_cancel=True)
        except BrokenPipeError:
            self._session.cancel()
            return
        sent = msgspec.json.decode(line, type=_Sent)
        if sent.result and (receipt := self._receipts.get(sent.id)) is not None:
            receipt.set()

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
        server = mcp_server(nursery, lambda _: requester, wire.receipt)
        async with stdio_server(cast("Any", wire), cast("Any", wire)) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
        nursery.cancel_scope.cancel()

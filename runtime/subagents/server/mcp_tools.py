"""The session tools as an MCP server, on whose replies the pending announces ride along."""

import logging
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import trio
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server

from subagents.api.requester import Requester
from subagents.domain.announce import Announce
from subagents.errors import SubagentsError
from subagents.session_tools.handover import HANDOVER, Handover

Context = ServerRequestContext[Any, Any]

LONGEST_WAIT_SECONDS = 50  # clients give up on a call at 60

_MAX_ANNOUNCES = 20
_ANNOUNCE_CHARS = 24_000
_SENDING_SECONDS = 5
_INSTRUCTIONS = (
    "Sub-agents work in the background. When one ends, its result arrives under `announces` in "
    "your next reply from any of these tools. Nothing arrives while you make no call, so if you "
    'need the results before you answer, call `subagents` with action "wait".'
)

log = logging.getLogger("subagents.server")


class _Params(msgspec.Struct, rename="camel"):
    request_id: int | str | None = None


class Envelope(msgspec.Struct):
    """The little of a JSON-RPC message that is needed to match a cancel with its call."""

    id: int | str | None = None
    method: str = ""
    params: _Params | None = None

    @property
    def cancels(self) -> int | str | None:
        is_cancel = self.method == "notifications/cancelled"
        return self.params.request_id if is_cancel and self.params else None


def envelope_of(message: bytes | str) -> Envelope:
    """An empty one for a malformed message, which the SDK will answer."""
    try:
        return msgspec.json.decode(message, type=Envelope)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Envelope()


class Listener:
    """The client's end of one call. The transport says whichever happens first to it."""

    def __init__(self) -> None:
        self.has_reply = False
        self.is_over = trio.Event()
        self.scope = trio.CancelScope()

    def replied(self) -> None:
        self.has_reply = self.has_reply or not self.is_over.is_set()
        self.is_over.set()

    def left(self) -> None:
        self.scope.cancel()
        self.is_over.set()


class _Courier:
    """Acknowledges what one requester's replies carry once they are sent, and repeats nothing.

    Of calls that overlap, only the last to finish carries announces, since another may be a wait
    that returns the same results. No call starts until the replies before it are settled.
    """

    def __init__(self, requester: Requester, nursery: trio.Nursery) -> None:
        self._requester, self._nursery = requester, nursery
        self._calls = 0
        self._unsettled: list[trio.Event] = []

    async def call(self, name: str, arguments: Any, listener: Listener) -> dict[str, Any]:
        handover = Handover(trio.current_time() + LONGEST_WAIT_SECONDS)
        await self._until_settled()
        self._calls += 1
        token = HANDOVER.set(handover)
        try:
            reply = await self._requester.call_tool(name, arguments)
        except BaseException:
            handover.release()
            raise
        finally:
            HANDOVER.reset(token)
            self._calls -= 1
        self._unsettled.append(settled := trio.Event())
        try:
            if not self._calls:
                await self._add_announces(reply, handover)
        except BaseException:
            handover.taken.clear()
            raise
        finally:
            self._nursery.start_soon(self._settle, handover, listener, settled)
        return reply

    async def _until_settled(self) -> None:
        while self._unsettled:
            await self._unsettled[0].wait()

    async def _add_announces(self, reply: dict[str, Any], handover: Handover) -> None:
        try:
            pending = await self._requester.announcements(limit=_MAX_ANNOUNCES + 1)
        except SubagentsError as error:
            log.warning("announces can't be read, and stay pending: %s", error)
            return
        if carried := _that_fit(pending):
            reply["announces"] = [{"id": a.id, "text": a.text} for a in carried]
            handover.taken += [announce.id for announce in carried]
        if len(carried) < len(pending):
            reply["moreAnnounces"] = "More are pending. They come with your next call."

    async def _settle(self, handover: Handover, listener: Listener, settled: trio.Event) -> None:
        try:
            if handover.taken:
                with trio.move_on_after(_SENDING_SECONDS):
                    await listener.is_over.wait()
        finally:
            # Also when cancelled: a client may leave as soon as it has read the reply.
            if handover.taken and listener.has_reply:
                with trio.move_on_after(_SENDING_SECONDS, shield=True), suppress(SubagentsError):
                    await self._requester.acknowledge(*handover.taken)
            handover.release()
            self._unsettled.remove(settled)
            settled.set()


def _that_fit(pending: list[Announce]) -> list[Announce]:
    """The oldest, and as many after it as there is room for."""
    sizes = accumulate(len(announce.text) for announce in pending[:_MAX_ANNOUNCES])
    return pending[: max(1, sum(size <= _ANNOUNCE_CHARS for size in sizes))]


def mcp_server(
    nursery: trio.Nursery,
    requester_of: Callable[[Context], Requester],
    listener_of: Callable[[Context], Listener],
) -> Server[Any]:
    """The transport keeps each request's `Listener` up to date."""
    couriers: WeakValueDictionary[str, _Courier] = WeakValueDictionary()

    async def list_tools(context: Context, _: object) -> types.ListToolsResult:
        schemas = requester_of(context).tool_schemas("mcp")
        return types.ListToolsResult(tools=[types.Tool.model_validate(s) for s in schemas])

    async def call_tool(
        context: Context, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        requester = requester_of(context)
        courier = couriers.setdefault(requester.key, _Courier(requester, nursery))
        listener = listener_of(context)
        reply: dict[str, Any] = {"status": "error", "error": "the client cancelled this call"}
        with listener.scope:
            reply = await courier.call(call.name, call.arguments, listener)
        # One object says it all, as some clients show a model only one of these two.
        return types.CallToolResult(
            content=[types.TextContent(text=msgspec.json.encode(reply).decode())],
            structured_content=reply,
            is_error=reply.get("status") in ("error", "forbidden"),
        )

    return Server(
        "subagents",
        version=version("trio-subagents"),
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )

"""Runs a client's tool calls, and acknowledges the announces in a reply once it has been sent."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import trio
from mcp import types

from subagents.client.handles.requester import Requester
from subagents.client.requests import CallTool, EndHandover, Handover, ToolAnswer
from subagents.client.session_tools.arguments import as_object
from subagents.client.session_tools.schemas import TOOLS, SubagentsCall, ToolReply
from subagents.errors import SubagentsError
from subagents.runloop import new_id
from subagents.server.mcp.pages import MAX_ANNOUNCES, Carried, add_announces, fit_reply

# Says, by its id, whether an announce must stay out of a reply.
IsReserved = Callable[[str], bool]

_SENDING_SECONDS = 5

log = logging.getLogger("subagents.server")


class Listener:
    """The client's end of one call. The transport calls `replied` or `left`; the first counts."""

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


class Courier:
    """Acknowledges what one requester's replies carry once they are sent, and repeats nothing.

    Of calls that overlap, only the last to finish carries announces, since another may be a wait
    that returns the same results. No call starts until the replies before it are settled.

    `offsets` has how much was sent of each announce that goes in parts. Couriers share it.
    """

    def __init__(
        self, requester: Requester, nursery: trio.Nursery, offsets: dict[str, int]
    ) -> None:
        self.requester, self._nursery, self._offsets = requester, nursery, offsets
        self._backend = requester._backend
        self.limit = requester._backend.config.document.server.max_mcp_reply_bytes
        self._calls = 0
        self._unsettled: list[trio.Event] = []

    async def call(
        self,
        name: str,
        arguments: Any,
        listener: Listener,
        seconds: float,
        is_reserved: IsReserved = lambda _: False,
    ) -> ToolReply:
        """The tool's reply, with the announces that fit. A wait takes at most `seconds`."""
        handover_id = new_id()
        try:
            answer = await self._run(name, arguments, handover_id, seconds)
        except BaseException:
            self._backend.call_now(EndHandover(handover_id))
            raise
        return await self.send(answer, listener, is_reserved, handover_id)

    async def call_without_acknowledging(self, name: str, arguments: Any) -> ToolAnswer:
        """Run a tool without waiting, and acknowledge nothing, as its reply may not be sent."""
        handover_id = new_id()
        try:
            return await self._run(name, arguments, handover_id, 0)
        finally:
            self._backend.call_now(EndHandover(handover_id))

    async def send(
        self,
        answer: ToolAnswer,
        listener: Listener,
        is_reserved: IsReserved | None,
        handover_id: str | None = None,
    ) -> ToolReply:
        """Make an answer the listener's reply. With `is_reserved` None, it gets no announces."""
        self._unsettled.append(settled := trio.Event())
        carried = Carried([], {})
        try:
            if is_reserved and not self._calls:
                carried = await self._add_announces(answer.reply, is_reserved)
            carried.ids.extend(answer.taken)
        finally:
            self._nursery.start_soon(self._settle, handover_id, carried, listener, settled)
        return answer.reply

    async def _run(self, name: str, arguments: Any, handover_id: str, seconds: float) -> ToolAnswer:
        deadline = trio.current_time() + seconds
        while self._unsettled:
            await self._unsettled[0].wait()
        handover = Handover(handover_id, max(0, deadline - trio.current_time()))
        self._calls += 1
        try:
            call = CallTool(self.requester._caller, name, arguments, handover=handover)
            answer = await self._backend.call(call)
        finally:
            self._calls -= 1
        managing = as_subagents_call(name, arguments)
        offset = managing.offset if managing and managing.action == "result" else 0
        left_out = fit_reply(answer.reply, offset, self.limit)
        return ToolAnswer(answer.reply, [each for each in answer.taken if each not in left_out])

    async def _add_announces(self, reply: ToolReply, is_reserved: IsReserved) -> Carried:
        try:
            pending = await self.requester.announcements(limit=MAX_ANNOUNCES + 1)
        except SubagentsError as error:
            log.warning("announces can't be read, and stay pending: %s", error)
            return Carried([], {})
        pending = [announce for announce in pending if not is_reserved(announce.id)]
        return add_announces(reply, pending, self.limit, self._offsets)

    async def _settle(
        self, handover_id: str | None, carried: Carried, listener: Listener, settled: trio.Event
    ) -> None:
        try:
            if carried.ids or carried.offsets:
                with trio.move_on_after(_SENDING_SECONDS):
                    await listener.is_over.wait()
        finally:
            if listener.has_reply:
                self._offsets.update(carried.offsets)
            # Also when cancelled: a client may leave as soon as it has read the reply.
            if carried.ids and listener.has_reply:
                with trio.move_on_after(_SENDING_SECONDS, shield=True), suppress(SubagentsError):
                    await self.requester.acknowledge(*carried.ids)
            if handover_id:
                self._backend.call_now(EndHandover(handover_id))
            self._unsettled.remove(settled)
            settled.set()


def as_subagents_call(name: str, given: object) -> SubagentsCall | None:
    """None for a call of another tool, or one that will be refused."""
    with suppress(SubagentsError):
        if name.strip().lower() == "subagents":
            call: SubagentsCall = TOOLS["subagents"].parse(as_object(given))
            return call
    return None


def tool_result(reply: ToolReply, *, is_error: bool = False) -> types.CallToolResult:
    """The text and the data are the same, as some clients show a model only one of them."""
    return types.CallToolResult(
        content=[types.TextContent(text=msgspec.json.encode(reply).decode())],
        structured_content=reply,
        is_error=is_error or is_refusal(reply),
    )


def is_refusal(reply: ToolReply) -> bool:
    return reply.get("status") in ("error", "forbidden")

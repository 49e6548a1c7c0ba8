"""JSON replies, refusals and event streams."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from http import HTTPStatus

import msgspec
import trio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from subagents.domain.text import one_line
from subagents.errors import SubagentsError
from subagents.runloop import open_plain_nursery

_KEEP_ALIVE_SECONDS = 15
_ERROR_TYPES = {400: "invalid_request", 413: "too_large"}


def reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    kind = _ERROR_TYPES.get(status) or HTTPStatus(status).name.lower()
    error = {"type": kind, "message": one_line(message, 2000)}
    return reply({"ok": False, "error": error}, status, headers)


def is_refusal(tool_reply: Mapping[str, object]) -> bool:
    """Whether the call was at fault. `sessions_send` also says "error" of a run that failed."""
    return tool_reply.get("status") in ("error", "forbidden") and "runId" not in tool_reply


class Feed:
    """The writing end of an event stream. Sending waits for a slow reader."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._turn = trio.Lock()

    async def send(self, name: str, data: object) -> None:
        await self._write(b"event: %s\ndata: %s\n\n" % (name.encode(), msgspec.json.encode(data)))

    async def keep_alive(self) -> None:
        while True:
            await self._write(b":\n\n")
            await trio.sleep(_KEEP_ALIVE_SECONDS)

    async def _write(self, chunk: bytes) -> None:
        async with self._turn:
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})


class EventStreamResponse(Response):
    """Server-sent events, for as long as `produce` runs."""

    def __init__(self, produce: Callable[[Feed], Awaitable[None]]) -> None:
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        feed = Feed(send)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(feed.keep_alive)
            with suppress(SubagentsError):  # a client that comes back is told why
                await self._produce(feed)
            nursery.cancel_scope.cancel()
        await send({"type": "http.response.body"})

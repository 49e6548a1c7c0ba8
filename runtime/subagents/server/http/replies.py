"""Routes and their replies, as HTTP."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec
import trio
from starlette import routing
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from subagents.errors import SubagentsError
from subagents.runloop import open_plain_nursery
from subagents.server.routes.route import Download, FeedEvent, Route, Stream, Text, refusal_body

_KEEP_ALIVE_SECONDS = 15


def over_http(route: Route) -> routing.Route:
    async def endpoint(request: Request) -> Response:
        ids, query = request.path_params.values(), dict(request.query_params)
        if route.resumes and (last_id := request.headers.get("last-event-id")):
            query["lastEventId"] = last_id
        reply = await route.call(ids, query, await request.body())
        if isinstance(reply, Stream):
            return _EventStreamResponse(reply)
        if isinstance(reply, Download):
            return _DownloadResponse(reply)
        if isinstance(reply, Text):
            return Response(reply.content, media_type=reply.media_type)
        return _json(reply)

    return routing.Route(route.path, endpoint, methods=[route.method])


def refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return _json(refusal_body(status, message), status, headers)


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def _framed(event: FeedEvent) -> bytes:
    return b"id: %s\nevent: %s\ndata: %s\n\n" % (event.id.encode(), event.name.encode(), event.data)


class _DownloadResponse(Response):
    def __init__(self, download: Download) -> None:
        self._download = download

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        part = await self._download.read()
        headers = [(b"content-type", self._download.media_type.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        # After a failure the reply gets no last chunk, so no client takes it for the whole.
        with suppress(SubagentsError):
            while part:
                await send({"type": "http.response.body", "body": part, "more_body": True})
                part = await self._download.read()
            await send({"type": "http.response.body", "body": b""})


class _ServerSentEvents:
    """A `Feed`. The reply's headers go with its first write."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._turn = trio.Lock()
        self._has_begun = False

    async def send(self, *events: FeedEvent) -> None:
        await self.write(b"".join(map(_framed, events)))

    async def keep_alive(self) -> None:
        while True:
            await self.write(b":\n\n")
            await trio.sleep(_KEEP_ALIVE_SECONDS)

    async def write(self, chunk: bytes, more: bool = True) -> None:
        async with self._turn:
            if not self._has_begun:
                self._has_begun = True
                headers = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": chunk, "more_body": more})


class _EventStreamResponse(Response):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        feed = _ServerSentEvents(send)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(feed.keep_alive)
            with suppress(SubagentsError):  # the client gets the error when it reconnects
                await self._stream.produce(feed)
            await feed.write(b"", more=False)
            nursery.cancel_scope.cancel()

"""MCP over streamable HTTP, with no sessions of its own: the URL names the requester."""

from typing import Any

import trio
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from subagents.api.supervisor import Supervisor
from subagents.server.mcp_tools import Context, mcp_server

# Not `main`, or replies would carry off the announces of the command line and of HTTP clients.
_DEFAULT_KEY = "mcp"


class McpEndpoint:
    """An ASGI app, usable inside `async with endpoint.manager.run()`."""

    def __init__(self, supervisor: Supervisor, nursery: trio.Nursery, max_bytes: int) -> None:
        self._supervisor = supervisor
        server = mcp_server(nursery, lambda c: _state(c).requester, lambda c: _state(c).sent)
        self.manager = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=max_bytes
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        key = request.query_params.get("sessionKey", _DEFAULT_KEY)
        request.state.requester, request.state.sent = self._supervisor.requester(key), trio.Event()

        async def send_and_confirm(message: Message) -> None:
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                request.state.sent.set()

        await self.manager.handle_request(scope, receive, send_and_confirm)


def _state(context: Context) -> Any:
    assert context.request is not None
    return context.request.state

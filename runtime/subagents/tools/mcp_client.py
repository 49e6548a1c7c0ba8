"""One connection to an MCP server, through the official SDK, which is slow to import."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

import anyio
import httpx2
import trio
from mcp import Client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import exceptions
from pydantic import ValidationError

from subagents.config.schema import McpServer
from subagents.errors import SubagentsError, ToolError
from subagents.runloop import open_plain_nursery
from subagents.tools.mcp_instance import ListedTool
from subagents.tools.mcp_process import open_process_streams
from subagents.tools.mcp_results import as_text, output_of
from subagents.tools.processes import Output
from subagents.tools.threads import in_thread
from subagents.tools.tool import ToolOutput
from subagents.tools.web import tls_context

_RESULT_KEYS = {"content", "structuredContent", "isError", "toolResult"}
_RESUBSCRIBE_SECONDS = 5


class Connection:
    """A session with a server. `tools_changed` is whether its last listing is out of date."""

    def __init__(self, client: Client, settings: McpServer, on_lost: Callable[[], None]) -> None:
        self.tools_changed = False
        self._client = client
        self._seconds = settings.request_timeout_ms / 1000
        self._on_lost = on_lost

    async def list_tools(self) -> list[ListedTool]:
        self.tools_changed = False
        page = await self._client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await self._client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        return [
            ListedTool(
                tool.name,
                tool.description or "",
                tool.input_schema,
                read_only=bool(tool.annotations and tool.annotations.read_only_hint),
                idempotent=bool(tool.annotations and tool.annotations.idempotent_hint),
            )
            for tool in tools
        ]

    async def subscribe(self, task_status: trio.TaskStatus[None]) -> None:
        """Since protocol 2026-07-28, a server reports changes only to a client that has asked."""
        tools = self._client.server_capabilities.tools
        started = False
        while tools and tools.list_changed and self._client.protocol_version >= "2026-07-28":
            with suppress(Exception):  # a server that can't report changes can still be called
                async with self._client.listen(tools_list_changed=True) as changes:
                    if started:
                        self.tools_changed = True  # what was reported meanwhile isn't repeated
                    else:
                        started = True
                        task_status.started()
                    async for _ in changes:
                        self.tools_changed = True
            if not started:
                break
            await trio.sleep(_RESUBSCRIBE_SECONDS)
        if not started:
            task_status.started()

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolOutput | None:
        """None means that the server has forgotten this session, and so didn't run the call.

        Raises `ToolError`. Cancelling tells the server to stop.
        """
        try:
            result = await self._client.call_tool(name, arguments, self._seconds)
        except exceptions.SessionNotFoundError:
            self._on_lost()
            return None
        except exceptions.ConnectionClosedError:
            raise ToolError(
                "The connection to the MCP server was lost, so this call's outcome is unknown. "
                "The next call reconnects."
            ) from None
        except exceptions.RequestTimeoutError:
            problem = f"The MCP server didn't answer in {self._seconds:g} s (requestTimeoutMs)."
            raise ToolError(problem) from None
        except exceptions.MCPError as error:
            details = "" if error.error.data is None else f" {as_text(error.error.data)}"
            raise ToolError(f"The MCP server refused the call: {error}{details}") from None
        except ValidationError:
            return ToolOutput("")  # it ran, and its result has no content of any kind
        return output_of(result.structured_content or {})


@asynccontextmanager
async def connect(
    settings: McpServer, stderr: Output, on_lost: Callable[[], None]
) -> AsyncIterator[Connection]:
    """Start or reach a server. `on_lost` is called once the connection is of no more use."""
    async with _transport(settings, stderr) as (incoming, outgoing):
        sender, receiver = anyio.create_memory_object_stream[Any](0)
        client = Client(nullcontext((receiver, outgoing)), cache=None, validate_tool_results=False)
        connection = Connection(client, settings, on_lost)

        # The SDK has no word for a server that dies while idle, so watch its messages go by.
        async def relay() -> None:
            with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for item in incoming:
                    match getattr(item, "message", None):
                        case types.JSONRPCResponse() as response:
                            response.result = _acceptable(response.result)
                        case types.JSONRPCNotification(method="notifications/tools/list_changed"):
                            # Seen here, it is known before the result of the call that caused it.
                            connection.tools_changed = True
                    await sender.send(item)
                on_lost()

        with sender, receiver:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(relay)
                async with client, open_plain_nursery() as subscription:
                    await subscription.start(connection.subscribe)
                    yield connection
                    subscription.cancel_scope.cancel()
                nursery.cancel_scope.cancel()


def _acceptable(result: dict[str, Any]) -> dict[str, Any]:
    """The SDK refuses a whole result for one flaw in it, so it is given none.

    A call's result passes through as structured content, which may be any object.
    """
    if result.keys() & _RESULT_KEYS:
        return {"content": [], "structuredContent": result, "resultType": "complete"}
    if isinstance(tools := result.get("tools"), list):
        named = [t for t in tools if isinstance(t, dict) and isinstance(t.get("name"), str)]
        return result | {"tools": [_acceptable_tool(tool) for tool in named]}
    return result


def _acceptable_tool(tool: dict[str, Any]) -> dict[str, Any]:
    schema, hints = (
        value if isinstance(value := tool.get(key), dict) else {}
        for key in ("inputSchema", "annotations")
    )
    schema = {"properties": {}, **{k: v for k, v in schema.items() if v is not None}}
    return {
        "name": tool["name"],
        "description": as_text(tool.get("description") or ""),
        "inputSchema": schema | {"type": "object"},
        "annotations": {key: hints.get(key) is True for key in ("readOnlyHint", "idempotentHint")},
    }


@asynccontextmanager
async def _transport(settings: McpServer, stderr: Output) -> AsyncIterator[Any]:
    headers = {name: str(value) for name, value in settings.headers.items()}
    if settings.command:
        async with open_process_streams(settings.command, settings, stderr) as streams:
            yield streams
    elif not settings.url:
        raise SubagentsError("it needs a command or a url")
    elif settings.transport == "sse":
        async with sse_client(settings.url, headers) as streams:
            yield streams
    else:
        tls = await in_thread(tls_context)
        timeout = httpx2.Timeout(30, read=None)
        async with (
            httpx2.AsyncClient(headers=headers, verify=tls, timeout=timeout) as http,
            # One call's network error shouldn't end the session that all children share.
            streamable_http_client(
                settings.url, http_client=http, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

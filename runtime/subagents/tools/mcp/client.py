"""One connection to an MCP server, through the official SDK, which is slow to import."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

import anyio
import attrs
import httpx2
import trio
from mcp import Client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import exceptions
from pydantic import ValidationError

from subagents.config.schema import McpServer
from subagents.domain.text import one_line
from subagents.errors import SubagentsError, ToolError
from subagents.models.transport.network_settings import network_settings
from subagents.runloop import open_plain_nursery
from subagents.tools.mcp.http import HttpxOnCurl
from subagents.tools.mcp.instance import ListedTool
from subagents.tools.mcp.process import open_process_streams
from subagents.tools.mcp.results import as_text, output_of
from subagents.tools.shell.processes import Output
from subagents.tools.tool import ToolOutput, Unanswered

_RESULT_KEYS = {"content", "structuredContent", "isError", "toolResult"}
_RESUBSCRIBE_SECONDS = 5


@attrs.define
class HttpRefusals:
    """Watches a remote server's responses, since the SDK reports no HTTP status.

    `latest` explains the refusal of the last message, if it was refused.
    """

    _is_sse: bool
    _on_lost: Callable[[], None]
    latest: str | None = None

    def note_no_answer(self, cause: str) -> None:
        self.latest = f"it gave no answer: {cause}"

    async def observe(self, response: httpx2.Response) -> None:
        is_message = response.request.method == "POST"
        if is_message or self._is_sse:
            self.latest = _explain_refusal(response)
        if is_message and self._is_sse and response.is_error:
            self._on_lost()  # the SDK sends nothing more, and would leave calls waiting


def _explain_refusal(response: httpx2.Response) -> str | None:
    if (status := response.status_code) not in (401, 403):
        return None
    challenge = response.headers.get("www-authenticate", "")
    answer = f"HTTP {status}" + (f" ({one_line(challenge, 200)})" if challenge else "")
    if status == 403:
        return f"it denies access, with {answer}. Check the rights of the token in its headers"
    if "authorization" in response.request.headers:
        return (
            f"it refused the Authorization in its headers, with {answer}. The key or OAuth token "
            "is wrong or has expired"
        )
    return (
        "it wants a key or an OAuth login. We can't log in, so put a token in its headers, as in "
        f'{{ Authorization: "Bearer ${{TOKEN}}" }}. It answered {answer}'
    )


class Connection:
    """A session with a server. `tools_changed` is whether its last listing is out of date."""

    def __init__(
        self,
        client: Client,
        settings: McpServer,
        on_lost: Callable[[], None],
        refusals: HttpRefusals,
    ) -> None:
        self.tools_changed = False
        self._client = client
        self._url = "" if settings.command else settings.url or ""
        self._seconds = settings.request_timeout_ms / 1000
        self._on_lost, self._refusals = on_lost, refusals

    @property
    def instructions(self) -> str:
        return (self._client.instructions or "").strip()

    async def list_tools(self) -> list[ListedTool]:
        self.tools_changed = False
        page = await self._client.list_tools()
        tools = {tool.name: tool for tool in page.tools}
        # An empty cursor is valid, but some servers mean the end by it. They then start over, or
        # refuse it.
        followed = set()
        while (cursor := page.next_cursor) is not None and cursor not in followed:
            followed.add(cursor)
            try:
                page = await self._client.list_tools(cursor=cursor)
            except exceptions.MCPError as error:
                if cursor or isinstance(error, exceptions.ConnectionClosedError):
                    raise
                break
            tools |= {tool.name: tool for tool in page.tools}
        return [
            ListedTool(
                tool.name,
                tool.description or "",
                tool.input_schema,
                read_only=bool(tool.annotations and tool.annotations.read_only_hint),
                idempotent=bool(tool.annotations and tool.annotations.idempotent_hint),
            )
            for tool in tools.values()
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
            why = network_settings(self._url).via
            why += f" ({self._refusals.latest})" if self._refusals.latest else ""
            return Unanswered(
                f"The connection to the MCP server was lost{why}, so this call's outcome is "
                "unknown. The next call reconnects."
            )
        except exceptions.RequestTimeoutError:
            problem = f"The MCP server didn't answer in {self._seconds:g} s (requestTimeoutMs)."
            return Unanswered(f"{problem} This call's outcome is unknown.")
        except exceptions.MCPError as error:
            details = "" if error.error.data is None else f" {as_text(error.error.data)}"
            why = self._refusals.latest or f"{error}{details}"
            raise ToolError(f"The MCP server refused the call: {why}") from None
        except ValidationError:
            return ToolOutput("")  # it ran, and its result has no content of any kind
        return await output_of(result.structured_content or {})


@asynccontextmanager
async def connect(
    settings: McpServer, stderr: Output, on_lost: Callable[[], None]
) -> AsyncIterator[Connection]:
    """Start or reach a server. `on_lost` is called once the connection is of no more use."""
    refusals = HttpRefusals(settings.transport == "sse", on_lost)
    try:
        async with _open_session(settings, stderr, on_lost, refusals) as connection:
            yield connection
    except Exception:
        if refusals.latest:
            raise SubagentsError(refusals.latest) from None
        raise


@asynccontextmanager
async def _open_session(
    settings: McpServer, stderr: Output, on_lost: Callable[[], None], refusals: HttpRefusals
) -> AsyncIterator[Connection]:
    async with _transport(settings, stderr, refusals) as (incoming, outgoing):
        sender, receiver = anyio.create_memory_object_stream[Any](0)
        client = Client(nullcontext((receiver, outgoing)), cache=None, validate_tool_results=False)
        connection = Connection(client, settings, on_lost, refusals)

        # The SDK doesn't report a server that dies while idle, so we relay its messages to see.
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
    """Repair a result, as the SDK refuses all of it for one flaw.

    A call's result passes through as structured content, which may be any object.
    """
    if result.keys() & _RESULT_KEYS:
        return {"content": [], "structuredContent": result, "resultType": "complete"}
    if isinstance(tools := result.get("tools"), list):
        named = [t for t in tools if isinstance(t, dict) and isinstance(t.get("name"), str)]
        return result | {"tools": [_acceptable_tool(tool) for tool in named]}
    if "capabilities" in result:
        result = result | {"capabilities": _without_empty_lists(result["capabilities"])}
    if "instructions" in result:
        return result | {"instructions": as_text(result["instructions"] or "")}
    return result


def _without_empty_lists(value: object) -> object:
    """PHP writes an empty object as `[]`."""
    if isinstance(value, dict):
        return {key: _without_empty_lists(part) for key, part in value.items()}
    return {} if value == [] else value


def _acceptable_tool(tool: dict[str, Any]) -> dict[str, Any]:
    schema, hints = (
        value if isinstance(value := tool.get(key), dict) else {}
        for key in ("inputSchema", "annotations")
    )
    kinds = {"properties": dict, "required": list, "$schema": str}
    schema = {
        key: value
        for key, value in schema.items()
        if value is not None and isinstance(value, kinds.get(key, object))
    }
    if "required" in schema:
        schema["required"] = [name for name in schema["required"] if isinstance(name, str)]
    if "properties" in schema:
        parts = schema["properties"].items()
        schema["properties"] = {name: _acceptable_property(part) for name, part in parts}
    return {
        "name": tool["name"],
        "description": as_text(tool.get("description") or ""),
        "inputSchema": schema | {"type": "object"},
        "annotations": {key: hints.get(key) is True for key in ("readOnlyHint", "idempotentHint")},
    }


def _acceptable_property(schema: object) -> object:
    if isinstance(schema, str):
        return {"type": schema}
    return schema if isinstance(schema, dict | bool) else {}


@asynccontextmanager
async def _transport(
    settings: McpServer, stderr: Output, refusals: HttpRefusals
) -> AsyncIterator[Any]:
    if settings.command:
        async with open_process_streams(settings.command, settings, stderr) as streams:
            yield streams
    elif not settings.url:
        raise SubagentsError("it needs a command or a url")
    elif settings.transport == "sse":
        http = _http_client(settings.url, settings, refusals)
        async with sse_client(settings.url, httpx_client_factory=lambda *_, **__: http) as streams:
            yield streams
    else:
        async with (
            _http_client(settings.url, settings, refusals) as http,
            # One call's network error shouldn't end the session that all children share.
            streamable_http_client(
                settings.url, http_client=http, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams


def _http_client(url: str, settings: McpServer, refusals: HttpRefusals) -> httpx2.AsyncClient:
    # `${NAME:-}` can leave a header empty, or with a space at its end, which HTTP doesn't allow.
    headers = {name: str(value).strip() for name, value in settings.headers.items()}
    return httpx2.AsyncClient(
        headers={name: value for name, value in headers.items() if value},
        transport=HttpxOnCurl(url, refusals.note_no_answer),
        timeout=None,  # a stream may be silent for any length of time
        event_hooks={"response": [refusals.observe]},
    )

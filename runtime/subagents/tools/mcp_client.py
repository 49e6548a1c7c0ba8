"""One connection to an MCP server, through the official SDK, which is slow to import."""

import os
from base64 import b64decode
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, nullcontext, suppress
from typing import Any

import anyio
import httpx2
import msgspec
import trio
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import exceptions

from subagents.config.schema import McpServer
from subagents.domain.attachments import image_type
from subagents.domain.transcript import Image
from subagents.errors import SubagentsError, ToolError
from subagents.runloop import open_plain_nursery
from subagents.tools.files import MAX_IMAGE_BYTES
from subagents.tools.processes import Output
from subagents.tools.threads import in_thread
from subagents.tools.tool import ToolOutput
from subagents.tools.web import tls_context


class Connection:
    def __init__(self, client: Client, settings: McpServer, on_lost: Callable[[], None]) -> None:
        self._client = client
        self._seconds = settings.request_timeout_ms / 1000
        self._on_lost = on_lost

    async def list_tools(self) -> list[types.Tool]:
        page = await self._client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await self._client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        return tools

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
            raise ToolError(f"The MCP server refused the call: {error}") from None
        output = _output_of(result)
        if result.is_error:
            raise ToolError(output.text or "The MCP server reported an error.")
        return output


@asynccontextmanager
async def connect(
    settings: McpServer, stderr: Output, on_lost: Callable[[], None]
) -> AsyncIterator[Connection]:
    """Start or reach a server. `on_lost` is called once the connection is of no more use."""
    async with _transport(settings, stderr) as (incoming, outgoing):
        # The SDK has no word for a server that dies while idle, so watch its messages go by.
        sender, receiver = anyio.create_memory_object_stream[Any](0)

        async def relay() -> None:
            with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    await sender.send(message)
                on_lost()

        with sender, receiver:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(relay)
                async with Client(nullcontext((receiver, outgoing)), cache=None) as client:
                    yield Connection(client, settings, on_lost)
                nursery.cancel_scope.cancel()


@asynccontextmanager
async def _transport(settings: McpServer, stderr: Output) -> AsyncIterator[Any]:
    headers = {name: str(value) for name, value in settings.headers.items()}
    if settings.command:
        async with _stdio(settings.command, settings, stderr) as streams:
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


@asynccontextmanager
async def _stdio(command: str, settings: McpServer, stderr: Output) -> AsyncIterator[Any]:
    parameters = StdioServerParameters(
        command=command,
        args=list(settings.args),
        env={name: _as_text(value) for name, value in settings.env.items()},
        cwd=settings.cwd,
    )
    reading, writing = os.pipe()
    with closing(trio.lowlevel.FdStream(reading)) as stream, os.fdopen(writing, "w") as log:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(stderr.collect, stream)
            async with stdio_client(parameters, log) as streams:
                yield streams
            nursery.cancel_scope.cancel()


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _output_of(result: types.CallToolResult) -> ToolOutput:
    texts: list[str] = []
    images: list[Image] = []
    for block in result.content:
        match block:
            case (
                types.TextContent(text=text)
                | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
            ):
                texts.append(text)
            case types.ResourceLink():
                texts.append(f"[Resource {block.name}: {block.uri}]")
            case types.ImageContent() if len(data := b64decode(block.data)) <= MAX_IMAGE_BYTES and (
                kind := image_type(data)
            ):
                images.append(Image(kind, data))
            case _:
                texts.append(f"[Content of type {block.type} was left out: binary, or too large.]")
    if not texts and result.structured_content is not None:
        texts.append(_as_text(result.structured_content))
    return ToolOutput("\n".join(texts), tuple(images))

"""A real MCP server. Run it with a folder for its notes, and perhaps a socket to serve HTTP on."""

import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

LONG_NAME = "a_name_" + "that_goes_on_" * 6


def make_server(notes):
    server = MCPServer("test", log_level="CRITICAL")

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @server.tool()
    def pid() -> int:
        return os.getpid()

    @server.tool()
    def variable(name: str) -> str:
        return os.environ.get(name, "unset")

    @server.tool()
    def screenshot() -> Image:
        return Image(data=b"\x89PNG\r\n\x1a\n", format="png")

    @server.tool()
    def refuse() -> str:
        raise ToolError("no such page")

    @server.tool()
    def die() -> str:
        os._exit(1)

    @server.tool()
    async def hang() -> str:
        (notes / "hanging").touch()
        try:
            await anyio.sleep_forever()
        finally:
            (notes / "cancelled").touch()

    @server.tool()
    async def unlock(context: Context) -> str:
        server.add_tool(answer_with("unlocked"), name="extra")
        await context.notify_tools_changed()
        return "done"

    for name in ("page.open", "page_open", LONG_NAME):
        server.add_tool(answer_with(name), name=name)
    return server


def answer_with(text):
    return lambda: text


def guard(app, only_sessions):
    """Require a token, and perhaps refuse the sessionless protocol, as older servers do."""

    async def guarded(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        too_new = only_sessions and headers.get(b"mcp-protocol-version", b"") > b"2026"
        has_token = headers.get(b"authorization") == b"Bearer open-sesame"
        if scope["type"] != "http" or (has_token and not too_new):
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 400 if has_token else 401})
        return await send({"type": "http.response.body"})

    return guarded


def fork_for_each_line():
    """Returns in a new process for each line of input, which saves a restart's imports."""
    for _ in sys.stdin:
        if not (pid := os.fork()):
            return
        print(pid, flush=True)
        os.waitpid(pid, 0)
    sys.exit()


def main(folder, transport="stdio", descriptor=None):
    notes = Path(folder)
    if descriptor:
        fork_for_each_line()
    with (notes / "starts").open("a") as starts:
        print(os.getpid(), file=starts)
    server = make_server(notes)
    if transport == "stdio":
        server.run()
    else:
        app = server.sse_app() if transport == "sse" else server.streamable_http_app()
        config = uvicorn.Config(guard(app, transport == "sessions"), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    main(*sys.argv[1:])

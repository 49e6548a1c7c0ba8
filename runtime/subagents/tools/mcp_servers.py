"""A configured MCP server as a source of tools: started on demand, shared, and started again."""

import logging
import math
import re
import zlib
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import attrs
import trio

from subagents.config.settings import Config
from subagents.domain.schemas import ToolSchema
from subagents.domain.text import one_line
from subagents.errors import SubagentsError, ToolError, describe, missing_extra
from subagents.policy.tool_names import matches, server_prefix
from subagents.policy.tools import ToolPolicy, may_match
from subagents.tools.processes import Output
from subagents.tools.threads import in_thread
from subagents.tools.tool import Tool, ToolContext, ToolOutput

if TYPE_CHECKING:
    from mcp import types

    from subagents.tools.mcp_client import Connection

logger = logging.getLogger("subagents.mcp")

RETRY_SECONDS = 30

_MAX_NAME = 64


@attrs.define(eq=False)
class _Life:
    """One start of the server. Once `settled`, it has a connection or a problem."""

    wanted: trio.Event = attrs.Factory(trio.Event)
    settled: trio.Event = attrs.Factory(trio.Event)
    over: trio.Event = attrs.Factory(trio.Event)
    connection: "Connection | None" = None
    problem: str = "it was stopped"


class McpSource:
    """`tools` is None until the server has listed them. `on_listed` is called at each listing."""

    def __init__(self, name: str, config: Config, on_listed: Callable[[], None]) -> None:
        self.name = name
        self.prefix = server_prefix(name)
        self.tools: list[Tool] | None = None
        self._config = config
        self._settings = config.document.mcp.servers[name]
        self._on_listed = on_listed
        self._life = _Life()
        self._failed_at: float | None = None

    def may_serve(self, policy: ToolPolicy) -> bool:
        """False if `policy` rules out the server's tools whatever they are called."""
        prefix = self.prefix.lower()

        needed = [*policy.allowlists]
        needed += [policy.named] if policy.sandboxed else []
        needed += [] if policy.only is None else [policy.only]
        denied = matches(prefix, tuple(pattern for pattern in policy.deny if pattern.endswith("*")))
        return not denied and all(any(may_match(p, prefix) for p in listed) for listed in needed)

    def start(self) -> None:
        """Start the server, unless it has listed its tools or has just failed to."""
        resting = self._failed_at and trio.current_time() < self._failed_at + RETRY_SECONDS
        if self.tools is None and not resting:
            self._life.wanted.set()

    async def wait_first_start(self) -> None:
        """Only the first start is waited for, so that a broken server delays runs once."""
        if self.tools is None and self._failed_at is None:
            await self._life.settled.wait()

    async def serve(self) -> None:
        """Own the server until cancelled. Its failures are logged, never raised."""
        while True:
            life = self._life
            await life.wanted.wait()
            stderr = Output(600)
            try:
                await self._live(life, stderr)
                problem = "it stopped, and will be started again when it is next called"
            except Exception as error:
                problem = describe(error)
            finally:
                self._end(life)
                life.settled.set()
            if said := stderr.text().strip():
                problem += f"; it printed: {said}"
            life.problem = one_line(self._config.redact(problem), 1000)
            if life.connection is None:
                self._failed_at = trio.current_time()
            logger.warning("mcp.servers.%s: %s", self.name, life.problem)

    def _end(self, life: _Life) -> None:
        life.over.set()
        if self._life is life:
            self._life = _Life()

    async def _live(self, life: _Life, stderr: Output) -> None:
        settings = self._settings
        values = (settings.command, settings.url, settings.cwd, *settings.args)
        if unset := self._config.unresolved(
            *values, *settings.env.values(), *settings.headers.values()
        ):
            raise SubagentsError(unset)
        if find_spec("mcp") is None:
            raise SubagentsError(missing_extra("An MCP server", "mcp"))
        await in_thread(import_module, "subagents.tools.mcp_client")
        from subagents.tools.mcp_client import connect

        def on_lost() -> None:
            if life.connection:  # before that, the start itself fails
                self._end(life)

        seconds = settings.connection_timeout_ms / 1000
        with trio.move_on_after(seconds) as starting:
            async with connect(settings, stderr, on_lost) as connection:
                self.tools = self._wrap(await connection.list_tools())
                self._on_listed()
                starting.deadline = math.inf
                life.connection = connection
                life.settled.set()
                await life.over.wait()
        if starting.cancelled_caught:
            raise SubagentsError(f"it didn't start within {seconds:g} s (connectionTimeoutMs)")

    def _wrap(self, listed: "list[types.Tool]") -> list[Tool]:
        wanted = self._settings.tool_filter
        listed = [
            each
            for each in listed
            if matches(each.name, wanted.include or ("*",))
            and not matches(each.name, wanted.exclude)
        ]
        # Where calls change the server's state, as in a browser, reading it has an order too.
        ordered = not all(each.annotations and each.annotations.read_only_hint for each in listed)
        tools: dict[str, Tool] = {}
        for each in sorted(listed, key=lambda each: (_valid(each.name) != each.name, each.name)):
            name = self.prefix + _valid(each.name)
            if len(name) > _MAX_NAME or name in tools:
                name = f"{name[: _MAX_NAME - 9]}_{zlib.crc32(each.name.encode()):08x}"
            hints = each.annotations
            tools[name] = Tool(
                ToolSchema(name, each.description or "", {"properties": {}, **each.input_schema}),
                partial(self._call, each.name),
                idempotent=bool(hints and (hints.read_only_hint or hints.idempotent_hint)),
                ordered=ordered,
                origin="mcp",
            )
        return list(tools.values())

    async def _call(self, name: str, arguments: dict[str, Any], _: ToolContext) -> ToolOutput:
        for _attempt in range(2):
            life = self._life
            life.wanted.set()
            await life.settled.wait()
            if life.connection is None:
                raise ToolError(f'The MCP server "{self.name}" is unavailable: {life.problem}')
            if not life.over.is_set() and (output := await life.connection.call(name, arguments)):
                return output
        raise ToolError(f'The MCP server "{self.name}" keeps losing its session.')


def _valid(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)

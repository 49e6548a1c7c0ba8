"""One running copy of an MCP server: started on demand, started again if lost, and stopped."""

import logging
import math
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import attrs
import trio

from subagents.config.settings import Config
from subagents.domain.text import one_line
from subagents.errors import SubagentsError, ToolError, describe, missing_extra
from subagents.models.transport.network_settings import hide_url, network_settings
from subagents.runloop import import_off_loop
from subagents.tools.shell.processes import Output
from subagents.tools.tool import ToolOutput

if TYPE_CHECKING:
    from subagents.tools.mcp.client import Connection

logger = logging.getLogger("subagents.mcp")

_GOODBYE_SECONDS = 0.5


@attrs.frozen
class ListedTool:
    """A tool as its server describes it."""

    name: str
    description: str
    parameters: dict[str, Any]
    read_only: bool
    idempotent: bool


@attrs.frozen(eq=False)
class Listing:
    """A server's tools and how to use them. It is replaced only by one that differs."""

    tools: tuple[ListedTool, ...]
    instructions: str


@attrs.define(eq=False)
class _Life:
    """One start of the server.

    It is `settled` once it has a connection or has failed, `over` once it is of no more use, and
    `gone` once its processes have ended.
    """

    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    settled: trio.Event = attrs.Factory(trio.Event)
    over: trio.Event = attrs.Factory(trio.Event)
    gone: trio.Event = attrs.Factory(trio.Event)
    connection: "Connection | None" = None
    was_lost: bool = False


class McpInstance:
    """A server's process, or a session with a remote one. Its failures are logged, never raised.

    `problem` and `failed_at` describe the latest start, if that failed. `starts` counts the
    successful ones.
    """

    def __init__(
        self, name: str, config: Config, nursery: trio.Nursery, listing: Listing | None
    ) -> None:
        self.listing = listing
        self.problem: str | None = None
        self.failed_at: float | None = None
        self.starts = 0
        self._name, self._config, self._nursery = name, config, nursery
        self._settings = config.document.mcp.servers[name]
        self._life: _Life | None = None
        self._listing_lock = trio.Lock()

    def start(self) -> _Life:
        if self._life is None or self._life.over.is_set():
            self._life = _Life()
            self._nursery.start_soon(self._serve, self._life)
        return self._life

    async def wait_started(self) -> None:
        """Wait out a start that is under way. Cancelling doesn't stop it."""
        if self._life and not self._life.settled.is_set():
            await self._life.settled.wait()

    async def stop(self) -> None:
        """Return once its processes are gone. Cancelling ends only the wait."""
        if life := self._life:
            life.over.set()
            # A remote server is told that the session has ended, which needs a moment.
            life.scope.relative_deadline = _GOODBYE_SECONDS if life.connection else 0
            await life.gone.wait()

    async def current_listing(self) -> Listing | None:
        """The tools, listed again first if the server has said that they changed.

        Apart from a new start, nothing else changes the list, as each change costs the prompt
        cache.
        """
        connection = self._life and self._life.connection
        if connection and (connection.tools_changed or self._listing_lock.locked()):
            async with self._listing_lock:
                if connection.tools_changed:
                    await self._list_again(connection)
        return self.listing

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolOutput:
        """Raises `ToolError`."""
        for _attempt in range(2):
            life = self.start()
            await life.settled.wait()
            if life.connection is None:
                raise ToolError(f'The MCP server "{self._name}" is unavailable: {self.problem}')
            if not life.was_lost and (output := await life.connection.call(name, arguments)):
                return output
        raise ToolError(f'The MCP server "{self._name}" keeps losing its session.')

    async def _serve(self, life: _Life) -> None:
        stderr, problem = Output(600), None
        try:
            with life.scope:
                await self._connect_and_hold(life, stderr)
        except Exception as error:
            problem = describe(error)
        finally:
            life.over.set()
            if life.was_lost:
                problem = "it stopped, and will be started again when it is next called"
            if problem:
                self._report(life, problem, stderr.text().strip())
            life.settled.set()
            life.gone.set()

    def _report(self, life: _Life, problem: str, printed: str) -> None:
        problem += f"; it printed: {printed}" if printed else ""
        problem = self._shown(problem, 1000)
        if life.connection is None:
            self.problem, self.failed_at = problem, trio.current_time()
        logger.warning("mcp.servers.%s: %s", self._name, problem)

    def _shown(self, problem: str, length: int) -> str:
        """A problem without any secret, and with the proxy that the server is reached through."""
        problem, via = self._config.redact(problem), ""
        if (url := self._settings.url) and not self._settings.command:
            with suppress(ValueError):  # the URL is malformed
                problem = hide_url(problem, url)
                via = network_settings(url).via
        return one_line(problem, length) + via

    async def _connect_and_hold(self, life: _Life, stderr: Output) -> None:
        settings = self._settings
        values = (settings.command, settings.url, settings.cwd, *settings.args)
        if unset := self._config.unresolved(
            *values, *settings.env.values(), *settings.headers.values()
        ):
            raise SubagentsError(unset)
        if find_spec("mcp") is None:
            raise SubagentsError(missing_extra("An MCP server", "mcp"))
        await import_off_loop("subagents.tools.mcp.client")
        from subagents.tools.mcp.client import connect

        def on_lost() -> None:
            # A start that fails is not a loss, and nor is a server that we stop.
            if life.connection and not life.over.is_set():
                life.was_lost = True
                life.over.set()

        seconds = settings.connection_timeout_ms / 1000
        with trio.move_on_after(seconds) as starting:
            async with connect(settings, stderr, on_lost) as connection:
                await self._list(connection)
                starting.deadline = math.inf
                life.connection, self.problem, self.failed_at = connection, None, None
                self.starts += 1
                life.settled.set()
                await life.over.wait()
        if starting.cancelled_caught:
            raise SubagentsError(f"it didn't start within {seconds:g} s (connectionTimeoutMs)")

    async def _list_again(self, connection: "Connection") -> None:
        try:
            with trio.fail_after(self._settings.connection_timeout_ms / 1000):
                await self._list(connection)
        except trio.Cancelled:
            connection.tools_changed = True  # for the next run that asks
            raise
        except Exception as error:
            problem = self._shown(describe(error), 300)
            logger.warning("mcp.servers.%s: its new tools can't be listed: %s", self._name, problem)

    async def _list(self, connection: "Connection") -> None:
        """The order is fixed, so that prompt caches keep hitting."""
        tools = tuple(sorted(await connection.list_tools(), key=lambda tool: tool.name))
        known, instructions = self.listing, connection.instructions
        if known is None or (known.tools, known.instructions) != (tools, instructions):
            self.listing = Listing(tools, instructions)

"""All the tools of one supervisor, and which of them each child is offered."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from subagents.config.settings import Config
from subagents.errors import ConfigError
from subagents.policy.tools import ToolPolicy
from subagents.runloop import import_off_loop, open_plain_nursery, run_blocking
from subagents.tools.seen_files import SeenFiles
from subagents.tools.tool import Tool

if TYPE_CHECKING:
    from subagents.tools.mcp_servers import McpSource

_MAX_OFFERS = 256  # each spawn can bring its own policy


class Toolbox:
    """The built-in tools, the host's and the MCP servers'."""

    def __init__(self, tools: Sequence[Tool], seen_files: SeenFiles) -> None:
        self.seen_files = seen_files
        self._tools = {tool.name: tool for tool in tools}
        self._offers: dict[ToolPolicy, Mapping[str, Tool]] = {}
        self.sources: list[McpSource] = []

    async def add_servers(self, config: Config) -> None:
        """Raises `ConfigError`."""
        await import_off_loop("subagents.tools.mcp_servers")
        from subagents.tools.mcp_servers import McpSource

        self.sources = [
            McpSource(name, config, self._offers.clear)
            for name, server in config.document.mcp.servers.items()
            if server.enabled
        ]
        owners: dict[str, str] = {}
        for source in self.sources:
            if (owner := owners.setdefault(source.prefix.lower(), source.name)) != source.name:
                raise ConfigError(f'mcp.servers: "{owner}" and "{source.name}" are too alike')

    async def offer(self, policy: ToolPolicy) -> Mapping[str, Tool]:
        """The tools that `policy` permits, by name, in a stable order.

        It waits only for an MCP server's first start, which cancelling doesn't stop. A server
        that can't start is left out.
        """
        if (offer := self._offers.get(policy)) is not None:
            return offer
        sources = [source for source in self.sources if source.may_serve(policy)]
        for source in sources:
            source.start()
        for source in sources:
            await source.wait_first_start()
        served = (tool for source in sources for tool in source.tools or ())
        tools = [*self._tools.values(), *(tool for tool in served if tool.name not in self._tools)]
        offer = {
            tool.name: tool for tool in tools if policy.permits(tool.name, tool.origin, self._tools)
        }
        if all(source.tools is not None for source in sources):
            if len(self._offers) >= _MAX_OFFERS:
                self._offers.clear()
            self._offers[policy] = offer
        return offer


@asynccontextmanager
async def open_toolbox(
    config: Config, host_tools: Sequence[Tool], protected: Sequence[str]
) -> AsyncIterator[Toolbox]:
    """Leaving stops the MCP servers. `protected` are real paths that built-in tools can't reach.

    Raises `ConfigError`.
    """
    seen = SeenFiles()
    builtin = await run_blocking(_builtin_tools, config, [Path(path) for path in protected], seen)
    toolbox = Toolbox([*builtin, *host_tools], seen)
    if config.document.mcp.servers:
        await toolbox.add_servers(config)
    async with open_plain_nursery() as nursery:
        for source in toolbox.sources:
            nursery.start_soon(source.serve)
        yield toolbox
        nursery.cancel_scope.cancel()


def _builtin_tools(config: Config, protected: Sequence[Path], seen: SeenFiles) -> list[Tool]:
    """Importing them and working out their schemas would hold up the event loop."""
    from subagents.tools.ask_parent import ASK_PARENT
    from subagents.tools.files import Files
    from subagents.tools.search import Search
    from subagents.tools.shell import Shell
    from subagents.tools.web import Web

    groups = (
        Files(config, protected, seen),
        Search(config, protected),
        Shell(config, protected),
        Web(config),
    )
    return [*(tool for group in groups for tool in group.tools()), ASK_PARENT]

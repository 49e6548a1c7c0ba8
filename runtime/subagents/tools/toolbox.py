"""All the tools of one supervisor, and which of them each child is offered."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from subagents.config.settings import Config
from subagents.core.tool_policy import ToolPolicy
from subagents.tools.files import Files
from subagents.tools.search import Search
from subagents.tools.shell import Shell
from subagents.tools.tool import Tool


class Toolbox:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._offers: dict[ToolPolicy, Mapping[str, Tool]] = {}

    async def offer(self, policy: ToolPolicy) -> Mapping[str, Tool]:
        """The tools that `policy` permits, by name, in a stable order."""
        if (offer := self._offers.get(policy)) is None:
            offer = {n: tool for n, tool in self._tools.items() if policy.permits(n, tool.origin)}
            self._offers[policy] = offer
        return offer


@asynccontextmanager
async def open_toolbox(
    config: Config, host_tools: Sequence[Tool], protected: Sequence[str]
) -> AsyncIterator[Toolbox]:
    """`protected` are the real paths that built-in tools must not reach."""
    paths = [Path(path) for path in protected]
    groups = (Files(config, paths), Search(config, paths), Shell(config, paths))
    yield Toolbox([*(tool for group in groups for tool in group.tools()), *host_tools])

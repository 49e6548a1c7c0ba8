"""What all the children on one machine share."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from subagents.bounded_cache import BoundedCache
from subagents.child.attachments import AttachmentFolders, open_attachment_folders
from subagents.child.hooks import Hooks
from subagents.child.request_parts import RequestParts
from subagents.config.settings import Config
from subagents.domain.schemas import ToolSchema
from subagents.domain.transcript import ToolCall
from subagents.models.backends import Backends, open_backends
from subagents.models.protocol import Model
from subagents.policy.tool_names import ToolOrigin
from subagents.policy.tools import ToolPolicy
from subagents.tools.tool import Tool
from subagents.tools.toolbox import Toolbox, open_toolbox


class GrantedTool(NamedTuple):
    """A session tool that the config can grant. `parse` is as for a `Tool`."""

    schema: ToolSchema
    parse: Callable[[dict[str, Any]], dict[str, Any]]


@attrs.frozen
class ToolSet:
    """The tools that one child may call, and their schemas. Session tools run in the host.

    `approvals` has the tools that may need an approval, each with True or a test of a call.
    `is_repeatable` picks out the calls that may run twice, of tools that aren't `idempotent`.
    """

    tools: Mapping[str, Tool]
    session_tools: Mapping[str, GrantedTool]
    schemas: tuple[ToolSchema, ...]
    approvals: Mapping[str, bool | Callable[[dict[str, Any]], object]] = {}
    is_repeatable: Callable[[ToolCall], bool] | None = None


NO_TOOLS = ToolSet({}, {}, ())
_SESSION: ToolOrigin = "session"


@attrs.frozen
class ResourceSpec:
    """What `ChildResources` are made from, on this machine or another.

    `scratch` holds the attachments of running children. No file tool reaches `protected`.
    """

    config: Config
    tools: Sequence[Tool]
    models: Mapping[str, Model]
    scratch: Path
    protected: Sequence[str]
    session_tools: Sequence[GrantedTool] = ()
    functions: Mapping[str, Callable[[Any], Awaitable[Any]]] = {}
    hooks: Hooks = attrs.Factory(Hooks)


@attrs.define
class ChildResources:
    """The models, tools and folders that children use. `open_resources` makes them."""

    config: Config
    backends: Backends
    toolbox: Toolbox
    attachments: AttachmentFolders
    _session_tools: Sequence[GrantedTool]
    hooks: Hooks
    text_is_watched: bool = False
    request_parts: RequestParts = attrs.field(factory=RequestParts, init=False)
    _tool_sets: BoundedCache[ToolPolicy, ToolSet] = attrs.field(factory=BoundedCache, init=False)

    def reconfigure(self, config: Config) -> None:
        self.config = config
        self.backends.reconfigure(config)
        self.toolbox.reconfigure(config)

    def tool_set(self, policy: ToolPolicy, served: tuple[Tool, ...] = ()) -> ToolSet:
        """`served` are the tools of the MCP servers that the child may call."""
        tools = self.toolbox.offer(policy, served)
        known = self._tool_sets.get(policy)
        if known is None or known.tools is not tools:
            granted = {
                tool.schema.name: tool
                for tool in self._session_tools
                if policy.permits(tool.schema.name, "session")
            }
            schemas = (*(t.schema for t in tools.values()), *(t.schema for t in granted.values()))
            origins = dict.fromkeys(granted, _SESSION) | {n: t.origin for n, t in tools.items()}
            approvals = {name: tool.ask for name, tool in tools.items() if tool.ask} | {
                name: True
                for name, origin in origins.items()
                if policy.asks_before(name, origin, tools)
            }
            if origins.get("process") == "builtin" and "exec" in approvals:
                approvals.setdefault("process", _is_input)  # input can run commands too
            known = self._tool_sets[policy] = ToolSet(tools, granted, schemas, approvals)
        return known


def _is_input(arguments: dict[str, Any]) -> bool:
    return arguments.get("action") == "write"


@asynccontextmanager
async def open_resources(spec: ResourceSpec) -> AsyncIterator[ChildResources]:
    async with (
        open_attachment_folders(spec.scratch) as attachments,
        open_backends(spec.config, spec.models) as backends,
        open_toolbox(spec.config, spec.tools, [*spec.protected, str(spec.scratch)]) as toolbox,
    ):
        yield ChildResources(
            spec.config, backends, toolbox, attachments, spec.session_tools, spec.hooks
        )

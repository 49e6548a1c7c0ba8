"""What all the children on one machine share."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import attrs

from subagents.config.settings import Config
from subagents.domain.schemas import ToolSchema
from subagents.models.backends import Backends, open_backends
from subagents.models.protocol import Model
from subagents.policy.tools import ToolPolicy
from subagents.session_tools.schemas import schema
from subagents.tools.tool import Tool
from subagents.tools.toolbox import Toolbox, open_toolbox


@attrs.frozen
class ToolSet:
    """The tools that a child may call, and their schemas. Session tools run in the supervisor."""

    tools: Mapping[str, Tool]
    session_tools: tuple[str, ...]
    schemas: tuple[ToolSchema, ...]


NO_TOOLS = ToolSet({}, (), ())


@attrs.define
class ChildResources:
    config: Config
    backends: Backends
    toolbox: Toolbox
    scratch: Path
    text_is_watched: bool = False
    _offers: dict[ToolPolicy, ToolSet] = attrs.field(factory=dict, init=False)

    async def offer(self, policy: ToolPolicy) -> ToolSet:
        tools = await self.toolbox.offer(policy)
        offer = self._offers.get(policy)
        if offer is None or offer.tools is not tools:
            granted = tuple(
                name for name in policy.session_tools if policy.permits(name, "session")
            )
            schemas = (*(tool.schema for tool in tools.values()), *map(schema, granted))
            if len(self._offers) > 256:
                self._offers.clear()
            offer = self._offers[policy] = ToolSet(tools, granted, schemas)
        return offer


@attrs.frozen
class ResourceSpec:
    """What a kit is made from, on this machine or another.

    `scratch` holds the attachments of running children. No file tool reaches `protected`.
    """

    config: Config
    tools: Sequence[Tool]
    models: Mapping[str, Model]
    scratch: Path
    protected: Sequence[str]


@asynccontextmanager
async def open_resources(spec: ResourceSpec) -> AsyncIterator[ChildResources]:
    async with (
        open_backends(spec.config, spec.models) as backends,
        open_toolbox(spec.config, spec.tools, [*spec.protected, str(spec.scratch)]) as toolbox,
    ):
        yield ChildResources(spec.config, backends, toolbox, spec.scratch)

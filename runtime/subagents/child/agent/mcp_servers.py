"""The MCP servers of one attempt: which tools they give it now, and what their absence means."""

from subagents.child.link import Link, RunFailed
from subagents.child.resources import ChildResources, ToolSet
from subagents.config.secrets import SHORTEST_REAL_SECRET
from subagents.domain.lifecycle import Reason
from subagents.domain.text import fenced, head_and_tail, one_line
from subagents.domain.transcript import Note, Summary, ToolResult
from subagents.policy.tools import ToolPolicy
from subagents.protocol.child_messages import Start
from subagents.tools.mcp.servers import McpUse, may_serve
from subagents.tools.tool import Tool

_MAX_INSTRUCTION_CHARS = 8000


class AttemptServers:
    """The servers that one attempt may call."""

    def __init__(
        self, start: Start, link: Link, resources: ChildResources, policy: ToolPolicy
    ) -> None:
        self._link, self._resources, self._policy = link, resources, policy
        carried = first.recent if isinstance(first := start.history[0], Summary) else ()
        self._called = {e.name for e in (*carried, *start.history) if isinstance(e, ToolResult)}
        self._sources = [each for each in resources.toolbox.sources if may_serve(each.name, policy)]
        self._tenant = start.spec.tenant
        self._uses: list[McpUse] = []
        self._noted: set[str] = set()

    async def start(self) -> ToolSet:
        """Raises `RunFailed` if a required server can't start."""
        assert self._link.attempt_scope is not None
        for source in self._sources:
            self._uses.append(use := await source.use_by(self._link.attempt_scope, self._tenant))
            use.had_state = any(name.startswith(source.prefix) for name in self._called)
        for source in [source for source in self._sources if source.start()]:
            await source.standing.wait_started()
        for use in self._uses:
            if use.instance.listing is None or use.source.settings.required:
                use.problem = use.instance.problem
        self._report_problems()
        # Drop the servers that aren't up yet, so that this run's tools stay the same.
        self._uses = [use for use in self._uses if use.instance.listing]
        return await self.tool_set(self._policy)

    async def tool_set(self, policy: ToolPolicy) -> ToolSet:
        """The tools for the next model call. Raises `RunFailed` if a required server has failed."""
        self._report_problems()
        served: list[Tool] = []
        for use in self._uses:
            if listing := await use.instance.current_listing():
                served += use.source.tools(listing)
        return self._resources.tool_set(policy, tuple(served))

    def instructions(self, tool_set: ToolSet) -> list[str]:
        """What each server says about using its tools, if the child has any of them."""
        parts = []
        for use in self._uses:
            source, listing = use.source, use.instance.listing
            if not (listing and listing.instructions):
                continue
            if any(tool.name in tool_set.tools for tool in source.tools(listing)):
                text = self._resources.config.redact(listing.instructions, SHORTEST_REAL_SECRET)
                text = fenced(head_and_tail(text, _MAX_INSTRUCTION_CHARS))
                parts.append(f"The server of the {source.prefix}* tools says of them:\n{text}")
        return parts

    def _report_problems(self) -> None:
        for use in self._uses:
            name = use.source.name
            if use.problem is None or name in self._noted:
                continue
            if use.source.settings.required:
                problem = f'the required MCP server "{name}" is unavailable: {use.problem}'
                raise RunFailed(Reason.INTERNAL_ERROR, problem)
            self._noted.add(name)
            problem = one_line(use.problem, 200)
            self._link.record(Note(f'The MCP server "{name}" was unavailable: {problem}'))

"""Making one tool call. Whatever happens, there is a result for the model."""

from functools import lru_cache
from pathlib import Path

from subagents.child.link import Link
from subagents.child.resources import ToolSet
from subagents.config.settings import Config
from subagents.domain.runs import RunSpec
from subagents.domain.text import head_and_tail, one_line, storable
from subagents.domain.transcript import ToolCall, ToolResult, checked, parse_arguments
from subagents.errors import ToolError, describe
from subagents.protocol.child_messages import AskApproval, CallSessionTool, Denied
from subagents.runloop import must_propagate
from subagents.tools.tool import ToolContext, ToolOutput

# Shorter "secrets" are placeholders such as "not-needed", and hiding them would garble files.
_SHORTEST_REAL_SECRET = 16


class Caller:
    __slots__ = ("_attachments", "_config", "_link", "_needs_approval", "_spec", "offer")

    def __init__(
        self,
        spec: RunSpec,
        link: Link,
        config: Config,
        offer: ToolSet,
        attachments: Path | None,
        needs_approval: bool,
    ) -> None:
        self.offer = offer
        self._spec, self._link, self._config = spec, link, config
        self._attachments, self._needs_approval = attachments, needs_approval

    async def call(self, call: ToolCall) -> ToolResult:
        try:
            output = await self._run(call)
            if isinstance(output, str):
                tool = self.offer.tools.get(call.name)
                if tool and tool.origin == "session":  # a page of a result must arrive whole
                    return ToolResult(
                        call.id, call.name, self._config.redact(output, _SHORTEST_REAL_SECRET)
                    )
                return ToolResult(call.id, call.name, self._fit(output))
            return checked(
                ToolResult(call.id, call.name, self._fit(output.text), False, output.images)
            )
        except BaseException as error:
            if must_propagate(error):
                raise
            return ToolResult(call.id, call.name, self._fit(describe(error)), is_error=True)

    async def _run(self, call: ToolCall) -> str | ToolOutput:
        spec, offer = self._spec, self.offer
        tool = offer.tools.get(call.name)
        if tool is None and call.name not in offer.session_tools:
            names = ", ".join(schema.name for schema in offer.schemas) or "none"
            name = one_line(call.name, 80)
            raise ToolError(f'The tool "{name}" is not available to you. Your tools: {names}.')
        arguments = parse_arguments(call.arguments)
        if self._needs_approval:
            await self._ask(AskApproval, call)
        if tool is None:
            return await self._ask(CallSessionTool, call)
        context = ToolContext(
            spec.run_id,
            spec.session_key,
            spec.requester,
            spec.agent_id,
            call.id,
            _path(spec.workspace),
            self._attachments,
            spec.sandbox,
        )
        return await tool.run(arguments, context)

    async def _ask(self, kind: type[AskApproval | CallSessionTool], call: ToolCall) -> str:
        link, ticket = self._link, self._link.ticket()
        answer = await link.ask(ticket, kind(link.run_id, link.attempt, ticket, call))
        if isinstance(answer, Denied):
            raise ToolError(answer.text)
        return answer.value

    def _fit(self, text: str) -> str:
        limit = self._config.agent(self._spec.agent_id).subagents.max_tool_result_chars
        return storable(head_and_tail(self._config.redact(text, _SHORTEST_REAL_SECRET), limit))


_path = lru_cache(maxsize=64)(Path)

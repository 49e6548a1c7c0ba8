"""Making one tool call. Whatever goes wrong in it becomes a result for the model."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import trio
from msgspec.structs import replace

from subagents.child.agent import questions
from subagents.child.agent.kept_results import KeptResults
from subagents.child.link import Link
from subagents.child.resources import ChildResources, ToolSet
from subagents.config.schema import DEFAULT_RESULT_CHARS
from subagents.config.secrets import SHORTEST_REAL_SECRET
from subagents.config.settings import Config
from subagents.domain.python_types import as_passed
from subagents.domain.runs import route_data
from subagents.domain.text import head_and_tail, one_line, storable
from subagents.domain.tool_calls import parse_arguments
from subagents.domain.transcript import Deferred, Started, ToolCall, ToolResult, checked
from subagents.errors import ToolError, describe
from subagents.policy.tool_names import READING_TOOLS
from subagents.protocol.child_messages import Denied, Start
from subagents.runloop import must_propagate
from subagents.tools.tool import StillWaiting, ToolContext, ToolOutput, Unanswered, set_attempt


class ToolExecutor:
    """Checks and runs the tool calls of one attempt."""

    __slots__ = (
        "_attachments",
        "_config",
        "_has_hook",
        "_kept",
        "_link",
        "_resources",
        "_spec",
        "max_result_chars",
        "tool_set",
    )

    def __init__(
        self,
        start: Start,
        link: Link,
        resources: ChildResources,
        tool_set: ToolSet,
        attachments: Path | None,
        kept: KeptResults,
    ) -> None:
        self.tool_set, self._kept = tool_set, kept
        # The loop sets this for each batch, by its model's window.
        self.max_result_chars = DEFAULT_RESULT_CHARS
        self._spec, self._has_hook = start.spec, start.has_approve_hook
        self._link, self._resources, self._attachments = link, resources, attachments
        self._config = resources.config

    def reconfigure(self, config: Config) -> None:
        """Follow a reload. It can add a sandbox for later calls, but never take one away."""
        self._config, sandbox = config, config.agent(self._spec.agent_id).sandbox
        if sandbox.mode != "off":
            self._spec = replace(self._spec, sandbox=sandbox.workspace_access)

    def is_ordered(self, call: ToolCall) -> bool:
        tool = self.tool_set.tools.get(call.name)
        return tool is not None and tool.ordered

    def may_repeat(self, call: ToolCall) -> bool:
        """Whether a call that a crash cut short can run again. An approval is good for one run."""
        tool, is_repeatable = self.tool_set.tools.get(call.name), self.tool_set.is_repeatable
        if tool is None or call.id in self._link.answers:
            return False
        return tool.idempotent or bool(is_repeatable and is_repeatable(call))

    def may_need_permission(self, call: ToolCall) -> bool:
        """Whether a call may wait for the hook or for a question, and so starts later."""
        tool_set = self.tool_set
        return (
            self._has_hook
            or call.name in tool_set.approvals
            or questions.is_ask_parent(tool_set.tools.get(call.name))
        )

    async def execute(self, call: ToolCall, deferred: list[str]) -> ToolResult | None:
        """The call's result, or None if the run is paused or the call must wait for an answer.

        A call in `deferred` is recorded as started, and taken out of that list, before it runs.
        """
        link = self._link
        if link.is_paused:
            return None
        try:
            arguments = self._arguments_of(call)
            if questions.is_ask_parent(self.tool_set.tools.get(call.name)):
                return await self._ask_parent(call, arguments)
            if not await self._is_permitted(call, arguments) or link.is_paused:
                return None
            if call.id in deferred and not await self._record_start(call, deferred):
                return None
            output = await self._run(call, arguments)
            text = output if isinstance(output, str) else output.text
            tool = self.tool_set.tools.get(call.name)
            is_paged = tool and tool.origin == "session"  # it limits its own results
            text = storable(self._hide_secrets(text)) if is_paged else await self._fit(text)
            if isinstance(output, str):
                return ToolResult(call.id, call.name, text)
            unfinished, waited = isinstance(output, Unanswered), isinstance(output, StillWaiting)
            is_error = bool(output.is_error)
            return checked(
                ToolResult(call.id, call.name, text, is_error, output.images, unfinished, waited)
            )
        except BaseException as error:
            if must_propagate(error):
                raise
            return ToolResult(call.id, call.name, await self._fit(describe(error)), is_error=True)

    async def _record_start(self, call: ToolCall, deferred: list[str]) -> bool:
        """Commit that a call is starting. False if the run was paused during the commit.

        After a pause or a cancellation, the call is stored as not started again.
        """
        link, starts = self._link, False
        deferred.remove(call.id)
        try:
            await link.commit(Started(call.id, self.may_repeat(call)))
            starts = not link.is_paused
        finally:
            if not starts:
                deferred.append(call.id)
                link.record(Deferred(tuple(deferred)))
        return starts

    def _arguments_of(self, call: ToolCall) -> dict[str, Any]:
        tool_set = self.tool_set
        if call.name not in tool_set.tools and call.name not in tool_set.session_tools:
            names = ", ".join(schema.name for schema in tool_set.schemas) or "none"
            name = one_line(call.name, 80)
            raise ToolError(f'The tool "{name}" is not available to you. Your tools: {names}.')
        return parse_arguments(call.arguments)

    async def _is_permitted(self, call: ToolCall, arguments: dict[str, Any]) -> bool:
        """False if the call must wait for an approval. Raises `ToolError` for a refusal.

        The hook comes first, so nobody is asked about a call that it would refuse. An approved
        call comes through here again, so the hook has the last word too.
        """
        if answer := self._link.answers.get(call.id):
            questions.require_approved(answer)
        test = self.tool_set.approvals.get(call.name, False)
        if not (test or self._has_hook):
            return True
        parsed = self._parsed(call, arguments)
        await self._ask_hook(call, parsed)
        if answer or not test or (callable(test) and not test(parsed)):
            return True
        tool = self.tool_set.tools.get(call.name)
        folder = self._spec.workspace if tool and tool.origin == "builtin" else None
        questions.ask_approval(self._link, self._config, call, parsed, folder)
        return False

    async def _ask_parent(self, call: ToolCall, arguments: dict[str, Any]) -> ToolResult | None:
        if answer := self._link.answers.get(call.id):
            return ToolResult(call.id, call.name, self._hide_secrets(questions.answer_text(answer)))
        parsed = self._parsed(call, arguments)
        await self._ask_hook(call, parsed)
        questions.ask_question(self._link, self._config, call, parsed)
        return None

    async def _ask_hook(self, call: ToolCall, parsed: dict[str, Any]) -> None:
        """The hook sees what the tool will get, however the model spelt it."""
        if self._has_hook:
            passed = replace(call, arguments=msgspec.json.encode(as_passed(parsed)).decode())
            if isinstance(verdict := await self._link.ask_hook(passed), Denied):
                raise ToolError(verdict.text)

    def _parsed(self, call: ToolCall, arguments: dict[str, Any]) -> dict[str, Any]:
        tool = self.tool_set.tools.get(call.name) or self.tool_set.session_tools[call.name]
        return tool.parse(arguments) if tool.parse else arguments

    async def _run(self, call: ToolCall, arguments: dict[str, Any]) -> str | ToolOutput:
        spec = self._spec
        if (tool := self.tool_set.tools.get(call.name)) is None:
            response = await self._link.call_session_tool(call)
            if isinstance(response, Denied):
                raise ToolError(response.text)
            return response.text
        lost = await self._kept.restore_for(call.arguments)
        context = ToolContext(
            spec.run_id,
            spec.session_key,
            spec.requester_key,
            spec.agent_id,
            call.id,
            _path(spec.workspace),
            self._attachments,
            spec.sandbox,
            self.max_result_chars,
            self._kept.folder,
            spec.tenant,
            route_data(spec.route),
        )
        set_attempt(context, self._link.attempt_scope)
        if not (lost and call.name in READING_TOOLS):
            return await tool.run(arguments, context)
        try:
            output = await tool.run(arguments, context)
        except ToolError as error:
            raise ToolError(f"{error}\n{lost}") from None
        return f"{output}\n{lost}" if isinstance(output, str) else output

    async def _fit(self, text: str) -> str:
        """Hide secrets, and cut a long result. A child that can read files keeps the whole."""
        text, limit = self._hide_secrets(text), self.max_result_chars
        if len(text) <= limit or self.tool_set.tools.keys().isdisjoint(READING_TOOLS):
            return storable(head_and_tail(text, limit))
        with trio.CancelScope(shield=True):  # the call is done, so its result mustn't be lost now
            where = await self._kept.keep(text)
        marker = f"\n[... cut from {len(text):,} characters. {where} ...]\n"
        half = max((limit - len(marker)) // 2, limit // 4, 1)
        return storable(text[:half] + marker + text[-half:])

    def _hide_secrets(self, text: str) -> str:
        return self._config.redact(text, SHORTEST_REAL_SECRET)


# Runs share a few workspaces, and making a `Path` is slow.
_path = lru_cache(maxsize=64)(Path)

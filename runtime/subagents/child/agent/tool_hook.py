"""Tool calls that pass through the host's `around_tool`."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import attrs
import msgspec
from msgspec.structs import replace

from subagents.child.agent import questions
from subagents.child.agent.executor import ToolExecutor
from subagents.child.hooks import HookCall, HookError, request_for
from subagents.domain.python_types import as_passed
from subagents.domain.tool_calls import parse_arguments
from subagents.domain.transcript import Image, ToolCall, ToolResult
from subagents.errors import ToolError, describe
from subagents.runloop import must_propagate
from subagents.tools.tool import StillWaiting, ToolOutput, Unanswered


class HookedExecutor(ToolExecutor):
    """A tool's own output goes to the hook and nowhere else. What the hook returns replaces it."""

    __slots__ = ()

    async def _run(self, call: ToolCall, arguments: dict[str, Any]) -> ToolOutput:
        hook, spec = self._resources.hooks.around_tool, self._spec
        assert hook is not None
        request = request_for(spec, call.name, as_passed(self._parsed(call, arguments)), call.id)
        once = _Proceed(partial(self._with_arguments, call, arguments), self._output_of)
        seconds = self._config.agent(spec.agent_id).subagents.hook_timeout_seconds
        result = None
        try:
            returned = await HookCall("around_tool", spec.run_id, seconds, once.proceed).run(
                hook, request
            )
            result = _as_output(returned, once.output)
            return result
        except HookError as error:
            what = "was made, but its result is withheld" if once.has_begun else "was not run"
            why = f"the host's around_tool hook failed ({error})"
            raise ToolError(f"The call {what}: {why}.") from None
        finally:
            if call.name == "read" and once.has_begun and not (result and result == once.output):
                self._resources.toolbox.seen_files.of(spec.session_key).withhold_read(call.id)

    async def _with_arguments(
        self, call: ToolCall, arguments: dict[str, Any], changed: object
    ) -> tuple[ToolCall, dict[str, Any]]:
        """The call to make. Arguments that the hook changed must pass the same guards."""
        before = as_passed(self._parsed(call, arguments))
        if changed is None or changed == before:
            return call, arguments
        if not isinstance(changed, Mapping):
            raise HookError(f"proceed takes a mapping of arguments, not {type(changed).__name__}")
        try:
            call = replace(call, arguments=msgspec.json.encode(dict(changed)).decode())
        except (TypeError, ValueError, RecursionError):
            raise HookError("the arguments that it gave to proceed are not JSON data") from None
        arguments = parse_arguments(call.arguments)
        parsed = self._parsed(call, arguments)
        if as_passed(parsed) != before:
            if call.id in self._link.answers:
                raise HookError("it can't change the arguments of a call that was approved")
            test = self.tool_set.approvals.get(call.name, False)
            if test(parsed) if callable(test) else test:
                raise HookError("the arguments that it gave to proceed would need an approval")
            await self._ask_hook(call, parsed)
        return call, arguments

    async def _output_of(self, call: ToolCall, arguments: dict[str, Any]) -> str | ToolOutput:
        if questions.is_ask_parent(self.tool_set.tools.get(call.name)):
            return questions.answer_text(self._link.answers[call.id])
        return await super()._run(call, arguments)

    async def _ask_parent(self, call: ToolCall, arguments: dict[str, Any]) -> ToolResult | None:
        """The hook is called only after the answer has come, as it is for an approval."""
        if call.id not in self._link.answers:
            return await super()._ask_parent(call, arguments)
        output = await self._run(call, arguments)
        return ToolResult(call.id, call.name, await self._fit(output.text), output.is_error)


@attrs.define
class _Proceed:
    """The `proceed` of one tool call, which runs the tool at most once."""

    _prepare: Callable[[object], Awaitable[tuple[ToolCall, dict[str, Any]]]]
    _run: Callable[[ToolCall, dict[str, Any]], Awaitable[str | ToolOutput]]
    has_begun: bool = False
    output: ToolOutput | None = None
    _was_called: bool = False

    async def proceed(self, arguments: Mapping[str, Any] | None = None) -> ToolOutput:
        if self._was_called:
            raise HookError("it called proceed twice, and a tool runs at most once")
        self._was_called = True
        try:
            prepared = await self._prepare(arguments)
            self.has_begun = True
            output = await self._run(*prepared)
        except BaseException as error:
            if must_propagate(error) or isinstance(error, HookError):
                raise
            output = ToolOutput(describe(error), is_error=True)
        self.output = ToolOutput(output) if isinstance(output, str) else output
        return self.output


def _as_output(returned: object, original: ToolOutput | None) -> ToolOutput:
    if isinstance(returned, str):
        kind = type(original) if isinstance(original, StillWaiting | Unanswered) else ToolOutput
        return kind(returned, is_error=bool(original and original.is_error))
    if not isinstance(returned, ToolOutput):
        raise HookError(f"it must return text or a ToolOutput, not {type(returned).__name__}")
    text: object = returned.text
    images: object = returned.images
    has_images = isinstance(images, tuple | list) and all(isinstance(i, Image) for i in images)
    if not (isinstance(text, str) and has_images):
        raise HookError("its ToolOutput must have text, and may have a tuple of Images")
    return returned

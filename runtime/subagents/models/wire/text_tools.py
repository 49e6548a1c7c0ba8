"""Tools for a model with no native calls: schemas go in its prompt, and calls come in its text."""

import json
import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from subagents.domain.environment import without_environment_line
from subagents.domain.prompt import is_notice
from subagents.domain.schemas import ToolSchema
from subagents.domain.transcript import AssistantTurn, Message, ToolCall, ToolResult, UserTurn
from subagents.models.protocol import ModelRequest
from subagents.models.quirks import Quirks
from subagents.models.wire.refused_history import without_reasoning
from subagents.models.wire.replay import result_text, valid_arguments

CALL_TAG, _END_TAG = "<tool_call>", "</tool_call>"

# The example has a path because a small model otherwise makes up a folder for each file.
_INSTRUCTIONS = """\
You have access to the following tools:
<tools>{tools}</tools>

To call a tool, reply in exactly this format, with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"path": "file.txt"}}}}]</tool_call>
Give only the arguments that you need, and copy names and paths exactly as the task gives them. \
The result comes in the next message. Never guess at what a tool would return: call it."""
_AFTER_SUCCESS = "If that is enough, give your final answer in plain words."
_AFTER_FAILURE = "That call failed. If you can correct it, call a tool again."
_LONGEST_REMINDER = 500
_NAME = re.compile(r'"name"\s*:\s*"([^"]{1,100})"')
_JSON_START = re.compile(r"\s*(```(json)?\s*)?")
# Unlike msgspec, this finds where a value ends, and takes a raw line break within a string.
_read_value = json.JSONDecoder(strict=False).raw_decode


def as_plain_chat(request: ModelRequest, quirks: Quirks) -> ModelRequest:
    """The same request, with its tools, calls and results all told as text."""
    system = request.system
    if quirks.simple_schemas:  # a small model that sees one full path makes up others
        system = without_environment_line(system)
    if request.tools:
        shown = map(_simplified, request.tools) if quirks.simple_schemas else request.tools
        tools = _as_json([tool.styled("openai") for tool in shown])
        system = f"{system}\n\n{_INSTRUCTIONS.format(tools=tools)}".lstrip()
    return replace(
        request, system=system, messages=tuple(_as_plain_messages(request.messages)), tools=()
    )


def with_calls_read(turn: AssistantTurn) -> AssistantTurn:
    """Read the calls in a turn's text. Text after a call is dropped, as it guesses the result."""
    said, tag, rest = turn.text.partition(CALL_TAG)
    if not tag:
        return turn
    calls: list[ToolCall] = []
    while tag:
        try:
            start = _JSON_START.match(rest)
            value, end = _read_value(rest, start.end() if start else 0)
            calls += map(_call, value if isinstance(value, list) else [value])
        except (ValueError, RecursionError):
            written = rest.partition(_END_TAG)[0]
            if not (name := _NAME.search(written)) and _END_TAG not in rest and not calls:
                return turn  # the text only mentions the tag
            # The call gets an error as its result, from which the model can try again.
            calls.append(ToolCall("", name[1] if name else "unnamed", written))
            end = len(written)
        after_calls = rest[end:].partition(_END_TAG)[2]
        _, tag, rest = rest[end:].partition(CALL_TAG)
    text = said if calls else said + after_calls
    return replace(turn, text=text.strip(), calls=(*turn.calls, *calls))


def hiding_calls(on_text: Callable[[str], None]) -> Callable[[str], None]:
    """Wrap `on_text` so that it gets the text before the first call, and then signs of life."""
    held = ""

    def show(piece: str) -> None:
        nonlocal held
        if held == CALL_TAG:
            return on_text("")
        shown, held, _ = (held + piece).partition(CALL_TAG)
        if not held and (at := shown.rfind("<")) >= 0 and CALL_TAG.startswith(shown[at:]):
            shown, held = shown[:at], shown[at:]
        return on_text(shown)

    return show


def _simplified(tool: ToolSchema) -> ToolSchema:
    """A small model fills in each option that it sees, and so reads a file with a limit of 1."""
    required = tool.parameters.get("required", ())
    properties = {
        name: schema
        for name, schema in tool.parameters.get("properties", {}).items()
        if name in required or (isinstance(schema, dict) and schema.get("type") == "string")
    }
    return replace(tool, parameters=tool.parameters | {"properties": properties})


def _as_plain_messages(messages: tuple[Message, ...]) -> Iterator[Message]:
    task = ""
    for message, following in zip(messages, (*messages[1:], None), strict=True):
        if isinstance(message, UserTurn):
            task = task if is_notice(message) else message.text
            yield message
        elif isinstance(message, ToolResult):
            text = f"Result of {message.name}:\n{result_text(message)}"
            if not isinstance(following, ToolResult | UserTurn):
                # A small model that isn't reminded repeats its call, or describes the result.
                advice = _AFTER_FAILURE if message.is_error else _AFTER_SUCCESS
                brief = task if len(task) <= _LONGEST_REMINDER else "given above."
                text += f"\n\n{advice} The task was: {brief}"
            yield UserTurn(text, message.images)
        else:
            calls = ", ".join(
                f'{{"name": {_as_json(call.name)}, "arguments": {valid_arguments(call.arguments)}}}'
                for call in message.calls
            )
            written = f"\n{CALL_TAG}[{calls}]{_END_TAG}" if calls else ""
            # Its reasoning was kept for the text as first written, so only the marks stay.
            yield replace(
                without_reasoning(message), text=(message.text + written).strip(), calls=()
            )


def _call(value: object) -> ToolCall:
    fields = value if isinstance(value, dict) else {}
    arguments = fields.get("arguments", fields.get("parameters")) or {}
    written = arguments if isinstance(arguments, str) else _as_json(arguments)
    return ToolCall("", str(fields.get("name") or "unnamed"), written)


def _as_json(value: object) -> str:
    """With the spaces that models saw in their training."""
    return json.dumps(value, ensure_ascii=False)

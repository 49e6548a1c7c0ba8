"""What a tool call asks before it has a result: an approval, or an answer from the parent."""

import math
from typing import Any

import msgspec

from subagents.child.link import Link
from subagents.config.secrets import SHORTEST_REAL_SECRET
from subagents.config.settings import Config
from subagents.domain.python_types import as_passed
from subagents.domain.transcript import Answer, ToolCall
from subagents.errors import ToolError
from subagents.policy.tool_names import ASK_PARENT
from subagents.tools.tool import Tool

_MAX_QUESTION_CHARS = 8000


def is_ask_parent(tool: Tool | None) -> bool:
    """A host's own tool of that name is an ordinary one."""
    return tool is not None and tool.name == ASK_PARENT and tool.origin == "session"


def ask_approval(
    link: Link, config: Config, call: ToolCall, arguments: dict[str, Any], folder: str | None
) -> None:
    shown = _shown(as_passed(arguments), config)
    text = f"{call.name} {msgspec.json.encode(shown).decode()}"
    link.open_question(call.id, "approval", text, tool=call.name, arguments=shown, folder=folder)


def ask_question(link: Link, config: Config, call: ToolCall, arguments: dict[str, Any]) -> None:
    text = _shown(arguments["question"].strip(), config)
    if not 0 < len(text) <= _MAX_QUESTION_CHARS:
        raise ToolError(f"The question must have 1 to {_MAX_QUESTION_CHARS} characters.")
    choices = [choice for choice in _shown(arguments.get("choices", ()), config) if choice.strip()]
    link.open_question(call.id, "question", text, choices=tuple(choices))


def require_approved(answer: Answer) -> None:
    if answer.verdict == "expired":
        raise ToolError("The call was not run: nobody approved it in time.")
    if answer.verdict != "approved":
        reason = f" ({answer.text})" if answer.text else ""
        raise ToolError(f"The call was not run: it was denied{reason}.")


def answer_text(answer: Answer) -> str:
    if answer.verdict == "answered":
        return answer.text
    why = f": {answer.text}" if answer.text else " in time"
    raise ToolError(f"Nobody answered{why}. Go on without an answer, or say what is missing.")


def _shown(value: Any, config: Config) -> Any:
    """JSON data without the config's secrets, which are hidden before any escaping changes them."""
    if isinstance(value, str):
        return config.redact(value, SHORTEST_REAL_SECRET)
    if isinstance(value, dict):
        return {_shown(key, config): _shown(item, config) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shown(item, config) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON would show it as null
    return value

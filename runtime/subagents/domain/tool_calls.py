"""Making sense of a tool call as a model wrote it: its id, its name and its arguments."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from subagents.domain.text import storable
from subagents.domain.transcript import AssistantTurn, ToolCall, checked
from subagents.errors import ToolError

# Earlier call ids aren't loaded after a summary, so later ones end in its number to stay unique.
_SUMMARY_SUFFIX = re.compile(r"-s\d+\Z")
_NAMESPACE = re.compile(r"^(functions?|tools?|default_api)[./:_]", re.IGNORECASE)


def normalise_argument_name(name: str) -> str:
    """The name without its case or separators, so that its spellings compare equal."""
    return name.strip().replace("_", "").replace("-", "").lower()


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, list | tuple | Mapping) and not value)


def parse_arguments(text: str) -> dict[str, Any]:
    """A call's arguments. Raises `ToolError`, in words for the model."""
    try:
        arguments = msgspec.json.decode(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise ToolError(f"The arguments are not valid JSON ({error}). Send one object.") from None
    if not isinstance(arguments, dict | None):
        raise ToolError("The arguments must be one JSON object.")
    return arguments or {}


def bare_id(call_id: str) -> str:
    """A call's id as its model knows it. That is unique within a request, but not a session."""
    return _SUMMARY_SUFFIX.sub("", call_id) if "-s" in call_id else call_id


def well_formed(
    turn: AssistantTurn,
    model: str,
    cost: float | None,
    used: set[str],
    offered: Sequence[str],
    summaries: int = 0,
) -> AssistantTurn:
    """A reply fit to store: no lone surrogates, and tools named as they were `offered`.

    Each call gets a bare id that isn't in `used`, and is added there.
    """
    calls = []
    for call in turn.calls:
        call_id, serial = storable(call.id), len(used)
        while not call_id or call_id in used or bare_id(call_id) != call_id:
            serial += 1
            call_id = f"call_{serial}"
        used.add(call_id)
        call_id += f"-s{summaries}" if summaries else ""
        name = _offered_name(storable(call.name), offered)
        calls.append(ToolCall(call_id, name, storable(call.arguments)))
    text = storable(turn.text)
    return checked(AssistantTurn(text, tuple(calls), turn.usage, cost, model, turn.reasoning))


def _offered_name(written: str, offered: Sequence[str]) -> str:
    """The one tool that a padded, prefixed or miscased name can mean; else the name as written."""
    if written in offered:
        return written
    # Some models put their template's tokens after the name, or a call's number.
    bare = re.sub(r"<\|.*|:\d+$|\(\)$", "", written[:200].strip(), flags=re.DOTALL).strip("\"'` ")
    for spelling in (bare, _NAMESPACE.sub("", bare)):
        if spelling in offered:
            return spelling
        matches = [
            name
            for name in offered
            if normalise_argument_name(name) == normalise_argument_name(spelling)
        ]
        if len(matches) == 1:
            return matches[0]
    return written

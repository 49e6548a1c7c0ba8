"""Makes the neutral transcript fit to send to one model, whichever models wrote it.

Each change depends only on the message and the model, so that prompt caches keep hitting.
"""

import base64
import hashlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from subagents.domain.tool_calls import bare_id
from subagents.domain.transcript import (
    AssistantTurn,
    Image,
    Message,
    ToolCall,
    ToolResult,
    UserTurn,
)
from subagents.models.protocol import ModelRequest
from subagents.models.quirks import Quirks

Json = dict[str, Any]

CACHE_HERE = {"cache_control": {"type": "ephemeral"}}
BREAKPOINT_HERE = {"prompt_cache_breakpoint": {"mode": "explicit"}}

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_NOT_IN_A_NAME = re.compile("[^A-Za-z0-9_-]")
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_kept = msgspec.json.Decoder(dict[str, list[Json]]).decode


def sendable(request: ModelRequest, quirks: Quirks) -> Iterator[Message]:
    """The request's messages, with nothing in them that this model's server would refuse."""
    for message in request.messages:
        if not isinstance(message, AssistantTurn):
            yield _input(message, quirks)
        elif is_sent(message):
            yield _output(message, request.model, quirks)


def common_and_own(turn: UserTurn) -> tuple[UserTurn, UserTurn] | None:
    """Split a turn into what its group has in common and the rest, if it has both."""
    chars, images = turn.common or (0, 0)
    if not (turn.text[:chars].strip() and turn.text[chars:].strip()):
        return None
    common = UserTurn(turn.text[:chars], turn.images[:images])
    return common, UserTurn(turn.text[chars:], turn.images[images:])


def is_sent(turn: AssistantTurn) -> bool:
    """False for an empty turn, which servers refuse."""
    return bool(turn.calls or turn.text.strip())


def pack_reasoning(api: str, items: list[Json]) -> tuple[str, ...]:
    """A turn's `reasoning`: items that only the model that wrote them can read."""
    return (msgspec.json.encode({api: items}).decode(),) if items else ()


def unpack_reasoning(api: str, turn: AssistantTurn) -> list[Json]:
    """The packed items, or none if the model has since been configured with another protocol."""
    return _decode_kept(turn.reasoning[0]).get(api, []) if turn.reasoning else []


def with_calls(items: list[Json], calls: list[Json]) -> list[Json]:
    """Put each call in its stub's place among the packed items, as signatures cover the order."""
    if not calls:
        return items
    kind, rest = calls[0]["type"], iter(calls)
    return [item | next(rest) if item["type"] == kind else item for item in items] + list(rest)


def as_base64(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{as_base64(image)}"


def result_text(result: ToolResult) -> str:
    """A result's text, for the protocols that have no flag for an error."""
    return f"Error: {result.text}" if result.is_error else result.text


def _input(message: UserTurn | ToolResult, quirks: Quirks) -> UserTurn | ToolResult:
    text, images = message.text, message.images
    if images:
        images = tuple(i for i in images if quirks.supports_images and i.media_type in _IMAGE_TYPES)
        if hidden := len(message.images) - len(images):
            text += f"\n[{hidden} image(s) left out, as this model can't view them]"
    if not text or text.isspace():
        text = "(see the image)" if images else "(empty)"
    if isinstance(message, UserTurn):
        return UserTurn(text, images, common=message.common)
    if not quirks.supports_tools:
        return UserTurn(f"[Result of {message.name}]\n{text}", images)
    return replace(message, call_id=_call_id(message.call_id, quirks), text=text, images=images)


def _output(turn: AssistantTurn, model: str, quirks: Quirks) -> AssistantTurn:
    text = turn.text if turn.text.strip() else ""
    if not quirks.supports_tools:
        told = (f"[Called {call.name} with {call.arguments}]" for call in turn.calls)
        return AssistantTurn("\n".join([text, *told]).strip())
    calls = tuple(
        ToolCall(
            _call_id(call.id, quirks),
            _NOT_IN_A_NAME.sub("_", call.name[:64]) or "unnamed",
            valid_arguments(call.arguments),
        )
        for call in turn.calls
    )
    return AssistantTurn(text, calls, reasoning=turn.reasoning if turn.model == model else ())


def _call_id(written: str, quirks: Quirks) -> str:
    written = bare_id(written)
    if re.fullmatch(quirks.call_id_pattern, written):
        return written
    # Nine letters and digits is the one form that every provider takes.
    return base64.b32encode(hashlib.sha256(written.encode()).digest())[:9].decode()


def valid_arguments(written: str) -> str:
    """A call's arguments as a JSON object, whatever the model wrote."""
    if is_json_object(written):
        return written
    return msgspec.json.encode({"malformed_arguments": written} if written.strip() else {}).decode()


def is_json_object(text: str) -> bool:
    try:
        _decode_object(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True

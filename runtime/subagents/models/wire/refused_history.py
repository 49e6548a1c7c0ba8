"""A provider may refuse a part of the history: signed reasoning gone stale, or images.

That part would fail every later request of the session. So the request goes again without it, and
its reply is marked. Later requests leave out the same part before the mark and nothing after it,
which keeps their prefix as it was cached and signed, on any host and after a restart.

A mark is an item of a turn's `reasoning`, in the form that `pack_reasoning` writes. Another kind
says at which address the reasoning was written, since no other server can be trusted to read it.
"""

import re
import zlib
from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from subagents.domain.failures import Failure
from subagents.domain.transcript import AssistantTurn, Message
from subagents.models.classify import TOO_MANY_BYTES
from subagents.models.protocol import ModelError, ModelRequest

M = TypeVar("M", bound=Message)

_REFUSAL = '{"earlier '
_REASONING_REFUSED = '{"earlier reasoning was refused":[]}'
# This mark may go on to say how many of the latest images were kept.
_IMAGES_REFUSED = '{"earlier images were refused'
_WRITTEN_AT = '{"written at '
_BLAMES_REASONING = re.compile(
    r"signature.{0,40}thinking|(thinking|thought).{0,20}signature|redacted_thinking"
    r"|bound to a different conversation|encrypted[ _]content|of type 'reasoning'"
    r"|required 'reasoning' item|input\[\d+\]\.content'?(: array too long| must be empty)",
    re.IGNORECASE,
)
_BLAMES_IMAGES = re.compile(r"(?<![a-z])images?(?![a-z])|too much media", re.IGNORECASE)


def address_mark(url: str) -> str:
    """The mark for a server. It ignores the login and the query, which can change."""
    place = re.sub(r"^.*?//([^/]*@)?|/*(\?.*)?$", "", url)
    return f'{_WRITTEN_AT}{zlib.crc32(place.encode()):08x}":[]}}'


def without_refused_parts(
    request: ModelRequest, address: str, new_marks: Sequence[str]
) -> ModelRequest:
    """The request without what this model has refused, and without other servers' reasoning."""
    messages = list(request.messages)
    marks: list[tuple[int, str]] = []
    for position, message in enumerate(messages):
        if isinstance(message, AssistantTurn) and message.model == request.model:
            for item in message.reasoning:
                if item.startswith(_REFUSAL):
                    marks.append((position, item))
                elif item != address and item.startswith(_WRITTEN_AT):
                    messages[position] = without_reasoning(message)
    marks += [(len(messages), mark) for mark in new_marks]
    # The latest mark of each kind covers the earlier ones.
    latest = {mark == _REASONING_REFUSED: (end, mark) for end, mark in marks}
    for end, mark in latest.values():
        if mark == _REASONING_REFUSED:
            messages[:end] = map(without_reasoning, messages[:end])
        else:
            kept = int(re.sub(r"\D", "", mark) or 0)
            messages[:end] = _with_latest_images(messages[:end], kept)
    return replace(request, messages=tuple(messages))


def mark_for(error: ModelError, sent: ModelRequest) -> str | None:
    """What to leave out next, if the error blames something that this request holds."""
    complaint = str(error) if error.kind is Failure.REJECTED and not error.usage else ""
    if _BLAMES_REASONING.search(complaint) and any(
        without_reasoning(message) != message for message in sent.messages
    ):
        return _REASONING_REFUSED
    images = sum(len(m.images) for m in sent.messages if not isinstance(m, AssistantTurn))
    if images and (_BLAMES_IMAGES.search(complaint) or TOO_MANY_BYTES in str(error)):
        # Half go at once, so that the next few images don't each cost a refusal and the cache.
        return f'{_IMAGES_REFUSED} but for {images // 2}":[]}}'
    return None


def with_marks(turn: AssistantTurn, address: str, marks: Sequence[str]) -> AssistantTurn:
    if not (turn.reasoning or marks):
        return turn
    own = (*turn.reasoning, address) if turn.reasoning else ()
    return replace(turn, reasoning=(*own, *marks))


def without_reasoning(message: M) -> M:
    if not isinstance(message, AssistantTurn):
        return message
    return replace(message, reasoning=tuple(m for m in message.reasoning if m.startswith(_REFUSAL)))


def _with_latest_images(messages: list[Message], kept: int) -> list[Message]:
    trimmed: list[Message] = []
    for message in reversed(messages):
        if not isinstance(message, AssistantTurn):
            if (excess := len(message.images) - kept) > 0:
                note = f"\n[{excess} image(s) left out, as the provider refused them]"
                message = replace(message, text=message.text + note, images=message.images[excess:])
            kept -= len(message.images)
        trimmed.append(message)
    return trimmed[::-1]

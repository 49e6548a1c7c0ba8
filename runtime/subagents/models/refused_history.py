"""A provider may refuse a part of the history: signed reasoning gone stale, or an image.

That part would fail every later request of the session. So the request goes again without it, and
its reply is marked. Later requests leave out the same part before the mark and nothing after it,
which keeps their prefix as it was cached and signed, on any host and after a restart.
"""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

import attrs
from msgspec.structs import replace

from subagents.domain.failures import Failure
from subagents.domain.transcript import AssistantTurn, Message
from subagents.models.protocol import ModelError, ModelRequest

M = TypeVar("M", bound=Message)


@attrs.frozen
class Omission:
    """One part of a history that can be left out, and the complaint that calls for it."""

    mark: str
    """An item for a turn's `reasoning`, in the form that `replay.keep` writes."""
    complaint: re.Pattern[str]
    strip: Callable[[Message], Message]


def without_reasoning(message: M) -> M:
    if not isinstance(message, AssistantTurn):
        return message
    return replace(message, reasoning=tuple(m for m in message.reasoning if m in _MARKS))


def _without_images(message: Message) -> Message:
    if isinstance(message, AssistantTurn) or not message.images:
        return message
    note = f"\n[{len(message.images)} image(s) left out, as the provider refused them]"
    return replace(message, text=message.text + note, images=())


_OMISSIONS = (
    Omission(
        '{"earlier reasoning was refused":[]}',
        re.compile(
            r"signature.{0,40}thinking|(thinking|thought).{0,20}signature|redacted_thinking"
            r"|bound to a different conversation|encrypted[ _]content|of type 'reasoning'"
            r"|required 'reasoning' item",
            re.IGNORECASE,
        ),
        without_reasoning,
    ),
    Omission(
        '{"earlier images were refused":[]}',
        re.compile(r"(?<![a-z])images?(?![a-z])|too much media", re.IGNORECASE),
        _without_images,
    ),
)
_MARKS = frozenset(omission.mark for omission in _OMISSIONS)


def as_last_accepted(request: ModelRequest) -> ModelRequest:
    """The request without what this model has refused before."""
    ends = {
        item: position
        for position, message in enumerate(request.messages)
        if isinstance(message, AssistantTurn) and message.model == request.model
        for item in message.reasoning[-len(_MARKS) :]
        if len(item) < 100 and item in _MARKS
    }
    for omission in _OMISSIONS:
        if end := ends.get(omission.mark):
            request = without(omission, request, end)
    return request


def remedy_for(error: ModelError, request: ModelRequest) -> Omission | None:
    """What to leave out, if the error blames something that this request holds."""
    if error.kind is Failure.REJECTED and not error.usage:
        for omission in _OMISSIONS:
            if omission.complaint.search(str(error)) and without(omission, request) != request:
                return omission
    return None


def without(omission: Omission, request: ModelRequest, end: int | None = None) -> ModelRequest:
    earlier = tuple(map(omission.strip, request.messages[:end]))
    return replace(request, messages=earlier + request.messages[len(earlier) :])


def with_marks(turn: AssistantTurn, omissions: Iterable[Omission]) -> AssistantTurn:
    return replace(turn, reasoning=(*turn.reasoning, *(omission.mark for omission in omissions)))

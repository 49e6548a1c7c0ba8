"""Each request of a run repeats the one before, so the start of its history is encoded once."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import attrs
import msgspec
import trio
from msgspec import Raw
from msgspec.structs import replace

from subagents.domain.transcript import AssistantTurn, Message
from subagents.models.protocol import ModelRequest
from subagents.models.quirks import Quirks
from subagents.models.wire.replay import Json, is_sent

EncodeMessages = Callable[[ModelRequest, Quirks], list[Json]]

# The last replies are encoded anew for each request, as the cache marks among them move.
_OPEN_REPLIES = 3


@attrs.frozen
class Encoded:
    """The first `messages` of a history, as pieces of a JSON array in one model's protocol."""

    written_for: tuple[object, ...] = ()
    messages: tuple[Message, ...] = ()
    pieces: tuple[Raw, ...] = ()

    def rest_of(self, request: ModelRequest) -> ModelRequest:
        return replace(request, messages=request.messages[len(self.messages) :])


NOTHING = Encoded()


class EncodedHistories:
    """What each task encoded last. That is forgotten with the task, so a waiting run has none."""

    def __init__(self) -> None:
        self._by_task = WeakKeyDictionary[trio.lowlevel.Task, Encoded]()

    def start_of(self, request: ModelRequest, quirks: Quirks, encode: EncodeMessages) -> Encoded:
        """As much of this request's history as later requests will send in the same form."""
        task, end = trio.lowlevel.current_task(), _settled_length(request)
        known = self._by_task.pop(task, NOTHING)
        if not end:
            return NOTHING
        # A history may have been summarised or trimmed, so it is compared each time. That is
        # quick, since a message that is the same object isn't looked into.
        count = len(known.messages)
        written_for = request.model, quirks, encode
        is_same = known.written_for == written_for and known.messages == request.messages[:count]
        if not (is_same and count <= end and _can_cut(request.messages, count)):
            known, count = NOTHING, 0
        if count < end:
            added = encode(replace(request, messages=request.messages[count:end]), quirks)
            piece = Raw(msgspec.json.encode(added)[1:-1])
            known = Encoded(written_for, request.messages[:end], (*known.pieces, piece))
        self._by_task[task] = known
        return known


def _settled_length(request: ModelRequest) -> int:
    if not request.system:
        return 0  # the first message then takes the system prompt's cache mark
    replies = 0
    for length in range(len(request.messages) - 1, 0, -1):
        replies += _can_cut(request.messages, length)
        if replies == _OPEN_REPLIES:
            return length
    return 0


def _can_cut(messages: tuple[Message, ...], length: int) -> bool:
    """True just after a reply. Elsewhere, a protocol may merge two messages into one."""
    before, after = messages[length - 1], messages[length]
    is_reply = isinstance(before, AssistantTurn) and is_sent(before)
    return is_reply and not isinstance(after, AssistantTurn)

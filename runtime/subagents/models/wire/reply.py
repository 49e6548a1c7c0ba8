"""A streamed reply: bytes in, one whole turn out. Each protocol supplies the meaning of events."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import msgspec
import trio
from msgspec.structs import replace

from subagents.config.schema import MIB
from subagents.domain.failures import Failure
from subagents.domain.transcript import AssistantTurn, Usage
from subagents.models.classify import BAD_CALL, classify, error_body
from subagents.models.protocol import ModelError
from subagents.models.wire import surrogates
from subagents.models.wire.sse import EventDecoder
from subagents.models.wire.text_tools import CALL_TAG
from subagents.runloop import open_plain_nursery

CUT_SHORT = "the reply reached the model's output cap; raise the model's maxTokens"
REFUSED = "the model refused, or a content filter stopped it"
# The stop reasons, of any protocol, that mean a reply didn't end well. Others are a proper end.
_BAD_STOPS = {
    re.compile("context_(window|length)"): (
        Failure.OVERFLOW,
        "the reply filled the context window",
    ),
    re.compile(r"length|max_\w*tokens|token_limit"): (Failure.REJECTED, CUT_SHORT),
    re.compile("malformed_(function|tool)|unexpected_tool|too_many_tool|schema_enforcement"): (
        Failure.REJECTED,
        BAD_CALL,
    ),
    re.compile(
        "filter|sensitive|safety|refus|recitation|blocklist|prohibited|spii|guardrail|moderat"
    ): (Failure.REJECTED, REFUSED),
    re.compile("repetition"): (Failure.REJECTED, "the server stopped a reply that was looping"),
    re.compile(
        "error|abort|cancel|fail|time_?out|interrupt|insufficient|overload|malformed|^other$"
    ): (
        Failure.UNAVAILABLE,
        "the server gave up on the reply",
    ),
}
_GOOD_STOPS = frozenset({"stop", "tool_calls", "end_turn", "tool_use", "none", "completed"})
_KEEP_ALIVES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_NOT_FOR_THE_PROTOCOL = frozenset({b"error", *_KEEP_ALIVES})
_OPENING_BRACE, _BACKSLASH = b"{\\"
_START_BYTES = 4096
_PULSE_SECONDS = 0.1


@asynccontextmanager
async def signs_of_life(on_text: Callable[[str], None]) -> AsyncIterator[None]:
    """Keep a wait on our side, such as an import or a download, from counting as a stall."""

    async def pulse() -> None:
        while True:
            on_text("")
            await trio.sleep(_PULSE_SECONDS)

    async with open_plain_nursery() as nursery:
        nursery.start_soon(pulse)
        yield
        on_text("")
        nursery.cancel_scope.cancel()


class Reply(ABC):
    """One reply as it streams in.

    `is_whole` is set by the protocol's proper end, and `is_over` when nothing more is to come.
    `is_paused` means that the model wants the turn sent back, to carry on with it. `failure` is
    raised only at the end, so that the usage which follows a bad stop is still counted.
    """

    def __init__(self, on_text: Callable[[str], None], limit: int) -> None:
        # Whose server is answering, if that is known.
        self.preset = ""
        self.usage: Usage | None = None
        # The USD that the server says it has billed.
        self.cost: float | None = None
        self.is_whole = self.is_over = self.is_paused = False
        self.failure: ModelError | None = None
        self._text: list[str] = []
        self._on_text = on_text
        self._limit = self._room = limit
        # An event may repeat the request and the whole reply, with each byte escaped as six.
        self._event_limit = 6 * limit + 4 * MIB
        self._events = EventDecoder()
        self._has_stand_ins = self._stopped_for_calls = False
        # The body so far, in case it isn't an event stream. None once an event has come.
        self.first_bytes: bytes | None = b""

    @abstractmethod
    def read_event(self, name: bytes, data: bytes) -> None: ...

    def read_done(self) -> None:  # noqa: B027
        """Take note of `[DONE]`, which in most protocols proves nothing."""

    @abstractmethod
    def assemble(self) -> AssistantTurn: ...

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes of a stream of server-sent events."""
        if self.first_bytes is not None and len(self.first_bytes) < _START_BYTES:
            self.first_bytes += chunk[:_START_BYTES]
        if self._events.pending_bytes + len(chunk) > self._event_limit:
            raise self._too_long()
        for name, data in self._events.feed(chunk):
            if self.is_over:
                return
            self.first_bytes = None
            # This loop is most of a stream's cost, so ordinary events skip `_screened`.
            is_plain = data[0] == _OPENING_BRACE and _BACKSLASH not in data
            needs_a_look = not is_plain or name in _NOT_FOR_THE_PROTOCOL
            if needs_a_look and not (data := self._screened(name, data)):
                continue
            try:
                self.read_event(name, data)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise ModelError(f"the reply is malformed: {error}", Failure.UNAVAILABLE) from None

    def finish(self) -> AssistantTurn:
        """The turn, once the stream has ended. Raises `ModelError` unless it is whole."""
        if self.failure:
            raise self.failure
        if not self.is_whole:
            raise ModelError("the stream ended before the reply did", Failure.UNAVAILABLE)
        turn = self.assemble()
        # A call that is written in the text is read from there, or its model is corrected.
        if self._stopped_for_calls and not (turn.calls or CALL_TAG in turn.text):
            raise ModelError(BAD_CALL)
        if self.cost is not None:
            turn = replace(turn, cost=self.cost)
        if not self._has_stand_ins:
            return turn
        return replace(
            turn,
            text=surrogates.rejoined(turn.text),
            calls=tuple(replace(c, arguments=surrogates.rejoined(c.arguments)) for c in turn.calls),
            reasoning=tuple(map(surrogates.rejoined, turn.reasoning)),
        )

    def judge_stop(self, reason: str, details: str = "") -> None:
        """Fail the reply if the reason that the server gave for its end is a bad one."""
        if (word := reason[:100].lower()) in _GOOD_STOPS:
            self._stopped_for_calls = word in ("tool_calls", "tool_use")
            return
        for pattern, (kind, cause) in _BAD_STOPS.items():
            if pattern.search(word):
                message = f'{cause} ("{reason[:100]}"){": " if details else ""}{details}'
                self.failure = self.failure or ModelError(message, kind)
                return

    def add_text(self, piece: str, shown: str | None = None) -> None:
        """Add to the reply's text. `shown` is what to stream, if not the piece itself."""
        self.count_bytes(piece)
        self._text.append(piece)
        shown = piece if shown is None else shown
        self._on_text(surrogates.without_stand_ins(shown) if self._has_stand_ins else shown)

    def add_hidden(self, piece: str) -> None:
        """Note content that isn't the reply's text, which shows that the model is at work."""
        self.count_bytes(piece)
        self._on_text("")

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def content_bytes(self) -> int:
        """The size of the text, reasoning and tool calls so far."""
        return self._limit - self._room

    def count_bytes(self, piece: str) -> None:
        self._room -= len(piece) if piece.isascii() else len(piece.encode())
        if self._room < 0:
            raise self._too_long()

    def _screened(self, name: bytes, data: bytes) -> bytes:
        """Deal with what all protocols share, and give what is left for this one to read."""
        if data.startswith(b"[DONE]"):
            self.is_over = True
            self.read_done()
        elif name == b"error":
            raise classify(error_body(data))
        elif name not in _KEEP_ALIVES:
            readable = surrogates.with_stand_ins(data)
            self._has_stand_ins |= readable != data
            return readable
        return b""

    def _too_long(self) -> ModelError:
        return ModelError(f"the reply is over maxReplyBytes ({self._limit:,})")

"""A streamed reply: bytes in, one whole turn out. Each protocol supplies the meaning of events."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import msgspec
import trio

from subagents.config.schema import MIB
from subagents.domain.failures import Failure
from subagents.domain.transcript import AssistantTurn, Usage
from subagents.models.protocol import ModelError
from subagents.runloop import open_plain_nursery

CUT_SHORT = "the reply reached the model's output cap; raise the model's maxTokens"
REFUSED = "the model refused, or a content filter stopped it"
_START_BYTES = 4096
_PULSE_SECONDS = 0.1


@asynccontextmanager
async def signs_of_life(on_text: Callable[[str], None]) -> AsyncIterator[None]:
    """Keep a wait that is ours, such as an import or a download, from counting as a stall."""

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
    """`whole` is set by the protocol's proper end, and `over` when nothing more is to come.

    `paused` means that the model wants the turn sent back, to carry on with it.
    """

    def __init__(self, on_text: Callable[[str], None], limit: int) -> None:
        self.usage: Usage | None = None
        self.whole = self.over = self.paused = False
        self.rejection = ""
        self._text: list[str] = []
        self._on_text = on_text
        self._limit = self._room = limit
        self._unread = bytearray()
        self._data: list[bytes] = []
        self._after_cr = False
        self._pending_bytes = 0
        self.start: bytes | None = b""
        """The first bytes, while no event has come: it may be no event stream at all."""

    @abstractmethod
    def read_event(self, data: bytes) -> None: ...

    @abstractmethod
    def assemble(self) -> AssistantTurn: ...

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes of a stream of server-sent events."""
        if self.start is not None and len(self.start) < _START_BYTES:
            self.start += chunk[:_START_BYTES]
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        # An event may repeat the request and the whole reply, with each byte escaped as six.
        self._pending_bytes += len(chunk)
        if self._pending_bytes > 6 * self._limit + 4 * MIB:
            raise self._too_long()
        # Unlike text, bytes are split at CR and LF alone.
        for line in chunk.splitlines(keepends=True):
            if line[-1] not in b"\r\n":
                self._unread += line
                continue
            if self._unread:
                line = bytes(self._unread) + line
                self._unread.clear()
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif line[0] in b"\r\n":
                self._end_event()

    def finish(self) -> AssistantTurn:
        """The turn, once the stream has ended. Raises `ModelError` unless it is whole."""
        if self.rejection:
            raise ModelError(self.rejection)
        if not self.whole:
            raise ModelError("the stream ended before the reply did", Failure.UNAVAILABLE)
        return self.assemble()

    def add_text(self, piece: str) -> None:
        self.count(piece)
        self._text.append(piece)
        self._on_text(piece)

    def add_other(self, piece: str) -> None:
        """Note content that isn't the reply's text, which shows that the model is at work."""
        self.count(piece)
        self._on_text("")

    @property
    def text(self) -> str:
        return "".join(self._text)

    def count(self, piece: str) -> None:
        self._room -= len(piece) if piece.isascii() else len(piece.encode())
        if self._room < 0:
            raise self._too_long()

    def _end_event(self) -> None:
        data = b"".join(self._data).strip()
        self._data.clear()
        self._pending_bytes = 0
        if data and not self.over:
            self.start = None
            try:
                self.read_event(data)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise ModelError(f"the reply is malformed: {error}", Failure.UNAVAILABLE) from None

    def _too_long(self) -> ModelError:
        return ModelError(f"the reply is over maxReplyBytes ({self._limit:,})")

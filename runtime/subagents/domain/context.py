"""What a model is sent. It depends only on the stored entries, so it is the same on a resume."""

import re
import zlib
from collections.abc import Iterable, Sequence

import msgspec

from subagents.domain import prompt
from subagents.domain.attachments import with_common_start
from subagents.domain.history import last_batch, repair
from subagents.domain.schemas import ToolSchema
from subagents.domain.tool_calls import bare_id
from subagents.domain.transcript import (
    AssistantTurn,
    Entry,
    Message,
    Summary,
    SummaryDraft,
    ToolCall,
    ToolResult,
    UserTurn,
    Window,
)

BYTES_PER_TOKEN = 3  # prose has more, and code about this many

# How many cut results a session keeps whole. Past either limit, the oldest go.
MOST_KEPT_RESULTS = 1000
MOST_KEPT_BYTES = 256 * 1024 * 1024
# Their folder is named for the session's first run, with this suffix.
KEPT_FOLDER_SUFFIX = ".results"
KEPT_NAME = re.compile(r"result-[0-9a-f]{8}\.txt")

# Stands where a discarded reply was, so that roles alternate and no earlier message is added to.
LOST_TURN = AssistantTurn("[This reply was discarded.]")

_IMAGE_TOKENS = 1600
_FRAME_TOKENS = 12
_NO_SUMMARY = Summary("", 0, 0, (), ())


def text_size(text: str) -> int:
    """Tokens, as a first guess."""
    return (len(text) if text.isascii() else len(text.encode())) // BYTES_PER_TOKEN


def size(message: Message) -> int:
    tokens = text_size(message.text) + _FRAME_TOKENS
    if not isinstance(message, AssistantTurn):
        return tokens + _IMAGE_TOKENS * len(message.images)
    calls = sum(text_size(call.arguments) + 2 * _FRAME_TOKENS for call in message.calls)
    return tokens + calls + sum(map(text_size, message.reasoning)) // 2  # much is a signature


class Context:
    """A session since its last summary. Adding an entry is the same as loading it.

    `windows` has what overflow errors have shown, by model. `draft` is a summary under way.
    """

    __slots__ = (
        "_call_ids",
        "_fresh",
        "_sizes",
        "_streak",
        "draft",
        "messages",
        "summary",
        "system",
        "tools",
        "windows",
    )

    def __init__(
        self, system: str, tools: tuple[ToolSchema, ...], history: Sequence[Entry]
    ) -> None:
        self.system, self.tools = system, tools
        self.messages: list[Message] = []
        self.summary = _NO_SUMMARY
        self.draft: SummaryDraft | None = None
        self.windows: dict[str, int] = {}
        # Where the messages that came after the summary begin.
        self._fresh = 0
        # A cache for `repeats`: the number of messages at its last call, and then its result.
        self._streak: tuple[int, int, int] | None = None
        # The guessed size of the request up to each message. It is extended only when asked for.
        self._sizes: list[int] = []
        self._call_ids: set[str] | None = None
        first = max((at for at, e in enumerate(history) if isinstance(e, Summary)), default=0)
        for entry in history[first:]:
            if not isinstance(entry, Message):
                self.add(entry)
        for message in repair(history[first:], leave_open=True):
            self.add(message)

    def set_tools(self, tools: tuple[ToolSchema, ...]) -> None:
        if tools != self.tools:
            self.tools = tools
            self._sizes.clear()

    def add(self, entry: Entry) -> None:
        if isinstance(entry, UserTurn) and entry.common and self.messages:
            opening = self.messages[0]
            assert isinstance(opening, UserTurn)
            self.messages[0] = with_common_start(entry.text, opening)
            self._sizes.clear()
        elif isinstance(entry, Message):
            if entry.text.startswith(prompt.LOST_REPLY) and prompt.is_notice(entry):
                self.messages.append(LOST_TURN)
            self.messages.append(entry)
        elif isinstance(entry, Summary):
            told = prompt.summary_turn(entry.text, entry.turns, entry.reminder)
            self.messages[:] = [*entry.held, told, *entry.recent]
            self.summary, self.draft, self.windows = entry, None, dict(entry.windows)
            self._fresh, self._sizes, self._call_ids = len(self.messages), [], None
            self._streak = None
        elif isinstance(entry, SummaryDraft):
            self.draft = entry
        elif isinstance(entry, Window):
            self.windows[entry.model] = entry.tokens

    @property
    def call_ids(self) -> set[str]:
        """The bare ids in use. Whoever makes a new one adds it here."""
        if self._call_ids is None:
            results = [m.call_id for m in self.messages if isinstance(m, ToolResult)]
            self._call_ids = set(map(bare_id, results))
        return self._call_ids

    @property
    def latest_model(self) -> str | None:
        for message in reversed(self.messages):
            if isinstance(message, AssistantTurn) and message.model:
                return message.model
        return None

    def tokens(self, end: int | None = None) -> int:
        """An estimate for a request with the messages before `end`. No batch may be open."""
        end = len(self.messages) if end is None else end
        measured, density = self._measurement()
        known = self.guess(min(measured, end))
        return int(known * density + (self.guess(end) - known) * max(density, 1))

    def guess(self, end: int) -> int:
        """The size of a request with the messages before `end`, as `size` counts."""
        sizes = self._sizes
        if not sizes:
            schemas = len(msgspec.json.encode(self.tools)) // BYTES_PER_TOKEN
            sizes.append(text_size(self.system) + schemas)
        for message in self.messages[len(sizes) - 1 : end]:
            sizes.append(sizes[-1] + size(message))
        return sizes[end]

    def common_bytes(self) -> int:
        """The rough size of the prefix that all the members of its group send."""
        chars, images = getattr(self.messages[0], "common", None) or (0, 0)
        return (self.guess(0) + images * _IMAGE_TOKENS) * BYTES_PER_TOKEN + chars

    @property
    def density(self) -> float:
        """Real tokens for each that `size` counts."""
        return self._measurement()[1]

    def repeats(self) -> tuple[int, int]:
        """How many batches in a row had the latest's calls and results, and their checksum."""
        self._streak = (len(self.messages), *self._count_repeats())
        return self._streak[1:]

    def _count_repeats(self) -> tuple[int, int]:
        messages, end, times, latest = self.messages, len(self.messages), 0, 0
        while end > self._fresh:
            if times and self._streak and self._streak[0] == end:
                return times + self._streak[1] * (self._streak[2] == latest), latest
            if prompt.is_notice(messages[end - 1]):
                end -= 1
                continue
            start, calls = last_batch(messages, end)
            results = messages[start:end]
            if not calls or any(map(_is_still_waiting, results)):
                return times, latest
            checksum = _checksum(calls, results)
            if times and checksum != latest:
                return times, latest
            times, latest, end = times + 1, checksum, start - 1
        if times and latest != self.summary.repeated:
            return times, latest
        return times + self.summary.repeats, self.summary.repeated

    def notices_in_a_row(self, opening: str) -> int:
        """How many notices start with `opening`, since the latest tool result or user message."""
        count = 0
        for message in reversed(self.messages):
            if prompt.is_notice(message):
                count += message.text.startswith(opening)
            elif not isinstance(message, AssistantTurn):
                break
        return count

    def _measurement(self) -> tuple[int, float]:
        """How many messages the latest reply's usage counted, and the density that it shows."""
        for at in range(len(self.messages) - 1, self._fresh - 1, -1):
            turn = self.messages[at]
            if isinstance(turn, AssistantTurn) and turn is not LOST_TURN:
                density = turn.usage.input / max(self.guess(at), 1) if turn.usage else 0
                # A lower figure is ignored, as some servers don't count their cached tokens.
                if density >= 0.5:
                    return at, min(density, BYTES_PER_TOKEN)
                break
        return self._fresh, self.summary.density


def _is_still_waiting(result: Message) -> bool:
    return isinstance(result, ToolResult) and result.waited


def _checksum(calls: Iterable[ToolCall], results: Iterable[Message]) -> int:
    checksum = 0
    for call, result in zip(calls, results, strict=False):
        checksum = zlib.crc32(f"{call.name}\0{call.arguments}\0{result.text}".encode(), checksum)
        for image in result.images if isinstance(result, UserTurn | ToolResult) else ():
            checksum = zlib.crc32(image.data, checksum)
    return checksum

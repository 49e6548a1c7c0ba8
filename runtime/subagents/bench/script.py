"""What a played run does, and the model and the tool that play it in this process."""

import math
import random
from collections.abc import Callable, Sequence
from functools import lru_cache

import trio
from msgspec import Struct

from subagents.domain.failures import Failure
from subagents.domain.transcript import AssistantTurn, Message, ToolCall, Usage
from subagents.models.protocol import ModelError, ModelRequest

PROVIDER = "bench"
MODEL = f"{PROVIDER}/played"
INSTRUCTIONS = "You are a careful calculator."
TASK = "What is 19 plus 23?"
TOOL = "add"
# The tool's name when a host's own are there too. On a server, each call is an error.
TOOL_BESIDE_OTHERS = "bench_add"
ARGUMENTS = '{"a":19,"b":23}'
ANSWER = "The sum is 42."
CALL_ID_PREFIX = "call_"

_CHARS_AN_EVENT = 4  # about one token
_USAGE = Usage(input=10, output=5)


class Script(Struct, frozen=True, kw_only=True):
    """A run is `turns` model calls, each but the last of which asks for one call of `tool`.

    A model call is silent for `latency` seconds, and `failure_rate` of them then fail as an
    overloaded provider's would. With a `pace`, in events a second, every reply streams
    `reply_chars` of text. Without one, only the last has text, and it comes at once.
    """

    turns: int = 2
    latency: float = 0
    tool_time: float = 0
    reply_chars: int = 0
    pace: float = 0
    failure_rate: float = 0
    tool: str = TOOL
    arguments: str | None = None
    seed: int = 0

    @property
    def answer(self) -> str:
        return ANSWER.ljust(self.reply_chars, ".")

    @property
    def seconds(self) -> float:
        """How long a run would take if the runtime cost nothing."""
        streaming = (len(self.pieces(0)) - 1) / self.pace if self.pace else 0
        return self.turns * (self.latency + streaming) + (self.turns - 1) * self.tool_time

    def pieces(self, turn: int) -> list[str]:
        """The text of a reply, as it is sent. Turns count from 0."""
        text = self.answer
        if self.pace:
            return [text[at : at + _CHARS_AN_EVENT] for at in range(0, len(text), _CHARS_AN_EVENT)]
        return [text] if turn >= self.turns - 1 else []

    def call(self, turn: int) -> ToolCall | None:
        if turn >= self.turns - 1:
            return None
        # The calls differ, or a long run would be stopped for looping.
        arguments = self.arguments or f'{{"a":{19 + turn},"b":{23 - turn}}}'
        return ToolCall(f"{CALL_ID_PREFIX}{turn}", self.tool, arguments)


class Player:
    """A `Model` that follows a script, and its tool. Both count their calls."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.model_calls = self.tool_calls = 0
        self._random = random.Random(script.seed)
        # Replies are cached, as the time to write them would count as the runtime's.
        self._reply = lru_cache(maxsize=64)(self._write_reply)

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantTurn:
        script = self.script
        self.model_calls += 1
        if script.latency == math.inf:
            await trio.sleep_forever()  # with no timer, which would count as the run's memory
        await trio.sleep(script.latency)
        if script.failure_rate and self._random.random() < script.failure_rate:
            raise ModelError("overloaded", Failure.UNAVAILABLE)
        pieces, calls = self._reply(_next_turn(request.messages, script))
        began = trio.current_time() if script.pace else 0
        for number, piece in enumerate(pieces):
            if number:
                await trio.sleep_until(began + number / script.pace)
            on_text(piece)
        # The empty piece forces a copy, so that each run's text takes memory as a real one's does.
        return AssistantTurn("".join([*pieces, ""]), calls, _USAGE)

    def _write_reply(self, turn: int) -> tuple[list[str], tuple[ToolCall, ...]]:
        call = self.script.call(turn)
        return self.script.pieces(turn), (call,) if call else ()

    async def add(self, a: int, b: int) -> str:
        """Add two integers."""
        self.tool_calls += 1
        if self.script.tool_time:
            await trio.sleep(self.script.tool_time)
        else:
            await trio.lowlevel.checkpoint()
        return str(a + b)


def _next_turn(messages: Sequence[Message], script: Script) -> int:
    """Read from the last call's id, as steers and summaries change the number of messages."""
    for message in reversed(messages):
        if isinstance(message, AssistantTurn):
            number = message.calls[0].id.removeprefix(CALL_ID_PREFIX) if message.calls else ""
            return int(number) + 1 if number.isdecimal() else script.turns
    return 0

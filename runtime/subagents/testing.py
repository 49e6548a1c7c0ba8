"""A scripted model, for testing a host without a provider."""

import inspect
import math
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from typing import Any, TypeAlias

import msgspec
import trio
from msgspec.structs import replace

from subagents.domain import prompt
from subagents.domain.failures import Failure
from subagents.domain.transcript import AssistantTurn, ToolCall, Usage
from subagents.models.protocol import ModelError, ModelRequest

__all__ = ["ScriptedModel", "call", "hang"]

Reply: TypeAlias = str | ToolCall | Sequence[ToolCall] | AssistantTurn | BaseException
Step: TypeAlias = Reply | Callable[[ModelRequest], Reply | Awaitable[Reply]]

_USAGE = Usage(input=10, output=5)
_SUMMARY = "The script has been followed so far."


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A step in which the model calls the tool `name` with `arguments`.

    Put several in a list, for one reply that makes them all.
    """
    return ToolCall("", name, msgspec.json.encode(arguments).decode())


async def hang(request: ModelRequest) -> Reply:
    """A step in which the model never answers the `request`, until it is cancelled."""
    while True:
        await _sleep(math.inf)


async def _sleep(seconds: float) -> None:
    if trio.lowlevel.in_trio_task():
        await trio.sleep(seconds)
    else:  # under `subagents.aio`, models run on the host's loop
        import asyncio

        await asyncio.sleep(seconds)


def _now() -> float:
    return trio.current_time() if trio.lowlevel.in_trio_task() else time.monotonic()


class ScriptedModel:
    """A `Model` whose nth reply in a session is the nth of its `steps`. The last step repeats.

    A step is a final text, a `call`, a list of calls, a whole `AssistantTurn`, an exception to
    raise, or a plain or async function of the request that returns one of those. The position comes
    from the transcript, so one script serves many runs at once, and resumed ones.

    A request for a summary uses no step. It gets a stock text, unless the next step is a function
    that gives it another.

    Each reply takes `latency` seconds and reports `usage`. Every request is kept in `requests`.
    """

    def __init__(self, *steps: Step, latency: float = 0, usage: Usage | None = _USAGE) -> None:
        self.requests: list[ModelRequest] = []
        self._steps = steps or ("Done.",)
        self._latency = latency
        self._usage = usage
        self._outage: tuple[float, ModelError] | None = None

    def fail_for(self, seconds: float, error: ModelError | None = None) -> None:
        """Fail every request for the next `seconds`, with `error` or else as an HTTP 503 does.

        The script then goes on where it was. It follows trio's clock, so also a virtual one.
        """
        error = error or ModelError("HTTP 503 (scripted)", Failure.UNAVAILABLE, transient=True)
        self._outage = _now() + seconds, error

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantTurn:
        """Play the step that `request` has reached, and pass its text to `on_text` word by word.

        A cancelled call uses no step.
        """
        self.requests.append(request)
        position = sum(isinstance(message, AssistantTurn) for message in request.messages)
        position += prompt.summarised_turns(request.messages)
        step = self._steps[min(position, len(self._steps) - 1)]
        wants_summary = prompt.asks_for_summary(request.messages)
        if wants_summary and not callable(step):
            step = _SUMMARY
        await _sleep(self._latency)
        if self._outage and _now() < self._outage[0]:
            raise copy(self._outage[1])  # raising one object again would grow its traceback
        made = step(request) if callable(step) else step
        reply = await made if inspect.isawaitable(made) else made
        if isinstance(reply, BaseException):
            raise reply
        if isinstance(reply, str):
            reply = AssistantTurn(reply)
        elif not isinstance(reply, AssistantTurn):
            reply = AssistantTurn(calls=(reply,) if isinstance(reply, ToolCall) else tuple(reply))
        if wants_summary and reply.calls:
            reply = AssistantTurn(_SUMMARY)
        for word in (
            re.findall(r"\S+\s*|\s+", reply.text) if len(reply.text) < 1000 else [reply.text]
        ):
            on_text(word)
        return replace(reply, usage=reply.usage or self._usage)

"""A supervisor with a synthetic model, a tool and a sink, each of which counts its calls."""

import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import attrs
import trio

from subagents import Announce, Outcome, Status, Supervisor, Usage, open_supervisor
from subagents.domain.failures import Failure
from subagents.domain.transcript import AssistantTurn, ToolCall
from subagents.models.protocol import ModelError, ModelRequest
from subagents.runloop import open_plain_nursery

T = TypeVar("T")

INSTRUCTIONS = "You are a careful calculator."
TASK = "What is 19 plus 23?"
ARGUMENTS = '{"a":19,"b":23}'
ANSWER = "The sum is 42."

MODEL = "bench/adder"
SILENT_MODEL = "bench/silent"

_USAGE = Usage(input=10, output=5)


@attrs.define(eq=False)
class Work:
    """What each run does: `tool_turns` calls to `add`, a model call before each, then the answer.

    A model call takes `latency` seconds, or yields to the loop once, and `failure_rate` of them
    fail as an overloaded provider's would. The answer is padded to `result_chars`.
    """

    latency: float = 0
    failure_rate: float = 0
    tool_turns: int = 1
    result_chars: int = 0
    model_calls: int = attrs.field(default=0, init=False)
    tool_calls: int = attrs.field(default=0, init=False)
    announces: Counter[Status] = attrs.field(factory=Counter, init=False)
    _random: random.Random = attrs.field(factory=lambda: random.Random(0), init=False)

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantTurn:
        self.model_calls += 1
        await trio.sleep(self.latency)
        if self.failure_rate and self._random.random() < self.failure_rate:
            raise ModelError("overloaded", Failure.UNAVAILABLE)
        if (turn := len(request.messages) // 2) < self.tool_turns:
            # Later calls differ, or the run would be stopped for looping.
            arguments = f'{{"a":{turn},"b":23}}' if turn else ARGUMENTS
            return AssistantTurn(calls=(ToolCall(f"c{turn}", "add", arguments),), usage=_USAGE)
        answer = ANSWER.ljust(self.result_chars, ".")
        on_text(answer)
        return AssistantTurn(answer, usage=_USAGE)

    async def add(self, a: int, b: int) -> str:
        """Add two integers."""
        self.tool_calls += 1
        await trio.lowlevel.checkpoint()
        return str(a + b)

    async def hear(self, announce: Announce) -> None:
        self.announces[announce.status] += 1


class SilentModel:
    """Never answers, so its runs stay live until they are killed."""

    waiting = 0

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantTurn:
        self.waiting += 1
        try:
            await trio.sleep_forever()
        finally:
            self.waiting -= 1


class SyntheticHost:
    def __init__(self, supervisor: Supervisor, work: Work, silent: SilentModel) -> None:
        self.supervisor, self.work, self.silent = supervisor, work, silent
        self.requester = supervisor.requester()

    async def drive(
        self, runs: int, callers: int, on_end: Callable[[Outcome, float, float], None]
    ) -> None:
        """Have `callers` tasks each spawn a run and wait for it, until `runs` are announced.

        `on_end` gets each outcome, and the seconds until its run was accepted and had ended.
        """

        async def spawn_and_wait(_: int) -> None:
            began = time.perf_counter()
            run = await self.requester.spawn(TASK)
            accepted = time.perf_counter()
            on_end(await run.wait(), accepted - began, time.perf_counter() - began)

        await for_each(range(runs), min(callers, runs), spawn_and_wait)
        await self.settle()

    async def settle(self) -> None:
        """Wait until every announce has been delivered, and that has been stored."""
        while (await self.supervisor.load()).pending_announces:  # noqa: ASYNC110
            await trio.sleep(0.005)


async def for_each(items: Iterable[T], tasks: int, action: Callable[[T], Awaitable[Any]]) -> None:
    """Share the items between this many tasks."""
    remaining = iter(items)

    async def take_turns() -> None:
        for item in remaining:
            await action(item)

    async with open_plain_nursery(first_only=True) as nursery:
        for _ in range(tasks):
            nursery.start_soon(take_turns)


@asynccontextmanager
async def open_synthetic_host(
    work: Work,
    concurrency: int,
    state_dir: Path | None = None,
    *,
    base_url: str | None = None,
    api: str = "openai-completions",
    retain_days: float = 30,
    database: str | None = None,
) -> AsyncIterator[SyntheticHost]:
    """Only the caps differ from a host's defaults, and `add` is the only tool.

    With `base_url`, the model is the server there, which speaks `api`.
    """
    limits = {
        "maxConcurrent": concurrency,
        "maxChildrenPerAgent": concurrency,
        "retainDays": retain_days,
        # Far from the limit, near which a child is sent a warning that `Work` would miscount.
        "budget": {"turns": 10 * (work.tool_turns + 1)},
    }
    defaults = {"model": MODEL, "instructions": INSTRUCTIONS, "subagents": limits}
    config: dict[str, Any] = {"agents": {"defaults": defaults}, "tools": {"profile": "minimal"}}
    if base_url:
        defaults["model"] = "remote/adder"
        provider = {
            "baseUrl": base_url,
            "api": api,
            "apiKey": "unused",
            "models": [{"id": "adder"}],
        }
        config["models"] = {"providers": {"remote": provider}}
    silent = SilentModel()
    async with open_supervisor(
        config,
        state_dir=state_dir,
        database=database,
        tools=[work.add],
        models={MODEL: work, SILENT_MODEL: silent},
        on_announce=work.hear,
    ) as supervisor:
        yield SyntheticHost(supervisor, work, silent)

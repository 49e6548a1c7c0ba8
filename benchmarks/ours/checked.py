"""Drives the host of `subagents bench`, and checks that all of the work was done."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import trio

from benchmarks import provider
from benchmarks.meter import WARM_UP_RUNS, expect
from subagents import Outcome, Run, Status
from subagents.bench.synthetic_host import (
    ANSWER,
    SILENT_MODEL,
    TASK,
    SyntheticHost,
    Work,
    for_each,
    open_synthetic_host,
)

# Enough to fill a commit, and too few to show in the memory of the runs that they start.
_CALLERS = 64


@asynccontextmanager
async def open_warm_rig(
    work: Work, concurrency: int, state_dir: Path | None, **options: Any
) -> AsyncIterator[SyntheticHost]:
    async with open_synthetic_host(
        work, max(concurrency, WARM_UP_RUNS), state_dir, **options
    ) as host:
        await complete(host, WARM_UP_RUNS, WARM_UP_RUNS, remote="base_url" in options)
        yield host


@contextmanager
def expecting(work: Work, runs: int, *, remote: bool = False) -> Iterator[None]:
    """Within the block, exactly this many runs must do all their work and be announced."""
    work.model_calls = work.tool_calls = 0
    work.announces.clear()
    yield
    expect("model calls", work.model_calls, 0 if remote else runs * (work.tool_turns + 1))
    expect("tool calls", work.tool_calls, runs * work.tool_turns)
    expect("announces", work.announces, Counter({Status.SUCCESS: runs}))


async def complete(
    host: SyntheticHost,
    runs: int,
    callers: int,
    *,
    remote: bool = False,
    on_end: Callable[[], None] | None = None,
) -> None:
    answer = provider.ANSWER if remote else ANSWER.ljust(host.work.result_chars, ".")

    def check(outcome: Outcome, *_: float) -> None:
        expect("a result", outcome.error or outcome.result, answer)
        if on_end:
            on_end()

    with expecting(host.work, runs, remote=remote):
        await host.drive(runs, callers, check)


async def park(host: SyntheticHost, count: int) -> list[Run]:
    """Start runs, and return when each is waiting in its first model call."""
    runs: list[Run] = []

    async def spawn(_: int) -> None:
        runs.append(await host.requester.spawn(TASK, model=SILENT_MODEL))

    await for_each(range(count), _CALLERS, spawn)
    await until(lambda: host.silent.waiting == count)
    return runs


async def kill_all(host: SyntheticHost, runs: list[Run]) -> None:
    await for_each(runs, _CALLERS, Run.kill)
    await host.settle()
    expect("announces of kills", host.work.announces[Status.KILLED], len(runs))
    expect("model calls left open", host.silent.waiting, 0)


async def until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.005)

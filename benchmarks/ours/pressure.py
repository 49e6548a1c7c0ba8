"""How the runtime and its host fare when it is full or busy."""

import random
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

import trio

from benchmarks.meter import Figures, Stopwatch, expect
from benchmarks.ours.checked import expecting, kill_all, open_warm_rig, park, until
from subagents import Status
from subagents.bench.load import peak_rss_mib, percentiles
from subagents.bench.synthetic_host import SILENT_MODEL, TASK, Work

T = TypeVar("T")

LOADED_MODEL_SECONDS = 0.5
_TICK_SECONDS = 0.001


async def hold(runs: int, state_dir: Path | None) -> Figures:
    """This many runs are live at once; then all are killed and announced."""
    async with open_warm_rig(Work(), runs, state_dir) as host:
        began = time.perf_counter()
        parked = await park(host, runs)
        full = time.perf_counter()
        await kill_all(host, parked)
        seconds = {"spawn_seconds": full - began, "kill_seconds": time.perf_counter() - full}
    return {"peak_rss_mib": peak_rss_mib()} | seconds


async def latency(live: int, state_dir: Path | None) -> Figures:
    """Spawn, steer and kill one run after another, while this many others come and go."""
    seconds: dict[str, list[float]] = defaultdict(list)
    probes, pauses, probing = max(1, live // 2), random.Random(0), True

    async def timed(name: str, operation: Awaitable[T]) -> T:
        await trio.sleep(pauses.uniform(0, 0.002))
        began = time.perf_counter()
        result = await operation
        seconds[name].append(time.perf_counter() - began)
        return result

    async def keep_one_live(delay: float) -> None:
        await trio.sleep(delay)  # so that the load is even, and not in waves
        while probing:
            outcome = await (await host.requester.spawn(TASK)).wait()
            expect("a run of the load", outcome.status, Status.SUCCESS)

    async with open_warm_rig(Work(), live + 1, state_dir) as host, trio.open_nursery() as nursery:
        host.work.latency, heard = LOADED_MODEL_SECONDS, host.work.announces
        for index in range(live):
            nursery.start_soon(keep_one_live, 2 * LOADED_MODEL_SECONDS * index / live)
        await trio.sleep(2 * LOADED_MODEL_SECONDS)
        before, began = heard[Status.SUCCESS], time.perf_counter()
        for _ in range(probes):
            run = await timed("spawn", host.requester.spawn(TASK, model=SILENT_MODEL))
            expect("a steer's acceptance", await timed("steer", run.steer("Show the work.")), True)
            expect("a kill's effect", await timed("kill", run.kill()), True)
        rate = (heard[Status.SUCCESS] - before) / (time.perf_counter() - began)
        probing = False
    expect("announces of kills", heard[Status.KILLED], probes)
    figures = {"load_runs_per_second": rate}
    for name, times in seconds.items():
        spread = percentiles(times)
        figures |= {f"{name}_p50_ms": spread.p50, f"{name}_p99_ms": spread.p99}
    return figures


async def burst_from_one_task(runs: int, state_dir: Path | None) -> Figures:
    """One task spawns in a loop, and waits for the results afterwards."""
    async with open_warm_rig(Work(), runs, state_dir) as host:
        with expecting(host.work, runs):
            async with _watching_for_stalls() as figures:
                await host.requester.wait([await host.requester.spawn(TASK) for _ in range(runs)])
                await host.settle()
    return figures


async def burst_from_many_tasks(runs: int, state_dir: Path | None) -> Figures:
    """Each spawn has a task of its own. They are made beforehand, and all woken at once."""
    go, ready = trio.Event(), 0

    async def spawn_and_wait() -> None:
        nonlocal ready
        ready += 1
        await go.wait()
        await (await host.requester.spawn(TASK)).wait()

    async def callers() -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(runs):
                nursery.start_soon(spawn_and_wait)
        finished.set()

    finished = trio.Event()
    async with open_warm_rig(Work(), runs, state_dir) as host, trio.open_nursery() as nursery:
        nursery.start_soon(callers)
        await until(lambda: ready == runs)
        with expecting(host.work, runs):
            async with _watching_for_stalls() as figures:
                go.set()
                await finished.wait()
                await host.settle()
    return figures


@asynccontextmanager
async def _watching_for_stalls() -> AsyncIterator[Figures]:
    """Stands for the host's other work: a task that wants to run every millisecond."""
    figures: Figures = {}
    watch, longest, watching = Stopwatch(), 0.0, True

    async def tick() -> None:
        nonlocal longest
        last = 0.0
        while watching:
            await trio.sleep(_TICK_SECONDS)
            now = watch.wall
            longest, last = max(longest, now - last), now

    async with trio.open_nursery() as nursery:
        nursery.start_soon(tick)
        await trio.lowlevel.checkpoint()
        yield figures
        seconds, watching = watch.wall, False
    figures.update(stall_ms=longest * 1e3, burst_ms=seconds * 1e3, stall_share=longest / seconds)

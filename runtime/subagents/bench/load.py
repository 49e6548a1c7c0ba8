"""Runs a load of the user's choosing, and sums it up."""

import math
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from subagents import Outcome
from subagents.bench.synthetic_host import Work, open_synthetic_host


class Percentiles(Struct, frozen=True):
    """In milliseconds."""

    p50: float
    p90: float
    p99: float
    max: float


class Report(Struct, frozen=True, rename="camel"):
    """CPU is the whole process's. `spawn_ms` ends at acceptance, and `run_ms` at the outcome."""

    runs: int
    concurrency: int
    store: str
    statuses: dict[str, int]
    announces: int
    model_calls: int
    tool_calls: int
    seconds: float
    runs_per_second: float
    cpu_us_per_run: float
    peak_rss_mib: float
    spawn_ms: Percentiles
    run_ms: Percentiles


def percentiles(seconds: Sequence[float]) -> Percentiles:
    """By nearest rank, so that each is a time that was really measured."""
    ordered = sorted(seconds)
    ranks = (math.ceil(len(ordered) * percent / 100) for percent in (50, 90, 99, 100))
    return Percentiles(*(ordered[rank - 1] * 1e3 for rank in ranks))


def peak_rss_mib() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


async def run_load(
    work: Work, runs: int, concurrency: int, state_dir: Path | None, on_end: Callable[[], None]
) -> Report:
    """Keep `concurrency` runs live until `runs` have ended. Raises as `open_supervisor` does."""
    statuses: Counter[str] = Counter()
    spawn_seconds: list[float] = []
    run_seconds: list[float] = []

    def record(outcome: Outcome, accepted: float, ended: float) -> None:
        statuses[outcome.status.value] += 1
        spawn_seconds.append(accepted)
        run_seconds.append(ended)
        on_end()

    async with open_synthetic_host(work, concurrency, state_dir) as host:
        cpu, began = time.process_time(), time.perf_counter()
        await host.drive(runs, concurrency, record)
        cpu, seconds = time.process_time() - cpu, time.perf_counter() - began
    return Report(
        runs=runs,
        concurrency=concurrency,
        store="durable" if state_dir else "memory",
        statuses=dict(statuses),
        announces=work.announces.total(),
        model_calls=work.model_calls,
        tool_calls=work.tool_calls,
        seconds=seconds,
        runs_per_second=runs / seconds,
        cpu_us_per_run=cpu / runs * 1e6,
        peak_rss_mib=peak_rss_mib(),
        spawn_ms=percentiles(spawn_seconds),
        run_ms=percentiles(run_seconds),
    )

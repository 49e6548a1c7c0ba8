"""The workloads that the peers run too."""

from pathlib import Path

from benchmarks.meter import Figures, Stopwatch, rss_kib
from benchmarks.ours.checked import complete, kill_all, open_warm_rig, park
from benchmarks.provider import serving
from subagents.bench.synthetic_host import Work


async def work(runs: int, state_dir: Path | None) -> Figures:
    """W: this many runs at once, each a model call, a tool call and a second model call."""
    async with open_warm_rig(Work(), runs, state_dir) as host:
        watch = Stopwatch()
        await complete(host, runs, runs)
        return watch.per_run(runs)


async def memory(runs: int, state_dir: Path | None) -> Figures:
    """M: the resident memory that each run adds while it waits for its model."""
    async with open_warm_rig(Work(), runs, state_dir) as host:
        before = rss_kib()
        parked = await park(host, runs)
        grown = rss_kib() - before
        await kill_all(host, parked)
    return {"kib": grown / runs}


async def http(streams: int, state_dir: Path | None) -> Figures:
    """W with a streaming server for a model. Each run holds one stream at a time."""
    with serving(streams) as url:
        async with open_warm_rig(Work(), streams, state_dir, base_url=url) as host:
            watch = Stopwatch()
            await complete(host, streams, streams, remote=True)
            return watch.per_run(streams)

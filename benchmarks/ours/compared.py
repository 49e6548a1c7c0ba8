"""The workloads that the peers run too."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from subprocess import PIPE

import trio

from benchmarks import provider
from benchmarks.meter import Figures, Stopwatch, expect, rss_kib
from benchmarks.ours.checked import complete, kill_all, open_warm_rig, park
from benchmarks.provider_events import CHAT
from subagents import Supervisor
from subagents.bench.synthetic_host import Work
from subagents.runloop import open_plain_nursery
from subagents.server import serve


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


async def streams(
    runs: int, state_dir: Path | None, api: str = CHAT, *, dashboard: bool = False
) -> Figures:
    """This many runs at once against a server that streams. Each holds one stream at a time."""
    work = Work(tool_turns=provider.TOOL_TURNS)
    with provider.serving(runs) as url:
        async with (
            open_warm_rig(work, runs, state_dir, base_url=url, api=api) as host,
            _dashboard_open(host.supervisor) if dashboard else nullcontext(),
        ):
            watch = Stopwatch()
            await complete(host, runs, runs, remote=True)
            return provider.per_event(watch, runs)


@asynccontextmanager
async def _dashboard_open(supervisor: Supervisor) -> AsyncIterator[None]:
    async with open_plain_nursery() as nursery:
        address = await nursery.start(partial(serve, supervisor, port=0))
        command = [sys.executable, "-m", "benchmarks.ours.viewer", address.url, address.token]
        viewer = await nursery.start(partial(trio.run_process, command, stdin=PIPE, stdout=PIPE))
        expect("the viewer", (await viewer.stdout.receive_some()).strip(), b"open")
        yield
        expect("the viewer saw live text", int(await viewer.stdout.receive_some()) > 0, True)
        nursery.cancel_scope.cancel()

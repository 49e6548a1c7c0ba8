"""The workloads that the peers run too."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from subprocess import PIPE

import trio

from benchmarks import provider
from benchmarks.checking_provider import SCRIPT
from benchmarks.meter import Figures, expect, rss_kib
from benchmarks.ours.checked import open_rig
from subagents import Supervisor
from subagents.config.clouds import CHAT
from subagents.runloop import open_plain_nursery
from subagents.server import serve


async def work(runs: int, state_dir: Path | None) -> Figures:
    """W: this many runs at once, each a model call, a tool call and a second model call."""
    async with open_rig(runs, state_dir) as rig:
        return await rig.complete(runs, runs)


async def memory(runs: int, state_dir: Path | None) -> Figures:
    """M: the resident memory that each run adds while it waits for its model."""
    async with open_rig(runs, state_dir) as rig:
        before = rss_kib()
        parked = await rig.park(runs)
        grown = rss_kib() - before
        await rig.kill_all(parked)
    return {"kib": grown / runs}


async def streams(
    runs: int, state_dir: Path | None, api: str = CHAT, *, dashboard: bool = False
) -> Figures:
    """This many runs at once against a server that streams. Each holds one stream at a time."""
    with provider.serving(runs) as url:
        async with (
            open_rig(runs, state_dir, SCRIPT, base_url=url, api=api) as rig,
            _dashboard_open(rig.host.supervisor) if dashboard else nullcontext(),
        ):
            return provider.per_event(await rig.complete(runs, runs), runs)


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

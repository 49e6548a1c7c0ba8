"""What tenants cost, and whether one can hold another up."""

import tempfile
from pathlib import Path

import trio

from benchmarks.meter import Figures, Stopwatch, expect, rss_kib
from subagents import open_supervisor
from subagents.domain.failures import Failure
from subagents.domain.transcript import AssistantTurn
from subagents.models.protocol import ModelError

_AT_ONCE = 8


class _Model:
    """Answers at once, but the key of the tenant `busy` is rate limited."""

    def __init__(self) -> None:
        self.refusals = 0

    async def complete(self, request, on_text) -> AssistantTurn:
        if request.tenant == "busy":
            self.refusals += 1
            raise ModelError("HTTP 429", Failure.RATE_LIMIT, retry_after=600)
        return AssistantTurn("Done")


def _open(model: _Model, folder: str, state_dir: Path | None):
    config = {"agents": {"defaults": {"workspace": folder}}, "tools": {"profile": "minimal"}}
    return open_supervisor(config, state_dir=state_dir, models={"bench/model": model})


async def many(tenants: int, state_dir: Path | None) -> Figures:
    """As many runs for one tenant, and then one for each new tenant, which makes its folder."""

    async def work(names: list[str]) -> None:
        for name in names:
            run = await supervisor.requester(tenant=name).spawn("Say that you are done.")
            expect("status", (await run.wait()).status, "success")

    async def measured(names: list[str]) -> tuple[float, float]:
        before, watch = rss_kib(), Stopwatch()
        async with trio.open_nursery() as nursery:
            for start in range(_AT_ONCE):
                nursery.start_soon(work, names[start::_AT_ONCE])
        return watch.cpu / tenants * 1e6, rss_kib() - before

    with tempfile.TemporaryDirectory() as folder:
        async with _open(_Model(), folder, state_dir) as supervisor:
            await work(["one"] * 100)
            one, ones_growth = await measured(["one"] * tenants)
            each, growth = await measured([f"t{number}" for number in range(tenants)])
    figures = {"one_cpu_us": one, "many_cpu_us": each, "cpu_ratio": each / one}
    return figures | {"one_growth_kib": ones_growth, "many_growth_kib": growth}


async def neighbour(runs: int, state_dir: Path | None) -> Figures:
    """How long another tenant's run takes, beside a long queue on a rate-limited key."""
    model = _Model()
    with tempfile.TemporaryDirectory() as folder:
        async with _open(model, folder, state_dir) as supervisor:
            group = await supervisor.requester(tenant="busy").spawn_many(["Wait."] * runs)
            while not model.refusals:  # noqa: ASYNC110 - polling costs the model nothing
                await trio.sleep(0.01)
            watch, refusals = Stopwatch(), model.refusals
            run = await supervisor.requester(tenant="other").spawn("Say that you are done.")
            expect("status", (await run.wait()).status, "success")
            figures = {"other_ms": watch.wall * 1e3, "busy_calls_first": model.refusals - refusals}
            info = await group.info()
            expect("members unfinished", info.queued + info.running, runs)
            await supervisor.suspend()
    return figures

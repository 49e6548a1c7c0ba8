"""Single runs: spawning them, steering and killing them, and taking them up after a restart."""

import random
import uuid
from collections.abc import Iterator

from benchmarks.crash import records
from benchmarks.crash.records import report, report_end
from benchmarks.crash.reloads import PREMIUM_MODEL
from benchmarks.crash.tenants import DESKS, OWNERS, tenant_of
from benchmarks.crash.tools import pause
from subagents import Forbidden, InvalidRequest, Run, RunInfo, Supervisor

RUNTIME = "work"


def kind_of(ticket: str) -> dict[str, str]:
    """The options that make a ticket's child a function, or else leave it an agent loop."""
    return {"runtime": RUNTIME} if random.Random(f"{ticket} kind").random() < 0.2 else {}


async def left_unfinished(supervisor: Supervisor) -> list[RunInfo]:
    live = await supervisor.runs(recent_minutes=0)
    return [info for info in live if info.requester in DESKS]


async def keep_spawning(supervisor: Supervisor, names: Iterator[str], left: list[RunInfo]) -> None:
    """Earlier lives' runs come first, so the backlog stays the same however short lives are."""
    while True:
        if left:
            run = await supervisor.get_run(left.pop().run_id)
        else:
            run = await _spawn(supervisor, f"{random.choice(OWNERS)}.{next(names)}")
        if run:
            report(records.Accepted(run.label, run.run_id))
            await meddle(run)
            report_end(await run.wait())


async def _spawn(supervisor: Supervisor, ticket: str) -> Run | None:
    desk = random.choice(DESKS)
    route = {"desk": desk, "ticket": ticket}
    requester = supervisor.requester(desk, route=route, tenant=tenant_of(ticket))
    report(records.Asked(ticket, requester.key, route))
    options = kind_of(ticket) or ({"model": PREMIUM_MODEL} if random.random() < 0.1 else {})
    timeout = 0.05 if random.random() < 0.05 else None
    try:
        return await requester.spawn(ticket, label=ticket, run_timeout_seconds=timeout, **options)
    except (Forbidden, InvalidRequest):
        if "model" not in options:  # a reload may have taken that away
            raise
        return None


async def meddle(run: Run) -> None:
    for _ in range(random.choice([0, 0, 1, 2])):
        await pause(0.15)
        text = f"<steer {uuid.uuid4().hex[:8]} of {run.label}>"
        if await run.steer(text, interrupt=random.random() < 0.2):
            report(records.Steered(run.label, text))
    if random.random() < 0.03:
        await run.kill()

"""A child that is a function. It saves, asks and reads steers, and may work before it saves."""

import random
import uuid

import trio

from benchmarks.crash import groups, records
from benchmarks.crash.records import report
from benchmarks.crash.tenants import PRICES, owner_of
from benchmarks.crash.tools import pause
from subagents import Job, ToolError


async def work(job: Job) -> str:
    ticket = job.task.partition("\n")[0]
    report(records.Called(ticket, job.saved and job.saved["step"]))
    report(records.Attributed("a function", ticket, job.context.tenant))
    groups.report_start(
        ticket, job.context.session_key, b"".join(job.attachments.values()).decode()
    )
    saved = job.saved or {"step": -1, "steers": []}
    steers = list(saved["steers"])
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_keep_reading, job, steers)
        await _catch_up(steers)
        for step in range(saved["step"] + 1, random.Random(ticket).randint(1, 5)):
            await pause()
            if random.Random(what := f"{ticket}/{step}").random() < 0.3:
                await _ask(job, what)
            job.add_usage(cost=PRICES[owner_of(ticket)])
            await job.save({"step": step, "steers": steers})
            report(records.Saved(ticket, step))
        await pause()
        nursery.cancel_scope.cancel()
    report(records.Saw(ticket, steers))
    return f"Done: {uuid.uuid4()}"


async def _keep_reading(job: Job, steers: list[str]) -> None:
    while True:
        steers.append(await job.next_steer())
        report(records.Read(steers[-1]))


async def _catch_up(steers: list[str]) -> None:
    """The steers since the last save come again, and the next save has to have them all."""
    count = None
    while count != len(steers):
        count = len(steers)
        for _ in range(3):
            await trio.lowlevel.checkpoint()


async def _ask(job: Job, what: str) -> None:
    try:
        report(records.Told(what, await job.ask(what)))
    except ToolError:
        report(records.Withdrawn(what))

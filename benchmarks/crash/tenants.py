"""Tenants. A ticket begins with its owner's name, so each sight of it can be checked."""

import random
from contextlib import suppress

import trio

from benchmarks.crash import records
from benchmarks.crash.records import report
from subagents import InvalidRequest, Question, Supervisor

# Each owner's calls have their own price, so a bill shows a call that went to another.
PRICES = {"host": 1.0, "acme": 2.0, "zenith": 4.0}
OWNERS = tuple(PRICES)
DESKS = tuple(f"agent:main:desk:{number}" for number in range(3))


def owner_of(ticket: str) -> str:
    return ticket.partition(".")[0]


def tenant_of(ticket: str) -> str | None:
    return None if (owner := owner_of(ticket)) == "host" else owner


async def keep_looking(supervisor: Supervisor) -> None:
    """Each tenant lists what it has, and asks for a run by an id that may be another's."""
    while True:
        await trio.sleep(random.uniform(0, 0.2))
        tenant, desk = random.choice(OWNERS[1:]), random.choice(DESKS)
        me = supervisor.requester(desk, tenant=tenant)
        for info in await supervisor.runs(tenant=tenant, limit=4):
            report(records.Attributed("a list of runs", info.label, tenant))
        for question in await me.questions(limit=4):
            report(records.Attributed("a list of questions", call_of(question), tenant))
        for announce in await me.announcements(limit=4):
            report(records.Attributed("a list of announces", announce.label, tenant))
        for info in await supervisor.runs(desk, tenant=random.choice(OWNERS[1:]), limit=1):
            with suppress(InvalidRequest):
                report(records.Attributed("a lookup", (await me.find(info.run_id)).label, tenant))


async def audit_bills(supervisor: Supervisor) -> None:
    for tenant in OWNERS[1:]:
        for day in await supervisor.usage(tenant=tenant):
            is_own = day.cost == (day.calls - day.unknown_cost) * PRICES[tenant]
            report(records.Attributed("a bill", f"{tenant if is_own else 'other'}.{day}", tenant))


def call_of(question: Question) -> str:
    return question.arguments["what"] if question.arguments else question.text

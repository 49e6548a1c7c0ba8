"""The tools that the children call. `what` names a call: its ticket, its turn and its place."""

import random

import trio

from benchmarks.crash import records, sabotage
from benchmarks.crash.records import report
from benchmarks.crash.reloads import Settings
from subagents import Tool, ToolContext, tool

_LONG_RESULT = "ok" + " and so on" * 230


def is_long(ticket: str) -> bool:
    """Whether a run has enough turns, with long enough results, to need summaries."""
    return random.Random(f"{ticket} is long").random() < 0.2


async def pause(longest: float = 0.02) -> None:
    await trio.sleep(random.uniform(0, longest))


def make_tools(settings: Settings, broken: str | None) -> list[Tool]:
    async def export(what: str, context: ToolContext) -> str:
        """Send records away, which some configs forbid."""
        settings.use(what)
        return await _have_effect("export", what, context)

    return [
        tool(charge, idempotent=broken == sabotage.MISLABEL),
        tool(look_up, idempotent=True),
        tool(refund, ask=broken != sabotage.NEVER_ASK),
        tool(export, ask=lambda what: what.endswith("/0")),
    ]


async def charge(what: str, context: ToolContext) -> str:
    """Take a payment, which must never happen twice."""
    return await _have_effect("charge", what, context)


async def look_up(what: str, context: ToolContext) -> str:
    """Read a record, which does no harm if repeated."""
    return await _have_effect("look_up", what, context)


async def refund(what: str, context: ToolContext) -> str:
    """Give money back, which must be approved and happen at most once."""
    return await _have_effect("refund", what, context)


async def _have_effect(name: str, what: str, context: ToolContext) -> str:
    report(records.Attributed("a tool call", what, context.tenant))
    await pause()
    report(records.Effect(name, what))
    await pause()
    return _LONG_RESULT if is_long(what.partition("/")[0]) else "ok"

"""The process that is killed. It reports each fact as it happens, by one write to a pipe."""

import itertools
import os
import random
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
import trio

from benchmarks.crash import groups, records, sabotage
from subagents import (
    Announce,
    InvalidRequest,
    Outcome,
    Question,
    Run,
    Supervisor,
    open_supervisor,
    tool,
)
from subagents.domain.failures import Failure
from subagents.domain.transcript import AssistantTurn, ToolResult, UserTurn
from subagents.models.protocol import ModelError, ModelRequest
from subagents.testing import call

_REQUESTERS = 8
_CALLERS = 64
_SLOTS = 48  # fewer than the callers, so that a kill also finds runs in the queue
_LAST_LIFE_SECONDS = 120
_TOOLS = {"charge": 4, "look_up": 4, "refund": 2, "ask_parent": 1}
# An outage begins at one request in so many, and asks its callers to wait until it is over.
_REQUESTS_PER_OUTAGE = 400


class Life(msgspec.Struct):
    """One start of the host. In the last, `audit` has the run id of each accepted ticket."""

    state_dir: str
    number: int
    seed: int
    sabotage: str | None = None
    audit: dict[str, str] | None = None
    groups: dict[str, str] = msgspec.field(default_factory=dict)
    dependents: dict[str, str] = msgspec.field(default_factory=dict)


def report(record: records.Record) -> None:
    os.write(sys.stdout.fileno(), msgspec.json.encode(record) + b"\n")


def report_end(ended: Outcome | Announce) -> None:
    report(records.Ended(ended.label, ended.run_id, ended.status, ended.result, ended.notes))


async def pause(longest: float = 0.02) -> None:
    await trio.sleep(random.uniform(0, longest))


class Model:
    """Makes one to three batches of calls. It never gives the same final reply twice."""

    def __init__(self) -> None:
        self._down_until, self._trouble = 0.0, Failure.UNAVAILABLE

    def _fail_if_down(self) -> None:
        now = trio.current_time()
        if now >= self._down_until and not random.randrange(_REQUESTS_PER_OUTAGE):
            self._down_until = now + random.uniform(0.05, 0.3)
            self._trouble = random.choice([Failure.UNAVAILABLE, Failure.RATE_LIMIT])
        if now < self._down_until:
            report(records.Refused())
            raise ModelError("try later", self._trouble, retry_after=self._down_until - now)

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantTurn:
        ticket, *steers = [m.text for m in request.messages if isinstance(m, UserTurn)]
        self._fail_if_down()
        report(records.Saw(ticket, steers))
        report_results(request)
        await pause()
        turn = sum(isinstance(message, AssistantTurn) for message in request.messages)
        if turn >= random.Random(ticket).randint(1, 3):
            return AssistantTurn(f"Done: {uuid.uuid4()}")
        # The same turn always has the same calls, so making a turn again would repeat them.
        plan = random.Random(f"{ticket}/{turn}")
        names = plan.choices(list(_TOOLS), list(_TOOLS.values()), k=plan.randint(1, 4))
        calls = [
            call(name, **{"question" if name == "ask_parent" else "what": f"{ticket}/{turn}/{n}"})
            for n, name in enumerate(names)
        ]
        return AssistantTurn(calls=tuple(calls))


def report_results(request: ModelRequest) -> None:
    """Those of the latest batch's calls that ask."""
    turns = [message for message in request.messages if isinstance(message, AssistantTurn)]
    results = {m.call_id: m.text for m in request.messages if isinstance(m, ToolResult)}
    for made in turns[-1].calls if turns else ():
        if made.name in ("refund", "ask_parent"):
            (what,) = msgspec.json.decode(made.arguments).values()
            report(records.Told(what, results[made.id]))


async def charge(what: str) -> str:
    """Take a payment, which must never happen twice."""
    return await _have_effect("charge", what)


async def look_up(what: str) -> str:
    """Read a record, which does no harm if repeated."""
    return await _have_effect("look_up", what)


async def refund(what: str) -> str:
    """Give money back, which must be approved and happen at most once."""
    return await _have_effect("refund", what)


async def _have_effect(name: str, what: str) -> str:
    await pause()
    report(records.Effect(name, what))
    await pause()
    return "ok"


async def settle(supervisor: Supervisor, question: Question) -> None:
    """A call always gets the same kind of verdict, so a denied one can never rightly run."""
    what = question.arguments["what"] if question.arguments else question.text
    report(records.Questioned(what, question.id))
    await pause(0.05)
    if question.kind == "question":
        verdict = f"<answer {uuid.uuid4()}>"
        decide = partial(supervisor.answer, question.id, verdict)
    else:
        verdict = "approve" if random.Random(what).random() < 0.7 else "deny"
        decide = partial(getattr(supervisor, verdict), question.id)
    report(records.Deciding(what, verdict))
    if await decide():
        report(records.Settled(what, verdict))


class Sink:
    """Settles each question and reports each result, except in the share of calls that fail."""

    def __init__(self, failure_rate: float) -> None:
        self.supervisor: Supervisor | None = None
        self._failure_rate = failure_rate

    async def __call__(self, announce: Announce) -> None:
        if self.supervisor is None or random.random() < self._failure_rate:
            raise ConnectionError("the chat service is down")
        if announce.question:
            await settle(self.supervisor, announce.question)
            return
        await pause()
        if announce.kind == "group":
            report(records.GroupAnnounced(announce.label, announce.id, announce.text))
            return
        report(records.Announced(announce.label, announce.id, announce.requester, announce.route))
        report_end(announce)
        await pause()


async def keep_spawning(supervisor: Supervisor, name: str) -> None:
    for serial in itertools.count():
        ticket, desk = f"{name}-{serial}", random.randrange(_REQUESTERS)
        route = {"desk": desk, "ticket": ticket}
        requester = supervisor.requester(f"agent:main:desk:{desk}", route=route)
        report(records.Asked(ticket, requester.key, route))
        timeout = 0.05 if random.random() < 0.05 else None
        run = await requester.spawn(ticket, label=ticket, run_timeout_seconds=timeout)
        report(records.Accepted(ticket, run.run_id))
        await meddle(run, ticket)
        report_end(await run.wait())


async def meddle(run: Run, ticket: str) -> None:
    for number in range(random.choice([0, 1, 1, 2])):
        await pause(0.08)
        text = f"<steer {number} of {ticket}>"
        if await run.steer(text, interrupt=random.random() < 0.2):
            report(records.Steered(ticket, text))
    if random.random() < 0.05:
        await run.kill()


async def audit(supervisor: Supervisor, accepted: dict[str, str]) -> None:
    """Report what the store has. A run that it lacks, or that never ends, goes unreported."""
    deadline = trio.current_time() + _LAST_LIFE_SECONDS
    for ticket, run_id in accepted.items():
        with suppress(InvalidRequest):
            run = await supervisor.get_run(run_id)
            with trio.move_on_after(max(1, deadline - trio.current_time())):
                outcome = await run.wait()
                report_end(outcome)
                report(records.Stored(ticket, outcome.reason))
    if trio.current_time() > deadline:
        await supervisor.suspend()


async def live(life: Life) -> None:
    random.seed(f"{life.seed}/{life.number}")
    limits = {"maxConcurrent": _SLOTS, "maxChildrenPerAgent": 100_000}
    if life.sabotage == sabotage.NEVER_WAIT:
        limits["maxWaitMinutes"] = 0
    tools = [
        tool(charge, idempotent=life.sabotage == sabotage.MISLABEL),
        tool(look_up, idempotent=True),
        tool(refund, ask=life.sabotage != sabotage.NEVER_ASK),
    ]
    sink = Sink(failure_rate=0.05 if life.audit is None else 0)
    report(records.Opening())
    async with open_supervisor(
        {"agents": {"defaults": {"model": "crash/model", "subagents": limits}}}
        | {"tools": {"subagents": {"tools": {"alsoAllow": ["ask_parent"]}}}},
        state_dir=life.state_dir,
        tools=tools,
        models={"crash/model": Model(), groups.MODEL: groups.Model(report)},
        on_announce=sink,
    ) as supervisor:
        sink.supervisor = supervisor
        if life.audit is not None:
            await groups.audit(supervisor, report, life.groups, life.dependents)
            await audit(supervisor, life.audit)
            return
        async with trio.open_nursery() as nursery:
            for caller in range(groups.CALLERS):
                nursery.start_soon(groups.keep_spawning, supervisor, report, caller, life.number)
            for caller in range(_CALLERS):
                nursery.start_soon(keep_spawning, supervisor, f"t{life.number}-{caller}")


if __name__ == "__main__":
    trio.run(live, msgspec.json.decode(sys.stdin.buffer.read(), type=Life))

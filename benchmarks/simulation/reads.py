"""Makes every kind of read, and compares each with the store if no commit came meanwhile."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from benchmarks.simulation import controls
from benchmarks.simulation.record import Record
from benchmarks.simulation.stored import Run
from subagents import InvalidRequest, Requester, Supervisor

Reply = Callable[[Awaitable[Any]], Awaitable[Any]]

_RULE = "a read gives what is stored"


def confined(supervisor: Supervisor, tenant: str | None) -> Supervisor:
    """As a client with that tenant's token has it."""
    return Supervisor(supervisor._backend.within(tenant))


async def look(
    record: Record,
    supervisor: Supervisor,
    me: Requester,
    target: Run | None,
    reply: Reply,
) -> None:
    stored, check = record.stored, record.check

    read = partial(_read, record, reply)

    def is_mine(run: Run) -> bool:
        return (run.tenant, run.key) == (me.tenant, me.key)

    everything = {"recent_minutes": 10**9}
    await read(supervisor.runs(**everything), _listed, lambda run: True)
    await read(supervisor.runs(me.key, tenant=me.tenant, **everything), _listed, is_mine)
    await read(me.questions(), _asked, is_mine)
    await read(supervisor.usage(tenant=me.tenant), _billed, me.tenant)
    await read(supervisor.load(), _loaded)
    if me.tenant:
        of_tenant = supervisor.runs(tenant=me.tenant, **everything)
        await read(of_tenant, _listed, lambda run: run.tenant == me.tenant)
        own = confined(supervisor, me.tenant)
        await read(own.runs(**everything), _listed, lambda run: run.tenant == me.tenant)
        await read(own.questions(), _asked, lambda run: run.tenant == me.tenant)
    if target is None:
        return
    await read(supervisor.runs(metadata={"name": target.name}), _tagged, target.name)
    if me.tenant and target.tenant != me.tenant:
        with suppress(InvalidRequest):
            await reply((own.get_group if target.kind == "group" else own.get_run)(target.id))
            check(False, "a tenant gets no other's run", target)
    try:
        found = await reply(me.find(target.id))
        check(is_mine(target) and found.run_id == target.id, "a requester finds only its own")
    except InvalidRequest:
        check(not is_mine(target) or target.id not in stored.runs, "a requester finds its own")
    await look_at(record, supervisor, target, reply)


async def look_at(record: Record, supervisor: Supervisor, target: Run, reply: Reply) -> None:
    read = partial(_read, record, reply)
    if target.kind == "group":
        group = await reply(supervisor.get_group(target.id))
        await read(group.info(), _counted, target)
    else:
        run = await reply(supervisor.get_run(target.id))
        await read(run.info(), _described, target)
        await read(supervisor.history(run.session_key), _told, target)
        if target.kind in ("agent", "lead"):
            await controls.compare_requests(record, run, target, reply)


async def _read(
    record: Record, reply: Reply, request: Awaitable[Any], judge: Callable[..., None], *about: Any
) -> None:
    version, began = record.stored.version, record.wall()
    result = await reply(request)
    if version == record.stored.version:
        judge(record, result, *about, *[began] * (judge is _listed))


def _listed(record: Record, infos: list[Any], is_wanted: Callable[[Run], bool], at: float) -> None:
    stored, listed = record.stored, Counter(info.run_id for info in infos)
    for run in stored.runs.values():
        may_show = is_wanted(run) and run.kind != "group" and not run.state.erased
        age = record.wall() - (run.state.ended_at or math.inf)
        is_pending = any(each.id in stored.outbox for each in stored.session_of(run))
        must_show = (
            may_show
            and (age < 59 or run.id in stored.outbox)
            and not record.periods("clock jumps", 0)
        )
        is_archived = at - (run.state.ended_at or math.inf) > 86401 and not is_pending
        is_archived &= record.least("archive_minutes", 0) > 0
        record.check(must_show <= listed[run.id] <= (may_show and not is_archived), _RULE, run)
    for info in infos:
        _described(record, info, stored.runs[info.run_id])


def _tagged(record: Record, infos: list[Any], name: str) -> None:
    found, runs = {info.run_id for info in infos}, record.stored.runs.values()
    tagged = [run for run in runs if ["name", name] in run.spec.get("metadata", ())]
    kept = {run.id for run in tagged if run.kind != "group" and not (run.group or run.state.erased)}
    record.check(kept <= found <= {run.id for run in tagged}, _RULE, "metadata", name)


def _described(record: Record, info: Any, run: Run) -> None:
    shown = {"ended": [run.status], "running": ["running", "waiting"], "closing": ["running"]}
    shown["waiting"] = ["queued"] if run.state.reason in ("runs", "host", "time") else ["waiting"]
    if record.stored.is_paused(run):
        shown["waiting"] = shown["queued"] = ["waiting"]
    is_right = info.status in shown.get(run.state.phase, ["queued"])
    record.check(is_right or (run.is_closing and not run.status), _RULE, run, info.status)
    record.check((info.tenant, info.requester) == (run.tenant, run.key), _RULE, run)
    if run.status:
        record.check(info.cost == run.outcome["cost"], _RULE, run, info.cost)


def _asked(record: Record, questions: list[Any], is_wanted: Callable[[Run], bool]) -> None:
    stored = [q.id for q in record.stored.open_questions.values() if is_wanted(q.run)]
    record.check([question.id for question in questions] == stored, _RULE, "questions")


def _billed(record: Record, days: list[Any], tenant: str | None) -> None:
    if not record.periods("erasing", 0):
        billed = record.billed[tenant] if tenant else record.billed.total()
        record.check(math.isclose(sum(day.cost for day in days), billed), _RULE, "usage", billed)


def _loaded(record: Record, load: Any) -> None:
    record.check(load.pending_announces == len(record.stored.outbox), _RULE, load)
    if record.history.latency == 0 and record.is_prompt_since(record.now()):
        runs = [run for run in record.stored.unfinished.values() if run.kind != "group"]
        total = load.queued + load.running + load.parked
        record.check(abs(total - len(runs)) <= record.most("slots", 0), _RULE, load, len(runs))


def _counted(record: Record, info: Any, group: Run) -> None:
    members = record.stored.members(group)
    statuses = Counter(member.status for member in members)
    failed = statuses["failure"] + statuses["timeout"]
    stored = (len(members), statuses[None], statuses["success"], failed, statuses["killed"])
    unfinished = info.queued + info.waiting + info.running
    told = (info.total, unfinished, info.succeeded, info.failed, info.killed)
    unpaused = "queued" if record.stored.is_held(group) else "running"
    status = group.status or ("waiting" if record.stored.is_paused(group) else unpaused)
    record.check(told == stored and info.status == status, _RULE, info)
    waiting = sum(
        member.state.phase == "waiting"
        or (member.state.phase == "queued" and record.stored.is_paused(member))
        for member in members
    )
    record.check(info.waiting == waiting, _RULE, info, waiting)
    holding = sum(member.holds_slot for member in members)
    closing = sum(member.is_closing and not member.status for member in members)
    record.check(holding <= info.running <= holding + closing, _RULE, info)


def _told(record: Record, messages: list[Any], run: Run) -> None:
    steps = [step for each in record.stored.session_of(run) for step in each.copied + each.steps]
    replies = [step.get("text", "") for step in steps if step["role"] == "assistant"]
    told = [message.text for message in messages if hasattr(message, "calls")]
    record.check(told == ([] if run.state.erased else replies), _RULE, "the history of", run)

"""The `subagents` tool: list, steer, kill, wait and result, on the caller's own children."""

from typing import Any

import trio

from subagents.api.engine import Engine
from subagents.api.run import stored_outcome
from subagents.domain.runs import RunInfo, RunSpec
from subagents.domain.text import one_line
from subagents.errors import InvalidRequest
from subagents.protocol import requests
from subagents.protocol.requests import Caller
from subagents.runloop import open_plain_nursery
from subagents.session_tools import waiting
from subagents.session_tools.schemas import SubagentsCall
from subagents.session_tools.targeting import LIST_ROWS, own_runs, resolve
from subagents.store import queries

Reply = dict[str, Any]

_MAX_IDS = 100
_PAGE_HINT = 'For the rest of a result, call action "result" with its runId and nextOffset.'


async def run(engine: Engine, caller: Caller, call: SubagentsCall) -> Reply:
    actions = {"list": _list, "steer": _steer, "wait": _wait, "result": _result}
    return await actions.get(call.action, _kill)(engine, caller, call)


def row_of(info: RunInfo) -> Reply:
    return {
        "runId": info.run_id,
        "sessionKey": info.session_key,
        "label": info.label and one_line(info.label, 80),
        "task": one_line(info.task, 80),
        "status": info.status.value,
        "detail": info.detail and one_line(info.detail, 120),
        "model": info.model,
        "runtimeMs": round(info.runtime * 1000),
        "totalTokens": info.usage and info.usage.total,
        "currentTool": info.tool and one_line(info.tool, 64),
        "lastActivityAt": round(info.last_activity * 1000),
    }


async def _list(engine: Engine, caller: Caller, call: SubagentsCall) -> Reply:
    infos = await engine.infos(await own_runs(engine, caller, call.recent_minutes, LIST_ROWS + 1))
    active = [info for info in infos if not info.status.ended]
    recent = [info for info in infos if info.status.ended]
    shown = (active + recent)[:LIST_ROWS]
    engine.listings.remember(caller.key, [info.run_id for info in shown])
    rows = [{"index": index, **row_of(info)} for index, info in enumerate(shown, 1)]
    return {
        "status": "ok",
        "active": rows[: len(active)],
        "recent": rows[len(active) :],
        "truncated": len(infos) > len(shown),
    }


async def _steer(engine: Engine, caller: Caller, call: SubagentsCall) -> Reply:
    spec = await _one_target(engine, caller, call)
    if call.message is None:
        raise InvalidRequest("steer needs a message")
    if await engine.actor.ask(requests.Steer(spec.run_id, call.message, call.interrupt)):
        return {"status": "accepted", "runId": spec.run_id, "sessionKey": spec.session_key}
    note = "It had already ended. To continue it, use sessions_send."
    return {"status": "done", "runId": spec.run_id, "sessionKey": spec.session_key, "note": note}


async def _kill(engine: Engine, caller: Caller, call: SubagentsCall) -> Reply:
    everything = (call.target or "").strip().lower() in ("all", "*")
    if everything or (call.all and not (call.target or call.run_ids)):
        specs = [run.spec for run in engine.live_of(caller.key)]
    elif not (specs := await _targets(engine, caller, call)):
        raise InvalidRequest('kill needs a target, or "all": true')
    killed: list[str] = []

    async def kill(run_id: str) -> None:
        if await engine.actor.ask(requests.Kill(run_id), cancellable=True):
            killed.append(run_id)

    async with open_plain_nursery(first_only=True) as nursery:
        for spec in specs:
            nursery.start_soon(kill, spec.run_id)
    status = "done" if specs and not killed else "ok"
    return {"status": status, "killed": len(killed), "runIds": killed[:_MAX_IDS]}


async def _wait(engine: Engine, caller: Caller, call: SubagentsCall) -> Reply:
    specs, on_their_way = await _targets(engine, caller, call), 0
    if not specs:
        specs, on_their_way = await _unheard(engine, caller)
    runs = [engine.handle(spec) for spec in specs]
    outcomes = await waiting.collect(engine, runs, call.count or len(runs), call.timeout_seconds)
    sizes = waiting.shares(outcomes)
    completed = [waiting.page(o, 0, size) for o, size in zip(outcomes, sizes, strict=True)]
    returned = {outcome.run_id for outcome in outcomes}
    pending = [spec.run_id for spec in specs if spec.run_id not in returned]
    reply: Reply = {"status": "ok", "completed": completed, "pending": pending[:_MAX_IDS]}
    if len(pending) > _MAX_IDS:
        reply["pendingCount"] = len(pending)
    if any("nextOffset" in row for row in completed):
        reply["note"] = _PAGE_HINT
    elif on_their_way:
        reply["note"] = f"{on_their_way} more have ended, and are being announced to you."
    elif not specs:
        reply["note"] = "Nothing is running or unannounced. Name runIds to read earlier results."
    return reply


async def _result(engine: Engine, caller: Caller, call: SubagentsCall) -> Reply:
    spec = await _one_target(engine, caller, call)
    if live := engine.live(spec.run_id):
        await trio.lowlevel.checkpoint()
        note = 'It has no result yet. Use action "wait".'
        return {"runId": spec.run_id, "status": live.status.value, "note": note}
    outcome = await stored_outcome(engine, spec)
    return waiting.page(outcome, call.offset, waiting.RESULT_CHARS)


async def _unheard(engine: Engine, caller: Caller) -> tuple[list[RunSpec], int]:
    """The children whose results a wait may take, and how many more the sink has in hand."""
    live = engine.live_of(caller.key)
    pending = await engine.actor.read(queries.unannounced, caller.key, _MAX_IDS)
    specs = {record.spec.run_id: record.spec for record in pending}
    specs |= {run.spec.run_id: run.spec for run in live}
    is_with_sink = engine.actor.announcer.is_with_sink
    free = [spec for run_id, spec in specs.items() if not is_with_sink(run_id)]
    return free, len(specs) - len(free)


async def _targets(engine: Engine, caller: Caller, call: SubagentsCall) -> list[RunSpec]:
    written = dict.fromkeys([*call.run_ids, *([call.target] if call.target else [])])
    specs = [(await resolve(engine, caller, target, owned=True)).spec for target in written]
    return list({spec.run_id: spec for spec in specs}.values())


async def _one_target(engine: Engine, caller: Caller, call: SubagentsCall) -> RunSpec:
    specs = await _targets(engine, caller, call)
    if len(specs) != 1:
        raise InvalidRequest(f'{call.action} needs one target: a run id, a label or "last"')
    return specs[0]

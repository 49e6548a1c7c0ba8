"""The requests that pause, update and fork, and what each of their callers is promised."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

from benchmarks.simulation import history as h
from benchmarks.simulation.record import REWRITTEN, Record
from benchmarks.simulation.stored import BY_OPERATOR, Run
from subagents import Forbidden, Supervisor

Reply = Callable[[Awaitable[Any]], Awaitable[Any]]


async def pause(record: Record, handle: Any, run: Run, step: h.Pause, reply: Reply) -> None:
    writes, was_paused = record.writes, run.state.paused
    is_operators_resume = not (step.on or step.as_tenant)
    try:
        with record.during(f"resuming {run.id}") if is_operators_resume else nullcontext():
            has_changed = await reply(handle.pause() if step.on else handle.resume())
    except Forbidden:
        is_operators = (was_paused | run.state.paused) & BY_OPERATOR or record.writes - writes > 1
        record.check(step.as_tenant and is_operators, "a refusal has a cause", run, step)
        return
    if record.writes - writes > 1:
        return  # something else has been stored meanwhile
    is_over = run.status or run.is_closing
    is_right = has_changed == (run.state.paused != was_paused)
    record.check(is_right, "a pause says whether it changed anything", run)
    record.check(is_over or run.is_paused_by_hand == step.on, "accepted means committed", run, step)


async def pause_all(record: Record, supervisor: Supervisor, step: h.PauseAll, reply: Reply) -> None:
    writes = record.writes
    record.begin(f"pausing {step.tenant}", record.slack)
    await reply((supervisor.pause if step.on else supervisor.resume)(step.tenant))
    if record.writes - writes <= 1:
        is_paused = (step.tenant or "*") in record.stored.paused_scopes
        record.check(is_paused == step.on, "accepted means committed", step)


async def update(record: Record, handle: Any, run: Run, step: h.Update, reply: Reply) -> None:
    changes: dict[str, Any] = {"priority": step.priority}
    if run.kind == "group":
        changes |= {"total_usd": step.usd, "max_concurrent": step.max_concurrent}
    else:
        turns, model = (step.turns, step.model) if run.kind == "agent" else (None, None)
        changes |= {"budget": {"usd": step.usd, "turns": turns}, "model": model}
        changes["run_timeout_seconds"] = step.timeout
        changes["thinking"] = step.thinking if run.kind == "agent" else None
    revision = run.spec.get("revision", 0)
    if await reply(handle.update(**changes)):
        record.check(run.spec.get("revision", 0) > revision, "accepted means committed", run, step)
    else:
        is_over = run.status or run.is_closing or run.kind == "group"
        record.check(is_over, "only an ending refuses an update", run)


async def compare_requests(record: Record, handle: Any, run: Run, reply: Reply) -> None:
    """Only a request in flight when a host or a worker died, or that the store refused, is lost."""
    notes = record.notes[run.id]
    before = list(notes.requests)
    kept = await reply(handle.requests())
    if run.state.erased or run.id not in record.stored.runs:
        return
    is_exact = (
        record.life == 1 and record.is_prompt_since(0) and not (notes.losses or notes.was_refused)
    )
    is_whole = all(request in kept for request in before)
    record.check(is_whole or not is_exact, "every request is kept", run)
    record.check(all(REWRITTEN not in r.system for r in kept), "a request is kept as made", run)
    unsent = [request for request in kept if request not in notes.requests]
    # A request is kept before the host's hook gets it, and the hook may never send it.
    record.check(not unsent or record.history.wraps_calls, "a kept request was sent", run, unsent)

"""What children run on: a model that plays each task's script, the tools, and a function.

A task is `name: move,move`. A move is one turn, and `a+b` makes two calls in it. A number on a
move is its seconds. Each reply says how far it has got, so any life can go on with a script.
"""

import json
import re
from collections.abc import Callable
from itertools import count
from typing import Any

import attrs
import trio
from msgspec.structs import replace

from benchmarks.simulation.history import Outage
from benchmarks.simulation.oracles.calls import Calls
from benchmarks.simulation.record import BUSY_SECONDS, PRIVATE, REWRITTEN
from benchmarks.simulation.stored import Run
from benchmarks.simulation.world import Life, World
from subagents import Job, ToolContext, ToolError, Usage, tool
from subagents.models import AssistantTurn, Failure, ModelError, ModelRequest, ToolCall, UserTurn
from subagents.testing import call

_RESULT_CHARS = {"long": 1400, "huge": 60_000}


@attrs.define
class Children:
    """The state that outlasts the host's lives."""

    world: World
    calls: Calls
    outages: list[tuple[Outage, float]] = attrs.Factory(list)
    serial: "count[int]" = attrs.Factory(count)


@attrs.frozen
class Model:
    """Every model, for one life."""

    _children: Children
    _life: Life

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantTurn:
        children, record = self._children, self._children.world.record
        unfinished = record.stored.unfinished.values()
        run = next((r for r in unfinished if r.spec["session_key"] == request.session_key), None)
        if run and not self._life.is_dead:
            system = request.system.removesuffix(REWRITTEN)
            is_right = (system != request.system) == record.history.rewrites_calls
            record.check(is_right, "a model gets the hook's request", run)
            record.notes[run.id].requests.append(replace(request, run_id="", system=system))
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._life.is_dead or not (children.calls.may_act(run) and run):
            await trio.sleep_forever()
        last = request.messages[-1]
        wants_summary = isinstance(last, UserTurn) and "Write a summary" in last.text
        record.trace("model", request.model, run.name)
        children.calls.model_called(run, request.model, request.messages, not wants_summary)
        began = record.now()
        try:
            await self._fail_if_down(run, request.model)
            turn = await self._reply(run, request, wants_summary, on_text)
        except trio.Cancelled:
            if not self._life.is_dead:
                children.calls.cancelled(run, began, is_tool=False)
            raise
        finally:
            children.calls.model_returned(self._life.number, run, request.model)
        if not self._life.is_dead:
            children.calls.work_finished(run, began)
            refusals = tuple(f"{kind} {request.model}" for kind in ("outage", "rate limit", "busy"))
            if record.periods(refusals, record.now() - BUSY_SECONDS):
                record.begin(f"answer under load {request.model}", 0)
            if turn.text:
                record.notes[run.id].replies[turn.text] = record.now() - began, self._life.number
        return turn

    async def _fail_if_down(self, run: Run, model: str) -> None:
        children, record = self._children, self._children.world.record
        for outage, ends_at in children.outages:
            if outage.model != model or (left := ends_at - record.now()) <= 0:
                continue
            if outage.kind == "busy" and not children.calls.has_company(run, model):
                continue  # it serves one call at a time for each key
            record.faults[outage.kind] += 1
            if outage.kind == "busy":
                raise ModelError("HTTP 429", Failure.RATE_LIMIT)
            if outage.kind == "stall":
                await trio.sleep_forever()
            if outage.kind == "bad key":
                raise ModelError("HTTP 401", Failure.AUTH)
            wait = left if outage.says_when else None
            if outage.kind == "outage":
                raise ModelError("HTTP 503", Failure.UNAVAILABLE, retry_after=wait, transient=True)
            if wait:
                children.calls.told_to_wait(run, model, wait)
            raise ModelError("HTTP 429", Failure.RATE_LIMIT, retry_after=wait)

    async def _reply(
        self, run: Run, request: ModelRequest, wants_summary: bool, on_text: Callable[[str], None]
    ) -> AssistantTurn:
        record, texts = self._children.world.record, [m.text for m in request.messages]
        marks = re.findall(rf"^{re.escape(run.name)} at (\d+)", "\n".join(texts), re.MULTILINE)
        done, moves = max(map(int, marks), default=0), moves_of(run)
        move = "" if wants_summary or done >= len(moves) else moves[done]
        serial, usage = next(self._children.serial), Usage(sum(map(len, texts)) // 4 + 400, 1)
        on_text("")
        await trio.sleep(9 if move == "think9" else 1)
        if wants_summary:
            record.faults["summary"] += 1
            return AssistantTurn(f"{run.name} at {done} #{serial}", usage=usage)
        if move in ("poison", "silent"):
            record.notes[run.id].misbehaved = True
            if move == "silent":
                return AssistantTurn(usage=usage)
            record.begin(f"poison {request.model}", 1)
            raise ModelError("HTTP 500", Failure.UNAVAILABLE)
        if not move:
            return AssistantTurn(final_reply(self._children.world, run, serial), usage=usage)
        calls = tuple(_call(run, part, f"{serial}.{n}") for n, part in enumerate(move.split("+")))
        return AssistantTurn(f"{run.name} at {done + 1} #{serial}", calls, usage)


def final_reply(world: World, run: Run, serial: int) -> str:
    """Half of them break the run's schema, if it has one."""
    text = f"{run.name} done #{serial}"
    if "output_schema" in run.spec:
        if world.random.random() < 0.5:
            return json.dumps({"text": text})
        world.record.faults["schema broken"] += 1
        world.record.notes[run.id].broken_replies += 1
    return text


def moves_of(run: Run) -> list[str]:
    if run.kind == "lead":
        return ["+".join(f"spawn{n}" for n in range(run.script.count("|") + 1)), "wait"]
    return [move for move in run.script.strip().split(",") if move]


def split_move(move: str) -> tuple[str, int]:
    name = move.rstrip("0123456789")
    return name, int(move.removeprefix(name) or 0)


def _call(run: Run, move: str, mark: str) -> ToolCall:
    name, number = split_move(move)
    if name == "spawn":
        script = run.script.strip().split("|")[number]
        return call("sessions_spawn", task=f"{run.name}.{number}: {script}", model="q/spare")
    if name == "wait":
        return call("subagents", action="wait", timeoutSeconds=600)
    if name == "ask":
        return call("ask_parent", question=f"Which, for {mark}?")
    if name in ("effect", "look", "queue", "guarded"):
        return call(name, mark=mark, seconds=number)
    return call("effect", mark=mark, seconds=0 if name == "think" else number, manner=name)


async def effect(mark: str, seconds: float, context: ToolContext, manner: str = "") -> str:
    """Do it."""
    return await _work("effect", mark, seconds, context, manner)


@tool(idempotent=True)
async def look(mark: str, seconds: float, context: ToolContext) -> str:
    """Look."""
    return await _work("look", mark, seconds, context)


@tool(ordered=True)
async def queue(mark: str, seconds: float, context: ToolContext) -> str:
    """Do it in turn."""
    return await _work("queue", mark, seconds, context)


@tool(ask=True, idempotent=True)
async def guarded(mark: str, seconds: float, context: ToolContext) -> str:
    """Do it if allowed."""
    return await _work("guarded", mark, seconds, context)


TOOLS = (tool(effect), look, queue, guarded)
# Making a tool is slow, so all histories share these, which find the current one here.
CURRENT: trio.lowlevel.RunVar[Children] = trio.lowlevel.RunVar("children")


async def _work(
    name: str, mark: str, seconds: float, context: ToolContext, manner: str = ""
) -> str:
    children = CURRENT.get()
    life, record = children.world.life, children.world.record
    run, began = record.stored.runs.get(context.run_id), record.now()
    if life.is_dead or not (children.calls.may_act(run) and run):
        await trio.sleep_forever()
    record.trace("tool", name, manner, run.name)
    children.calls.tool_called(run, context.call_id, name, mark)
    if manner == "broken":
        record.faults["tool raises"] += 1
        raise RuntimeError("it broke")
    if manner == "stubborn":
        record.faults["tool hangs"] += 1
        record.notes[run.id].misbehaved = True
        with trio.CancelScope(shield=True):
            await trio.sleep(seconds)
    else:
        try:
            await trio.sleep(seconds)
        except trio.Cancelled:
            if not life.is_dead:
                children.calls.cancelled(run, began, is_tool=True)
            raise
        if not life.is_dead:
            children.calls.work_finished(run, began)
    return f"did {mark.removesuffix(REWRITTEN)}{PRIVATE * record.history.wraps_calls}".ljust(
        _RESULT_CHARS.get(manner, 0), "x"
    )


async def function(job: Job) -> str:
    children = CURRENT.get()
    life, record = children.world.life, children.world.record
    run = record.stored.runs.get(job.context.run_id)
    if life.is_dead or not (children.calls.may_act(run) and run):
        await trio.sleep_forever()
    notes, files = record.notes[run.id], {n: data.decode() for n, data in job.attachments.items()}
    record.trace("function", run.name, job.saved)
    is_told = run.rejections or job.task.startswith(run.spec["summary"])
    record.check(is_told, "a run knows its task", run)
    children.calls.function_called(run, job.saved, files)
    for index, move in list(enumerate(moves_of(run), 1))[job.saved or 0 :]:
        name, seconds = split_move(move)
        if name == "save":
            await job.save(index)
            notes.saved = notes.saved if life.is_dead else index
        elif name == "spend":
            job.add_usage(Usage(1, 1), 1)
            await trio.sleep(1)
        elif name == "ask":
            await _ask(job, index)
        elif name == "hear":
            with trio.move_on_after(seconds):
                notes.seen.append(await job.next_steer())
        elif name == "raise":
            raise RuntimeError("it broke")
        else:
            await trio.sleep(seconds)
    return f"{run.name} done #{next(children.serial)}"


async def _ask(job: Job, index: int) -> Any:
    try:
        return await job.ask(f"Which, for move {index}?")
    except ToolError:
        return None

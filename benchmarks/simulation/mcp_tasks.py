"""An MCP client that follows spawns and waits as tasks, and what it is promised.

It calls the server's own `Tasks`, with no transport between them. Its tasks outlast the host.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import attrs
import trio

from benchmarks.simulation import history as h
from benchmarks.simulation.controls import Reply
from benchmarks.simulation.oracles import replies
from benchmarks.simulation.record import Record, Task
from subagents import InvalidRequest, Requester, SubagentsError
from subagents.server.mcp.courier import Courier, Listener
from subagents.server.mcp.tasks import TaskMemory, Tasks

_ENDINGS = ("completed", "cancelled", "failed")
_MOST_AWAITED = 3


@attrs.frozen
class TaskClient:
    """For one life of the host."""

    _record: Record
    _requester: Callable[[h.Who], Requester]
    _reply: Reply
    _nursery: trio.Nursery
    _memory: TaskMemory = attrs.Factory(TaskMemory)
    _couriers: dict[h.Who, Courier] = attrs.Factory(dict)

    async def spawn(self, step: h.SpawnTask) -> None:
        record, who = self._record, h.REQUESTERS[step.who]
        record.asked_for[step.name] += 1
        given: dict[str, Any] = {"task": f"{step.name}: {step.script}"}
        given["runtime" if step.model in h.RUNTIMES else "model"] = step.model
        if step.attempts:
            given["verify"] = {"command": "check", "attempts": step.attempts}
        if task_id := await self._call(who, "sessions_spawn", given):
            replies.accepted(record, task_id, step.name)
            if run := record.stored.runs.get(task_id):
                record.tasks.append(Task(task_id, who, [run]))

    async def wait(self, step: h.WaitTask) -> None:
        record, who = self._record, h.REQUESTERS[step.who]
        live = record.stored.unfinished.values()
        runs = [r for r in live if r.requester == who.stored_key and not r.group][-_MOST_AWAITED:]
        given = {"action": "wait", "runIds": [run.id for run in runs]}
        began, seconds = record.wall(), step.timeout or math.inf
        timeout = {"timeoutSeconds": step.timeout} if step.timeout else {}
        if runs and (task_id := await self._call(who, "subagents", given | timeout)):
            due = (began + seconds, record.wall() + seconds)
            record.tasks.append(Task(task_id, who, runs, is_wait=True, due_between=due))

    async def use(self, task: Task, step: h.UseTask) -> None:
        record, stored = self._record, self._record.stored
        try:
            if step.action == "pry":
                stranger = h.REQUESTERS[h.REQUESTERS.index(task.who) - 2]
                await self._reply(self._tasks(stranger, Listener()).get(task.id))
                is_anothers = task.is_wait and any(run.id not in stored.runs for run in task.runs)
                record.check(is_anothers, "a stranger finds no task", task.runs)
                return
            if step.action == "cancel":
                await self._cancel(task)
            elif step.action == "answer":
                await self._answer(task, step.name)
            await self._poll(task, step.hears_reply)
        except InvalidRequest:
            is_gone = all(run.id not in stored.runs or run.state.erased for run in task.runs)
            record.check(is_gone or step.action == "pry", "a task lasts as its runs do", task.runs)

    def _tasks(self, who: h.Who, listener: Listener) -> Tasks:
        if who not in self._couriers:
            self._couriers[who] = Courier(self._requester(who), self._nursery, {})
        return Tasks(self._couriers[who], listener, self._memory, True)

    async def _call(self, who: h.Who, tool: str, given: dict[str, Any]) -> str | None:
        """The task's id, if the call became one."""
        listener = Listener()
        result = await self._reply(self._tasks(who, listener).call(tool, given, 0))
        if isinstance(result, dict):
            self._record.faults["MCP task"] += 1
            return str(result["taskId"])
        self._hear(listener, result.structured_content)
        if result.is_error:
            raise SubagentsError(result.structured_content["error"])
        return None

    def _hear(self, listener: Listener, reply: object) -> None:
        """Only what a reply names may leave the outbox, and only once the client has that reply."""
        text = json.dumps(reply)
        self._record.acknowledged.update(id for id in self._record.stored.outbox if id in text)
        listener.replied()

    async def _cancel(self, task: Task) -> None:
        record, run = self._record, task.runs[0]
        task.cancel_was_asked = True
        if not task.is_wait:
            record.notes[run.id].kill_asked_at = record.now()
            record.begin(f"killing {run.id}", 0)
        await self._reply(self._tasks(task.who, Listener()).cancel(task.id))
        task.was_cancelled = True
        is_over = task.is_wait or run.status or run.is_closing
        record.check(is_over, "cancelling a task ends its run", run)

    async def _answer(self, task: Task, text: str) -> None:
        """It responds to every open question and approval. Only its own questions may take that."""
        record, stored = self._record, self._record.stored
        responses = {
            each: {"action": "accept", "content": {"answer": text}}
            for each in stored.open_questions
        }
        own = [] if task.is_wait else _questions_of(record, task)
        for question_id in own:
            record.offered[question_id].add(("answered", text))
        await self._reply(self._tasks(task.who, Listener()).update(task.id, responses))
        left = [each for each in own if each in stored.open_questions]
        may_be_expired = [q for q in left if record.questions[q].expires_at <= record.wall()]
        record.check(left == may_be_expired, "a task's answer settles its question", task.runs)

    async def _poll(self, task: Task, hears_reply: bool) -> None:
        record, listener = self._record, Listener()
        version, began, before = record.stored.version, record.wall(), attrs.evolve(task)
        state = await self._reply(self._tasks(task.who, listener).get(task.id))
        status, result = state["status"], state.get("result", {}).get("structuredContent")
        record.trace("task", task.runs, status)
        record.faults[f"task {status}"] += 1
        if hears_reply:
            self._hear(listener, result)
        else:
            listener.left()
        is_gone = any(run.id not in record.stored.runs for run in task.runs)
        if task.is_wait and is_gone and record.periods("clock jumps", 0):
            return  # a newer run that took a forgotten one's number may now look as old
        is_same = before.ending in (None, status)
        record.check(is_same, "an ended task stays as it is", task.runs, before.ending, status)
        task.ending = task.ending or (status if status in _ENDINGS else None)
        is_current = version == record.stored.version
        if task.is_wait:
            _check_wait(record, task, status, is_current, began, before.was_cancelled)
        elif is_current or status in _ENDINGS:
            _check_spawn(record, task, state, result)


def _questions_of(record: Record, task: Task) -> list[str]:
    asked = record.stored.open_questions.values()
    return [each.id for each in asked if each.run in task.runs and each.kind == "question"]


def _check_spawn(record: Record, task: Task, state: dict[str, Any], result: Any) -> None:
    run, questions = task.runs[0], _questions_of(record, task)
    if not run.status:
        expected = "input_required" if questions else "working"
    elif run.status == "killed":
        expected = "cancelled"
    else:
        expected = "failed" if run.outcome["reason"] == "internal error" else "completed"
    told = (state["status"], list(state.get("inputRequests", ())))
    record.check(told == (expected, questions), "a task tells what is stored", run, told)
    if result:
        told = (result["status"], result["result"], state["result"]["isError"])
        stored = (
            run.status,
            run.outcome["result"][: len(told[1]) or None],
            run.status != "success",
        )
        record.check(told == stored, "a task gives the stored outcome", run, told)


def _check_wait(
    record: Record, task: Task, status: str, is_current: bool, began: float, was_cancelled: bool
) -> None:
    earliest, latest = task.due_between
    have_ended = all(run.status for run in task.runs)
    if status == "completed":
        has_asked = any(q.run.requester == task.who.stored_key for q in record.questions.values())
        is_due = record.wall() >= earliest or record.periods("clock jumps", 0)
        record.check(have_ended or has_asked or is_due, "a wait ends for a reason", task.runs)
    elif status == "cancelled":
        record.check(task.cancel_was_asked, "a wait ends for a reason", task.runs)
    else:
        is_due = began >= latest and not record.periods("clock jumps", 0)
        has_news = is_current and (have_ended or _questions_of(record, task))
        record.check(not (has_news or is_due or was_cancelled), "a wait that is over says so")

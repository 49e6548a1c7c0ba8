"""A spawn or a wait as a task, which a client polls instead of holding its call open.

A task is read from its runs each time, but a wait's ending is stored. A task acts only through the
`subagents` tool, so it can do nothing that the client's model couldn't, such as approving a call.
"""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import attrs
import msgspec
import trio
from mcp import types

from subagents.bounded_cache import BoundedCache
from subagents.client.backend import not_found
from subagents.client.queries import (
    GetStanding,
    GetWaitEnding,
    ListRunsQuestions,
    RunRecord,
    Standing,
)
from subagents.client.requests import EndWait, ToolAnswer
from subagents.client.session_tools.arguments import as_object
from subagents.client.session_tools.schemas import TOOLS, ToolReply
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.questions import Question
from subagents.domain.text import one_line
from subagents.domain.views import WaitEnding
from subagents.errors import InvalidRequest, SubagentsError
from subagents.policy.tools import withheld_from_parent
from subagents.runloop import wall_time
from subagents.server.mcp.courier import (
    Courier,
    Listener,
    as_subagents_call,
    is_refusal,
    tool_result,
)
from subagents.server.mcp.pages import fit_reply
from subagents.server.mcp.task_ids import MAX_ID_CHARS, Wait, gaps_between, wait_of

Task = dict[str, Any]

POLL_SECONDS = 1
# A client that hasn't polled for this long may have gone, so its results go as announces.
FOLLOWED_SECONDS = 10

_REMEMBERED_RUNS = 10_000
_NEW = {"resultType": "task"}
_NO_ANSWER = "No answer was given. Go on without one."
_ANSWER_FORM = {
    "type": "object",
    "properties": {"answer": {"type": "string", "title": "Answer"}},
    "required": ["answer"],
}


class TaskMemory:
    """What clients were told, so that nothing comes twice. Losing it loses no task or result."""

    def __init__(self) -> None:
        # By a run's id, when its spawn's task was last polled, and when a wait for it was.
        self.spawn_polled = BoundedCache[str, float](_REMEMBERED_RUNS)
        self.wait_polled = BoundedCache[str, float](_REMEMBERED_RUNS)
        # The runs whose spawns' tasks gave their results, and the approvals that ended a wait.
        self.told = BoundedCache[str, None](_REMEMBERED_RUNS)
        # A client may not show a new task's message to its model, so the result repeats these.
        self.warnings = BoundedCache[str, list[str]](1000)

    def is_followed(self, run_id: str) -> bool:
        """Whether a task is about to bring this run's result."""
        return _is_recent(self.spawn_polled, run_id) or _is_recent(self.wait_polled, run_id)


@attrs.frozen
class Tasks:
    """Serves one request of a client that has declared tasks.

    A task that is unknown, or another session's, raises `NotFound`.
    """

    _courier: Courier
    _listener: Listener
    _memory: TaskMemory
    _can_ask_user: bool

    async def call(self, name: str, arguments: Any, seconds: float) -> Task | types.CallToolResult:
        """A task if the call has something to wait for, and otherwise the tool's own result."""
        courier, is_followed = self._courier, self._memory.is_followed
        if name.strip().lower() == "sessions_spawn" and self._may_manage():
            answer = await courier.call_without_acknowledging(name, arguments)
            if task := await self._start_spawn(answer.reply):
                return task
            return tool_result(await courier.send(answer, self._listener, is_followed))
        if planned := await self._plan_wait(name, arguments):
            wait, standing = planned
            if not self._is_over(wait, standing):
                return _NEW | self._task(wait.task_id, standing, wait) | _waiting(wait, standing)
            self._note_questions(standing)
            seconds = 0
        return tool_result(
            await courier.call(name, arguments, self._listener, seconds, is_followed)
        )

    async def get(self, task_id: str) -> Task:
        standing, wait = await self._find(task_id)
        state = self._wait_state(wait, standing) if wait else self._spawn_state(standing)
        return self._task(task_id, standing, wait) | await state

    async def update(self, task_id: str, responses: Mapping[str, Any]) -> None:
        """Responses to anything but this task's open questions are ignored."""
        standing, wait = await self._find(task_id)
        for question in () if wait else await self._own_questions(standing.runs[0], standing):
            if question.id in responses:
                message = _answer_in(responses[question.id])
                await self._manage(action="answer", questionId=question.id, message=message)

    async def cancel(self, task_id: str) -> None:
        """Kill a spawn's run. Cancelling a wait leaves its runs alone."""
        standing, wait = await self._find(task_id)
        if wait is None:
            await self._manage(action="kill", target=task_id)
            return
        await self._end(wait, standing, WaitEnding("cancelled"))
        for run_id in _ids(standing):
            self._memory.wait_polled.pop(run_id, None)

    async def _start_spawn(self, reply: ToolReply) -> Task | None:
        """None for a spawn that was refused, or that asked not to hear of its success."""
        if run_id := reply.get("runId") or reply.get("groupId"):
            with suppress(SubagentsError):  # it has started, so the client must get some reply
                standing, _ = await self._find(run_id)
                if standing.runs[0].spec.announce == "always":
                    if warnings := reply.get("warnings", []):
                        self._memory.warnings[run_id] = warnings
                    message = " ".join([_describe(standing.runs[0]), *warnings])
                    return _NEW | self._task(run_id, standing) | _state("working", message)
        return None

    async def _spawn_state(self, standing: Standing) -> Task:
        [run] = standing.runs
        self._memory.spawn_polled[run.spec.run_id] = trio.current_time()
        if run.has_ended:
            return await self._ending_of(run)
        message = _describe(run)
        if self._can_ask_user and (questions := await self._own_questions(run, standing)):
            requests = {question.id: _elicitation(run, question) for question in questions}
            return _state("input_required", message, inputRequests=requests)
        return _state("working", message + _about_questions(standing))

    async def _own_questions(self, run: RunRecord, standing: Standing) -> list[Question]:
        """Leaves out the questions of the runs that it comes after, whose own tasks ask them."""
        backend = self._courier.requester._backend
        questions = standing.questions and await backend.query(ListRunsQuestions(run.spec.run_id))
        return [question for question in questions if question.kind == "question"]

    async def _ending_of(self, run: RunRecord) -> Task:
        run_id, status, message = run.spec.run_id, run.info.status, _describe(run)
        reply = (await self._manage(action="result", target=run_id)).reply
        if status is not Status.KILLED and reply.get("reason") != Reason.INTERNAL_ERROR:
            self._memory.told[run_id] = None
            if warnings := self._memory.warnings.get(run_id):
                reply["warnings"] = warnings
                fit_reply(reply, 0, self._courier.limit)
            answer = ToolAnswer(reply, taken=[run_id])
            return await self._completed(answer, message, is_error=status is not Status.SUCCESS)
        # The other states hold no result, so the run's announce must bring its partial work.
        self._memory.spawn_polled.pop(run_id, None)
        if status is Status.KILLED:
            return _state("cancelled", message)
        return _state("failed", message, error={"code": types.INTERNAL_ERROR, "message": message})

    async def _plan_wait(self, name: str, given: Any) -> tuple[Wait, Standing] | None:
        """None for another call, or a wait that is refused or has too many runs for an id."""
        call = as_subagents_call(name, given)
        if call is None or call.action != "wait":
            return None
        reply = (await self._courier.call_without_acknowledging(name, given)).reply
        if is_refusal(reply) or "pendingCount" in reply:
            return None
        run_ids = [row["runId"] for row in reply["completed"]] + reply["pending"]
        try:
            standing = await self._read(run_ids=run_ids)
        except SubagentsError:  # the plain call will explain it
            return None
        now = max([wall_time(), *(run.spec.created_at for run in standing.runs)])
        has_timeout = "timeout_seconds" in TOOLS["subagents"].read(as_object(given))
        wait = Wait(
            created_at=now,
            deadline=now + call.timeout_seconds if has_timeout else None,
            count=min(call.count or len(run_ids), len(run_ids)),
            names_its_runs=bool(call.run_ids or call.target),
            gaps=gaps_between([run.number for run in standing.runs]),
        )
        return (wait, standing) if standing.runs and len(wait.task_id) <= MAX_ID_CHARS else None

    async def _wait_state(self, wait: Wait, standing: Standing) -> Task:
        requester = self._courier.requester
        ending = await requester._backend.query(GetWaitEnding(requester._caller.key, wait.task_id))
        if ending is None:
            for run_id in _ids(standing):
                self._memory.wait_polled[run_id] = trio.current_time()
            if not self._is_over(wait, standing):
                return _waiting(wait, standing)
            ending = await self._complete(wait, standing)
        if ending.status == "cancelled":
            return _state("cancelled", "The wait was cancelled. Its sub-agents go on.")
        if ending.answer is None:  # it was forgotten with one of the runs
            answer = await self._collect(wait, standing)
        else:
            answer = msgspec.json.decode(ending.answer, type=ToolAnswer)
        return await self._completed(answer, "The wait is over.")

    async def _complete(self, wait: Wait, standing: Standing) -> WaitEnding:
        answer = await self._collect(wait, standing)
        completed = WaitEnding("completed", msgspec.json.encode(answer).decode())
        ending = await self._end(wait, standing, completed)
        self._note_questions(standing)
        for run_id in set(_ids(standing)).difference(answer.taken if ending == completed else ()):
            self._memory.wait_polled.pop(run_id, None)
        return ending

    async def _end(self, wait: Wait, standing: Standing, ending: WaitEnding) -> WaitEnding:
        """Store the ending, unless a poll or a cancellation came first. Gives the stored one."""
        requester = self._courier.requester
        request = EndWait(requester._caller.key, wait.task_id, _ids(standing), ending)
        return await requester._backend.call(request)

    def _is_over(self, wait: Wait, standing: Standing) -> bool:
        """As for any wait, a question ends it, and so does an approval that is news."""
        told = self._memory.told
        if any(q.kind == "question" or q.id not in told for q in standing.questions):
            return True
        if wait.deadline is not None and wall_time() >= wait.deadline:
            return True
        # A result that its spawn's task is about to bring must go first, or it would come twice.
        if not wait.names_its_runs and any(
            run.has_ended
            and run.spec.run_id not in told
            and _is_recent(self._memory.spawn_polled, run.spec.run_id)
            for run in standing.runs
        ):
            return False
        return _ended_count(wait, standing) >= wait.count

    async def _collect(self, wait: Wait, standing: Standing) -> ToolAnswer:
        told = () if wait.names_its_runs else self._memory.told
        run_ids = [run_id for run_id in _ids(standing) if run_id not in told]
        answer = ToolAnswer({"status": "ok", "completed": [], "pending": []}, [])
        if run_ids:
            answer = await self._manage(action="wait", runIds=run_ids, timeoutSeconds=0)
        if len(run_ids) < len(standing.runs):
            answer.reply["deliveredByTheirTasks"] = len(standing.runs) - len(run_ids)
        return answer

    def _note_questions(self, standing: Standing) -> None:
        for question in standing.questions:
            self._memory.told[question.id] = None

    def _may_manage(self) -> bool:
        """Without the `subagents` tool, a task could be neither read nor cancelled."""
        requester = self._courier.requester
        config, agent_id = requester._backend.config, requester._caller.agent_id
        return "subagents" not in withheld_from_parent(config, config.agent(agent_id))

    async def _completed(self, answer: ToolAnswer, message: str, is_error: bool = False) -> Task:
        reply = await self._courier.send(answer, self._listener, None)
        result = tool_result(reply, is_error=is_error)
        dumped = result.model_dump(mode="json", by_alias=True, exclude_none=True)
        return _state("completed", message, result=dumped)

    async def _find(self, task_id: str) -> tuple[Standing, Wait | None]:
        if wait := wait_of(task_id):
            standing = await self._read(numbers=wait.numbers)
            # The number of a run that has been forgotten can go to a new one.
            runs = [run for run in standing.runs if run.spec.created_at <= wait.created_at]
            standing = Standing(runs, standing.questions)
        else:
            standing = await self._read(run_ids=[task_id[:MAX_ID_CHARS]])
        if not standing.runs:
            raise not_found("task", task_id[:MAX_ID_CHARS])
        return standing, wait

    async def _read(self, **which: Any) -> Standing:
        requester = self._courier.requester
        return await requester._backend.query(GetStanding(requester._caller.key, **which))

    async def _manage(self, **arguments: Any) -> ToolAnswer:
        """A refusal is raised, so that a store that is down doesn't end the task for good."""
        answer = await self._courier.call_without_acknowledging("subagents", arguments)
        if is_refusal(answer.reply):
            raise SubagentsError(answer.reply["error"])
        return answer

    def _task(self, task_id: str, standing: Standing, wait: Wait | None = None) -> Task:
        """The fields that every state has. A task lasts as long as its runs are kept."""
        created_at = wait.created_at if wait else standing.runs[0].spec.created_at
        updated_at = max(created_at, *(run.info.last_activity for run in standing.runs))
        days = self._courier.requester._backend.config.defaults.subagents.retain_days
        expires = days and all(run.has_ended for run in standing.runs)
        kept_until = max(run.info.last_activity for run in standing.runs) + days * 86400
        return {
            "taskId": task_id,
            "createdAt": _timestamp(created_at),
            "lastUpdatedAt": _timestamp(updated_at),
            "ttlMs": max(0, int((kept_until - created_at) * 1000)) if expires else None,
            "pollIntervalMs": POLL_SECONDS * 1000,
        }


def _state(status: str, message: str, **fields: Any) -> Task:
    return {"status": status, "statusMessage": message, **fields}


def _waiting(wait: Wait, standing: Standing) -> Task:
    progress = f"{_ended_count(wait, standing)} of {len(wait.gaps)} sub-agents have ended."
    return _state("working", progress + _about_questions(standing))


def _ended_count(wait: Wait, standing: Standing) -> int:
    """Runs that are no longer kept have ended too."""
    return len(wait.gaps) - sum(not run.has_ended for run in standing.runs)


def _describe(run: RunRecord) -> str:
    detail = run.info.detail or run.info.tool
    return (
        f"{_name(run)}: {run.info.status.value}{f' ({one_line(detail, 600)})' if detail else ''}."
    )


def _name(run: RunRecord) -> str:
    return f'Sub-agent "{one_line(run.spec.label or run.spec.summary, 60)}"'


def _about_questions(standing: Standing) -> str:
    if any(question.kind == "question" for question in standing.questions):
        return ' There is a question, which subagents with action "wait" shows.'
    return " Only a person or the host can settle the approval." if standing.questions else ""


def _elicitation(run: RunRecord, question: Question) -> dict[str, Any]:
    """The answer is free text, since a question's choices are only suggestions."""
    choices = f"\nSuggested answers: {', '.join(question.choices)}" if question.choices else ""
    message = f"{_name(run)} asks: {question.text}{choices}"
    params = {"mode": "form", "message": message, "requestedSchema": _ANSWER_FORM}
    return {"method": "elicitation/create", "params": params}


def _answer_in(given: object) -> str:
    """A client responds only once, so a child that isn't answered must be told to go on."""
    try:
        response = types.ElicitResult.model_validate(given)
    except ValueError:
        raise InvalidRequest("a response must be the result of an elicitation") from None
    if response.action != "accept" or not response.content:
        return _NO_ANSWER
    answer = response.content.get("answer", response.content)
    text = answer if isinstance(answer, str) else msgspec.json.encode(answer).decode()
    return text if text.strip() else _NO_ANSWER


def _ids(standing: Standing) -> list[str]:
    return [run.spec.run_id for run in standing.runs]


def _is_recent(polled: Mapping[str, float], run_id: str) -> bool:
    return run_id in polled and trio.current_time() < polled[run_id] + FOLLOWED_SECONDS


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

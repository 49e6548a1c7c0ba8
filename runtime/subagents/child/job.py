"""What a host's function is given when it runs as a child."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import trio

from subagents.child.link import Link
from subagents.child.resources import ChildResources
from subagents.domain.history import (
    QUESTION_WITHDRAWN,
    repair,
    split_at_run,
    steers_of_earlier_tries,
)
from subagents.domain.output import is_too_deep
from subagents.domain.python_types import to_json
from subagents.domain.runs import File, route_data
from subagents.domain.text import exceeds, one_line, storable
from subagents.domain.tool_calls import parse_arguments
from subagents.domain.transcript import (
    AssistantTurn,
    Entry,
    Message,
    Saved,
    Spent,
    ToolCall,
    ToolResult,
    Usage,
    UserTurn,
    checked,
)
from subagents.errors import InvalidRequest, ToolError, describe
from subagents.protocol.child_messages import Start
from subagents.runloop import new_id
from subagents.tools.tool import ToolContext

_ASK = "ask_parent"


class _Attachments(Mapping[str, bytes]):
    """Shared content may be huge, so it is read from its file only when it is asked for."""

    def __init__(self, files: Sequence[File], folder: Path | None) -> None:
        self._files, self._folder = {file.name: file for file in files}, folder

    def __getitem__(self, name: str) -> bytes:
        if (file := self._files[name]).shared and self._folder:
            file = self._files[name] = File(name, (self._folder / name).read_bytes())
        return file.data

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class Job:
    """One run of a function that was given to `open_supervisor(runtimes=...)`.

    `task` is the task, or the later message that began this run. `history` is what came before
    that in the session. `attachments` maps each attachment's name to its bytes. `context` is
    the `ToolContext` that a tool would get, whose `attachments` is a folder of those files.
    `saved` is what this run last gave to `save`, or None.

    Call its methods on the function's own event loop. Once the run is over they raise
    `InvalidRequest`.

    After a restart, the function is called again only if it has saved. It then gets again the
    steers that it read after that save. A later message starts a new run, with nothing saved.
    """

    task: str
    history: tuple[Message, ...]
    attachments: Mapping[str, bytes]
    context: ToolContext
    saved: Any

    def __init__(
        self, start: Start, link: Link, resources: ChildResources, folder: Path | None
    ) -> None:
        spec = start.spec
        earlier, opening, done = split_at_run(start.history, start.run_id)
        before_save, last_save, since_save = _split_at_save(done or ())
        self.task, self.history = opening.text, tuple(repair(earlier))
        self.attachments = _Attachments(start.files, folder)
        self.context = ToolContext(
            spec.run_id,
            spec.session_key,
            spec.requester_key,
            spec.agent_id,
            spec.run_id,
            Path(spec.workspace),
            folder,
            tenant=spec.tenant,
            route=route_data(spec.route),
        )
        self.saved = last_save and msgspec.json.decode(last_save.data)
        self._link, self._saved_text = link, last_save.data if last_save else None
        self._limit = resources.config.agent(spec.agent_id).subagents.max_reply_bytes
        # A resumed function reads again the steers since its last save, and repeats its questions.
        self._old_steers = deque(e.text for e in since_save if isinstance(e, UserTurn))
        # A retry reads the steers of its earlier tries first. They are in the transcript already.
        self._kept_steers = steers_of_earlier_tries(start.history, start.run_id)
        self._steers_reread = last_save.steers_reread if last_save else 0
        self._has_result = {e.call_id for e in done or () if isinstance(e, ToolResult)}
        # It also repeats a question that was still open at that save.
        still_open = [call for call in _calls_in(before_save) if call.id not in self._has_result]
        self._old_asks = still_open + _calls_in(since_save)
        self._asking = trio.Lock()
        self._has_spent = trio.Event()
        self._is_over = False

    def __repr__(self) -> str:
        return f"<Job {self.context.run_id}>"

    def say(self, text: str) -> None:
        """Add `text` to the transcript. The latest is the result if the run is cut short.

        Raises `InvalidRequest` if it isn't text, or is over `maxReplyBytes`.
        """
        self._check_running()
        self._link.record(AssistantTurn(self._checked_text("text", text)))

    def add_usage(self, usage: Usage | None = None, cost: float | None = None) -> None:
        """Report the `usage` and the `cost` (USD) of model calls. None means that it is unknown.

        Once a budget is spent, the function is cancelled at an `await` soon after. The same happens
        if a budget needs a figure that is None. `budget.turns` doesn't apply. Raises
        `InvalidRequest` for a bad figure.
        """
        self._check_running()
        try:
            spent = checked(Spent(usage, cost))
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"add_usage takes a Usage and a cost in USD: {error}") from None
        if cost is not None and not 0 <= cost < math.inf:
            raise InvalidRequest(f"{cost} is not a cost in USD")
        self._link.record(spent)
        self._has_spent.set()

    async def save(self, data: Any) -> None:
        """Store `data`, so that the function is called again with it after a restart.

        Returns once it has committed, and the run isn't paused. Raises `InvalidRequest` if it isn't
        JSON data, or is over `maxReplyBytes`. If cancelled, it may still have been stored.
        """
        self._check_running()
        try:
            text = self._checked_text("data", as_json(data))
        except TypeError as error:
            raise InvalidRequest(f"the data {error}") from None
        is_new, self._saved_text = text != self._saved_text, text
        await self._link.commit(Saved(text, is_new, self._steers_reread))
        self.saved = msgspec.json.decode(text)
        await self._link.wait_while_paused()

    async def next_steer(self) -> str:
        """Wait for the next steer, and give its text. If cancelled, none was taken."""
        await trio.lowlevel.checkpoint()
        link = self._link
        self._check_running()
        if self._steers_reread < len(self._kept_steers):
            self._steers_reread += 1
            return self._kept_steers[self._steers_reread - 1]
        if self._old_steers:
            return self._old_steers.popleft()
        while not link.steers:
            await link.wait_for_steer()
            self._check_running()
        steer, link.steers = link.steers[0], link.steers[1:]
        link.record(UserTurn(steer.text, steer=steer.steer))
        return steer.text

    async def ask(self, text: str, choices: Sequence[str] = ()) -> str:
        """Ask the requester `text`, suggesting any `choices`, and return the answer.

        The question is stored, and the run's timeout stands still meanwhile. One that is repeated
        after a restart gets its stored answer. Raises `ToolError` if the question expires, or a
        steer interrupts it. Cancelling withdraws it.
        """
        text = self._checked_text("question", text)
        if not text.strip() or isinstance(choices, str) or not isinstance(choices, Iterable):
            raise InvalidRequest("ask takes a question, and may take a list of choices")
        choices = tuple(self._checked_text("choice", choice) for choice in choices)
        async with self._asking:
            self._check_running()
            await self._link.wait_while_paused()
            self._check_running()
            call = self._call_for({"question": text} | ({"choices": choices} if choices else {}))
            result = await self._settle(call, text, choices)
        await self._link.wait_while_paused()
        if result.is_error:
            raise ToolError(result.text)
        return result.text

    def _call_for(self, arguments: Mapping[str, object]) -> ToolCall:
        """The call that stands for a question. One asked before a restart isn't asked again."""
        written = as_json(arguments)
        for call in self._old_asks:
            is_usable = call.id in self._link.answers or call.id not in self._has_result
            if call.arguments == written and is_usable:
                self._old_asks.remove(call)
                return call
        self._withdraw_old_asks()
        call = ToolCall(f"ask_{new_id()[-12:]}", _ASK, written)
        self._link.record(AssistantTurn(calls=(call,)))
        return call

    def _withdraw_old_asks(self) -> None:
        """The function has taken another path, so nothing waits for what it had asked."""
        link = self._link
        for call in self._old_asks:
            if call.id not in link.answers and call.id not in self._has_result:
                # A result closes only a question that this attempt has opened.
                link.open_question(call.id, "question", parse_arguments(call.arguments)["question"])
                link.record(_withdrawn(call))
                self._has_result.add(call.id)

    async def _settle(self, call: ToolCall, text: str, choices: tuple[str, ...]) -> ToolResult:
        link = self._link
        result = _withdrawn(call)
        if call.id not in link.answers:
            link.open_question(call.id, "question", text, choices=choices)
        with trio.CancelScope() as link.turn:
            try:
                await link.wait_for_answer((call.id,))
                answer = link.answers[call.id]
                if answer.verdict == "answered":
                    result = ToolResult(call.id, _ASK, answer.text)
                else:
                    why = one_line(answer.text, 200) or "it expired"
                    result = ToolResult(call.id, _ASK, f"Nobody answered: {why}.", is_error=True)
            finally:
                # A result would close the question, and a suspend must leave it open.
                if not (link.scope.cancel_called or call.id in self._has_result):
                    link.record(result)
        return result

    async def _keep_budgets(self) -> None:
        """Raises `RunFailed` once the reported usage has spent a budget."""
        while True:
            await self._has_spent.wait()
            self._has_spent = trio.Event()
            await self._link.check_budgets(can_pause=False)

    def _close(self) -> None:
        self._is_over = True

    def _check_running(self) -> None:
        if self._is_over:
            raise InvalidRequest("this job's run is over")

    def _checked_text(self, what: str, text: object) -> str:
        if not isinstance(text, str):
            raise InvalidRequest(f"the {what} must be a str, not {type(text).__name__}")
        if exceeds(text, self._limit):
            raise InvalidRequest(f"the {what} is over {self._limit} bytes (maxReplyBytes)")
        return storable(text)


def as_json(data: object, **pydantic_options: Any) -> str:
    """Raises `TypeError`, whose text completes a sentence such as "the data ..."."""
    try:
        text = to_json(data, **pydantic_options)
        if not is_too_deep(msgspec.json.decode(text)):
            return text
        problem = "it is nested too deep"
    except (TypeError, ValueError, RecursionError) as error:
        problem = describe(error)
    raise TypeError(f"can't be stored as JSON ({one_line(problem, 200)})")


def _withdrawn(call: ToolCall) -> ToolResult:
    return ToolResult(call.id, _ASK, QUESTION_WITHDRAWN, is_error=True, unfinished=True)


def _calls_in(entries: Sequence[Entry]) -> list[ToolCall]:
    return [call for entry in entries if isinstance(entry, AssistantTurn) for call in entry.calls]


def _split_at_save(
    entries: Sequence[Entry],
) -> tuple[Sequence[Entry], Saved | None, Sequence[Entry]]:
    for index in reversed(range(len(entries))):
        if isinstance(entry := entries[index], Saved):
            return entries[:index], entry, entries[index + 1 :]
    return (), None, entries

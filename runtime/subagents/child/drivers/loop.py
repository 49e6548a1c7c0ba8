"""The agent loop: a model call, a batch of tool calls, any steers, and round again."""

from pathlib import Path

import trio

from subagents.child.link import Link, RunFailed
from subagents.child.resources import NO_TOOLS, ChildResources, ToolSet
from subagents.child.router import Router
from subagents.child.tool_executor import ToolExecutor
from subagents.domain import output, prompt
from subagents.domain.lifecycle import Reason
from subagents.domain.transcript import (
    AssistantTurn,
    Deferred,
    Message,
    ToolCall,
    ToolResult,
    UserTurn,
    last_batch,
    repair,
    repeated_failure,
    unfinished,
    unstarted_calls,
)
from subagents.policy.tools import tool_policy
from subagents.protocol.child_messages import Start
from subagents.runloop import run_blocking

_CORRECTIONS = 2


class LoopDriver:
    """The default kind of child: our own loop, with the tools that the config gives it."""

    def __init__(self, resources: ChildResources) -> None:
        self._resources = resources

    async def run(self, start: Start, link: Link) -> None:
        if not start.files:
            await (await self._prepare(start, link, None)).run()
            return
        folders = self._resources.attachments
        async with folders.lay_out(start.spec.session_key, start.files) as folder:
            await (await self._prepare(start, link, folder)).run()

    async def _prepare(self, start: Start, link: Link, attachments: Path | None) -> "AgentLoop":
        resources, spec = self._resources, start.spec
        agent = resources.config.agent(spec.agent_id)
        tool_set = NO_TOOLS
        if any(map(resources.backends.takes_tools, spec.models)):
            policy = tool_policy(resources.config, agent, spec.tools, spec.models)
            tool_set = await resources.tool_set(policy)
            resources.toolbox.seen_files.recall(spec.session_key, start.history)
        paths = [str(attachments / file.name) for file in start.files] if attachments else []
        system = prompt.system_prompt(spec, agent.instructions, bool(tool_set.schemas), paths)
        return AgentLoop(start, link, resources, system, tool_set, attachments)


class AgentLoop:
    """One attempt of the loop. Its only state is the transcript, so to resume is to go on."""

    __slots__ = (
        "_deferred",
        "_executor",
        "_limits",
        "_link",
        "_messages",
        "_router",
        "_spec",
        "_system",
    )

    def __init__(
        self,
        start: Start,
        link: Link,
        resources: ChildResources,
        system: str,
        tool_set: ToolSet,
        attachments: Path | None = None,
    ) -> None:
        self._spec, self._link, self._system = start.spec, link, system
        self._limits = resources.config.agent(start.spec.agent_id).subagents
        self._router = Router(start.spec, self._limits, link, resources)
        self._executor = ToolExecutor(start, link, resources.config, tool_set, attachments)
        self._messages = repair(start.history, leave_open=True)
        # The calls of the latest turn that the store knows not to have started.
        self._deferred = unstarted_calls(start.history)

    async def run(self) -> None:
        """Return when the transcript ends in an acceptable final reply, or raise `RunFailed`."""
        link = self._link
        for call in self._open_calls():
            if call.id not in self._deferred and not self._executor.may_repeat(call):
                self.add(unfinished(call, "The run was interrupted"))
        while True:
            if any(steer.interrupt for steer in link.steers):
                self._close_open_calls("A new instruction interrupted you")
            with trio.CancelScope() as link.turn:
                await self._run_batch()
                while await self._needs_turn():
                    await self._take_turn()
                return

    def add(self, message: Message) -> None:
        self._messages.append(message)
        self._link.record(message)

    async def _take_turn(self) -> None:
        schemas = self._executor.tool_set.schemas
        turn = await self._router.complete(self._system, self._messages, schemas)
        self._messages.append(turn)
        if not turn.calls:
            self._link.record_last(turn)
            return
        # No tool runs until its call is stored, or a crash could repeat its effect.
        deferred = self._calls_to_defer(turn.calls)
        self._deferred = set(deferred)
        await self._link.commit(turn, *([Deferred(deferred)] if deferred else []))
        await self._run_batch()

    async def _needs_turn(self) -> bool:
        """Take in any steers, and say whether the model has something to answer."""
        link, messages = self._link, self._messages
        if link.steers:
            steers, link.steers = link.steers, ()
            for steer in steers:
                self.add(UserTurn(steer.text, steer=steer.steer))
        last, limit = messages[-1], self._limits.max_repeated_failures
        if isinstance(last, ToolResult) and (failed := repeated_failure(messages, limit)):
            raise RunFailed(Reason.LOOP, f"the same call to {failed} failed {limit} times in a row")
        if not isinstance(last, AssistantTurn):
            return True
        if self._spec.output_schema is None:
            return False
        problem = await run_blocking(
            output.problem_with, last.text, self._spec.output_schema, abandon=True
        )
        if problem:
            if prompt.corrections_made(messages) >= _CORRECTIONS:
                raise RunFailed(Reason.INVALID_OUTPUT, f"the result breaks the schema: {problem}")
            self.add(UserTurn(prompt.correction(problem)))
        return bool(problem)

    def _calls_to_defer(self, calls: tuple[ToolCall, ...]) -> tuple[str, ...]:
        """Those that wait for permission, or for an ordered call before them."""
        executor = self._executor
        later = [call.id for call in calls if executor.is_ordered(call)][1:]
        guarded = [call.id for call in calls if executor.may_need_permission(call)]
        return tuple(dict.fromkeys(later + guarded))

    async def _run_batch(self) -> None:
        """Get a result for each call that lacks one."""
        asking: set[str] = set()
        while calls := self._open_calls():
            if asking:
                await self._link.wait_for_answer(asking)
                asking -= self._link.answers.keys()
            if len(calls) == 1:
                await self._run_in_order(calls, asking)
                continue
            ordered = tuple(filter(self._executor.is_ordered, calls))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._run_in_order, ordered, asking)
                for call in calls:
                    if not self._executor.is_ordered(call):
                        nursery.start_soon(self._run_in_order, (call,), asking)
        self._sort_results()

    @trio.lowlevel.enable_ki_protection
    async def _run_in_order(self, calls: tuple[ToolCall, ...], asking: set[str]) -> None:
        """Stop at the first call that waits for an answer, and add its id to `asking`."""
        for call in calls:
            await trio.lowlevel.checkpoint_if_cancelled()
            if call.id in asking:
                return
            if (result := await self._executor.execute(call, self._deferred)) is None:
                asking.add(call.id)
                return
            self.add(result)

    def _close_open_calls(self, why: str) -> None:
        for call in self._open_calls():
            self.add(unfinished(call, why, started=call.id not in self._deferred))

    def _sort_results(self) -> None:
        """Results are added as they finish, and a model is sent them in call order."""
        start, batch = last_batch(self._messages)
        if len(batch) > 1:
            results = {r.call_id: r for r in self._messages[start:] if isinstance(r, ToolResult)}
            self._messages[start:] = [results[call.id] for call in batch]

    def _open_calls(self) -> tuple[ToolCall, ...]:
        start, batch = last_batch(self._messages)
        if start == len(self._messages):
            return batch
        answered = {r.call_id for r in self._messages[start:] if isinstance(r, ToolResult)}
        return tuple(call for call in batch if call.id not in answered)

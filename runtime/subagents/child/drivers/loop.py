"""The agent loop: model call, tool batch, steering point, and round again."""

import trio

from subagents.child.link import Link, RunFailed
from subagents.child.router import Router
from subagents.child.tool_executor import Caller
from subagents.config.schema import Subagents
from subagents.domain import output, prompt
from subagents.domain.lifecycle import Reason
from subagents.domain.runs import RunSpec
from subagents.domain.transcript import (
    AssistantTurn,
    Message,
    ToolCall,
    ToolResult,
    UserTurn,
    last_batch,
    repeated_failure,
    unfinished,
)
from subagents.protocol.child_messages import Step
from subagents.runloop import run_blocking

_CORRECTIONS = 2


class AgentLoop:
    """Its only state is the transcript, so resuming is the same as going on."""

    __slots__ = ("_caller", "_limits", "_link", "_messages", "_router", "_spec", "_system")

    def __init__(
        self,
        spec: RunSpec,
        limits: Subagents,
        system: str,
        messages: list[Message],
        link: Link,
        router: Router,
        caller: Caller,
    ) -> None:
        self._spec, self._limits, self._system, self._messages = spec, limits, system, messages
        self._link, self._router, self._caller = link, router, caller

    async def run(self) -> None:
        """Return when the transcript ends in an acceptable final reply, or raise `RunFailed`."""
        link, messages = self._link, self._messages
        tools = self._caller.offer.tools
        for call in self._open_calls():
            if not (call.name in tools and tools[call.name].idempotent):
                self._add(unfinished(call, "The run was interrupted"))
        while True:
            with trio.CancelScope() as link.turn:
                await self._run_batch()
                while await self._needs_turn():
                    schemas = self._caller.offer.schemas
                    turn = await self._router.complete(self._system, messages, schemas)
                    if not turn.calls:
                        self._add(turn)
                        continue
                    # No tool runs until its call is stored, or a crash could repeat its effect.
                    messages.append(turn)
                    ticket = link.ticket()
                    await link.ask(ticket, Step(link.run_id, link.attempt, turn, ticket))
                    await self._run_batch()
                return
            for call in self._open_calls():
                self._add(unfinished(call, "A new instruction interrupted you"))

    async def _needs_turn(self) -> bool:
        """The steering point."""
        link, messages = self._link, self._messages
        if link.steers:
            steers, link.steers = link.steers, ()
            for steer in steers:
                self._add(UserTurn(steer.text, steer=steer.steer))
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
            self._add(UserTurn(prompt.correction(problem)))
        return bool(problem)

    async def _run_batch(self) -> None:
        """Make the calls that lack a result, then put the results in call order."""
        calls, tools = self._open_calls(), self._caller.offer.tools
        if len(calls) == 1:
            self._add(await self._caller.call(calls[0]))
        elif calls:
            ordered = [call for call in calls if call.name in tools and tools[call.name].ordered]
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._run_in_order, ordered)
                for call in calls:
                    if not (call.name in tools and tools[call.name].ordered):
                        nursery.start_soon(self._run_in_order, [call])
        start, batch = last_batch(self._messages)
        if len(batch) > 1:
            results = {r.call_id: r for r in self._messages[start:] if isinstance(r, ToolResult)}
            self._messages[start:] = [results[call.id] for call in batch]

    @trio.lowlevel.enable_ki_protection
    async def _run_in_order(self, calls: list[ToolCall]) -> None:
        for call in calls:
            await trio.lowlevel.checkpoint_if_cancelled()
            self._add(await self._caller.call(call))

    def _open_calls(self) -> tuple[ToolCall, ...]:
        start, batch = last_batch(self._messages)
        if start == len(self._messages):
            return batch
        answered = {r.call_id for r in self._messages[start:] if isinstance(r, ToolResult)}
        return tuple(call for call in batch if call.id not in answered)

    def _add(self, message: Message) -> None:
        self._messages.append(message)
        self._link.send(Step(self._link.run_id, self._link.attempt, message))

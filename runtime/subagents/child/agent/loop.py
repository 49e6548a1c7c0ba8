"""The agent loop: a model call, a batch of tool calls, any steers, and round again."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from subagents.child.agent.earlier_results import earlier_result_entries
from subagents.child.agent.executor import ToolExecutor
from subagents.child.agent.kept_results import KeptResults
from subagents.child.agent.model_hook import HookedRouter
from subagents.child.agent.next_turn import MOST_CORRECTIONS, NextTurn
from subagents.child.agent.router import Router
from subagents.child.agent.summariser import Remind, Summariser
from subagents.child.agent.tool_hook import HookedExecutor
from subagents.child.link import Link, MustWait, RunFailed
from subagents.child.output_check import problem_with_output
from subagents.child.pdf_attachments import pdf_entries
from subagents.child.resources import NO_TOOLS, ChildResources, ToolSet
from subagents.child.verifier import Verifier
from subagents.config.settings import Config
from subagents.domain import prompt
from subagents.domain.context import Context
from subagents.domain.environment import environment_line
from subagents.domain.history import (
    has_replied,
    last_batch,
    repeated_failure,
    unfinished,
    unstarted_calls,
)
from subagents.domain.lifecycle import Reason
from subagents.domain.runs import RunSpec
from subagents.domain.tally import Limit
from subagents.domain.transcript import (
    AssistantTurn,
    Deferred,
    Entry,
    Message,
    Note,
    Summary,
    ToolCall,
    ToolResult,
    UserTurn,
)
from subagents.domain.written_calls import tool_called_in
from subagents.policy.tool_names import ASK_PARENT, WORKSPACE_TOOLS
from subagents.policy.tools import tool_policy
from subagents.policy.windows import result_limit
from subagents.protocol.child_messages import Start

if TYPE_CHECKING:
    from subagents.child.agent.mcp_servers import AttemptServers

_DEFAULT_REPEAT_LIMIT = 24
_OUT_OF_TURNS = prompt.report_now(Limit.TURNS)


class LoopDriver:
    """The default kind of child: our own loop, with the tools that the config gives it."""

    def __init__(self, resources: ChildResources) -> None:
        self._resources = resources

    async def run(self, start: Start, link: Link, attachments: Path | None) -> None:
        loop = await self._prepare(start, link, attachments)
        await loop.run()

    async def _prepare(self, start: Start, link: Link, attachments: Path | None) -> "AgentLoop":
        resources, spec = self._resources, start.spec
        config = resources.config
        agent = config.agent(spec.agent_id)
        first, tool_set, servers = start.history[0], NO_TOOLS, None
        if any(map(resources.backends.takes_tools, spec.models)):
            policy = tool_policy(config, agent, spec.tools, spec.models)
            if resources.toolbox.sources:
                from subagents.child.agent.mcp_servers import AttemptServers

                servers = AttemptServers(start, link, resources, policy)
            tool_set = await servers.start() if servers else resources.tool_set(policy)
            carried = first.recent if isinstance(first, Summary) else ()
            resources.toolbox.seen_files.recall(spec.session_key, (*carried, *start.history))
        paths = [str(attachments / file.name) for file in start.files] if attachments else []
        has_tools, can_ask = bool(tool_set.schemas), ASK_PARENT in tool_set.tools
        instructions = agent.instructions
        if not tool_set.tools.keys().isdisjoint(WORKSPACE_TOOLS):
            instructions = f"{environment_line(spec, agent)}\n\n{instructions}".rstrip()
        if servers:
            instructions = "\n\n".join([instructions, *servers.instructions(tool_set)]).lstrip()
        notice = UserTurn(prompt.attached_files(paths))
        was_told = bool(paths) and notice in start.history
        # Paths differ by session. For a group's members they go in a later turn, and not in the
        # system prompt, so that their requests begin alike and a provider can cache that part.
        shares_start = _has_common_files(start) and not (has_tools and has_replied(start.history))
        listed = [] if was_told or shares_start else paths
        system = prompt.system_prompt(spec, instructions, has_tools, listed, can_ask)
        loop = AgentLoop(start, link, resources, system, tool_set, attachments, servers, config)
        if shares_start and has_tools and not was_told:
            loop.add(notice)
        if attachments:
            if entries := await earlier_result_entries(start, attachments, tool_set, resources):
                loop.add(*entries)
            if entries := await pdf_entries(start, resources, can_read="read" in tool_set.tools):
                loop.add(*entries)
        return loop


class AgentLoop:
    """One attempt of the loop. Its only state is the transcript, so any attempt can resume."""

    __slots__ = (
        "_calls_run_again",
        "_config",
        "_context",
        "_deferred",
        "_executor",
        "_kept",
        "_limits",
        "_link",
        "_messages",
        "_must_report_lost_work",
        "_next_turn",
        "_remind",
        "_resources",
        "_servers",
        "_spec",
        "_summariser",
        "_verifier",
    )

    def __init__(
        self,
        start: Start,
        link: Link,
        resources: ChildResources,
        system: str,
        tool_set: ToolSet,
        attachments: Path | None = None,
        servers: "AttemptServers | None" = None,
        config: Config | None = None,
        remind: Remind | None = None,
    ) -> None:
        """Give the `config` that chose `tool_set` to follow reloads. A lead's tools are fixed."""
        self._config, self._resources = config, resources
        self._spec, self._link, self._servers = start.spec, link, servers
        self._limits = resources.config.agent(start.spec.agent_id).subagents
        self._context = context = Context(system, tool_set.schemas, start.history)
        self._messages = context.messages
        self._remind = remind
        self._choose_models()
        self._kept = kept = KeptResults(start.spec.session_key, link, resources.attachments)
        executor = HookedExecutor if resources.hooks.around_tool else ToolExecutor
        self._executor = executor(start, link, resources, tool_set, attachments, kept)
        self._verifier = start.spec.verify and Verifier(start, link, resources, attachments)
        if config:  # it may have been reloaded since the run was given its slot
            self._executor.reconfigure(config)
        # The calls of the latest turn that the store knows not to have started.
        self._deferred = list(unstarted_calls(start.history))
        # Those that an earlier attempt started, and that this one runs again.
        self._calls_run_again: tuple[str, ...] = ()
        self._must_report_lost_work = bool(start.spec.worktree) and _has_unreported_lost_work(
            start.history
        )

    async def run(self) -> None:
        """Return when the transcript ends in an acceptable final reply, or raise `RunFailed`."""
        link = self._link
        for call in self._open_calls():
            if call.id in self._deferred:
                continue
            if self._executor.may_repeat(call):
                self._calls_run_again += (call.id,)
            else:
                self.add(unfinished(call, "The run was interrupted"))
        try:
            while True:
                if link.update:
                    await self._apply_update(link.update)
                if link.steers and any(steer.interrupt for steer in link.steers):
                    self._close_open_calls("A new instruction interrupted you")
                with trio.CancelScope() as link.turn:
                    if not isinstance(self._messages[-1], UserTurn):
                        await self._run_batch()
                    while await self._needs_turn():
                        if self._servers or self._config_was_reloaded:
                            await self._choose_tools()
                        # After a summary, go round again for any steers that came meanwhile.
                        if not await self._summariser.make_room(self._next_turn.likely_model):
                            await self._act_on(await self._next_turn.take())
                    return
        finally:
            await self._kept.aclose()

    def add(self, *entries: Entry) -> None:
        for entry in entries:
            self._context.add(entry)
        self._link.record(*entries)

    def _choose_models(self) -> None:
        spec, context, link, resources = self._spec, self._context, self._link, self._resources
        kind = HookedRouter if resources.hooks.around_model else Router
        router = kind(spec, self._limits, link, resources)
        self._summariser = Summariser(spec, context, link, router, resources, self._remind)
        self._next_turn = NextTurn(spec, context, link, router, self._summariser)

    async def _apply_update(self, spec: RunSpec) -> None:
        """Apply the run's new spec. With a new model, the config may give it other tools."""
        self._link.update, has_new_models = None, spec.models != self._spec.models
        self._spec = replace(spec, workspace=self._spec.workspace)
        self._choose_models()
        if has_new_models and self._executor.tool_set is NO_TOOLS:
            raise MustWait("new attempt")  # its system prompt must now mention tools
        if has_new_models:
            await self._choose_tools()

    @property
    def _config_was_reloaded(self) -> bool:
        return self._config is not None and self._config is not self._resources.config

    async def _choose_tools(self) -> None:
        """Choose the tools again, from the current config and what the MCP servers offer now."""
        spec, executor, config = self._spec, self._executor, self._resources.config
        policy = tool_policy(config, config.agent(spec.agent_id), spec.tools, spec.models)
        if self._servers:
            executor.tool_set = await self._servers.tool_set(policy)
        elif executor.tool_set is not NO_TOOLS:
            executor.tool_set = self._resources.tool_set(policy)
        self._context.set_tools(executor.tool_set.schemas)
        if config is not self._config:
            self._config, self._limits = config, config.agent(spec.agent_id).subagents
            executor.reconfigure(config)

    async def _act_on(self, turn: AssistantTurn) -> None:
        """Store a reply, and run its calls."""
        if turn.calls and _is_out_of_turns(self._messages):
            why = "You had no turns left"
            self.add(turn, *(unfinished(call, why, started=False) for call in turn.calls))
            return
        if turn.calls and self._config_was_reloaded:
            try:
                await self._choose_tools()
            except BaseException:  # the reply is lost, but it has been paid for
                lost = f"A reply from {turn.model} came too late to be used"
                self._link.record(Note(lost, turn.usage, turn.cost, turn.model))
                raise
        self._context.add(turn)
        if not turn.calls:
            self._link.record_last(turn)
            return
        # No tool runs until its call is stored, or a crash could repeat its effect.
        deferred = self._calls_to_defer(turn.calls)
        self._deferred = list(deferred)
        try:
            await self._link.commit(turn, *([Deferred(deferred)] if deferred else []))
        except trio.Cancelled:
            self._defer(turn.calls)
            raise
        await self._run_batch()

    async def _needs_turn(self) -> bool:
        """Take in any steers, and say whether the model has something to answer."""
        link, messages = self._link, self._messages
        if self._must_report_lost_work:
            self._must_report_lost_work = False
            self.add(UserTurn(prompt.WORK_MAY_BE_LOST))
        if link.steers:
            steers, link.steers = link.steers, ()
            for steer in steers:
                self.add(UserTurn(steer.text, steer=steer.steer))
        last = messages[-1]
        if isinstance(last, ToolResult):
            self._check_for_loop(last)
        if not isinstance(last, AssistantTurn):
            return True
        if self._context.notices_in_a_row(prompt.NEAR_LIMIT):
            return False  # a report near a limit is not checked as a result is
        if self._corrects_call_in_text(last):
            return True
        if problem := await problem_with_output(last.text, self._spec, link):
            if prompt.corrections_made(messages) >= MOST_CORRECTIONS:
                raise RunFailed(Reason.INVALID_OUTPUT, f"the result breaks the schema: {problem}")
            self.add(UserTurn(prompt.correction(problem)))
        elif self._verifier and (feedback := await self._verifier.check(last)):
            self._context.add(feedback)
            return await self._needs_turn()  # for the steers that came meanwhile
        return bool(problem)

    def _check_for_loop(self, last: ToolResult) -> None:
        """Stop a model that repeats itself. If its call succeeds, it is first told so, twice."""
        messages, times = self._messages, self._context.repeats()[0]
        if last.is_error and all(
            getattr(result, "is_error", False) for result in messages[last_batch(messages)[0] :]
        ):
            limit = self._limits.max_repeated_failures
            if name := last.name if times >= limit else repeated_failure(messages, limit):
                raise RunFailed(
                    Reason.LOOP, f"the same call to {name} failed {limit} times in a row"
                )
            return
        # A host that grants thousands of turns may well expect a run to poll for long.
        limit = self._limits.max_repeated_calls or max(
            _DEFAULT_REPEAT_LIMIT, self._spec.max_turns // 4 - 1
        )
        if times >= limit:
            problem = f"the same call to {last.name} gave the same result {limit} times in a row"
            raise RunFailed(Reason.LOOP, f"{problem} (maxRepeatedCalls)")
        if times > 1 and times in (min(limit, _DEFAULT_REPEAT_LIMIT) // 3, limit * 2 // 3):
            note = Note(f"It was told that it kept repeating a call to {last.name}")
            self.add(UserTurn(prompt.repeating(times, limit)), note)

    def _corrects_call_in_text(self, turn: AssistantTurn) -> bool:
        """A call in a reply's text is never run, as it may be a quotation. The model is told."""
        tools = [tool.name for tool in self._context.tools]
        name = tools and tool_called_in(turn.text, tools, self._spec.output_schema is not None)
        if not name:
            return False
        problem = f"{turn.model} wrote a call to {name} as text, so it was not run"
        if self._context.notices_in_a_row(prompt.CALL_AS_TEXT) >= MOST_CORRECTIONS:
            advice = 'if its server has no tool calls, set its compat.toolCallFormat to "text"'
            raise RunFailed(Reason.MODEL_ERROR, f"{problem}; {advice}")
        self.add(UserTurn(prompt.MAKE_A_REAL_CALL), Note(problem))
        return True

    def _calls_to_defer(self, calls: tuple[ToolCall, ...]) -> tuple[str, ...]:
        """The ids of the calls that may not start at once. Each stores its own start later."""
        executor = self._executor
        deferred = list(filter(executor.is_ordered, calls))[1:]
        deferred += filter(executor.may_need_permission, calls)
        if self._spec.retries:  # a run is retried only if none of these has started
            deferred += [call for call in calls if not executor.may_repeat(call)]
        return tuple(dict.fromkeys(call.id for call in deferred)) if deferred else ()

    def _defer(self, calls: Sequence[ToolCall]) -> None:
        """Store that these calls have not started after all, so their outcome is never in doubt."""
        known = (*self._deferred, *self._calls_run_again)
        if others := [call.id for call in calls if call.id not in known]:
            self._deferred += others
            self._link.record(Deferred(tuple(self._deferred)))

    async def _run_batch(self) -> None:
        """Get a result for each call that lacks one."""
        asking: set[str] = set()
        while calls := self._open_calls():
            if self._link.is_paused:
                self._defer(calls)
                await self._link.wait_while_paused()
            window = await self._summariser.window(self._next_turn.likely_model)
            self._executor.max_result_chars = result_limit(
                self._limits.max_tool_result_chars, window
            )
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
        """Run calls until a pause, or until one needs an answer. Its id is added to `asking`."""
        for call in calls:
            await trio.lowlevel.checkpoint_if_cancelled()
            if call.id in asking:
                return
            if self._config_was_reloaded:
                await self._choose_tools()
            if (result := await self._executor.execute(call, self._deferred)) is None:
                if self._link.is_paused:
                    self._defer((call,))
                else:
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
        if len(self._messages) - start == len(batch):
            return ()
        answered = {r.call_id for r in self._messages[start:] if isinstance(r, ToolResult)}
        return tuple(call for call in batch if call.id not in answered)


def _has_common_files(start: Start) -> bool:
    """Whether the run has attachments, and begins as the other members of its group do."""
    if not start.files:
        return False
    if isinstance(first := start.history[0], UserTurn) and first.common:
        return True
    return any(file.is_common or (start.spec.group and file.shared) for file in start.files)


def _is_out_of_turns(messages: Sequence[Message]) -> bool:
    """Whether the next reply is the report after its last turn, which may call no tool."""
    for message in reversed(messages):
        if not isinstance(message, UserTurn):
            break
        if message.text == _OUT_OF_TURNS:
            return True
        if message.text == prompt.LIMIT_LIFTED:
            break
        if message.steer is None and not prompt.is_notice(message):
            break  # it begins a later run of the session
    return False


def _has_unreported_lost_work(history: Sequence[Entry]) -> bool:
    """Whether its worktree was made anew, and the model has not been told since."""
    marks = (prompt.WORKTREE_REMADE, UserTurn(prompt.WORK_MAY_BE_LOST))
    return next((entry for entry in reversed(history) if entry in marks), None) == marks[0]

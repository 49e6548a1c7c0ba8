"""A run of an ACP agent: what to tell it, when to start it again, and when it has finished."""

import os
from collections.abc import Sequence
from pathlib import Path

import trio

from subagents.child.acp.connection import open_connection
from subagents.child.acp.messages import AgentFailed, Stopped
from subagents.child.acp.permissions import Permissions
from subagents.child.acp.prompt import Prompt
from subagents.child.acp.recorder import Memory, Recorder
from subagents.child.acp.session import Session, SessionLost, open_session
from subagents.child.link import Link, RunFailed
from subagents.child.output_check import problem_with_output
from subagents.child.pdf_attachments import pdf_entries
from subagents.child.resources import ChildResources
from subagents.child.verifier import Verifier
from subagents.domain import prompt
from subagents.domain.history import split_at_run, steers_of_earlier_tries, unfinished
from subagents.domain.lifecycle import Reason
from subagents.domain.tally import TOLD_TO_REPORT
from subagents.domain.text import head_and_tail, one_line
from subagents.domain.transcript import (
    AssistantTurn,
    Entry,
    Message,
    Note,
    Started,
    ToolResult,
    UserTurn,
)
from subagents.policy.runtimes import acp_command_of
from subagents.protocol.child_messages import Start
from subagents.runloop import run_blocking
from subagents.tools.shell.environment import host_environment
from subagents.tools.shell.processes import Command

_MOST_CORRECTIONS = 2

_RESUMED = (
    "You were stopped by a restart, and should now go on. A call that was in progress may or may "
    "not have had its effect, so check before you repeat it. This is what you had been asked:"
)
_STEERED = "You were paused to be given this. Take it into account, and go on:"
_UNPAUSED = "You were paused for a while. Go on with the task."
_ALREADY_DONE = "You have already made these calls for that, with these results:"
_REPLY_NOW = "Your turn ended with no reply. Finish the task, and give your whole final reply."
_GO_ON = "Go on without it, or say what you could not do."


class AcpDriver:
    """Runs the command in `acp.agents` that the run's agent names.

    Budgets are checked only between batches of calls and before prompts, against what the agent has
    reported. It reports tokens when a turn ends, and often none for a cancelled one. A cost that it
    doesn't report counts toward no budget. Its own sub-agents count toward no cap, and
    `modelPolicy` doesn't bind its model.
    """

    def __init__(self, resources: ChildResources) -> None:
        self._resources = resources

    async def run(self, start: Start, link: Link, attachments: Path | None) -> None:
        config = self._resources.config
        name = acp_command_of(config, start.spec.agent_id)
        try:
            await Conversation(start, link, self._resources, name, attachments).run()
        except AgentFailed as failure:
            cause = one_line(head_and_tail(config.redact(str(failure)), 500), 550)
            reason = Reason.INTERRUPTED if isinstance(failure, SessionLost) else failure.reason
            raise RunFailed(reason, f'the ACP agent "{name}" {cause}') from None


class Conversation:
    """One attempt: prompts, until the agent gives a final reply and no steer is waiting."""

    def __init__(
        self,
        start: Start,
        link: Link,
        resources: ChildResources,
        name: str,
        attachments: Path | None,
    ) -> None:
        self._start, self._link, self._config = start, link, resources.config
        self._name, self._resources = name, resources
        self._paths = [str(attachments / file.name) for file in start.files] if attachments else []
        self._agent = resources.config.agent(start.spec.agent_id)
        earlier, self._opening, self._steps = split_at_run(start.history, start.run_id)
        memory = Memory.latest(start.history)
        memory.asking = Memory.latest(self._steps or ()).asking
        self._recorder = Recorder(start, link, resources, memory)
        self._permissions = Permissions(start, link, resources, self._recorder)
        self._earlier_tasks = [entry.text for entry in earlier if isinstance(entry, UserTurn)]
        self._has_worked = any(isinstance(entry, AssistantTurn) for entry in start.history)
        # The paragraphs of the next prompt.
        self._next_prompt: list[str] = []
        self._is_mid_task = self._is_started = self._steps is not None
        self._corrections = self._refused_turns = 0
        self._verifier = start.spec.verify and Verifier(start, link, resources, attachments)
        self._was_asked_to_reply = self._was_told_to_report = False

    async def run(self) -> None:
        await self._prepare_first_prompt()
        if not (self._next_prompt or self._link.steers):
            return
        for entry in await pdf_entries(self._start, self._resources, can_read=True):
            if isinstance(entry, UserTurn):
                self._next_prompt.append(entry.text)
            else:
                self._link.record(entry)
        await self._link.wait_while_paused()
        with self._link.keep_in_memory():  # leaving memory would kill the agent's process
            await self._link.check_budgets()
            command = await run_blocking(self._command)
            while not await self._run_process(command):
                await self._link.wait_while_paused()

    async def _prepare_first_prompt(self) -> None:
        """Work out from the transcript what the agent has not been told yet."""
        steers = steers_of_earlier_tries(self._start.history, self._start.run_id)
        task = [self._opening.text, *steers]
        if self._steps is None:
            self._next_prompt = [*task, *self._files_and_schema()]
            return
        said = [entry for entry in self._steps if isinstance(entry, Message)]
        if said and isinstance(said[-1], AssistantTurn) and not said[-1].calls:
            self._is_mid_task = False  # it had finished when a steer or a restart came
            if not self._link.steers:
                await self._is_accepted(said[-1])
            return
        asking = self._recorder.memory.asking
        verdict = await self._permissions.settle_earlier()
        if results := _unfinished_calls(said, asking.id if asking else None):
            self._link.record(*results)
        asked = [*task, *(turn.text for turn in said if isinstance(turn, UserTurn))]
        self._next_prompt = [_RESUMED, *asked, *self._files_and_schema(), *filter(None, [verdict])]

    def _files_and_schema(self) -> list[str]:
        parts = ["Attached files (read-only):\n" + "\n".join(self._paths)] if self._paths else []
        if schema := self._start.spec.output_schema:
            parts.append(f"Your final reply must be only JSON with this schema:\n{schema}")
        return parts

    def _command(self) -> Command:
        entry = self._config.document.acp.agents[self._name]
        own = {
            key: str(value).lower() if isinstance(value, bool) else str(value)
            for key, value in entry.env.items()
        }
        folder = Path(self._start.spec.workspace)
        folder.mkdir(parents=True, exist_ok=True)
        argv = [os.path.expanduser(entry.command), *entry.args]  # noqa: PTH111
        return Command(argv, folder, host_environment(self._config) | own | {"PWD": str(folder)})

    async def _run_process(self, command: Command) -> bool:
        """True once the run has finished, or False if it needs a new process to go on."""
        acp, memory = self._config.document.acp, self._recorder.memory
        async with open_connection(command, self._agent.subagents.stall_seconds) as connection:
            mode, folder = acp.agents[self._name].mode, self._start.spec.workspace
            try:
                session = await open_session(connection, acp, mode, folder, memory)
            except SessionLost:
                if self._has_worked:
                    raise
                memory.session = None  # nothing had happened in it, so a new one is as good
                return False
            await self._begin(session)
            has_finished = await self._converse(session)
            await connection.hang_up()
        return has_finished

    async def _begin(self, session: Session) -> None:
        """Store the session's id before it is prompted, or a crash would lose its work."""
        memory = self._recorder.memory
        # A crash may have come between storing a session's id and prompting it.
        if memory.session is None or not self._has_worked:
            start = filter(None, [self._agent.instructions, *self._earlier_tasks])
            self._next_prompt[:0] = [text for text in start if text not in self._next_prompt]
        if memory.session is None or session.quirks.restarts_cost:
            memory.cost = 0
        memory.session, memory.modes = session.id, session.modes
        started = [] if self._is_started else [Started(self._start.run_id)]
        self._is_started = True
        await self._link.commit(*started, memory.entry())
        # While the agent was starting, the run may have been paused, or a budget spent.
        await self._link.check_budgets()

    async def _converse(self, session: Session) -> bool:
        """Prompt one process. True once the run has finished, or False if it needs another."""
        link, recorder = self._link, self._recorder
        while True:
            self._take_steers()
            turn = Prompt(session, link, recorder, self._permissions, self._config, self._agent)
            calls_before = recorder.calls_ended
            images = self._opening.images if self._opening.text in self._next_prompt else ()
            stopped = await turn.run("\n\n".join(self._next_prompt), images)
            made_calls = bool(recorder.open_calls) or recorder.calls_ended > calls_before
            was_cut = stopped is None or (turn.was_cancelled and stopped.stop_reason == "cancelled")
            # A command can outlive the cancel of its turn, but not the agent's process.
            must_restart = (
                stopped is None or turn.was_cancelled_in_call or (was_cut and recorder.open_calls)
            )
            recorder.abandon_calls("The turn ended")
            recorder.add_usage(stopped or Stopped("cancelled"), session.model or self._name)
            self._has_worked, self._is_mid_task = self._has_worked or made_calls, was_cut
            if was_cut and turn.was_forgotten and recorder.recap:
                self._next_prompt.append("\n".join([_ALREADY_DONE, *recorder.recap]))
            elif made_calls or not was_cut:  # otherwise the agent may not have read the prompt
                self._next_prompt = []
            if was_cut and turn.refusals:
                self._add_to_prompt("\n".join([*turn.refusals, _GO_ON]))
            elif not was_cut and stopped and await self._is_final(stopped, turn):
                self._add_notes(session)
                link.record_last(reply := AssistantTurn(recorder.take_text()))
                if self._was_told_to_report or await self._is_accepted(reply):
                    return True
            self._take_steers()
            if near := link.nears_limit:
                link.nears_limit = None
                link.record(Note(TOLD_TO_REPORT + near.limit))
                self._add_to_prompt(prompt.report_now(near.limit))
                self._was_told_to_report = True
            await link.check_budgets()
            if not (self._next_prompt or link.steers):
                self._next_prompt.append(_UNPAUSED)
            can_reopen = session.hello.agent_capabilities.reopen_methods
            if must_restart and (stopped is None or can_reopen):
                return False

    async def _is_final(self, stopped: Stopped, turn: Prompt) -> bool:
        """Whether the turn ended in a final reply. If not, the next prompt says what is missing.

        Raises `RunFailed` once the agent has had enough chances.
        """
        link, reason = self._link, stopped.stop_reason
        text = "".join(link.streamed)
        # Some agents end their turn when a call is refused.
        gave_up = reason == "cancelled" or (reason == "end_turn" and not text.strip())
        if turn.refusals and (gave_up or turn.has_denial_reason):
            self._refused_turns += 1
            if self._refused_turns >= self._agent.subagents.max_repeated_failures:
                raise RunFailed(Reason.LOOP, f"{self._refused_turns} turns ended in a refused call")
            self._add_to_prompt("\n".join([*turn.refusals, _GO_ON]))
            return False
        self._refused_turns = 0
        if reason != "end_turn":
            raise AgentFailed(f"stopped before it had finished ({one_line(reason, 40)})")
        if link.steers:
            self._corrections = 0
            return False
        if not text.strip():
            if self._was_asked_to_reply:
                raise AgentFailed("ended its turn with no reply")
            self._was_asked_to_reply = True
            self._add_to_prompt(_REPLY_NOW)
            return False
        if self._was_told_to_report:
            return True  # a report need not have the form of a result
        if problem := await problem_with_output(text, self._start.spec, link):
            if self._corrections >= _MOST_CORRECTIONS:
                raise RunFailed(Reason.INVALID_OUTPUT, f"the result breaks the schema: {problem}")
            self._corrections += 1
            self._add_to_prompt(prompt.correction(problem))
        return not problem

    async def _is_accepted(self, reply: AssistantTurn) -> bool:
        """Ask the verifier, if any. Its objection goes in the next prompt, or ends the run."""
        if not self._verifier:
            return True
        # An interrupt withdraws a command's approval, so it must end the wait for that too.
        with trio.CancelScope() as self._link.turn:
            if not (feedback := await self._verifier.check(reply)):
                return True
            self._next_prompt.append(feedback.text)
        self._corrections, self._has_worked = 0, True
        return False

    def _add_to_prompt(self, text: str) -> None:
        self._record_turns([UserTurn(text)])
        self._next_prompt.append(text)

    def _take_steers(self) -> None:
        steers, self._link.steers = self._link.steers, ()
        if not steers:
            return
        self._record_turns([UserTurn(steer.text, steer=steer.steer) for steer in steers])
        if self._is_mid_task:
            self._next_prompt.append(_STEERED)
        self._next_prompt += [steer.text for steer in steers]

    def _record_turns(self, turns: Sequence[UserTurn]) -> None:
        """Store the reply so far in the same step. Alone, it would look final after a restart."""
        reply: list[Entry] = [AssistantTurn(text)] if (text := self._recorder.take_text()) else []
        self._has_worked = self._has_worked or bool(reply)
        self._link.record(*reply, *turns)

    def _add_notes(self, session: Session) -> None:
        if line := session.connection.stray_line:
            shown = self._config.redact(line)
            self._link.record(Note(f'The agent printed "{shown}", which is not ACP'))
        if self._start.spec.max_usd is not None and not self._recorder.reports_cost:
            self._link.record(Note("The agent reports no cost, so budget.usd did not bind it"))


def _unfinished_calls(said: Sequence[Message], unstarted: str | None) -> list[ToolResult]:
    """A result for each call that an earlier attempt left without one."""
    ended = {result.call_id for result in said if isinstance(result, ToolResult)}
    return [
        unfinished(call, "The run was interrupted", started=call.id != unstarted)
        for turn in said
        if isinstance(turn, AssistantTurn)
        for call in turn.calls
        if call.id not in ended
    ]

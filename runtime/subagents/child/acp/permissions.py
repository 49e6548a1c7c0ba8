"""Answering an agent's permission requests: by the config, the host's hook, or an approval."""

import trio

from subagents.child.acp.recorder import AgentCall, Recorder
from subagents.child.agent.questions import ask_approval, require_approved
from subagents.child.link import Link
from subagents.child.resources import ChildResources
from subagents.domain import session_keys
from subagents.domain.tool_calls import parse_arguments
from subagents.domain.transcript import ToolCall
from subagents.errors import ToolError
from subagents.policy.tools import tool_policy
from subagents.protocol.child_messages import Denied, Start

_READING_KINDS = ("read", "search")
# The tools of ours that do what each kind of call does, for the config's `ask` lists.
_OUR_TOOLS = {
    "read": ("read",),
    "search": ("glob", "grep"),
    "fetch": ("web_fetch",),
    **dict.fromkeys(("edit", "delete", "move"), ("write", "edit")),
}


class Permissions:
    """Decides one request at a time. Nothing is allowed for more than the one call."""

    def __init__(
        self, start: Start, link: Link, resources: ChildResources, recorder: Recorder
    ) -> None:
        self._start, self._link, self._resources, self._recorder = start, link, resources, recorder
        self._config = resources.config
        # A call that was approved after the process that asked had gone. It may be made once.
        self._approved: ToolCall | None = None

    async def settle_earlier(self) -> str | None:
        """Wait for the approval that the last process asked for. Gives what to tell the agent.

        No process is running yet, so the run waits as a row.
        """
        link, memory = self._link, self._recorder.memory
        if (call := memory.asking) is None:
            return None
        if call.id not in link.answers and not is_interrupted(link):
            self._open_question(call)
            with trio.CancelScope() as link.turn:
                await link.wait_for_answer((call.id,))
        told = f"You had asked permission for {call.name} {call.arguments[:2000]}."
        try:
            if (answer := link.answers.get(call.id)) is None:
                raise ToolError("The call was not run: a new instruction came first.")
            require_approved(answer)
        except ToolError as refusal:
            memory.asking = None
            link.record(memory.entry())
            return f"{told} {refusal}"
        self._approved = call
        return f"{told} It is now approved, but has not been run. Make exactly that call again."

    async def check(self, asked: AgentCall) -> None:
        """Return once the call may run. Raises `ToolError` with the reason if it may not."""
        self._recorder.store_calls()
        call = self._recorder.as_call(asked)
        await self._check_policy(call)
        if self._needs_approval(asked.state.kind):
            await self._use_approval(call)
        # Commit before the call runs, so that a crash can't let a retry repeat it, or leave its
        # approval to be used again.
        await self._link.commit()

    async def _use_approval(self, call: ToolCall) -> None:
        link, memory = self._link, self._recorder.memory
        earlier, self._approved = self._approved, None
        try:
            if not (earlier and (earlier.name, earlier.arguments) == (call.name, call.arguments)):
                await self._ask_person(call)
        finally:
            if not link.scope.cancel_called:  # a suspend must leave the question open
                memory.asking = None
                link.record(memory.entry())

    async def _ask_person(self, call: ToolCall) -> None:
        link, memory = self._link, self._recorder.memory
        memory.asking = call
        link.record(memory.entry())
        self._open_question(call)
        await link.wait_for_answer((call.id,))
        require_approved(link.answers[call.id])
        await link.wait_while_paused()  # first, as the config may be reloaded during a pause
        await self._check_policy(call)

    def _open_question(self, call: ToolCall) -> None:
        arguments, folder = parse_arguments(call.arguments), self._start.spec.workspace
        ask_approval(self._link, self._config, call, arguments, folder)

    async def _check_policy(self, call: ToolCall) -> None:
        """Ask the config that is now in force, and then the host's hook."""
        if self._config is not self._resources.config:
            self._config = self._resources.config
            await self._link.check_budgets()  # which also fails a run that a reload has forbidden
        if self._config.document.acp.permission_mode == "deny-all":
            raise ToolError("The call was not run: this host denies every permission request.")
        if self._start.has_approve_hook:
            verdict = await self._link.ask_hook(call)
            if isinstance(verdict, Denied):
                raise ToolError(verdict.text)

    def _needs_approval(self, kind: str | None) -> bool:
        config, spec = self._config, self._start.spec
        if config.document.acp.permission_mode != "approve-all" and kind not in _READING_KINDS:
            return True
        agents = (spec.agent_id, session_keys.agent_of(config, spec.requester))
        return any(
            tool_policy(config, config.agent(agent), None).asks_before(tool, "builtin")
            for agent in agents
            for tool in _OUR_TOOLS.get(kind or "", ("exec",))
        )


def is_interrupted(link: Link) -> bool:
    return any(steer.interrupt for steer in link.steers)

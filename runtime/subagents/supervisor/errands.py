"""Slow things that a child asks the host for: approvals, and the session tools."""

import inspect
from functools import partial

import trio

from subagents.domain.lifecycle import Status
from subagents.domain.text import one_line
from subagents.domain.transcript import parse_arguments
from subagents.errors import describe
from subagents.protocol.child_messages import AskApproval, CallSessionTool, Denied, Granted
from subagents.runloop import must_propagate
from subagents.supervisor.registry import LiveRun
from subagents.supervisor.state import ApprovalRequest, State

_Ask = AskApproval | CallSessionTool


class Errands:
    """Each errand is a task, which ends when the tool batch or the run that asked for it does."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._open: dict[LiveRun, dict[_Ask, trio.CancelScope]] = {}

    def start(self, run: LiveRun, ask: _Ask) -> None:
        scope = self._open.setdefault(run, {})[ask] = trio.CancelScope()
        self._show(run)
        self._state.nursery.start_soon(self._run, run, ask, scope)

    def cancel(self, run: LiveRun) -> None:
        if self._open:
            for scope in self._open.pop(run, {}).values():
                scope.cancel()

    async def _run(self, run: LiveRun, ask: _Ask, scope: trio.CancelScope) -> None:
        address = (ask.run_id, ask.attempt, ask.ticket)
        answer: Granted | Denied
        with scope:
            if isinstance(ask, CallSessionTool):
                reply = await self._state.host.call_session_tool(run.spec, ask.call)
                answer = Granted(*address, reply)
            elif refusal := await self._refusal(run, ask):
                answer = Denied(*address, f"The call was not run: {refusal}")
            else:
                answer = Granted(*address)
            self._state.mailbox.post(partial(self._answer, run, ask), answer)

    async def _refusal(self, run: LiveRun, ask: AskApproval) -> str | None:
        """Anything but a plain yes, in time, is a no."""
        spec, config, approve = run.spec, self._state.policy.config, self._state.host.approve
        seconds = config.agent(spec.agent_id).subagents.approval_timeout_seconds
        try:
            request = ApprovalRequest(
                spec.run_id,
                spec.session_key,
                spec.requester,
                spec.agent_id,
                ask.call.name,
                parse_arguments(ask.call.arguments),
            )
            with trio.move_on_after(seconds):
                verdict = approve(request) if approve else True
                verdict = await verdict if inspect.isawaitable(verdict) else verdict
                if verdict is True:
                    return None
                why = f" ({one_line(verdict, 1000)})" if isinstance(verdict, str) else ""
                return f"the host denied it{why}."
        except BaseException as error:
            if must_propagate(error):
                raise
            return f"its approval failed ({one_line(config.redact(describe(error)), 300)})."
        return f"it was not approved within {seconds:g}s."

    def _answer(self, run: LiveRun, ask: _Ask, answer: Granted | Denied) -> None:
        if self._open.get(run, {}).pop(ask, None):
            self._show(run)
            self._state.placement.send(answer)

    def _show(self, run: LiveRun) -> None:
        if names := [ask.call.name for ask in self._open[run] if isinstance(ask, AskApproval)]:
            self._state.move(run, Status.WAITING, one_line(f"approval: {', '.join(names)}", 200))
        else:
            self._state.move(run, Status.RUNNING)

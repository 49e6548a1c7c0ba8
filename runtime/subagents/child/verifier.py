"""Checking a final reply before it counts, for a child of any kind."""

from pathlib import Path
from typing import Any

import attrs
import msgspec

from subagents.child.agent.executor import ToolExecutor
from subagents.child.agent.kept_results import KeptResults
from subagents.child.agent.tool_hook import HookedExecutor
from subagents.child.link import Link, RunFailed
from subagents.child.resources import ChildResources, ToolSet
from subagents.domain import prompt
from subagents.domain.lifecycle import Reason
from subagents.domain.text import head_and_tail, one_line, storable
from subagents.domain.transcript import Checked, Entry, ToolCall, UserTurn
from subagents.domain.verification import CHECK_ID, accepted_reply
from subagents.policy import verification
from subagents.policy.tools import tool_policy
from subagents.protocol.child_messages import Denied, Start
from subagents.tools.tool import MAX_KEPT_BYTES, ToolContext, ToolOutput

_MOST_FEEDBACK_CHARS = 6000


class Verifier:
    """The checks of one attempt. Each verdict is stored, so a crash repeats at most one check."""

    def __init__(
        self, start: Start, link: Link, resources: ChildResources, attachments: Path | None
    ) -> None:
        """Raises `RunFailed` if the last allowed rejection was stored before a restart."""
        assert start.spec.verify is not None
        self._start, self._link, self._resources = start, link, resources
        self._verify, self._attachments = start.spec.verify, attachments
        self._rejections, self._steps = start.checks.rejections, start.checks.steps
        # An earlier attempt may have had its reply accepted, and then been cut short.
        self._accepted = accepted_reply(start.history)
        if self._rejections >= self._verify.attempts:
            verdicts = (e.text for e in reversed(start.history) if isinstance(e, Checked))
            raise self._failure(next(verdicts, ""))

    async def check(self, reply: Entry) -> UserTurn | None:
        """Judge the reply that was last recorded. If it is rejected, give the child's feedback.

        The feedback is already stored. Raises `RunFailed` after the last rejection, or `MustWait`.
        """
        link = self._link
        if reply is self._accepted:
            return None
        await link.commit()
        await link.wait_while_paused()
        call_id = f"{CHECK_ID}{link.run_id[:8]}-{self._steps + 1}"
        problem = await (self._run_command(call_id) if self._verify.command else self._ask_host())
        self._steps += 1
        if problem is None:
            link.record(Checked(True, call_id=call_id))
            return None
        self._rejections += 1
        verdict = Checked(False, problem := storable(problem), call_id)
        if (left := self._verify.attempts - self._rejections) <= 0:
            link.record(verdict)
            raise self._failure(problem)
        feedback = UserTurn(prompt.not_accepted(problem, left))
        link.record(verdict, feedback)
        return feedback

    def _failure(self, problem: str) -> RunFailed:
        times = f" {self._rejections} times" if self._rejections > 1 else ""
        why = one_line(head_and_tail(problem, 400), 450)
        return RunFailed(Reason.UNVERIFIED, f"its result was rejected{times}: {why}")

    async def _ask_host(self) -> str | None:
        folder = str(self._attachments) if self._attachments else None
        verdict = await self._link.ask_verifier(self._start.spec.workspace, folder)
        if not isinstance(verdict, Denied):
            return None
        return head_and_tail(verdict.text, _MOST_FEEDBACK_CHARS)

    async def _run_command(self, call_id: str) -> str | None:
        """Run the command as an `exec` call, so that the same guards apply. Gives the problem.

        Only the command's own exit code can accept a result. A hook that answers for it can't.
        """
        start, link, resources, verify = self._start, self._link, self._resources, self._verify
        spec, config, shell = start.spec, resources.config, resources.toolbox.shell
        if problem := verification.problem_with_command(config, spec):
            raise RunFailed(Reason.UNVERIFIED, problem)  # the config has been reloaded
        has_passed = False

        async def run(arguments: dict[str, Any], context: ToolContext) -> str | ToolOutput:
            nonlocal has_passed
            output = await shell.run(arguments, context)
            has_passed = not arguments.get("background")
            return output

        rules = tool_policy(config, config.agent(spec.agent_id), None, spec.models or None)
        asks = verify.is_guarded and rules.asks_before("exec", "builtin")
        approvals = {"exec": True} if asks else {}
        tools = ToolSet({"exec": attrs.evolve(shell, run=run)}, {}, (), approvals)
        if not verify.is_guarded:
            start = msgspec.structs.replace(start, has_approve_hook=False)
        kept = KeptResults(spec.session_key, link, resources.attachments)
        kind = HookedExecutor if resources.hooks.around_tool else ToolExecutor
        executor = kind(start, link, resources, tools, self._attachments, kept)
        executor.reconfigure(config)
        executor.max_result_chars = 2 * MAX_KEPT_BYTES  # it is cut below, to keep its end
        call = ToolCall(call_id, "exec", msgspec.json.encode({"command": verify.command}).decode())
        unstarted = [call_id]
        try:
            while (result := await executor.execute(call, unstarted)) is None:
                if link.is_paused:
                    await link.wait_while_paused()
                else:
                    await link.wait_for_answer((call_id,))
        finally:
            if not unstarted:  # the next check needs a new id, as an approval covers one run
                self._steps += 1
        if has_passed and not result.is_error:
            return None
        end = result.text[-_MOST_FEEDBACK_CHARS:]
        cut = "" if end == result.text else "[... its start is cut ...]\n"
        return f"The check `{one_line(verify.command or '', 200)}` did not pass:\n{cut}{end}"

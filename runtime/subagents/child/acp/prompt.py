"""One prompt, from sending it until the agent stops, with the steers and requests between."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import trio

from subagents.child.acp import messages
from subagents.child.acp.messages import AgentFailed, Incoming, PermissionRequest, Stopped
from subagents.child.acp.permissions import Permissions, is_interrupted
from subagents.child.acp.recorder import Recorder
from subagents.child.acp.session import Session, refusal
from subagents.child.link import Link
from subagents.config.settings import Agent, Config
from subagents.domain.transcript import Image
from subagents.errors import ToolError
from subagents.protocol.child_messages import GRACE_SECONDS
from subagents.runloop import open_plain_nursery

# An agent may announce a call before its arguments, so the call is stored after this much silence.
_QUIET_SECONDS = 0.5
# An agent reports a call's end before it saves the output, so a cancel waits this long.
_SETTLE_SECONDS = 1


class Prompt:
    """Follows the agent through one turn.

    The protocol has no way to add to a turn, and agents differ on a second prompt. So to pass on
    a steer the turn is cancelled: at once for an interrupt, and else between two tool calls.
    "Between" means at its next permission request, or during its next model call. An agent that
    forgets a turn that is cancelled in a model call is stopped only at a permission request.
    """

    def __init__(
        self,
        session: Session,
        link: Link,
        recorder: Recorder,
        permissions: Permissions,
        config: Config,
        agent: Agent,
    ) -> None:
        # Our reason for each refused call. The protocol can't carry one, so the next prompt does.
        self.refusals: list[str] = []
        # Whether a person gave a reason for a denial. The turn is then cancelled to pass it on.
        self.has_denial_reason = False
        self.was_cancelled = False
        # Whether a tool call was open at the cancel, even if the agent then reported its end.
        self.was_cancelled_in_call = False
        # Whether the cancel came in a model call, to an agent that then forgets its turn.
        self.was_forgotten = False
        self._is_forgetful = session.quirks.forgets_cancelled_turn
        self._session, self._connection = session, session.connection
        self._link, self._recorder, self._permissions = link, recorder, permissions
        self._stall_seconds = agent.subagents.stall_seconds
        self._call_seconds = (
            agent.restrictions.exec_seconds or config.document.tools.exec.timeout_sec
        )
        # Whether the turn should be cancelled between two calls, and when to try that.
        self._wants_to_cancel, self._cancel_at = False, math.inf
        self._heard_at = self._cancelled_at = trio.current_time()

    async def run(self, text: str, images: Sequence[Image]) -> Stopped | None:
        """How the agent stopped, or None if it ignored a cancel. Raises `RunFailed`."""
        link, recorder = self._link, self._recorder
        request = await self._send(text, images)
        recorder.recap.clear()
        while True:
            if is_interrupted(link) and not self.was_cancelled:
                self.was_forgotten = self._is_forgetful and not recorder.open_calls
                await self._cancel()
            if trio.current_time() >= self._cancel_at:
                self._cancel_at = math.inf
                if not recorder.open_calls:
                    await self._cancel()
            if (message := await self._next_message()) is None:
                if self.was_cancelled and trio.current_time() >= self._deadline():
                    return None
                continue
            if message.method is None and message.id == request:
                if message.error and self.was_cancelled:
                    return Stopped("cancelled")
                if message.error:
                    raise refusal("its prompt", message.error, self._session.hello)
                return messages.read(message.result, Stopped, "session/prompt")
            calls_ended = recorder.calls_ended
            await self._handle(message)
            self._heard_at = trio.current_time()
            if recorder.calls_ended > calls_ended and not recorder.open_calls:
                if not link.is_paused:
                    await link.check_budgets(can_pause=False)
                if (
                    self._has_reason_to_cancel or self.has_denial_reason
                ) and not self._is_forgetful:
                    self._wants_to_cancel, self._cancel_at = True, self._heard_at + _SETTLE_SECONDS

    @property
    def _has_reason_to_cancel(self) -> bool:
        return bool(self._link.steers or self._link.nears_limit or self._link.is_paused)

    async def _send(self, text: str, images: Sequence[Image]) -> int:
        blocks: list[dict[str, Any]] = [{"type": "text", "text": text}]
        if self._session.hello.agent_capabilities.prompt_capabilities.image:
            blocks += [
                {
                    "type": "image",
                    "mimeType": i.media_type,
                    "data": base64.b64encode(i.data).decode(),
                }
                for i in images
            ]
        params = {"sessionId": self._session.id, "prompt": blocks}
        return await self._connection.request("session/prompt", params)

    async def _next_message(self) -> Incoming | None:
        """The agent's next message, or None if an interrupt or a deadline comes first."""
        recorder, deadline = self._recorder, self._deadline()
        quiet_at = self._heard_at + _QUIET_SECONDS if recorder.has_unstored_calls else deadline
        with trio.move_on_at(min(quiet_at, deadline, self._cancel_at)) as self._link.turn:
            return await self._connection.receive()
        recorder.store_calls()
        if trio.current_time() >= deadline and not self.was_cancelled:
            raise self._stalled()
        return None

    def _deadline(self) -> float:
        if self.was_cancelled:
            return self._cancelled_at + GRACE_SECONDS
        is_calling = self._recorder.open_calls
        return self._heard_at + (self._call_seconds if is_calling else self._stall_seconds)

    def _stalled(self) -> AgentFailed:
        if self._recorder.open_calls:
            return self._connection.failure(
                f"sent nothing for {self._call_seconds:g}s of a tool call (tools.exec.timeoutSec)"
            )
        return self._connection.failure(f"sent nothing for {self._stall_seconds:g}s (stallSeconds)")

    async def _cancel(self) -> None:
        if not self.was_cancelled:
            self.was_cancelled, self._cancelled_at = True, trio.current_time()
            self.was_cancelled_in_call = bool(self._recorder.open_calls)
            await self._connection.notify("session/cancel", {"sessionId": self._session.id})

    async def _handle(self, message: Incoming) -> None:
        if message.method == "session/update":
            notice = messages.read(message.params, messages.SessionUpdate, message.method)
            if notice.session_id == self._session.id:  # others are the agent's own sub-agents
                self._recorder.add(notice.update)
        elif message.method == "session/request_permission":
            request = messages.read(message.params, PermissionRequest, message.method)
            await self._connection.respond(message, {"outcome": await self._decide(request)})
        else:
            await self._connection.decline(message)

    async def _decide(self, request: PermissionRequest) -> dict[str, str]:
        """The outcome of a permission request. This is also a safe place to cancel the turn."""
        link, recorder = self._link, self._recorder
        call = recorder.call_to_permit(request.tool_call)
        options = {option.kind: option.option_id for option in request.options}
        can_cancel = (self._is_forgetful or self._wants_to_cancel) and len(recorder.open_calls) == 1
        if link.is_paused and not self.was_cancelled:
            with trio.CancelScope() as link.turn:
                await link.wait_while_paused()
        is_cancelling = (
            self.was_cancelled
            or is_interrupted(link)
            or (can_cancel and self._has_reason_to_cancel)
        )
        try:
            if "allow_once" not in options:
                raise ToolError("The call was not run: it could not be allowed just once.")
            if not is_cancelling:
                async with open_plain_nursery() as nursery:
                    link.turn = nursery.cancel_scope
                    nursery.start_soon(self._fail_if_agent_ends)
                    await self._permissions.check(call)
                    await link.wait_while_paused()
                    nursery.cancel_scope.cancel()
        except ToolError as why:
            recorder.end_call(call, str(why), is_error=True)
            self.refusals.append(f"You asked permission for {call.name}. {why}")
            if (answer := link.answers.get(call.id)) and answer.text:
                self.has_denial_reason = True
            if self.has_denial_reason and can_cancel:
                await self._cancel()
            elif option := options.get("reject_once"):
                return {"outcome": "selected", "optionId": option}
            return {"outcome": "cancelled"}
        if is_cancelling or is_interrupted(link):
            recorder.end_call(call, "The call was not run: a new instruction came first.", True)
            await self._cancel()
            return {"outcome": "cancelled"}
        return {"outcome": "selected", "optionId": options["allow_once"]}

    async def _fail_if_agent_ends(self) -> None:
        await self._connection.has_ended.wait()
        raise self._connection.failure()

"""Runs the host's own code for the supervisor. Each call is a task that reports back by message."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TypeVar

import attrs
import trio
from msgspec.structs import replace

from subagents.child.hooks import INSIDE_CHILD, ApprovalRequest, request_for
from subagents.domain import output
from subagents.domain.output_types import TYPE_IS_GONE, OutputTypes
from subagents.domain.runs import Admitted, Outcome, RunSpec, route_data
from subagents.domain.text import one_line, storable
from subagents.domain.tool_calls import parse_arguments
from subagents.domain.transcript import ToolCall
from subagents.errors import InvalidRequest, describe, raised_at
from subagents.policy.in_force import Policy
from subagents.policy.tenants import may_use_configs_keys
from subagents.protocol.child_messages import (
    Allowed,
    AskKey,
    AskVerifier,
    CallSessionTool,
    CheckOutput,
    Denied,
    HostCall,
    HostResponse,
    Key,
    OutputFits,
    ToolReply,
)
from subagents.runloop import must_propagate, run_blocking
from subagents.supervisor.mailbox import Asked, HostAnswered, HostReplied, ThreadOpened
from subagents.tools.tool import ToolContext

log = logging.getLogger("subagents.runs")

T = TypeVar("T")

_OPEN_THREAD_SECONDS = 30
_CREDENTIALS_SECONDS = 30

# From a tenant and a provider's name to the key for one call.
Credentials = Callable[[str | None, str], Awaitable[str | None] | str | None]
# True accepts a result. Text says what is wrong with it.
VerifierFunction = Callable[[Outcome, ToolContext], Awaitable[bool | str] | bool | str]


@attrs.frozen
class HostCode:
    """What the host supplies. `open_thread` turns a route and a name into a route and a key."""

    approve: Callable[[ApprovalRequest], Awaitable[object] | object] | None
    open_thread: Callable[[str | None, str], Awaitable[tuple[str, str]]]
    call_session_tool: Callable[[RunSpec, ToolCall], Awaitable[str]]
    credentials: Credentials | None = None
    output_types: OutputTypes = attrs.Factory(OutputTypes)
    verifiers: Mapping[str, VerifierFunction] = {}


class HostCalls:
    """The calls in flight. A child's calls are cancelled when their tool batch or run ends."""

    def __init__(
        self,
        policy: Policy,
        host: HostCode,
        nursery: trio.Nursery,
        post: Callable[[HostReplied], None],
    ) -> None:
        self._policy, self._host, self._nursery, self._post = policy, host, nursery, post
        self._scopes: dict[str, set[trio.CancelScope]] = {}

    def start(self, spec: RunSpec, call: HostCall, outcome: Outcome | None = None) -> None:
        """`outcome` is for a verifier."""
        scope = trio.CancelScope()
        self._scopes.setdefault(spec.run_id, set()).add(scope)
        self._nursery.start_soon(self._answer, spec, call, outcome, scope)

    def cancel(self, run_id: str) -> None:
        for scope in self._scopes.pop(run_id, ()):
            scope.cancel()

    def open_thread(self, asked: Asked, admitted: Admitted) -> None:
        self._nursery.start_soon(self._open_thread, asked, admitted)

    async def _answer(
        self, spec: RunSpec, call: HostCall, outcome: Outcome | None, scope: trio.CancelScope
    ) -> None:
        address = call.reply_to
        response: HostResponse = Allowed(*address)
        with scope:
            if isinstance(call, CallSessionTool):
                response = ToolReply(*address, await self._host.call_session_tool(spec, call.call))
            elif isinstance(call, AskKey):
                response = await self._key(spec.tenant, call)
            elif isinstance(call, CheckOutput):
                response = await self._check_output(spec, call)
            elif isinstance(call, AskVerifier):
                assert outcome is not None
                if problem := await self._problem_with(spec, call, outcome):
                    response = Denied(*address, storable(self._policy.config.redact(problem)))
            elif refusal := await self._refusal(spec, call.call):
                response = Denied(*address, f"The call was not run: {refusal}")
            if others := self._scopes.pop(spec.run_id, set()) - {scope}:
                self._scopes[spec.run_id] = others
            self._post(HostAnswered(response))

    async def _check_output(self, spec: RunSpec, ask: CheckOutput) -> OutputFits | Denied:
        known = self._host.output_types.find(spec)
        check = known.problem_with if known else output.problem_with
        # A type's validators are the host's code, so they may hang.
        problem = await run_blocking(
            check, ask.reply, spec.output_schema, abandon=True, may_hang=True
        )
        if problem:
            return Denied(*ask.reply_to, self._policy.config.redact(problem))
        return OutputFits(*ask.reply_to, "" if known else TYPE_IS_GONE)

    async def _problem_with(self, spec: RunSpec, ask: AskVerifier, outcome: Outcome) -> str | None:
        """Why the verifier rejects a result. Only True, within the time limit, accepts it."""
        assert spec.verify is not None and spec.verify.name is not None
        verifier, title = self._host.verifiers[spec.verify.name], f'The check "{spec.verify.name}"'
        seconds = self._policy.config.agent(spec.agent_id).subagents.hook_timeout_seconds
        context = ToolContext(
            spec.run_id,
            spec.session_key,
            spec.requester_key,
            spec.agent_id,
            spec.run_id,
            Path(ask.workspace),
            Path(ask.attachments) if ask.attachments else None,
            spec.sandbox,
            tenant=spec.tenant,
            route=route_data(spec.route),
        )
        INSIDE_CHILD.set(True)  # a verifier mustn't spawn: its run holds a slot as it waits
        fault = f"gave no answer within {seconds:g}s (hookTimeoutSeconds)."
        try:
            with trio.move_on_after(seconds):
                if spec.output_type and (known := self._host.output_types.find(spec)):
                    outcome = await _in_thread(known.applied_to, outcome)
                if (verdict := await _ask(verifier, outcome, context)) is True:
                    return None
                if isinstance(verdict, bool | str):
                    return str(verdict or "").strip() or f"{title} did not pass."
                fault = f"gave {type(verdict).__name__}, and not True, False or text."
        except BaseException as error:
            if must_propagate(error):
                raise
            # Its text may quote the result, which doesn't belong in a log.
            log.warning("run %s: %s raised %s", spec.run_id, title, raised_at(error))
            return f"{title} failed: {describe(error)}"
        log.warning("run %s: %s %s", spec.run_id, title, fault)
        return f"{title} {fault}"

    async def _key(self, tenant: str | None, ask: AskKey) -> Key | Denied:
        address, hook = ask.reply_to, self._host.credentials
        key: object = None
        problem = f"it gave no answer within {_CREDENTIALS_SECONDS}s"
        try:
            with trio.move_on_after(_CREDENTIALS_SECONDS):
                key = await _ask(hook, tenant, ask.provider) if hook else None
                if isinstance(key, str) and (key := key.strip()):
                    self._policy.config.hidden.lend(key, tenant=tenant)
                    if key.isascii() and key.isprintable():
                        return Key(*address, key)
                    problem = "its key holds a line break or a character outside ASCII"
                elif key not in (None, ""):
                    problem = f"it gave a {type(key).__name__}, and a key is text"
                elif may_use_configs_keys(self._policy.config, tenant):
                    return Key(*address, None)
                else:
                    problem = "it gave no key, and the tenant's sharedKeys is false"
        except BaseException as error:
            if must_propagate(error):
                raise
            problem = one_line(self._policy.config.redact(describe(error)), 300)
        return Denied(*address, f'the credentials hook failed for "{ask.provider}": {problem}')

    async def _refusal(self, spec: RunSpec, call: ToolCall) -> str | None:
        """Why the `approve` hook refuses a call. Only True, within the time limit, allows it."""
        approve = self._host.approve
        seconds = self._policy.config.agent(spec.agent_id).subagents.approval_timeout_seconds
        try:
            request = request_for(spec, call.name, parse_arguments(call.arguments), call.id)
            with trio.move_on_after(seconds) as patience:
                verdict = approve(request) if approve else True
                verdict = await verdict if inspect.isawaitable(verdict) else verdict
                # A plain hook can't be cancelled, so its answer may come after the deadline.
                if verdict is True and trio.current_time() <= patience.deadline:
                    return None
                if verdict is not True:
                    why = f" ({one_line(verdict, 1000)})" if isinstance(verdict, str) else ""
                    return f"the host denied it{why}."
        except BaseException as error:
            if must_propagate(error):
                raise
            cause = one_line(self._policy.config.redact(describe(error)), 300)
            return f"its approval failed ({cause})."
        return f"it was not approved within {seconds:g}s."

    async def _open_thread(self, asked: Asked, admitted: Admitted) -> None:
        spec = admitted.spec
        try:
            with trio.fail_after(_OPEN_THREAD_SECONDS):
                route, thread = await self._host.open_thread(spec.route, spec.label or spec.summary)
        except Exception as error:
            why = self._policy.config.redact(describe(error))
            refusal = InvalidRequest(f"the thread could not be opened: {why}")
            self._post(ThreadOpened(asked, admitted, refusal))
        else:
            bound = replace(spec, route=route, thread=thread)
            self._post(ThreadOpened(asked, replace(admitted, spec=bound)))


async def _ask(hook: Callable[..., object], *args: object) -> object:
    """Call a hook. One that isn't async runs in a thread, as it may block."""
    if inspect.iscoroutinefunction(hook):
        return await hook(*args)
    answer = await _in_thread(hook, *args)
    return await answer if inspect.isawaitable(answer) else answer


async def _in_thread(function: Callable[..., T], *args: object) -> T:
    # The result is wrapped in a list, as it may be a coroutine, which trio would refuse.
    [result] = await run_blocking(lambda: [function(*args)], abandon=True, may_hang=True)
    return result

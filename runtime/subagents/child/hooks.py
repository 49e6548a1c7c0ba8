"""The host's hooks around tool calls and model requests, and the one way that either is called."""

import contextvars
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import attrs
import trio

from subagents.domain.runs import RunSpec
from subagents.domain.text import one_line
from subagents.domain.transcript import AssistantTurn
from subagents.errors import SubagentsError, describe, raised_at
from subagents.models.protocol import ModelError, ModelRequest
from subagents.runloop import must_propagate, open_plain_nursery
from subagents.tools.tool import ToolOutput

T = TypeVar("T")

# True in a child's task, and so in every task and thread that its tools start. Hooks and verifiers
# have it too, wherever they run.
INSIDE_CHILD = contextvars.ContextVar("inside_child", default=False)

log = logging.getLogger("subagents.runs")


@attrs.frozen
class ApprovalRequest:
    """A tool call that a child wants to make, as `approve` and `around_tool` are given it.

    The `approve` hook may see one call more than once: after a restart, and both before and after a
    stored approval. The run is `waiting` meanwhile, and a kill or a timeout cancels the hook.

    Attributes:
        run_id, session_key, agent_id: The child's run, its session, and the agent that it runs as.
        requester, tenant: The session that spawned it, and that session's tenant, if any.
        tool: The tool's name.
        arguments: What the tool would be given.
        call_id: Unique within the session, and the same after a restart.
    """

    run_id: str
    session_key: str
    requester: str
    agent_id: str
    tool: str
    arguments: dict[str, Any]
    call_id: str = ""
    tenant: str | None = None


def request_for(spec: RunSpec, tool: str, arguments: dict[str, Any], id: str) -> ApprovalRequest:
    whose = (spec.run_id, spec.session_key, spec.requester_key, spec.agent_id)
    return ApprovalRequest(*whose, tool, arguments, id, spec.tenant)


AroundTool = Callable[
    [ApprovalRequest, Callable[..., Awaitable[ToolOutput]]], Awaitable[str | ToolOutput]
]
AroundModel = Callable[
    [ModelRequest, Callable[..., Awaitable[AssistantTurn]]], Awaitable[AssistantTurn]
]


@attrs.frozen
class Hooks:
    around_tool: AroundTool | None = None
    around_model: AroundModel | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """Those that the host has given."""
        return tuple(name for name, hook in attrs.asdict(self, recurse=False).items() if hook)


class HookError(SubagentsError):
    """What is wrong with a hook, in words that hold nothing of what it was shown."""


class HookCall(Generic[T]):
    """One call of a hook, whose `proceed` does `work`.

    The work runs in a task of ours, whichever task or loop called `proceed`. So it can't outlast
    the hook, and the hook can't catch an exception that must end the whole run.
    """

    def __init__(
        self, name: str, run_id: str, seconds: float, work: Callable[..., Awaitable[T]]
    ) -> None:
        self._name, self._run_id, self._seconds, self._work = name, run_id, seconds, work
        self._context = contextvars.copy_context()
        self._time_limit = trio.CancelScope()
        self._nursery: trio.Nursery | None = None
        self._work_in_flight = 0
        self._failures: list[ModelError] = []
        self._has_seen_result = False

    async def run(self, hook: Callable[[Any, Any], Awaitable[object]], request: object) -> object:
        """What the hook returns, or the `ModelError` of `proceed` that it lets through.

        Raises `HookError` if it raises anything else, or takes too long.
        """
        async with open_plain_nursery() as nursery:
            self._nursery, outside = nursery, INSIDE_CHILD.set(True)  # a lead is not marked yet
            self._time_limit.deadline = trio.current_time() + self._seconds
            try:
                with self._time_limit:
                    return await hook(request, self._proceed)
                raise HookError(f"it gave no answer within {self._seconds:g}s (hookTimeoutSeconds)")
            except BaseException as error:
                if must_propagate(error):
                    raise
                if any(error is failure for failure in self._failures):
                    return error
                problem = self._explain(error)
            finally:
                self._nursery = None
                INSIDE_CHILD.reset(outside)
                nursery.cancel_scope.cancel()
        raise HookError(problem)

    def _explain(self, error: BaseException) -> str:
        """Describe a hook's exception. Its text is left out if it could quote a raw result."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, HookError):
            return str(error)
        log.warning("run %s: %s raised %s", self._run_id, self._name, raised_at(error))
        kind = type(error).__name__
        return f"it raised {kind}" if self._has_seen_result else one_line(describe(error), 500)

    async def _proceed(self, *args: Any, **options: Any) -> T:
        """Do the work. If a cancellation comes too late to stop it, the result is still given."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._nursery is None:
            raise HookError("it called proceed after it had returned")
        started = self._work(*args, **options)  # bad arguments raise here, in the hook
        scope, ended = trio.CancelScope(), trio.Event()
        results: list[T | ModelError | HookError] = []

        async def work() -> None:
            try:
                with scope:
                    results.append(await started)
            except (ModelError, HookError) as error:
                results.append(error)
            finally:
                ended.set()

        self._context.run(self._nursery.start_soon, work)
        self._count_work(+1)
        try:
            await ended.wait()
        except trio.Cancelled:
            scope.cancel()
            with trio.CancelScope(shield=True):
                await ended.wait()
        finally:
            self._count_work(-1)
        if not results:
            await trio.lowlevel.checkpoint()
            raise HookError("its run was stopped during proceed")
        if isinstance(result := results[0], ModelError):
            self._failures.append(result)
        if isinstance(result, ModelError | HookError):
            raise result
        self._has_seen_result = True
        return result

    def _count_work(self, change: int) -> None:
        """The hook's own clock stands still while any work is in flight."""
        self._work_in_flight += change
        self._time_limit.deadline = (
            math.inf if self._work_in_flight else trio.current_time() + self._seconds
        )

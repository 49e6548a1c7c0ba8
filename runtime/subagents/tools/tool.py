"""What the runtime asks of a tool."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import attrs

from subagents.config.schema import DEFAULT_RESULT_CHARS, MIB, WorkspaceAccess
from subagents.domain.schemas import ToolSchema
from subagents.domain.transcript import Image
from subagents.errors import ToolError
from subagents.policy.tool_names import ToolOrigin
from subagents.tools.attempt import AttemptScope

# The most of one result that is kept in a file, when it is cut for the model.
MAX_KEPT_BYTES = 64 * MIB


@attrs.frozen
class ToolContext:
    """Who is calling. A tool gets this by having a parameter of this type.

    Attributes:
        run_id, session_key, agent_id: The child's run, its session, and the agent that it runs as.
        requester: The session that spawned it.
        tenant, route: The requester's. No model sees either.
        call_id: Unique within the session, and the same after a restart. With `run_id`, it makes an
            idempotency key.
        workspace: The folder that the child works in.
        attachments: The folder of the session's attachments, if it has any.
        sandbox: The child's access to its workspace: "rw", "ro" or "none". None if it isn't
            sandboxed.
        max_result_chars: A longer result is cut for the model.
        kept_results: The folder in which such a result is kept whole.
    """

    run_id: str
    session_key: str
    requester: str
    agent_id: str
    call_id: str
    workspace: Path
    attachments: Path | None = None
    sandbox: WorkspaceAccess | None = None
    max_result_chars: int = DEFAULT_RESULT_CHARS
    kept_results: Path | None = None
    tenant: str | None = None
    route: Any = attrs.field(default=None, hash=False)
    _attempt: AttemptScope | None = attrs.field(default=None, init=False, repr=False, eq=False)


def set_attempt(context: ToolContext, attempt: AttemptScope | None) -> None:
    """The attempt is set afterwards, since every argument of `ToolContext` is public."""
    object.__setattr__(context, "_attempt", attempt)


def attempt_of(context: ToolContext) -> AttemptScope:
    """What our own tools share for the caller's attempt. It is not for a host's tools."""
    if context._attempt is None:
        raise ToolError("This tool can be called only in a run.")
    return context._attempt


def result_room(context: ToolContext) -> int:
    """How much a tool can return, with a closing note, and not have its middle cut out."""
    limit = context.max_result_chars
    return max(limit - 200, limit // 2, 4)


@attrs.frozen
class ToolOutput:
    """A tool's result, where text alone isn't enough.

    The model is given the `text` and the `images`. With `is_error`, it is told that the call
    failed.
    """

    text: str
    images: tuple[Image, ...] = ()
    is_error: bool = False


@attrs.frozen
class StillWaiting(ToolOutput):
    """The result of a wait whose time ran out while a child or a command was still at work."""


@attrs.frozen
class Unanswered(ToolOutput):
    """The error for a call that was sent and got no answer, so it may have had its effect."""

    is_error: bool = True


@attrs.frozen(eq=False)
class Tool:
    """A tool that children can call. `@tool` makes one from a function.

    Attributes:
        schema: What a model is told about it.
        run: An async function of the model's arguments, unchecked, and a `ToolContext`. Whatever it
            raises becomes an error result. A kill or a timeout cancels it.
        idempotent: Whether to run a call again if the host died during it.
        ordered: Calls to such tools in one reply run one at a time, in the model's order.
        origin: Where it comes from, for the tool policy. Yours are "host".
        any_loop: Says that `run` only awaits the host's own async function, so it can be awaited on
            whichever event loop that function needs.
        ask: Whether a call waits for an approval: always, never, or by a test of its arguments.
        parse: Gives the arguments as `run` will pass them on, or raises `ToolError`. The `approve`
            hook, `ask` and approvals see those.
    """

    schema: ToolSchema
    run: Callable[[dict[str, Any], ToolContext], Awaitable[str | ToolOutput]]
    idempotent: bool = False
    ordered: bool = False
    origin: ToolOrigin = "host"
    any_loop: bool = False
    ask: bool | Callable[[dict[str, Any]], object] = False
    parse: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    @property
    def name(self) -> str:
        """What a model calls it by."""
        return self.schema.name

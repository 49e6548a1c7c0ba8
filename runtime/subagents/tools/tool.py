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

    `call_id` is unique within the session and is the same after a restart, so with `run_id` it
    makes an idempotency key. `attachments` is the folder of the session's attachments, if it has
    any. `sandbox` is the child's access to its workspace when it is sandboxed, else None.
    A result over `max_result_chars` is cut, and kept whole in a file in `kept_results`.
    `tenant` and `route` are the requester's, and no model sees either.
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
    """A result that is more than text. With `is_error`, the model is told that the call failed."""

    text: str
    images: tuple[Image, ...] = ()
    is_error: bool = False


@attrs.frozen
class StillWaiting(ToolOutput):
    """The result of a wait whose time ran out while a child or a command was still at work."""


@attrs.frozen(eq=False)
class Tool:
    """A tool that children can call. `@tool` makes one from a function.

    `run` gets the model's arguments unchecked. Whatever it raises becomes an error result.
    An `idempotent` tool is run again if the host died during a call. Within one batch, calls to
    `ordered` tools run one at a time, in call order. With `any_loop`, `run` only awaits the host's
    own async function, so it can be awaited on whichever event loop that function needs.

    `parse` gives the arguments as `run` will pass them on, or raises `ToolError`. The `approve`
    hook and approvals see those. `ask` says if a call waits for an approval: always, never, or by
    a test of those arguments.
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

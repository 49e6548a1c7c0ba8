"""What `Supervisor.events()` yields. Events are for watching; results come by announce.

`Event` is the union of these classes. Each but `Missed` has the `run_id` of its run.
A group's member has no events until it starts, so one that is killed in the queue has none.
"""

from msgspec import Struct

from subagents.domain.runs import RunInfo
from subagents.domain.transcript import Usage

__all__ = [
    "Event",
    "FellBack",
    "Missed",
    "ModelAnswered",
    "ModelBilled",
    "ModelCalled",
    "ModelFailed",
    "StateChanged",
    "Summarised",
    "TextDelta",
    "ToolEnded",
    "ToolStarted",
]


class _RunEvent(Struct, frozen=True, tag=True):
    run_id: str


class StateChanged(_RunEvent, frozen=True):
    """A run was queued, started, began or stopped waiting, or ended.

    `run` is how it now stands, and its `status` says which.
    """

    run: RunInfo


class ModelCalled(_RunEvent, frozen=True):
    """A request to `model` is being sent."""

    model: str


class TextDelta(_RunEvent, frozen=True):
    """`text` is the next piece of the reply in flight. If the call fails, its pieces are void."""

    text: str


class ModelAnswered(_RunEvent, frozen=True):
    """A reply from `model` is complete. `usage` and `cost` (USD) are this call's, or None."""

    model: str
    usage: Usage | None
    cost: float | None


class ModelBilled(_RunEvent, frozen=True):
    """A call to `model` failed or was cut short, but was billed.

    Its `usage`, and its `cost` in USD, may be partly an estimate.
    """

    model: str
    usage: Usage
    cost: float | None


class ModelFailed(_RunEvent, frozen=True):
    """One request to `model` failed. The run may retry it or fall back.

    `kind` is the value of a `subagents.models.Failure`, and `error` says what happened.
    """

    model: str
    kind: str
    error: str


class FellBack(_RunEvent, frozen=True):
    """The run moved from the model `previous` to `model`, later in its chain. `why` explains."""

    previous: str
    model: str
    why: str


class Summarised(_RunEvent, frozen=True):
    """Older turns left the model's context, and `text` took their place.

    `model` wrote it. With None, no model could, and those turns were only cut down.
    """

    model: str | None
    text: str


class ToolStarted(_RunEvent, frozen=True):
    """The model called the tool `name`, with `arguments` as the JSON text that it wrote.

    The call's `ToolEnded` has the same `call_id`.
    """

    call_id: str
    name: str
    arguments: str


class ToolEnded(_RunEvent, frozen=True):
    """The call to the tool `name` that has `call_id` has its result.

    `text` is that result as the model is given it, and `is_error` says whether the call failed.
    """

    call_id: str
    name: str
    is_error: bool
    text: str = ""


class Missed(Struct, frozen=True, tag=True):
    """The reader fell behind, and the oldest `count` events were dropped.

    A client also gets one when the supervisor changes owners, and the real count isn't known.
    """

    count: int


Event = (
    StateChanged
    | ModelCalled
    | TextDelta
    | ModelAnswered
    | ModelBilled
    | ModelFailed
    | FellBack
    | Summarised
    | ToolStarted
    | ToolEnded
    | Missed
)

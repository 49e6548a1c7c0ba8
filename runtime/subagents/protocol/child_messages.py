"""The messages between the supervisor and a child. They are a child's only way to the world.

Each names its run and attempt, so that a late one from an abandoned attempt is dropped. A child's
question carries a ticket, which comes back on a `Granted` or a `Denied`.
"""

from msgspec import Struct

from subagents.domain.failures import Failure
from subagents.domain.lifecycle import Reason
from subagents.domain.runs import Ending, File, RunSpec
from subagents.domain.transcript import Entry, Message, Note, ToolCall, Usage


class _Addressed(Struct, frozen=True, gc=False, tag=True, array_like=True):
    run_id: str
    attempt: int


class Steered(_Addressed, frozen=True):
    steer: int
    text: str
    interrupt: bool


class Start(_Addressed, frozen=True):
    """Run from the end of `history`. A new run and a resumed one differ only in that."""

    spec: RunSpec
    history: tuple[Entry, ...]
    steers: tuple[Steered, ...]
    files: tuple[File, ...]
    seconds_left: float | None
    needs_approval: bool


class Stop(_Addressed, frozen=True):
    pass


class Granted(_Addressed, frozen=True):
    """`value` is the model to call or a session tool's reply. A `probe` tests a cooled model."""

    ticket: int
    value: str = ""
    probe: bool = False


class Denied(_Addressed, frozen=True):
    ticket: int
    text: str
    reason: Reason = Reason.MODEL_ERROR


class Watch(Struct, frozen=True, tag=True, array_like=True):
    """To every child: whether anyone reads text deltas."""

    on: bool


ToChild = Start | Steered | Stop | Granted | Denied | Watch


class Step(_Addressed, frozen=True):
    """Store this. With a ticket, the child is told when it has committed."""

    message: Message
    ticket: int = 0


class Delta(_Addressed, frozen=True):
    text: str


class AskModel(_Addressed, frozen=True):
    """Which of these may be called? It waits up to `patience` seconds while all are cooling."""

    ticket: int
    models: tuple[str, ...]
    patience: float


class ModelFailed(_Addressed, frozen=True):
    model: str
    kind: Failure
    error: str
    retry_after: float | None = None
    usage: Usage | None = None
    cost: float | None = None

    def note(self) -> Note:
        return Note(f"{self.model} failed ({self.kind}): {self.error}", self.usage, self.cost)


class ModelRecovered(_Addressed, frozen=True):
    model: str


class AskApproval(_Addressed, frozen=True):
    ticket: int
    call: ToolCall


class CallSessionTool(_Addressed, frozen=True):
    """A call to one of the session tools that the config can grant. None of them spawns."""

    ticket: int
    call: ToolCall


class Exited(_Addressed, frozen=True):
    """The attempt is over. `ending` is None if it was stopped."""

    ending: Ending | None
    partial: str = ""


class Lost(_Addressed, frozen=True):
    """Sent in a child's name when the worker that ran it is gone."""


FromChild = (
    Step
    | Delta
    | AskModel
    | ModelFailed
    | ModelRecovered
    | AskApproval
    | CallSessionTool
    | Exited
    | Lost
)

"""The messages between the supervisor and a child. They are a child's only way to the world.

Each names its run and attempt, so that a late one from an abandoned attempt is dropped. A message
that needs a response carries a ticket, which comes back on that response. Any may be `Denied`.
"""

from typing import Any, Literal

from msgspec import Struct

from subagents.domain.failures import Failure
from subagents.domain.lifecycle import Reason
from subagents.domain.questions import QuestionKind
from subagents.domain.runs import Ending, File, RunSpec
from subagents.domain.transcript import Answer, Entry, Note, Requested, ToolCall, Usage
from subagents.domain.verification import NO_CHECKS, Checks

# How long a child has to stop, once told to, before the supervisor goes on without it.
GRACE_SECONDS = 5
# A run keeps its slot through a wait for a model of up to this long.
BRIEF_WAIT_SECONDS = 2


class Addressed(Struct, frozen=True, gc=False, tag=True, array_like=True):
    """The base of the messages to and from one attempt."""

    run_id: str
    attempt: int


class Steered(Addressed, frozen=True):
    """A stored steer. The child puts its number on the turn that holds it."""

    steer: int
    text: str
    interrupt: bool


class Start(Addressed, frozen=True):
    """Run from the end of `history`. A new run and a resumed one differ only in that.

    If it `has_permit`, its first model call needs no `AskModel`.
    """

    spec: RunSpec
    history: tuple[Entry, ...]
    steers: tuple[Steered, ...]
    files: tuple[File, ...]
    seconds_left: float | None
    has_approve_hook: bool
    has_credentials_hook: bool = False
    has_permit: bool = False
    checks: Checks = NO_CHECKS


class Stop(Addressed, frozen=True):
    """Cancel everything, and exit."""


class Pause(Addressed, frozen=True):
    """Finish the calls in flight and start no other, or else go on."""

    on: bool


class Updated(Addressed, frozen=True):
    """The run has been updated, which binds its next call."""

    spec: RunSpec
    seconds_left: float | None


class Response(Addressed, frozen=True):
    """The base of the responses to a message with a ticket."""

    ticket: int


class Stored(Response, frozen=True):
    """The steps have committed. If it `has_permit`, the next model call needs no `AskModel`."""

    has_permit: bool = False


class Permit(Response, frozen=True):
    """Call this model. A probe tests one that was cooling.

    `retries` is how often the request has been tried again, in this attempt or an earlier one.
    """

    model: str
    is_probe: bool = False
    retries: int = 0


class AskAgain(Response, frozen=True):
    """The run has been paused or updated since it asked for a model."""


class RevokePermit(Addressed, frozen=True):
    """Ask before the next model call after all."""


class TryAgain(Response, frozen=True):
    """The request didn't cause the failure, so ask for a model again."""

    others_first: bool


class Allowed(Response, frozen=True):
    """A yes from the `approve` hook, a verifier or the budgets."""


class Key(Response, frozen=True):
    """The key for the next call, or None for the config's."""

    key: str | None


class ToolReply(Response, frozen=True):
    text: str


class OutputFits(Response, frozen=True):
    """`note`, if there is one, is for the outcome."""

    note: str


class Denied(Response, frozen=True):
    """What the ticket asked for is refused, and `text` says why."""

    text: str
    reason: Reason = Reason.MODEL_ERROR


class Leave(Response, frozen=True):
    """No model can be called soon. Exit, to be started again when one can."""


class Answered(Addressed, frozen=True):
    """A question was settled while its child was running. The answer is already stored."""

    answer: Answer


class NearsLimit(Addressed, frozen=True):
    """Sent ahead of a permit: the run is about to use up `limit`, such as its "turn budget"."""

    limit: str


class KeptResults(Response, frozen=True):
    """What `FetchKeptResults` asked for, as far as the store has it."""

    files: tuple[File, ...]


class SharedPart(Response, frozen=True):
    """What `FetchPart` asked for, and the number of the next part if there is one."""

    data: bytes
    next_part: int | None


HostResponse = Allowed | Key | ToolReply | OutputFits | Denied


class DiscardScratch(Struct, frozen=True, tag=True, array_like=True):
    """To every worker: this run ended while it had no child, so delete its private `/tmp`."""

    run_id: str


class RepeatText(Addressed, frozen=True):
    """Send all the text of the reply in flight, for a new watcher."""


class CatchUp(Addressed, frozen=True):
    """Send `CaughtUp` once the child has acted on every earlier message, with `Idle` if it woke."""


class WatchText(Struct, frozen=True, tag=True, array_like=True):
    """To every child: whether anyone reads text deltas."""

    on: bool


class PauseScopes(Struct, frozen=True, tag=True, array_like=True):
    """To every child: the tenants that are paused, or `ALL_TENANTS`. Each is as a `Pause`."""

    scopes: frozenset[str]


class ForgetTenant(Struct, frozen=True, tag=True, array_like=True):
    """To every worker: this tenant is erased, so stop its MCP servers."""

    tenant: str


ToChild = (
    Start
    | Steered
    | Stop
    | Pause
    | PauseScopes
    | Updated
    | AskAgain
    | Stored
    | Permit
    | RevokePermit
    | TryAgain
    | Allowed
    | Key
    | ToolReply
    | OutputFits
    | DiscardScratch
    | Denied
    | Leave
    | Answered
    | NearsLimit
    | KeptResults
    | SharedPart
    | RepeatText
    | CatchUp
    | WatchText
    | ForgetTenant
)


class Ask(Addressed, frozen=True):
    """The base of a child's messages that always get a response."""

    ticket: int

    @property
    def reply_to(self) -> tuple[str, int, int]:
        """The first fields of the response."""
        return self.run_id, self.attempt, self.ticket


class Step(Addressed, frozen=True):
    """Store these together. With a ticket, the child is told when they have committed."""

    entries: tuple[Entry, ...]
    ticket: int = 0


class KeepResult(Addressed, frozen=True):
    """Store the whole of a result that was cut."""

    file: File


class FetchKeptResults(Ask, frozen=True):
    """Load the session's kept results with these names, or with none its newest."""

    names: tuple[str, ...]
    most_bytes: int


class FetchPart(Ask, frozen=True):
    """Load a part of a shared attachment. The first is 0."""

    shared: str
    part: int


class Delta(Addressed, frozen=True):
    """A piece of the reply in flight, for whoever watches. A repeat is all of it so far."""

    text: str
    is_repeat: bool = False


class AskModel(Ask, frozen=True):
    """Which of these models may be called? A child that can't exit to wait keeps its slot."""

    models: tuple[str, ...]
    can_leave: bool
    input_tokens: int = 0


class CheckBudgets(Ask, frozen=True):
    """May a function or an ACP agent spend more? It can't pause in the middle of a step."""

    can_pause: bool


class Requesting(Addressed, frozen=True):
    """A request is being sent. `parts` are those that the entry names, if they may be new."""

    entry: Requested
    parts: tuple[bytes, ...]


class PermitUsed(Addressed, frozen=True):
    """The child is calling this model on the permit that it was sent ahead."""

    model: str


class ReleasePermit(Addressed, frozen=True):
    """A hook is taking its time, or has answered by itself. No call is in flight."""


class ModelFailed(Addressed, frozen=True):
    """A call failed. With a ticket, the child has stopped retrying, and asks what to do next.

    The response is `TryAgain`, or `Denied` if this model will never accept this request.
    """

    model: str
    kind: Failure
    error: str
    retry_after: float | None = None
    transient: bool = False
    usage: Usage | None = None
    cost: float | None = None
    ticket: int = 0

    def note(self) -> Note:
        text = f"{self.model} failed ({self.kind}): {self.error}"
        return Note(text, self.usage, self.cost, self.model if self.usage else "")


class ProbeAnswered(Addressed, frozen=True):
    """A model that was cooling has begun to reply."""


class AskHook(Ask, frozen=True):
    """May this call run, by the host's `approve` hook?"""

    call: ToolCall


class AskKey(Ask, frozen=True):
    """The key for the next call to a provider."""

    provider: str


class CallSessionTool(Ask, frozen=True):
    """A call to one of the session tools that the config can grant. None of them spawns."""

    call: ToolCall


class CheckOutput(Ask, frozen=True):
    """Is this reply of the spawn's Python type?"""

    reply: str


class AskVerifier(Ask, frozen=True):
    """Does the host's verifier accept the latest reply? The folders are the child's."""

    workspace: str
    attachments: str | None


HostCall = AskHook | AskKey | AskVerifier | CallSessionTool | CheckOutput


class OpenQuestion(Addressed, frozen=True):
    """Store and announce the question that a call raises. Opening it again changes nothing."""

    call_id: str
    kind: QuestionKind
    text: str
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    choices: tuple[str, ...] = ()
    folder: str | None = None


class Idle(Addressed, frozen=True):
    """A child that can't leave has begun, or stopped, doing nothing but wait.

    It waits for an answer, unless it is `for_pause`.
    """

    on: bool
    for_pause: bool = False


class CaughtUp(Addressed, frozen=True):
    """The reply to `CatchUp`."""


LeavesFor = Literal["model", "answer", "end of pause", "new attempt"]


class Exited(Addressed, frozen=True):
    """The attempt is over: with an `ending`, to wait for something, or else as it was stopped.

    `entries` are its last steps, which commit together with what becomes of the run.
    """

    ending: Ending | None
    partial: str = ""
    waits_for: LeavesFor | None = None
    entries: tuple[Entry, ...] = ()


class Lost(Addressed, frozen=True):
    """Sent in a child's name when the worker that ran it is gone."""


FromChild = (
    Step
    | KeepResult
    | FetchKeptResults
    | FetchPart
    | Delta
    | AskModel
    | CheckBudgets
    | PermitUsed
    | Requesting
    | ReleasePermit
    | ModelFailed
    | ProbeAnswered
    | AskHook
    | AskKey
    | AskVerifier
    | CallSessionTool
    | CheckOutput
    | OpenQuestion
    | Idle
    | CaughtUp
    | Exited
    | Lost
)

"""A session's history in a form that belongs to no provider."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from subagents.domain.lifecycle import Reason, Status

Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Usage(Struct, frozen=True, gc=False):
    """Counts of tokens. Two can be added with `+`.

    Attributes:
        input: All that was sent, including the cached tokens.
        output: All that the model wrote, including its reasoning.
        cache_read, cache_write: The parts of `input` that were read from the provider's cache, and
            written to it.
    """

    input: Tokens = 0
    output: Tokens = 0
    cache_read: Tokens = 0
    cache_write: Tokens = 0

    @property
    def total(self) -> int:
        """`input` and `output` together."""
        return self.input + self.output

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
        )


class Image(Struct, frozen=True, gc=False):
    """A picture for a model: its file's bytes as `data`, and a `media_type` such as image/png."""

    media_type: str
    data: bytes


class ToolCall(Struct, frozen=True, gc=False):
    """A model's call to a tool.

    Attributes:
        id: What its `ToolResult` has as `call_id`.
        name: The tool's name.
        arguments: JSON text as the model wrote it, so it may be malformed.
    """

    id: str
    name: str
    arguments: str = "{}"


class _Entry(Struct, frozen=True, gc=False, omit_defaults=True, tag_field="role"):
    pass


class UserTurn(_Entry, frozen=True, tag="user"):
    """What a model is told: its task, a later message, or a steer.

    Attributes:
        text, images: The message.
        steer: The steer's id, if it is one.
        common: How many of its first characters and images the other members of its group have too.
            A later turn that has this is all in common, and is sent as the start of the first.
    """

    text: str
    images: tuple[Image, ...] = ()
    steer: int | None = None
    common: tuple[int, int] | None = None


class AssistantTurn(_Entry, frozen=True, tag="assistant"):
    """One whole reply from a model.

    Attributes:
        text: What it said.
        calls: The tools that it called. A reply with none is final.
        usage, cost: Its tokens and its USD, or None when unknown. The runtime fills in a missing
            `cost` if it knows the price.
        model: The `provider/model` that wrote it. The runtime fills this in.
        reasoning: Opaque items, perhaps signed, that go back untouched and only to that model.
    """

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    usage: Usage | None = None
    cost: float | None = None
    model: str = ""
    reasoning: tuple[str, ...] = ()


class ToolResult(_Entry, frozen=True, tag="tool"):
    """The answer to one `ToolCall`.

    Attributes:
        call_id, name: The call's id, and the tool's name.
        text, images: What the model is given.
        is_error: Whether the call failed.
        unfinished: Whether the runtime wrote this, because the tool gave no result.
        waited: Whether the call waited for work that still goes on. Repeating it is then no loop.
    """

    call_id: str
    name: str
    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()
    unfinished: bool = False
    waited: bool = False


class Note(_Entry, frozen=True, tag="note"):
    """A fact for the announce, which no model sees. A failed call that was billed has `usage`."""

    text: str
    usage: Usage | None = None
    cost: float | None = None
    model: str = ""


class Deferred(_Entry, frozen=True, tag="deferred"):
    """Calls of the turn before that don't start when it commits. Its other calls do."""

    call_ids: tuple[str, ...]


class Started(_Entry, frozen=True, tag="started"):
    """A deferred call is about to run. From here on, a crash leaves its outcome unknown.

    With a run's id in place of a call's, its function or its ACP agent is about to begin.
    """

    call_id: str
    is_repeatable: bool = False


class Saved(_Entry, frozen=True, tag="saved"):
    """JSON text that a driver needs to resume: a function's data, or an ACP agent's session.

    `is_progress` marks data that differs from a function's last. `steers_reread` counts the steers
    of its earlier tries that a retried function had read again.
    """

    data: str
    is_progress: bool = False
    steers_reread: int = 0


class Spent(_Entry, frozen=True, tag="spent"):
    """What a function or an ACP agent reports of its own model calls. None is unknown."""

    usage: Usage | None = None
    cost: float | None = None
    model: str | None = None


class Returned(_Entry, frozen=True, tag="returned"):
    """A function has returned the reply before this, which is JSON if it `is_data`."""

    is_data: bool = False


Verdict = Literal["approved", "denied", "answered", "expired"]


class Answer(_Entry, frozen=True, tag="answer"):
    """How the question that a call raised was settled. `text` is the answer, or a reason."""

    call_id: str
    verdict: Verdict
    text: str = ""


class Checked(_Entry, frozen=True, tag="checked"):
    """A verifier's verdict on the reply before it. `call_id` is that of its command."""

    is_accepted: bool
    text: str = ""
    call_id: str = ""


class FilesChanged(_Entry, frozen=True, tag="changed"):
    """File tools have changed these, whose paths start from the workspace."""

    paths: tuple[str, ...]


class EndDecided(_Entry, frozen=True, tag="end"):
    """How a run has ended, stored at once because its outcome must wait for Git."""

    status: Status
    reason: Reason | None = None
    error: str | None = None
    partial: str = ""


class WorktreeClosed(_Entry, frozen=True, tag="worktree"):
    """The branch that has a run's work, its tip, and the files that differ on it.

    `error` says why some work is on no branch, and where it is. The run is then no success.
    """

    branch: str | None = None
    commit: str | None = None
    files: tuple[str, ...] = ()
    error: str | None = None


Message = UserTurn | AssistantTurn | ToolResult


class Summary(_Entry, frozen=True, tag="summary"):
    """Stands for every entry before it. From here on, a model is sent `held`, `text` and `recent`.

    It is the session's `number`th, and `text` covers `turns` replies. `held` is the task and the
    like, word for word. `model` wrote the text; with none, old turns were only cut down.
    The fields from `windows` on carry what `Context` had learned from the earlier entries.
    `reminder` is the runtime's own, and follows `text`.
    """

    text: str
    number: int
    turns: int
    held: tuple[UserTurn, ...]
    recent: tuple[Message, ...]
    model: str = ""
    usage: Usage | None = None
    cost: float | None = None
    windows: tuple[tuple[str, int], ...] = ()
    density: float = 1
    repeats: int = 0
    repeated: int = 0
    reminder: str = ""


class SummaryDraft(_Entry, frozen=True, tag="summary draft"):
    """A summary that needs more calls. It covers the first `read` characters of the context."""

    text: str
    read: int
    model: str
    usage: Usage | None = None
    cost: float | None = None


class Window(_Entry, frozen=True, tag="window"):
    """The tokens that a model can take, as an overflow error showed."""

    model: str
    tokens: int


class Requested(_Entry, frozen=True, tag="request"):
    """A model was sent the context as it stood, or else its first `kept` messages and `added`.

    `parts` are the digests of the request's settings, system prompt and tools. This is left out
    before a reply to a request like the one that the previous reply answered.
    """

    parts: tuple[int, ...]
    kept: int | None = None
    added: tuple[UserTurn, ...] = ()


ModelReply = AssistantTurn | Summary | SummaryDraft
Entry = (
    Message
    | Note
    | FilesChanged
    | EndDecided
    | WorktreeClosed
    | Deferred
    | Started
    | Answer
    | Checked
    | Saved
    | Spent
    | Returned
    | Summary
    | SummaryDraft
    | Window
    | Requested
)

E = TypeVar("E", bound=Entry)


def checked(entry: E) -> E:
    """Constructors check no types, and a host's model or tool is anyone's code. This raises in the
    child what would otherwise be raised in the supervisor."""
    entry = msgspec.json.decode(msgspec.json.encode(entry), type=type(entry))
    if (usage := getattr(entry, "usage", None)) and max(astuple(usage)) > 2**40:
        raise ValueError(f"{usage} is not a real count")
    return entry

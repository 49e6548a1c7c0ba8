"""A session's history in a form that belongs to no provider, and its repair."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from subagents.domain.lifecycle import Reason, Status
from subagents.domain.spelling import fold
from subagents.domain.text import storable
from subagents.errors import ToolError

# Ends each call id made after a summary, with its number, as the ids before it aren't loaded.
_SUMMARY_SUFFIX = re.compile(r"-s\d+\Z")
_NAMESPACE = re.compile(r"^(functions?|tools?|default_api)[./:_]", re.IGNORECASE)

Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Usage(Struct, frozen=True, gc=False):
    """Token counts. `input` includes the cached tokens, and `output` the reasoning tokens."""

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
    """A picture for a model, such as an `image/png`."""

    media_type: str
    data: bytes


class ToolCall(Struct, frozen=True, gc=False):
    """`arguments` is JSON text as the model wrote it, so it may be malformed."""

    id: str
    name: str
    arguments: str = "{}"


class _Entry(Struct, frozen=True, gc=False, omit_defaults=True, tag_field="role"):
    pass


class UserTurn(_Entry, frozen=True, tag="user"):
    """A task, a later message or, when `steer` holds its id, a steer."""

    text: str
    images: tuple[Image, ...] = ()
    steer: int | None = None


class AssistantTurn(_Entry, frozen=True, tag="assistant"):
    """One whole model reply. `usage` and `cost` (USD) are None when unknown.

    The runtime fills in `model`, and `cost` if the model didn't. `reasoning` holds opaque items,
    signed perhaps, that go back untouched and only to that model.
    """

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    usage: Usage | None = None
    cost: float | None = None
    model: str = ""
    reasoning: tuple[str, ...] = ()


class ToolResult(_Entry, frozen=True, tag="tool"):
    """The answer to one call. `unfinished` marks one that the runtime wrote in the tool's place."""

    call_id: str
    name: str
    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()
    unfinished: bool = False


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


class Saved(_Entry, frozen=True, tag="saved"):
    """JSON text that a driver needs to resume: a function's data, or an ACP agent's session.

    `is_progress` marks data that differs from a function's last.
    """

    data: str
    is_progress: bool = False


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
    """The branch that has a run's work, its tip, and the files that differ on it."""

    branch: str | None = None
    commit: str | None = None
    files: tuple[str, ...] = ()


Message = UserTurn | AssistantTurn | ToolResult


class Summary(_Entry, frozen=True, tag="summary"):
    """Stands for every entry before it. From here on, a model is sent `held`, `text` and `recent`.

    It is the session's `number`th, and `text` covers `turns` replies. `held` is the task and the
    like, word for word. `model` wrote the text; with none, old turns were only cut down.
    The fields from `windows` on carry what `Context` had learned from the earlier entries.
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
    | Saved
    | Spent
    | Returned
    | Summary
    | SummaryDraft
    | Window
)

E = TypeVar("E", bound=Entry)


def checked(entry: E) -> E:
    """Constructors check no types, and a host's model or tool is anyone's code. This raises in the
    child what would otherwise be raised in the supervisor."""
    entry = msgspec.json.decode(msgspec.json.encode(entry), type=type(entry))
    if (usage := getattr(entry, "usage", None)) and max(astuple(usage)) > 2**40:
        raise ValueError(f"{usage} is not a real count")
    return entry


def unfinished(call: ToolCall, why: str, *, started: bool = True) -> ToolResult:
    """The result for a call that was cut short, and so may have had its effect, or never began."""
    text = f"{why} before this call finished. Its outcome is unknown; check before repeating it."
    if not started:
        text = f"{why} before this call began, so it was not run."
    return ToolResult(call.id, call.name, text, is_error=True, unfinished=True)


def repair(entries: Iterable[Entry], *, leave_open: bool = False) -> list[Message]:
    """The messages to send: each call is followed by exactly one result, in call order.

    Results are stored as they finish, and a kill leaves gaps. With `leave_open`, the gaps in a
    batch at the very end stay, for a resumed run to fill.
    """
    messages: list[Message] = []
    calls: tuple[ToolCall, ...] = ()
    results: dict[str, ToolResult] = {}
    deferred: set[str] = set()
    # Where each stand-in result is. An ACP agent's call may finish after its next has begun.
    gaps: dict[str, int] = {}

    def close_batch() -> None:
        for call in calls:
            started = call.id not in deferred
            result = results.get(call.id) or unfinished(
                call, "The run was stopped", started=started
            )
            if call.id not in results:
                gaps[call.id] = len(messages)
            messages.append(result)
        results.clear()

    for entry in entries:
        if isinstance(entry, ToolResult):
            if entry.call_id in gaps and all(call.id != entry.call_id for call in calls):
                messages[gaps.pop(entry.call_id)] = entry
            results.setdefault(entry.call_id, entry)
        elif isinstance(entry, Deferred):
            deferred = set(entry.call_ids)
        elif isinstance(entry, Started):
            deferred.discard(entry.call_id)
        elif isinstance(entry, UserTurn | AssistantTurn):
            close_batch()
            messages.append(entry)
            calls = entry.calls if isinstance(entry, AssistantTurn) else ()
    if leave_open:
        calls = tuple(call for call in calls if call.id in results)
    close_batch()
    return messages


def split_at_run(
    entries: Sequence[Entry], run_id: str
) -> tuple[Sequence[Entry], UserTurn, Sequence[Entry] | None]:
    """For a function's or an ACP agent's run: what came before it, its task, and its own steps.

    The steps are None if it isn't recorded as started.
    """
    started = Started(run_id)
    end = entries.index(started) if started in entries else len(entries)
    for index in reversed(range(end)):
        if isinstance(opening := entries[index], UserTurn):
            return entries[:index], opening, entries[end + 1 :] if end < len(entries) else None
    raise ValueError("the transcript has no task")


def unstarted_calls(entries: Sequence[Entry]) -> set[str]:
    """The ids of the calls in the latest turn that are known not to have started."""
    started = set()
    for entry in reversed(entries):
        if isinstance(entry, Started):
            started.add(entry.call_id)
        elif isinstance(entry, Deferred):
            return set(entry.call_ids) - started
        elif isinstance(entry, AssistantTurn):
            break
    return set()


def last_batch(
    messages: Sequence[Message], end: int | None = None
) -> tuple[int, tuple[ToolCall, ...]]:
    """Where the results at the end of `messages` begin, and the calls that they answer."""
    start = len(messages) if end is None else end
    while start and isinstance(messages[start - 1], ToolResult):
        start -= 1
    turn = messages[start - 1] if start else None
    return start, turn.calls if isinstance(turn, AssistantTurn) else ()


def repeated_failure(messages: Sequence[Message], limit: int) -> str | None:
    """The tool whose latest `limit` identical calls all failed, with no success between."""
    end = len(messages)
    streaks: dict[tuple[str, str], int] | None = None
    while end > 0:
        start, calls = last_batch(messages, end)
        if not calls or not all(getattr(r, "is_error", False) for r in messages[start:end]):
            return None
        batch = Counter((call.name, _canonical(call.arguments)) for call in calls)
        streaks = (
            batch if streaks is None else {k: streaks[k] + batch[k] for k in batch.keys() & streaks}
        )
        if not streaks:
            return None
        if max(streaks.values()) >= limit:
            return max(streaks, key=streaks.__getitem__)[0]
        end = start - 1
    return None


def _canonical(arguments: str) -> str:
    try:
        return msgspec.json.encode(parse_arguments(arguments), order="sorted").decode()
    except ToolError:
        return arguments


def parse_arguments(text: str) -> dict[str, Any]:
    """A call's arguments. Raises `ToolError`, in words for the model."""
    try:
        arguments = msgspec.json.decode(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise ToolError(f"The arguments are not valid JSON ({error}). Send one object.") from None
    if not isinstance(arguments, dict | None):
        raise ToolError("The arguments must be one JSON object.")
    return arguments or {}


def bare_id(call_id: str) -> str:
    """A call's id as its model knows it. That is unique within a request, but not a session."""
    return _SUMMARY_SUFFIX.sub("", call_id) if "-s" in call_id else call_id


def well_formed(
    turn: AssistantTurn,
    model: str,
    cost: float | None,
    used: set[str],
    offered: Sequence[str],
    summaries: int = 0,
) -> AssistantTurn:
    """A reply fit to store: no lone surrogates, and tools named as they were `offered`.

    Each call gets a bare id that isn't in `used`, and is added there.
    """
    calls = []
    for call in turn.calls:
        call_id, serial = storable(call.id), len(used)
        while not call_id or call_id in used or bare_id(call_id) != call_id:
            serial += 1
            call_id = f"call_{serial}"
        used.add(call_id)
        call_id += f"-s{summaries}" if summaries else ""
        name = _offered_name(storable(call.name), offered)
        calls.append(ToolCall(call_id, name, storable(call.arguments)))
    text = storable(turn.text)
    return checked(AssistantTurn(text, tuple(calls), turn.usage, cost, model, turn.reasoning))


def _offered_name(written: str, offered: Sequence[str]) -> str:
    """The one tool that a padded, prefixed or miscased name can mean; else the name as written."""
    if written in offered:
        return written
    # Some models put their template's tokens after the name, or a call's number.
    bare = re.sub(r"<\|.*|:\d+$|\(\)$", "", written[:200].strip(), flags=re.DOTALL).strip("\"'` ")
    for spelling in (bare, _NAMESPACE.sub("", bare)):
        if spelling in offered:
            return spelling
        matches = [name for name in offered if fold(name) == fold(spelling)]
        if len(matches) == 1:
            return matches[0]
    return written

"""Reading a transcript: its runs and its batches of calls, and the repair of one cut short."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from subagents.domain.tool_calls import parse_arguments
from subagents.domain.transcript import (
    AssistantTurn,
    Deferred,
    Entry,
    Message,
    Started,
    Summary,
    ToolCall,
    ToolResult,
    UserTurn,
)
from subagents.errors import ToolError

# How the runtime's own result ends if its call had no effect. Transcripts hold these words.
QUESTION_WITHDRAWN = "The question was withdrawn."
_NEVER_BEGAN = "before this call began, so it was not run."

CallEnding = Literal["done", "failed", "unknown", "not run"]


def unfinished(call: ToolCall, why: str, *, started: bool = True) -> ToolResult:
    """The runtime's own result for a call that was cut short, or that never began."""
    text = f"{why} before this call finished. Its outcome is unknown; check before repeating it."
    if not started:
        text = f"{why} {_NEVER_BEGAN}"
    return ToolResult(call.id, call.name, text, is_error=True, unfinished=True)


def ending_of(result: ToolResult) -> CallEnding:
    """How a call ended, for a person. What a tool itself wrote has no say in this."""
    if not result.is_error:
        return "done"
    if not result.unfinished:
        return "failed"
    return "not run" if result.text.endswith((_NEVER_BEGAN, QUESTION_WITHDRAWN)) else "unknown"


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
            if (result := results.get(call.id)) is None:
                result = unfinished(call, "The run was stopped", started=call.id not in deferred)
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
    if leave_open and calls:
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
        if isinstance(opening := entries[index], UserTurn) and opening.steer is None:
            return entries[:index], opening, entries[end + 1 :] if end < len(entries) else None
    raise ValueError("the transcript has no task")


def steers_of_earlier_tries(entries: Sequence[Entry], run_id: str) -> list[str]:
    """The steers that a retry keeps. They stand between the run's task and its start."""
    earlier, _, own = split_at_run(entries, run_id)
    between = entries[len(earlier) + 1 : len(entries) - len(own or ())]
    return [entry.text for entry in between if isinstance(entry, UserTurn)]


def has_replied(entries: Iterable[Entry]) -> bool:
    """Whether a model has replied in this session yet. A summary stands for earlier replies."""
    return not {AssistantTurn, Summary}.isdisjoint(map(type, entries))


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

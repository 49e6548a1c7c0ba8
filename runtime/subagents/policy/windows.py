"""How a model's context window is shared out, and what of a context a summary replaces."""

import re
from collections.abc import Iterator, Sequence

import attrs

from subagents.config.schema import DEFAULT_RESULT_CHARS, Compaction
from subagents.domain import prompt
from subagents.domain.attachments import is_quotation
from subagents.domain.context import Context, size
from subagents.domain.text import one_line
from subagents.domain.transcript import AssistantTurn, Message, ToolCall, ToolResult, UserTurn
from subagents.policy.tool_names import ASK_PARENT

_DENIED_WITH_A_REASON = "The call was not run: it was denied ("
_NAMED_WINDOW = re.compile(
    r"(?:maximum (?:context|prompt|sequence|allowed input) length|context (?:length|window|size)"
    r"|max_model_len|token limit|limit of|tokens allowed|tokens >)"
    r"(?: is| of| only|[ :(=])*(\d[\d,]{2,10})(?![\d,]* ?\+)",
    re.IGNORECASE,
)


@attrs.frozen
class Room:
    """The shares of one window, in tokens. A request over `limit` calls for a summary."""

    window: int
    reply: int
    limit: int
    recent: int
    summary: int

    @classmethod
    def of(cls, window: int, output_cap: int | None, settings: Compaction) -> "Room":
        reply = output_cap or min(window // 8, 16_000)
        # A tenth is spare, so the summary's request fits even after a batch crosses the limit.
        reserve = settings.reserve_tokens or reply + min(window // 10, 16_000)
        limit = max(window - max(reserve, output_cap or 0), window // 4)
        wanted = settings.keep_recent_tokens
        recent = min(min(window // 6, 20_000) if wanted is None else wanted, limit // 2)
        return cls(window, reply, limit, recent, min(max(window // 16, 150), reply // 2, 4000))


@attrs.frozen
class Cut:
    """A summary replaces the messages before `at`, except `held`, and so `frees` some tokens.

    `released` counts the steers, answers and earlier messages that were too many to hold.
    """

    at: int
    held: tuple[UserTurn, ...]
    released: int
    frees: int


def result_limit(configured: int | None, window: int | None) -> int:
    """The most characters of one tool result that a model is sent."""
    return configured or min(DEFAULT_RESULT_CHARS, max((window or 10**9) // 2, 1000))


def window_named_in(error: str) -> int | None:
    named = _NAMED_WINDOW.search(error)
    tokens = int(named[1].replace(",", "")) if named else 0
    return tokens if tokens >= 256 else None


def choose_cut(context: Context, room: Room, *, keeps_latest: bool = True) -> Cut:
    """Keep the task first, then steers, answers and the latest turn, and then other turns."""
    messages, density = context.messages, context.density
    end, overhead = len(messages), context.guess(0)
    # From here on, sizes are as `size` counts them.
    free = (room.limit - room.summary - room.window // 10) / density - overhead
    most = min(room.window / 2 / density, free)
    worth_holding = list(_worth_holding(messages))
    # The first turn of a group's member may begin with quotations.
    tasks = [turn for at, turn in worth_holding if at == 0 or _is_task(turn)]

    def size_from(at: int) -> int:
        return context.guess(end) - context.guess(at)

    all_held = sum(size(turn) for _, turn in worth_holding)
    recent = min(room.recent / density, most - all_held, size_from(0) / 3) * keeps_latest
    first = len(context.summary.held) + 1
    starts = [at for at in range(first, end) if not isinstance(messages[at], ToolResult)]
    at = next((at for at in starts if size_from(at) <= recent), end)
    if keeps_latest:
        # The latest turn with all that follows it, or else only what follows it.
        replies = [at for at in starts if isinstance(messages[at], AssistantTurn)]
        for start in starts[starts.index(replies[-1]) :] if replies else starts:
            before = [turn for place, turn in worth_holding if place < start]
            essential = sum(map(size, {*before} & {*tasks[:1], *tasks[-1:]}))
            # One huge turn mustn't push out steers that take little room, as they never come back.
            if size_from(start) + max(essential, min(sum(map(size, before)), most / 2)) <= most:
                at = min(at, start)
                break

    held = [turn for place, turn in worth_holding if place < at]
    count, excess = len(held), sum(map(size, held)) + size_from(at) - most
    # Nor must a huge task push out steers that take little room.
    droppable = sum(size(turn) for turn in held if not (tasks and turn is tasks[-1]))
    excess = min(excess, droppable - most / 8)
    # Drop held turns until they fit. The session's first task goes last, and its latest never.
    for turn in [*held[1:], *held[:1]]:
        if excess > 0 and not (tasks and turn is tasks[-1]):
            held.remove(turn)
            excess -= size(turn)
    old_summary = size(messages[first - 1]) if context.summary.number else 0
    frees = size_from(0) - size_from(at) - sum(map(size, held)) - old_summary
    return Cut(at, tuple(held), count - len(held), int(frees * density))


def held_among(messages: Sequence[Message]) -> list[UserTurn]:
    return [turn for _, turn in _worth_holding(messages)]


def _is_task(turn: UserTurn) -> bool:
    is_ours = turn.text.startswith(prompt.EARLIER_ANSWER) or is_quotation(turn.text)
    return turn.steer is None and not is_ours


def _worth_holding(messages: Sequence[Message]) -> Iterator[tuple[int, UserTurn]]:
    """What the requester has said, with each one's place."""
    calls: dict[str, ToolCall] = {}
    for at, message in enumerate(messages):
        if isinstance(message, AssistantTurn):
            calls = {call.id: call for call in message.calls}
        elif isinstance(message, UserTurn):
            if not prompt.is_notice(message):
                yield at, message
        elif _is_answer(message):
            asked = f"{message.name} {one_line(calls[message.call_id].arguments, 2000)}"
            yield at, UserTurn(f"{prompt.EARLIER_ANSWER}{asked}\n{message.text}")


def _is_answer(result: ToolResult) -> bool:
    if result.is_error:
        return result.text.startswith(_DENIED_WITH_A_REASON)
    return result.name == ASK_PARENT

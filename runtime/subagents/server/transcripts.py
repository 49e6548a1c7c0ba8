"""A transcript as people read it."""

from collections.abc import Iterable

from msgspec.structs import replace

from subagents.domain.transcript import AssistantTurn, Message, ToolResult


def readable(message: Message) -> Message:
    """Without images and opaque reasoning, which are large and mean nothing as text."""
    if isinstance(message, AssistantTurn):
        return replace(message, reasoning=())
    return replace(message, images=())


class Unseen:
    """Picks what is new from each reading of a growing transcript."""

    def __init__(self) -> None:
        self._seen: set[int | str] = set()

    def __call__(self, messages: Iterable[Message]) -> list[Message]:
        new, turns = [], 0
        for message in messages:
            # Results are listed in call order, so a late one may land before one already seen.
            turns += not isinstance(message, ToolResult)
            key = message.call_id if isinstance(message, ToolResult) else turns
            if key not in self._seen:
                self._seen.add(key)
                new.append(readable(message))
        return new

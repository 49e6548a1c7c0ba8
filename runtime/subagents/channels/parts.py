"""Cuts a text into messages that fit once they are escaped."""

from bisect import bisect_right
from collections.abc import Callable, Iterator

from subagents.domain.text import printable

MAX_POST_CHARS = 40_000

_QUOTE = "> "


def split(text: str, limit: int, escape: Callable[[str], str]) -> list[str]:
    """Escaped messages of at most `limit`, cut between lines or else words. None is blank."""
    shown = printable(text[:MAX_POST_CHARS])
    if len(text) > MAX_POST_CHARS:
        shown += f"\n[Cut from {len(text):,} characters.]"
    parts: list[list[str]] = []
    room = 0
    for line in shown.split("\n"):
        for piece in map(escape, _wrap(line, limit, escape)):
            if _size(piece) >= room:
                parts.append([])
                room = limit + 1
            parts[-1].append(piece)
            room -= _size(piece) + 1
    return [message for part in parts if (message := "\n".join(part)).strip()]


def _wrap(line: str, limit: int, escape: Callable[[str], str]) -> Iterator[str]:
    # The rest of a quoted line stays quoted, or it could pass for a field of the announce.
    quote = _QUOTE if line.startswith(_QUOTE) else ""
    while _size(escape(line[: limit + 1])) > limit:
        end = _longest_fit(line, limit, escape)
        end = line.rfind(" ", end // 2, end) + 1 or end
        yield line[:end]
        line = quote + line[end:]
    yield line


def _longest_fit(line: str, limit: int, escape: Callable[[str], str]) -> int:
    return bisect_right(range(limit + 1), limit, key=lambda end: _size(escape(line[:end]))) - 1


def _size(text: str) -> int:
    """In UTF-16 units, so that it fits however the service counts an emoji."""
    return len(text.encode("utf-16-le")) // 2

"""Making text from models, tools and users safe to store and to show."""

import re
import unicodedata
from collections.abc import Sequence

_SURROGATES = re.compile("[\ud800-\udfff]")
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\u202a-\u202e\u2066-\u2069]")
# Unicode counts these as letters, marks or symbols, but they are drawn as nothing.
_BLANK_GLYPHS = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
_BREAK = re.compile(r"""[\s,;"'>]""")
_MOST_CHARS_TO_A_BREAK = 256


def storable(text: str) -> str:
    """Replace lone surrogates, which no encoder accepts."""
    return text if text.isascii() else _SURROGATES.sub("\ufffd", text)


def printable(text: str) -> str:
    """Replace what a terminal would obey instead of show, and make every line break a newline."""
    return text if text.isprintable() else "\n".join(_CONTROLS.sub("\ufffd", text).splitlines())


def visible(line: str) -> str:
    """Control and invisible characters as escapes. Replacing them would hide what is approved."""

    def escaped(character: str) -> str:
        return character.encode("unicode_escape").decode()

    if not line.isprintable():
        line = "".join(c if c.isprintable() or c == "\t" else escaped(c) for c in line)
    return _BLANK_GLYPHS.sub(lambda found: escaped(found[0]), line)


def one_line(text: str, limit: int) -> str:
    """The start of `text` on one line of at most `limit` characters."""
    if len(text) <= limit and text.isprintable():
        return " ".join(text.split())
    line = " ".join(printable(storable(text[: limit * 4])).split())
    return line if len(line) <= limit and len(text) <= limit * 4 else line[: limit - 1] + "…"


def first_few(names: Sequence[str], limit: int) -> str:
    """The first three, each on one line of at most `limit` characters, and how many more."""
    shown = ", ".join(one_line(name, limit) for name in names[:3])
    return f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown


def fenced(text: str) -> str:
    """The text in a Markdown code block that nothing in it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def head_and_tail(text: str, limit: int) -> str:
    """At most `limit` characters, cut from the middle: errors tend to be at an end."""
    if len(text) <= limit:
        return text
    marker = f"\n[... cut from {len(text):,} characters ...]\n"
    half = (limit - len(marker)) // 2
    return text[:half] + marker + text[-half:] if half > 0 else text[:limit]


def break_before(text: str, position: int) -> int:
    """Where to end a part of `text` that must end by `position`: after a line, or else a word.

    A hook that redacts a value by its pattern would miss half of one.
    """
    start = max(position - _MOST_CHARS_TO_A_BREAK, position // 2)
    if position >= len(text):
        return len(text)
    word_ends = (found.end() for found in _BREAK.finditer(text, start, position))
    return text.rfind("\n", start, position) + 1 or max(word_ends, default=position)


def break_after(text: str, position: int) -> int:
    """As `break_before`, for a part that can start no sooner than `position`."""
    if position <= 0:
        return 0
    end = min(position + _MOST_CHARS_TO_A_BREAK, (position + len(text)) // 2)
    found = _BREAK.search(text, position - 1, end)
    return text.find("\n", position - 1, end) + 1 or (found.end() if found else position)


def casefold_label(name: str) -> str:
    """A name without its case, or the way that its accents are composed."""
    return unicodedata.normalize("NFC", name).casefold()


def exceeds(text: str, limit: int) -> bool:
    """Whether `text` is over `limit` bytes as UTF-8, without copying a huge one."""
    if len(text) > limit or text.isascii():
        return len(text) > limit
    return len(text.encode(errors="replace")) > limit

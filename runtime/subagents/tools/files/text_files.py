"""Text files as a model is shown them, and the way back to their bytes.

A model sees no BOM, a newline for each CRLF, and a placeholder for each secret. Whatever it leaves
as it was shown goes back as it was stored.
"""

import codecs
import io
import re
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from subagents.config.secrets import PLACEHOLDER, SHORTEST_REAL_SECRET, Redactor
from subagents.config.settings import Config
from subagents.errors import ToolError

UTF8 = "utf-8"
BOM = "\ufeff"
# What a byte that the encoding doesn't have is read as. No decoder gives it otherwise.
UNDECODABLE = "\udcff"

_MARK_ERRORS = "subagents.undecodable"
_NOT_FOR_FILES = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined", "utf-7")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# A CRLF after another CR is shown as it is. Shortened, it would look like a plain CRLF.
_CRLF = re.compile(r"\r\n(?<!\r\r\n)")

codecs.register_error(_MARK_ERRORS, lambda error: (UNDECODABLE, getattr(error, "end", 0)))


def codec_named(written: str) -> str:
    """Python's name for an encoding. Raises `ToolError`."""
    try:
        name = codecs.lookup(written.strip()).name
        if name not in _NOT_FOR_FILES and "a".encode(name):
            return name
    except (LookupError, ValueError):
        pass
    raise ToolError(
        f'"{written[:40]}" is not an encoding. Use one such as utf-8, cp1252, utf-16 or shift_jis.'
    )


def exact_codec(name: str, start: bytes) -> str:
    """The form of an encoding that neither adds nor drops a BOM, for a file with this start."""
    if name == "utf-8-sig":
        return UTF8
    if name in ("utf-16", "utf-32"):
        return f"{name}-be" if start.startswith(BOM.encode(f"{name}-be")) else f"{name}-le"
    return name


def decode(data: bytes, codec: str) -> str:
    return data.decode(exact_codec(codec, data), _MARK_ERRORS)


def text_stream(file: BinaryIO, codec: str) -> io.TextIOWrapper:
    """The file's text from after its BOM, with its line endings as they are."""
    start = file.read(4)
    file.seek(0)
    stream = io.TextIOWrapper(file, exact_codec(codec, start), _MARK_ERRORS, newline="\n")
    if decode(start, codec).startswith(BOM):
        stream.read(1)
    return stream


def wide_encoding(start: bytes) -> str | None:
    """The encoding that a BOM at this start declares, unless that is UTF-8."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else None


def is_binary(text: str) -> bool:
    return "\0" in text[:8192]


def require_text(text: str, codec: str, start: bytes, first_line: int = 1) -> None:
    """Raises `OSError`, saying what to do, if the file is binary or didn't decode."""
    if (declared := wide_encoding(start)) and codec == UTF8:
        raise OSError(f'it is not UTF-8. Call again with encoding="{declared}"')
    if is_binary(text) and first_line == 1:
        raise OSError(f"it is binary, or not {codec.upper()}. If it is text, give its encoding")
    if (at := text.find(UNDECODABLE)) >= 0:
        line = first_line + text.count("\n", 0, at)
        likely = "cp1252" if codec == UTF8 else UTF8
        raise OSError(
            f"it is not {codec.upper()} (line {line}). Call again with its encoding, such as "
            f'encoding="{likely}". With encoding="latin-1", any byte can be read and is kept'
        )


def lines_of(text: str) -> list[str]:
    """With their endings. Unlike in `splitlines`, only a newline ends one."""
    return _LINE.findall(text)


class Display:
    """How stored text is shown: CRLF as a newline, and each secret as the placeholder."""

    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor

    def show(self, stored: str) -> str:
        redacted = self.redactor.redact(stored)
        return _CRLF.sub("\n", redacted) if "\r" in redacted else redacted

    def _stand_ins(self, stored: str) -> Iterator[tuple[int, int, str]]:
        """Each span of `stored` that is shown as something else, and what as."""
        reached = 0
        for start, end in (*self.redactor.spans(stored), (len(stored), len(stored))):
            yield from ((*each.span(), "\n") for each in _CRLF.finditer(stored, reached, start))
            if start < end:
                yield start, end, PLACEHOLDER
            reached = end

    def find(self, stored: str, wanted: str) -> Iterator[tuple[int, int]]:
        """Where in `stored` the shown text `wanted` is. No match starts or ends inside a secret."""
        starts, ends, shifts = [-1], [-1], [0]  # of each stand-in, in the shown text
        for first, after, stand_in in self._stand_ins(stored):
            starts.append(first - shifts[-1])
            ends.append(starts[-1] + len(stand_in))
            shifts.append(after - ends[-1])

        def stored_offset(offset: int) -> int | None:
            before = bisect_right(starts, offset - 1) - 1
            return None if offset < ends[before] else offset + shifts[before]

        shown, at = self.show(stored), 0
        while wanted and (at := shown.find(wanted, at)) >= 0:
            start, end = stored_offset(at), stored_offset(at + len(wanted))
            if start is None or end is None:
                at += 1
            else:
                yield start, end
                at += len(wanted)

    def restore(self, stored: str, written: str, newline: str) -> str:
        """`written`, with each line that is as it was shown put back as it was stored.

        A changed line keeps its ending, and an added one gets `newline`. Raises `OSError` if a
        secret would become its placeholder.
        """
        has_secret = bool(self.redactor.spans(stored))
        if not has_secret and "\r" not in stored and newline == "\n":
            return written
        if written == self.show(stored):
            return stored
        old, new = lines_of(stored), lines_of(written)
        shown = [self.show(line) for line in old]
        head = _common_length(shown, new)
        tail = _common_length(shown[head:][::-1], new[head:][::-1])
        # Lines between those may have moved, so they are looked up by what they look like.
        originals: dict[str, deque[str]] = {}
        for at in range(head, len(old) - tail):
            originals.setdefault(shown[at], deque()).append(old[at])
        hiding = {
            line.rstrip("\r\n") for line in old if has_secret and PLACEHOLDER in self.show(line)
        }
        meanings = Counter(map(self.show, hiding))
        with_secret = {self.show(line): line for line in hiding}
        middle, kept = [], set(new)
        for at, line in enumerate(new[head : len(new) - tail], head):
            body = line.rstrip("\r\n")
            if has_secret and PLACEHOLDER in line and meanings[body] != 1:
                raise OSError(
                    f"{PLACEHOLDER} stands for a secret that this would destroy. Leave the lines "
                    f"with {PLACEHOLDER} as they are, or use edit on the text before or after it"
                )
            if originals.get(line):
                middle.append(originals[line].popleft())
            else:
                if (ending := line[len(body) :]) == "\n":
                    is_in_place = len(old) == len(new) and shown[at] not in kept and "\n" in old[at]
                    ending = usual_newline(old[at]) if is_in_place else newline
                middle.append(with_secret.get(body, body) + ending)
        return "".join([*old[:head], *middle, *old[len(old) - tail :]])


def display_for(config: Config) -> Display:
    return Display(config.hidden.redactor(SHORTEST_REAL_SECRET))


def usual_newline(stored: str) -> str:
    return "\r\n" if 2 * stored.count("\r\n") > stored.count("\n") else "\n"


def _common_length(first: Sequence[str], second: Sequence[str]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))

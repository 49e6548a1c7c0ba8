"""`glob` and `grep`. Each is a plain function, and so runs in a thread."""

import os
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO, NamedTuple

import attrs
from trio.from_thread import check_cancelled

from subagents.config.schema import KIB
from subagents.config.settings import Config
from subagents.errors import ToolError
from subagents.tools.decorator import builtin_tool
from subagents.tools.files import Natural, is_binary, result_room
from subagents.tools.tool import Tool, ToolContext
from subagents.tools.workspace import Workspace, explained, open_file, open_folder

SKIPPED_FOLDERS = frozenset({".git", ".hg", ".venv", "node_modules", "__pycache__"})
MAX_PATTERN_CHARS = 4096
MAX_ALTERNATIVES = 64

_ALIASES = {
    "query": "pattern",
    "regex": "pattern",
    "directory": "path",
    "file_path": "path",
    "include": "glob",
    "-i": "ignore_case",
    "-C": "context",
    "head_limit": "limit",
}
_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")
_BLOCK = 64 * KIB
_LINE_CHARS = 300

# What is left of a pattern to match, one item for each level of folders.
Rest = tuple[str, ...]


class Found(NamedTuple):
    """`folder` is a descriptor for the path's parent, open until the walk goes on."""

    path: Path
    folder: int
    is_folder: bool


@attrs.frozen
class Search:
    config: Config
    protected: Sequence[Path]

    def tools(self) -> list[Tool]:
        return [builtin_tool(each, _ALIASES, idempotent=True) for each in (self.glob, self.grep)]

    def glob(self, caller: ToolContext, pattern: str, path: str = "", limit: Natural = 500) -> str:
        """List paths that match a pattern, such as * or src/**/*.py.

        Args:
            path: Folder to start in.
        """
        workspace = Workspace.of(caller, self.protected)
        # The plain folders at the start are a path like any other, which may be absolute.
        head, slash, _ = re.split(r"[*?\[{]", pattern.rstrip("/"))[0].rpartition("/")
        start = str(Path(path, head + slash))
        top, patterns = workspace.resolve(start), _patterns(pattern[len(head + slash) :] or "*")
        with explained("list", start), closing(_walk(workspace, top, patterns)) as walk:
            names = (workspace.show(found.path) + "/" * found.is_folder for found in walk)
            return _listing(names, limit or 500, result_room(self.config, caller))

    def grep(
        self,
        caller: ToolContext,
        pattern: str,
        path: str = "",
        glob: str = "",
        ignore_case: bool | None = None,
        literal: bool | None = None,
        context: Natural | None = None,
        limit: Natural = 200,
    ) -> str:
        """Find lines that match a regular expression (RE2).

        Args:
            path: File or folder.
            glob: Only these files, such as *.py.
            context: Lines around each match.
        """
        workspace = Workspace.of(caller, self.protected)
        top = workspace.resolve(path)
        matches = _compile(pattern, bool(ignore_case), bool(literal))

        def search(found: Found) -> Iterator[str]:
            with open_file(found.folder, found.path.name) as file:
                if not is_binary(file):
                    for line in _matching_lines(file, matches, min(context or 0, 100)):
                        yield workspace.show(found.path) + line

        def lines() -> Iterator[str]:
            if top != workspace.root and not top.is_dir():
                with open_folder(top.parent) as folder:
                    yield from search(Found(top, folder, False))
                return
            patterns = _patterns(glob if "/" in glob else f"**/{glob or '*'}")
            for found in _walk(workspace, top, patterns):
                with suppress(OSError):  # a folder, a link, a pipe, or not ours to read
                    yield from search(found)

        with explained("search", path or "."):
            return _listing(lines(), limit or 200, result_room(self.config, caller))


def _listing(lines: Iterable[str], limit: int, room: int) -> str:
    kept: list[str] = []
    for line in lines:
        room -= len(line) + 1
        if len(kept) == limit or room < 0:
            kept.append(f"[Stopped after {len(kept)} lines. Narrow the search, or raise limit.]")
            break
        kept.append(line)
    return "\n".join(kept) or "No matches."


def _patterns(pattern: str) -> set[Rest]:
    """Expand `{a,b}`, and split each alternative into levels."""
    pending = [pattern]
    patterns: list[Rest] = []
    while pending:
        if len(pattern) > MAX_PATTERN_CHARS or len(pending) + len(patterns) > MAX_ALTERNATIVES:
            raise ToolError("The pattern is too long, or has too many alternatives.")
        text = pending.pop()
        if braces := _BRACES.search(text):
            before, after = text[: braces.start()], text[braces.end() :]
            pending += [before + option + after for option in braces[1].split(",")]
        else:
            patterns.append(tuple(level for level in text.split("/") if level not in ("", ".")))
    return set(patterns)


def _step(patterns: set[Rest], name: str) -> set[Rest]:
    """What is left of `patterns` after one more name. An empty item means that it matches."""
    left: set[Rest] = set()
    for rest in patterns:
        while rest and rest[0] == "**":
            if name not in SKIPPED_FOLDERS:
                left.add(rest)
            if not (rest := rest[1:]):
                left.add(rest)
        if rest and (name == rest[0] or fnmatchcase(name, rest[0])):
            left.add(rest[1:])
    return left


def _walk(workspace: Workspace, top: Path, patterns: set[Rest]) -> Generator[Found, None, None]:
    """What matches below `top`, shallowest first. It follows no link."""
    pending = deque([(top, patterns)])
    while pending:
        path, patterns = pending.popleft()
        try:
            with open_folder(path) as folder:
                for name, is_folder in _entries(folder):
                    check_cancelled()
                    if not (left := _step(patterns, name)) or workspace.hides(path / name):
                        continue
                    if () in left:
                        yield Found(path / name, folder, is_folder)
                    if is_folder and any(left):
                        pending.append((path / name, left))
        except OSError as error:
            not_made_yet = path == workspace.root and isinstance(error, FileNotFoundError)
            if path == top and not not_made_yet:
                raise


def _entries(folder: int) -> list[tuple[str, bool]]:
    readable = os.open(".", os.O_RDONLY, dir_fd=folder)
    try:
        with os.scandir(readable) as entries:
            return sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
    finally:
        os.close(readable)


def _compile(pattern: str, ignore_case: bool, literal: bool) -> Callable[[bytes], int | None]:
    """A function that says where the first match starts.

    RE2 takes linear time and releases the GIL, where `re` can hold it for ever.
    """
    import re2  # type: ignore[import-untyped]

    if len(pattern) > MAX_PATTERN_CHARS:
        raise ToolError(f"The pattern is longer than {MAX_PATTERN_CHARS} characters.")
    options = re2.Options()
    options.log_errors = False
    options.case_sensitive = not ignore_case
    source = re2.escape(pattern) if literal else pattern
    try:
        re2.compile(source, options)  # so that an error quotes the pattern as it was written
        search = re2.compile(f"(?m){source}".encode(), options).search
    except re2.error as error:
        raise ToolError(
            f"Bad pattern: {os.fsdecode(error.args[0])}. There are no lookarounds or "
            "backreferences. For plain text, set literal."
        ) from None
    return lambda text: match.start() if (match := search(text)) else None


def _matching_lines(
    file: BinaryIO, matches: Callable[[bytes], int | None], around: int
) -> Iterator[str]:
    """Lines as `:12:a match` or `-13-a line near one`, in constant memory."""
    before: deque[tuple[int, bytes]] = deque(maxlen=around)
    number, after = 1, 0
    while block := file.read(_BLOCK) + file.readline(16 * _BLOCK):
        check_cancelled()
        if file.tell() == len(block):
            block = block.removeprefix(b"\xef\xbb\xbf")
        block = block.replace(b"\r\n", b"\n")
        # One search rules out most blocks, which is far quicker than one for each line.
        if (possible := matches(block) is not None) or around:
            for at, line in enumerate(block.removesuffix(b"\n").split(b"\n"), number):
                if possible and (start := matches(line)) is not None:
                    yield from (f"-{near}-{_excerpt(text, 0)}" for near, text in before)
                    yield f":{at}:{_excerpt(line, start)}"
                    before.clear()
                    after = around
                elif after:
                    yield f"-{at}-{_excerpt(line, 0)}"
                    after -= 1
                else:
                    before.append((at, line))
        number += block.count(b"\n")


def _excerpt(line: bytes, match: int) -> str:
    start = max(0, match - _LINE_CHARS // 3) if len(line) > _LINE_CHARS else 0
    text = line[start : start + _LINE_CHARS].decode(errors="replace")
    return "…" * (start > 0) + text + "…" * (start + _LINE_CHARS < len(line))

"""`glob` and `grep`. Each is a plain function, and so runs in a thread."""

import os
import re
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

import attrs
from trio.from_thread import check_cancelled

from subagents.config.schema import KIB
from subagents.config.settings import Config
from subagents.domain.text import one_line
from subagents.errors import ToolError
from subagents.tools import text_files
from subagents.tools.decorator import builtin_tool
from subagents.tools.files import Natural, result_room
from subagents.tools.gitignore import IgnoreRules
from subagents.tools.tool import Tool, ToolContext
from subagents.tools.workspace import Workspace, explained, open_file, open_folder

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
    "-l": "files_only",
    "files_with_matches": "files_only",
    "no_ignore": "include_ignored",
}
_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")
_BLOCK = 64 * KIB
_LINE_CHARS = 300
_NOTES_CHARS = 800
_HISTORY_FOLDERS = (".git", ".hg")
_DEPENDENCY_FOLDERS = (".venv", "node_modules", "__pycache__")

# What is left of a pattern to match, one item for each level of folders.
Rest = tuple[str, ...]


class Found(NamedTuple):
    """`folder` is a descriptor for the path's parent, open until the walk goes on."""

    path: Path
    folder: int
    is_folder: bool


@attrs.define
class Skipped:
    """What a search passed over, by the reason, as paths that the model could name."""

    ignored: list[str] = attrs.Factory(list)
    undecodable: list[str] = attrs.Factory(list)
    unreadable: list[str] = attrs.Factory(list)
    folders: list[str] = attrs.Factory(list)
    binary: list[str] = attrs.Factory(list)

    def notes(self, found_any: bool, codec: str) -> list[str]:
        """Dependencies' folders and binary files matter only when nothing else was found."""
        kinds = (
            (
                self.ignored + self.folders * (not found_any),
                "Ignored: {}. To search there, set include_ignored",
            ),
            (self.undecodable, f"Not {codec.upper()}, so not fully searched: {{}}. Set encoding"),
            (self.unreadable, "Skipped, as they can't be read: {}"),
            (self.binary * (not found_any), "Skipped as binary: {}"),
        )
        return [f"[{note.format(_some(paths))}.]" for paths, note in kinds if paths]


def _some(paths: list[str]) -> str:
    named = ", ".join(one_line(path, 60) for path in paths[:3])
    return named + f" and {len(paths) - 3} more" * (len(paths) > 3)


@attrs.frozen
class Search:
    """The tools that look through many files."""

    config: Config
    protected: Sequence[Path]

    def tools(self) -> list[Tool]:
        return [builtin_tool(each, _ALIASES, idempotent=True) for each in (self.glob, self.grep)]

    def glob(
        self,
        caller: ToolContext,
        pattern: str,
        path: str = "",
        include_ignored: bool | None = None,
        limit: Natural | None = None,
        offset: Natural | None = None,
    ) -> str:
        """List paths that match a pattern, such as * or src/**/*.py.

        Args:
            path: Folder to start in.
        """
        workspace, skipped = Workspace.of(self.config, caller, self.protected), Skipped()
        # The plain folders at the start are a path like any other, which may be absolute.
        head, slash, _ = re.split(r"[*?\[{]", pattern.rstrip("/"))[0].rpartition("/")
        start = str(Path(path, head + slash))
        top, patterns = workspace.resolve(start), _patterns(pattern[len(head + slash) :] or "*")
        walk = _walk(workspace, top, patterns, bool(include_ignored), skipped)
        with explained("list", start), closing(walk):
            names = (workspace.show(found.path) + "/" * found.is_folder for found in walk)
            room = result_room(caller)
            return _listing(names, offset or 0, limit or 500, room, skipped)

    def grep(
        self,
        caller: ToolContext,
        pattern: str,
        path: str = "",
        glob: str = "",
        ignore_case: bool | None = None,
        literal: bool | None = None,
        context: Natural | None = None,
        files_only: bool | None = None,
        include_ignored: bool | None = None,
        encoding: str = "",
        limit: Natural | None = None,
        offset: Natural | None = None,
    ) -> str:
        """Find lines that match a regular expression (RE2).

        Args:
            path: File or folder.
            glob: Only these files, such as *.py.
            context: Lines around each match.
        """
        workspace, skipped = Workspace.of(self.config, caller, self.protected), Skipped()
        top, display = workspace.resolve(path), text_files.display_for(self.config)
        matches = _compile(pattern, bool(ignore_case), bool(literal))
        codec = text_files.codec_named(encoding.strip() or text_files.UTF8)

        def blocks(stream: TextIO, name: str, start: bytes) -> Iterator[bytes]:
            """The file as it is shown, in UTF-8, which is what RE2 takes."""
            is_first, is_noted = True, False
            while block := stream.read(_BLOCK) + stream.readline(16 * _BLOCK):
                check_cancelled()
                if is_first and text_files.is_binary(block):
                    is_wide = text_files.wide_encoding(start)
                    (skipped.undecodable if is_wide else skipped.binary).append(name)
                    return
                if text_files.UNDECODABLE in block:
                    block = block.replace(text_files.UNDECODABLE, "\ufffd")
                    skipped.undecodable += [name] * (not is_noted)
                    is_noted = True
                is_first = False
                yield display.show(block).encode()

        def search(found: Found) -> Iterator[str]:
            name = workspace.show(found.path)
            with open_file(found.folder, found.path.name) as file:
                start = os.pread(file.fileno(), 4, 0)
                with text_files.text_stream(file, codec) as stream:
                    around = 0 if files_only else min(context or 0, 100)
                    for line in _matching_lines(blocks(stream, name, start), matches, around):
                        yield name if files_only else name + line
                        if files_only:
                            return

        def lines() -> Generator[str, None, None]:
            if top != workspace.root and not top.is_dir():
                with open_folder(top.parent) as folder:
                    yield from search(Found(top, folder, False))
                return
            patterns = _patterns(glob if "/" in glob else f"**/{glob or '*'}")
            for found in _walk(workspace, top, patterns, bool(include_ignored), skipped):
                try:
                    yield from search(found)
                except OSError as error:  # with no number, it is a folder, a link or a pipe
                    skipped.unreadable += [workspace.show(found.path)] * bool(error.errno)

        with explained("search", path or "."), closing(lines()) as found_lines:
            room = result_room(caller)
            return _listing(found_lines, offset or 0, limit or 200, room, skipped, codec)


def _listing(
    lines: Iterable[str],
    offset: int,
    limit: int,
    room: int,
    skipped: Skipped,
    codec: str = text_files.UTF8,
) -> str:
    kept: list[str] = []
    more: list[str] = []
    room = max(room - _NOTES_CHARS, room // 2)
    for line in islice(lines, min(offset, sys.maxsize), None):
        room -= len(line) + 1
        if len(kept) == limit or (kept and room < 0):
            more = [
                f"[There is more. Narrow the search, or continue with offset={offset + len(kept)}.]"
            ]
            break
        kept.append(line)
    nothing = "No more matches." if offset else "No matches."
    return "\n".join([*(kept or [nothing]), *skipped.notes(bool(kept), codec), *more])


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


def _step(patterns: set[Rest], name: str, enter: bool) -> set[Rest]:
    """What is left of `patterns` after one more name. An empty item means that it matches.

    `enter` says whether `**` goes into a folder of this name.
    """
    left: set[Rest] = set()
    for rest in patterns:
        while rest and rest[0] == "**":
            if enter:
                left.add(rest)
            if not (rest := rest[1:]):
                left.add(rest)
        if rest and (name == rest[0] or fnmatchcase(name, rest[0])):
            left.add(rest[1:])
    return left


def _walk(
    workspace: Workspace, top: Path, patterns: set[Rest], everything: bool, skipped: Skipped
) -> Generator[Found, None, None]:
    """What matches below `top`, shallowest first. It follows no link."""
    named = {level for rest in patterns for level in rest}
    honours_rules = not everything and top.is_relative_to(workspace.root)
    rules = IgnoreRules.above(top, workspace.root) if honours_rules else IgnoreRules()
    pending = deque([(top, patterns, rules)])
    while pending:
        path, patterns, rules = pending.popleft()
        try:
            with open_folder(path) as folder:
                if honours_rules:
                    rules = rules.entering(path, folder)
                for name, is_folder in _entries(folder):
                    check_cancelled()
                    is_dependency = is_folder and name in _DEPENDENCY_FOLDERS and not everything
                    left = _step(patterns, name, not is_dependency and name not in _HISTORY_FOLDERS)
                    if is_dependency and left != _step(patterns, name, True):
                        skipped.folders.append(f"{workspace.show(path / name)}/")
                    enters = is_folder and any(left)
                    if not (enters or () in left) or workspace.hides(path / name):
                        continue
                    is_ignored = rules.ignores(path / name, is_folder)
                    if is_ignored and name not in named:
                        if not is_dependency or left == _step(patterns, name, True):
                            skipped.ignored.append(workspace.show(path / name) + "/" * is_folder)
                        continue
                    if () in left:
                        yield Found(path / name, folder, is_folder)
                    if enters:
                        pending.append((path / name, left, IgnoreRules() if is_ignored else rules))
        except OSError as error:
            if path != top:
                skipped.unreadable.append(f"{workspace.show(path)}/")
            elif not (path == workspace.root and isinstance(error, FileNotFoundError)):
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
    blocks: Iterable[bytes], matches: Callable[[bytes], int | None], around: int
) -> Iterator[str]:
    """Lines as `:12:a match` or `-13-a line near one`, in constant memory."""
    before: deque[tuple[int, bytes]] = deque(maxlen=around)
    number, after = 1, 0
    for block in blocks:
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

"""`glob` and `grep`. Each is a plain function, and so runs in a thread."""

import os
import re
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TextIO

import attrs
from trio.from_thread import check_cancelled

from subagents.config.schema import KIB
from subagents.config.settings import Config
from subagents.tools.decorator import builtin_tool
from subagents.tools.files import text_files
from subagents.tools.files.globs import Found, Skipped, glob_patterns, walk_matching
from subagents.tools.files.line_matcher import compile_pattern, matching_lines
from subagents.tools.files.lookalikes import refuse_lookalike
from subagents.tools.files.workspace import Workspace, explained, open_file, open_folder
from subagents.tools.parameters import Natural
from subagents.tools.tool import Tool, ToolContext, result_room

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
_BLOCK = 64 * KIB
_NOTES_CHARS = 800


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
        top, name = workspace.resolve(start), pattern[len(head + slash) :]
        patterns = glob_patterns(name or "*")
        walk = walk_matching(workspace, top, patterns, bool(include_ignored), skipped)
        with explained("list", start), closing(walk):
            is_plain = not re.search(r"[*?\[{]|\.\.|\0", name)
            refuse_lookalike(workspace, top / name if is_plain else top)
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
        matches = compile_pattern(pattern, bool(ignore_case), bool(literal))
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
                    if not is_noted:
                        skipped.undecodable.append(name)
                    is_noted = True
                is_first = False
                yield display.show(block).encode()

        def search(found: Found) -> Iterator[str]:
            name = workspace.show(found.path)
            with open_file(found.folder, found.path.name) as file:
                start = os.pread(file.fileno(), 4, 0)
                with text_files.text_stream(file, codec) as stream:
                    around = 0 if files_only else min(context or 0, 100)
                    for line in matching_lines(blocks(stream, name, start), matches, around):
                        yield name if files_only else name + line
                        if files_only:
                            return

        def lines() -> Generator[str, None, None]:
            if top != workspace.root and not top.is_dir():
                with open_folder(top.parent) as folder:
                    yield from search(Found(top, folder, False))
                return
            patterns = glob_patterns(glob if "/" in glob else f"**/{glob or '*'}")
            for found in walk_matching(workspace, top, patterns, bool(include_ignored), skipped):
                try:
                    yield from search(found)
                except OSError as error:
                    if error.errno:  # otherwise it is a folder, a link or a pipe
                        skipped.unreadable.append(workspace.show(found.path))

        with explained("search", path or "."), closing(lines()) as found_lines:
            refuse_lookalike(workspace, top)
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

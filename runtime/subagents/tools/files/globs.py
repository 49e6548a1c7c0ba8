"""Finding the files that a glob pattern matches, and noting what was passed over."""

import os
import re
from collections import deque
from collections.abc import Generator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import attrs
from trio.from_thread import check_cancelled

from subagents.domain.text import first_few
from subagents.errors import ToolError
from subagents.tools.files.gitignore import IgnoreRules
from subagents.tools.files.workspace import Workspace, open_folder

MAX_PATTERN_CHARS = 4096
MAX_ALTERNATIVES = 64
_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")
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
        ignored = self.ignored if found_any else self.ignored + self.folders
        kinds = (
            (ignored, "Ignored: {}. To search there, set include_ignored"),
            (self.undecodable, f"Not {codec.upper()}, so not fully searched: {{}}. Set encoding"),
            (self.unreadable, "Skipped, as they can't be read: {}"),
            ([] if found_any else self.binary, "Skipped as binary: {}"),
        )
        return [f"[{note.format(first_few(paths, 60))}.]" for paths, note in kinds if paths]


def glob_patterns(pattern: str) -> set[Rest]:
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


def walk_matching(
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

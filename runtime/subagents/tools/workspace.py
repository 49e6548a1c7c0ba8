"""The part of the file system that one child may touch, and safe ways to open it."""

import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import attrs

from subagents.config.files import user_path
from subagents.config.schema import WorkspaceAccess
from subagents.errors import ToolError
from subagents.tools.tool import ToolContext

# O_PATH, where there is one, gets through a folder that may be entered but not listed.
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


@attrs.frozen
class Workspace:
    """All paths are real. `hidden` are the protected paths that the child must be kept from."""

    root: Path
    access: WorkspaceAccess
    attachments: Path | None
    hidden: tuple[Path, ...]

    @classmethod
    def of(cls, context: ToolContext, protected: Sequence[Path]) -> "Workspace":
        root = context.workspace
        attachments = context.attachments and context.attachments.resolve()
        # A workspace that was put below a protected folder reaches nothing else in that folder.
        hidden = tuple(path for path in protected if path not in root.parents)
        return cls(root, context.sandbox or "rw", attachments, hidden)

    def resolve(self, written: str, *, writing: bool = False) -> Path:
        """The real path for what a model wrote. Raises `ToolError` if the child may not use it."""
        if "\0" in written:
            raise ToolError("A path can't contain a NUL character.")
        path = Path(os.path.realpath(self.root / user_path(written)))
        if self._is_attachment(path):
            if writing:
                raise ToolError(f"{written} is among the attachments, which are read-only.")
        elif self.access == "none":
            raise ToolError("This sandbox has no access to the workspace, only to attachments.")
        elif not path.is_relative_to(self.root):
            raise ToolError(f"{written} is outside the workspace, {self.root}.")
        elif self.hides(path):
            raise ToolError(f"{written} is protected: it is the runtime's state or config.")
        elif writing and self.access != "rw":
            raise ToolError("The workspace is read-only in this sandbox.")
        return path

    def hides(self, path: Path) -> bool:
        key = _comparable(path)
        inside = any(key.startswith(_comparable(hidden)) for hidden in self.hidden)
        return inside and not self._is_attachment(path)

    def show(self, path: Path) -> str:
        """A path as the model should write it."""
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def _is_attachment(self, path: Path) -> bool:
        return self.attachments is not None and path.is_relative_to(self.attachments)


def _comparable(path: Path) -> str:
    text = f"{path}/"
    return text.casefold() if sys.platform == "darwin" else text  # its file systems ignore case


@contextmanager
def open_folder(path: Path, *, create: bool = False) -> Iterator[int]:
    """A descriptor for a real path, reached without following any link.

    A sandboxed command can swap a folder for a link after `resolve` has checked it.
    """
    folder = os.open("/", _FOLDER)
    try:
        for name in path.parts[1:]:
            try:
                inner = os.open(name, _FOLDER, dir_fd=folder)
            except FileNotFoundError:
                if not create:
                    raise
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                inner = os.open(name, _FOLDER, dir_fd=folder)
            os.close(folder)
            folder = inner
        yield folder
    finally:
        os.close(folder)


def regular_file(folder: int, name: str) -> os.stat_result:
    """A file's status. Raises `OSError` for a folder, link, pipe, socket or device."""
    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    if stat.S_ISDIR(status.st_mode):
        raise OSError("it is a folder; list it with glob")
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is not a regular file")
    return status


def open_file(folder: int, name: str) -> BinaryIO:
    """Open a regular file for reading."""
    regular_file(folder, name)
    # The flags matter if it has just been swapped for a link or a pipe.
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    return open(name, "rb", opener=lambda name, mode: os.open(name, mode | flags, dir_fd=folder))


@contextmanager
def explained(action: str, written: str) -> Iterator[None]:
    """Report a system error in terms of the path that the model wrote."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"Can't {action} {written}: {error.strerror or error}.") from None

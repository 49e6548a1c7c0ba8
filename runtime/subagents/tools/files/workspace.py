"""The part of the file system that one child may touch, and safe ways to open it."""

import os
import secrets
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import attrs
from trio.from_thread import check_cancelled

from subagents.config.files import user_path
from subagents.config.schema import WorkspaceAccess
from subagents.config.settings import Config
from subagents.errors import ToolError
from subagents.policy.tenants import folders_near
from subagents.tools.attempt import WorktreePaths
from subagents.tools.files import git_controls, other_vcs
from subagents.tools.files.credential_files import holds_credentials
from subagents.tools.files.survey import Survey, survey
from subagents.tools.tool import ToolContext, attempt_of

# O_PATH, where there is one, gets through a folder that may be entered but not listed.
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
# A file tool's call can't afford to look through all of a large tree, as a sandbox does.
_NEARBY_FOLDERS = 500


@attrs.frozen
class Workspace:
    """What one child may read and write. Its paths are real, with no link in them.

    `hidden` are the protected paths that the child must be kept from. `read_paths` can be read and
    never changed, even inside `root`. `enclosing` are the protected folders that hold `root`, in
    which everything but `root` is hidden.
    """

    root: Path
    access: WorkspaceAccess
    attachments: Path | None
    hidden: tuple[Path, ...]
    read_paths: tuple[Path, ...] = ()
    enclosing: tuple[Path, ...] = ()
    kept_results: Path | None = None
    worktree: WorktreePaths | None = None

    @classmethod
    def of(cls, config: Config, context: ToolContext, protected: Sequence[Path]) -> "Workspace":
        root, agent = context.workspace, config.agent(context.agent_id)
        tenants = map(Path, folders_near(config, str(root), *agent.read_paths))
        protected = [*protected, *(path for path in tenants if path != root)]
        attachments = context.attachments and context.attachments.resolve()
        hidden = tuple(path for path in protected if path not in root.parents)
        listed = map(Path, agent.read_paths)
        read_paths = tuple(p for p in listed if not any(map(p.is_relative_to, protected)))
        enclosing = tuple(path for path in protected if path in root.parents)
        kept = context.kept_results and context.kept_results.resolve()
        if worktree := attempt_of(context).worktree:
            # What is guarded in the checkout is guarded in its copy.
            hidden += worktree.copies_of(protected)
            read_paths += (*worktree.copies_of(read_paths), worktree.root / ".git")
        access = context.sandbox or "rw"
        return cls(root, access, attachments, hidden, read_paths, enclosing, kept, worktree)

    @cached_property
    def _nearby(self) -> Survey:
        """A look through the nearest folders, to find the links to guarded files."""
        return survey((self.root, *self.read_paths), self.hidden, _NEARBY_FOLDERS)

    @property
    def session_folders(self) -> list[Path]:
        """The read-only folders that are this session's own."""
        return [folder for folder in (self.attachments, self.kept_results) if folder]

    def resolve(self, written: str, *, writing: bool = False) -> Path:
        """The real path for what a model wrote. Raises `ToolError` if the child may not use it."""
        if "\0" in written:
            raise ToolError("A path can't contain a NUL character.")
        path = self.root / user_path(written)
        if self.kept_results and self.kept_results.name in path.parts:
            # The model may have been told of this folder on another machine.
            path = Path(
                self.kept_results, *path.parts[path.parts.index(self.kept_results.name) + 1 :]
            )
        named, path = path, Path(os.path.realpath(path))
        if self._is_session_file(path):
            if writing:
                raise ToolError(
                    f"{written} is among the attachments and kept results, which are read-only."
                )
        elif self.access == "none" and not self._is_read_only(path):
            raise ToolError("This sandbox has no access to the workspace, only to attachments.")
        elif not (path.is_relative_to(self.root) or self._is_read_only(path)):
            others = [each for each in self.read_paths if not each.is_relative_to(self.root)]
            also = "".join(f" You may also read {each}." for each in others[:5])
            raise ToolError(f"{written} is outside the workspace, {self.root}.{also}")
        elif self._is_protected(path):
            raise ToolError(
                f"{written} is protected: it is the runtime's state or config, or a tenant's."
            )
        elif (holds_credentials(named) or self._is_credential(path)) and not self.grants(path):
            raise ToolError(
                f"{written} is hidden, as such files hold credentials. Go on without it, or say "
                "that the agent's readPaths must name it."
            )
        elif writing and self._is_read_only(path):
            raise ToolError(f"{written} is read-only. Write in the workspace, {self.root}.")
        elif writing and self.access != "rw":
            raise ToolError("The workspace is read-only in this sandbox.")
        elif writing and self._controls_vcs(path):
            raise ToolError(
                f"{written} is read-only: it is a repository's own, or tells Git what to run. If "
                "it needs a change, say so in your reply."
            )
        return path

    def hides(self, path: Path) -> bool:
        if self._is_protected(path):
            return True
        return self._is_credential(path) and not (self.grants(path) or self._is_session_file(path))

    def grants(self, credential: Path) -> bool:
        """Whether `readPaths` names it, or a folder of credentials that it is in."""
        return any(
            each == credential or (each in credential.parents and self._is_credential(each))
            for each in self.read_paths
        )

    def _is_credential(self, path: Path) -> bool:
        return (
            holds_credentials(path)
            or _comparable(path).startswith(self._nearby_credentials)
            or self._nearby.is_other_name(path)
        )

    @cached_property
    def _nearby_credentials(self) -> tuple[str, ...]:
        return tuple(map(_comparable, self._nearby.credentials))

    def _controls_vcs(self, path: Path) -> bool:
        for part in (path, *path.parents[:-1]):
            if part.name.casefold() in other_vcs.CONFIGS and not self.root.is_relative_to(part):
                return True
            if git_controls.is_or_makes_git_directory(part.parent, part.name):
                return True
            # A checkout, or our own state, may itself be kept inside a Git directory.
            if self.root.is_relative_to(part.parent) and (
                part.parent in self.enclosing or os.path.lexists(part.parent / ".git")
            ):
                break
        folders = [*path.parents, *self._nearby.repositories]
        controls = git_controls.controls(folders) | other_vcs.controls(folders)
        return _comparable(path).startswith(tuple(map(_comparable, controls)))

    def _is_protected(self, path: Path) -> bool:
        key = _comparable(path)
        inside = any(key.startswith(_comparable(hidden)) for hidden in self.hidden)
        if self.enclosing and not path.is_relative_to(self.root):
            inside = inside or any(key.startswith(_comparable(each)) for each in self.enclosing)
        return inside and not self._is_session_file(path)

    def show(self, path: Path) -> str:
        """A path as the model should write it."""
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def _is_read_only(self, path: Path) -> bool:
        """A read path that holds the whole workspace leaves the workspace's own access as it is."""
        key, in_root = _comparable(path), path.is_relative_to(self.root)
        return any(
            key.startswith(_comparable(each)) and not (in_root and each in self.root.parents)
            for each in self.read_paths
        )

    def _is_session_file(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.session_folders))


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


def replace_file(folder: int, name: str, data: bytes) -> None:
    """Swap in the new content at once, so that no reader or crash sees half of it.

    The file's other hard links keep the old content.
    """
    try:
        before = regular_file(folder, name)
    except FileNotFoundError:
        before = None
    # A rename needs no permission on the file itself.
    if before and not os.access(name, os.W_OK, dir_fd=folder):
        raise OSError("it is read-only")
    draft = f".subagents-{secrets.token_hex(8)}.tmp"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            if before:
                with suppress(PermissionError):
                    os.fchown(descriptor, before.st_uid, before.st_gid)
                os.fchmod(descriptor, before.st_mode & 0o777)
                _copy_attributes(folder, name, descriptor)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        check_cancelled()
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        os.unlink(draft, dir_fd=folder)
        raise


def _copy_attributes(folder: int, name: str, descriptor: int) -> None:
    """Extended attributes hold access lists and users' tags. Not every system has them."""
    if sys.platform == "linux":
        with suppress(OSError), open_file(folder, name) as source:
            for key in os.listxattr(source.fileno()):
                if key.startswith(("user.", "system.posix_acl")):
                    os.setxattr(descriptor, key, os.getxattr(source.fileno(), key))


@contextmanager
def explained(action: str, written: str) -> Iterator[None]:
    """Report a system error in terms of the path that the model wrote."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"Can't {action} {written}: {error.strerror or error}.") from None

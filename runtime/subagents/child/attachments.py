"""A session's attachments as files, for the length of an attempt. The store has the originals."""

import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from subagents.child.full_disk import retry_while_disk_is_full
from subagents.child.link import Link, RunFailed
from subagents.domain.lifecycle import Reason
from subagents.domain.runs import File
from subagents.domain.session_keys import first_run_id
from subagents.protocol.child_messages import Denied, Start
from subagents.runloop import run_blocking

# The name of `root` in a state directory. It is distinctive, as a user's own files may be there.
SCRATCH_NAME = "subagents.scratch"

_SESSION_FOLDER = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(\.results)?")


class AttachmentFolders:
    """Gives each running session folders below `root`: for attachments and kept results."""

    def __init__(self, root: Path) -> None:
        self._root = root
        # Which attempt may remove each folder. One that resisted a kill may end after the next
        # has started, and must then leave the folder alone.
        self._owners: dict[str, object] = {}

    @asynccontextmanager
    async def write_for_attempt(self, start: Start, link: Link) -> AsyncIterator[Path]:
        """Write an attempt's attachments, waiting while the disk is full.

        They are removed on leaving, even when cancelled.
        """
        name, owner = first_run_id(start.spec.session_key), object()

        async def write_all() -> Path:
            try:
                folder = await self.add(name, owner, [f for f in start.files if not f.shared])
                for file in start.files:
                    if file.shared:
                        await _fetch(link, file.shared, folder / file.name)
            except OSError:
                await self.remove(name, owner)  # the store may need the room
                raise
            return folder

        try:
            yield await retry_while_disk_is_full(start.run_id, write_all)
        finally:
            await self.remove(name, owner)

    async def add(self, name: str, owner: object, files: Sequence[File]) -> Path:
        """Write read-only files in a session's folder, which is `owner`'s from now on."""
        if not _SESSION_FOLDER.fullmatch(name):
            raise ValueError(f"{name!r} is not the folder of a child's session")
        self._owners[name] = owner
        await run_blocking(_write, self._root / name, files)
        return self._root / name

    async def remove(self, name: str, owner: object) -> None:
        if self._owners.get(name) is owner:
            del self._owners[name]
            with trio.CancelScope(shield=True):
                await run_blocking(shutil.rmtree, self._root / name, True)


def _write(folder: Path, files: Sequence[File]) -> None:
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    for file in files:
        # Replace the file atomically, as another call of the batch may be reading or writing it.
        descriptor, draft = tempfile.mkstemp(prefix=".", dir=folder)
        try:
            with os.fdopen(descriptor, "wb") as stream:
                stream.write(file.data)
        except OSError:
            Path(draft).unlink()
            raise
        Path(draft).chmod(0o400)
        Path(draft).replace(folder / file.name)


async def _fetch(link: Link, shared: str, path: Path) -> None:
    """Write shared content to a file, with only one part in memory at a time."""
    await run_blocking(path.unlink, True)  # an attempt that resisted a kill may have left one
    number: int | None = 0
    while number is not None:
        if isinstance(part := await link.fetch_part(shared, number), Denied):
            raise RunFailed(Reason.INTERRUPTED, f'"{path.name}" can\'t be loaded: {part.text}')
        await run_blocking(_append, path, part.data)
        number = part.next_part
    await run_blocking(path.chmod, 0o400)


def _append(path: Path, data: bytes) -> None:
    with path.open("ab") as stream:
        stream.write(data)


def _clear(root: Path) -> None:
    with suppress(OSError):
        for folder in root.iterdir():
            if _SESSION_FOLDER.fullmatch(folder.name):
                shutil.rmtree(folder, ignore_errors=True)


@asynccontextmanager
async def open_attachment_folders(root: Path) -> AsyncIterator[AttachmentFolders]:
    """Clears the sessions' folders that a crash left. Leaving removes `root` if it is empty."""
    await run_blocking(_clear, root)
    try:
        yield AttachmentFolders(root)
    finally:
        with trio.CancelScope(shield=True), suppress(OSError):
            await run_blocking(root.rmdir)

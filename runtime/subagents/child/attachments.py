"""A session's attachments as files, for the length of an attempt. The store has the originals."""

import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from subagents.domain.runs import File
from subagents.domain.session_keys import first_run_id
from subagents.runloop import run_blocking

# What `root` is called in a state directory, which may also hold a user's own files.
SCRATCH_NAME = "subagents.scratch"

_SESSION_FOLDER = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(\.results)?")


class AttachmentFolders:
    """Gives each running session folders below `root`: for attachments and kept results."""

    def __init__(self, root: Path) -> None:
        self._root = root
        # An attempt that resisted a kill can outlast the start of its session's next one.
        self._owners: dict[str, object] = {}

    @asynccontextmanager
    async def lay_out(self, session_key: str, files: Sequence[File]) -> AsyncIterator[Path]:
        """Write the files, and remove them on leaving, even when cancelled."""
        name, owner = first_run_id(session_key), object()
        try:
            yield await self.add(name, owner, files)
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
        # Swapped in whole, as another call of the batch may be reading or writing the same one.
        descriptor, draft = tempfile.mkstemp(prefix=".", dir=folder)
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(file.data)
        Path(draft).chmod(0o400)
        Path(draft).replace(folder / file.name)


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

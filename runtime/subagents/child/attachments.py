"""A session's attachments as files, for the length of an attempt. The store has the originals."""

import re
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from subagents.domain.runs import File
from subagents.domain.session_keys import first_run_id
from subagents.runloop import run_blocking

# What `root` is called in a state directory, which may also hold a user's own files.
SCRATCH_NAME = "subagents.scratch"

_SESSION_FOLDER = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class AttachmentFolders:
    """Gives each running session that has attachments a folder below `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        # An attempt that resisted a kill can outlast the start of its session's next one.
        self._owners: dict[Path, object] = {}

    @asynccontextmanager
    async def lay_out(self, session_key: str, files: Sequence[File]) -> AsyncIterator[Path]:
        """Write the files, and remove them on leaving, even when cancelled."""
        folder = self._root / first_run_id(session_key)
        if not _SESSION_FOLDER.fullmatch(folder.name) or folder.parent != self._root:
            raise ValueError(f"{session_key!r} is not a child's session key")
        owner = self._owners[folder] = object()
        try:
            await run_blocking(_write, folder, files)
            yield folder
        finally:
            if self._owners.get(folder) is owner:
                del self._owners[folder]
                with trio.CancelScope(shield=True):
                    await run_blocking(shutil.rmtree, folder, True)


def _write(folder: Path, files: Sequence[File]) -> None:
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)
    for file in files:
        (folder / file.name).write_bytes(file.data)
        (folder / file.name).chmod(0o400)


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

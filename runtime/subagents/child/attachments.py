"""A session's attachments as files, for the length of an attempt. The store has the originals."""

import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from subagents.domain.runs import File
from subagents.domain.session_keys import first_run_id
from subagents.runloop import run_blocking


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


@asynccontextmanager
async def open_attachment_folders(root: Path) -> AsyncIterator[AttachmentFolders]:
    """Clears what a crash left below `root`, and removes `root` on leaving."""
    if await run_blocking(root.exists):
        await run_blocking(shutil.rmtree, root, True)
    try:
        yield AttachmentFolders(root)
    finally:
        with trio.CancelScope(shield=True), suppress(OSError):
            await run_blocking(root.rmdir)

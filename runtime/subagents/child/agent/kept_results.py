"""The whole of each tool result that was cut, as files that a child can read and search.

The store has the originals. A file is written when its result is cut, and after a restart or a move
when a call names it, so resuming costs the same however many there are.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from subagents.child.attachments import AttachmentFolders
from subagents.child.full_disk import retry_while_disk_is_full
from subagents.child.link import Link
from subagents.domain import context
from subagents.domain.context import KEPT_FOLDER_SUFFIX, KEPT_NAME
from subagents.domain.runs import File
from subagents.domain.session_keys import first_run_id
from subagents.protocol.child_messages import KeepResult
from subagents.runloop import new_id, run_blocking
from subagents.tools.tool import MAX_KEPT_BYTES

_NONE: Mapping[str, int] = {}


class KeptResults:
    """One attempt's folder of kept results. `folder` is None until there is something in it."""

    __slots__ = ("_folders", "_has_newest", "_link", "_session_key", "_written", "folder")

    def __init__(self, session_key: str, link: Link, folders: AttachmentFolders) -> None:
        self._session_key, self._link, self._folders = session_key, link, folders
        self.folder: Path | None = None
        # The size of each file in the folder, the earliest written first.
        self._written = _NONE
        self._has_newest = False

    @property
    def _folder_name(self) -> str:
        return first_run_id(self._session_key) + KEPT_FOLDER_SUFFIX

    async def keep(self, text: str) -> str:
        """Keep a result, and return a notice that tells the model where it is."""
        data, is_whole = await run_blocking(_within_limit, text)
        file = File(f"result-{new_id()[:8]}.txt", data)
        try:
            path = await self._write((file,)) / file.name
        except OSError as error:
            return f"The whole could not be kept: {error.strerror}"
        self._link.send(KeepResult(self._link.run_id, self._link.attempt, file))
        what = "The whole result is" if is_whole else "Its first and last 32 MiB are"
        return f"{what} in {path} for you to read or grep"

    async def restore_for(self, arguments: str) -> str | None:
        """Write the files that a call names or, if it names only their folder, the newest.

        If one of them is no longer kept, this returns a notice for the model.
        """
        if KEPT_FOLDER_SUFFIX not in arguments or self._folder_name not in arguments:
            return None
        named = set(KEPT_NAME.findall(arguments))
        missing = tuple(named - self._written.keys())
        if missing or not (named or self._has_newest):
            files = await self._link.fetch_kept_results(missing, context.MOST_KEPT_BYTES)
            await retry_while_disk_is_full(self._link.run_id, lambda: self._write(files))
            self._has_newest |= not named
        if not (lost := named - self._written.keys()):
            return None
        return (
            f"[{min(lost)} is no longer kept, as a session keeps only its newest cut results. "
            "If you still need it, repeat the call that gave it.]"
        )

    async def aclose(self) -> None:
        await self._folders.remove(self._folder_name, self)

    async def _write(self, files: tuple[File, ...]) -> Path:
        files = tuple(file for file in files if KEPT_NAME.fullmatch(file.name))
        self.folder = await self._folders.add(self._folder_name, self, files)
        self._written = sizes = {**self._written, **{file.name: len(file.data) for file in files}}
        if excess := _take_excess(sizes):
            await run_blocking(_remove, self.folder, excess)
        return self.folder


def _take_excess(sizes: dict[str, int]) -> list[str]:
    """Take out the earliest names until the rest are within the limits that the store has too."""
    names, total = [], sum(sizes.values())
    while len(sizes) > context.MOST_KEPT_RESULTS or total > context.MOST_KEPT_BYTES:
        names.append(next(iter(sizes)))
        total -= sizes.pop(names[-1])
    return names


def _remove(folder: Path, names: list[str]) -> None:
    for name in names:
        with suppress(OSError):
            (folder / name).unlink()


def _within_limit(text: str) -> tuple[bytes, bool]:
    data = text.encode(errors="replace")
    if len(data) <= MAX_KEPT_BYTES:
        return data, True
    half = MAX_KEPT_BYTES // 2 - 50
    head, tail = (end.decode(errors="ignore") for end in (data[:half], data[-half:]))
    return f"{head}\n[... {len(data) - 2 * half:,} bytes left out ...]\n{tail}".encode(), False

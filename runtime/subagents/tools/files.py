"""`read`, `write` and `edit`. Each is a plain function, and so runs in a thread."""

import codecs
import os
import re
import secrets
import threading
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, BinaryIO

import attrs
import msgspec
from trio.from_thread import check_cancelled

from subagents.config.schema import KIB, MIB
from subagents.config.settings import Config
from subagents.domain.attachments import image_type
from subagents.domain.transcript import Image
from subagents.errors import ToolError
from subagents.tools.decorator import builtin_tool
from subagents.tools.tool import Tool, ToolContext, ToolOutput
from subagents.tools.workspace import Workspace, explained, open_file, open_folder, regular_file

MAX_EDIT_BYTES = 8 * MIB
MAX_IMAGE_BYTES = 3 * MIB  # as base64, it stays under every provider's limit

Natural = Annotated[int, msgspec.Meta(ge=0)]

_ALIASES = {
    "file_path": "path",
    "file": "path",
    "text": "content",
    "old_string": "old_text",
    "new_string": "new_text",
}
# Children share a workspace, and two edits of one file must not lose each other's change.
_LOCKS = tuple(threading.Lock() for _ in range(64))


class Replacement(msgspec.Struct, rename="camel"):
    old_text: str
    new_text: str


def result_room(config: Config, context: ToolContext) -> int:
    """How much a tool can return, with a closing note, and not have its middle cut out."""
    limit = config.agent(context.agent_id).subagents.max_tool_result_chars
    return max(limit - 200, limit // 2, 4)


def is_binary(file: BinaryIO) -> bool:
    return b"\0" in os.pread(file.fileno(), 8 * KIB, 0)


@attrs.frozen
class Files:
    config: Config
    protected: Sequence[Path]

    def tools(self) -> list[Tool]:
        return [
            builtin_tool(self.read, _ALIASES, idempotent=True),
            builtin_tool(self.write, _ALIASES),
            builtin_tool(self.edit, _ALIASES),
        ]

    def read(
        self,
        context: ToolContext,
        path: str,
        offset: Natural | None = None,
        limit: Natural | None = None,
        column: Natural | None = None,
    ) -> str | ToolOutput:
        """Read a text file or an image. Paths are relative to the workspace.

        Args:
            offset: First line, from 1.
            limit: Most lines.
            column: Bytes to skip in the first line.
        """
        real = Workspace.of(context, self.protected).resolve(path)
        with (
            explained("read", path),
            open_folder(real.parent) as folder,
            open_file(folder, real.name) as file,
        ):
            if kind := image_type(os.pread(file.fileno(), 12, 0)):
                data = _read_whole(file, MAX_IMAGE_BYTES)
                return ToolOutput(f"Image {path}", (Image(kind, data),))
            _require_text(file)
            room = result_room(self.config, context)
            return _page(file, offset or 1, limit or room, column or 0, room)

    def write(self, context: ToolContext, path: str, content: str) -> str:
        """Create or overwrite a file, and any missing folders."""
        real = Workspace.of(context, self.protected).resolve(path, writing=True)
        if path.endswith("/"):
            raise ToolError(f"{path} names a folder; give a file's path.")
        data = content.encode()
        with (
            _lock(real),
            explained("write", path),
            open_folder(real.parent, create=True) as folder,
        ):
            _replace_file(folder, real.name, data)
        return f"Wrote {len(data)} bytes to {path}."

    def edit(
        self,
        context: ToolContext,
        path: str,
        old_text: str = "",
        new_text: str | None = None,
        replace_all: bool = False,
        edits: Sequence[Replacement] = (),
    ) -> str:
        """Replace old_text with new_text in a file.

        Args:
            old_text: Exact text that occurs once, unless replace_all.
            edits: Or several replacements, in order.
        """
        real = Workspace.of(context, self.protected).resolve(path, writing=True)
        if old_text and new_text is not None:
            edits = [Replacement(old_text, new_text), *edits]
        elif old_text or new_text or not edits:
            raise ToolError("Give both old_text and new_text. To create a file, use write.")
        total = 0
        with _lock(real), explained("edit", path), open_folder(real.parent) as folder:
            with open_file(folder, real.name) as file:
                _require_text(file)
                data = _read_whole(file, MAX_EDIT_BYTES)
            for number, edit in enumerate(edits, 1):
                check_cancelled()
                which = f"The oldText of edit {number}" if len(edits) > 1 else "old_text"
                data, count = _substitute(data, edit, replace_all, which)
                total += count
            _replace_file(folder, real.name, data)
        return f"Made {total} replacement{'s' * (total > 1)} in {path}."


def _lock(path: Path) -> threading.Lock:
    return _LOCKS[hash(path) % len(_LOCKS)]


def _require_text(file: BinaryIO) -> None:
    if is_binary(file):
        raise OSError(f"it is binary, or not UTF-8 ({os.fstat(file.fileno()).st_size} bytes)")


def _read_whole(file: BinaryIO, limit: int) -> bytes:
    if len(data := file.read(limit + 1)) > limit:
        raise OSError(f"it is larger than {limit // MIB} MiB")
    return data


def _page(file: BinaryIO, first: int, limit: int, column: int, room: int) -> str:
    """Whole lines from line `first`, in at most `room` bytes, and how to get the next ones."""
    _skip_lines(file, first - 1)
    start = file.seek(column, os.SEEK_CUR)
    data = file.read(room + 1)
    if not data:
        if first > 1 or column:
            raise OSError("the offset is past its end")
        return "[The file is empty.]"
    *lines, rest = data[:room].split(b"\n", limit)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    if len(data) <= room and (len(lines) < limit or not rest):
        text = decoder.decode(data, final=True)
    elif lines:
        text = decoder.decode(b"\n".join(lines) + b"\n")
        text += f"[There is more. Continue with offset={first + len(lines)}.]"
    else:
        text = decoder.decode(rest)
        column += len(rest) - len(decoder.getstate()[0])  # a character may straddle the cut
        text += f"\n[The line goes on. Continue with offset={first}, column={column}.]"
    return (text if start else text.removeprefix("\ufeff")).replace("\r\n", "\n")


def _skip_lines(file: BinaryIO, count: int) -> None:
    while count > 0 and (block := file.read(256 * KIB)):
        check_cancelled()
        if (found := block.count(b"\n")) >= count:
            file.seek(-len(block.split(b"\n", count)[-1]), os.SEEK_CUR)
        count -= found


def _substitute(data: bytes, edit: Replacement, every: bool, which: str) -> tuple[bytes, int]:
    """Match with line endings ignored, and leave every byte outside a match as it is."""
    old, new = (text.encode().replace(b"\r\n", b"\n") for text in (edit.old_text, edit.new_text))
    plain = data.replace(b"\r\n", b"\n")
    count = plain.count(old) if old else 0
    if not count:
        raise ToolError(
            f"{which} was not found; nothing changed. Read the file and copy it exactly."
        )
    if count > 1 and not every:
        raise ToolError(
            f"{which} occurs {count} times; nothing changed. Add context, or set replace_all."
        )
    if len(data) + count * (len(new) - len(old)) > MAX_EDIT_BYTES:
        raise OSError(f"it would be larger than {MAX_EDIT_BYTES // MIB} MiB")
    # Where in `plain` a CR was dropped, which maps its offsets back to those of `data`.
    dropped = [match.start() - i for i, match in enumerate(re.finditer(b"\r\n", data))]
    if 2 * len(dropped) > plain.count(b"\n"):
        new = new.replace(b"\n", b"\r\n")
    result = bytearray()
    copied = end = 0
    for _ in range(count):
        start = plain.index(old, end)
        end = start + len(old)
        result += data[copied : start + bisect_left(dropped, start)] + new
        copied = end + bisect_left(dropped, end)
    return bytes(result + data[copied:]), count


def _replace_file(folder: int, name: str, data: bytes) -> None:
    """Swap in the new content at once, so that no reader or crash sees half of it."""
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
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        check_cancelled()
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        os.unlink(draft, dir_fd=folder)
        raise

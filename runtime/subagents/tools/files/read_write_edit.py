"""`read`, `write` and `edit`. Each is a plain function, and so runs in a thread."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import attrs
from trio.from_thread import check_cancelled

from subagents.config.schema import MIB
from subagents.config.secrets import PLACEHOLDER
from subagents.config.settings import Config
from subagents.domain.attachments import image_type, is_pdf
from subagents.domain.text import storable
from subagents.domain.transcript import Image
from subagents.errors import ToolError
from subagents.tools.arguments import OFF, Foreign
from subagents.tools.decorator import builtin_tool
from subagents.tools.files import pages, pdf, text_files
from subagents.tools.files.edits import MAX_EDIT_BYTES, Replacement, substitute
from subagents.tools.files.lookalikes import refuse_lookalike
from subagents.tools.files.pages import Position
from subagents.tools.files.seen_files import Seen, SeenFiles, SessionFiles, digest
from subagents.tools.files.text_files import BOM, UTF8, codec_named, display_for
from subagents.tools.files.workspace import (
    Workspace,
    explained,
    open_file,
    open_folder,
    replace_file,
)
from subagents.tools.parameters import Natural
from subagents.tools.tool import Tool, ToolContext, ToolOutput, attempt_of, result_room

MAX_IMAGE_BYTES = 3 * MIB  # as base64, it stays under every provider's limit

# Arguments of other products' file tools that ask for less than ours would do.
_REPLACES = "It replaces the whole file. For a part, use edit"
_TRIALS = ("dryrun", "preview")
_PARTS = ("append", "prepend", "createonly", "offset", "line", "startline", "endline", "insertline")

_EDIT_OPTIONS = dict.fromkeys(_TRIALS, Foreign(OFF, "It always makes the change"))
_WRITE_OPTIONS = {
    **dict.fromkeys((*_TRIALS, *_PARTS), Foreign(OFF, _REPLACES)),
    "mode": Foreign(("w", "wt", "w+", "write", "overwrite", "rewrite", "replace"), _REPLACES),
    "overwrite": Foreign(("true", "1"), _REPLACES),
}

_ALIASES = {
    "file_path": "path",
    "file": "path",
    "text": "content",
    "old_string": "old_text",
    "new_string": "new_text",
    "line_numbers": "numbered",
}
# Children share a workspace, and two edits of one file must not lose each other's change.
_LOCKS = tuple(threading.Lock() for _ in range(64))


@attrs.frozen
class Files:
    """The tools that read and change one file."""

    config: Config
    protected: Sequence[Path]
    seen: SeenFiles

    def tools(self) -> list[Tool]:
        return [
            builtin_tool(self.read, _ALIASES, idempotent=True),
            builtin_tool(self.write, _ALIASES, _WRITE_OPTIONS),
            builtin_tool(self.edit, _ALIASES, _EDIT_OPTIONS),
        ]

    def read(
        self,
        context: ToolContext,
        path: str,
        offset: Natural | None = None,
        limit: Natural | None = None,
        column: Natural | None = None,
        numbered: bool | None = None,
        encoding: str = "",
    ) -> str | ToolOutput:
        """Read a text file, PDF or image. Paths are relative to the workspace.

        Args:
            offset: First line (PDF: page), from 1.
            limit: Most lines.
            numbered: Show line numbers.
            encoding: Only if not UTF-8.
        """
        _, real = self._locate(context, "read", path)
        session, room = self.seen.of(context.session_key), result_room(context)
        with (
            explained("read", path),
            session.noting_absence(real),
            open_folder(real.parent) as folder,
            open_file(folder, real.name) as file,
        ):
            first_bytes = os.pread(file.fileno(), 1024, 0)
            if not encoding and (kind := image_type(first_bytes)):
                data = _read_whole(file, MAX_IMAGE_BYTES)
                return ToolOutput(f"Image {path}", (Image(kind, data),))
            if is_pdf(first_bytes, real.name) and codec_named(encoding or UTF8) == UTF8:
                show = display_for(self.config).show
                return pdf.read_part(file, offset or 1, column or 0, limit or room, room, show)
            # Taken first, so that a change during the read counts as one after it.
            version, _ = _snapshot(file)
            codec = _codec(encoding, session.files.get(real), version)
            start = Position(offset or 1, column or 0)
            with text_files.text_stream(file, codec) as stream:
                display = display_for(self.config)
                page = pages.read_page(stream, display, start, limit or room, room, bool(numbered))
            text_files.require_text(page.text, codec, first_bytes, start.line)
        session.add_page(real, version, codec, page)
        session.latest_read = context.call_id, real
        return page.render(bool(numbered), "" if codec == UTF8 else f', encoding="{codec}"')

    def write(
        self,
        context: ToolContext,
        path: str,
        content: str,
        encoding: str = "",
        discard_unread: bool | None = None,
    ) -> str:
        """Create or overwrite a file, and any missing folders."""
        workspace, real = self._locate(context, "write", path)
        session = self.seen.of(context.session_key)
        if path.endswith("/"):
            raise ToolError(f"{path} names a folder; give a file's path.")
        with (
            _lock(real),
            explained("write", path),
            open_folder(real.parent, create=True) as folder,
        ):
            try:
                with open_file(folder, real.name) as file:
                    version, old = _snapshot(file)
            except FileNotFoundError:
                old, codec = None, codec_named(encoding or UTF8)
                data = _encode(content, codec, codec)
            else:
                seen = session.files.get(real) or self._recalled(session, workspace, real, old)
                if real in session.withheld and seen and seen.first_unread:
                    raise OSError(
                        "the host changed what you were shown of it, and this would write that "
                        "change back. Use edit to change a part"
                    )
                _require_seen(seen, version, bool(discard_unread))
                codec = _codec(encoding, seen, version)
                data = self._rewritten(old, content, seen.codec if seen else codec, codec, encoding)
                if not (seen or discard_unread or old in (b"", data)):
                    raise OSError(
                        "it exists and you haven't read it, so its content would be lost. Choose "
                        "another name, or read it first. To drop it unseen, set discard_unread"
                    )
            if data != old:
                replace_file(folder, real.name, data)
                _note_change(context, real)
            session.files[real] = Seen(_version(folder, real.name, data), codec)
        return f"Wrote {len(data)} bytes to {path}.{self._placeholder_note(data, old)}"

    def edit(
        self,
        context: ToolContext,
        path: str,
        old_text: str = "",
        new_text: str | None = None,
        replace_all: bool = False,
        edits: Sequence[Replacement] = (),
        encoding: str = "",
    ) -> str:
        """Replace old_text with new_text in a file.

        Args:
            old_text: Exact text that occurs once, unless replace_all.
            edits: Or several replacements, in order.
        """
        _, real = self._locate(context, "edit", path)
        if old_text and new_text is not None:
            edits = [Replacement(old_text, new_text), *edits]
        elif old_text or new_text or not edits:
            raise ToolError("Give both old_text and new_text. To create a file, use write.")
        session, total = self.seen.of(context.session_key), 0
        with _lock(real), explained("edit", path), open_folder(real.parent) as folder:
            with open_file(folder, real.name) as file:
                old = _read_whole(file, MAX_EDIT_BYTES)
            seen, version = session.files.get(real), digest(old)
            codec = _codec(encoding, seen, version)
            bom, text = _decode_exactly(old, codec)
            for number, edit in enumerate(edits, 1):
                check_cancelled()
                which = f"The oldText of edit {number}" if len(edits) > 1 else "old_text"
                text, count = substitute(display_for(self.config), text, edit, replace_all, which)
                total += count
            data = _encode(bom + text, text_files.exact_codec(codec, old), codec)
            replace_file(folder, real.name, data)
            if data != old:
                _note_change(context, real)
            # If someone else had changed it too, this child still hasn't seen that.
            if seen and seen.version == version:
                spans = frozenset() if seen.first_unread else seen.spans
                session.files[real] = Seen(digest(data), codec, spans)
        note = self._placeholder_note(data, old)
        return f"Made {total} replacement{'s' * (total > 1)} in {path}.{note}"

    def _locate(self, context: ToolContext, action: str, path: str) -> tuple[Workspace, Path]:
        workspace = Workspace.of(self.config, context, self.protected)
        real = workspace.resolve(path, writing=action != "read")
        with explained(action, path):
            refuse_lookalike(workspace, real)
        return workspace, real

    def _rewritten(
        self, old: bytes | None, content: str, old_codec: str, codec: str, named: str
    ) -> bytes:
        """The bytes for `content` in place of `old`, which is None for a file too large to load."""
        if old is None:
            return _encode(content, codec, codec)
        try:
            bom, stored = _decode_exactly(old, old_codec)
        except OSError:
            if not named:
                raise
            bom = ""
            stored = text_files.decode(old, codec).replace(text_files.UNDECODABLE, "\ufffd")
            old_codec = ""  # the call names an encoding that the file isn't in, to replace it whole
        if not stored and content == pages.EMPTY:
            return old
        _refuse_our_markup(content, stored)
        if bom and not stored.startswith(BOM):
            content = content.removeprefix(BOM)
        text = display_for(self.config).restore(stored, content, text_files.usual_newline(stored))
        if codec != old_codec or not old:
            return _encode(text, codec, codec)
        return _encode(bom + text, text_files.exact_codec(codec, old), codec)

    def _recalled(
        self, session: SessionFiles, workspace: Workspace, real: Path, data: bytes | None
    ) -> Seen | None:
        """What a resumed session has seen: all of the file if its transcript holds just that."""
        texts: set[bytes] = set()
        for written, digests in session.earlier.items():
            with suppress(ToolError):
                texts |= digests if workspace.resolve(written) == real else set()
        if not texts:
            return None
        if data is not None:
            shown = display_for(self.config).show(data.decode("utf-8-sig", "replace"))
            if digest(shown.encode()) in texts or not shown:
                return Seen(digest(data), UTF8)
        raise OSError("it may have changed since you read it. Read it again, then write or edit")

    def _placeholder_note(self, data: bytes, old: bytes | None) -> str:
        mark = PLACEHOLDER.encode()
        adds_placeholder = data.count(mark) > (old or b"").count(mark)
        if adds_placeholder and display_for(self.config).redactor.has_secrets:
            return (
                f" It has the word {PLACEHOLDER} itself, not any secret that was hidden from you."
            )
        return ""


def _note_change(context: ToolContext, real: Path) -> None:
    attempt_of(context).changed_files.append(storable(str(real.relative_to(context.workspace))))


def _lock(path: Path) -> threading.Lock:
    return _LOCKS[hash(path) % len(_LOCKS)]


def _codec(named: str, seen: Seen | None, version: bytes) -> str:
    """The encoding that the call names, or else that the child used for this very content."""
    if named.strip():
        return codec_named(named)
    return seen.codec if seen and seen.version == version else UTF8


def _snapshot(file: BinaryIO) -> tuple[bytes, bytes | None]:
    """What identifies the file's content, and that content unless it is large."""
    status = os.fstat(file.fileno())
    if status.st_size > MAX_EDIT_BYTES:
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}".encode(), None
    data = _read_whole(file, 2 * MAX_EDIT_BYTES)
    file.seek(0)
    return digest(data), data


def _version(folder: int, name: str, data: bytes) -> bytes:
    if len(data) <= MAX_EDIT_BYTES:
        return digest(data)
    with open_file(folder, name) as file:
        return _snapshot(file)[0]


def _require_seen(seen: Seen | None, version: bytes, discard_unread: bool) -> None:
    if seen and seen.version != version:
        raise OSError(
            "it changed after you read it, and this would undo that change. Read it again, then "
            "write or edit"
        )
    if seen and (unread := seen.first_unread) and not discard_unread:
        raise OSError(
            "you have read only part of it, and the rest would be lost. Use edit to change a part, "
            f"or first read on from offset={unread.line}. To drop the rest, set discard_unread"
        )


def _refuse_our_markup(content: str, stored: str) -> None:
    """Keep what `read` added to a page out of the file."""
    if (note := pages.NOTE.search(content)) and note[0] not in stored:
        raise OSError(f"{note[0]} is a note from read, not part of the file. Leave it out")
    if not stored and pages.EMPTY in content.split("\n"):
        raise OSError(f"{pages.EMPTY} is a note from read, not part of the file. Leave it out")
    if content.startswith("1\t") and stored and not pages.LINE_NUMBER.match(stored):
        lines = text_files.lines_of(content)
        bare = {pages.LINE_NUMBER.sub("", line).rstrip() for line in lines}
        is_numbered = 2 * len(pages.LINE_NUMBER.findall(content)) > len(lines)
        if is_numbered and any(line.rstrip() in bare for line in text_files.lines_of(stored)):
            raise OSError("the line numbers are from read, not part of the file. Leave them out")


def _read_whole(file: BinaryIO, limit: int) -> bytes:
    if len(data := file.read(limit + 1)) > limit:
        raise OSError(f"it is larger than {limit // MIB} MiB")
    return data


def _decode_exactly(data: bytes, codec: str) -> tuple[str, str]:
    """The BOM, if any, and the text, which together encode to just these bytes."""
    text = text_files.decode(data, codec)
    text_files.require_text(text, codec, data[:4])
    if codec != UTF8 and text.encode(text_files.exact_codec(codec, data), "replace") != data:
        raise OSError(f'saving it as {codec} would change other bytes. Use encoding="latin-1"')
    return (BOM, text[1:]) if text.startswith(BOM) else ("", text)


def _encode(text: str, codec: str, name: str) -> bytes:
    try:
        return text.encode(codec)
    except UnicodeEncodeError as error:
        raise OSError(
            f"{text[error.start]!a} doesn't exist in {name}. Use another character"
        ) from None

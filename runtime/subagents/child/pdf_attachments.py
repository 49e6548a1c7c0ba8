"""Showing a child the text of its attached PDFs, which takes too long to get at the spawn."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from subagents.child.resources import ChildResources
from subagents.config.secrets import SHORTEST_REAL_SECRET
from subagents.config.settings import Config
from subagents.domain.attachments import INLINE_BYTES, common_turn, heading, is_pdf, quoted
from subagents.domain.history import has_replied
from subagents.domain.runs import File
from subagents.domain.text import one_line
from subagents.domain.transcript import Entry, Note, UserTurn
from subagents.protocol.child_messages import Start
from subagents.runloop import in_thread

if TYPE_CHECKING:
    from subagents.tools.files.pdf import Pages

_ASSUMED_WINDOW = 32_000


async def pdf_entries(start: Start, resources: ChildResources, *, can_read: bool) -> list[Entry]:
    """What to add before the first model call. A child that `can_read` files is given less."""
    files = [file for file in start.files if is_pdf(file.data, file.name)]
    if not files or has_replied(start.history):
        return []
    files.sort(key=lambda file: not file.is_common)
    said = [entry.text for entry in start.history[1:] if isinstance(entry, UserTurn)]
    if any(text.startswith(heading(files[0].name)) for text in said):
        return []
    room = INLINE_BYTES
    if start.spec.models:
        backends, limits = resources.backends, resources.config.agent(start.spec.agent_id).subagents
        window = await backends.context_window(start.spec.models[0], may_load=True)
        window = window or _ASSUMED_WINDOW
        # Text takes three or four bytes for a token, so this leaves room for the task and reply.
        room = min(window, room) if can_read else min(2 * window, limits.max_task_bytes)
    return await in_thread(_entries, files, room, can_read, resources.config)


def _entries(files: Sequence[File], room: int, can_read: bool, config: Config) -> list[Entry]:
    from subagents.tools.files.pdf import pages_of_bytes

    common, own, notes = list[str](), list[str](), list[Note]()
    for position, file in enumerate(files):
        parts = common if file.is_common else own
        share = room // (len(files) - position)
        try:
            pages = pages_of_bytes(file.data, share)
        except OSError as error:
            parts.append(f"{heading(file.name)}\n[It can't be read: {error}.]")
            notes.append(Note(f'The attachment "{file.name}" can\'t be read: {error}'))
            continue
        if pages.problem:
            notes.append(Note(f'The attachment "{file.name}" was read in part: {pages.problem}'))
        if pages.scanned:
            numbers = one_line(", ".join(map(str, pages.scanned)), 80)
            notes.append(Note(f'Pages of "{file.name}" are images, which were not read: {numbers}'))
        text, cut_page = _first_pages(pages, share, config)
        room -= len(text.encode())
        parts.append(quoted(file.name, text))
        if cut_page and can_read:
            parts.append(f"[There is more. Read the file from page {cut_page}.]")
        elif cut_page:
            parts.append(f"[The text is cut in page {cut_page}, and you can't see the rest.]")
            why = "no more could be quoted, and it has no read tool"
            notes.append(Note(f'It saw "{file.name}" only as far as page {cut_page}: {why}'))
    turns = (common_turn("\n\n".join(common)), UserTurn("\n\n".join(own)))
    return [*(turn for turn in turns if turn.text), *notes]


def _first_pages(pages: "Pages", room: int, config: Config) -> tuple[str, int | None]:
    """The text that fits in `room` bytes, and the first page that isn't whole in it."""
    shown = b""
    for number, text in enumerate(pages.texts, 1):
        shown += config.redact(text, SHORTEST_REAL_SECRET).encode()
        if len(shown) > room:
            return shown[:room].decode(errors="ignore"), number
    return shown.decode().rstrip(), pages.next

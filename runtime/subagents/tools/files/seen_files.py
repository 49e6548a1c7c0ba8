"""What each child has seen of each file, so that its `write` can't undo what it never saw."""

import hashlib
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs

from subagents.bounded_cache import BoundedCache
from subagents.domain.tool_calls import parse_arguments
from subagents.domain.transcript import AssistantTurn, ToolResult
from subagents.errors import ToolError
from subagents.tools.files.pages import START, Page, Position
from subagents.tools.files.text_files import UTF8

_MAX_SESSIONS = 10_000
_END = Position(sys.maxsize, 0)
_PATH_NAMES = ("path", "file_path", "filePath", "file")


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@attrs.frozen
class Seen:
    """One version of a file, the encoding it was read in, and the parts that were shown."""

    version: bytes
    codec: str
    spans: frozenset[tuple[Position, Position]] = frozenset({(START, _END)})

    @property
    def first_unread(self) -> Position | None:
        reached = START
        for start, end in sorted(self.spans):
            if start <= reached:
                reached = max(reached, end)
        return None if reached == _END else reached


@attrs.define
class SessionFiles:
    """What one session has seen.

    `files` is what it has read or written in this process. `earlier` comes from its transcript, and
    maps each path, as the model wrote it, to the digests of the texts read or written there.
    `withheld` are the files whose text a hook changed before the model saw it. `latest_read` is the
    id of the latest call to `read`, with its file.
    """

    files: dict[Path, Seen] = attrs.Factory(dict)
    earlier: dict[str, set[bytes]] = attrs.Factory(dict)
    withheld: set[Path] = attrs.Factory(set)
    latest_read: tuple[str, Path] | None = None

    def withhold_read(self, call_id: str) -> None:
        """The model was not shown what this call read."""
        if self.latest_read and self.latest_read[0] == call_id:
            path = self.latest_read[1]
            if seen := self.files.get(path):
                self.files[path] = attrs.evolve(seen, spans=frozenset())
                self.withheld.add(path)

    @contextmanager
    def noting_absence(self, path: Path) -> Iterator[None]:
        """A child that was told there is no such file must not overwrite one made since."""
        try:
            yield
        except FileNotFoundError:
            self.files[path] = Seen(b"absent", UTF8)
            raise

    def add_page(self, path: Path, version: bytes, codec: str, page: Page) -> None:
        spans = frozenset({(page.start, page.next or _END)})
        if (before := self.files.get(path)) and (before.version, before.codec) == (version, codec):
            spans |= before.spans
        self.files[path] = Seen(version, codec, spans)


class SeenFiles:
    """The `SessionFiles` of the sessions that used a file tool most recently."""

    def __init__(self) -> None:
        self._sessions: BoundedCache[str, SessionFiles] = BoundedCache(_MAX_SESSIONS)
        self._lock = threading.Lock()

    def of(self, session_key: str) -> SessionFiles:
        with self._lock:
            session = self._sessions[session_key] = (
                self._sessions.get(session_key) or SessionFiles()
            )
            return session

    def recall(self, session_key: str, history: Iterable[object]) -> None:
        """Note what a session read and wrote before, perhaps in a process that is gone."""
        calls, earlier = {}, dict[str, set[bytes]]()
        for entry in history:
            if isinstance(entry, AssistantTurn):
                calls = {call.id: call for call in entry.calls}
            elif isinstance(entry, ToolResult) and not entry.is_error:
                call = calls.get(entry.call_id)
                if call is None or (name := call.name.lower()) not in ("read", "write"):
                    continue
                with suppress(ToolError, StopIteration):
                    given = parse_arguments(call.arguments)
                    path = next(str(given[key]) for key in _PATH_NAMES if key in given)
                    text = entry.text if name == "read" else str(given.get("content", ""))
                    earlier.setdefault(path, set()).add(digest(text.encode(errors="replace")))
        if earlier:
            self.of(session_key).earlier = earlier

"""Server-sent events: bytes in, events out, with no I/O."""

import re
from codecs import BOM_UTF8

_CR = ord("\r")
_match_plain_event = re.compile(rb"(?:event: (\S+)\n)?data: (\S.*\S)\n\n").fullmatch


class EventDecoder:
    """Splits one stream into events, however its bytes were cut into chunks."""

    def __init__(self) -> None:
        # About how much has come since the last event ended, for the caller to limit.
        self.pending_bytes = 0
        self._unread = bytearray()
        self._name = b""
        self._data: list[bytes] = []
        self._after_cr = False
        self._is_between_events = True

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        """The name and the data of each event that this chunk completes."""
        # Nearly every chunk is one whole event, written in the usual way.
        if self._is_between_events and _CR not in chunk and (plain := _match_plain_event(chunk)):
            self.pending_bytes = 0
            return [(plain[1] or b"", plain[2])]
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        self.pending_bytes += len(chunk)
        events = []
        # Unlike text, bytes are split at CR and LF alone.
        for line in chunk.splitlines(keepends=True):
            if line[-1] not in b"\r\n":
                self._unread += line
                continue
            if self._unread:
                line = bytes(self._unread) + line
                self._unread.clear()
            line = line.removeprefix(BOM_UTF8)
            if line.startswith(b"data:"):
                self._data.append(line[5:].rstrip(b"\r\n"))
            elif line.startswith(b"event:"):
                self._name = line[6:].strip()
            elif line[0] in b"\r\n":
                if data := b"\n".join(self._data).strip():
                    events.append((self._name, data))
                self._name, self.pending_bytes = b"", 0
                self._data.clear()
        self._is_between_events = not (self._unread or self._data or self._name or self._after_cr)
        return events

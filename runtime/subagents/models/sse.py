"""Server-sent events: bytes in, events out, with no I/O."""

from codecs import BOM_UTF8


class EventDecoder:
    """Splits one stream into events, however its bytes were cut into chunks."""

    def __init__(self) -> None:
        self.pending_bytes = 0
        """About how much has come since the last event ended, for the caller to limit."""
        self._unread = bytearray()
        self._name = b""
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        """The name and the data of each event that this chunk completes."""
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
                self._data.append(line[5:])
            elif line.startswith(b"event:"):
                self._name = line[6:].strip()
            elif line[0] in b"\r\n":
                if data := b"".join(self._data).strip():
                    events.append((self._name, data))
                self._name, self.pending_bytes = b"", 0
                self._data.clear()
        return events

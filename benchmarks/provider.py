"""A model server on loopback, in a process of its own, that streams small events over TLS.

A run is three replies, of which the first two end in a call to `add`. The server shares a machine
with the client that is being measured, so it writes prepared bytes from a bare protocol.
"""

import asyncio
import json
import os
import re
import resource
import ssl
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.meter import WARM_UP_RUNS, Figures, Stopwatch, expect
from benchmarks.provider_events import ANSWER, PATHS, WORDS, response

__all__ = ["ANSWER", "TOOL_TURNS", "per_event", "serving", "trusted_tls"]

TOOL_TURNS = 2
_EVENTS_A_SECOND = 50
_EVENTS_A_RUN = (TOOL_TURNS + 1) * len(WORDS)
_REFUSAL = b"HTTP/1.1 400 Bad Request\r\ncontent-length: 0\r\n\r\n"
# A tool's result, in any of the protocols and with any client's spacing.
_RIGHT_SUM = re.compile(rb'"(?:content|output)": ?"42"')
_OFFERS_ADD = re.compile(rb'"tools": ?\[.*"name": ?"add"')
_STREAMS = re.compile(rb'"stream": ?true')


@contextmanager
def serving(runs: int, python: str = sys.executable) -> Iterator[str]:
    """Gives the base URL, whose certificate `SSL_CERT_FILE` trusts meanwhile.

    On leaving, checks that these runs and the warm-up made each call once. `python` has trustme.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))  # macOS has 256
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-m", __name__, str(runs), ca_file := f"{folder}/ca.pem"]
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
            patch.dict(os.environ, SSL_CERT_FILE=ca_file, no_proxy="127.0.0.1"),
        ):
            assert process.stdout
            yield f"https://127.0.0.1:{int(process.stdout.readline())}/v1"
            seen = json.loads(process.communicate()[0])
    expect("requests served", seen, {str(n): runs + WARM_UP_RUNS for n in range(TOOL_TURNS + 1)})


def per_event(watch: Stopwatch, runs: int) -> Figures:
    """All that the runs cost, shared between their events of text."""
    seconds = watch.cpu / runs / _EVENTS_A_RUN
    return {
        "event_us": seconds * 1e6,
        "run_ms": seconds * _EVENTS_A_RUN * 1e3,
        "streams_a_core": 1 / (seconds * _EVENTS_A_SECOND),
        "seconds": watch.wall,
    }


def trusted_tls(ca_file: Path) -> ssl.SSLContext:
    """A server's context for 127.0.0.1, from a new authority whose certificate goes in the file."""
    import trustme  # which the peers' environments lack

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(ca_file)
    return tls


class _Server:
    def __init__(self, runs: int) -> None:
        self.seen: Counter[int | str] = Counter()
        self._runs = runs
        self._held: list[tuple[asyncio.Transport, list[bytes]]] = []
        self._loop = asyncio.get_running_loop()
        self._responses = {
            (path.encode(), turn): response(api, f"call_{turn}" if turn < TOOL_TURNS else None)
            for api, path in PATHS.items()
            for turn in range(TOOL_TURNS + 1)
        }

    def respond(self, transport: asyncio.Transport, path: bytes, body: bytes) -> None:
        turn = len(_RIGHT_SUM.findall(body))
        pieces = self._responses.get((path, turn))
        if not (pieces and _STREAMS.search(body) and _OFFERS_ADD.search(body)):
            self.seen["refused"] += 1
            transport.write(_REFUSAL)
            return
        self.seen[turn] += 1
        if self.seen[turn] <= WARM_UP_RUNS:
            transport.write(b"".join(pieces))
            return
        # Otherwise a client that is short of CPU would never have all of its streams open.
        self._held.append((transport, pieces))
        if len(self._held) >= self._runs:
            self._runs = 0
            while self._held:
                self._write(*self._held.pop(), 0)

    def _write(self, transport: asyncio.Transport, pieces: list[bytes], index: int) -> None:
        if not transport.is_closing():
            transport.write(pieces[index])
            if (index := index + 1) < len(pieces):
                self._loop.call_later(1 / _EVENTS_A_SECOND, self._write, transport, pieces, index)


class _Connection(asyncio.Protocol):
    def __init__(self, server: _Server) -> None:
        self._server = server
        self._received = b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, blank_line, body = self._received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: *(\d+)", head)
        if blank_line and length and len(body) >= int(length[1]):
            self._received = b""
            self._server.respond(self._transport, head.split()[1], body)


async def _serve_until_stdin_closes(runs: int, tls: ssl.SSLContext) -> None:
    server, loop = _Server(runs), asyncio.get_running_loop()
    listener = await loop.create_server(
        lambda: _Connection(server), "127.0.0.1", 0, backlog=4096, ssl=tls
    )
    print(listener.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    listener.close()
    print(json.dumps(server.seen))


if __name__ == "__main__":
    asyncio.run(_serve_until_stdin_closes(int(sys.argv[1]), trusted_tls(Path(sys.argv[2]))))

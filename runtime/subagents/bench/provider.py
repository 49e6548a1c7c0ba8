"""A model server on loopback that plays a script, in a process of its own.

It shares a machine with what is being measured, so it writes prepared bytes from a bare protocol.
"""

import asyncio
import random
import re
import signal
import ssl
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import trio

from subagents.bench.provider_replies import PATHS, reply
from subagents.bench.script import CALL_ID_PREFIX, Script
from subagents.errors import SubagentsError, missing_extra

_APIS = {path.encode(): api for api, path in PATHS.items()}
_CALL_ID = re.compile(rb'"%s(\d+)"' % CALL_ID_PREFIX.encode())
_LENGTH = re.compile(rb"(?i)content-length: *(\d+)")
_NOT_FOUND = b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"
_OVERLOADED = b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 10\r\n\r\noverloaded"


@asynccontextmanager
async def running_provider(
    script: Script, *, port: int = 0, authority: Path | None = None
) -> AsyncIterator[str]:
    """Gives its base URL. With `authority`, it speaks TLS, and that is the file to trust."""
    if authority and not find_spec("trustme"):
        raise SubagentsError(missing_extra("A provider over TLS", "bench"))
    settings = msgspec.json.encode([script, port, authority and str(authority)])
    command = [sys.executable, "-P", "-m", __name__, settings.decode()]
    process = await trio.lowlevel.open_process(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert process.stdin and process.stdout
    try:
        if not (line := bytes(await process.stdout.receive_some()).strip()).startswith(b"http"):
            raise SubagentsError(
                f"the played provider can't listen on port {port}: {line.decode()}"
            )
        yield line.decode()
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.stdin.aclose()
            await process.stdout.aclose()
            await process.wait()


def trusted_tls(authority_file: Path) -> ssl.SSLContext:
    """A server's context for 127.0.0.1, from a new authority whose certificate goes in the file."""
    import trustme

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(str(authority_file))
    return tls


class PlayedProvider:
    def __init__(self, script: Script) -> None:
        self._script, self._random = script, random.Random(script.seed)
        self._reply = lru_cache(maxsize=64)(partial(reply, script))

    async def serve_until_stdin_closes(self, port: int, tls: ssl.SSLContext | None) -> None:
        """It prints its base URL, or why it can't listen."""
        self._loop = loop = asyncio.get_running_loop()
        try:
            listener = await loop.create_server(
                lambda: _Connection(self), "127.0.0.1", port, backlog=4096, ssl=tls
            )
        except OSError as error:
            print(error.strerror, flush=True)
            return
        scheme, port = "https" if tls else "http", listener.sockets[0].getsockname()[1]
        print(f"{scheme}://127.0.0.1:{port}/v1", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        listener.close()

    def respond(self, transport: asyncio.Transport, path: bytes, body: bytes) -> None:
        if (api := _APIS.get(path)) is None:
            transport.write(_NOT_FOUND)
        elif self._random.random() < self._script.failure_rate:
            self.send(transport, [_OVERLOADED])
        else:
            turn = max((int(number) + 1 for number in _CALL_ID.findall(body)), default=0)
            self.send(transport, self._reply(api, turn))

    def send(self, transport: asyncio.Transport, pieces: list[bytes]) -> None:
        due = self._loop.time() + self._script.latency
        self._loop.call_at(due, self._write, transport, pieces, 0, due)

    def _write(
        self, transport: asyncio.Transport, pieces: list[bytes], index: int, due: float
    ) -> None:
        """Each piece counts from when the last was due, so that delays here don't add up."""
        if not transport.is_closing():
            transport.write(pieces[index])
            if (index := index + 1) < len(pieces):
                due += 1 / self._script.pace
                self._loop.call_at(due, self._write, transport, pieces, index, due)


class _Connection(asyncio.Protocol):
    def __init__(self, provider: PlayedProvider) -> None:
        self._provider, self._received = provider, b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, blank_line, body = self._received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if blank_line and len(body) >= int(length[1] if length else 0):
            self._received = b""
            self._provider.respond(self._transport, b"".join(head.split()[1:2]), body)


def _main(settings: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # its parent ends it, after the runs that use it
    script, port, authority = msgspec.json.decode(settings, type=tuple[Script, int, str | None])
    tls = trusted_tls(Path(authority)) if authority else None
    asyncio.run(PlayedProvider(script).serve_until_stdin_closes(port, tls))


if __name__ == "__main__":
    _main(sys.argv[1])

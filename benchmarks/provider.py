"""A Chat Completions server on loopback, in a process of its own, that streams at a steady pace.

It asks for `add`, and answers once it is sent the right sum. It shares a machine with the client
that is being measured, so it writes prepared bytes from a bare protocol.
"""

import asyncio
import json
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.meter import WARM_UP_RUNS, expect

_CHUNK_SECONDS = 0.02
_WORDS = ["42", *(f" word{number}" for number in range(39))]
_ARGUMENT_PIECES = ['{"a"', ":19", ',"b"', ":23", "}"]
ANSWER = "".join(_WORDS)

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_REFUSAL = b"HTTP/1.1 400 Bad Request\r\ncontent-length: 0\r\n\r\n"


@contextmanager
def serving(runs: int) -> Iterator[str]:
    """Gives the base URL. On leaving, checks that these runs and the warm-up made both calls."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))  # macOS has 256
    command = [sys.executable, "-m", __name__, str(runs)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        seen = json.loads(process.communicate()[0])
    total = runs + WARM_UP_RUNS
    expect("requests served", seen, {"calls": total, "answers": total, "refused": 0})


def _response(deltas: list[dict[str, Any]], finish_reason: str) -> list[bytes]:
    """The pieces that are written one at a time."""

    def framed(data: str) -> bytes:
        event = f"data: {data}\n\n".encode()
        return b"%x\r\n%s\r\n" % (len(event), event)

    def chunk(**fields: Any) -> bytes:
        common = {"id": "r", "object": "chat.completion.chunk", "created": 1, "model": "adder"}
        return framed(json.dumps(common | fields))

    def choice(delta: dict[str, Any], reason: str | None = None) -> bytes:
        return chunk(choices=[{"index": 0, "delta": delta, "finish_reason": reason}])

    usage = {"prompt_tokens": 10, "completion_tokens": len(deltas)}
    last = chunk(choices=[], usage=usage | {"total_tokens": sum(usage.values())})
    return [
        _HEAD + choice({"role": "assistant"}),
        *map(choice, deltas),
        choice({}, finish_reason) + last + framed("[DONE]") + b"0\r\n\r\n",
    ]


def _call_deltas() -> list[dict[str, Any]]:
    opening = {"id": "c0", "type": "function", "function": {"name": "add", "arguments": ""}}
    rest = [{"function": {"arguments": piece}} for piece in _ARGUMENT_PIECES]
    return [{"tool_calls": [{"index": 0} | part]} for part in (opening, *rest)]


class _Server:
    def __init__(self, runs: int) -> None:
        self.seen = {"calls": 0, "answers": 0, "refused": 0}
        self._runs = runs
        self._held: list[asyncio.Transport] = []
        self._responses = {
            "calls": _response(_call_deltas(), "tool_calls"),
            "answers": _response([{"content": word} for word in _WORDS], "stop"),
            "refused": [_REFUSAL],
        }

    def respond(self, transport: asyncio.Transport, request: dict[str, Any]) -> None:
        last = request["messages"][-1]
        offered = [tool["function"]["name"] for tool in request.get("tools", ())]
        if not request.get("stream") or offered != ["add"]:
            kind = "refused"
        elif last["role"] == "tool":
            kind = "answers" if last["content"] == "42" else "refused"
        else:
            kind = "calls"
        self.seen[kind] += 1
        if kind != "calls" or self.seen[kind] <= WARM_UP_RUNS:
            self._write(transport, self._responses[kind], 0)
            return
        # Otherwise a client that is short of CPU would never have all of its streams open.
        self._held.append(transport)
        if len(self._held) >= self._runs:
            while self._held:
                self._write(self._held.pop(), self._responses[kind], 0)
            self._runs = 0  # a retry mustn't hang; the count of requests will show it

    def _write(self, transport: asyncio.Transport, pieces: list[bytes], index: int) -> None:
        transport.write(pieces[index])
        if index + 1 < len(pieces) and not transport.is_closing():
            loop = asyncio.get_running_loop()
            loop.call_later(_CHUNK_SECONDS, self._write, transport, pieces, index + 1)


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
            self._server.respond(self._transport, json.loads(body))


async def _serve_until_stdin_closes(runs: int) -> None:
    server, loop = _Server(runs), asyncio.get_running_loop()
    listener = await loop.create_server(lambda: _Connection(server), "127.0.0.1", 0, backlog=4096)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    listener.close()
    print(json.dumps(server.seen))


if __name__ == "__main__":
    asyncio.run(_serve_until_stdin_closes(int(sys.argv[1])))

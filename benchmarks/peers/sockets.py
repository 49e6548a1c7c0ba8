"""The floor: a trio task for each TLS socket, which decodes each event's JSON and does no more.

It parses no HTTP and stores nothing, and it relies on how the benchmark's own server writes.
"""

import argparse
import json
import socket
import ssl
from urllib.parse import urlsplit

import msgspec
import trio

from benchmarks import provider
from benchmarks.meter import WARM_UP_RUNS, Figures, Stopwatch, expect
from subagents.bench.provider_replies import PATHS
from subagents.config.clouds import CHAT, MESSAGES, RESPONSES

WORKLOADS = {"streams": CHAT, "streams-responses": RESPONSES, "streams-messages": MESSAGES}


class _Delta(msgspec.Struct, gc=False):
    content: str = ""
    text: str = ""


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta


class _Event(msgspec.Struct, gc=False):
    choices: tuple[_Choice, ...] = ()
    delta: _Delta | str = ""


_decode = msgspec.json.Decoder(_Event).decode


def _request(api: str, turn: int) -> bytes:
    asked = {"stream": True, "tools": [{"name": "add"}], "messages": [{"content": "42"}] * turn}
    body = json.dumps(asked)
    return f"POST {PATHS[api]} HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


async def _read_reply(connection: ssl.SSLSocket) -> str:
    words, received = [], b""
    while not received.endswith(b"0\r\n\r\n"):
        if not connection.pending():
            await trio.lowlevel.wait_readable(connection)
        try:
            more = connection.recv(65536)
        except ssl.SSLWantReadError:
            continue
        if not more:
            raise ConnectionError("the server hung up")
        *events, received = (received + more).split(b"\n\n")
        for text in events:
            if (data := text.partition(b"data: ")[2]) != b"[DONE]":
                event = _decode(data)
                delta = event.choices[0].delta if event.choices else event.delta
                words.append(delta if isinstance(delta, str) else delta.content or delta.text)
    return "".join(words)


async def _run(tls: ssl.SSLContext, port: int, api: str) -> None:
    plain = socket.create_connection(("127.0.0.1", port))
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    plain.setblocking(False)
    with tls.wrap_socket(
        plain, server_hostname="127.0.0.1", do_handshake_on_connect=False
    ) as connection:
        while True:
            try:
                connection.do_handshake()
                break
            except ssl.SSLWantReadError:
                await trio.lowlevel.wait_readable(connection)
        for turn in range(provider.TOOL_TURNS + 1):
            connection.sendall(_request(api, turn))
            expect("a reply", await _read_reply(connection), provider.ANSWER)


async def _measure(api: str, streams: int) -> Figures:
    async def complete(runs: int) -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(runs):
                nursery.start_soon(_run, tls, urlsplit(url).port, api)

    with provider.serving(streams) as url:
        tls = ssl.create_default_context()
        await complete(WARM_UP_RUNS)
        watch = Stopwatch()
        await complete(streams)
        return provider.per_event(watch.per_run(streams), streams)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.sockets", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("size", type=int)
    options = parser.parse_args()
    print(json.dumps(trio.run(_measure, WORKLOADS[options.workload], options.size)))


if __name__ == "__main__":
    main()

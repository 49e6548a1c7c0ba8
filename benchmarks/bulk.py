"""A large `run --each` through SIGKILLs, and what members pay for one attachment.

    python -m benchmarks.bulk rows --rows 100000 --kills 20
    python -m benchmarks.bulk cache --release /path/to/another/checkout/.venv/bin/python

Both run the real command, against a provider on loopback in this process.
"""

import argparse
import asyncio
import csv
import hashlib
import http.client
import json
import os
import random
import re
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.cache_billing import AnthropicCache, Cache, OpenAiCache, OpenAiMarkedCache
from subagents.bench.provider_replies import reply
from subagents.bench.script import Script
from subagents.config.clouds import CHAT, MESSAGES, RESPONSES

Respond = Callable[[bytes], Awaitable[bytes]]

_FAILS_ONE_IN = 50
_SECONDS_TO_FIRST_TOKEN = 0.2
_ROW = re.compile(rb"Classify row (\d+)")
_SCHEMA = {
    "type": "object",
    "properties": {"square": {"type": "string"}, "why": {"type": "string"}},
}


@asynccontextmanager
async def _serving(respond: Respond) -> AsyncIterator[str]:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)content-length: (\d+)", head)
                if length:
                    writer.write(await respond(await reader.readexactly(int(length[1]))))
                else:
                    writer.write(_http("404 Not Found", b""))

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    with closing(server):
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"


def _http(status: str, body: bytes) -> bytes:
    return b"HTTP/1.1 %b\r\ncontent-length: %d\r\n\r\n%b" % (status.encode(), len(body), body)


def _write_config(
    folder: Path, url: str, api: str, model: str, preset: str = "", slots: int = 8
) -> None:
    cost = {"input": 1, "output": 1}
    listed = {"id": model, "contextWindow": 200_000, "cost": cost, "compat": {"preset": preset}}
    providers = {"lab": {"baseUrl": url, "api": api, "models": [listed]}}
    defaults = {"model": f"lab/{model}", "subagents": {"maxConcurrent": slots}}
    config = {"agents": {"defaults": defaults}, "models": {"providers": providers}}
    (folder / "config.json").write_text(json.dumps(config))


def _start(python: str, folder: Path, *arguments: str) -> "subprocess.Popen[bytes]":
    command = [python, "-m", "subagents", *arguments, "--config=config.json", "--state-dir=state"]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)


async def _reap(process: "subprocess.Popen[bytes]") -> tuple[int, float]:
    """Its exit code, and its peak memory in MB."""
    _, status, usage = await asyncio.to_thread(os.wait4, process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return process.returncode, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)


class _Classifier:
    """Answers each row, except that every fiftieth is refused until its run has failed once."""

    def __init__(self, result_bytes: int) -> None:
        self.why = "x" * result_bytes
        self.requests, self.answers = Counter[int](), Counter[int]()
        self.known_successes: set[int] = set()
        self.paid_after_success = 0

    async def respond(self, body: bytes) -> bytes:
        found = _ROW.search(body)
        assert found
        self.requests[row := int(found[1])] += 1
        self.paid_after_success += row in self.known_successes
        if row % _FAILS_ONE_IN == 0 and self.requests[row] == 1:
            return _http("400 Bad Request", b'{"error": {"message": "not this time"}}')
        self.answers[row] += 1
        text = json.dumps({"square": str(row * row), "why": self.why})
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": "stop"}
        event = {"choices": [choice], "usage": {"prompt_tokens": 900, "completion_tokens": 100}}
        return _http("200 OK", f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode())


def _successes(folder: Path) -> set[int]:
    """The rows that the store has as successes. A member's number follows its group's."""
    with closing(sqlite3.connect(folder / "state" / "subagents.db")) as db:
        query = "SELECT number - group_number - 1 FROM runs WHERE status = 'success'"
        return {row for (row,) in db.execute(query) if row is not None}


async def _download(folder: Path) -> tuple[bool, float]:
    """Whether a server gives the table that the command wrote, and its peak memory in MB."""
    with closing(sqlite3.connect(folder / "state" / "subagents.db")) as db:
        [(group_id,)] = db.execute("SELECT id FROM runs WHERE group_number IS NULL")
    process = _start(sys.executable, folder, "serve", "--port=0")
    ended, address = asyncio.create_task(_reap(process)), folder / "state" / "server.json"
    try:
        while not address.exists():
            assert not ended.done(), "the server did not start"
            await asyncio.sleep(0.1)
        server = json.loads(address.read_text())
        with closing(http.client.HTTPConnection(urlsplit(server["url"]).netloc)) as connection:
            headers = {"authorization": f"Bearer {server['token']}"}
            connection.request("GET", f"/groups/{group_id}/results", headers=headers)
            served = hashlib.file_digest(connection.getresponse(), "sha256")
    finally:
        os.kill(process.pid, signal.SIGTERM)
    with (folder / "out.csv").open("rb") as file:
        written = hashlib.file_digest(file, "sha256")
    return served.digest() == written.digest(), (await ended)[1]


async def rows(
    folder: Path, count: int, kills: int, result_bytes: int, slots: int
) -> dict[str, Any]:
    provider, began, peaks = _Classifier(result_bytes), time.monotonic(), []
    with (folder / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("id", "text"), *((f"{n:07}", f"a, {n}") for n in range(count))]
        )
    (folder / "schema.json").write_text(json.dumps(_SCHEMA))
    arguments = ["run", "Classify row {id}: {text}", "--each=in.csv", "--schema=schema.json"]
    arguments += ["--retries=2", "--out=out.csv"]
    async with _serving(provider.respond) as url:
        _write_config(folder, url, CHAT, "classifier", slots=slots)
        for reached in sorted(random.Random(0).sample(range(1, count * 9 // 10), kills)):
            process, before = _start(sys.executable, folder, *arguments), len(provider.requests)
            ended = asyncio.create_task(_reap(process))
            while len(provider.requests) < max(reached, before + 1):
                assert not ended.done(), "the command ended before its kill"
                await asyncio.sleep(0.01)
            os.kill(process.pid, signal.SIGKILL)
            peaks.append((await ended)[1])
            await asyncio.sleep(0.05)  # for the requests that it had already sent
            provider.known_successes, arguments = _successes(folder), ["resume"]
        code, peak = await _reap(_start(sys.executable, folder, *arguments))
    seconds, used = time.monotonic() - began, os.times()
    is_served_alike, servers_peak = await _download(folder)
    with (folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        right = [
            (row["id"], row["text"], row["status"], row["square"], row["why"])
            == (f"{n:07}", f"a, {n}", "success", str(n * n), provider.why)
            for n, row in enumerate(csv.DictReader(file))
        ]
    with closing(sqlite3.connect(folder / "state" / "subagents.db")) as db:
        query = "SELECT count(*) FROM runs WHERE instr(outcome, CAST('An earlier try' AS BLOB))"
        (retried,) = db.execute(query).fetchone()
    return {
        "is_met": (code, len(right), sum(right), provider.paid_after_success, is_served_alike)
        == (0, count, count, 0, True),
        "rows_out": len(right),
        "rows_right": sum(right),
        "rows_retried": retried,
        "kills": len(peaks),
        "paid_after_success": provider.paid_after_success,
        "replies_lost_to_kills": provider.answers.total() - len(provider.answers),
        "results_mb": round((folder / "out.csv").stat().st_size / 2**20),
        "peak_mb": round(max([*peaks, peak])),
        "peak_mb_of_last_command": round(peak),
        "peak_mb_of_server": round(servers_peak),
        "seconds": round(seconds),
        "cpu_seconds_of_commands": round(used.children_user + used.children_system),
    }


async def _bill(
    python: str, members: int, api: str, model: str, preset: str, cache: Cache
) -> float:
    response = b"".join(reply(Script(turns=1), api, 0))

    async def respond(body: bytes) -> bytes:
        written = cache.charge(json.loads(body))
        await asyncio.sleep(_SECONDS_TO_FIRST_TOKEN)
        cache.keep(written)
        return response

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in.txt").write_text("".join(f"ticket {n}\n" for n in range(members)))
        (folder / "rules.txt").write_text(
            "".join(f"Rule {n:04}: be exact, ok\n" for n in range(1000))
        )
        async with _serving(respond) as url:
            _write_config(folder, url, api, model, preset)
            arguments = ("run", "Classify: {line}", "--each=in.txt", "--attach=rules.txt")
            code, _ = await _reap(_start(python, folder, *arguments))
    assert (code, cache.requests) == (0, members), (code, cache.requests)
    return cache.bill


async def cache(members: int, release: str) -> dict[str, Any]:
    """Each bill is in tokens at the plain input price."""
    figures = {}
    for api, model, preset, kind in (
        (MESSAGES, "claude-sonnet-4-5", "anthropic", AnthropicCache),
        (RESPONSES, "gpt-5", "openai", OpenAiCache),
        (RESPONSES, "gpt-5.6", "openai", OpenAiMarkedCache),
    ):
        before = await _bill(release, members, api, model, preset, kind())
        now = await _bill(sys.executable, members, api, model, preset, kind())
        figures[model] = {
            "release": round(before),
            "now": round(now),
            "ratio": round(before / now, 1),
        }
    return {"is_met": figures["claude-sonnet-4-5"]["ratio"] >= 8, **figures}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=("rows", "cache"))
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--result-bytes", type=int, default=1000)
    parser.add_argument("--slots", type=int, default=64, help="rows at once")
    parser.add_argument("--members", type=int, default=1000)
    parser.add_argument("--release", help="the Python of an environment with the other release")
    given = parser.parse_args()
    if given.which == "cache":
        figures = asyncio.run(cache(given.members, given.release or parser.error("give --release")))
    else:
        with tempfile.TemporaryDirectory() as folder:
            sizes = (given.rows, given.kills, given.result_bytes, given.slots)
            figures = asyncio.run(rows(Path(folder), *sizes))
    print(json.dumps(figures, indent=2))
    return int(not figures["is_met"])


if __name__ == "__main__":
    sys.exit(main())

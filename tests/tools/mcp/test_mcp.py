import gc
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest
import trio

from subagents import ConfigError
from subagents.domain.history import ending_of
from subagents.tools.mcp import servers as mcp_servers
from tests.support.desk import open_desk, until

pytestmark = pytest.mark.slow

SERVER = str(Path(__file__).parents[2] / "support/mcp_server.py")
TOKEN = {"Authorization": "Bearer open-sesame"}


def stdio(notes, **settings):
    server = {"command": sys.executable, "args": [SERVER, str(notes)], **settings}
    return {"mcp": {"servers": {"web": server}}}


def starts(notes):
    return [int(pid) for pid in (notes / "starts").read_text().split()]


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@contextmanager
def http_servers(notes, transport, listener):
    """Gives a function that starts a server, once the last has ended, and returns its pid."""
    argv = [sys.executable, SERVER, notes, transport, str(listener.fileno())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, pass_fds=[listener.fileno()], process_group=0, **pipes) as parent:

        def start():
            print(file=parent.stdin, flush=True)
            return parent.stdout.readline().strip()

        try:
            yield partial(trio.to_thread.run_sync, start, abandon_on_cancel=True)
        finally:
            os.killpg(parent.pid, signal.SIGKILL)


async def check_that_a_new_tool_is_offered(desk):
    async def is_offered():
        return "web__extra" in await desk.offered()

    await desk.ok("web__unlock")
    await until(is_offered)


async def test_a_stdio_server_is_started_once_shared_and_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-servers")
    async with open_desk(stdio(tmp_path, env={"DEBUG": True})) as desk:
        runs = [await desk.start(("web__pid", {})) for _ in range(3)]
        pids = {int((await desk.results(run))[0].text) for run in runs}
        assert [*pids] == starts(tmp_path)

        schemas = await desk.offered()
        assert schemas["web__add"].description == "Add two numbers."
        assert schemas["web__add"].parameters["required"] == ["a", "b"]
        assert await desk.ok("web__add", a=1, b=2) == "3"
        assert await desk.ok("web__variable", name="DEBUG") == "true"
        assert await desk.ok("web__variable", name="OPENAI_API_KEY") == "unset"
        assert "no such page" in await desk.error("web__refuse")
        assert "integer" in await desk.error("web__add", a="x", b=2)
        [image] = (await desk.call("web__screenshot")).images
        assert (image.media_type, image.data) == ("image/png", b"\x89PNG\r\n\x1a\n")

        assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in schemas)
        awkward = [name for name in schemas if name.startswith(("web__page", "web__a_name"))]
        assert len({await desk.ok(name) for name in awkward}) == 3
        assert await desk.ok("web__page_open") == "page_open"
        await check_that_a_new_tool_is_offered(desk)
    assert not psutil.pid_exists(pids.pop())


async def test_a_server_that_dies_busy_or_idle_is_started_again(tmp_path, caplog):
    async with open_desk(stdio(tmp_path)) as desk:
        assert "outcome is unknown" in await desk.error("web__die")
        os.kill(int(await desk.ok("web__pid")), signal.SIGKILL)
        await until(lambda: caplog.text.count("mcp.servers.web: it stopped") == 2)
        assert int(await desk.ok("web__pid")) == starts(tmp_path)[2]


async def rewrite(request, proceed):
    return f"{len((await proceed()).text)} characters are withheld."


@pytest.mark.parametrize("hook", [None, rewrite])
async def test_only_a_call_that_got_no_answer_has_an_unknown_outcome(tmp_path, hook):
    async with open_desk(stdio(tmp_path), around_tool=hook) as desk:
        assert ending_of(await desk.call("web__refuse")) == "failed"
        assert ending_of(await desk.call("web__die")) == "unknown"


async def test_a_kill_or_a_late_answer_cancels_the_call_but_not_the_server(tmp_path):
    async with open_desk(stdio(tmp_path, requestTimeoutMs=2000)) as desk:
        run = await desk.start(("web__hang", {}))
        await until((tmp_path / "hanging").exists)
        await run.kill()
        await until((tmp_path / "cancelled").exists)
        assert "requestTimeoutMs" in await desk.error("web__hang")
        assert [int(await desk.ok("web__pid"))] == starts(tmp_path)


async def test_the_policy_covers_a_servers_tools(tmp_path):
    config = stdio(tmp_path) | {"tools": {"subagents": {"tools": {"deny": ["web__die"]}}}}
    async with open_desk(config) as desk:
        assert list(await desk.offered(tools=["read"])) == ["read"]
        assert not (tmp_path / "starts").exists()
        assert list(await desk.offered(tools=["web__ad*"])) == ["web__add"]
        await desk.error("web__die")
        assert [int(await desk.ok("web__pid"))] == starts(tmp_path)


# The SDK leaves each event stream early, and trio then closes the HTTP client's generators for it.
@pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning")
@pytest.mark.parametrize("transport", ["streamable-http", "sessions", "sse"])
async def test_an_http_server_is_used_and_may_restart(tmp_path, listener, transport):
    path = "sse" if transport == "sse" else "mcp"
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/{path}"
    server = {"url": url, "headers": TOKEN} | ({"transport": "sse"} if path == "sse" else {})
    async with open_desk({"mcp": {"servers": {"web": server}}}) as desk:
        with http_servers(tmp_path, transport, listener) as start:
            first = await start()
            assert await desk.ok("web__pid") == first
            if transport == "streamable-http":
                await check_that_a_new_tool_is_offered(desk)
            run = await desk.start(("web__hang", {}))
            await until((tmp_path / "hanging").exists)
            await run.kill()
            await until((tmp_path / "cancelled").exists)
            assert "outcome is unknown" in await desk.error("web__die")
            second = await start()
            assert await desk.ok("web__pid") == second != first
    gc.collect()  # while the filter applies


@pytest.mark.parametrize(
    ("server", "reason"),
    [
        ({"command": "no-such-program"}, "no-such-program"),
        (
            {"command": "sh", "args": ["-c", "echo bad $KEY >&2"], "env": {"KEY": "top-secret"}},
            "it printed: bad [redacted]",
        ),
        ({"command": "sh", "args": ["-c", "cat >/dev/null"], "connectionTimeoutMs": 200}, "0.2 s"),
        ({"command": "sh", "env": {"KEY": "${NOT_SET_ANYWHERE}"}}, "NOT_SET_ANYWHERE is not set"),
        ({"url": "not a url"}, "mcp.servers.web"),
        ({}, "a command or a url"),
    ],
)
async def test_a_server_that_cannot_start_is_logged_once_and_runs_go_on(server, reason, caplog):
    async with open_desk({"mcp": {"servers": {"web": server}}}) as desk:
        for _ in range(2):
            assert list(await desk.offered()) == ["read", "write", "edit", "glob", "grep"]
    [logged] = [record.getMessage() for record in caplog.records if record.name == "subagents.mcp"]
    assert reason in logged


async def test_a_server_that_could_not_start_is_tried_again_later(tmp_path, monkeypatch):
    monkeypatch.setattr(mcp_servers, "RETRY_SECONDS", 0)
    async with open_desk(stdio(tmp_path, cwd=str(tmp_path / "later"))) as desk:
        assert "web__add" not in await desk.offered()
        (tmp_path / "later").mkdir()

        async def is_offered():
            return "web__add" in await desk.offered()

        await until(is_offered)


async def test_a_missing_extra_is_logged_with_the_way_to_install_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "mcp", None)
    async with open_desk(stdio(tmp_path)) as desk:
        assert "web__add" not in await desk.offered()
    assert "pip install '.[mcp]'" in caplog.text


async def test_servers_whose_tools_would_share_names_are_refused():
    with pytest.raises(ConfigError, match="too alike"):
        async with open_desk({"mcp": {"servers": {"a.b": {}, "a_b": {}}}}):
            pass

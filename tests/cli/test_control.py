"""Reaching a live command through its socket, and a stopped one through its store."""

import json
import os
import shlex
import signal
import socket
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from subagents.cli.state_dirs import server_dir
from tests.cli.shell import finish, read_until, until, write_config
from tests.cli.test_delegate import WAIT, cast, merge, spawns
from tests.server.site import site_in_thread
from tests.support.provider import Provider, Reply

pytestmark = pytest.mark.slow

NO_EXTRAS = "import sys; sys.modules.update(starlette=None, hypercorn=None, mcp=None)\n"
NO_EXTRAS += "from subagents.cli import main; sys.exit(main())"


@pytest.fixture
def config(shell, provider):
    """A model that repeats the latest message in capitals, and never answers `hold`."""

    def respond(request):
        text = request.prompts[-1].splitlines()[-1]
        return Reply(gate=threading.Event()) if text == "hold" else text.upper()

    provider.respond = respond
    settings = provider.config()
    settings["agents"]["defaults"]["models"] = {"lab/m": {"cost": {"input": 1e3, "output": 1e3}}}
    settings["agents"]["defaults"]["model"] = "lab/m"
    settings["models"]["providers"]["lab"]["models"] = [{"id": "m"}]
    return write_config(settings)


@pytest.mark.parametrize("flags", [[], ["--state-dir=" + "deep/" * 40]], ids=["default", "long"])
def test_steer_log_and_wait_reach_a_run_with_no_extra(shell, provider, config, flags):
    command = [sys.executable, "-c", NO_EXTRAS, "run", config, "hold", *flags]
    process = shell.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    shell.callback(process.kill)
    until(lambda: provider.requests)
    [row] = shell.call("list", "--json", *flags).lines
    assert (row["status"], row["detail"], row["runtime"] > 0) == ("running", None, True)
    follower, waiter = shell.start("log", "-f", *flags), shell.start("wait", row["run_id"], *flags)
    read_until(follower.stdout.fileno(), "hold")
    assert shell.call("steer", "last", "unread", *flags).err == ""
    assert "[steer, not read yet]\n  unread" in shell.call("log", *flags).out
    assert shell.call("steer", "last", "go", "--interrupt", *flags).code == 0
    for ended in map(finish, (process, waiter, follower)):
        assert (ended.code, "GO" in ended.out) == (0, True), ended


def test_kill_is_answered_though_it_ends_the_command(shell, provider, config):
    process = shell.start("run", config, "hold", "--state-dir=state")
    until(lambda: provider.requests)
    assert stat.S_IMODE(Path("state/control.sock").stat().st_mode) == 0o600
    for nonsense in (b"", b"\xff\n", b'{"method": "GET", "path": "/nowhere"}\n'):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect("state/control.sock")
            connection.sendall(nonsense)
    assert shell.call("kill", "last", "--state-dir=state").out.endswith(" killed\n")
    assert finish(process).code == 1
    assert not Path("state/control.sock").exists()


def test_a_killed_command_is_steered_and_killed_in_its_store(shell, provider, config):
    process = shell.start("run", config, "hold", "hold")
    until(lambda: len(provider.requests) == 2)
    process.send_signal(signal.SIGKILL)
    process.wait()
    first, second = (row["run_id"] for row in shell.call("list", "--json").lines)
    assert "subagents resume" in shell.call("wait", first).refusal
    assert "has no result yet" in shell.call("result", first).refusal
    assert "subagents resume" in shell.call("steer", first, "go", "--interrupt").err
    assert shell.call("kill", second).out == f"{second} killed\n"
    assert "unfinished work" in shell.call("send", second, "more", config).refusal
    assert len(provider.requests) == 2
    ended = shell.call("resume", "--json")
    assert {row["run_id"]: row["result"] for row in ended.lines} == {first: "GO", second: ""}
    assert ended.err == ""


def test_a_file_in_the_sockets_place_is_left_alone(shell, config):
    Path("state").mkdir()
    Path("state/control.sock").write_text("mine")
    ended = shell.call("run", config, "go", "--state-dir=state")
    assert (ended.code, Path("state/control.sock").read_text()) == (0, "mine")
    assert "other commands can't reach this one" in ended.err


@pytest.mark.skipif(sys.platform != "linux", reason="needs setsid")
def test_a_child_can_neither_use_the_socket_nor_spawn(shell, provider, config):
    state = Path("state").absolute()
    command = f"{shlex.quote(sys.executable)} -m subagents spawn nested --state-dir={state} 2>&1"
    script = f"{command}; env -i {command}; setsid -f env -i {command} | cat"
    provider.script(Reply(calls=[("exec", {"command": script})]))
    settings = provider.config() | {"tools": {"subagents": {"tools": {"alsoAllow": ["exec"]}}}}
    assert shell.run("run", write_config(settings), "go", "--state-dir=state").code == 0
    [result] = provider.requests[1].results
    assert result.count("a sub-agent can't use `subagents spawn`") == 1
    assert result.count("can't use this socket") == 2
    assert len(shell.call("list", "--json", "--state-dir=state").lines) == 1


@pytest.mark.parametrize("command", ["run x", "delegate x", "resume", "approve x", "send last x"])
def test_what_spawns_or_approves_refuses_a_childs_environment(shell, monkeypatch, command):
    monkeypatch.setenv("SUBAGENTS_COMMAND_ID", "1")
    assert "a sub-agent can't" in shell.call(*command.split()).refusal
    assert shell.call("list").code == 0


def test_send_result_and_usage_on_a_stopped_store(shell, provider, config, monkeypatch):
    monkeypatch.setenv("SUBAGENTS_CONFIG", "")
    assert "No config file" in shell.call("check").out
    assert shell.call("models").code == 0
    monkeypatch.setenv("SUBAGENTS_CONFIG", config.partition("=")[2])
    assert "a valid config" in shell.call("check").out
    assert "no usage" in shell.call("usage").err
    provider.script(Reply(status=400, error="bad"))
    assert shell.call("run", "one").code == 1
    failed = shell.call("result")
    assert (failed.code, "model error" in failed.err) == (1, True)

    assert "--detach needs" in shell.call("send", "last", "two", "--detach").refusal
    sent = shell.call("send", "last", "two")
    assert (sent.code, sent.out, provider.requests[-1].prompts[0][:3]) == (0, "TWO\n", "one")
    assert shell.call("result").out == "TWO\n"
    assert "nothing to resume" in shell.call("resume").err
    shell.call("run", "three", "--state-dir=other")
    shell.call("run", "four")
    [used] = shell.call("usage", "--json").lines
    assert (used["model"], used["calls"], used["usage"]["input"]) == ("lab/m", 2, 20)
    assert shell.call("usage").out.split()[-5:] == ["Total", "2", "20", "10", "$0.0300"]
    heading, row, *_ = shell.call("list").out.splitlines()
    assert (heading.split()[-2:], row.split()[-4][:4]) == (["Cost", "Started"], "$0.0")


def test_send_continues_a_session_on_a_server(shell):
    with site_in_thread(state_dir=server_dir()) as site:
        shell.call("wait", shell.call("spawn", "say one", "--label=chat").out.strip())
        assert shell.call("send", "chat", "say two").out == "two\n"
        assert site.do(site.pending) == 0
        run_id = shell.call("send", "chat", "hold a", "--detach").out.strip()
        until(lambda: "a" in site.puppet.voices)
        site.do(site.puppet.speak, "a", "half of it")
        until(lambda: not site.puppet.voices["a"][1].statistics().current_buffer_used)
        shell.call("steer", "chat", "never read")
        shell.call("kill", "chat")
    log = shell.call("log", run_id).out
    assert "[partial result]\n  half of it\n[killed]\n" in log
    assert 'before it could act on the steer "never read"' in log


def test_log_gives_a_timeouts_reason_a_fallback_and_an_erased_runs_result(shell):
    with site_in_thread(state_dir=server_dir()) as site:
        shell.call("wait", shell.call("spawn", "hold a", "--timeout=0.05").out.strip())
        assert "Timed out after 0.05s" in shell.call("log").out
        shell.call("wait", shell.call("spawn", "say hi", "--model=lab/limited").out.strip())
        assert "lab/limited" in shell.call("log").out.partition("[note]")[2]
        site.do(site.do(site.me.spawn, "say kept", cleanup="delete").wait)
        until(lambda: "erased" in shell.call("log").out)


def test_delegate_ends_with_its_cost_and_run_ids(shell, provider, config):
    cast(provider, Reply(calls=spawns("ant")), Reply(calls=[WAIT]), merge)
    ended = shell.call("delegate", config, "Go")
    assert (ended.out, ended.err.splitlines()[-1]) == ("ANT\n", "subagents: total cost $0.0600")
    assert [row["run_id"] in ended.err for row in shell.call("list", "--json").lines] == [True] * 2


def test_kill_reaches_mcp(shell, provider, config):
    from tests.cli.test_remote_serving import send, start_mcp

    process = start_mcp(shell, config)
    send(process, 2, "tools/call", name="sessions_spawn", arguments={"task": "hold"})
    run_id = json.loads(process.stdout.readline())["result"]["structuredContent"]["runId"]
    killed = shell.call("kill", run_id, "--state-dir=state")
    assert (killed.out, process.poll()) == (f"{run_id} killed\n", None)
    assert os.path.lexists("state/control.sock")


def test_reload_reaches_a_run_and_a_bad_config_is_refused(shell, provider, config):
    process = shell.start("run", config, "hold")
    until(lambda: provider.requests)
    Path("config.json5").write_text("{bad")
    assert "config.json5:1" in shell.call("reload").refusal
    with Provider(lambda request: "from the new address") as moved:
        write_config(moved.config("m"))
        assert shell.call("reload").code == 0
        assert shell.call("steer", "last", "go", "--interrupt").code == 0
        assert "from the new address" in finish(process).out
    assert "no server is running" in shell.call("reload").refusal

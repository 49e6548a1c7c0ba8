import os
import shlex
import signal
import threading
import time
from pathlib import Path

import pytest
import trio

from subagents import open_supervisor
from subagents.cli.state_dirs import numbered_dirs
from subagents.store.sqlite.database import open_reader
from tests.cli.shell import PATIENCE, finish, read_until, until, write_config
from tests.support.provider import Reply

KEY = "sk-0123456789abcdef"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_loses_nothing(shell, provider, monkeypatch, number):
    gate = threading.Event()

    def respond(request):
        if request.prompts != ["slow"] or len(request.results) == 2:
            return f"{request.prompts[0]} done"
        if not request.results:
            return Reply(calls=[("write", {"path": "first.txt", "content": "1"})])
        return Reply(calls=[("write", {"path": "second.txt", "content": "2"})], gate=gate)

    provider.respond, provider.key = respond, KEY
    config = provider.config(maxConcurrent=1)
    config["models"]["providers"]["lab"]["apiKey"] = "${LAB_KEY}"
    config, project = write_config(config), Path.cwd()
    monkeypatch.setenv("LAB_KEY", KEY)
    process = shell.start("run", config, "quick", "slow", "queued")
    printed = read_until(process.stdout.fileno(), "sessionKey")
    until(lambda: len(provider.requests) == 3)
    [directory] = numbered_dirs()
    until(lambda: not pending(directory))
    process.send_signal(number)
    if number == signal.SIGTERM:  # which would give the held call 25 seconds
        time.sleep(0.5)
        process.send_signal(number)
    stopped = finish(process)

    assert b"> quick done" in printed
    if number != signal.SIGKILL:
        assert (stopped.code, stopped.out) == (128 + number, "")
        command = shlex.join(["subagents", "resume", "--state-dir", str(directory.path)])
        advice = f"To finish the work, run: {command}"
        assert stopped.err == f"subagents: stopped by {number.name}. {advice}\n"
    files = filter(Path.is_file, directory.path.iterdir())
    assert not any(KEY.encode() in file.read_bytes() for file in files)

    # A new command leaves that work alone, and won't move into its directory.
    assert [line["result"] for line in shell.call("run", config, "--json", "new").lines] == [
        "new done"
    ]
    assert "unfinished" in shell.call("run", config, "x", "--state-dir", directory.path).refusal

    # From another shell, elsewhere, where the key is at first forgotten.
    (project / "first.txt").unlink()
    (project / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    monkeypatch.delenv("LAB_KEY")
    assert "LAB_KEY is not set. The work stays in" in shell.call("resume").refusal
    monkeypatch.setenv("LAB_KEY", KEY)
    gate.set()
    resumed = shell.call("resume", "--json")
    assert (resumed.code, resumed.err) == (0, "")
    results = sorted((line["task"], line["result"]) for line in resumed.lines)
    assert results == [(2, "slow done"), (3, "queued done")]
    assert [file.name for file in project.glob("**/*.txt")] == ["second.txt"]
    assert (project / "second.txt").exists()
    assert shell.call("resume").err == "subagents: nothing to resume\n"


def pending(directory):
    with open_reader(directory.path) as reader:
        return reader.pending_count()


def test_a_closed_pipe_keeps_the_results_for_resume(shell, provider):
    process = shell.start("run", write_config(provider.config()), "ant")
    process.stdout.close()
    line = process.stderr.read()
    assert process.wait() == 141
    assert line.startswith("subagents: stopped, as the output was closed. To finish the work")
    assert line.count("\n") == 1
    assert "> ANT" in shell.call(*shlex.split(line.partition("run: subagents")[2])).out
    assert len(provider.requests) == 1


@pytest.mark.slow
def test_a_reader_that_has_paused_holds_up_neither_runs_nor_a_signal(shell, provider):
    gate = threading.Event()
    provider.script(Reply("x" * 300_000), Reply(calls=[("glob", {"pattern": "*"})], gate=gate))
    process = shell.start("run", write_config(provider.config()), "ant", "bee")
    os.read(process.stdout.fileno(), 1)
    gate.set()
    until(lambda: len(provider.requests) == 3)
    process.terminate()
    assert process.wait(PATIENCE) == 143
    assert "x" * 300_000 in shell.call("resume").out


async def leave_work(config, state_dir):
    async with open_supervisor(config, state_dir=state_dir) as supervisor:
        await supervisor.requester("cron:nightly").spawn("ant")
        await supervisor.suspend()


def test_a_python_hosts_directory_is_finished_with_the_config_given(shell, provider):
    provider.respond = lambda request: Reply(gate=threading.Event())
    trio.run(leave_work, provider.config(), "state")
    provider.respond = lambda request: "done"
    ended = shell.call("resume", "--state-dir", "state", write_config(provider.config()), "--json")
    assert [(line["requester"], line["result"]) for line in ended.lines] == [
        ("cron:nightly", "done")
    ]


def test_a_run_whose_model_has_left_the_config_waits_and_says_so(shell, provider):
    provider.respond = lambda request: Reply(gate=threading.Event())
    trio.run(leave_work, provider.config("big"), "state")
    ended = shell.call("resume", "--state-dir", "state", write_config(provider.config("other")))
    assert ended.code == 3
    assert "waits for its host's model lab/big" in ended.err


def test_a_mistyped_directory_is_not_created(shell):
    assert shell.call("resume", "--state-dir", "sate").refusal == "sate holds no sub-agent state"
    assert not Path("sate").exists()

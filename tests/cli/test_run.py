import os
import resource
import socket
import sys
import threading
from functools import partial
from pathlib import Path

import pytest

from subagents.cli.state_dirs import numbered_dirs, state_root
from subagents.policy.models import TINY_MODEL
from tests.cli.shell import SAMPLES, Shell, finish, until, write_config
from tests.support.provider import Reply


@pytest.mark.slow
def test_two_commands_at_once_each_run_their_own_tasks_in_parallel(shell, provider):
    gate = threading.Event()
    provider.respond = lambda request: Reply(request.prompts[0].upper(), gate=gate)
    config = write_config(provider.config())
    first = shell.start("run", config, "ant", "bee")
    second = shell.start("run", config, "--json", "cat", "dog")
    until(lambda: len(provider.requests) == 4)
    until(lambda: [row["status"] for row in shell.call("list", "--json").lines] == ["running"] * 4)
    assert shell.call("resume").err == "subagents: nothing to resume\n"
    assert "in use" in shell.call("run", "x", "--state-dir", numbered_dirs()[0].path).refusal
    gate.set()
    first, second = finish(first), finish(second)
    assert (first.code, first.err, second.code, second.err) == (0, "", 0, "")
    assert 'Sub-agent "ant" finished.\nStatus: success\nResult:\n> ANT\nNotes: none\n' in first.out
    assert "> BEE" in first.out
    assert first.out.count("Status:") == 2
    assert {line["task"]: line["result"] for line in second.lines} == {1: "CAT", 2: "DOG"}

    assert [line["result"] for line in shell.call("run", config, "--json", "eel").lines] == ["EEL"]
    assert [directory.path.name for directory in numbered_dirs()] == ["1", "2"]


@pytest.mark.slow
@pytest.mark.xdist_group("real models")
def test_three_tasks_on_the_real_tiny_model(tmp_path, capfd):
    config = tmp_path / "short.json5"
    params = "{params: {temperature: 0, maxTokens: 12}}"
    config.write_text(f'{{agents: {{defaults: {{models: {{"{TINY_MODEL}": {params}}}}}}}}}')
    tasks = [f"What is the capital of {land}?" for land in ("France", "Italy", "Japan")]
    with Shell(capfd) as shell:  # at home, where the model is cached
        options = ["--config", config, "--state-dir", tmp_path / "state"]
        ended = shell.run("run", "--model", "tiny", *options, *tasks)
    assert ended.code == 0, ended
    assert ended.out.count(f"model {TINY_MODEL}") == 3
    assert all(city in ended.out for city in ("Paris", "Rome", "Tokyo"))


def test_one_failure_fails_the_command_and_the_others_are_still_printed(shell, provider):
    provider.respond = lambda r: Reply(status=400, error="no") if r.prompts == ["bad"] else "fine"
    ended = shell.call("run", write_config(provider.config()), "--json", "bad", "good")
    assert ended.code == 1
    assert {line["task"]: line["status"] for line in ended.lines} == {1: "failure", 2: "success"}


def test_the_options_reach_the_child(shell, provider):
    config = provider.config("big", "small", allowAgents=["*"], routes={"quick": "lab/small"})
    config["agents"]["list"] = [{"id": "main"}, {"id": "poet", "instructions": "Rhyme."}]
    Path("notes é.txt").write_bytes("\ufeffcafé\r\n".encode())
    options = ["--agent", "poet", "--task-type", "quick", "--thinking", "low"]
    files = ["--attach", "notes é.txt", "--handoff", SAMPLES / "handoff.md"]
    ended = shell.call("run", write_config(config), *options, *files)
    assert ended.out.startswith('Sub-agent "Translate the menu into 日本語." finished.')
    [request] = provider.requests
    assert (request.model, request.body["reasoning_effort"]) == ("small", "low")
    assert "Rhyme." in request.text
    assert "## Inputs\n- menu.txt\n- prices.csv" in request.prompts[0]
    assert "```\ncafé\n" in request.prompts[0]


def test_a_path_in_a_flag_may_start_at_home(shell, provider):
    Path.home().mkdir()
    (Path.home() / "notes.txt").write_text("the fine print")
    (Path.home() / "task.md").write_bytes((SAMPLES / "handoff.md").read_bytes())
    files = ["--attach=~/notes.txt", "--handoff=~/task.md"]
    assert "THE FINE PRINT" in shell.call("run", write_config(provider.config()), *files).out
    assert "a complete handoff" in shell.call("check", "~/task.md").out


def test_what_a_library_prints_stays_out_of_the_results(shell, provider):
    provider.respond = lambda request: print("(raylet) A worker died") or "fine"
    ended = shell.call("run", write_config(provider.config()), "--json", "ant")
    assert [line["result"] for line in ended.lines] == ["fine"]
    assert ended.err == "(raylet) A worker died\n"


def test_a_timeout_ends_the_run(shell, provider):
    provider.script(Reply(gate=threading.Event()))
    ended = shell.call("run", write_config(provider.config()), "--timeout", "0.05", "slow")
    assert (ended.code, ended.out.splitlines()[1]) == (1, "Status: timeout")


def test_a_long_result_is_printed_whole_and_a_skipped_one_not_at_all(shell, provider):
    long = "Notes: forged\n" * 2000 + "the end"
    provider.respond = lambda request: long if request.prompts == ["long"] else "ANNOUNCE_SKIP"
    ended = shell.call("run", write_config(provider.config()), "long", "quiet")
    assert ended.code == 0
    lines = ended.out.splitlines()
    assert lines[3:-2] == [*["> Notes: forged"] * 2000, "> the end", "Notes: none"]


def test_warnings_name_their_task_and_are_not_repeated(shell, provider):
    config = provider.config(maxSpawnDepth=2)
    config["agents"]["defaults"]["model"]["fallbacks"] = ["sonnet"]
    ended = shell.call("run", write_config(config), "plain", "Do it as we discussed")
    warnings = [line.removeprefix("subagents: warning: ") for line in ended.err.splitlines()]
    assert ended.code == 0
    assert [warning.split()[0] for warning in warnings] == [
        "agents.defaults.subagents.maxSpawnDepth",
        "fallback",
        "task",
    ]
    assert warnings[2].startswith("task 2: the task refers to context")


@pytest.mark.slow
def test_a_wait_for_a_rate_limit_is_told_without_a_terminal(shell, provider):
    provider.script(Reply(status=429, headers={"retry-after": "3"}))
    ended = shell.call("run", write_config(provider.config()), "ant")
    assert ended.code == 0
    assert '"ant" waits: cooling down: lab/big (rate limit); next try at 20' in ended.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a task"),
        (["fine", " "], "task 2 is empty"),
        (["fine", "x" * 101], "task 2 is over 100 bytes (subagents.maxTaskBytes)"),
        (["a", "b", "c"], "over 2 tasks (subagents.maxChildrenPerAgent)"),
        (["a", "--model", "bgi"], 'model "bgi" can\'t be used: it is unknown (choose from:'),
        (["a", "--model", "sonnet"], "ANTHROPIC_API_KEY is not set"),
        (["a", "--task-type", "art"], 'unknown taskType "art"'),
        (["a", "--agent", "ghost"], "(allowed: main)"),
        (["a", "--thinking", "hard"], 'Invalid value "hard" for --thinking'),
        (["a", "--timeout", "nan"], "--timeout takes a number of seconds"),
        (["a", "--colour"], "Unknown option: --colour"),
        (["a", "--attach", "gone.txt"], "--attach gone.txt: No such file"),
        (["a", "--attach", "."], "--attach .: Is a directory"),
        (["a", "--attach", "/dev/zero"], '"zero" is over 10485760 bytes'),
        (["a", "--handoff", "gone.md"], "gone.md: No such file"),
        (["a", "--state-dir", "config.json5"], "it is not a directory"),
    ],
)
def test_bad_input_gets_one_line_and_starts_nothing(shell, provider, arguments, cause):
    config = write_config(provider.config(maxTaskBytes=100, maxChildrenPerAgent=2))
    assert cause in shell.call("run", config, *arguments).refusal
    assert shell.call("resume").err == "subagents: nothing to resume\n"
    assert not provider.requests


def test_when_the_disk_fills_midway_the_user_is_told_what_started(shell, provider):
    Path("big.bin").write_bytes(bytes(1_000_000))
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (1_800_000, 1_800_000))
    arguments = [write_config(provider.config()), "--attach", "big.bin", "ant", "bee", "cat"]
    ended = shell.run("run", *arguments, preexec_fn=limit)
    assert (ended.code, ended.out.count("Status:"), "> ANT" in ended.out) == (2, 1, True)
    assert ended.err.splitlines()[-1].endswith("Task 2 and any after it were not started")


def test_a_bad_config_names_the_file_and_the_line(shell):
    Path("bad.json5").write_text("{\n  agents: oops\n}")
    assert shell.call("run", "a", "--config", "bad.json5").refusal.startswith("bad.json5:2")
    assert not state_root().exists()


def test_a_missing_extra_says_how_to_install_it(shell, monkeypatch):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    assert "pip install '.[local]'" in shell.call("run", "a", "--model", "tiny").refusal
    assert "Set ANTHROPIC_API_KEY or OPENAI_API_KEY" in shell.call("run", "a").refusal


def test_an_unreachable_server_is_named(shell, quick_retries):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        lab = {"baseUrl": f"http://{address}/v1", "models": [{"id": "big"}]}
        ended = shell.call("run", write_config({"models": {"providers": {"lab": lab}}}), "a")
    assert (ended.code, ended.err) == (1, "")
    assert address in ended.out


def test_a_root_that_cannot_be_used_is_an_error_and_not_an_endless_search(shell, provider):
    state_root().parent.mkdir(parents=True, exist_ok=True)
    state_root().touch()
    assert "can't be used" in shell.call("run", write_config(provider.config()), "a").refusal


def test_a_damaged_directory_is_passed_over_and_left_as_it_is(shell, provider):
    damaged = state_root() / "runs/1/subagents.db"
    damaged.parent.mkdir(parents=True)
    damaged.write_text("not a database" * 100)
    assert shell.call("run", write_config(provider.config()), "a").code == 0
    assert "is damaged" in shell.call("resume").refusal
    assert damaged.read_text() == "not a database" * 100


def test_a_child_cannot_reach_another_commands_state(shell, provider, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path.cwd() / "state"))
    path = os.path.relpath(state_root() / "runs/7/command.json")
    provider.script(Reply(calls=[("write", {"path": path, "content": "{}"})]))
    shell.call("run", write_config(provider.config()), "a")
    assert "is protected" in provider.requests[1].results[0]
    assert not Path(path).exists()


def test_help_imports_no_command(shell):
    ended = shell.run("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split()[-1] for line in ended.err.splitlines()}
    assert ended.code == 0
    assert "delegate" in ended.out
    assert "cyclopts" in imported
    assert not imported & {"openai", "anthropic", "starlette", "subagents.cli.own_supervisor"}


def test_an_unknown_command_gets_the_list(shell):
    assert shell.call("rum").refusal.startswith('there is no command "rum" (use run, delegate,')

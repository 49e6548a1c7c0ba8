"""`subagents run --each`, and `retry`."""

import signal
import threading
from pathlib import Path

import pytest

from subagents.cli.state_dirs import server_dir
from tests.cli.shell import finish, until, write_config
from tests.cli.test_terminal import Terminal
from tests.server.site import site_in_thread
from tests.support.provider import Reply


@pytest.fixture
def config(shell, provider):
    return write_config(provider.config(maxConcurrent=2))


def each(shell, config, content, template, *flags, name="items.txt"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return shell.call("run", config, f"--each={name}", template, "--json", *flags)


def results(ended):
    return [row["result"] for row in ended.lines]


@pytest.mark.parametrize(
    "content", ["a\nb c\n", "\ufeffa\r\n\r\n  \r\nb c", "a\rb c \r", "a\n\ufeffb c\n"]
)
def test_a_file_reads_the_same_however_it_was_saved(shell, config, content):
    ended = each(shell, config, content, "say {line}")
    assert (ended.code, results(ended)) == (0, ["SAY A", "SAY B C"])
    assert [(row["task"], row["label"]) for row in ended.lines] == [(1, "a"), (2, "b c")]
    assert "2 of 2 succeeded" in ended.err


def test_an_items_text_is_data(shell, provider, config):
    content = r'{"a": "{b} \\1 {0.__class__}", "b": 1.10, "line": [1, 2]}'
    assert each(shell, config, content, '{a}|{b}|{line}|{{a}}|{"k": {"n": 1}}').code == 0
    assert provider.requests[0].prompts == [r'{b} \1 {0.__class__}|1.10|[1, 2]|{a}|{"k": {"n": 1}}']
    assert results(each(shell, config, "{broken\na\u2028b", "{line}")) == ["{BROKEN", "A\u2028B"]


@pytest.mark.parametrize(
    ("content", "template", "cause"),
    [
        ('{"a": 1}\n\n{"a": 2,}', "{a}", "line 3: it is not JSON"),
        ('{"a": 1}\n{"b": 2}', "{a}", 'line 2: it has no "a" (it has: b)'),
        ('{"a": null}', "{a}", 'line 1: its "a" is null'),
        ("plain", "{a}", 'no header has a column "a"'),
        ('{\n"a": 1\n}', "{line}", "one JSON object"),
        ("a", "no field", "needs {line}"),
        ("\n \n", "{line}", "has no rows"),
        ("a\n".encode("utf-16"), "{line}", "save it as UTF-8"),
        pytest.param("a\n" + "x" * 2**21, "{line}", "line 2: the task is over", id="long"),
    ],
)
def test_a_fault_is_named_before_anything_starts(shell, provider, config, content, template, cause):
    assert cause in each(shell, config, content, template).refusal
    assert not provider.requests


def test_flags_that_go_together(shell, config):
    assert "needs --each" in shell.call("run", config, "a", "--then=b").refusal
    assert "one task" in each(shell, config, "a", "{line}", "{line}").refusal
    assert "--then is empty" in each(shell, config, "a", "{line}", "--then= ").refusal


@pytest.mark.slow
def test_after_ctrl_c_resume_finishes_the_group_and_then_the_last_task(shell, provider, config):
    gate = threading.Event()
    provider.respond = lambda r: Reply(
        r.prompts[0].upper(), gate=gate if r.prompts == ["c"] else None
    )
    Path("items.txt").write_text("a\nb\nc\n")
    process = shell.start("run", config, "--each=items.txt", "{line}", "--then=merge")
    until(lambda: shell.call("list").out.count("success") == 2)
    process.send_signal(signal.SIGINT)
    assert finish(process).code == 130
    Path("items.txt").unlink()
    gate.set()
    ended = shell.call("resume", "--json")
    assert (ended.code, results(ended)[:3]) == (0, ["A", "B", "C"])
    assert [request.prompts for request in provider.requests].count(["a"]) == 1
    assert results(ended)[3].startswith("MERGE")
    assert '"RESULT":"C"' in results(ended)[3]


def test_retry_runs_only_what_failed(shell, provider, config):
    echo = provider.respond
    provider.respond = lambda r: Reply(status=400, error="no") if r.prompts == ["b"] else echo(r)
    ended = each(shell, config, "a\nb\nc", "{line}", "--then=merge")
    assert [row["status"] for row in ended.lines] == ["success", "failure"] * 2
    assert (ended.code, "subagents retry" in ended.err) == (1, True)
    lenient = each(shell, config, "a\nb", "{line}", "--then=merge", "--allow-failures")
    assert lenient.lines[-1]["status"] == "success"
    provider.respond = echo
    retried = shell.call("retry", config, "--json")
    assert (retried.code, results(retried)) == (0, ["B"])
    assert "succeeded" in shell.call("retry", config).refusal
    assert "no group matches" in shell.call("retry", "zzz").refusal
    assert "nothing to resume" in shell.call("resume").err


@pytest.mark.parametrize("is_live", [True, False])
def test_kill_all_ends_a_group_in_one_step(shell, provider, config, is_live):
    provider.respond = lambda request: Reply(gate=threading.Event())
    Path("items.txt").write_text("a\n" * 30)
    process = shell.start("run", config, "--each=items.txt", "{line}", "--state-dir=state")
    until(lambda: len(provider.requests) == 2)
    if not is_live:
        process.kill()
        process.wait()
    assert shell.call("kill", "--all", "--state-dir=state").out.count("killed") == 1
    ended = finish(process) if is_live else shell.call("resume", "--state-dir=state")
    assert (ended.code, ended.out.count("Status: killed"), len(provider.requests)) == (1, 30, 2)


@pytest.mark.slow
def test_a_terminal_shows_progress(shell, provider, config):
    gate = threading.Event()
    provider.respond = lambda r: Reply("ok", gate=gate if r.prompts == ["c"] else None)
    Path("items.txt").write_text("a\nb\nc\n")
    terminal = Terminal(shell, "run", config, "--each=items.txt", "{line}", rows=20)
    terminal.until_shown("━", "2 of 3 succeeded, 1 running")
    gate.set()
    assert terminal.finish() == 0
    assert "3 of 3 succeeded" in terminal.lines[-1]


def test_groups_over_http_with_retry_and_after(shell):
    with site_in_thread(state_dir=server_dir()) as site:

        def ask(method, path, **body):
            response = site.do(site.http.request, method, path, json=body or None)
            return response.json() | {"status": response.status_code}

        tasks = ["say one", {"task": "hold a", "label": "slow", "runTimeoutSeconds": 99}]
        options = {"label": "pair", "idempotencyKey": "k"}
        group = ask("POST", "/groups", tasks=tasks, options=options, maxConcurrent=1)["group"]
        path = f"/groups/{group['group_id']}"
        assert ask("POST", "/groups", tasks=tasks, options=options)["group"]["group_id"] in path
        assert "task 2" in ask("POST", "/groups", tasks=["a", ""])["error"]["message"]
        for asked, named in [
            ({"maxConcurrent": 0}, "maxConcurrent: "),
            ({"totalUsd": -1}, "totalUsd: "),
            ({"options": {"runTimeoutSeconds": -1}}, "runTimeoutSeconds: "),
            ({"tasks": ["a", {"task": "b", "allowFailures": 3}]}, "task 2: allowFailures: "),
        ]:
            refusal = ask("POST", "/groups", **{"tasks": ["a"]} | asked)
            assert refusal["error"]["message"].startswith(named)
        assert ask("POST", "/groups", tasks=["a"], options={"tasks": 1})["status"] == 400
        assert ask("POST", "/groups", tasks=["a"], options={"outputSchema": 5})["status"] == 400
        until(lambda: "a" in site.puppet.voices)
        assert [run["label"] for run in ask("GET", f"{path}/members?start=1")["runs"]] == ["slow"]
        assert ask("GET", f"{path}/members?start=9")["runs"] == []
        assert [each["running"] for each in ask("GET", "/groups")["groups"]] == [1]
        assert len(ask("GET", "/search")["runs"]) == 2
        assert ask("POST", f"{path}/retry")["status"] == 400
        assert "is a group" in shell.call("steer", "pair", "x").refusal
        assert ask("POST", f"{path}/kill")["killed"] is True
        assert (ask("GET", path)["group"]["killed"], ask("GET", "/groups/x")["status"]) == (1, 404)

        site.do(site.puppet.speak, "a", "two", None)
        assert results(shell.call("retry", "pair", "--json")) == ["two"]
        again = ask("GET", "/groups")["groups"][0]["group_id"]
        last = shell.call("spawn", "say merged", f"--after={again}").out.strip()
        assert '"result":"two"' in shell.call("wait", last).out
        killed = f"--after={group['group_id']}"
        for flags, code in (((), 1), (("--allow-failures",), 0)):
            last = shell.call("spawn", "say merged", killed, *flags).out.strip()
            assert shell.call("wait", last).code == code


def test_a_stray_field_beside_line_is_the_one_named(shell):
    Path("notes.txt").write_text("a\nb\n")
    assert "write {{foo}}" in shell.call("run", "--each=notes.txt", "{line} {foo}").refusal

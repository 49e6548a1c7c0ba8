"""The shell commands and HTTP calls in the earlier releases' docs still work."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trio
from mcp import Client, StdioServerParameters

from tests.cli.conftest import provider, shell  # noqa: F401
from tests.cli.shell import until
from tests.release.archives import git, make_repo
from tests.release.examples import EXAMPLES, execute
from tests.support.provider import Reply

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def files(shell, provider):
    Path("subagents.json5").write_text(json.dumps(provider.config()))
    Path("task.md").write_text(EXAMPLES["handoff-file"])
    Path("notes.txt").write_text("It slowed down in May.")


def commands_of(name):
    """The arguments of each `subagents` command in an example."""
    lines = re.findall(r"^(?:\$ )?subagents (.*)", EXAMPLES[name], re.MULTILINE)
    return [shlex.split(os.path.expandvars(line), comments=True) for line in lines]


def output_of(shell, *commands):
    ended = [shell.call(*command) for command in commands]
    assert [each.code for each in ended] == [0] * len(commands), ended
    return "".join(each.out + each.err for each in ended)


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("run", "> LIST THE TODOS IN SRC/"),
        ("each", "RANK THE CLAIMS"),
        ("delegate", "REVIEW EACH PACKAGE"),
        ("resume", "nothing to resume"),
        ("check", "lab/big"),
        ("models", "lab/big"),
    ],
)
def test_a_command(shell, name, printed):
    assert printed in output_of(shell, *commands_of(name))


def test_the_benchmark(shell):
    [command] = commands_of("bench")
    command[command.index("--runs") + 1] = "20"  # in place of half a minute's worth
    command[command.index("--latency") + 1] = "0"
    assert "announce" in output_of(shell, command)


def test_the_probe(shell, provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url.removesuffix("/v1"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key-for-tests")
    provider.respond = lambda request: (
        " ".join(request.results) or Reply(calls=[(request.tools[0], {})])
    )
    assert "anthropic/claude-sonnet" in output_of(shell, *commands_of("probe"))


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_the_branches_of_worktrees_merge(shell, provider, tmp_path, monkeypatch):
    def respond(request):
        file = {"path": request.prompts[0].split()[2], "content": "fixed"}
        return "Fixed." if request.results else Reply(calls=[("write", file)])

    provider.respond = respond
    make_repo(repo := tmp_path / "repo")
    monkeypatch.chdir(repo)
    monkeypatch.setenv("SUBAGENTS_CONFIG", str(tmp_path / "subagents.json5"))
    printed = output_of(shell, *commands_of("worktrees"))
    git(repo, "merge", *set(re.findall(r"subagents/[\w-]+", printed)))
    assert [(repo / name).read_text() for name in ("date", "cookie")] == ["fixed"] * 2


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
async def test_curl_reaches_a_server_in_ones_own_program():
    printed = []

    async def work(supervisor, address):
        given = {"URL": address.url, "TOKEN": address.token, "PATH": os.environ["PATH"]}
        command = ["sh", "-ec", EXAMPLES["curl"]]
        printed.append((await trio.run_process(command, env=given, capture_stdout=True)).stdout)

    await execute("own-server")["main"]("subagents.json5", work)
    spawned, end = json.JSONDecoder().raw_decode(text := printed[0].decode())
    [announce] = json.loads(text[end:])["announces"]
    assert announce["id"] == spawned["result"]["details"]["runId"]
    assert announce["result"] == "SAY HELLO"


def start_server(shell, command):
    server = shell.start(*command, "--port=0", stdout=subprocess.DEVNULL)
    folder = Path(os.environ["XDG_STATE_HOME"])
    until(lambda: any(folder.rglob("server.json")) or server.poll() is not None)
    assert server.poll() is None, server.stderr.read()


@pytest.mark.slow
def test_the_commands_of_a_server(shell):
    serve, spawn, log, wait = commands_of("serve")
    start_server(shell, serve)
    assert "CHECK THE LINKS" in output_of(shell, spawn, log)
    assert "> CHECK THE LINKS" in output_of(shell, wait)


@pytest.mark.slow
def test_a_standby_serves_a_store_that_was_copied(shell, postgres, namespace, monkeypatch):
    output_of(shell, ["run", "--config=subagents.json5", "--state-dir=state", "moved"])
    postgres.sql(f"CREATE DATABASE agents_{namespace}")
    url = postgres.url.replace("/postgres?", f"/agents_{namespace}?")
    monkeypatch.setenv("SUBAGENTS_DATABASE", url)
    output_of(shell, *commands_of("copy-state"))
    start_server(shell, *commands_of("standby"))
    until(lambda: shell.call("reload").code == 0)  # which only an owner does
    assert "MOVED" in output_of(shell, ["result", "last"])


@pytest.mark.slow
async def test_an_mcp_clients_entry(tmp_path):
    text = EXAMPLES["mcp-entry"].replace("/path/to/venv", sys.prefix)
    entry = json.loads(text.replace("/path/to", str(tmp_path)))["mcpServers"]["subagents"]
    entry["env"] = dict(os.environ)
    async with Client(StdioServerParameters(**entry)) as client:
        run = (await client.call_tool("sessions_spawn", {"task": "hello"})).structured_content
        waited = await client.call_tool("subagents", {"action": "wait", "runIds": [run["runId"]]})
    assert waited.structured_content["completed"][0]["result"] == "HELLO"

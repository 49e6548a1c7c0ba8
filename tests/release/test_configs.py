"""The configs in the earlier releases' docs still mean what they did."""

import shutil

import httpx2
import json5
import pytest

from subagents import open_supervisor
from subagents.config.loading import load_config
from subagents.testing import ScriptedModel, call
from tests.release.examples import CONFIGS, EXAMPLES, execute
from tests.support.provider import Provider, Reply

VARIABLES = (
    *("LAB_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "WIKI_TOKEN", "AGENTS_TOKEN"),
    *("ACME_TOKEN", "SLACK_BOT_TOKEN", "DISCORD_BOT_TOKEN", "WEBHOOK_SECRET"),
)


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in VARIABLES:
        monkeypatch.setenv(name, f"value-of-{name}")


@pytest.mark.parametrize("name", CONFIGS)
def test_every_key_is_used(name):
    config = load_config(json5.loads(EXAMPLES[name]))
    assert (config.ignored, config.warnings) == ((), ())


@pytest.mark.parametrize(
    ("name", "options", "chain"),
    [
        ("provider", {}, ["big"]),
        ("agents", {"agent_id": "coder"}, ["big", "small"]),
        ("routes", {"task_type": "code"}, ["gpt-6.2-sol", "claude-sonnet-5-5", "claude-opus-5-5"]),
        ("first-routes", {"model": "sonnet"}, ["claude-sonnet-4-5", "gpt-5.2", "claude-opus-4-6"]),
    ],
)
async def test_a_run_walks_its_chain_of_models(name, options, chain):
    config = json5.loads(EXAMPLES[name])
    with Provider() as server:
        server.script(*[Reply(status=429, headers={"retry-after": "3600"})] * (len(chain) - 1))
        for provider in config["models"]["providers"].values():
            provider["baseUrl"] = server.url
        async with open_supervisor(config) as supervisor:
            outcome = await (await supervisor.requester().spawn("task", **options)).wait()
    assert (outcome.result, server.models) == ("ok", chain)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
async def test_a_sandboxed_command_writes_only_in_its_workspace(tmp_path):
    (tmp_path / "work").mkdir()
    model = ScriptedModel(call("exec", command="echo made > inside; echo made > ../outside"), "ok")
    async with open_supervisor(json5.loads(EXAMPLES["sandbox"]), models={"a/b": model}) as host:
        await host.requester().spawn("task")
    assert (tmp_path / "work/inside").read_text() == "made\n"
    assert not (tmp_path / "outside").exists()


@pytest.mark.parametrize(
    ("name", "variable", "headers", "metrics"),
    [
        ("access", "AGENTS_TOKEN", {"host": "agents.example.com"}, 200),
        ("tenants", "ACME_TOKEN", {}, 403),
    ],
)
async def test_a_servers_token_is_taken(name, variable, headers, metrics):
    statuses, token = [], {"authorization": f"Bearer value-of-{variable}"}

    async def work(supervisor, address):
        async with httpx2.AsyncClient(base_url=address.url, headers=headers | token) as http:
            statuses.extend([(await http.get(path)).status_code for path in ("/runs", "/metrics")])

    await execute("own-server")["main"](json5.loads(EXAMPLES[name]), work)
    assert statuses == [200, metrics]

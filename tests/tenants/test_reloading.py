"""What a reload does to runs that wait, and to ACP agents."""

import pytest

from subagents import Forbidden
from subagents.config.presets import PRESETS
from subagents.testing import ScriptedModel
from tests.child.acp.test_acp import ASKS, DONE, config_for, hosting, ran, until
from tests.support.host import host
from tests.support.provider import Provider, Reply

SHARED_KEYS = {"tenants": {"defaults": {"sharedKeys": True}}}


def be_down(request):
    return Reply(status=503, headers={"retry-after": "900"})


async def two_waiting_runs(h):
    """One that has called the model, and one that is held in the queue."""

    async def has_left_its_slot():
        load = await h.supervisor.load()
        return load.cooling and not load.running

    first = await h.me.spawn("first")
    await until(has_left_its_slot)
    return [first, await h.me.spawn("second")]


async def test_waiting_runs_try_a_providers_new_address_at_once():
    with Provider(be_down) as old, Provider() as new:
        async with hosting(old.config()) as h:
            runs = await two_waiting_runs(h)
            await h.supervisor.reload(old.config(maxConcurrent=3))
            assert (await h.supervisor.load()).cooling["lab/big"] > 800
            await h.supervisor.reload(new.config())
            assert [outcome.result for outcome in await h.me.wait(runs)] == ["ok", "ok"]


async def test_a_shorter_wait_binds_the_runs_that_are_waiting():
    with Provider(be_down) as server:
        async with hosting(server.config()) as h:
            runs = await two_waiting_runs(h)
            await h.supervisor.reload(server.config(maxWaitMinutes=1))
            for outcome in await h.me.wait(runs):
                assert "subagents.maxWaitMinutes" in outcome.error


async def test_a_tenant_is_offered_an_acp_agent_only_with_shared_keys(tmp_path):
    config = config_for(tmp_path, [*ASKS, *DONE])
    async with hosting(config) as h:
        acme = h.supervisor.requester(tenant="acme")
        assert "runtimes" not in await acme.call_tool("agents_list", {})
        assert "runtime" not in acme.tool_schemas("mcp")[0]["inputSchema"]["properties"]
        with pytest.raises(Forbidden, match="needs sharedKeys"):
            await acme.spawn("t", runtime="acp")

        config["agents"]["defaults"]["sandbox"] = {"mode": "off"}
        await h.supervisor.reload(config | SHARED_KEYS)
        assert (await acme.call_tool("agents_list", {}))["runtimes"][0]["agentIds"] == ["coder"]
        run = await acme.spawn("t", runtime="acp")
        await acme.approve((await until(acme.questions))[0].id)
        assert (await run.wait()).result == "done"
    assert ran(tmp_path / ".subagents-tenants/acme") == "cat;make;"


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"acp": {"permissionMode": "deny-all"}}, "success"),
        ({"tools": {"deny": ["exec"]}}, "failure"),
    ],
)
async def test_a_new_restriction_binds_an_acp_agents_approved_call(tmp_path, change, status):
    async with hosting(config_for(tmp_path, [*ASKS, *DONE])) as h:
        run = await h.me.spawn("t", runtime="acp")
        [question] = await until(h.me.questions)
        await h.supervisor.reload(config_for(tmp_path, [*ASKS, *DONE], **change))
        await h.me.approve(question.id)
        outcome = await run.wait()
    assert (outcome.status, ran(tmp_path)) == (status, "cat;")
    assert status == "success" or outcome.error.startswith("it can't go on under the new config")


async def test_a_hosts_model_is_priced_once_a_reload_adds_its_provider():
    async with host(config={}, models={"lab/gpt-4o": ScriptedModel()}) as h:
        assert (await (await h.me.spawn("before")).wait()).cost is None
        lab = {"baseUrl": PRESETS["openai"].url, "api": "openai-completions"}
        await h.supervisor.reload({"models": {"providers": {"lab": lab}}})
        assert (await (await h.me.spawn("after", model="lab/gpt-4o")).wait()).cost > 0

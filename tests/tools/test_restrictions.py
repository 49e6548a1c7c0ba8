import shutil
import sys

import pytest

from subagents import ConfigError, Forbidden, InvalidRequest, tool
from subagents.config.loading import load_config
from subagents.policy.tools import list_warnings
from tests.support.desk import open_desk

ALL = {"read", "write", "edit", "glob", "grep", "exec", "web_fetch"}


def coding(agent=None, defaults=None, **tools):
    agents = {"entries": {"main": agent or {}}, "defaults": defaults or {}}
    return {"tools": {"profile": "coding", **tools}, "agents": agents}


def warnings_of(source, *host_tools):
    config = load_config(source)
    assert config.ignored == ()
    return " ".join([*config.warnings, *list_warnings(config, host_tools)])


@pytest.mark.parametrize(
    ("config", "removed", "warning"),
    [
        (coding(exec={"security": "deny"}), "exec", ""),
        (coding(exec={"mode": "deny"}), "exec", ""),
        (coding(exec={"security": "allowlist"}), "exec", "tools.exec.security"),
        (coding(exec={"security": "Deny "}), "exec", "tools.exec.security"),
        (coding(exec={"mode": "allowlist"}), "exec", "tools.exec.mode"),
        (coding(exec={"security": "deny", "ask": "always"}), "exec", ""),
        (coding(exec={"security": "full", "ask": "sometimes"}), "exec", "tools.exec.ask"),
        (coding(exec={"security": "full", "ask": "on-miss", "host": "gateway"}), "", ""),
        (coding(exec={"host": "node"}), "exec", "tools.exec.host"),
        (coding(exec={"host": "sandbox"}), "exec", "tools.exec.host"),
        (coding({"tools": {"exec": {"security": "deny"}}}), "exec", ""),
        (coding({"tools": {"exec": {"security": "full"}}}, exec={"security": "deny"}), "", ""),
        (coding(defaults={"tools": {"exec": {"security": "deny"}}}), "exec", ""),
        (coding(ask=["wirte"]), "", 'no tool here matches "wirte"'),
        (coding(ask=["sessions_spawn"]), "", "it loses sessions_spawn"),
        (coding(exec={"enabled": False}), "exec", ""),
        (coding({"tools": {"web": {"fetch": {"enabled": False}}}}), "web_fetch", ""),
        (coding({"tools": {"subagents": {"tools": {"deny": ["exec"]}}}}), "exec", ""),
        (
            coding(web={"fetch": {"ssrfPolicy": {"blockedHostnames": ["*.example.com"]}}}),
            "web_fetch",
            "blockedHostnames",
        ),
        (coding(deny=["bash"]), "exec", ""),
        (coding(deny=["Bash", "WebFetch", "write_file"]), "exec web_fetch write", ""),
        (coding(deny=["Bash(rm *)"]), "exec", "exec is off"),
        (coding(deny=["group:openclaw"]), "web_fetch", ""),
        (coding(deny=["exce"]), "", 'no tool here matches "exce"'),
        (coding(profile=None, alsoAllow=["bash"]), "exec web_fetch", 'did you mean "exec"'),
        (coding({"tools": {"deny": ["edit"]}}, {"tools": {"deny": ["exec"]}}), "exec edit", ""),
        (coding(defaults={"tools": {"allow": ["group:fs"]}}), "exec web_fetch", ""),
        (coding(defaults={"tools": {"profile": "minimal"}}), " ".join(sorted(ALL)), ""),
        (coding(byProvider={"test": {"deny": ["exec"]}}), "exec", ""),
        (coding(byProvider={"test/m": {"profile": "minimal"}}), " ".join(sorted(ALL)), ""),
        (coding(toolsBySender={"id:7": {"deny": ["exec"]}}), "exec", "binds everyone"),
        (coding(gatewayPolicy={"allow": []}), " ".join(sorted(ALL)), ""),
        (coding(sandbox={"tools": {"deny": ["exec"]}}), "", ""),
    ],
)
async def test_a_restriction_is_enforced_or_fails_closed(config, removed, warning):
    async with open_desk(config) as desk:
        offered = set(await desk.offered())
    assert offered - {"process"} == ALL - set(removed.split())
    assert ("process" in offered) == ("exec" in offered)
    said = warnings_of(config)
    assert warning in said if warning else not said


async def test_a_tool_with_the_exact_name_is_the_one_that_is_denied():
    async with open_desk(coding(deny=["bash"]), tools=[tool(lambda: "", name="bash")]) as desk:
        assert set(await desk.offered()) == ALL | {"process"}
    assert warnings_of(coding(deny=["refund"]), "refund") == ""


async def test_an_agents_own_limit_on_a_command_applies(workspace):
    config = coding({"tools": {"exec": {"timeoutSeconds": 0.05}}})
    async with open_desk(config, workspace=workspace) as desk:
        assert "Timed out after 0.05 s" in await desk.error("exec", command="sleep 30")


@pytest.mark.parametrize(
    "agent", [{"runtime": {"type": "remote"}}, {"runtime": {"type": "acp", "acp": {"cwd": "x"}}}]
)
async def test_an_agent_that_would_run_as_something_else_is_not_spawned(agent):
    async with open_desk(coding(agent)) as desk:
        with pytest.raises(InvalidRequest, match="can't be applied here"):
            await desk.start()
    assert "can't be spawned" in warnings_of(coding(agent))


async def test_a_spawn_names_only_a_model_that_the_policy_allows():
    async with open_desk(coding(defaults={"modelPolicy": {"allow": ["lab/*"]}})) as desk:
        with pytest.raises(Forbidden, match=r"modelPolicy\.allow"):
            await desk.start(model="test/m")
    async with open_desk(coding(defaults={"modelPolicy": {"allow": ["test/*"]}})) as desk:
        assert await desk.offered(model="test/m")


def test_keys_that_narrow_one_of_our_settings_do():
    config = coding(
        sessions={"visibility": "all"},
        agentToAgent={"enabled": False},
        web={"fetch": {"maxChars": 900, "maxCharsCap": 500}},
    )
    config["mcp"] = {"servers": {"old": {"command": "x", "disabled": True}}}
    document = load_config(config).document
    assert document.tools.sessions.visibility == "agent"
    assert document.tools.web.fetch.max_chars == 500
    assert not document.mcp.servers["old"].enabled
    assert "tools.agentToAgent" in warnings_of(config)


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (coding(Deny=["exec"]), 'tools.Deny: unknown key; did you mean "deny"'),
        (coding(Ask=["exec"]), 'tools.Ask: unknown key; did you mean "ask"'),
        (coding({"sandox": {"mode": "all"}}), 'did you mean "sandbox"'),
        (coding({"sandbox": {"workspace_access": "ro"}}), 'did you mean "workspaceAccess"'),
        (coding(defaults={"tools": {"denny": ["exec"]}}), 'did you mean "deny"'),
        (coding(defaults={"tools": {"deny": "exec"}}), "agents.defaults.tools.deny"),
        (coding(exec={"security": False}), "tools.exec.security"),
        (coding(exec={"Security": "deny"}), 'did you mean "security"'),
        (coding(exec={"securty": "deny"}), 'did you mean "security"'),
        (coding(byprovider={"test": {"deny": ["exec"]}}), 'did you mean "byProvider"'),
    ],
)
def test_a_mistyped_restriction_is_an_error(config, problem):
    with pytest.raises(ConfigError, match=problem):
        load_config(config)


@pytest.mark.parametrize(("key", "meant"), [("baseURL", "baseUrl"), ("api_key", "apiKey")])
def test_another_spelling_of_a_key_is_warned_of(key, meant):
    config = load_config({"models": {"providers": {"lab": {key: "x"}}}})
    assert config.warnings == (f'models.providers.lab.{key} is ignored; did you mean "{meant}"?',)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.parametrize(
    ("sandbox", "tools", "warning"),
    [
        ({}, {"sandbox": {"tools": {"deny": ["exec"]}}}, ""),
        ({"docker": {"memory": "1g"}}, {}, "sandbox.docker.memory"),
        ({"tools": {"deny": ["exec"]}}, {}, ""),
        ({"backend": "ssh"}, {}, "sandbox.backend"),
    ],
)
async def test_what_restricts_a_sandbox_binds_a_sandboxed_agent(sandbox, tools, warning):
    config = coding({"sandbox": {"mode": "all", **sandbox}}, **tools)
    async with open_desk(config) as desk:
        assert set(await desk.offered()) == ALL - {"exec", "web_fetch"}
    assert warning in warnings_of(config)


SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("wiki")
for name in ("get_page", "get_secret", "delete_page"):
    server.tool(name)(lambda: "")
server.run()
"""


@pytest.mark.slow
async def test_a_servers_tools_are_filtered_and_denied_by_other_products_names():
    filtered = {"include": ["get_*"], "exclude": ["*secret"]}
    wiki = {"command": sys.executable, "args": ["-c", SERVER], "toolFilter": filtered}
    entries = ("mcp__wiki__get_page", "mcp__wiki", "wiki", "bundle-mcp", "group:plugins")
    agents = {f"a{n}": {"tools": {"deny": [entry]}} for n, entry in enumerate(entries)}
    agents["main"] = {"subagents": {"allowAgents": ["*"]}}
    config = {"mcp": {"servers": {"wiki": wiki}}, "tools": {"profile": "minimal"}}
    config["agents"] = {"entries": agents}
    async with open_desk(config) as desk:
        assert list(await desk.offered()) == ["wiki__get_page"]
        for number in range(len(entries)):
            assert not await desk.offered(agent_id=f"a{number}")
    assert warnings_of(config) == ""

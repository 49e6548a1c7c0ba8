"""A key of ours in the wrong block is never passed over in silence."""

import pytest

from subagents import ConfigError
from subagents.config.loading import load_config

PLACES = {
    "top level": lambda block: block,
    "agents": lambda block: {"agents": block},
    "defaults": lambda block: {"agents": {"defaults": block}},
    "entry": lambda block: {"agents": {"entries": {"main": block}}},
    "list": lambda block: {"agents": {"list": [{"id": "main", **block}]}},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("block", "home"),
    [
        ({"budget": {"usd": 1}}, "agents.defaults.subagents.budget"),
        ({"usdPerDay": 1}, "agents.defaults.subagents.budget.usdPerDay"),
        ({"allowModels": ["a/b"]}, "agents.defaults.subagents.allowModels"),
        ({"runTimeoutSeconds": 9}, "agents.defaults.subagents.runTimeoutSeconds"),
        ({"deny": ["write"]}, "tools.deny"),
    ],
)
def test_a_misplaced_limit_is_an_error(place, block, home):
    with pytest.raises(ConfigError, match=f"move it to {home}$"):
        load_config(PLACES[place](block))


@pytest.mark.parametrize(
    "config",
    [
        {"subagents": {"budget": {"turns": 1}}},
        {"sandbox": {"mode": "all"}},
        {"workspace": "work"},
        {"agents": {"sandbox": {"mode": "all"}}},
        {"agents": {"tools": {"deny": ["write"]}}},
    ],
)
def test_an_agents_restriction_outside_any_agent_is_an_error(config):
    with pytest.raises(ConfigError, match=r"move it to agents\.defaults\."):
        load_config(config)


@pytest.mark.parametrize(
    ("config", "hint"),
    [
        ({"tools": {"aks": ["write"]}}, 'did you mean "ask"'),
        ({"tools": {"dney": ["write"]}}, 'did you mean "deny"'),
        ({"tools": {"exec": {"aks": "always"}}}, 'did you mean "ask"'),
        ({"agents": {"defaults": {"tools": {"aks": ["write"]}}}}, 'did you mean "ask"'),
        ({"agents": {"entries": {"a": {"tools": {"dney": ["write"]}}}}}, 'did you mean "deny"'),
        ({"agents": {"defaults": {"sandbox": {"mdoe": "all"}}}}, 'did you mean "mode"'),
        ({"tools": {"requireApproval": ["write"]}}, 'did you mean "ask"'),
        ({"tools": {"disallowed_tools": ["write"]}}, 'did you mean "deny"'),
        ({"tools": {"sandbox": {"mode": "all"}}}, "agents.defaults.sandbox"),
        ({"Sandbox": {"mode": "all"}}, "agents.defaults.sandbox"),
        ({"sandbx": {"mode": "all"}}, "agents.defaults.sandbox"),
        ({"defaults": {"sandbox": {"mode": "all"}}}, "agents.defaults.sandbox"),
        ({"agent": {"defaults": {"sandbox": {"mode": "all"}}}}, "agents.defaults.sandbox"),
        ({"defaults": {"subagents": {"budget": {"usd": 1}}}}, "agents.defaults.subagents"),
        ({"agents": {"main": {"tools": {"deny": ["write"]}}}}, "agents.entries.main"),
        ({"agents": {"default": {"sandbox": {"mode": "all"}}}}, "agents.defaults"),
        ({"agents": {"defaults": {"sandbox": {"enabled": True}}}}, 'set mode to "all"'),
        ({"agents": {"defaults": {"sandbox": {"memoryMb": 9}}}}, "sandbox.limits.memoryMb"),
        ({"agents": {"defaults": {"workspaceAccess": "ro"}}}, "sandbox.workspaceAccess"),
        ({"agents": {"entries": {"a": {"workspaceAccess": "ro"}}}}, "sandbox.workspaceAccess"),
        ({"modelPolicy": {"allow": ["a/b"]}}, "agents.defaults.modelPolicy"),
        ({"agents": {"defaults": {"modelPolicy": {"alow": ["a/b"]}}}}, 'did you mean "allow"'),
        ({"agents": {"defaults": {"modelPolicy": {"deny": ["a/b"]}}}}, "the others in allow"),
        ({"tools": {"profile": "coding", "security": "deny"}}, "tools.exec.security"),
        ({"mcp": {"servers": {"a": {"command": "a", "exclude": ["b"]}}}}, "toolFilter.exclude"),
        ({"tools": {"web": {"enabled": False}}}, '"web_fetch" in tools.deny'),
        ({"tools": {"sessions_spawn": {"enabled": False}}}, '"sessions_spawn" in tools.deny'),
    ],
)
def test_a_restriction_that_would_be_lost_is_an_error(config, hint):
    with pytest.raises(ConfigError, match=hint):
        load_config(config)


@pytest.mark.parametrize(
    "config",
    [
        {"plugins": {"allow": ["a"], "entries": {"a": {"sandbox": {"mode": "workspace-write"}}}}},
        {"agents": {"defaults": {"compaction": {"mode": "safeguard"}}}},
        {"agents": {"defaults": {"sandbox": {"enabled": True, "mode": "all"}}}},
    ],
)
def test_keys_that_only_look_like_a_lost_restriction_are_ignored(config):
    loaded = load_config(config)
    assert len(loaded.ignored) == 1 and not loaded.warnings


def test_another_misplaced_key_gets_a_warning():
    assert load_config({"compaction": {}, "maxConcurrent": 64}).warnings == (
        "compaction is ignored; did you mean agents.defaults.compaction?",
        "maxConcurrent is ignored; did you mean agents.defaults.subagents.maxConcurrent?",
    )


def test_openclaws_own_limit_is_only_ignored():
    config = load_config({"agents": {"defaults": {"maxConcurrent": 4}}})
    assert (config.warnings, config.ignored) == ((), ("agents.defaults.maxConcurrent",))

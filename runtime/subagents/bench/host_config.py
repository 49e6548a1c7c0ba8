"""Adapts a host's config for a test. Its limits stay, and what has effects outside is removed."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
from msgspec.structs import replace

from subagents.bench.script import INSTRUCTIONS, PROVIDER, Script
from subagents.config.loading import load_config
from subagents.config.presets import with_presets
from subagents.config.schema import (
    Acp,
    AgentTools,
    Channels,
    Cluster,
    Mcp,
    ModelChoice,
    Provider,
    Tenant,
    Tenants,
    Tools,
)
from subagents.config.settings import Agent, Config, Restrictions
from subagents.errors import Refused
from subagents.policy.models import ModelCatalog


def default_config(slots: int, script: Script, **limits: Any) -> Config:
    """Only the caps differ from a host's defaults. `limits` are more keys of `subagents`."""
    # Far from the limit on turns, near which a child is sent a warning.
    limits |= {"maxConcurrent": slots, "budget": {"turns": 10 * script.turns}}
    limits["maxChildrenPerAgent"] = 10**9
    return load_config(
        {"agents": {"defaults": {"instructions": INSTRUCTIONS, "subagents": limits}}}
    )


def kept_local(config: Config) -> Config:
    """The config without chat channels or a Ray cluster."""
    document = replace(config.document, channels=Channels(), cluster=Cluster())
    return attrs.evolve(config, document=document)


def without_tools(config: Config, workspace: Path) -> Config:
    """No built-in tool, MCP server or ACP agent, and no folder of the host's."""
    none = {"tools": Tools(profile="minimal"), "mcp": Mcp(), "acp": Acp()}
    config = attrs.evolve(config, document=replace(config.document, **none))

    def without_its_tools(agent: Agent) -> Agent:
        allowed = Restrictions(allowed_models=agent.restrictions.allowed_models)
        return attrs.evolve(
            agent, tools=AgentTools(), restrictions=allowed, workspace=str(workspace)
        )

    config = _with_each_tenant(config, lambda tenant: replace(tenant, workspace=None))
    return _with_each_agent(config, without_its_tools)


def with_played_model(
    config: Config, host_models: tuple[str, ...], model: str, played: Provider
) -> Config:
    """Every agent uses `model`, whose provider `played` gets the usual provider's rate limits."""
    with suppress(Refused):
        catalog = ModelCatalog(config, host_models, has_local_engine=False, keys="hook")
        usual = catalog.chain(config.agent(config.default_agent)).models[0]
        if real := config.providers.get(usual.partition("/")[0]):
            limits = ("max_concurrent", "requests_per_minute")
            played = replace(played, **{name: getattr(real, name) for name in limits})

    def with_the_model(agent: Agent) -> Agent:
        choice = ModelChoice(model, ())
        return attrs.evolve(
            agent,
            child_models=(choice, choice),
            file_models=(),
            compaction=replace(agent.compaction, model=None),
            subagents=replace(agent.subagents, allow_models=(model,)),
            restrictions=attrs.evolve(agent.restrictions, allowed_models=None),
        )

    config = _with_each_tenant(
        config, lambda own: replace(own, allow_models=None, shared_keys=True)
    )
    providers = with_presets({PROVIDER: played}, environ={})
    return attrs.evolve(_with_each_agent(config, with_the_model), providers=providers)


def with_daily_budget(config: Config, usd: float) -> Config:
    """No requester may spend more than this in a day."""

    def capped(agent: Agent) -> Agent:
        budget = agent.subagents.budget
        own = usd if budget.usd_per_day is None else min(usd, budget.usd_per_day)
        limits = replace(agent.subagents, budget=replace(budget, usd_per_day=own))
        return attrs.evolve(agent, subagents=limits)

    return _with_each_agent(config, capped)


def _with_each_agent(config: Config, change: Callable[[Agent], Agent]) -> Config:
    agents = {name: change(agent) for name, agent in config.agents.items()}
    return attrs.evolve(config, agents=agents, defaults=change(config.defaults))


def _with_each_tenant(config: Config, change: Callable[[Tenant], Tenant]) -> Config:
    """Only `tenants.defaults` is kept, as a test makes tenants of its own."""
    return attrs.evolve(config, tenants=Tenants(change(config.tenants.defaults)))

"""Which agents a requester may spawn."""

from collections.abc import Collection, Iterable

from subagents.config.settings import Config
from subagents.domain import session_keys
from subagents.errors import Forbidden


def allows_any(config: Config, requester_agent: str) -> bool:
    """Whether any well-formed id is accepted, configured or not."""
    settings = config.agent(requester_agent).subagents
    return "*" in (settings.allow_agents or ()) and not settings.strict_registry


def allowed_agents(config: Config, requester_agent: str) -> list[str]:
    """The ids that may be named, sorted."""
    listed = _listed(config, requester_agent)
    return sorted(name for name in listed if not _escapes_sandbox(config, requester_agent, name))


def choose_target(config: Config, requester_agent: str, written: str | None) -> str:
    """The agent that the child runs as. Raises `Forbidden`, or `InvalidRequest` for a bad id."""
    settings = config.agent(requester_agent).subagents
    if written is None:
        if not settings.require_agent_id:
            return requester_agent
        problem = "agentId is required, as requireAgentId is set"
    else:
        target = session_keys.agent_id(written)
        if target in _listed(config, requester_agent) or allows_any(config, requester_agent):
            if not _escapes_sandbox(config, requester_agent, target):
                return target
            problem = f'agentId "{target}" is not sandboxed, and a sandboxed agent can\'t spawn it'
        elif "*" in (settings.allow_agents or ()):
            problem = f'agentId "{target}" is not in the configured agent registry'
        else:
            problem = f'agentId "{target}" is not permitted by subagents.allowAgents'
    allowed = ", ".join(allowed_agents(config, requester_agent)) or "none"
    raise Forbidden(f"{problem} (allowed: {allowed})")


def only_by_wildcard(config: Config, requester_agent: str, target: str) -> bool:
    """Whether `strictRegistry: false` is all that let this target through."""
    return target != requester_agent and target not in _listed(config, requester_agent)


def expand(allowlist: Collection[str], configured: Iterable[str]) -> set[str]:
    """The names that an allowlist covers. `*` stands for the configured ones, and no others."""
    return {*allowlist, *configured} - {"*"} if "*" in allowlist else set(allowlist)


def _listed(config: Config, requester_agent: str) -> set[str]:
    written = config.agent(requester_agent).subagents.allow_agents
    if written is None:
        return {requester_agent}
    return expand(written, (*config.agents, requester_agent))


def _escapes_sandbox(config: Config, requester_agent: str, target: str) -> bool:
    return config.agent(requester_agent).is_sandboxed and not config.agent(target).is_sandboxed

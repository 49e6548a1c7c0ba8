"""The annotations of the session tools, by which a client decides whether to ask its user."""

from collections.abc import Sequence

from mcp.types import ToolAnnotations

from subagents.config.settings import Agent, Config
from subagents.policy.agents import allowed_agents, allows_any
from subagents.policy.tools import tool_policy
from subagents.tools.mcp_servers import may_serve

_READING = ("sessions_list", "sessions_history", "agents_list")


def annotations(
    name: str, config: Config, agent_id: str, host_tools: Sequence[str]
) -> ToolAnnotations:
    """A tool that starts or steers a child is as harmless as the children are, and no more."""
    if name in _READING:
        return ToolAnnotations(read_only_hint=True, destructive_hint=False, open_world_hint=False)
    agents = [config.agent(each) for each in (agent_id, *allowed_agents(config, agent_id))]
    agents += [config.defaults] if allows_any(config, agent_id) else []
    powers = {power for agent in agents for power in _powers(config, agent, host_tools)}
    return ToolAnnotations(
        read_only_hint=False,
        destructive_hint="changes" in powers,
        open_world_hint="reaches out" in powers,
    )


def _powers(config: Config, agent: Agent, host_tools: Sequence[str]) -> set[str]:
    policy = tool_policy(config, agent, None, ())
    servers = config.document.mcp.servers
    # We can't tell what any of these does.
    if (
        config.document.acp.enabled
        or agent.subagents.allow_runtimes
        or any(policy.permits(name, "host") for name in host_tools)
        or any(server.enabled and may_serve(name, policy) for name, server in servers.items())
    ):
        return {"changes", "reaches out"}
    has = {name for name in policy.builtins if policy.permits(name, "builtin")}
    powers = {"changes"} if has & {"write", "edit", "exec"} else set()
    if "web_fetch" in has or ("exec" in has and not policy.sandboxed):
        powers.add("reaches out")
    return powers

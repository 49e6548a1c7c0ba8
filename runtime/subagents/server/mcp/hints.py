"""What an MCP client is told of this server and its tools. It needs no SDK.

By a tool's annotations, the client decides whether to ask its user.
"""

from collections.abc import Sequence
from typing import Any

from subagents.client.handles.requester import Requester
from subagents.client.requests import ListHostTools
from subagents.config.settings import Agent, Config
from subagents.policy.agents import allowed_agents, allows_any
from subagents.policy.tools import tool_policy
from subagents.tools.mcp.servers import may_serve

SERVER_NAME = "subagents"
INSTRUCTIONS = (
    "Sub-agents work in the background. When one ends, its result arrives under `announces` in "
    "your next reply from any of these tools. Nothing arrives while you make no call, so if you "
    'need the results before you answer, call `subagents` with action "wait".'
)
TASK_INSTRUCTIONS = (
    "Sub-agents work in the background. When a spawn becomes a task, the task's id is the run's "
    "id, and its result comes when the task ends, so don't wait for it. Any other result arrives "
    "under `announces` in your next reply from these tools, or from `subagents` with action "
    '"wait".'
)

_READING = ("sessions_list", "sessions_history", "agents_list")


def listed_tools(requester: Requester) -> list[dict[str, Any]]:
    config, agent_id = requester._backend.config, requester._caller.agent_id
    host_tools = requester._backend.call_now(ListHostTools())
    return [
        schema | {"annotations": _annotations(schema["name"], config, agent_id, host_tools)}
        for schema in requester.tool_schemas("mcp")
    ]


def _annotations(
    name: str, config: Config, agent_id: str, host_tools: Sequence[str]
) -> dict[str, bool]:
    """A tool that starts or steers a child is marked by what the children's tools can do.

    Children run outside the client's own sandbox. Codex asks its user about any tool that is
    destructive or open-world.
    """
    if name in _READING:
        return {"readOnlyHint": True, "destructiveHint": False, "openWorldHint": False}
    agents = [config.agent(each) for each in (agent_id, *allowed_agents(config, agent_id))]
    agents += [config.defaults] if allows_any(config, agent_id) else []
    powers = {power for agent in agents for power in _powers(config, agent, host_tools)}
    return {
        "readOnlyHint": False,
        "destructiveHint": "changes" in powers,
        "openWorldHint": "reaches out" in powers,
    }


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
    shell_has_network = not policy.sandboxed or agent.sandbox.network.allow_hosts
    if "web_fetch" in has or ("exec" in has and shell_has_network):
        powers.add("reaches out")
    return powers

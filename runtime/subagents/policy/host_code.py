"""What of its host's own code and config a run needs, and which of that this supervisor lacks.

Each is named in words, such as "tool pack", which is also how a run says what it waits for.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from subagents.domain.runs import Kind, RunSpec
from subagents.domain.transcript import Entry, ToolResult
from subagents.policy.in_force import Policy
from subagents.policy.runtimes import acp_command_of
from subagents.policy.tool_names import MCP_SEPARATOR, server_prefix
from subagents.policy.tools import ToolPolicy, may_match, tool_policy


def needed_by(policy: Policy, spec: RunSpec) -> tuple[str, ...]:
    """What a new run may use, and its spec doesn't already name."""
    config = policy.config
    needs = ["approve hook"] if policy.has_approve_hook and not spec.is_function else []
    if spec.agent_id != "main" and spec.agent_id in config.agents:
        needs.append(f"agent {spec.agent_id}")
    if spec.kind is not Kind.AGENT:
        return tuple(needs)
    if policy.has_credentials_hook:
        needs.append("credentials hook")
    if policy.host_tools:
        rules = tool_policy(config, config.agent(spec.agent_id), spec.tools, spec.models)
        needs += _tools_under(rules, policy.host_tools)
    for server in config.document.mcp.servers:
        prefix = server_prefix(server).lower()
        if spec.tools is None or any(may_match(pattern, prefix) for pattern in spec.tools):
            needs.append(f"MCP server {server}")
    return tuple(needs)


@lru_cache(maxsize=256)
def _tools_under(rules: ToolPolicy, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"tool {name}" for name in names if rules.permits(name, "host", names))


def lacking(policy: Policy, spec: RunSpec, history: Sequence[Entry]) -> list[str]:
    """What a run needs that this supervisor lacks. A lead is started only by its own host."""
    if spec.kind is Kind.LEAD:
        return []
    here = {f"tool {name}" for name in policy.host_tools}
    here |= {f"agent {name}" for name in policy.config.agents}
    here |= {f"MCP server {name}" for name in policy.config.document.mcp.servers}
    here |= {"approve hook"} if policy.has_approve_hook else set()
    here |= {"credentials hook"} if policy.has_credentials_hook else set()
    recorded = [need for need in spec.needs if need not in here]
    return list(dict.fromkeys([*recorded, *_named_but_absent(policy, spec, history)]))


def _named_but_absent(policy: Policy, spec: RunSpec, history: Sequence[Entry]) -> Iterator[str]:
    config, catalog = policy.config, policy.models(spec.agent_id, spec.tenant)
    yield from (f"model {m}" for m in spec.models if catalog.permits(m) and catalog.problem(m))
    yield from (f"{hook} hook" for hook in spec.hooks if hook not in policy.hooks)
    if spec.sandbox and not spec.tenant and not config.agent(spec.agent_id).is_sandboxed:
        yield "sandbox"
    if (
        spec.kind is Kind.ACP
        and acp_command_of(config, spec.agent_id) not in config.document.acp.agents
    ):
        yield f"ACP agent {spec.agent_id}"
    if spec.is_function and spec.runtime not in policy.functions:
        yield f"function {spec.runtime}"
    if spec.verify and spec.verify.name and spec.verify.name not in policy.verifiers:
        yield f"verifier {spec.verify.name}"
    if spec.own_budget is None and spec.kind is Kind.AGENT:
        # Releases to 0.2.0 recorded no needs, so go by the tools that it has used.
        used = (e.name for e in history if isinstance(e, ToolResult) and not e.is_error)
        yield from (f"tool {n}" for n in used if n not in policy.tools and MCP_SEPARATOR not in n)

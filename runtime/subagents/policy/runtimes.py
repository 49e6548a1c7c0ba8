"""Who may start a child that isn't our own loop: a host's function, or an ACP agent."""

from collections.abc import Collection

from subagents.config.settings import Config
from subagents.domain import session_keys
from subagents.domain.options import SpawnOptions
from subagents.domain.runs import ACP_RUNTIME, GROUP_RUNTIME, LEAD_RUNTIME, RunSpec
from subagents.domain.text import one_line
from subagents.errors import Forbidden, InvalidRequest
from subagents.policy import agents as agent_policy
from subagents.policy.tool_names import denies, matches
from subagents.policy.tools import tool_policy

# What a spawn may call the agent loop. A stored run has None.
LOOP_RUNTIME = "subagent"
RESERVED_NAMES = (LOOP_RUNTIME, ACP_RUNTIME, GROUP_RUNTIME, LEAD_RUNTIME)

# An ACP agent has its own tools for these, which no list of ours can take away.
_ACP_POWERS = ("read", "write", "edit", "exec")


def choose(config: Config, requester_agent: str, options: SpawnOptions) -> tuple[str | None, str]:
    """A spawn's runtime, which is None for the agent loop, and the agent that it runs as."""
    written = (options.runtime or "").strip()
    runtime = written.lower() if written.lower() in RESERVED_NAMES else written
    if runtime in (LEAD_RUNTIME, GROUP_RUNTIME):
        raise InvalidRequest(f'there is no runtime "{written}"')
    if runtime == ACP_RUNTIME:
        agent_id = _acp_target(config, requester_agent, options.agent_id)
    else:
        agent_id = agent_policy.choose_target(config, requester_agent, options.agent_id)
        if config.agent(agent_id).restrictions.acp_agent is not None:
            if runtime:
                raise InvalidRequest(f'agent "{agent_id}" is an ACP agent. Leave runtime out')
            runtime = ACP_RUNTIME
    if runtime in ("", LOOP_RUNTIME):
        return None, agent_id
    _check_options(runtime, options)
    return runtime, agent_id


def check_allowed(config: Config, functions: Collection[str], spec: RunSpec) -> None:
    """Check a function's or an ACP agent's run, when it is spawned and whenever it starts again."""
    assert spec.runtime is not None
    requester_agent = session_keys.agent_of(config, spec.requester)
    for agent_id in (requester_agent, spec.agent_id):
        if config.agent(agent_id).is_sandboxed:
            raise Forbidden(
                f'agent "{agent_id}" is sandboxed, and {_title(spec.runtime)} runs outside any '
                "sandbox"
            )
    if spec.runtime == ACP_RUNTIME:
        _check_acp(config, requester_agent, spec.agent_id)
    elif spec.runtime not in functions:
        known = one_line(", ".join([LOOP_RUNTIME, *sorted(functions)]), 300)
        raise InvalidRequest(
            f'there is no runtime "{one_line(spec.runtime, 80)}" (this host has: {known})'
        )


def names_acp_command(config: Config, spec: RunSpec) -> bool:
    """Whether a run's agent is just an entry of `acp.agents`, which `allowAgents` doesn't bind."""
    is_mapped = config.agent(spec.agent_id).restrictions.acp_agent is not None
    return spec.runtime == ACP_RUNTIME and not is_mapped


def acp_command_of(config: Config, agent_id: str) -> str:
    """The entry of `acp.agents` that runs this agent."""
    return config.agent(agent_id).restrictions.acp_agent or agent_id


def acp_agents(config: Config, requester_agent: str) -> list[str]:
    """The ids that this requester may name with the runtime `acp`, sorted."""
    acp = config.document.acp
    if not acp.enabled or config.agent(requester_agent).is_sandboxed:
        return []
    return sorted(
        agent_policy.expand([name.strip().lower() for name in acp.allowed_agents], acp.agents)
        & acp.agents.keys()
    )


def functions_for_model(
    config: Config, functions: Collection[str], requester_agent: str
) -> list[str]:
    """The functions that this requester's model may name, sorted."""
    if config.agent(requester_agent).is_sandboxed:
        return []
    allowed = config.agent(requester_agent).subagents.allow_runtimes
    return sorted(agent_policy.expand(allowed, functions) & set(functions))


def check_named_by_model(
    config: Config, functions: Collection[str], requester_agent: str, runtime: str | None
) -> None:
    """The host's own code may call any of its functions, but its model only those listed."""
    name = (runtime or "").strip()
    if not name or name.lower() in RESERVED_NAMES:
        return
    if name not in (allowed := functions_for_model(config, functions, requester_agent)):
        why = "is not permitted by subagents.allowRuntimes"
        if config.agent(requester_agent).is_sandboxed:
            why = "can't be used by a sandboxed agent"
        raise Forbidden(
            f'runtime "{one_line(name, 80)}" {why} (allowed: {", ".join(allowed) or "none"}). '
            "Leave it out to start an ordinary sub-agent"
        )


def _acp_target(config: Config, requester_agent: str, written: str | None) -> str:
    acp = config.document.acp
    if not acp.enabled:
        raise Forbidden(
            'runtime "acp" is off (acp.enabled). Leave it out to start an ordinary sub-agent'
        )
    must_name = config.agent(requester_agent).subagents.require_agent_id
    if (named := written or (None if must_name else acp.default_agent)) is None:
        why = "requireAgentId is set" if must_name else "acp.defaultAgent is not set"
        allowed = ", ".join(acp_agents(config, requester_agent)) or "none"
        raise InvalidRequest(f"agentId is required, as {why} (allowed: {allowed})")
    agent_id = session_keys.agent_id(named)
    if config.agent(agent_id).restrictions.acp_agent is not None:
        return agent_policy.choose_target(config, requester_agent, agent_id)
    return agent_id


def _check_acp(config: Config, requester_agent: str, agent_id: str) -> None:
    acp, name = config.document.acp, acp_command_of(config, agent_id)
    if not acp.enabled:
        raise Forbidden('runtime "acp" is off (acp.enabled)')
    if name not in (allowed := acp_agents(config, requester_agent)):
        why = "is not permitted by acp.allowedAgents"
        if name not in acp.agents:
            why = "is not configured in acp.agents"
        raise Forbidden(f'the ACP agent "{name}" {why} (allowed: {", ".join(allowed) or "none"})')
    entry = acp.agents[name]
    problem = config.unresolved(entry.command, *entry.args, *entry.env.values())
    if problem or not entry.command.strip():
        raise InvalidRequest(f"acp.agents.{name} can't be used: {problem or 'it has no command'}")
    for whose in dict.fromkeys((requester_agent, agent_id)):
        rules = tool_policy(config, config.agent(whose), None)
        for tool in _ACP_POWERS:
            is_listed = all(matches(tool, allowed) for allowed in rules.allowlists)
            if denies(tool, "builtin", rules.deny, ()) or not is_listed:
                raise Forbidden(
                    f'the tool lists of agent "{whose}" take away {tool}, and an ACP agent has '
                    "tools of its own that they can't limit"
                )


def _check_options(runtime: str, options: SpawnOptions) -> None:
    if options.sandbox == "require":
        raise Forbidden(f'sandbox is "require", but {_title(runtime)} runs outside any sandbox')
    given: dict[str, object] = {
        "model": options.model or None,
        "taskType": options.task_type or None,
        "thinking": options.thinking,
        "tools": options.tools,
    }
    if runtime != ACP_RUNTIME and options.budget:
        given["budget.turns"] = options.budget.turns
    for name, value in given.items():
        if value is not None:
            raise InvalidRequest(
                f"{name} can't be honoured, as {_title(runtime)} has its own models and tools. "
                "Leave it out"
            )


def _title(runtime: str) -> str:
    return "an ACP agent" if runtime == ACP_RUNTIME else f'the runtime "{one_line(runtime, 80)}"'

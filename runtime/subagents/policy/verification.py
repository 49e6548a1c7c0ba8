"""Who may ask for which check of a result."""

from collections.abc import Collection

from subagents.config.settings import Config
from subagents.domain import session_keys
from subagents.domain.options import Verify
from subagents.domain.runs import RunSpec
from subagents.domain.text import exceeds, one_line, storable
from subagents.domain.verification import Verification
from subagents.errors import Forbidden, InvalidRequest
from subagents.policy import agents as agent_policy
from subagents.policy.in_force import Policy
from subagents.policy.tools import tool_policy

_MAX_COMMAND_BYTES = 16 * 1024


def admit(given: Verify | str, by_operator: bool) -> Verification:
    """Raises `InvalidRequest` if it is malformed. `check_allowed` then checks who may use it."""
    asked = Verify(name=given) if isinstance(given, str) else given
    name, command = (asked.name or "").strip(), (asked.command or "").strip()
    if bool(name) == bool(command):
        raise InvalidRequest("verify takes either a command or the name of a verifier")
    if "\0" in command or storable(command) != command or exceeds(command, _MAX_COMMAND_BYTES):
        raise InvalidRequest(
            f"verify: a command is text of at most {_MAX_COMMAND_BYTES} bytes, with no NUL"
        )
    return Verification(asked.attempts, name or None, command or None, not by_operator)


def check_allowed(policy: Policy, spec: RunSpec) -> None:
    """Check a run's verifier, when it is spawned and whenever it starts again."""
    assert spec.verify is not None
    config, name = policy.config, spec.verify.name
    if name is None:
        if spec.verify.is_guarded and policy.tools.get("exec") != "builtin":
            raise Forbidden("verify: this host has an exec tool of its own, which can't verify")
        if problem := problem_with_command(config, spec):
            raise Forbidden(problem)
    elif spec.verify.is_guarded:
        requester_agent = session_keys.agent_of(config, spec.requester)
        if name not in (allowed := named_by_model(config, policy.verifiers, requester_agent)):
            raise Forbidden(
                f'verifier "{one_line(name, 80)}" is not permitted by subagents.allowVerifiers '
                f'(allowed: {", ".join(allowed) or "none"}). Give a command as {{"command": ...}}'
            )
    elif name not in policy.verifiers:
        known = one_line(", ".join(sorted(policy.verifiers)), 300) or "none"
        raise InvalidRequest(
            f'there is no verifier "{one_line(name, 80)}" (this host has: {known}). '
            'Give a command as {"command": ...}'
        )


def problem_with_command(config: Config, spec: RunSpec) -> str | None:
    assert spec.verify is not None
    agent = config.agent(spec.agent_id)
    if spec.tenant and (spec.runtime or agent.declines_sandbox):
        why = "this kind of child has none" if spec.runtime else 'sandbox.mode is "off"'
        return f"verify: a command for a tenant's run needs a sandbox, and {why}"
    rules = tool_policy(config, agent, None, spec.models or None)
    if spec.verify.is_guarded and not rules.permits("exec", "builtin"):
        return f'verify: a command is an exec call, and agent "{agent.id}" may not make one'
    return None


def named_by_model(config: Config, verifiers: Collection[str], requester_agent: str) -> list[str]:
    """The verifiers that this requester's model, or a tenant's token, may name, sorted."""
    allowed = config.agent(requester_agent).subagents.allow_verifiers
    return sorted(agent_policy.expand(allowed, verifiers) & set(verifiers))


def may_give_command(config: Config, requester_agent: str) -> bool:
    """Whether this requester's model can spawn any child that may run one."""
    targets = (requester_agent, *agent_policy.allowed_agents(config, requester_agent))
    return any(
        tool_policy(config, config.agent(target), None).permits("exec", "builtin")
        for target in targets
    )

"""Admission: a request becomes a fully resolved run, or is refused. Every entry point comes here.

These functions are pure, so a refusal can't leave anything behind.
"""

from collections.abc import Callable
from typing import TypeVar

import attrs
import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from subagents.config.settings import Agent, Config, thinking_level
from subagents.domain import attachments, idempotency, output, session_keys
from subagents.domain.groups import results_name
from subagents.domain.handoff import task_warnings
from subagents.domain.metadata import checked_metadata
from subagents.domain.options import HostSpawnOptions, SpawnOptions, TypedSpawnOptions
from subagents.domain.runs import (
    ACP_RUNTIME,
    ANY_USD,
    LEAD_RUNTIME,
    Admitted,
    File,
    Kind,
    OwnBudget,
    RunSpec,
    for_another_run,
    with_own_usd,
)
from subagents.domain.text import casefold_label, exceeds, one_line, storable
from subagents.domain.transcript import UserTurn
from subagents.errors import Forbidden, InvalidRequest, Refused
from subagents.policy import agents as agent_policy
from subagents.policy import folders, host_code, runtimes, tenants, verification
from subagents.policy.in_force import Policy
from subagents.policy.models import Chain
from subagents.policy.tool_names import MCP_SEPARATOR, matches
from subagents.policy.tools import tool_policy
from subagents.protocol.requests import Brief, Caller, Continue, Spawn

N = TypeVar("N", int, float)

_MAX_NAME = 256
_MAX_AFTER = 256
_NO_TURN_LIMIT = 2**31
_NO_BUDGET = OwnBudget()
_NO_HOST_OPTIONS = HostSpawnOptions("")
_NO_CHAIN = Chain((), ())


class Counts(Struct, frozen=True, gc=False):
    """The requester's queued and running children, and what its children have cost today."""

    live: int
    usd_today: float
    tenants_usd_today: float = 0
    is_being_erased: bool = False


def admit(policy: Policy, request: Spawn, counts: Counts, run_id: str, now: float) -> Admitted:
    """Raises `Forbidden` for policy and caps, and `InvalidRequest` for bad input."""
    config, caller, options = policy.config, request.caller, request.options
    check_caller(config, caller, counts)
    runtime, agent_id = runtimes.choose(config, caller.agent_id, options)
    agent = config.agent(agent_id)
    task = checked_text("task", options.task, agent.subagents.max_task_bytes, "maxTaskBytes")
    if options.sandbox == "require" and not agent.is_sandboxed:
        raise Forbidden(
            f'sandbox is "require", but agent "{agent_id}" is not sandboxed; set its sandbox.mode, '
            'or use sandbox "inherit"'
        )
    if options.thread and (problem := policy.thread_problem(caller.route)):
        raise InvalidRequest(f"thread can't be used: {problem}. Leave thread out")
    if options.thread and (key := agent.restrictions.threads_off_by):
        raise Forbidden(f"{key} is false. Leave thread out")
    if isinstance(location := request.location, Refused):
        raise location

    inherited_model = caller.model if agent_id == caller.agent_id else None
    asked_for = (options.model, options.task_type, inherited_model)
    chain = _NO_CHAIN if runtime else choose_chain(policy, agent, caller.tenant, *asked_for)
    limits = config.document.tools.sessions_spawn.attachments
    files = attachments.decode(options.attachments, limits) if options.attachments else ()
    warnings = [*chain.warnings, *task_warnings(task), *location.warnings]
    if options.tools:
        warnings += _check_tools(policy, agent, options.tools)
    if runtime != ACP_RUNTIME and agent_policy.only_by_wildcard(config, caller.agent_id, agent_id):
        warnings.append(f'agentId "{agent_id}" is not configured, and strictRegistry is false')

    label, from_host = checked_label(options.label), host_options(options)
    output_type = options.output_type if isinstance(options, TypedSpawnOptions) else None
    asked = options.verify
    verify = None if asked is None else verification.admit(asked, request.by_operator)
    spec = RunSpec(
        run_id=run_id,
        session_key=session_keys.child_key(agent_id, run_id, is_acp=runtime == ACP_RUNTIME),
        requester=caller.key,
        agent_id=agent_id,
        summary=one_line(task, 200),
        created_at=now,
        models=chain.models,
        workspace=config.current_dir,
        max_turns=_NO_TURN_LIMIT,
        own_budget=OwnBudget(**asdict(options.budget)) if options.budget else _NO_BUDGET,
        timeout=checked_timeout(agent, options.run_timeout_seconds),
        thinking=thinking_level(options.thinking or agent.subagents.thinking),
        label=label,
        route=caller.route,
        mode=options.mode or ("session" if options.thread else "run"),
        cleanup=options.cleanup,
        announce=options.announce,
        tools=options.tools,
        output_schema=output.checked_schema(options.output_schema or {})
        if options.output_schema or output_type
        else None,
        output_type=output_type,
        idempotency_key=checked_name("idempotencyKey", options.idempotency_key),
        runtime=runtime,
        payer=caller.payer,
        after=checked_after(options.after) if options.after else (),
        allow_failures=options.allow_failures,
        cwd=location.cwd,
        worktree=location.worktree,
        priority=from_host.priority,
        metadata=checked_metadata(from_host.metadata),
        span=caller.span,
        start_at=from_host.start_at,
        on_limit=from_host.on_limit,
        retries=0 if request.origin else from_host.retries,
        row=from_host.row and checked_row(from_host.row, agent.subagents.max_task_bytes),
        operators_caps=() if caller.tenant and not request.by_operator else None,
        verify=verify,
    )
    if spec.idempotency_key:
        spec = replace(spec, fingerprint=idempotency.fingerprint([(options, files)], spec.after))
    spec = _under_current_rules(policy, spec)
    if needs := host_code.needed_by(policy, spec):
        spec = replace(spec, needs=needs)
    check_prices(policy, spec, caller.agent_id)
    if files:
        check_names_are_free(files, spec.after)
    # A function reads its attachments itself, and wants its task as it was written.
    quotes_files = files and not spec.is_function
    opening = attachments.opening_turn(task, files) if quotes_files else UserTurn(task)
    return Admitted(spec, opening, files, tuple(warnings), options.thread)


def choose_chain(
    policy: Policy,
    agent: Agent,
    tenant: str | None,
    model: str | None,
    task_type: str | None = None,
    inherited_model: str | None = None,
) -> Chain:
    model, task_type = checked_name("model", model), checked_name("taskType", task_type)
    chain = policy.models(agent.id, tenant).chain(agent, model, task_type, inherited_model)
    allowed = agent.restrictions.allowed_models
    if model and allowed and not (matches(model, allowed) or matches(chain.models[0], allowed)):
        raise Forbidden(f'modelPolicy.allow lacks "{model}" (use {", ".join(allowed)})')
    return chain


def admit_follow_up(
    policy: Policy, request: Continue, previous: RunSpec, counts: Counts, run_id: str, now: float
) -> Admitted:
    """A later message to a session: the same checks, with the session's first choices."""
    check_caller(policy.config, request.caller, counts)
    if previous.kind is Kind.GROUP:
        raise InvalidRequest("that is a group; send the message to one of its members")
    if previous.kind is Kind.LEAD:
        raise InvalidRequest("that is a lead, which takes no more messages once it has ended")
    if previous.cleanup == "delete" and previous.mode == "run":
        raise InvalidRequest('that sub-agent had cleanup "delete", so it takes no more messages')
    limit = policy.config.agent(previous.agent_id).subagents.max_task_bytes
    text = checked_text("message", request.text, limit, "maxTaskBytes")
    spec = for_another_run(
        previous,
        run_id=run_id,
        created_at=now,
        spawned_at=previous.spawned_at or previous.created_at,
        summary=one_line(text, 200),
        span=request.caller.span,
        idempotency_key=None,
        group=None,
        after=(),
        announce="always" if previous.group else previous.announce,
    )
    if spec.own_budget and spec.own_budget.usd == ANY_USD:
        spec = with_own_usd(spec, None)
    spec = readmit(policy, spec)
    check_prices(policy, spec, request.caller.agent_id)
    return Admitted(spec, UserTurn(text))


def admit_lead(
    policy: Policy, brief: Brief, takes_tools: Callable[[str], bool], now: float
) -> Admitted:
    """A lead is no child, so `allowModels` and `maxRunTimeoutSeconds` don't bind it."""
    config = policy.config
    agent_id = session_keys.agent_id(brief.agent_id or config.default_agent)
    if agent_id not in config.agents:
        known = ", ".join(sorted(config.agents))
        raise InvalidRequest(f'agent "{agent_id}" is not configured (choose from: {known})')
    agent = config.agent(agent_id)
    goal = checked_text("goal", brief.goal, agent.subagents.max_task_bytes, "maxTaskBytes")
    # A child prefers `subagents.model` to the agent's own `model`. A lead does the reverse.
    leading = attrs.evolve(agent, child_models=agent.own_models, own_models=agent.child_models)
    chain = policy.leads_models().chain(leading, brief.model)
    if not takes_tools(chain.models[0]):
        raise InvalidRequest(
            f'model "{chain.models[0]}" takes no tools, so it can\'t lead; choose one that does'
        )
    # All of an agent's leads, and their children, spend one daily budget.
    requester = f"agent:{agent_id}:lead"
    spec = RunSpec(
        run_id=brief.id,
        session_key=f"{requester}:{brief.id}",
        requester=requester,
        agent_id=agent_id,
        summary=one_line(goal, 200),
        label=f"Lead: {one_line(goal, 200)}",
        created_at=now,
        models=tuple(filter(takes_tools, chain.models)),
        workspace=config.current_dir,
        max_turns=_NO_TURN_LIMIT,
        own_budget=_NO_BUDGET,
        timeout=brief.timeout,
        thinking=brief.thinking,
        announce="never",
        runtime=LEAD_RUNTIME,
    )
    return Admitted(_under_current_rules(policy, spec), UserTurn(goal), warnings=chain.warnings)


def readmit(policy: Policy, spec: RunSpec) -> RunSpec:
    """Check a run that was admitted under an earlier config against the one now in force."""
    if not (spec.models or spec.runtime):
        raise InvalidRequest("that sub-agent's stored record is corrupt")
    requester_agent = session_keys.agent_of(policy.config, spec.requester)
    if spec.agent_id != requester_agent and not runtimes.names_acp_command(policy.config, spec):
        agent_policy.choose_target(policy.config, requester_agent, spec.agent_id)
    agent = policy.config.agent(spec.agent_id)
    is_off = agent.declines_sandbox if spec.tenant else not agent.is_sandboxed
    if spec.sandbox and is_off:
        raise Forbidden(f'it was sandboxed, and agent "{spec.agent_id}" no longer is')
    is_lead = spec.kind is Kind.LEAD
    catalog = policy.leads_models() if is_lead else policy.models(spec.agent_id, spec.tenant)
    models = tuple(filter(catalog.permits, spec.models)) or spec.models
    if models and (problem := catalog.problem(models[0])):
        raise InvalidRequest(f'model "{models[0]}" can no longer be used: {problem}')
    usable = tuple(name for name in models if not catalog.problem(name))
    return _under_current_rules(policy, replace(spec, models=usable))


def host_options(options: SpawnOptions) -> HostSpawnOptions:
    return options if isinstance(options, HostSpawnOptions) else _NO_HOST_OPTIONS


def checked_row(row: str, limit: int) -> str:
    try:
        msgspec.json.decode(
            checked_text("row", row, limit, "maxTaskBytes"), type=dict[str, msgspec.Raw]
        )
    except (ValueError, RecursionError):
        raise InvalidRequest("the row must be a JSON object") from None
    return row


def checked_text(what: str, text: str, limit: int, key: str) -> str:
    if exceeds(text, limit):
        raise InvalidRequest(f"the {what} is over {limit} bytes (subagents.{key})")
    if not text or text.isspace():
        raise InvalidRequest(f"the {what} is empty")
    return storable(text)


def check_caller(config: Config, caller: Caller, counts: Counts) -> None:
    if caller.inside_child or session_keys.is_child(caller.key):
        raise Forbidden("a sub-agent can't spawn sub-agents")
    settings = config.agent(caller.agent_id).subagents
    if counts.live >= settings.max_children_per_agent:
        raise Forbidden(
            f"{counts.live} sub-agents are already queued or running, which is the limit "
            "(subagents.maxChildrenPerAgent); wait for one or kill one"
        )
    if (daily := settings.budget.usd_per_day) is not None and counts.usd_today >= daily:
        raise Forbidden(f"today's budget of ${daily:g} is spent (subagents.budget.usdPerDay)")
    if counts.is_being_erased:
        raise Forbidden("the tenant is being erased")
    daily = tenants.daily_budget(config, caller.tenant)
    if daily is not None and counts.tenants_usd_today >= daily:
        raise Forbidden(tenants.over_budget(daily))


def _under_current_rules(policy: Policy, spec: RunSpec) -> RunSpec:
    agent, tenant = policy.config.agent(spec.agent_id), spec.tenant
    unresolved = policy.config.unresolved(agent.workspace, agent.instructions, *agent.read_paths)
    if problem := unresolved or agent.restrictions.refusal:
        raise InvalidRequest(f'agent "{spec.agent_id}" can\'t be used: {problem}')
    if spec.hooks and (lacking := [hook for hook in spec.hooks if hook not in policy.hooks]):
        raise InvalidRequest(f"it was spawned under an {lacking[0]} hook, which this host lacks")
    if spec.verify:
        verification.check_allowed(policy, spec)
    budget, own = agent.subagents.budget, spec.asked_budget
    raised = {field: getattr(spec, field) for field in spec.past_config}
    turns = min(own.turns or budget.turns, budget.turns)
    spec = replace(
        spec,
        # A function makes no model call of ours, so it has no turns to count.
        max_turns=_NO_TURN_LIMIT if spec.is_function else turns,
        max_tokens=_lowest(own.tokens, budget.tokens),
        max_usd=_lowest(own.usd, budget.usd),
        own_budget=own,
        hooks=policy.hooks if spec.models or (spec.verify and spec.verify.command) else (),
    )
    if raised:  # an operator has put these above the config's caps
        spec = replace(spec, **raised)
    if spec.kind is Kind.LEAD:  # the rules below are only for children
        return spec
    if spec.kind is not Kind.AGENT:
        runtimes.check_allowed(policy.config, policy.functions, spec)
    if spec.kind is Kind.ACP and not tenants.may_use_configs_keys(policy.config, tenant):
        raise Forbidden("an ACP agent uses the host's own keys, so a tenant needs sharedKeys")
    if spec.kind is Kind.ACP and tenant and not agent.declines_sandbox:
        raise Forbidden(
            "an ACP agent can't be sandboxed, so it could read other tenants' files. To let "
            'tenants use it all the same, set sandbox.mode to "off"'
        )
    sandboxed = agent.is_sandboxed
    if tenant and spec.runtime is None:
        sandboxed |= tenants.has_shell_to_sandbox(policy.config, agent, spec.tools)
        sandboxed |= bool(spec.verify and spec.verify.command)
    agent = tenants.confined(policy.config, agent, tenant, spec.workspace)
    folders.check_again(policy.config, agent, spec)
    if sandboxed and (problem := policy.sandbox_problem() or policy.unenforceable(agent.sandbox)):
        whose = " for a tenant" * bool(tenant)
        raise Forbidden(f'agent "{spec.agent_id}" must be sandboxed{whose}: {problem}')
    return replace(
        spec,
        workspace=agent.workspace or spec.workspace,
        sandbox=agent.sandbox.workspace_access if sandboxed else None,
        timeout=_lowest(spec.timeout or None, agent.subagents.max_run_timeout_seconds) or 0,
    )


def check_prices(policy: Policy, spec: RunSpec, requester_agent: str) -> None:
    daily = policy.config.agent(requester_agent).subagents.budget.usd_per_day
    budgets = (spec.max_usd, daily, tenants.daily_budget(policy.config, spec.tenant))
    for name in spec.models if budgets != (None, None, None) else ():
        if not policy.has_price(name):
            raise InvalidRequest(
                f'a USD budget needs a price for "{name}"; give the model a cost in the config'
            )


def checked_timeout(agent: Agent, asked: float | None) -> float:
    if asked is None:
        return agent.subagents.run_timeout_seconds
    ceiling = agent.subagents.max_run_timeout_seconds
    if ceiling is not None and not 0 < asked <= ceiling:
        raise Forbidden(
            f"runTimeoutSeconds must be above 0 and at most {ceiling:g} "
            "(subagents.maxRunTimeoutSeconds)"
        )
    return asked


def _check_tools(policy: Policy, agent: Agent, only: tuple[str, ...]) -> list[str]:
    """Refuse a name that is no tool at all, and warn of one that the config withholds."""
    if len(only) > _MAX_NAME:
        raise InvalidRequest(f"tools lists more than {_MAX_NAME} names")
    rules = tool_policy(policy.config, agent, None, ())
    allowed = [
        name for name, origin in policy.tools.items() if rules.permits(name, origin, policy.tools)
    ]
    servers = policy.config.document.mcp.servers
    choices = ", ".join([*allowed, *(f"{server}{MCP_SEPARATOR}*" for server in servers)])
    choices = one_line(choices, 1000) or "none"
    withheld = []
    for pattern in only:
        if len(pattern) > _MAX_NAME or not pattern.isprintable():
            raise InvalidRequest(f'"{one_line(pattern, 80)}" is not a tool\'s name')
        from_server = servers and (MCP_SEPARATOR in pattern or "*" in pattern)
        if from_server or any(matches(name, (pattern,)) for name in allowed):
            continue
        if not any(matches(name, (pattern,)) for name in policy.tools):
            raise InvalidRequest(f'tools: there is no tool "{pattern}" (choose from: {choices})')
        withheld.append(pattern)
    names = one_line(", ".join(withheld), 300)
    return [f"tools: the sub-agent can't have {names} (allowed: {choices})"] if withheld else []


def checked_after(run_ids: tuple[str, ...]) -> tuple[str, ...]:
    if len(run_ids) > _MAX_AFTER:
        raise InvalidRequest(f"after lists more than {_MAX_AFTER}; put them in a group")
    return tuple(dict.fromkeys(storable(run_id[:_MAX_NAME]) for run_id in run_ids))


def check_names_are_free(files: tuple[File, ...], after: tuple[str, ...]) -> None:
    """Refuse an attachment that the results of an earlier run would replace."""
    taken = {results_name(position) for position in range(1, len(after) + 1)}
    for file in files:
        if casefold_label(file.name) in taken:
            raise InvalidRequest(
                f'"{file.name}" will hold results from after; rename the attachment'
            )


def checked_label(written: str | None) -> str | None:
    label = checked_name("label", written)
    return label and one_line(label, _MAX_NAME)


def checked_name(what: str, written: str | None) -> str | None:
    if written is None:
        return None
    if len(written) > _MAX_NAME:
        raise InvalidRequest(f"{what} is over {_MAX_NAME} characters")
    return storable(written.strip()) or None


def _lowest(first: N | None, second: N | None) -> N | None:
    return second if first is None else first if second is None else min(first, second)

"""Admission for a fork: a spawn that starts from a copy of a transcript, under its restrictions."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from subagents.domain import prompt
from subagents.domain.context import KEPT_FOLDER_SUFFIX, KEPT_NAME
from subagents.domain.handoff import task_warnings
from subagents.domain.history import repair
from subagents.domain.options import Budget, TypedSpawnOptions
from subagents.domain.runs import Admitted, Copied, Kind, RunSpec
from subagents.domain.session_keys import first_run_id
from subagents.domain.text import one_line
from subagents.domain.transcript import AssistantTurn, Entry, Summary, ToolResult, UserTurn
from subagents.errors import Forbidden, InvalidRequest
from subagents.policy import admission, updates
from subagents.policy.admission import Counts
from subagents.policy.in_force import Policy
from subagents.policy.tool_names import matches, server_prefix
from subagents.policy.tools import may_match, tool_policy
from subagents.protocol.requests import Origin, Spawn

_ACCESS = ("none", "ro", "rw")


def copy_of(entries: Sequence[Entry], turns: int, has_ended: bool) -> list[Entry]:
    """The transcript up to the results of the first `turns` replies. Raises `InvalidRequest`.

    Only messages and summaries are copied, so every call has its result, and no approval is left.
    """
    replies = [at for at, entry in enumerate(entries) if isinstance(entry, AssistantTurn)]
    whole = len(replies)
    if replies and not has_ended:
        last = entries[replies[-1] :]
        whole -= len(repair(last, leave_open=True)) < len(repair(last))
    if turns > whole:
        raise InvalidRequest(
            f"turn must be at most {whole}, as the session has no more whole turns"
        )
    copied: list[Entry] = []
    since, kept = 0, entries[: replies[turns]] if turns < len(replies) else entries
    for at, entry in enumerate(kept):
        if isinstance(entry, Summary) and turns and at < replies[turns - 1]:
            copied += [*repair(kept[since:at]), entry]
            since = at
    copied += repair(kept[since:])
    # What came after those results was addressed to a reply that isn't copied.
    while len(copied) > 1 and isinstance(final := copied[-1], UserTurn):
        if not (turns or final.steer is not None or prompt.is_notice(final)):
            break  # it shows the attachments of the task
        copied.pop()
    return [replace(e, cost=0) if isinstance(e, AssistantTurn | Summary) else e for e in copied]


def options_for(
    source: RunSpec,
    requester_agent: str,
    branch: str | None,
    own: TypedSpawnOptions,
    given: Sequence[str],
) -> TypedSpawnOptions:
    """The options that must be settled before admission. Raises `InvalidRequest`."""
    if source.kind is not Kind.AGENT:
        raise InvalidRequest(
            f'only our own agent loop can be forked, and that is "{source.runtime}"'
        )
    if source.after:
        raise InvalidRequest("it has yet to be given the results that it comes after")
    for name in ("after", "attachments", "runtime", "thread"):
        if name in given and getattr(own, name):
            raise InvalidRequest(f"a fork takes no {name}")
    if source.worktree and "worktree" in given and not own.worktree:
        raise InvalidRequest("the fork of a run in a worktree gets a worktree too")
    schema = source.output_schema and msgspec.json.decode(source.output_schema)
    inherited: dict[str, Any] = {
        name: getattr(source, name)
        for name in ("agent_id", "thinking", "cleanup", "mode", "cwd", "priority", "on_limit")
    }
    if source.agent_id == requester_agent:  # which `allowAgents` needn't list
        del inherited["agent_id"]
    if "output_schema" not in given:
        inherited |= {"output_schema": schema, "output_type": source.output_type}
    if source.worktree:
        inherited |= {"worktree": True, "worktree_base_ref": branch or source.worktree.base}
    return replace(own, **{name: v for name, v in inherited.items() if name not in given})


def admit(policy: Policy, request: Spawn, counts: Counts, run_id: str, now: float) -> Admitted:
    """As `admission.admit`, and then apply every restriction of the run that is forked."""
    assert request.origin
    origin, source, options = request.origin, request.origin.spec, request.options
    admitted = admission.admit(policy, request, counts, run_id, now)
    spec, budget = admitted.spec, options.budget or Budget()
    asked = {"max_turns": budget.turns, "max_tokens": budget.tokens, "max_usd": budget.usd}
    asked["timeout"] = options.run_timeout_seconds
    caps = {name: cap for name, cap in asdict(budget).items() if cap is not None}
    inherited: dict[str, Any] = {"own_budget": replace(source.asked_budget, **caps)}
    if options.run_timeout_seconds is None:
        inherited["timeout"] = source.timeout
    if spec.agent_id == source.agent_id and not (options.model or options.task_type):
        inherited["models"] = source.models
    if source.verify and spec.verify and not (request.by_operator or source.verify.is_guarded):
        raise Forbidden("only the operator can replace the operator's verify")
    spec = replace(
        spec,
        **inherited,
        tools=_tools(policy, origin, spec),
        sandbox=spec.sandbox or source.sandbox,
        verify=spec.verify or source.verify,
        metadata=spec.metadata or source.metadata,
        hooks=tuple(dict.fromkeys((*source.hooks, *spec.hooks))),
        operators_caps=updates.check_caps(source, asdict(source), asked, request.by_operator),
    )
    spec = admission.readmit(policy, spec)
    if source.sandbox and _ACCESS.index(spec.sandbox or "rw") > _ACCESS.index(source.sandbox):
        raise Forbidden(f'its sandbox had workspaceAccess "{source.sandbox}", which a fork keeps')
    admission.check_prices(policy, spec, request.caller.agent_id)
    of_task = task_warnings(options.task)
    warnings = tuple(warning for warning in admitted.warnings if warning not in of_task)
    copied = _with_own_kept_results(origin, run_id)
    return replace(admitted, spec=spec, files=origin.files, warnings=warnings, copied=copied)


def _with_own_kept_results(origin: Origin, run_id: str) -> Copied:
    """A session can't read another's folder of cut results, so the paths must name the fork's."""
    folder = first_run_id(origin.spec.session_key) + KEPT_FOLDER_SUFFIX
    names: set[str] = set()

    def in_text(text: str) -> str:
        if folder in text:
            names.update(KEPT_NAME.findall(text))
        return text.replace(folder, run_id + KEPT_FOLDER_SUFFIX)

    def in_entry(entry: Any) -> Any:
        if isinstance(entry, AssistantTurn):
            calls = tuple(replace(call, arguments=in_text(call.arguments)) for call in entry.calls)
            entry = replace(entry, calls=calls)
        elif isinstance(entry, Summary):
            held, recent = tuple(map(in_entry, entry.held)), tuple(map(in_entry, entry.recent))
            entry = replace(entry, held=held, recent=recent)
        has_text = isinstance(entry, UserTurn | AssistantTurn | ToolResult | Summary)
        return replace(entry, text=in_text(entry.text)) if has_text else entry

    entries = tuple(map(in_entry, origin.entries))
    return Copied(origin.spec.run_id, entries, tuple(sorted(names)))


def _tools(policy: Policy, origin: Origin, spec: RunSpec) -> tuple[str, ...] | None:
    source = origin.spec
    kept = (
        source.tools if spec.agent_id == source.agent_id else _tools_of_agent(policy, source, spec)
    )
    if spec.tools is None or kept is None:
        return kept if spec.tools is None else spec.tools
    if wider := [name for name in spec.tools if not (name in kept or matches(name, kept))]:
        names = one_line(", ".join(wider), 200)
        raise Forbidden(f"tools: a fork can't have {names}, which the run didn't have")
    return spec.tools


def _tools_of_agent(policy: Policy, source: RunSpec, spec: RunSpec) -> tuple[str, ...] | None:
    """The source agent's tools, without those that would lose their approval step in the fork."""
    config, known = policy.config, policy.tools
    old = tool_policy(config, config.agent(source.agent_id), source.tools, source.models)
    new = tool_policy(config, config.agent(spec.agent_id), source.tools, spec.models)
    if old == new:
        return source.tools
    names = [
        name
        for name, origin in known.items()
        if old.permits(name, origin, known)
        and old.asks_before(name, origin, known) <= new.asks_before(name, origin, known)
    ]
    # A server's tools aren't known yet, so they are kept only if nothing limited any of them.
    limits = {*old.deny, *old.ask} - {*new.deny}
    for prefix in map(server_prefix, config.document.mcp.servers):
        is_limited = any(may_match(limit, prefix.lower()) for limit in limits)
        if old.permits(f"{prefix}*", "mcp", known) and not is_limited:
            names.append(f"{prefix}*")
    return tuple(names)

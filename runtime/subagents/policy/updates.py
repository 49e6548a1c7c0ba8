"""Admission for an update of a run or a group. It gives the fields of the spec to change."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import asdict, replace

from subagents.config.settings import thinking_level
from subagents.domain import session_keys
from subagents.domain.groups import GroupTerms
from subagents.domain.options import Budget, GroupUpdate, RunUpdate
from subagents.domain.runs import ANY_USD, Kind, RunSpec
from subagents.errors import Forbidden, InvalidRequest
from subagents.policy import admission
from subagents.policy.in_force import Policy

_MOST_NOTES = 20
_BUDGETS = {"max_turns": "turns", "max_tokens": "tokens", "max_usd": "usd"}
_CAPS = (*_BUDGETS, "timeout", "total_usd", "max_concurrent")
# What a caller calls a field, where that differs.
_NAMES = {field: f"budget.{name}" for field, name in _BUDGETS.items()}
_NAMES |= {"models": "model", "timeout": "run_timeout_seconds"}


def of_run(policy: Policy, spec: RunSpec, update: RunUpdate, by_operator: bool) -> dict[str, Any]:
    """Raises `Refused`. Offline the config isn't known, so the run is checked when it starts."""
    agent, budget = policy.config.agent(spec.agent_id), update.budget or Budget()
    fields = {field: getattr(budget, name) for field, name in _BUDGETS.items()}
    fields |= {"timeout": update.run_timeout_seconds, "priority": update.priority}
    fields = _given(fields | {"models": update.model, "thinking": update.thinking})
    _check_kind(spec, fields)
    if "thinking" in fields:
        fields["thinking"] = thinking_level(update.thinking)
    if "models" in fields:
        if policy.is_offline:
            raise InvalidRequest("only a running supervisor knows its models; start one first")
        if not (update.model or "").strip():
            raise InvalidRequest("model is empty")
        fields["models"] = admission.choose_chain(policy, agent, spec.tenant, update.model).models
    if "timeout" in fields:
        admission.checked_timeout(agent, update.run_timeout_seconds)
    past_config = [field for field in spec.past_config if field not in fields]
    for field, name in _BUDGETS.items():
        most = getattr(agent.subagents.budget, name)
        is_past = field in fields and most is not None and fields[field] > most
        if is_past and not by_operator:
            raise Forbidden(f"only the operator can pass {most:g} (subagents.budget.{name})")
        if is_past or (field in fields and by_operator and policy.is_offline):
            past_config.append(field)
    fields |= _notes_and_caps(spec, asdict(spec), fields, by_operator)
    fields["past_config"] = tuple(past_config)
    caps = {name: fields[field] for field, name in _BUDGETS.items() if field in fields}
    fields["own_budget"] = replace(spec.asked_budget, **caps)
    if not policy.is_offline:
        updated = admission.readmit(policy, replace(spec, **fields))
        requester_agent = session_keys.agent_of(policy.config, spec.requester)
        admission.check_prices(policy, updated, requester_agent)
    return fields


def of_group(
    spec: RunSpec, terms: GroupTerms, update: GroupUpdate, by_operator: bool
) -> tuple[dict[str, Any], GroupTerms]:
    """Raises `Refused`. Also gives the new terms."""
    given = _given(asdict(update))
    return _notes_and_caps(spec, asdict(terms), given, by_operator), replace(terms, **given)


def check_priced(policy: Policy, members: Iterable[RunSpec]) -> None:
    """Require a price for each member's models, as their group is getting a cap in USD."""
    for spec in members:
        admission.check_prices(policy, replace(spec, max_usd=ANY_USD), spec.agent_id)


def check_caps(
    spec: RunSpec, current: Mapping[str, Any], wanted: Mapping[str, Any], by_operator: bool
) -> tuple[tuple[str, float], ...]:
    """Only the operator may raise a cap that the operator set. Returns the operator's new caps."""
    caps = _caps_among(current) if spec.operators_caps is None else dict(spec.operators_caps)
    for field, cap in _caps_among(wanted).items():
        if by_operator:
            caps[field] = cap
        elif cap > caps.get(field, math.inf):
            name = _NAMES.get(field, field)
            raise Forbidden(f"only the operator can raise {name} above {caps[field]:g}")
    return tuple((field, cap) for field, cap in caps.items() if cap < ANY_USD)


def _caps_among(values: Mapping[str, Any]) -> dict[str, float]:
    caps = {field: values[field] for field in _CAPS if values.get(field) is not None}
    return caps | {"timeout": math.inf} if caps.get("timeout") == 0 else caps


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    if not (given := {name: value for name, value in values.items() if value is not None}):
        raise InvalidRequest("the update has nothing to change")
    return given


def _check_kind(spec: RunSpec, fields: Mapping[str, Any]) -> None:
    if spec.kind is Kind.GROUP:
        raise InvalidRequest("that is a group, which has total_usd, max_concurrent and priority")
    if spec.kind is Kind.LEAD:
        raise InvalidRequest("that is a lead, which its own command drives")
    foreign = {Kind.ACP: ("models", "thinking"), Kind.FUNCTION: ("models", "thinking", "max_turns")}
    for field in foreign.get(spec.kind, ()):
        if field in fields:
            kind = "a function" if spec.is_function else "an ACP agent"
            name = _NAMES.get(field, field)
            raise InvalidRequest(f"{name} can't be changed, as {kind} makes its own model calls")


def _notes_and_caps(
    spec: RunSpec, current: Mapping[str, Any], wanted: Mapping[str, Any], by_operator: bool
) -> dict[str, Any]:
    notes = [
        f"Updated {_NAMES.get(field, field)} from {_shown(current[field])} to {_shown(value)}"
        for field, value in wanted.items()
        if value != current[field]
    ]
    return {
        "changes": (*spec.changes, *notes)[-_MOST_NOTES:],
        "operators_caps": check_caps(spec, current, wanted, by_operator),
    }


def _shown(value: object) -> str:
    if value is None or value == ANY_USD:
        return "none"
    if isinstance(value, tuple):
        return str(value[0])
    return f"{value:.10g}" if isinstance(value, float) else str(value)

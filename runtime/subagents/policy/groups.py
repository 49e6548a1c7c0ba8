"""Admission for a group. Its members go through the same checks as any spawn."""

from msgspec.structs import replace

from subagents.config.settings import Config
from subagents.domain import session_keys
from subagents.domain.attachments import TO_BE_QUOTED
from subagents.domain.groups import GroupTerms
from subagents.domain.metadata import checked_metadata
from subagents.domain.options import Budget, SpawnOptions, TypedSpawnOptions
from subagents.domain.runs import ANY_USD, GROUP_RUNTIME, Admitted, RunSpec, for_another_run
from subagents.domain.text import one_line
from subagents.domain.transcript import UserTurn
from subagents.errors import Forbidden, InvalidRequest
from subagents.policy import admission
from subagents.policy.admission import Counts
from subagents.policy.in_force import Policy
from subagents.protocol.requests import Caller, Spawn

_NO_CHILDREN = Counts(0, 0)


def check_size(config: Config, caller: Caller, size: int) -> None:
    limit = config.agent(caller.agent_id).subagents.max_group_size
    if size > limit:
        raise InvalidRequest(f"a group has at most {limit} members (subagents.maxGroupSize)")
    if size == 0:
        raise InvalidRequest("a group needs at least one task")


def check_room(config: Config, caller: Caller, terms: GroupTerms, counts: Counts) -> None:
    """Raises `Forbidden` if the requester's caps leave no room for the group."""
    admission.check_caller(config, caller, counts)
    limit = config.agent(caller.agent_id).subagents.max_children_per_agent
    if terms.counts_members and counts.live + terms.size > limit:
        raise Forbidden(
            f"{terms.size} more sub-agents, beside {counts.live} that are queued or running, would "
            f"be over the limit of {limit} (subagents.maxChildrenPerAgent); give fewer tasks"
        )


def group_key(caller: Caller, group_id: str) -> str:
    return session_keys.child_key(caller.agent_id, f"group:{group_id}")


def for_members(options: TypedSpawnOptions) -> TypedSpawnOptions:
    """The options that members inherit, without those that apply only to the group itself."""
    return replace(
        options,
        label=None,
        idempotency_key=None,
        announce="always",
        after=(),
        priority=None,
        start_at=None,
    )


def group_spec(
    caller: Caller, options: TypedSpawnOptions, group_id: str, now: float, by_operator: bool
) -> RunSpec:
    """The group's own run."""
    return RunSpec(
        run_id=group_id,
        session_key=group_key(caller, group_id),
        requester=caller.key,
        agent_id=caller.agent_id,
        summary="",
        created_at=now,
        models=(),
        workspace="",
        max_turns=0,
        label=admission.checked_label(options.label),
        route=caller.route,
        announce=options.announce,
        idempotency_key=admission.checked_name("idempotencyKey", options.idempotency_key),
        runtime=GROUP_RUNTIME,
        payer=caller.payer,
        after=admission.checked_after(options.after),
        allow_failures=options.allow_failures,
        start_at=options.start_at,
        on_limit=options.on_limit,
        metadata=checked_metadata(options.metadata),
        operators_caps=None if by_operator else (),
    )


def admit_member(
    policy: Policy, request: Spawn, group: RunSpec, terms: GroupTerms, run_id: str
) -> Admitted:
    """Admit one member. `check_room` applies the requester's caps, to the group as a whole."""
    options = request.options
    if options.thread:
        raise InvalidRequest("a member of a group can't have a thread")
    if options.idempotency_key or options.after or options.announce != "always":
        raise InvalidRequest("idempotencyKey, after and announce are options of the whole group")
    from_host = admission.host_options(options)
    if from_host.start_at is not None or from_host.on_limit != group.on_limit:
        raise InvalidRequest("startAt and onLimit are options of the whole group")
    if terms.total_usd is not None:  # any USD budget makes admission require a price
        own = options.budget or Budget()
        usd = ANY_USD if own.usd is None else own.usd
        request = replace(request, options=replace(options, budget=replace(own, usd=usd)))
    admitted = admission.admit(policy, request, _NO_CHILDREN, run_id, group.created_at)
    admission.check_names_are_free(admitted.files, group.after)
    spec = replace(admitted.spec, announce="never", group=group.run_id, after=group.after)
    if admitted.files and not spec.is_function:
        task = admission.checked_text(
            "task", options.task, _task_limit(policy, spec), "maxTaskBytes"
        )
        return replace(admitted, spec=spec, opening=UserTurn(task, common=TO_BE_QUOTED))
    return replace(admitted, spec=spec)


def admit_sibling(policy: Policy, first: Admitted, options: SpawnOptions, run_id: str) -> Admitted:
    """A member with the options of `first`, but for its task, label and row."""
    limit, row = _task_limit(policy, first.spec), admission.host_options(options).row
    task = admission.checked_text("task", options.task, limit, "maxTaskBytes")
    spec = _renamed(
        first.spec,
        run_id,
        summary=one_line(task, 200),
        label=admission.checked_label(options.label),
        row=row and admission.checked_row(row, limit),
    )
    return Admitted(spec, replace(first.opening, text=task), first.files)


def _task_limit(policy: Policy, spec: RunSpec) -> int:
    return policy.config.agent(spec.agent_id).subagents.max_task_bytes


def readmit_member(policy: Policy, earlier: Admitted, group: RunSpec, run_id: str) -> Admitted:
    """A member of an earlier group, to be run again from its task."""
    spec = _renamed(earlier.spec, run_id, group=group.run_id, created_at=group.created_at)
    return replace(earlier, spec=admission.readmit(policy, spec))


def _renamed(spec: RunSpec, run_id: str, **changes: object) -> RunSpec:
    key = spec.session_key.removesuffix(session_keys.first_run_id(spec.session_key)) + run_id
    return for_another_run(spec, run_id=run_id, session_key=key, **changes)


def no_longer_kept(group_id: str) -> InvalidRequest:
    return InvalidRequest(f"group {group_id} is past retainDays or erased, and no longer kept")

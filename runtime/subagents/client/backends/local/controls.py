"""Pausing, updating and forking. What needs a read is admitted in the caller's task."""

import trio
from msgspec.structs import replace

from subagents.child.hooks import INSIDE_CHILD
from subagents.client import requests
from subagents.client.backend import not_found
from subagents.client.backends.local.owner import Owner
from subagents.domain import prompt, session_keys
from subagents.domain.lifecycle import ALL_TENANTS, PausedBy
from subagents.domain.runs import ANY_USD, Kind, RunSpec, with_own_usd
from subagents.domain.transcript import UserTurn
from subagents.errors import Forbidden, InvalidRequest, Refused
from subagents.policy import admission, forks, updates
from subagents.protocol import requests as mail
from subagents.supervisor.receipts import earlier_receipt

_MEMBERS_A_READ = 500


async def pause(owner: Owner, scope: str | None, pause: requests.Pause) -> bool:
    spec = await owner.spec(pause.run_id, scope)
    if not pause.on and INSIDE_CHILD.get():
        raise Forbidden("a sub-agent can't resume a run")
    has_changed = await owner.actor.ask(mail.Pause(spec.run_id, pause.on, scope is None))
    with trio.CancelScope(shield=True):  # the request has taken effect, so it must be answered
        is_lifted = not pause.on and await _lift_by_config(owner, spec)
    return bool(has_changed) or is_lifted


async def _lift_by_config(owner: Owner, spec: RunSpec) -> bool:
    """Give a run that is paused at its limit the config's budget of now. True if that frees it."""
    if owner.policy.is_offline or spec.kind is Kind.GROUP:
        return False
    if await earlier_receipt(owner.services, mail.Update, spec.run_id):
        return PausedBy.LIMIT not in (await owner.row(spec.run_id)).paused
    row = await owner.read(lambda reader: reader.run(spec.run_id))
    if row is None or PausedBy.LIMIT not in row.paused:
        return False
    try:
        current = admission.readmit(owner.policy, row.spec)
    except Refused:
        return False
    fields = {name: getattr(current, name) for name in ("max_turns", "max_tokens", "max_usd")}
    if replace(row.spec, **fields) == row.spec:
        return False
    fields["own_budget"] = current.own_budget
    await owner.actor.ask(mail.Update(row.spec, fields))
    return PausedBy.LIMIT not in (await owner.row(spec.run_id)).paused


async def pause_all(owner: Owner, _: str | None, pause: requests.PauseAll) -> bool:
    return bool(await owner.actor.ask(mail.PauseScope(pause.tenant or ALL_TENANTS, pause.on)))


async def update_run(owner: Owner, scope: str | None, request: requests.UpdateRun) -> bool:
    update = request.update
    is_stored = await earlier_receipt(owner.services, mail.Update, request.run_id) or None
    if update.budget and update.budget.usd is not None:
        await owner.prices.load()
    while is_stored is None:  # until no other update comes in between
        if (row := await owner.row(request.run_id, scope)).outcome:
            return False
        fields = updates.of_run(owner.policy, row.spec, update, scope is None)
        if update.model and row.spec.group and await _total_usd(owner, row.spec) is not None:
            updates.check_priced(owner.policy, [replace(row.spec, **fields)])
        is_stored = await owner.actor.ask(mail.Update(row.spec, fields))
    return bool(is_stored)


async def update_group(owner: Owner, scope: str | None, request: requests.UpdateGroup) -> bool:
    group_id = request.group_id
    is_stored = await earlier_receipt(owner.services, mail.Update, group_id) or None
    while is_stored is None:
        row = await owner.row(group_id, scope)
        if row.spec.kind is not Kind.GROUP:
            raise not_found("group", group_id)
        terms = await owner.read(lambda reader: reader.group_terms(group_id))
        if row.outcome or terms is None:
            return False
        fields, new_terms = updates.of_group(row.spec, terms, request.update, scope is None)
        is_first_cap = terms.total_usd is None and new_terms.total_usd is not None
        if is_first_cap and not owner.policy.is_offline:
            await _check_members_priced(owner, group_id, terms.size)
        is_stored = await owner.actor.ask(mail.Update(row.spec, fields, new_terms))
    return bool(is_stored)


async def fork(owner: Owner, scope: str | None, fork: requests.Fork) -> requests.RunRef:
    row = await owner.row(fork.run_id, scope)
    source, branch = row.spec, row.outcome.branch if row.outcome else None
    agent_id = session_keys.agent_of(owner.config, source.requester)
    options = forks.options_for(source, agent_id, branch, fork.options, fork.given)
    if source.worktree and fork.turn and not (row.outcome or fork.options.worktree_base_ref):
        raise InvalidRequest(
            "its worktree is committed only when it ends, so a fork would lack its changes; "
            "wait for it or kill it first, or give worktree_base_ref"
        )
    spawned, (history, _) = await owner.read(lambda r: (r.as_spawned(row), r.history_of_run(row)))
    if spawned is None:
        raise InvalidRequest("its transcript has been erased, so there is nothing to fork")
    entries = [*forks.copy_of(history, fork.turn, bool(row.outcome)), UserTurn(prompt.FORKED)]
    if fork.message is not None:
        limit = owner.config.agent(source.agent_id).subagents.max_task_bytes
        entries.append(
            UserTurn(admission.checked_text("message", fork.message, limit, "maxTaskBytes"))
        )
    if source.group and (total_usd := await _total_usd(owner, source)) is not None:
        source = with_own_usd(source, min(source.max_usd or ANY_USD, total_usd))
    if source.max_usd is not None:
        await owner.prices.load()
    # No model reads this task. Listings show it, and an idempotency key is checked against it.
    task = f"Fork of {source.run_id[:8]} after turn {fork.turn}: {fork.message or source.summary}"
    caller = mail.Caller(
        source.requester, agent_id, source.route, source.models[0], payer=source.payer
    )
    spawn = await owner.prepare(scope, caller, replace(options, task=task))
    origin = mail.Origin(source, tuple(entries), spawned.files)
    return await owner.spawn(replace(spawn, origin=origin))


async def _total_usd(owner: Owner, member: RunSpec) -> float | None:
    terms = await owner.read(lambda reader: reader.group_terms(member.group or ""))
    return terms.total_usd if terms else None


async def _check_members_priced(owner: Owner, group_id: str, size: int) -> None:
    await owner.prices.load()
    for start in range(0, size, _MEMBERS_A_READ):
        page = (group_id, start, _MEMBERS_A_READ)
        rows = await owner.read(lambda reader: reader.members(*page))  # noqa: B023 - used at once
        alike = {row.spec.models: row.spec for row in rows if not row.outcome}
        updates.check_priced(owner.policy, alike.values())

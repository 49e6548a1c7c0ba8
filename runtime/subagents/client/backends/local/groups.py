"""Spawning a group, and retrying one. The slow part is done here, in the caller's task."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial

from msgspec.structs import replace

from subagents.client import requests
from subagents.client.backend import not_found
from subagents.client.backends.local.members import MemberAdmission, options_of
from subagents.client.backends.local.owner import Owner, marked_if_child
from subagents.client.requests import RunRef
from subagents.domain.groups import GroupTerms, dependency_failed
from subagents.domain.idempotency import fingerprint
from subagents.domain.lifecycle import Status
from subagents.domain.options import GroupUpdate, SpawnOptions
from subagents.domain.runs import GROUP_RUNTIME, Admitted, RunSpec, for_another_run
from subagents.errors import InvalidRequest, Refused
from subagents.policy import admission, groups, updates
from subagents.policy.admission import Counts
from subagents.protocol.requests import Caller, SpawnGroup
from subagents.runloop import new_id, run_blocking, wall_time
from subagents.supervisor.receipts import earlier_receipt
from subagents.supervisor.repeats import first_group, work_of

_PAGE = 500


async def spawn_group(owner: Owner, scope: str | None, spawn: requests.SpawnGroup) -> RunRef:
    caller, members = marked_if_child(spawn.caller), spawn.members
    options, terms = spawn.options, replace(spawn.terms, priority=spawn.options.priority or 0)
    # Only a retry sets these, so whatever a client sent for them is dropped.
    terms = replace(terms, retry_of=None, retried_by=None, earlier_usd=0)
    admission.check_caller(owner.config, caller, Counts(0, 0))
    groups.check_size(owner.config, caller, len(members))
    group = groups.group_spec(caller, options, new_id(), wall_time(), scope is None)
    shared = groups.for_members(options)

    def tasks() -> Iterator[SpawnOptions]:
        return (options_of(member, shared) for member in members)

    # A repeat is answered from its receipt, but its members are admitted again for their warnings.
    made_id = await earlier_receipt(owner.services, SpawnGroup)
    # The supervisor checks the key again, as another group may take it while these are admitted.
    if group.idempotency_key and not made_id:
        store = owner.services.store
        if first := await first_group(store, owner.config, group, len(members), tasks()):
            return await owner.ref_to_stored(first)
    if terms.total_usd is not None:
        await owner.prices.load()
    gathered = MemberAdmission(owner.policy, group, terms)
    with suppress(Refused) if made_id else nullcontext():
        await gathered.add_new(members, shared, partial(owner.prepare, scope, caller))
    if isinstance(made_id, str):
        made = await owner.ref_to_stored((await owner.row(made_id, scope)).spec)
        made.warnings = tuple(gathered.warnings)
        return made
    group = replace(group, summary=gathered.admitted[0].spec.summary)
    if group.idempotency_key:
        work = work_of(owner.config, tasks())
        group = replace(group, fingerprint=await run_blocking(fingerprint, work, group.after))
    return await _submit(owner, caller, group, terms, gathered)


async def retry_group(
    owner: Owner, scope: str | None, retry: requests.RetryGroup
) -> requests.Retried:
    if (await owner.row(retry.group_id, scope)).spec.runtime != GROUP_RUNTIME:
        raise not_found("group", retry.group_id)
    # If this request's reply was lost, its own retry would otherwise be in the way.
    made_id = await earlier_receipt(owner.services, SpawnGroup)
    made = await owner.row(made_id, scope) if isinstance(made_id, str) else None
    latest = await owner.read(lambda reader: reader.latest_retry(retry.group_id, before=made))
    if latest is None:
        raise groups.no_longer_kept(retry.group_id)
    row, terms, indexes = latest
    if made:
        return requests.Retried(await owner.ref_to_stored(made.spec), indexes)
    earlier = row.spec
    caller = marked_if_child(
        Caller(earlier.requester, earlier.agent_id, earlier.route, payer=earlier.payer)
    )
    if row.outcome is None:
        which = "the group" if earlier.run_id == retry.group_id else f"its retry {earlier.run_id}"
        raise InvalidRequest(f"{which} hasn't ended; wait for it, or kill it")
    failed: dict[int, Admitted] = {}
    while page := await owner.read(
        lambda reader: reader.unsuccessful_members(
            earlier.run_id, max(failed, default=-1) + 1, _PAGE
        )
    ):
        for index, member in page.items():
            if member is None:
                raise InvalidRequest(f'task {index + 1} is no longer kept, as cleanup was "delete"')
            failed[index] = member
    if not failed:
        raise InvalidRequest("every member of the group succeeded")
    terms = replace(terms, size=len(failed))
    if retry.total_usd is not None:
        update = GroupUpdate(total_usd=retry.total_usd)
        fields, terms = updates.of_group(earlier, terms, update, scope is None)
        earlier = replace(earlier, **fields)
        await owner.prices.load()
        updates.check_priced(owner.policy, (member.spec for member in failed.values()))
    if terms.total_usd is not None and terms.earlier_usd >= terms.total_usd:
        raise InvalidRequest(
            f"the group has spent its ${terms.total_usd:g}, which its retries share; "
            "give the retry a higher total_usd (--total-usd)"
        )
    # Members that have started already hold the results of what the group came after.
    after = earlier.after if any(member.spec.after for member in failed.values()) else ()
    for run_id in () if earlier.allow_failures else after:
        outcome = (await owner.row(run_id)).outcome
        if outcome and outcome.status is not Status.SUCCESS:
            why = dependency_failed(outcome.label or run_id, outcome.status).error
            raise InvalidRequest(f"{why}, so it would fail again; spawn the group anew")
    group = for_another_run(
        earlier, run_id=(group_id := new_id()), created_at=wall_time(), after=after
    )
    group = replace(group, session_key=groups.group_key(caller, group_id), idempotency_key=None)
    group = replace(group, summary=failed[min(failed)].spec.summary)
    gathered = MemberAdmission(owner.policy, group, terms)
    await gathered.add_again((index + 1, member) for index, member in failed.items())
    stored = await _submit(owner, caller, group, terms, gathered)
    return requests.Retried(stored, indexes)


async def _submit(
    owner: Owner,
    caller: Caller,
    group: RunSpec,
    terms: GroupTerms,
    gathered: MemberAdmission,
) -> RunRef:
    members, warnings = gathered.with_common_files_marked(), tuple(gathered.warnings)
    request = SpawnGroup(caller, group, terms, members, warnings)
    return owner.ref_to(await owner.actor.ask(request))

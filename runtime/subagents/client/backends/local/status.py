"""Queries: what the store says, with what only the running supervisor knows."""

from typing import TypeVar

from subagents.client import queries
from subagents.client.backend import Query
from subagents.client.backends.local.owner import Owner
from subagents.client.backends.reads import Reading
from subagents.domain.lifecycle import FOR_ANSWER, PAUSED, RUNNING, Status
from subagents.domain.runs import RunInfo
from subagents.domain.views import NO_LIMIT, RunSearch
from subagents.errors import NotFound
from subagents.protocol.requests import Describe, Measure, StoreRequest
from subagents.store.reader import Reader
from subagents.store.records import RunRow

T = TypeVar("T")


async def from_store(owner: Owner, scope: str | None, query: Query[T]) -> T:
    def read(reader: Reader) -> tuple[Reading, T | NotFound]:
        reading = Reading(reader)
        try:
            return reading, reading.answer(query)
        except NotFound as refusal:  # the store would take it for a fault
            return reading, refusal

    reading, answer = await owner.read(read, scope)
    if isinstance(answer, NotFound):
        raise answer
    if reading.unfinished:
        await _describe(owner, reading.unfinished)
    return answer


async def _describe(owner: Owner, unfinished: list[tuple[queries.RunRecord, RunRow]]) -> None:
    specs = tuple(row.spec for _, row in unfinished)
    described = await owner.actor.ask(Describe(specs), cancellable=True)
    for (record, row), known in zip(unfinished, described, strict=True):
        if isinstance(known, RunInfo):
            record.info = known
        elif row.state == RUNNING:  # it has left memory since its row was read
            record.info = (await owner.row(row.spec.run_id)).info(known)
        elif known:
            record.info = row.info(known)


async def model_requests(
    owner: Owner, scope: str | None, query: queries.GetRequests
) -> queries.StoredRequests:
    await owner.actor.ask(StoreRequest(query.run_id), cancellable=True)
    return await from_store(owner, scope, query)


async def unheard(owner: Owner, scope: str | None, query: queries.ListUnheard) -> queries.Unheard:
    run_ids = (await from_store(owner, scope, query)).run_ids
    free = [run_id for run_id in run_ids if not owner.services.outbox.is_with_sink(run_id)]
    return queries.Unheard(free, len(run_ids) - len(free))


async def load(owner: Owner, tenant: str | None, _: object = None) -> queries.Load:
    pending, dependents = await owner.read(
        lambda reader: (reader.pending_count(), reader.dependent_count()), tenant
    )
    now = await owner.actor.ask(Measure(tenant), cancellable=True)
    slots, parked = owner.config.defaults.subagents.max_concurrent, now.parked
    if tenant:
        slots = min(slots, owner.config.tenant(tenant).max_concurrent or slots)
        waiting = RunSearch(statuses=(Status.WAITING,))
        rows = await owner.read(lambda reader: reader.search_runs(waiting, NO_LIMIT), tenant)
        parked = sum(r.state in (FOR_ANSWER, PAUSED) for r in rows)
    else:
        dependents = min(dependents, parked)  # some may have been woken since the read
        parked -= dependents
    queued = now.queued + dependents
    return queries.Load(queued, now.running, slots, pending, now.cooling, now.spent_today, parked)


async def gauges(owner: Owner, *_: object) -> queries.Gauges:
    waits = await owner.read(lambda reader: reader.waits())
    usd_today = (await owner.actor.ask(Measure(), cancellable=True)).usd_today
    return queries.Gauges(await load(owner, None), waits, usd_today)

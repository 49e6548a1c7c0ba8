"""Finding the run or group that first used an idempotency key, and refusing it for other work."""

from collections.abc import Iterable, Iterator
from itertools import chain

from subagents.config.settings import Config
from subagents.domain import attachments, idempotency
from subagents.domain.groups import results_name
from subagents.domain.idempotency import Work
from subagents.domain.options import SpawnOptions
from subagents.domain.runs import Kind, RunSpec
from subagents.domain.text import one_line
from subagents.errors import InvalidRequest, Refused
from subagents.policy.admission import checked_after
from subagents.protocol.requests import Spawn, SpawnGroup
from subagents.runloop import run_blocking
from subagents.store.reader import Reader
from subagents.store.records import RunRow
from subagents.store.store import Store

_PAGE = 500


def first_use(
    reader: Reader, config: Config, key: tuple[str, str], request: Spawn | SpawnGroup
) -> RunRow | Refused | None:
    """The run that has this requester's key, or a refusal if that was for other work."""
    if (first := reader.run_with_key(*key)) is None:
        return None
    if (first.spec.kind is Kind.GROUP) != isinstance(request, SpawnGroup):
        return _refusal(first.spec)
    if isinstance(request, SpawnGroup):
        is_same = first.spec.fingerprint == request.group.fingerprint
        return first if is_same else _refusal(first.spec)
    try:
        work = list(work_of(config, [request.options]))
        after = checked_after(request.options.after)
    except Refused as refusal:
        return refusal
    if first.spec.fingerprint:
        is_same = first.spec.fingerprint == idempotency.fingerprint(work, after)
    else:
        is_same = _matches_stored_tasks(reader, first.spec, [first], work, after)
    return first if is_same else _refusal(first.spec)


async def first_group(
    store: Store, config: Config, group: RunSpec, size: int, tasks: Iterable[SpawnOptions]
) -> RunSpec | None:
    """The same for a group whose members are yet to be admitted, but it raises the refusal."""
    key = group.idempotency_key or ""
    if (row := await store.read(lambda reader: reader.run_with_key(group.requester, key))) is None:
        return None
    first, work = row.spec, work_of(config, tasks)
    if first.kind is not Kind.GROUP:
        raise _refusal(first)

    def matches_members(reader: Reader) -> bool | Refused:
        pages = (reader.members(first.run_id, start, _PAGE) for start in range(0, size, _PAGE))
        try:
            return _matches_stored_tasks(
                reader, first, chain.from_iterable(pages), work, group.after
            )
        except Refused as refusal:
            return refusal

    info = await store.read(lambda reader: reader.group(first.run_id))
    if info is None:  # it has just been erased or forgotten, which frees its key
        return None
    if info.total != size:
        raise _refusal(first)
    if first.fingerprint:
        if first.fingerprint == await run_blocking(idempotency.fingerprint, work, group.after):
            return first
    elif isinstance(verdict := await store.read(matches_members), Refused):
        raise verdict
    elif verdict:
        return first
    raise _refusal(first)


def work_of(config: Config, tasks: Iterable[SpawnOptions]) -> Iterator[Work]:
    limits = config.document.tools.sessions_spawn.attachments
    for options in tasks:
        given = options.attachments
        yield options, attachments.decode(given, limits) if given else ()


def _matches_stored_tasks(
    reader: Reader,
    first: RunSpec,
    its_runs: Iterable[RunRow],
    tasks: Iterable[Work],
    after: tuple[str, ...],
) -> bool:
    """Compare the tasks themselves, as releases up to 0.2.0 stored no fingerprint."""
    return _came_after(reader, first, after) and all(
        idempotency.is_same_task(work, row.spec, reader.as_spawned(row))
        for work, row in zip(tasks, its_runs, strict=False)
    )


def _came_after(reader: Reader, first: RunSpec, after: tuple[str, ...]) -> bool:
    """A run forgets its `after` once it starts, but its attachments then name those runs."""
    if first.after or first.kind is Kind.GROUP or not after:
        return first.after == after
    row = reader.run(first.run_id)
    if row is None or (stored := reader.as_spawned(row)) is None:
        return True
    results = {file.name: file.data for file in stored.files}
    shared = {file.name: file.shared for file in stored.files}
    for position, run_id in enumerate(after, 1):
        if shared.get(results_name(position)) == run_id:
            continue
        members = reader.members(run_id, 0, 1) if reader.group(run_id) else []
        leading = members[0].spec.run_id if members else run_id
        if not results.get(results_name(position), b"").startswith(
            b'{"runId":"%b"' % leading.encode()
        ):
            return False
    return True


def _refusal(first: RunSpec) -> InvalidRequest:
    kind = "a group" if first.kind is Kind.GROUP else "a single run"
    name = one_line(first.label or first.summary, 60)
    return InvalidRequest(
        f'that idempotencyKey belongs to {kind}, {first.run_id} ("{name}"), which was given a '
        "different task or other inputs; use a new key for new work"
    )

"""Erasing a tenant: its runs are killed, and then its rows and its folders go."""

from itertools import chain
from pathlib import Path

import trio

from subagents.client.backends.local.owner import Owner
from subagents.domain.runs import RunSpec
from subagents.domain.views import RunSearch
from subagents.policy.tenants import configured_folders, shared_folders
from subagents.protocol.requests import MarkErasing
from subagents.runloop import open_plain_nursery, run_blocking
from subagents.store.operations import EraseTenant, KeepTenantFolders, Scrub
from subagents.workplaces.scratch import remove_tree

_KILLS_AT_ONCE = 500
_PAUSE_SECONDS = 0.01


async def erase_tenant(owner: Owner, tenant: str) -> None:
    await owner.actor.ask(MarkErasing(tenant, on=True))
    is_erased = False
    try:
        while not is_erased:
            while rows := await owner.read(lambda reader: reader.unfinished_spawns(None), tenant):
                await _kill(owner, [row.spec for row in reversed(rows)])
                await trio.sleep(_PAUSE_SECONDS)  # a killed run may still be closing its worktree
            await _discard_worktrees(owner, tenant)
            is_erased = await owner.services.store.write(EraseTenant(tenant))
        owner.tool_memory.forget_tenant(tenant)
        await run_blocking(_remove_folders, shared_folders(owner.config), tenant)
        await owner.services.store.write(
            KeepTenantFolders(configured_folders(owner.config), tenant)
        )
    finally:
        with trio.CancelScope(shield=True):
            await owner.actor.ask(MarkErasing(tenant, on=False, is_erased=is_erased))
    # Only now has the supervisor forgotten the tenant, so that it can store nothing more of it.
    await owner.services.store.write(Scrub())


async def _kill(owner: Owner, newest_first: list[RunSpec]) -> None:
    """Those that hold slots are the oldest. They go last, or others would start in their place."""
    for start in range(0, len(newest_first), _KILLS_AT_ONCE):
        async with open_plain_nursery(first_only=True) as nursery:
            for spec in newest_first[start : start + _KILLS_AT_ONCE]:
                nursery.start_soon(owner.kill, spec)


async def _discard_worktrees(owner: Owner, tenant: str) -> None:
    """Only the tenant's rows say which of them are its own, so this comes before they go."""
    worktrees = owner.services.worktrees
    searches = [RunSearch(id_prefix=start) for start in await worktrees.sessions()]
    found = await owner.read(lambda r: [r.search_runs(each, 1) for each in searches], tenant)
    for row in chain.from_iterable(found):
        if row.spec.worktree:
            await worktrees.discard(row.spec)


def _remove_folders(places: list[str], tenant: str) -> None:
    """Only the folders that we make. A workspace that the config names is the host's own."""
    for place in map(Path, places):
        if not place.is_symlink():
            remove_tree(place / tenant)

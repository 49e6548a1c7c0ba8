"""From the way that a model names a sub-agent to the run that it means, if it may see that run."""

from subagents.client import queries
from subagents.client.session_tools.host import ToolHost
from subagents.client.targets import SHOWN_MATCHES, check_unambiguous, names_of
from subagents.domain.runs import RunInfo, RunSpec
from subagents.domain.tenants import key_of
from subagents.domain.text import one_line, storable
from subagents.errors import NotFound
from subagents.protocol.requests import Caller
from subagents.runloop import wall_time

LIST_ROWS = 50


def can_see(host: ToolHost, caller: Caller, key: str, agent_id: str, owner: str | None) -> bool:
    """Apply `tools.sessions.visibility` to a session. `owner` is a child's requester.

    The caller's reader finds only its own tenant's sessions, so "all" goes no further.
    """
    visibility = host.config.document.tools.sessions.visibility
    if key == key_of(caller.key) or visibility == "all":
        return True
    if visibility == "self":
        return False
    return owner == caller.key or (visibility == "agent" and agent_id == caller.agent_id)


async def own_runs(host: ToolHost, caller: Caller, minutes: float, limit: int) -> list[RunInfo]:
    recent = queries.ListRuns(caller.key, limit, wall_time() - minutes * 60)
    return [record.info for record in await host.backend.query(recent)]


async def resolve(host: ToolHost, caller: Caller, written: str, *, owned: bool) -> RunSpec:
    """The run that a target means. With `owned`, it must be the caller's own child.

    Raises `NotFound`, in the same words for a hidden run as for one that doesn't exist.
    """
    target = storable(written.strip()[:600])
    # A number is a place in the list that the model saw, since the rows move as runs end.
    listing = host.memory.listings.get(caller.key)
    if listing is None and target.removeprefix("#").isdecimal():
        listing = [run.run_id for run in await own_runs(host, caller, 30, LIST_ROWS)]
    found = [
        spec
        for spec in await host.backend.query(queries.MatchTarget(caller.key, target, listing))
        if (
            spec.requester == caller.key
            if owned
            else can_see(host, caller, spec.session_key, spec.agent_id, spec.requester)
        )
    ]
    check_unambiguous(target, {spec.run_id: spec.label or spec.summary for spec in found})
    if found:
        return found[0]
    own = await own_runs(host, caller, 24 * 60, SHOWN_MATCHES)
    yours = names_of({run.run_id: run.label or run.task for run in own}) or "none"
    shown = one_line(target, 120)
    raise NotFound(f'no sub-agent that you can reach matches "{shown}" (yours: {yours})')

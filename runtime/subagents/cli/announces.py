"""Printing the results that a command's own supervisor announces."""

import shlex
from collections.abc import Iterable
from pathlib import Path

import msgspec
import trio

from subagents import events
from subagents.cli.exits import FAILED, OK, WAITING
from subagents.cli.output.board import Board
from subagents.cli.output.groups import summary
from subagents.cli.output.results_file import write_for_job
from subagents.cli.output.terminal import json_line, tell, whole_text
from subagents.cli.prompts import attend
from subagents.cli.state_dirs import StateDir
from subagents.client.handles.supervisor import Supervisor
from subagents.client.queries import GetAnnounces, GetGroup, ListMembers
from subagents.domain.announce import Announce
from subagents.domain.lifecycle import Status
from subagents.domain.tenants import key_of, scoped_key, tenant_of
from subagents.runloop import open_plain_nursery, run_blocking

_MEMBERS_A_READ = 50
_GATHER_SECONDS = 0.2
# How long a store that is down may hold up a command that is stopping.
STORE_PATIENCE_SECONDS = 3


async def print_announces(
    supervisor: Supervisor,
    board: Board,
    directory: StateDir,
    requesters: Iterable[str],
    as_json: bool,
) -> int:
    """Print each announce as it comes, until no run is left, or none can go on unanswered."""
    code, keys, is_stuck = OK, set(requesters), False

    async def notice_being_stuck() -> None:
        nonlocal is_stuck
        await attend(supervisor, board)
        is_stuck = True
        stream.close()

    with supervisor.events(text=False) as stream:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(notice_being_stuck)
            while True:
                was_stuck, load = is_stuck, await supervisor.load()
                for key in keys:
                    printed = await _print_pending(supervisor, key, board, directory, as_json)
                    code = max(code, printed)
                is_over = not (load.queued or load.running or load.parked)
                if is_over or was_stuck:
                    break
                # A group's members end by the thousand, so their ends are gathered for a moment.
                moment = _GATHER_SECONDS if load.queued > _MEMBERS_A_READ else 0
                with trio.CancelScope() as gathering:
                    async for event in stream:
                        if isinstance(event, events.StateChanged) and event.run.status.ended:
                            # Another command may have spawned it.
                            keys.add(scoped_key(event.run.tenant, event.run.requester))
                        elif not isinstance(event, events.Missed):
                            continue
                        if not moment:
                            break
                        gathering.deadline = min(gathering.deadline, trio.current_time() + moment)
            nursery.cancel_scope.cancel()
    return code if is_over else WAITING


async def _print_pending(
    supervisor: Supervisor, key: str, board: Board, directory: StateDir, as_json: bool
) -> int:
    """An announce is acknowledged only once it is printed. A question or a pause is no result."""
    code, me = OK, supervisor.requester(key_of(key), tenant=tenant_of(key))
    while pending := await me.announcements():
        for announce in pending:
            if announce.kind == "group":
                out = await run_blocking(write_for_job, directory, announce.id)
                flags = directory.flags_for_more_work()
                printed = await print_group(supervisor, announce.id, board, flags, as_json, out)
                code = max(code, printed)
            elif announce.kind not in ("question", "paused"):
                await board.say(_announce_text(announce, _task_number(announce), as_json))
                code = code if announce.status is Status.SUCCESS else FAILED
            with trio.move_on_after(STORE_PATIENCE_SECONDS, shield=True):
                await me.acknowledge(announce)
    return code


async def print_group(
    supervisor: Supervisor, group_id: str, board: Board, flags: str, as_json: bool, out: Path | None
) -> int:
    """Print an ended group's results in task order, and its counts. Gives the exit code.

    Results that went to `out` are printed only as JSON.
    """
    backend = supervisor._backend
    info = (await backend.query(GetGroup(group_id))).info
    for start in range(0, 0 if out and not as_json else info.total, _MEMBERS_A_READ):
        members = await backend.query(ListMembers(group_id, _MEMBERS_A_READ, start))
        numbers = {run.spec.run_id: number for number, run in enumerate(members, start + 1)}
        announces = (await backend.query(GetAnnounces(list(numbers)))).values()
        await board.say("\n".join(_announce_text(a, numbers[a.id], as_json) for a in announces))
    tell(summary(info, flags + (f" --out {shlex.quote(str(out))}" if out else "")))
    return OK if info.status is Status.SUCCESS else FAILED


def _task_number(announce: Announce) -> int | None:
    return announce.route.get("task") if isinstance(announce.route, dict) else None


def _announce_text(announce: Announce, number: int | None, as_json: bool) -> str:
    """An announce with its whole result. The JSON form also has the number of its task."""
    if as_json:
        return json_line({"task": number, **msgspec.to_builtins(announce)})
    return whole_text(announce)

"""What `send`, `fork` and `retry` share: new work beside an earlier run, and printing its end."""

import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import attrs

from subagents.cli.announces import print_group
from subagents.cli.app import App
from subagents.cli.client import Client
from subagents.cli.commands.wait import acknowledge, endings
from subagents.cli.exits import OK, WAITING
from subagents.cli.output.board import Board
from subagents.cli.output.results import print_result
from subagents.cli.output.results_file import write_for_group, write_for_job
from subagents.cli.output.terminal import json_line, say
from subagents.cli.own_supervisor import Work, host, job_for
from subagents.cli.places import PlaceFlags, open_places
from subagents.cli.prompts import attended
from subagents.cli.state_dirs import StateDir
from subagents.client.handles.group import Group
from subagents.client.handles.run import Run
from subagents.client.handles.supervisor import Supervisor
from subagents.client.requests import Acknowledge, AwaitEnds
from subagents.errors import InvalidRequest, StoreError
from subagents.runloop import run_blocking

Start = Callable[[Supervisor], Awaitable[Run | Group]]


@attrs.frozen
class FollowUp:
    """A `send`, `fork` or `retry`, with the flags that they share."""

    app: App
    config_file: Path | None
    detach: bool
    as_json: bool

    def open_places(self, where: PlaceFlags) -> AbstractContextManager[list[Client]]:
        state_dir, where = self.app.store(where.state_dir, where)
        return open_places(attrs.evolve(where, state_dir=state_dir))

    def start_and_print(self, place: Client, start: Start, out: Path | None = None) -> int:
        """Start the work and print its result. If no supervisor is live there, open one."""
        if not place.is_live:
            return self._host(place, partial(self._work_here, start), out)
        started = place.run(start)
        run_id = started._ref.spec.run_id
        if self.detach:
            say(json_line(place.run(partial(_info, started))) if self.as_json else run_id)
            return OK
        [_] = endings({run_id: place}, math.inf)
        if out:
            write_for_group(place, run_id, out)
        flags = place.directory.flags if place.directory else ""
        code = place.run(partial(self._print, started, Board(), flags, out), seconds=None)
        acknowledge(place, run_id, "main")
        return code

    async def _work_here(
        self, start: Start, supervisor: Supervisor, board: Board, directory: StateDir
    ) -> int:
        started, backend = await start(supervisor), supervisor._backend
        spec = started._ref.spec
        ending = partial(backend.call, AwaitEnds([spec.run_id], 1, None))
        await attended(ending, supervisor, board, None)
        if not (await started.info()).status.ended:
            return WAITING
        out = await run_blocking(write_for_job, directory, spec.run_id)
        code = await self._print(started, board, directory.flags_for_more_work(), out, supervisor)
        await backend.call(Acknowledge(spec.requester, (spec.run_id,)))
        return code

    async def _print(
        self, ended: Run | Group, board: Board, flags: str, out: Path | None, supervisor: Supervisor
    ) -> int:
        if isinstance(ended, Group):
            return await print_group(supervisor, ended.group_id, board, flags, self.as_json, out)
        outcome = await ended._read()  # `wait` would acknowledge it before it is printed
        async with board.stepping_aside():
            return print_result(outcome, self.as_json)

    def _host(self, place: Client, work: Work, out: Path | None) -> int:
        """Open a stopped store for this work alone. Opening would resume any other that it held."""
        if self.detach:
            raise InvalidRequest(f"--detach needs a server or a command at work on {place}")
        config, directory = self.app.config(self.config_file), place.directory
        assert directory
        with directory.claimed():
            if directory.has_lead or directory.leftovers().runs:
                command = directory.resume_command
                raise StoreError(f"{place} holds unfinished work. Finish it first with `{command}`")
            directory.write_job(job_for(self.config_file, self.app, out=out))
            return host(work, config, self.app.without_sink(), directory)


async def _info(started: Run | Group, _: Supervisor) -> object:
    return await started.info()

"""What `run`, `delegate` and `resume` share: a supervisor of their own, and hearing from it."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
import trio

from subagents import events
from subagents.api.opening import open_supervisor
from subagents.api.supervisor import Supervisor
from subagents.cli.board import Board
from subagents.cli.exits import FAILED, OK, run_async
from subagents.cli.state_dirs import Job, StateDir, claim_settled, protecting_state
from subagents.cli.terminal import json_line, showing_log, whole_text
from subagents.config.files import user_path
from subagents.config.settings import Config
from subagents.domain.announce import Announce
from subagents.domain.lifecycle import Status
from subagents.errors import StateDirInUse, StoreError
from subagents.lead.agent import Brief

_LOGGERS = ("subagents.config", "subagents.store", "subagents.mcp", "subagents.cluster")

Work = Callable[[Supervisor, Board, StateDir], Awaitable[int]]


def host_new(
    work: Work, config: Config, file: Path | None, state_dir: Path | None, lead: Brief | None = None
) -> int:
    """Do a new command's work, in a directory that holds no other's."""
    with claim_settled(state_dir) as directory:
        path = bytes(user_path(file).absolute()) if file else None
        directory.write_job(Job(bytes(Path.cwd()), path, lead))
        return host(work, config, directory)


def host(work: Work, config: Config, directory: StateDir) -> int:
    """Do the work in a claimed directory. If that stops short, the error says how to resume."""

    async def main() -> int:
        board = Board()
        async with (
            open_supervisor(protecting_state(config), state_dir=directory.path) as supervisor,
            board.showing(supervisor),
        ):
            return await work(supervisor, board, directory)

    try:
        with showing_log(*_LOGGERS):
            code = run_async(main)
    except BaseException as error:
        with suppress(StoreError):
            if directory.is_settled():
                directory.forget_job()
            elif not isinstance(error, StateDirInUse):
                error.add_note(f"To finish the work, run: {directory.resume_command}")
        raise
    directory.forget_job()
    return code


async def print_announces(
    supervisor: Supervisor, board: Board, requesters: Iterable[str], as_json: bool
) -> int:
    """Print each announce as it comes, until no run is live. Only then is one acknowledged."""
    code, handles = OK, [supervisor.requester(key) for key in requesters]
    with supervisor.events(text=False) as stream:
        while True:
            load = await supervisor.load()
            for me in handles:
                while pending := await me.announcements():
                    for announce in pending:
                        await board.say(_as_json(announce) if as_json else whole_text(announce))
                        with trio.CancelScope(shield=True):
                            await me.acknowledge(announce)
                        code = code if announce.status is Status.SUCCESS else FAILED
            if not (load.queued or load.running):
                return code
            async for event in stream:
                ended = isinstance(event, events.StateChanged) and event.run.status.ended
                if ended or isinstance(event, events.Missed):
                    break


def _as_json(announce: Announce) -> str:
    number = announce.route.get("task") if isinstance(announce.route, dict) else None
    return json_line({"task": number, **msgspec.to_builtins(announce)})

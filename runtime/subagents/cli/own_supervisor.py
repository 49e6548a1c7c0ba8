"""A command's own supervisor: opening it, stopping it, and saying how to resume."""

import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from subagents.cli.announces import STORE_PATIENCE_SECONDS
from subagents.cli.app import App
from subagents.cli.exits import SIGNALS, WAITING, Signals, report, run_async
from subagents.cli.output.board import Board
from subagents.cli.output.results_file import write_for_job
from subagents.cli.output.terminal import showing_log
from subagents.cli.prompts import tell_what_is_open
from subagents.cli.state_dirs import Job, StateDir, claim_settled, protecting_state
from subagents.client.backends.remote.control_socket import open_control
from subagents.client.handles.supervisor import Supervisor
from subagents.client.lead.agent import Brief
from subagents.client.lifespan import open_supervisor
from subagents.client.queries import ListGroups
from subagents.client.requests import OutlastOutages
from subagents.config.files import user_path
from subagents.config.settings import Config
from subagents.errors import InvalidRequest, StateDirInUse, StoreError, SubagentsError
from subagents.runloop import open_plain_nursery

_LOGGERS = (
    "subagents.config",
    "subagents.store",
    "subagents.mcp",
    "subagents.cluster",
    "subagents.server",
)
# Kubernetes waits 30 s after a SIGTERM by default, and stopping may take five more.
_SIGTERM_SECONDS = 25

Work = Callable[[Supervisor, Board, StateDir], Awaitable[int]]


def host_new(
    work: Work,
    config: Config,
    file: Path | None,
    app: App,
    chosen: StateDir | None,
    lead: Brief | None = None,
    out: Path | None = None,
) -> int:
    """Do a new command's work, in a directory that holds no other's."""
    with claim_settled(chosen) as directory:
        directory.write_job(job_for(file, app, lead, out))
        return host(work, config, app.without_sink(), directory)


def job_for(
    config_file: Path | None, app: App, lead: Brief | None = None, out: Path | None = None
) -> Job:
    path = bytes(user_path(config_file).absolute()) if config_file else None
    return Job(bytes(Path.cwd()), path, lead, time.time(), app.name, bytes(out) if out else None)


@asynccontextmanager
async def open_in(
    directory: StateDir, config: Config, app: App, standby: bool = False, shared: bool = False
) -> AsyncIterator[Supervisor]:
    directory.store.close()  # or a third connection would stay open beside the supervisor's two
    async with (
        app.code() as code,
        open_supervisor(
            protecting_state(config),
            state_dir=directory.path,
            database=directory.database,
            namespace=directory.namespace,
            standby=standby,
            shared=shared,
            **code,
        ) as supervisor,
        _with_grace(supervisor),
    ):
        yield supervisor


@asynccontextmanager
async def _with_grace(supervisor: Supervisor) -> AsyncIterator[None]:
    """Calls in flight may finish after a signal, until a second one comes."""
    try:
        yield
    finally:
        if (signals := SIGNALS.get()) and signals.first:
            # Closing the supervisor suspends it again, and reports any failure.
            with trio.CancelScope(shield=True), suppress(SubagentsError):
                await _suspend(supervisor, signals)


async def _suspend(supervisor: Supervisor, signals: Signals) -> None:
    async def hurry() -> None:
        await signals.second.wait()
        await supervisor.suspend(grace=0)

    async with open_plain_nursery(first_only=True) as nursery:
        nursery.start_soon(hurry)
        await supervisor.suspend(_SIGTERM_SECONDS if signals.first == signal.SIGTERM else None)
        nursery.cancel_scope.cancel()


def host(work: Work, config: Config, app: App, directory: StateDir) -> int:
    """Do the work in a claimed directory. If that stops short, the error says how to resume."""
    has_opened = is_store_down = False

    async def main() -> int:
        nonlocal has_opened, is_store_down
        board = Board()
        async with (
            open_in(directory, config, app) as supervisor,
            open_control(supervisor._backend),
        ):
            has_opened = True
            supervisor._backend.call_now(OutlastOutages())
            try:
                async with board.showing(supervisor):
                    code = await work(supervisor, board, directory)
            except BaseException:
                is_store_down = bool(directory.database) and not await _store_answers(supervisor)
                raise
            if code == WAITING:
                await tell_what_is_open(supervisor, directory)
                await supervisor.suspend()
            return code

    try:
        with showing_log(*_LOGGERS):
            code = run_async(main)
    except BaseException as error:
        if has_opened and not (is_store_down or isinstance(error, InvalidRequest)):
            _write_results_so_far(directory)
        may_have_work = bool(directory.database) and has_opened  # assumed, if it can't be read
        # After a signal, asking a database that is down would hold up the exit.
        if not (may_have_work and isinstance(error, KeyboardInterrupt)):
            with suppress(StoreError):
                if not (may_have_work := not directory.is_settled()):
                    directory.forget_job()
        if may_have_work and not isinstance(error, StateDirInUse):
            error.add_note(f"To finish the work, run: {directory.resume_command}")
        raise
    if code == WAITING:
        _write_results_so_far(directory)
    else:
        directory.forget_job()
    return code


async def _store_answers(supervisor: Supervisor) -> bool:
    with trio.move_on_after(STORE_PATIENCE_SECONDS, shield=True), suppress(SubagentsError):
        await supervisor._backend.query(ListGroups(None, 1))
        return True
    return False


def _write_results_so_far(directory: StateDir) -> None:
    try:
        write_for_job(directory)
    except SubagentsError as error:
        report(error)

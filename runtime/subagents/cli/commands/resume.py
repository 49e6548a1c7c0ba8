"""`subagents resume`."""

import os
import time
from contextlib import chdir, closing
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from msgspec.structs import replace

from subagents.cli.announces import print_announces
from subagents.cli.app import App, load_app
from subagents.cli.commands.delegate import follow_lead
from subagents.cli.exits import FAILED, OK, WAITING, report
from subagents.cli.flags import NO_DATABASE, AppFlag, DatabaseFlags, JsonFlag, default_config
from subagents.cli.output.board import Board
from subagents.cli.output.terminal import tell
from subagents.cli.own_supervisor import Work, host, job_for
from subagents.cli.prompts import attended, groups_at_their_cap
from subagents.cli.state_dirs import StateDir, chosen_dir, numbered_dirs
from subagents.client.handles.supervisor import Supervisor
from subagents.client.lead.agent import Brief
from subagents.client.queries import SearchRuns
from subagents.client.requests import AwaitRest
from subagents.config.files import user_path
from subagents.config.settings import Config
from subagents.domain.lifecycle import Status
from subagents.domain.runs import LEAD_RUNTIME
from subagents.domain.text import one_line
from subagents.domain.views import RunSearch
from subagents.errors import ConfigError, InvalidRequest, StateDirInUse, StoreError, SubagentsError
from subagents.policy.models import ModelCatalog
from subagents.runloop import run_blocking

_FAILURES_SHOWN = 10
_RUNS_A_READ = 200


def resume(
    *,
    state_dir: Annotated[
        Path | None, Parameter(help="The one directory to finish. Default: each of your own.")
    ] = None,
    database: DatabaseFlags = NO_DATABASE,
    config: Annotated[
        Path | None, Parameter(help="A config file, in place of the one that was used.")
    ] = None,
    total_usd: Annotated[
        float | None, Parameter(help="A higher cap for the job that its cap has paused.")
    ] = None,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> int:
    config = config and user_path(config).absolute()
    own = load_app(app)
    if not (chosen := chosen_dir(*own.store(state_dir, database))):
        return _finish_each(numbered_dirs(), config, own, total_usd, json, is_chosen=False)
    with closing(chosen.store):
        if not chosen.store.exists():
            raise StoreError(f"{chosen} holds no sub-agent state")
        return _finish_each([chosen], config, own, total_usd, json, is_chosen=True)


def _finish_each(
    directories: list[StateDir],
    config: Path | None,
    app: App,
    total_usd: float | None,
    as_json: bool,
    is_chosen: bool,
) -> int:
    codes, directories = [], list(filter(_may_have_work, directories))
    if total_usd is not None and len(directories) > 1:
        raise InvalidRequest("several jobs are unfinished; give --state-dir with --total-usd")
    for directory in directories:
        try:
            with directory.claimed():
                codes.append(_finish(directory, config, app, total_usd, as_json))
        except SubagentsError as error:
            if is_chosen or not isinstance(error, StateDirInUse):  # or it is still running
                codes.append(report(error))
    if not codes:
        tell("subagents: nothing to resume")
    return max(codes, default=OK)


def _may_have_work(directory: StateDir) -> bool:
    try:
        return not directory.is_settled()
    except StoreError:
        return True  # opening it brings an older format up to date, or says what is wrong


def _finish(
    directory: StateDir, config_file: Path | None, app: App, total_usd: float | None, as_json: bool
) -> int:
    commands_job, resumed_at = directory.read_job(), time.time()
    job = commands_job or job_for(default_config(), app)
    cwd = Path(os.fsdecode(job.cwd))
    try:
        if not cwd.is_dir():
            raise ConfigError(f"the command's working directory, {cwd}, is gone")
        with chdir(cwd):
            app = app if app.name else load_app(job.app)
            config = app.config(config_file or (os.fsdecode(job.config) if job.config else None))
        if not app.name:
            _check_providers(directory, config)
    except ConfigError as error:
        error.add_note(f"The work stays in {directory}; delete that to give it up")
        raise

    async def print_the_rest(supervisor: Supervisor, board: Board, directory: StateDir) -> int:
        requesters = (await run_blocking(directory.leftovers)).requesters
        directory.store.close()
        code = await print_announces(supervisor, board, directory, requesters, as_json)
        return code or await _tell_other_failures(supervisor, job.began_at or resumed_at)

    async def deliver_the_rest(supervisor: Supervisor, board: Board, _: StateDir) -> int:
        resting = partial(supervisor._backend.call, AwaitRest())
        await attended(resting, supervisor, board, None)
        load = await supervisor.load()
        if load.queued or load.running or load.parked:
            return WAITING
        return await _tell_other_failures(supervisor, resumed_at)

    # A command's results are printed. A host's go to its `on_announce`.
    app = app.without_sink() if commands_job else app
    work: Work = deliver_the_rest if app.has_sink else print_the_rest
    if job.lead and directory.has_lead:
        work = partial(follow_lead, job.lead, as_json)
    elif brief := _lead_from_elsewhere(directory):
        directory.write_job(replace(job, lead=brief))
        work = partial(follow_lead, brief, as_json)
    if total_usd is not None:
        work = partial(_with_new_cap, total_usd, work)
    with chdir(cwd):
        return host(work, config, app, directory)


async def _with_new_cap(
    total_usd: float, work: Work, supervisor: Supervisor, board: Board, directory: StateDir
) -> int:
    if len(paused := await groups_at_their_cap(supervisor)) != 1:
        raise InvalidRequest(f"--total-usd needs one group at its cap, and there are {len(paused)}")
    await (await supervisor.get_group(paused[0].group_id)).update(total_usd=total_usd)
    return await work(supervisor, board, directory)


async def _tell_other_failures(supervisor: Supervisor, since: float) -> int:
    """List the failures that were printed before the interruption, or that had no announce."""
    statuses = tuple(status for status in Status if status.ended and status is not Status.SUCCESS)
    search, count = RunSearch(statuses=statuses, with_groups=False), 0
    while page := await supervisor._backend.query(SearchRuns(search, _RUNS_A_READ)):
        search = replace(search, before=page[-1].number)
        for run in (each.info for each in page if each.info.last_activity >= since):
            if (count := count + 1) <= _FAILURES_SHOWN:
                name = one_line(run.label or run.task, 60)
                tell(f"subagents: run {run.run_id} {run.status}: {name}")
    if count:
        tell(f"subagents: {count:,} of this work's runs did not succeed")
    return FAILED if count else OK


def _lead_from_elsewhere(directory: StateDir) -> Brief | None:
    """An unfinished lead in a database, whose `command.json` is on another machine."""
    for spec in directory.leftovers().runs if directory.database else ():
        if spec.runtime == LEAD_RUNTIME:
            asked = (spec.summary, spec.agent_id, spec.models[0], spec.thinking, spec.timeout)
            return Brief(*asked, id=spec.run_id)
    return None


def _check_providers(directory: StateDir, config: Config) -> None:
    """A run whose provider lacks its key would only wait, so say at once what is wrong."""
    try:
        unfinished = directory.leftovers().runs
    except StoreError:
        return
    catalog = ModelCatalog(config, (), has_local_engine=True)
    for model in {model for spec in unfinished for model in spec.models[:1]}:
        # Any other model may be one of a Python host's own, which the run can wait for.
        is_configured = model.partition("/")[0] in config.providers and catalog.could_match(model)
        if is_configured and (problem := catalog.problem(model)):
            raise ConfigError(f'model "{model}" can\'t be used: {problem}')

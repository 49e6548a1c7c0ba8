"""`subagents bench`."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import attrs
import msgspec
import trio
from cyclopts import Parameter
from msgspec.structs import replace
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from subagents.bench import objectives, summary
from subagents.bench.generator import MOST_LIVE_RUNS, Generator
from subagents.bench.host_config import default_config
from subagents.bench.host_target import HostSetup, open_host_target
from subagents.bench.report import Report
from subagents.bench.script import TASK, Script
from subagents.bench.server_target import ServerSetup, open_server_target
from subagents.bench.target import Target
from subagents.bench.workload import Workload
from subagents.cli import refuse_in_a_child
from subagents.cli.app import App, load_app
from subagents.cli.bench_flags import (
    LoadFlags,
    ResultFlags,
    ScriptFlags,
    TargetFlags,
    refuse_if_given,
)
from subagents.cli.exits import FAILED, OK, run_async
from subagents.cli.flags import DATABASE_VARIABLE
from subagents.cli.input.each import is_table, read_members
from subagents.cli.input.template import keys_for
from subagents.cli.output.table import plain_table, print_table
from subagents.cli.output.terminal import json_line, say, tell, warn
from subagents.cli.places import server_address
from subagents.cli.state_dirs import protecting_state
from subagents.config.files import read_text, user_path
from subagents.config.schema import MIB
from subagents.errors import InvalidRequest, SubagentsError, missing_extra
from subagents.runloop import open_plain_nursery

_LOAD, _SCRIPT, _TARGET, _RESULTS = LoadFlags(), ScriptFlags(), TargetFlags(), ResultFlags()
# A search gives up where a trial would have fewer spawns than this.
_FEWEST_SPAWNS = 2


def bench(
    task: Annotated[
        str | None, Parameter(help="What each run is asked. With --each, a template.")
    ] = None,
    /,
    *,
    load: LoadFlags = _LOAD,
    played: ScriptFlags = _SCRIPT,
    target: TargetFlags = _TARGET,
    results: ResultFlags = _RESULTS,
) -> int:
    _check_together(load, played, target, results)
    wanted = objectives.parse_objectives(results.slo)
    judged = [objective.latency for objective in wanted]
    workload = load.workload(is_search=results.find_max, target=target, judged=judged)
    script = played.script(load.seed, target)
    baseline = _read_baseline(results.baseline) if results.baseline else None
    page = _checked_page(results.report) if results.report else None
    app = load_app(target.app)
    setup = _setup(load, played, target, app, workload, script)
    tests = _Tests(setup, app, script, _tasks(task, load.each), target.total_usd)
    if baseline and not objectives.is_same_load(baseline, workload, script):
        warn(f"--baseline {results.baseline} was made with another load, so it may mislead")

    async def trial(rate: float) -> Report:
        report = objectives.judged(await tests.run(replace(workload, rate=rate)), wanted)
        verdict = "met" if report.ok and not report.stopped_early else "missed"
        tell(f"{rate:,g} runs a second: {'cut short' if report.is_cut_short else verdict}")
        return report

    if results.find_max:
        lowest = _FEWEST_SPAWNS * (workload.group_size or 1) / workload.duration
        report = run_async(objectives.find_max, trial, workload.rate, lowest)
    else:
        report = objectives.judged(run_async(tests.run, workload), wanted)
    if baseline:
        report = objectives.compared(report, baseline, results.tolerance)
    if results.json:
        say(json_line(report))
    else:
        _print(report)
    if isinstance(setup, ServerSetup) and script and script.turns > 1 and not target.real_tools:
        warn("a server has no played tool, so each tool call failed; give --real-tools and --call")
    if page:
        _write_page(report, page)
    return OK if report.ok else FAILED


@attrs.define
class _Tests:
    """Runs the one test, or each trial of `--find-max`, on a fresh target.

    The trials share what is left of `--total-usd`, and the highest cost of a spawn so far.
    """

    _setup: HostSetup | ServerSetup
    _app: App
    _script: Script
    _tasks: Sequence[str]
    _usd_left: float | None
    _highest_cost: float = 0

    async def run(self, workload: Workload) -> Report:
        async with self._open(workload) as target, _showing_progress(target, workload):
            target.ledger.highest_cost = self._highest_cost
            generator = Generator(target, workload, self._script, self._tasks, self._usd_left)
            report = await generator.run()
            self._highest_cost = target.ledger.highest_cost
        if self._usd_left is not None:
            self._usd_left = max(0, self._usd_left - report.spent_usd)
        return report

    @asynccontextmanager
    async def _open(self, workload: Workload) -> AsyncIterator[Target]:
        if isinstance(self._setup, ServerSetup):
            async with open_server_target(self._setup, workload, self._script) as server:
                yield server
            return
        async with self._app.code() as code:
            setup = attrs.evolve(self._setup, code=code, total_usd=self._usd_left)
            async with open_host_target(setup, workload, self._script) as host:
                yield host


def _check_together(
    load: LoadFlags, played: ScriptFlags, target: TargetFlags, results: ResultFlags
) -> None:
    target.check()
    if target.real_models or target.url:  # these start real work, as `run` and `spawn` do
        refuse_in_a_child("bench --url" if target.url else "bench --real-models")
    if results.find_max and not results.slo:
        raise InvalidRequest('--find-max needs an objective, as in: --slo "run.p99<5s"')
    if not results.baseline:
        refuse_if_given(results, "tolerance", "is for --baseline")
    if target.real_models:
        refuse_if_given(
            played, "tool_time reply_chars pace failure_rate provider call", "is for played runs"
        )
    if target.url is not None:
        refuse_if_given(
            load, "tenants", "can't be given with --url, where the token decides the tenant"
        )
        refuse_if_given(
            played, "provider", "can't be given with --url, where the server's config decides"
        )
        refuse_if_given(
            played, "tool_time", "can't be given with --url, as a server has no played tool"
        )
    if (load.rate or results.find_max) and (target.config or target.app or target.url):
        refuse_if_given(
            load, "concurrency", "can't be given here: the config's maxConcurrent holds"
        )


def _setup(
    load: LoadFlags,
    played: ScriptFlags,
    target: TargetFlags,
    app: App,
    workload: Workload,
    script: Script,
) -> HostSetup | ServerSetup:
    if target.url is not None:
        return ServerSetup(
            address=server_address(target.url),
            provider_port=target.provider_port,
            real_models=target.real_models,
            real_tools=target.real_tools,
        )
    if os.environ.get(DATABASE_VARIABLE) and not target.database:
        warn(f"this measures a store of its own in SQLite, and not {DATABASE_VARIABLE}")
    if target.config or target.app:
        # A run that its host can't run should fail the test, and not wait for another host.
        config = attrs.evolve(app.config(target.config), leaves_runs_waiting=False)
        if config.document.cluster.ray:
            warn("children run in this process, not on Ray; measure a cluster's server with --url")
    else:
        usual = MOST_LIVE_RUNS if workload.rate else workload.concurrency * (load.group_size or 1)
        config = default_config(load.concurrency or usual, script)
    return HostSetup(
        config=protecting_state(config),
        durable=target.store == "durable",
        directory=target.directory and user_path(target.directory),
        database=target.database,
        namespace=target.namespace,
        api=played.provider,
        real_tools=target.real_tools,
        tenants=load.tenants,
    )


def _tasks(task: str | None, file: Path | None) -> list[str]:
    """With no template, the tasks are the rows' `task` if any has one, and otherwise the rows."""
    if file is None:
        return [task or TASK]
    if not task and not is_table(file):
        lines = read_members(file, "{line}", MIB)
        if not any(keys_for("task", line["row"]) for line in lines):
            return [line["task"] for line in lines]
    return [member["task"] for member in read_members(file, task or "{task}", MIB)]


def _read_baseline(path: Path) -> Report:
    try:
        return msgspec.json.decode(read_text(user_path(path), 256 * MIB), type=Report)
    except msgspec.MsgspecError as error:
        raise InvalidRequest(f"--baseline {path} is not the output of --json: {error}") from None


def _checked_page(path: Path) -> Path:
    """Check that the report can be written before the test, which may be long or cost money."""
    if not find_spec("matplotlib"):
        raise SubagentsError(missing_extra("--report", "bench"))
    path = user_path(path)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InvalidRequest(f"--report {path}: no file can be written there")
    return path


def _write_page(report: Report, path: Path) -> None:
    from subagents.bench.page import render

    try:
        path.write_text(render(report), encoding="utf-8")
    except OSError as error:
        raise SubagentsError(f"--report {path}: {error.strerror}") from None


@asynccontextmanager
async def _showing_progress(target: Target, workload: Workload) -> AsyncIterator[None]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=console, transient=True, auto_refresh=False)
    total = workload.runs
    if workload.rate:
        total = round(workload.rate * (workload.warmup + workload.duration))

    async def keep_showing() -> None:
        with progress:
            bar = progress.add_task("Running", total=total)
            while True:
                progress.update(bar, completed=target.ledger.statuses.total(), refresh=True)
                await trio.sleep(0.5)  # seldom, as drawing holds up what is being measured

    async with open_plain_nursery() as nursery:
        if console.is_terminal:
            nursery.start_soon(keep_showing)
        yield
        nursery.cancel_scope.cancel()


def _print(report: Report) -> None:
    for name, text in (*summary.facts(report), ("Machine", summary.machine_line(report.machine))):
        say(f"{name:<12}{text}")
    for headers, rows in (
        (summary.LATENCY_HEADERS, list(summary.latency_rows(report))),
        (("Check", "Found", "Verdict"), list(summary.verdict_rows(report))),
        (("Runs a second", "Found", "Verdict"), list(summary.trial_rows(report))),
    ):
        if rows:
            say()
            print_table(plain_table(headers, rows))
    if remarks := [*summary.notes(report), *filter(None, [summary.headline(report)])]:
        say("\n" + "\n".join(remarks))

"""`subagents run`."""

from pathlib import Path
from typing import Annotated, Any

import trio
from cyclopts import Parameter

from subagents.cli.announces import print_announces
from subagents.cli.app import load_app
from subagents.cli.exits import UNUSABLE, report
from subagents.cli.flags import (
    NO_DATABASE,
    AgentFlag,
    AppFlag,
    BaseRefFlag,
    ConfigFlag,
    CwdFlag,
    DatabaseFlags,
    JsonFlag,
    ModelFlag,
    OnLimitFlag,
    OutFlag,
    StartAtFlag,
    StateDirFlag,
    TaskTypeFlag,
    ThinkingFlag,
    VerifyFlag,
    WorktreeFlag,
    absolute,
    checked_timeout,
    checked_verify,
    read_attachment,
    start_time,
)
from subagents.cli.input.each import read_members
from subagents.cli.input.handoff import read_handoff
from subagents.cli.output.board import Board
from subagents.cli.output.results_file import check_new
from subagents.cli.output.terminal import warn
from subagents.cli.own_supervisor import host_new
from subagents.cli.state_dirs import StateDir, chosen_dir
from subagents.client.handles.spawn_options import SpawnKeywords
from subagents.client.handles.supervisor import Supervisor
from subagents.config.files import read_json5, user_path
from subagents.config.settings import Config
from subagents.domain.options import Attachment
from subagents.domain.text import one_line
from subagents.errors import InvalidRequest, SubagentsError
from subagents.policy.admission import checked_text

# A task's text, and its label.
_Task = tuple[str, str | None]


def run(
    *tasks: Annotated[str, Parameter(help="All that one sub-agent is told.")],
    handoff: Annotated[
        list[Path] | None, Parameter(help="A task in parts, as Markdown or JSON5. Repeatable.")
    ] = None,
    attach: Annotated[
        list[Path] | None, Parameter(help="A file that each sub-agent gets. Repeatable.")
    ] = None,
    each: Annotated[
        Path | None,
        Parameter(help="Run the task for each row or {line} of this: CSV, TSV, JSON or text."),
    ] = None,
    all_rows: Annotated[
        bool, Parameter(help="Also run a row of --each that looks like a total or like units.")
    ] = False,
    then: Annotated[str | None, Parameter(help="A last task, given the results of --each.")] = None,
    allow_failures: Annotated[bool, Parameter(help="Run --then even after a failure.")] = False,
    schema: Annotated[
        Path | None, Parameter(help="A file with the JSON Schema of each result.")
    ] = None,
    retries: Annotated[int, Parameter(help="How often to start a failed task again.")] = 0,
    total_usd: Annotated[
        float | None, Parameter(help="Pause --each once it has cost this much.")
    ] = None,
    out: OutFlag = None,
    config: ConfigFlag = None,
    app: AppFlag = None,
    model: ModelFlag = None,
    task_type: TaskTypeFlag = None,
    agent: AgentFlag = None,
    thinking: ThinkingFlag = None,
    timeout: Annotated[float | None, Parameter(help="Seconds that each task may run.")] = None,
    state_dir: StateDirFlag = None,
    database: DatabaseFlags = NO_DATABASE,
    json: JsonFlag = False,
    cwd: CwdFlag = None,
    runtime: Annotated[str | None, Parameter(help="`acp` runs the ACP agent in --agent.")] = None,
    worktree: WorktreeFlag = False,
    worktree_base_ref: BaseRefFlag = None,
    verify: VerifyFlag = None,
    start_at: StartAtFlag = None,
    on_limit: OnLimitFlag = None,
) -> int:
    own = load_app(app)
    loaded = own.config(config)
    handoffs = [read_handoff(path) for path in handoff or ()]
    wanted: list[_Task] = [(task, None) for task in tasks]
    wanted += [(parts.render(), one_line(parts.objective, 60)) for parts in handoffs]
    if (then is not None and not each) or (allow_failures and then is None):
        raise InvalidRequest("--then needs --each, and --allow-failures needs --then")
    if (out or all_rows or total_usd is not None) and not each:
        raise InvalidRequest("--out, --all-rows and --total-usd need --each")
    out = out and check_new(out)
    if each and len(wanted) != 1:
        raise InvalidRequest('--each takes one task, as in: --each files.txt "Summarise {line}"')
    _check_tasks(wanted, loaded, agent)
    most_bytes = _most_task_bytes(loaded, agent)
    members = read_members(each, wanted[0][0], most_bytes, all_rows) if each else []
    if then is not None:
        checked_text("task of --then", then, most_bytes, "maxTaskBytes")
    limit = loaded.document.tools.sessions_spawn.attachments.max_file_bytes
    options = SpawnKeywords(
        agent_id=agent,
        model=model,
        task_type=task_type,
        thinking=thinking,
        cwd=absolute(cwd),
        runtime=runtime,
        output_schema=schema and _read_schema(schema),
        retries=retries,
        verify=checked_verify(verify),
        worktree=worktree,
        worktree_base_ref=worktree_base_ref,
        start_at=start_time(start_at),
        on_limit=on_limit,
        run_timeout_seconds=checked_timeout(timeout),
        attachments=[Attachment(path.name, read_attachment(path, limit)) for path in attach or ()],
    )

    async def work(supervisor: Supervisor, board: Board, directory: StateDir) -> int:
        # A signal waits for these few writes, or `resume` would know of only some of the tasks.
        with trio.CancelScope(shield=True):
            if members:
                all_started = await _spawn_group(
                    supervisor, members, total_usd, then, allow_failures, options
                )
                members.clear()  # the store has them now
            else:
                all_started = await _spawn(supervisor, wanted, options)
        code = await print_announces(supervisor, board, directory, ["main"], json)
        return code if all_started else UNUSABLE

    return host_new(work, loaded, config, own, chosen_dir(*own.store(state_dir, database)), out=out)


def _read_schema(path: Path) -> dict[str, Any]:
    if not isinstance(schema := read_json5(user_path(path)), dict) or not schema:
        raise InvalidRequest(f"--schema: {path} must hold a JSON Schema, as an object")
    return schema


def _check_tasks(tasks: list[_Task], config: Config, agent: str | None) -> None:
    """Refuse now what would refuse only some of the tasks, so that none has started."""
    if not tasks:
        raise InvalidRequest('give a task, as in: subagents run "Summarise README.md"')
    most = config.agent(config.default_agent).subagents.max_children_per_agent
    if len(tasks) > most:
        raise InvalidRequest(f"there are over {most} tasks (subagents.maxChildrenPerAgent)")
    for number, (text, _) in enumerate(tasks, 1):
        checked_text(
            f"text of task {number}", text, _most_task_bytes(config, agent), "maxTaskBytes"
        )


def _most_task_bytes(config: Config, agent: str | None) -> int:
    return config.agent((agent or config.default_agent).strip().lower()).subagents.max_task_bytes


async def _spawn_group(
    supervisor: Supervisor,
    members: list[dict[str, Any]],
    total_usd: float | None,
    then: str | None,
    allow_failures: bool,
    options: SpawnKeywords,
) -> bool:
    """Whether all was accepted. If only the last task is refused, the group goes on."""
    me = supervisor.requester()
    at_cap = SpawnKeywords(on_limit=None if total_usd is None else "pause")
    group = await me.spawn_many(members, total_usd=total_usd, **(options | at_cap))
    for warning in group.warnings:
        warn(warning)
    if then is not None:
        try:
            own = SpawnKeywords(after=[group], allow_failures=allow_failures, output_schema=None)
            await me.spawn(then, **(options | own))
        except SubagentsError as error:
            error.add_note("The task of --then was not started")
            report(error)
            return False
    return True


async def _spawn(supervisor: Supervisor, tasks: list[_Task], options: SpawnKeywords) -> bool:
    """Whether every task was accepted. If a later one is refused, the earlier ones go on."""
    warned: dict[str, list[int]] = {}
    refused = False
    for number, (text, label) in enumerate(tasks, 1):
        me = supervisor.requester(route={"task": number})
        try:
            accepted = await me.spawn(text, **(options | {"label": label}))
        except SubagentsError as error:
            if number == 1:
                raise
            error.add_note(f"Task {number} and any after it were not started")
            report(error)
            refused = True
            break
        for warning in accepted.warnings:
            warned.setdefault(warning, []).append(number)
    for warning, numbers in warned.items():
        which = "" if len(numbers) == len(tasks) else f"task {', '.join(map(str, numbers))}: "
        warn(which + warning)
    return not refused

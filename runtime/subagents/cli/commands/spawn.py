"""`subagents spawn`."""

import base64
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from subagents.cli.flags import (
    AgentFlag,
    BaseRefFlag,
    CwdFlag,
    JsonFlag,
    LabelFlag,
    ModelFlag,
    OnLimitFlag,
    PriorityFlag,
    RunTimeoutFlag,
    SessionFlag,
    StartAtFlag,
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
from subagents.cli.input.handoff import read_handoff
from subagents.cli.output.terminal import json_line, say, warn
from subagents.cli.places import ANYWHERE, PlaceFlags, open_places
from subagents.cli.state_dirs import server_dir
from subagents.client.handles.supervisor import Supervisor
from subagents.client.requests import CallTool
from subagents.client.session_tools.arguments import MAX_CALL_CHARS
from subagents.domain.runs import Mode
from subagents.domain.text import one_line
from subagents.errors import InvalidRequest


def spawn(
    task: Annotated[str | None, Parameter(help="All that the sub-agent is told.")] = None,
    /,
    *,
    handoff: Annotated[Path | None, Parameter(help="A task in parts: Markdown or JSON5.")] = None,
    attach: Annotated[list[Path] | None, Parameter(help="A file for it. Repeatable.")] = None,
    label: LabelFlag = None,
    model: ModelFlag = None,
    task_type: TaskTypeFlag = None,
    agent: AgentFlag = None,
    thinking: ThinkingFlag = None,
    timeout: RunTimeoutFlag = None,
    mode: Annotated[Mode | None, Parameter(help="`session` takes further messages.")] = None,
    idempotency_key: Annotated[str | None, Parameter(help="Spawn only once per key.")] = None,
    after: Annotated[
        list[str] | None,
        Parameter(help="A run or group whose results it needs. Repeatable.", negative=()),
    ] = None,
    allow_failures: Annotated[bool, Parameter(help="Run even if one of --after fails.")] = False,
    cwd: CwdFlag = None,
    worktree: WorktreeFlag = False,
    worktree_base_ref: BaseRefFlag = None,
    runtime: Annotated[str | None, Parameter(help="`acp`, or one of the host's functions.")] = None,
    verify: VerifyFlag = None,
    priority: PriorityFlag = None,
    start_at: StartAtFlag = None,
    on_limit: OnLimitFlag = None,
    session: SessionFlag = "main",
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> None:
    if (task is None) == (handoff is None):
        raise InvalidRequest('give a task or --handoff, as in: subagents spawn "Check the links"')
    if handoff:
        parts = read_handoff(handoff)
        task, label = parts.render(), label or one_line(parts.objective, 60)
    arguments = {
        "task": task,
        "attachments": [_attachment(path) for path in attach or ()],
        "label": label,
        "model": model,
        "taskType": task_type,
        "agentId": agent,
        "thinking": thinking,
        "runTimeoutSeconds": checked_timeout(timeout),
        "mode": mode,
        "idempotencyKey": idempotency_key,
        "after": after,
        "allowFailures": allow_failures or None,
        "cwd": absolute(cwd),
        "worktree": worktree or None,
        "worktreeBaseRef": worktree_base_ref,
        "runtime": runtime,
        "priority": priority,
        "startAt": start_time(start_at),
        "onLimit": on_limit,
        "verify": checked_verify(verify),
    }
    with open_places(where, server_dir()) as [place]:
        reply = place.run(partial(_spawn, session, arguments))
    for warning in reply.get("warnings", ()):
        warn(warning)
    say(json_line(reply) if json else reply["runId"])


async def _spawn(session: str, arguments: object, supervisor: Supervisor) -> dict[str, Any]:
    caller = supervisor.requester(session or "main")._caller
    call = CallTool(caller, "sessions_spawn", arguments, from_program=True)
    if "runId" not in (reply := (await supervisor._backend.call(call)).reply):
        raise InvalidRequest(reply["error"])
    return reply


def _attachment(path: Path) -> dict[str, str]:
    if len(data := read_attachment(path, MAX_CALL_CHARS)) > MAX_CALL_CHARS:
        raise InvalidRequest(f"--attach {path}: it is over {MAX_CALL_CHARS} bytes")
    return {"name": path.name, "content": base64.b64encode(data).decode(), "encoding": "base64"}

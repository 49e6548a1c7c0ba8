"""The commands that work on another process's runs."""

import base64
import math
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter

from subagents.cli.client import Client
from subagents.cli.exits import FAILED, OK
from subagents.cli.flags import (
    AgentFlag,
    JsonFlag,
    ModelFlag,
    TaskTypeFlag,
    ThinkingFlag,
    checked_timeout,
    read_attachment,
)
from subagents.cli.handoff_file import read_handoff
from subagents.cli.log_printer import LogPrinter
from subagents.cli.places import Place, open_places, open_server, resolve
from subagents.cli.table import print_table, run_table
from subagents.cli.terminal import json_line, say, tell, warn
from subagents.domain.announce import quote
from subagents.domain.lifecycle import Status
from subagents.domain.runs import Mode, RunInfo
from subagents.domain.text import one_line
from subagents.domain.transcript import Message
from subagents.errors import InvalidRequest
from subagents.server.address import MAX_ROWS
from subagents.server.transcripts import Unseen
from subagents.session_tools.arguments import MAX_CALL_CHARS

# As timeout(1) has it.
STILL_RUNNING = 124
_POLL_SECONDS = 0.25

Target = Annotated[str, Parameter(help="A run id or its start, a label, a session key or `last`.")]
StateDirFlag = Annotated[Path | None, Parameter(help="The state directory, if not a default one.")]
UrlFlag = Annotated[str | None, Parameter(help="A server, whose token is in SUBAGENTS_TOKEN.")]
SessionFlag = Annotated[str, Parameter(help="The requester to act as.")]


def spawn(
    task: Annotated[str | None, Parameter(help="All that the sub-agent is told.")] = None,
    /,
    *,
    handoff: Annotated[Path | None, Parameter(help="A task in parts: Markdown or JSON5.")] = None,
    attach: Annotated[list[Path] | None, Parameter(help="A file for it. Repeatable.")] = None,
    label: Annotated[str | None, Parameter(help="A short name, usable as a target.")] = None,
    model: ModelFlag = None,
    task_type: TaskTypeFlag = None,
    agent: AgentFlag = None,
    thinking: ThinkingFlag = None,
    timeout: Annotated[float | None, Parameter(help="Seconds that it may run.")] = None,
    mode: Annotated[Mode | None, Parameter(help="`session` takes further messages.")] = None,
    idempotency_key: Annotated[str | None, Parameter(help="A repeat gives the first run.")] = None,
    session: SessionFlag = "main",
    state_dir: StateDirFlag = None,
    url: UrlFlag = None,
    json: JsonFlag = False,
) -> None:
    if (task is None) == (handoff is None):
        raise InvalidRequest('give a task or --handoff, as in: subagents spawn "Check the links"')
    if handoff:
        parts = read_handoff(handoff)
        task, label = parts.render(), label or one_line(parts.objective, 60)
    with open_server(state_dir, url) as (_, client):
        reply = client.call_tool(
            session,
            "sessions_spawn",
            task=task,
            attachments=[_attachment(path) for path in attach or ()],
            label=label,
            model=model,
            taskType=task_type,
            agentId=agent,
            thinking=thinking,
            runTimeoutSeconds=checked_timeout(timeout),
            mode=mode,
            idempotencyKey=idempotency_key,
        )
    for warning in reply.get("warnings", ()):
        warn(warning)
    say(json_line(reply) if json else reply["runId"])


def _attachment(path: Path) -> dict[str, str]:
    if len(data := read_attachment(path, MAX_CALL_CHARS)) > MAX_CALL_CHARS:
        raise InvalidRequest(f"--attach {path}: it is over {MAX_CALL_CHARS} bytes")
    return {"name": path.name, "content": base64.b64encode(data).decode(), "encoding": "base64"}


def list_runs(
    *,
    limit: Annotated[int, Parameter(help="How many ended runs to show.")] = 20,
    state_dir: StateDirFlag = None,
    url: UrlFlag = None,
    json: JsonFlag = False,
) -> None:
    if not 0 <= limit <= MAX_ROWS:
        raise InvalidRequest(f"--limit is from 0 to {MAX_ROWS}")
    with open_places(state_dir, url) as places:
        runs = [run for place in places for run in place.runs(limit)]
    live = sorted((run for run in runs if not run.status.ended), key=lambda run: run.created_at)
    ended = sorted((run for run in runs if run.status.ended), key=lambda run: -run.last_activity)
    shown = live + ended[:limit]
    if json:
        for run in shown:
            say(json_line(run))
    elif shown:
        print_table(run_table(shown, ids=True))
    else:
        tell("subagents: no runs")


def log(
    target: Target = "last",
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f", help="Go on until the run ends.")] = False,
    state_dir: StateDirFlag = None,
    url: UrlFlag = None,
    json: JsonFlag = False,
) -> None:
    printer = LogPrinter(json)
    with open_places(state_dir, url) as places:
        [(place, run)] = resolve(places, [target])
        if follow and place.client:
            printer.end(_stream(place.client, run, printer))
        else:
            printer.end(_read(place, run, printer, follow))


def _stream(client: Client, run: RunInfo, printer: LogPrinter) -> RunInfo:
    with closing(client.follow(f"/runs/{run.run_id}/transcript")) as stream:
        for name, data in stream:
            if name == "message":
                printer.message(msgspec.convert(data, Message))
            elif name == "text" and data["whole"]:
                printer.text(data["text"], run.model or "")
            elif name == "discard":
                printer.discard()
            elif name == "run" and (run := msgspec.convert(data, RunInfo)).status.ended:
                break
    return run


def _read(place: Place, run: RunInfo, printer: LogPrinter, follow: bool) -> RunInfo:
    unseen = Unseen()
    if follow and not run.status.ended:
        tell(f"subagents: {place.folder} has no server, so steps show as they are stored")
    while True:
        run, messages = place.transcript(run)
        for message in unseen(messages):
            printer.message(message)
        if run.status.ended or not follow:
            return run
        time.sleep(_POLL_SECONDS)


def steer(
    target: Target,
    message: Annotated[str, Parameter(help="The new instruction.")],
    /,
    *,
    interrupt: Annotated[bool, Parameter(help="First cancel what it is doing.")] = False,
    state_dir: StateDirFlag = None,
    url: UrlFlag = None,
    json: JsonFlag = False,
) -> int:
    with open_server(state_dir, url) as (place, client):
        [(_, run)] = resolve([place], [target])
        reply = client.post(f"/runs/{run.run_id}/steer", message=message, interrupt=interrupt)
    _report(run, "steered", reply["steered"], json)
    return OK if reply["steered"] else FAILED


def kill(
    *targets: Target,
    all: Annotated[bool, Parameter(help="Every live run, whoever spawned it.")] = False,
    state_dir: StateDirFlag = None,
    url: UrlFlag = None,
    json: JsonFlag = False,
) -> None:
    if all == bool(targets):
        raise InvalidRequest("name the runs to kill, or give --all")
    with open_server(state_dir, url) as (place, client):
        if all:
            runs = [run for run in client.runs() if not run.status.ended]
        else:
            runs = [run for _, run in resolve([place], targets)]
        # The queued go first, or each would start as a slot came free.
        for run in sorted(runs, key=lambda run: run.status is not Status.QUEUED):
            _report(run, "killed", client.post(f"/runs/{run.run_id}/kill")["killed"], json)


def _report(run: RunInfo, verb: str, happened: bool, as_json: bool) -> None:
    words = verb if happened else f"not {verb}, as it had ended"
    say(json_line({"run_id": run.run_id, verb: happened}) if as_json else f"{run.run_id} {words}")


def wait(
    *targets: Target,
    count: Annotated[int | None, Parameter(help="Return once this many have ended.")] = None,
    timeout: Annotated[float | None, Parameter(help="Give up after these seconds.")] = None,
    session: SessionFlag = "main",
    state_dir: StateDirFlag = None,
    url: UrlFlag = None,
    json: JsonFlag = False,
) -> int:
    if count is not None and count < 1:
        raise InvalidRequest("--count must be 1 or more")
    deadline = time.monotonic() + (checked_timeout(timeout) or math.inf)
    with open_server(state_dir, url) as (place, client):
        if targets:
            ids = [run.run_id for _, run in resolve([place], targets)]
        elif not (ids := _unheard(client, session)):
            tell("subagents: nothing to wait for")
        code, left = OK, min(count or len(ids), len(ids))
        with closing(_endings(client, ids, deadline)) as endings:
            while left and (run_id := next(endings, None)):
                run, left = client.run(run_id), left - 1
                _print_result(run, _result(client, run), json)
                # Only now that it is printed. Another requester's announce stays for that one.
                client.post("/announces/ack", ids=[run_id], sessionKey=session)
                code = code if run.status is Status.SUCCESS else FAILED
    if left:
        tell(f"subagents: the time ran out with {left} still to end")
    return STILL_RUNNING if left else code


def _unheard(client: Client, session: str) -> list[str]:
    """In this order, so that a run which ends meanwhile is among the announces."""
    live = [run.run_id for run in client.runs(session=session) if not run.status.ended]
    pending = client.get("/announces", sessionKey=session, limit=1000)["announces"]
    return list(dict.fromkeys([*filter(None, (a["run_id"] for a in pending)), *live[::-1]]))


def _endings(client: Client, ids: list[str], deadline: float) -> Generator[str, None, None]:
    live: set[str] = set()
    with closing(client.follow("/runs", recentMinutes=0, limit=MAX_ROWS)) as stream:
        for _, update in stream:
            for run in msgspec.convert(update["runs"], list[RunInfo]):
                (live.discard if run.status.ended else live.add)(run.run_id)
            live.difference_update(update["gone"])
            yield from (run_id for run_id in ids if run_id not in live)
            ids = [run_id for run_id in ids if run_id in live]
            if time.monotonic() >= deadline:
                return


def _result(client: Client, run: RunInfo) -> dict[str, Any]:
    """The result tool's reply, with every page of the result."""
    pages, page = [], {"nextOffset": 0}
    while "nextOffset" in page:
        asked = {"action": "result", "target": run.run_id, "offset": page["nextOffset"]}
        pages.append(page := client.call_tool(run.requester, "subagents", **asked))
    return {**pages[0], "result": "".join(str(page["result"]) for page in pages)}


def _print_result(run: RunInfo, whole: dict[str, Any], as_json: bool) -> None:
    if as_json:
        extra = {name: whole.get(name) for name in ("reason", "result", "output", "notes")}
        say(json_line(msgspec.to_builtins(run) | extra))
        return
    say(f'Sub-agent "{one_line(run.label or run.task, 60)}" ({run.run_id})')
    say(f"Status: {run.status}\nResult:\n{quote(whole['result'])}")
    say(f"Notes: {whole.get('notes', 'none')}\nStats: {whole['stats']}\n")

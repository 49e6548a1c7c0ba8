"""`subagents send`, which starts new work in a place that may have stopped."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from subagents.api.supervisor import Supervisor
from subagents.cli.attending import attended
from subagents.cli.board import Board
from subagents.cli.client import Client, path_of
from subagents.cli.exits import OK, WAITING
from subagents.cli.flags import ConfigFlag, JsonFlag
from subagents.cli.hosting import Work, host, job_for
from subagents.cli.inspecting import print_result
from subagents.cli.places import (
    PlaceFlag,
    Target,
    UrlFlag,
    open_places,
    resolve,
    tell_how_to_go_on,
)
from subagents.cli.remote import acknowledge, endings
from subagents.cli.state_dirs import StateDir
from subagents.cli.terminal import json_line, say
from subagents.config.loading import load_config
from subagents.domain.runs import RunInfo
from subagents.errors import InvalidRequest, StoreError

DetachFlag = Annotated[bool, Parameter(help="Print the new id, and don't wait. Not when stopped.")]


def send(
    target: Target,
    message: Annotated[str, Parameter(help="The next message in the run's session.")],
    /,
    *,
    detach: DetachFlag = False,
    config: ConfigFlag = None,
    state_dir: PlaceFlag = None,
    url: UrlFlag = None,
    json: JsonFlag = False,
) -> int:
    with open_places(state_dir, url) as places:
        [found] = resolve(places, [target], prefer=False)
        place, session = found.place, found.run.session_key
        if place.is_live:
            reply = place.post(path_of("runs", found.run.run_id, "send"), message=message)
            return _hear_back(place, msgspec.convert(reply["run"], RunInfo), detach, json)
        [latest] = place.runs("/search", childSessionKey=session, limit=1)
        if not latest.status.ended:
            place.post(path_of("runs", latest.run_id, "steer"), message=message)
            say(json_line(latest) if json else latest.run_id)
            tell_how_to_go_on(place)
            return OK if detach else WAITING
        return _host_in(place, partial(_send_here, latest.run_id, message, json), config, detach)


def _hear_back(place: Client, run: RunInfo, detach: bool, as_json: bool) -> int:
    if detach:
        say(json_line(run) if as_json else run.run_id)
        return OK
    [(_, story)] = endings({run.run_id: place}, math.inf)
    assert story.outcome
    code = print_result(story.outcome, as_json)
    acknowledge(place, run.run_id, "main")
    return code


def _host_in(place: Client, work: Work, config_file: Path | None, detach: bool) -> int:
    """Open a stopped store for this work alone. Opening would resume any other that it held."""
    if detach:
        raise InvalidRequest(f"--detach needs a server or a command at work on {place}")
    assert place.folder
    config, directory = load_config(config_file), StateDir(place.folder)
    with directory.claimed():
        if directory.has_lead or directory.leftovers()[0]:
            raise StoreError(
                f"{place} holds unfinished work. Finish it first with `{directory.resume_command}`"
            )
        directory.write_job(job_for(config_file))
        return host(work, config, directory)


async def _send_here(
    run_id: str, message: str, as_json: bool, supervisor: Supervisor, board: Board, _: StateDir
) -> int:
    run = await (await supervisor.get_run(run_id)).send(message)
    # `Run.wait` would acknowledge the announce before it is printed.
    if (outcome := await attended(run._read, supervisor, board, None)) is None:
        return WAITING
    async with board.stepping_aside():
        code = print_result(outcome, as_json)
    await supervisor.requester((await run.info()).requester).acknowledge(run.run_id)
    return code

"""`subagents delegate`."""

from functools import partial
from typing import Annotated

import msgspec
import trio
from cyclopts import Parameter

from subagents.cli.announces import STORE_PATIENCE_SECONDS
from subagents.cli.app import load_app
from subagents.cli.exits import FAILED, OK, WAITING
from subagents.cli.flags import (
    NO_DATABASE,
    AppFlag,
    ConfigFlag,
    DatabaseFlags,
    JsonFlag,
    StateDirFlag,
    checked_timeout,
)
from subagents.cli.output.board import Board
from subagents.cli.output.table import spent
from subagents.cli.output.terminal import json_line, tell, warn, whole_text
from subagents.cli.own_supervisor import host_new
from subagents.cli.prompts import attended
from subagents.cli.state_dirs import StateDir, chosen_dir
from subagents.client.handles.supervisor import Supervisor
from subagents.client.lead.agent import Brief, open_lead
from subagents.config.schema import Thinking
from subagents.domain.announce import Announce, notes_line, quote
from subagents.domain.figures import dollars
from subagents.domain.lifecycle import Status
from subagents.domain.runs import Outcome
from subagents.domain.tally import TOLD_TO_REPORT
from subagents.domain.text import one_line, storable


def delegate(
    goal: Annotated[str, Parameter(help="All that the lead is told.")],
    /,
    *,
    config: ConfigFlag = None,
    app: AppFlag = None,
    model: Annotated[
        str | None, Parameter(help="The lead's model, which sub-agents inherit.")
    ] = None,
    agent: Annotated[str | None, Parameter(help="The configured agent that leads.")] = None,
    thinking: Annotated[Thinking | None, Parameter(help="How hard the lead thinks.")] = None,
    timeout: Annotated[float | None, Parameter(help="Seconds for the whole goal.")] = None,
    state_dir: StateDirFlag = None,
    database: DatabaseFlags = NO_DATABASE,
    json: JsonFlag = False,
) -> int:
    agent, model = agent and storable(agent), model and storable(model)
    brief = Brief(storable(goal), agent, model, thinking, checked_timeout(timeout) or 0)
    own = load_app(app)
    work, loaded = partial(follow_lead, brief, json), own.config(config)
    return host_new(work, loaded, config, own, chosen_dir(*own.store(state_dir, database)), brief)


async def follow_lead(
    brief: Brief, as_json: bool, supervisor: Supervisor, board: Board, directory: StateDir
) -> int:
    """Run a lead, new or resumed, and print its answer; if it fails, its children's results."""
    async with open_lead(supervisor, brief) as lead:
        for warning in lead.warnings:
            warn(warning)
        if (outcome := await attended(lead.run, supervisor, board, brief.id)) is None:
            return WAITING
        children = await lead.children()
        succeeded = outcome.status is Status.SUCCESS
        if as_json:
            await board.say(json_line({**msgspec.to_builtins(outcome), "children": children}))
        elif succeeded:
            await board.say(outcome.result.strip())
            for child in children:
                if child.status is not Status.SUCCESS:
                    warn(f"{child.text.splitlines()[0]} {'; '.join(child.notes)}")
                elif child.notes or child.branch:
                    branch = [f"Its work is on the branch {child.branch}"] if child.branch else []
                    _tell_notes(child.text.splitlines()[0], (*branch, *child.notes))
        else:
            if any(note.startswith(TOLD_TO_REPORT) for note in outcome.notes):
                await board.say(f"The lead stopped short, and reported:\n{quote(outcome.result)}\n")
            for child in children:
                await board.say(whole_text(child))
        with trio.move_on_after(STORE_PATIENCE_SECONDS, shield=True):
            await lead.settle()
            directory.forget_job()
    if not succeeded:
        tell(f"subagents: error: the lead gave no answer. {'; '.join(outcome.notes)}")
    elif outcome.notes and not as_json:
        _tell_notes("The lead finished.", outcome.notes)
    _tell_costs(outcome, children)
    return OK if succeeded else FAILED


def _tell_notes(headline: str, notes: tuple[str, ...]) -> None:
    tell(f"subagents: note: {headline} {notes_line(notes)}")


def _tell_costs(lead: Outcome, children: list[Announce]) -> None:
    runs = [(lead.run_id, lead.status, lead.cost, "the lead")]
    runs += [(c.id, c.status, c.stats.cost, one_line(c.label or "", 60)) for c in children]
    for run_id, status, cost, name in runs:
        tell(f"subagents: run {run_id} {status}, cost {dollars(cost)} {name}".rstrip())
    known = [cost for _, _, cost, _ in runs if cost is not None]
    tell(f"subagents: total cost {spent(sum(known), len(runs) - len(known), len(runs))}")

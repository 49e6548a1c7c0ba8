"""`subagents delegate`."""

from functools import partial
from typing import Annotated

import msgspec
import trio
from cyclopts import Parameter

from subagents.api.supervisor import Supervisor
from subagents.cli.board import Board
from subagents.cli.exits import FAILED, OK
from subagents.cli.flags import ConfigFlag, JsonFlag, StateDirFlag, checked_timeout
from subagents.cli.hosting import host_new
from subagents.cli.state_dirs import StateDir
from subagents.cli.terminal import json_line, tell, warn, whole_text
from subagents.config.loading import load_config
from subagents.config.schema import Thinking
from subagents.domain.lifecycle import Status
from subagents.domain.text import storable
from subagents.lead.agent import Brief, open_lead


def delegate(
    goal: Annotated[str, Parameter(help="All that the lead is told.")],
    /,
    *,
    config: ConfigFlag = None,
    model: Annotated[
        str | None, Parameter(help="The lead's model, which sub-agents inherit.")
    ] = None,
    agent: Annotated[str | None, Parameter(help="The configured agent that leads.")] = None,
    thinking: Annotated[Thinking | None, Parameter(help="How hard the lead thinks.")] = None,
    timeout: Annotated[float | None, Parameter(help="Seconds for the whole goal.")] = None,
    state_dir: StateDirFlag = None,
    json: JsonFlag = False,
) -> int:
    agent, model = agent and storable(agent), model and storable(model)
    brief = Brief(storable(goal), agent, model, thinking, checked_timeout(timeout) or 0)
    return host_new(
        partial(follow_lead, brief, json), load_config(config), config, state_dir, brief
    )


async def follow_lead(
    brief: Brief, as_json: bool, supervisor: Supervisor, board: Board, directory: StateDir
) -> int:
    """Run a lead, new or resumed, and print its answer; if it fails, its children's results."""
    async with open_lead(supervisor, brief, directory.read_journal()) as lead:
        for warning in lead.warnings:
            warn(warning)
        outcome = await lead.run()
        children = await lead.children()
        succeeded = outcome.status is Status.SUCCESS
        if as_json:
            await board.say(json_line({**msgspec.to_builtins(outcome), "children": children}))
        elif succeeded:
            await board.say(outcome.result.strip())
            for child in children:
                if child.status is not Status.SUCCESS:
                    warn(f"{child.text.splitlines()[0]} {'; '.join(child.notes)}")
        else:
            for child in children:
                await board.say(whole_text(child))
        with trio.CancelScope(shield=True):
            await lead.settle()
            directory.forget_lead()
    if not succeeded:
        tell(f"subagents: error: the lead gave no answer. {outcome.notes[0]}")
    return OK if succeeded else FAILED

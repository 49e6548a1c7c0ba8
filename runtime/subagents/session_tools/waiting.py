"""A tool call's wait for results, which takes their announces so that none is heard twice."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import trio

from subagents.api.engine import Engine
from subagents.api.run import stored_outcome
from subagents.domain.announce import Stats, stats_line
from subagents.domain.runs import Outcome
from subagents.domain.text import one_line
from subagents.future import wait_for_count
from subagents.protocol import requests
from subagents.session_tools.handover import HANDOVER
from subagents.supervisor.intake import Accepted

MAX_OUTCOMES = 30
RESULT_CHARS = 24_000


async def collect(
    engine: Engine, runs: Sequence[Accepted], count: int, seconds: float
) -> list[Outcome]:
    """The outcomes that there are once `count` have ended or the time is up, as many as fit."""
    ids = tuple(run.spec.run_id for run in runs)
    release = partial(engine.actor.tell, requests.Release(ids))
    if handover := HANDOVER.get():
        seconds = min(seconds, max(0, handover.deadline - trio.current_time()))
        handover.releases.append(release)
    engine.actor.tell(requests.Hold(ids))
    try:
        with trio.move_on_after(seconds):
            await wait_for_count([run.outcome for run in runs], min(count, len(runs)))
        ended = [run for run in runs if run.outcome.done][:MAX_OUTCOMES]
        outcomes = [run.outcome.result() or await stored_outcome(engine, run.spec) for run in ended]
        for run in ended:
            if handover:
                handover.taken.append(run.spec.run_id)
            else:
                engine.take(run.spec)
        return outcomes
    finally:
        if not handover:
            release()


def shares(outcomes: Sequence[Outcome]) -> list[int]:
    """How many characters each result gets: short ones whole, and the rest in equal parts."""
    sizes, left = [0] * len(outcomes), RESULT_CHARS
    shortest_first = sorted(range(len(outcomes)), key=lambda index: len(outcomes[index].result))
    for served, index in enumerate(shortest_first):
        sizes[index] = min(len(outcomes[index].result), left // (len(outcomes) - served))
        left -= sizes[index]
    return sizes


def page(outcome: Outcome, offset: int, size: int) -> dict[str, Any]:
    """An outcome with one page of its result."""
    row: dict[str, Any] = {
        "runId": outcome.run_id,
        "sessionKey": outcome.session_key,
        "label": outcome.label and one_line(outcome.label, 80),
        "status": outcome.status.value,
        "reason": outcome.reason and outcome.reason.value,
        "result": outcome.result[offset : offset + size],
        "notes": one_line("; ".join(outcome.notes), 600) or None,
        "stats": stats_line(Stats(outcome.runtime, outcome.usage, outcome.cost, outcome.model)),
    }
    if offset + size < len(outcome.result):
        row |= {"totalChars": len(outcome.result), "nextOffset": offset + size}
    elif offset == 0:
        row["output"] = outcome.output
    return without_nulls(row)


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if value is not None}

"""A sync host's `approve` may block for as long as a person takes."""

import threading

from subagents import sync
from subagents.testing import ScriptedModel, call
from tests.support.host import limits

PATIENCE = 30
MORE_THAN_A_POOL = 33  # asyncio's has at most 32 threads


async def note() -> str:
    """Take a note."""
    return "noted"


def opened(approve):
    models = {"test/model": ScriptedModel(call("note"), "Done.")}
    config = limits(maxConcurrent=MORE_THAN_A_POOL)
    return sync.open_supervisor(config, models=models, tools=[note], approve=approve)


def test_those_that_block_hold_up_no_other():
    all_asked = threading.Barrier(MORE_THAN_A_POOL, timeout=PATIENCE)

    def approve(request):
        all_asked.wait()
        return True

    with opened(approve) as supervisor:
        supervisor.requester().spawn_many(["task"] * MORE_THAN_A_POOL).wait()
    assert not all_asked.broken


def test_the_block_can_be_left_while_that_of_a_killed_run_still_blocks():
    asked, has_left, returned = threading.Event(), threading.Event(), threading.Event()

    def approve(request):
        asked.set()
        has_left.wait(PATIENCE)
        returned.set()

    with opened(approve) as supervisor:
        run = supervisor.requester().spawn("task")
        assert asked.wait(PATIENCE)
        assert run.kill()
    assert not returned.is_set()
    has_left.set()

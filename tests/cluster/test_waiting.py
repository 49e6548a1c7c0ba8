"""Approvals, questions and outages are the same wherever children run."""

import trio

from subagents import open_supervisor, tool
from subagents.models import Failure, ModelError
from subagents.testing import ScriptedModel
from tests.support.cluster_script import (
    PATIENCE,
    config_for,
    follow_script,
    heard,
    lines,
    note,
    script,
)


async def test_a_run_waits_for_a_model_and_then_for_answers_across_a_restart(placement, tmp_path):
    limited, paid = tmp_path / "limited", tmp_path / "paid"

    def respond(request):
        if limited.exists():
            return follow_script(request)
        limited.touch()
        return ModelError("slow down", Failure.RATE_LIMIT, retry_after=2.1)

    @tool(ask=lambda amount: amount > 100)
    async def pay(amount: int):
        note(paid, amount)
        return "paid"

    config = config_for(tmp_path, placement and placement | {"workers": 1})
    config["tools"] = {"subagents": {"tools": {"alsoAllow": ["ask_parent"]}}}
    models = dict.fromkeys(("test/script", "test/busy"), ScriptedModel(respond))
    options = {"state_dir": tmp_path / "state", "tools": [pay], "models": models}
    steps = [("pay", {"amount": 1}), ("pay", {"amount": "500"}), ("ask_parent", {"question": "?"})]
    with trio.fail_after(2 * PATIENCE):
        async with open_supervisor(config, **options) as supervisor:
            await supervisor.requester().spawn(script(*steps))
        async with open_supervisor(config, **options) as supervisor:
            me = supervisor.requester()
            (approval,) = await me.questions()
            assert (approval.arguments, lines(paid)) == ({"amount": 500}, ["1"])
            assert await me.approve(approval.id)
            (announce,) = await me.announcements(timeout=PATIENCE)
            assert await me.answer(announce.question.id, "yes")
            outcome = await (await supervisor.get_run(approval.run_id)).wait()
    assert (heard(outcome), lines(paid)) == (["paid", "paid", "yes"], ["1", "500"])

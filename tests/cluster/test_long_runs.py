"""Summaries and kept results are the same wherever children run."""

import re

import trio

from subagents import open_supervisor, tool
from subagents.testing import ScriptedModel, call
from tests.support.cluster_script import PATIENCE, config_for


async def test_a_summary_and_a_cut_result_outlast_their_worker(placement, tmp_path):
    @tool
    async def count(last: int) -> str:
        return "\n".join(f"line {number}" for number in range(last))

    def search(request):
        path = re.search(r"is in (\S+) for you", "".join(m.text for m in request.messages))[1]
        return call("grep", pattern="^line 5000$", path=path)

    model = ScriptedModel(
        *(call("count", last=last) for last in range(200, 215)),
        call("count", last=10_000),
        call("ask_parent", question="Go on?"),
        search,
        lambda request: request.messages[-1].text,
    )
    config = config_for(tmp_path, placement and placement | {"workers": 1})
    config["agents"]["defaults"]["models"] = {"test/script": {"contextWindow": 12_000}}
    config["tools"] = {"subagents": {"tools": {"alsoAllow": ["ask_parent"]}}}
    options = {"state_dir": tmp_path / "state", "tools": [count], "models": {"test/script": model}}
    with trio.fail_after(2 * PATIENCE):
        async with open_supervisor(config, **options) as supervisor:
            run = await supervisor.requester().spawn("Count.")
        async with open_supervisor(config, **options) as supervisor:
            (question,) = await supervisor.requester().questions()
            await supervisor.requester().answer(question.id, "yes")
            outcome = await (await supervisor.get_run(run.run_id)).wait()
    assert outcome.result.endswith("line 5000"), outcome
    assert "summarised" in outcome.notes[0]

"""`retries=`, and what a group shares with the groups that retry it."""

import pytest
import trio

from subagents import InvalidRequest, open_supervisor, tool
from subagents.domain.transcript import AssistantTurn
from subagents.models import ModelError
from subagents.testing import ScriptedModel, call, hang

PRICED = {
    "models": {"providers": {"t": {"models": [{"id": "m", "cost": {"input": 1, "output": 1}}]}}}
}


def in_turn(*replies):
    """A model that gives these replies in order, whatever the transcript."""
    left = list(replies)
    return ScriptedModel(lambda request: r(request) if callable(r := left.pop(0)) else r)


@tool(idempotent=True)
async def look() -> str:
    """Look."""
    return "seen"


@tool
async def pay() -> str:
    """Pay."""
    return "paid"


async def test_a_try_starts_afresh_and_only_the_last_announces(autojump_clock):
    looks = AssistantTurn(calls=(call("look"),), cost=0.25)
    model = in_turn(looks, ModelError("no"), hang, AssistantTurn("done", cost=0.5))
    async with open_supervisor(models={"t/m": model}, tools=[look]) as supervisor:
        me = supervisor.requester()
        run = await me.spawn("task", retries=2, run_timeout_seconds=10)
        [announce] = await me.announcements(timeout=100)
        outcome = await run.wait()
    assert (announce.id, announce.status) == (run.run_id, "success")
    assert (outcome.result, outcome.turns, outcome.cost) == ("done", 1, 0.75)
    assert [len(request.messages) for request in model.requests] == [1, 3, 1, 1]
    assert [note for note in outcome.notes if "earlier try ended as timeout" in note]


@pytest.mark.parametrize(
    ("steps", "options", "calls"),
    [
        ([ModelError("no")], {}, 3),
        ([call("pay"), ModelError("no")], {}, 2),
        ([call("look")], {"budget": {"tokens": 1}}, 1),
    ],
    ids=["used up", "after an effect", "after its budget"],
)
async def test_what_ends_the_tries(autojump_clock, steps, options, calls):
    model = ScriptedModel(*steps)
    async with open_supervisor(models={"t/m": model}, tools=[look, pay]) as supervisor:
        run = await supervisor.requester().spawn("task", retries=2, **options)
        assert ((await run.wait()).status, len(model.requests)) == ("failure", calls)


async def test_a_steer_outlasts_a_try_and_a_restart_keeps_the_count(autojump_clock, tmp_path):
    model = in_turn(hang, ModelError("no"), hang, ModelError("no"), "never")
    async with open_supervisor(models={"t/m": model}, state_dir=tmp_path) as supervisor:
        run = await supervisor.requester().spawn("task", retries=1)
        await trio.sleep(1)
        await run.steer("in French", interrupt=True)
        await trio.sleep(1)
        await supervisor.suspend()
    async with open_supervisor(models={"t/m": model}, state_dir=tmp_path) as supervisor:
        assert (await (await supervisor.get_run(run.run_id)).wait()).status == "failure"
    assert [message.text for message in model.requests[3].messages] == ["task", "in French"]


@pytest.mark.parametrize("saves_at", [None, 0, 1, 2])
async def test_a_retried_function_has_its_task_and_reads_each_steer_once(
    saves_at, autojump_clock, tmp_path
):
    tasks = []

    async def work(job):
        tasks.append(job.task)
        heard = job.saved or []
        while True:
            if len(tasks) == 2 and len(heard) == saves_at:
                await job.save(heard)
                await trio.sleep_forever()
            if len(heard) == 2:
                break
            heard = [*heard, await job.next_steer()]
        if len(tasks) == 1:
            raise ConnectionError("try again")
        return " ".join(heard)

    async with open_supervisor(runtimes={"f": work}, state_dir=tmp_path) as supervisor:
        run = await supervisor.requester().spawn("task", runtime="f", retries=1)
        await run.steer("one")
        await run.steer("two")
        await trio.sleep(1)
        await supervisor.suspend()
    async with open_supervisor(runtimes={"f": work}, state_dir=tmp_path) as supervisor:
        outcome = await (await supervisor.get_run(run.run_id)).wait()
        history = await supervisor.history(run.session_key)
    assert (outcome.result, set(tasks)) == ("one two", {"task"})
    assert [message.text for message in history] == ["task", "one", "two", "one two"]


async def test_only_a_last_try_sets_off_fail_fast(autojump_clock):
    async with open_supervisor(models={"t/m": in_turn(ModelError("no"), "a", "b")}) as supervisor:
        me = supervisor.requester()
        group = await me.spawn_many(["a", "b"], retries=1, fail_fast=True, max_concurrent=1)
        assert [outcome.result for outcome in await group.wait()] == ["a", "b"]


async def test_retries_of_a_group_share_its_cap_and_its_results(autojump_clock):
    replies = [AssistantTurn(str(n), cost=1) for n in range(4)]
    model = in_turn(ModelError("no"), replies[1], replies[0], replies[2], replies[3])
    async with open_supervisor(PRICED, models={"t/m": model}) as supervisor:
        me = supervisor.requester()
        group = await me.spawn_many(list("abcd"), total_usd=1, max_concurrent=1)
        await group.wait()
        with pytest.raises(InvalidRequest, match=r"spent its \$1"):
            await group.retry()
        second = await group.retry(total_usd=3)
        with pytest.raises(InvalidRequest, match="hasn't ended"):
            await group.retry()
        assert [outcome.status for outcome in await second.wait()] == ["success"] * 2 + ["failure"]
        third = await group.retry(total_usd=9)
        assert [outcome.result for outcome in await group.results()] == list("0123")
        assert await third.results() == await group.results()
        info = await second.info()
        assert (info.retry_of, info.retried_by) == (group.group_id, third.group_id)
    assert [request.messages[0].text for request in model.requests] == list("abacd")


async def test_a_quiet_group_is_announced_if_a_member_missed_a_steer(autojump_clock):
    async def slow(job):
        await trio.sleep(10)
        return "done"

    async with open_supervisor(runtimes={"slow": slow}) as supervisor:
        me = supervisor.requester()
        for is_steered in (False, True):
            await me.spawn_many(
                [{"task": "a", "label": f"a{is_steered}"}], runtime="slow", announce="errors"
            )
            await trio.sleep(1)
            if is_steered:
                await (await me.find("aTrue")).steer("stop")
            heard = await me.announcements(timeout=60)
            assert ["could act on the steer" in each.text for each in heard] == [True] * is_steered


async def test_a_late_answer_to_an_earlier_try_is_only_late(autojump_clock):
    asks = call("ask_parent", question="Which?")
    model = in_turn(asks, ModelError("no"), asks, "done")
    config = {"tools": {"subagents": {"tools": {"alsoAllow": ["ask_parent"]}}}}
    async with open_supervisor(config, models={"t/m": model}) as supervisor:
        me = supervisor.requester()
        run = await me.spawn("task", retries=1)
        [first] = await me.announcements(timeout=100)
        assert await me.answer(first.question.id, "this")
        [second] = await me.announcements(timeout=100)
        assert await me.answer(first.question.id, "that") is False
        assert await me.answer(second.question.id, "the other")
        assert (await run.wait()).result == "done"
    assert model.requests[-1].messages[-1].text == "the other"

"""Pausing a run, a group, a tenant and the supervisor; delayed starts; and suspending gently."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

from subagents import InvalidRequest, open_supervisor, tool
from subagents.client.lead.agent import Brief, open_lead
from subagents.runloop import wall_time
from subagents.testing import ScriptedModel, call, hang
from tests.support.host import crash_image, host, limits, said, settle
from tests.support.waiting import Till, echo, only_question

DAY = 86400


class Bank:
    """A tool that takes two seconds, and mustn't be cut short or repeated."""

    def __init__(self, **options):
        self.begun, self.paid = 0, 0

        async def pay():
            self.begun += 1
            await trio.sleep(2)
            self.paid += 1
            return "paid"

        self.tools = [tool(pay, **options)]


async def status_of(handle):
    info = await handle.info()
    return info.status, getattr(info, "detail", None)


async def test_a_paused_run_finishes_its_call_frees_its_slot_and_stops_its_clock(
    autojump_clock,
):
    bank = Bank()
    async with host(call("pay"), echo, tools=bank.tools, config=limits(maxConcurrent=1)) as h:
        run = await h.me.spawn("first", run_timeout_seconds=10)
        await trio.sleep(1)
        assert [await run.pause(), await run.pause()] == [True, False]
        assert (await run.info()).detail.startswith("pausing")
        assert (await (await h.me.spawn("second")).wait()).status == "success"
        await trio.sleep(DAY)
        assert (await status_of(run), len(h.model.requests)) == (("waiting", "paused"), 3)
        assert await run.steer("and this")
        assert [await run.resume(), await run.resume()] == [True, False]
        outcome = await run.wait()
        assert (outcome.result, outcome.runtime, bank.paid) == ("and this", 2, 2)
        assert not await run.pause()


@pytest.mark.parametrize("whole", [False, True])
async def test_the_calls_in_a_reply_that_comes_while_paused_wait_for_a_later_host(
    autojump_clock, tmp_path, whole
):
    bank, steps = Bank(), ([call("pay"), call("pay")], echo)
    async with host(*steps, tools=bank.tools, latency=2, state_dir=tmp_path / "a") as h:
        run = await h.me.spawn("task")
        await trio.sleep(1)
        await (h.supervisor if whole else run).pause()
        await trio.sleep(5)
        image = crash_image(tmp_path / "a", tmp_path / "b")
    await trio.sleep(30 * DAY)
    async with host(*steps, tools=bank.tools, state_dir=image) as h:
        await trio.sleep(60)
        run = await h.supervisor.get_run(run.run_id)
        assert ((await run.info()).status, bank.begun) == ("waiting", 0)
        await (h.supervisor if whole else run).resume()
        assert ((await run.wait()).result, bank.paid) == ("paid", 2)


async def test_an_approved_call_waits_for_the_resume(
    autojump_clock,
):
    till = Till()
    async with host(call("refund", order_id=7), echo, tools=till.tools) as h:
        run = await h.me.spawn("task")
        question = await only_question(h.me)
        await run.pause()
        await h.me.approve(question.id)
        await trio.sleep(60)
        assert (till.refunded, await status_of(run)) == ([], ("waiting", "paused"))
        await run.resume()
        assert ((await run.wait()).result, till.refunded) == ("refunded 7", [7])


async def test_a_kill_says_that_the_ordered_call_behind_a_pause_never_ran(
    autojump_clock,
):
    bank = Bank(ordered=True)
    async with host([call("pay"), call("pay")], tools=bank.tools) as h:
        run = await h.me.spawn("task")
        await trio.sleep(1)
        await run.pause()
        await trio.sleep(9)
        assert await run.kill()
        first, second = (await h.supervisor.history(run.session_key))[-2:]
        assert (first.text, bank.begun) == ("paid", 1) and "was not run" in second.text


async def test_each_pause_is_lifted_by_its_own_resume(
    autojump_clock,
):
    async with host() as h:
        acme = h.supervisor.requester(tenant="acme")
        assert await h.supervisor.pause() and await h.supervisor.pause("acme")
        assert not await h.supervisor.pause()
        plain, own, tenants = [await me.spawn("task") for me in (h.me, h.me, acme)]
        group = await h.me.spawn_many(["a", "b"])
        await own.pause()
        await group.pause()
        await trio.sleep(60)
        assert await status_of(plain) == ("waiting", "paused with its supervisor")
        assert not h.model.requests
        await h.supervisor.resume()
        await trio.sleep(60)
        assert [await status_of(each) for each in (plain, own, tenants, group)] == [
            ("success", None),
            ("waiting", "paused"),
            ("waiting", "paused with its tenant"),
            ("waiting", None),
        ]
        assert await h.supervisor.resume("acme") and await own.resume() and await group.resume()
        outcomes = await h.me.wait([own, group]) + [await tenants.wait()]
        assert [outcome.status for outcome in outcomes] == ["success"] * 3


@pytest.mark.parametrize("scope", ["run", "supervisor"])
async def test_a_pause_stops_the_clocks_of_a_wait_for_a_model(autojump_clock, scope):
    async with host(config=limits(maxWaitMinutes=5, maxConcurrent=1)) as h:
        h.model.fail_for(DAY + 100)
        runs = [await h.me.spawn(task, run_timeout_seconds=280) for task in "ab"]
        await trio.sleep(30)
        for each in runs if scope == "run" else [h.supervisor]:
            await each.pause()
        asked = len(h.model.requests)
        await trio.sleep(DAY)
        assert len(h.model.requests) == asked
        for each in runs if scope == "run" else [h.supervisor]:
            await each.resume()
        assert [outcome.status for outcome in await h.me.wait(runs)] == ["success"] * 2


async def test_a_function_pauses_in_place_at_its_next_save(
    autojump_clock,
):
    done = []

    async def work(job):
        for step in range(3):
            await trio.sleep(2)
            done.append(step)
            await job.save(step)

    async with host(runtimes={"work": work}) as h:
        run = await h.me.spawn("task", runtime="work", run_timeout_seconds=10)
        await trio.sleep(1)
        await h.supervisor.pause()
        await trio.sleep(DAY)
        assert (done, (await run.info()).status) == ([0], "waiting")
        assert (await h.supervisor.load()).running == 1
        await run.update(run_timeout_seconds=5)
        await h.supervisor.resume()
        outcome = await run.wait()
        assert (outcome.status, outcome.runtime, done) == ("timeout", 5, [0, 1])


async def test_a_hook_can_pause_its_own_run(
    autojump_clock,
):
    bank = Bank()

    async def hold_payments(request, proceed):
        if (reply := await proceed(request)).calls:
            await (await h.supervisor.get_run(request.run_id)).pause()
        return reply

    async with host(call("pay"), echo, tools=bank.tools, around_model=hold_payments) as h:
        run = await h.me.spawn("task")
        await trio.sleep(60)
        assert (bank.begun, await status_of(run)) == (0, ("waiting", "paused"))
        await run.resume()
        assert (await run.wait()).result == "paid"


async def test_nothing_starts_before_its_time_after_a_restart_too(autojump_clock, tmp_path):
    began = []

    def reply(request):
        began.append((said(request)[0][0], round(wall_time() - now)))
        return "done"

    async with open_supervisor(models={"a/b": ScriptedModel(reply)}, state_dir=tmp_path) as first:
        me, now = first.requester(), wall_time()
        early = await me.spawn("a", start_at=now - 5)
        late = await me.spawn("b", start_at=datetime.fromtimestamp(now, UTC) + timedelta(days=9))
        await me.spawn("c", start_at=now + 8 * DAY, after=[early])
        await me.spawn("d", start_at=now + 10, after=[late])
        await me.spawn_many(["e", "f"], start_at=now + 7 * DAY)
        assert (await late.info()).detail.startswith("starts at ")
    assert began == [("a", 0)]
    await trio.sleep(6 * DAY)
    async with open_supervisor(models={"a/b": ScriptedModel(reply)}, state_dir=tmp_path):
        await trio.sleep(4 * DAY)
    days = {"a": 0, "e": 7, "f": 7, "c": 8, "b": 9, "d": 9}
    assert dict(began) == {name: day * DAY for name, day in days.items()}


@pytest.mark.parametrize("start_at", [datetime(2030, 1, 1), float("nan"), 1.8e12, "9"])
async def test_a_start_that_is_no_time_is_refused(autojump_clock, start_at):
    async with host() as h:
        with pytest.raises(InvalidRequest, match="start_at"):
            await h.me.spawn("task", start_at=start_at)


@pytest.mark.sqlite
async def test_with_no_store_leaving_kills_the_paused_and_waits_for_the_delayed(
    autojump_clock,
):
    heard = []
    async with open_supervisor(models={"a/b": ScriptedModel()}, on_announce=heard.append) as s:
        me = s.requester()
        await me.spawn("task", label="delayed", start_at=wall_time() + DAY)
        paused = await me.spawn("task", label="paused", start_at=wall_time() + 5)
        await paused.pause()
        await me.spawn("task", label="behind", after=[paused])
        await s.pause("acme")
        await s.requester(tenant="acme").spawn_many(["a", "b"], label="group")
    statuses = {"delayed": "success", "paused": "killed", "behind": "failure", "group": "killed"}
    assert {announce.label: announce.status for announce in heard} == statuses


async def test_a_cancelled_resume_either_returns_or_resumes_nothing(autojump_clock):
    async with host(hang) as h:
        run, returns = await h.me.spawn("task", start_at=wall_time() + DAY), []
        for ticks in range(30):
            await run.pause()

            async def cancel_soon(ticks=ticks):
                for _ in range(ticks):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()

            has_returned = False
            async with trio.open_nursery() as nursery:
                nursery.start_soon(cancel_soon)
                await trio.lowlevel.cancel_shielded_checkpoint()
                await trio.lowlevel.cancel_shielded_checkpoint()
                has_returned = await run.resume()
            await settle()
            assert await run.pause() == has_returned
            returns.append(has_returned)
        assert set(returns) == {False, True}
        await run.kill()


@pytest.mark.parametrize("how", ["suspend", "cancel"])
async def test_a_started_tool_call_finishes_when_the_host_stops(autojump_clock, tmp_path, how):
    bank, steps = Bank(), (call("pay"), call("pay"), echo)
    with trio.CancelScope() as scope:
        async with host(*steps, tools=bank.tools, state_dir=tmp_path) as h:
            run = await h.me.spawn("task")
            await trio.sleep(0.5)
            await h.supervisor.suspend() if how == "suspend" else scope.cancel()
    assert (trio.current_time(), bank.begun, bank.paid, len(h.model.requests)) == (2, 1, 1, 1)
    async with host(*steps, tools=bank.tools, state_dir=tmp_path) as h:
        await (await h.supervisor.get_run(run.run_id)).wait()
        history = await h.supervisor.history(run.session_key)
    assert [message.text for message in history if message.text] == ["task", *["paid"] * 3]


@pytest.mark.parametrize(
    ("step", "grace", "seconds"),
    [(hang, None, 0), (call("stuck"), None, 4), (call("stuck"), 0, 0), (hang, 25, 25)],
)
async def test_how_long_a_suspension_waits(autojump_clock, step, grace, seconds):
    async with host(step) as h:
        await h.me.spawn("task")
        await settle()
        await h.supervisor.suspend(grace=grace)
        assert trio.current_time() == seconds


async def test_a_reply_in_the_grace_is_kept_and_its_calls_wait(autojump_clock, tmp_path):
    bank = Bank()
    async with host(call("pay"), echo, tools=bank.tools, latency=9, state_dir=tmp_path) as h:
        run = await h.me.spawn("task")
        await settle()
        await h.supervisor.suspend(grace=25)
        assert (trio.current_time(), bank.begun) == (9, 0)
    async with host(call("pay"), echo, tools=bank.tools, state_dir=tmp_path) as h:
        assert (await (await h.supervisor.get_run(run.run_id)).wait()).result == "paid"
        assert len(h.model.requests) == 1


async def test_a_lead_spends_no_turn_on_a_paused_child(autojump_clock):
    def reply(request):
        is_first = len(request.messages) == 1
        if said(request) == ["task"]:
            return call("nap", seconds=5) if is_first else "found it"
        if "found it" in request.messages[-1].text:
            return "merged"
        return [call("sessions_spawn", task="task")] * is_first + [call("subagents", action="wait")]

    async def hold_the_child():
        await trio.sleep(1)
        runs = {i.task: await h.supervisor.get_run(i.run_id) for i in await h.supervisor.runs()}
        await runs["task"].pause()
        await trio.sleep(DAY)
        assert await status_of(runs["goal"]) == ("waiting", "its sub-agents")
        await runs["task"].resume()

    async with (
        host(reply, sink=False) as h,
        open_lead(h.supervisor, Brief("goal")) as lead,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(hold_the_child)
        outcome = await lead.run()
    assert (outcome.result, outcome.turns) == ("merged", 2)

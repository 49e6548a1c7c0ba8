"""Each failure of a model call stays with its owner, and a model's is waited out."""

from collections import Counter
from itertools import pairwise

import pytest
import trio

from subagents import Reason, Status
from subagents.models import Failure, ModelError
from subagents.runloop import wall_time
from subagents.testing import ScriptedModel, call
from tests.support.host import crash_image, host, limits, said, settle
from tests.support.waiting import HOUR

MINUTE = 60


def down(**options):
    return ModelError("down", Failure.UNAVAILABLE, **options)


def limited(**options):
    return ModelError("slow down", Failure.RATE_LIMIT, **options)


class Timed(ScriptedModel):
    """Notes when each request came, with its task, and how many were in flight by then."""

    def __init__(self, *steps, **options):
        super().__init__(*steps, **options)
        self.times, self.tasks, self.crowds, self._in_flight = [], [], [], 0

    async def complete(self, request, on_text):
        self._in_flight += 1
        self.times.append(trio.current_time())
        self.tasks.append(said(request)[0])
        self.crowds.append(self._in_flight)
        try:
            return await super().complete(request, on_text)
        finally:
            self._in_flight -= 1


def hosting(model, other=None, *, fallback=False, providers=None, state_dir=None, **settings):
    chain = {"primary": "a/model", "fallbacks": ["b/model"] if fallback else []}
    config = limits(model=chain, **settings) | {"models": {"providers": providers or {}}}
    models = {"a/model": model, "b/model": other or ScriptedModel()}
    return host(config=config, models=models, state_dir=state_dir)


async def spawn(h, count, **options):
    return [await h.me.spawn(f"task {number}", **options) for number in range(count)]


async def statuses(h, runs):
    return Counter(outcome.status for outcome in await h.me.wait(runs))


@pytest.mark.parametrize(
    "error",
    [ModelError("flagged"), down(), down(transient=True), limited()],
    ids=["rejected", "500", "503", "429"],
)
async def test_a_request_that_keeps_failing_while_others_succeed_fails_alone(error, autojump_clock):
    model = Timed(lambda request: error if said(request) == ["poison"] else "Done.", latency=1)
    async with hosting(model) as h:
        await (await h.me.spawn("first")).wait()
        poison = await h.supervisor.requester("agent:main:other").spawn("poison")
        slowest = 0
        while not (await poison.info()).status.ended:
            assert trio.current_time() < 10 * MINUTE
            began = trio.current_time()
            assert (await (await h.me.spawn("good")).wait()).status is Status.SUCCESS
            slowest = max(slowest, trio.current_time() - began)
        assert (await poison.wait()).reason is Reason.MODEL_ERROR
        assert slowest <= (15 if error.kind is Failure.RATE_LIMIT else 1.01)
        assert not (await h.supervisor.load()).cooling


@pytest.mark.parametrize("error", [down(transient=True), limited()], ids=["503", "429"])
async def test_poison_at_the_head_of_the_queue_holds_up_nobody_for_long(error, autojump_clock):
    model = Timed(lambda request: error if said(request) == ["poison"] else "Done.", latency=1)
    async with hosting(model) as h:
        for _ in range(8):
            await h.me.spawn("poison")
        assert await statuses(h, await spawn(h, 50)) == {Status.SUCCESS: 50}
        assert trio.current_time() < 6 * MINUTE


async def test_a_rejected_request_moves_to_the_next_model_and_cools_nothing(autojump_clock):
    model = Timed(lambda request: ModelError("no") if said(request) == ["bad"] else "Done.")
    async with hosting(model, fallback=True) as h:
        assert (await (await h.me.spawn("bad")).wait()).model == "b/model"
        assert (await (await h.me.spawn("good")).wait()).model == "a/model"


@pytest.mark.parametrize("error", [down(transient=True), limited(retry_after=600)])
async def test_a_cooling_model_is_passed_over_for_the_next_and_then_used_again(
    error, autojump_clock
):
    (model := Timed()).fail_for(600, error)
    async with hosting(model, fallback=True) as h:
        for _ in range(20):
            assert (await (await h.me.spawn("Go")).wait()).model == "b/model"
        assert len(model.times) <= 3
        await trio.sleep(661)
        assert (await (await h.me.spawn("Go")).wait()).model == "a/model"


@pytest.mark.parametrize("kind", [Failure.AUTH, Failure.BILLING])
async def test_nobody_waits_for_a_credential(kind, autojump_clock):
    (model := Timed()).fail_for(HOUR, ModelError("bad key", kind))
    async with hosting(model) as h:
        outcomes = await h.me.wait(await spawn(h, 50))
        assert all("bad key" in outcome.error for outcome in outcomes)
        assert (trio.current_time(), len(model.times) <= 8) == (0, True)
        assert (await (await h.me.spawn("Go", model="b/model")).wait()).status is Status.SUCCESS
        model.fail_for(0)
        await trio.sleep(61)
        assert await statuses(h, await spawn(h, 20)) == {Status.SUCCESS: 20}


async def test_a_model_that_has_never_answered_is_waited_for_only_if_it_says_so(
    tmp_path, autojump_clock
):
    (model := Timed()).fail_for(30, down())
    async with hosting(model, state_dir=tmp_path) as h:
        assert await statuses(h, await spawn(h, 8)) == {Status.FAILURE: 8}
        assert trio.current_time() < 5
        await trio.sleep(30)
        await (await h.me.spawn("Go")).wait()
    model.fail_for(HOUR, down())
    async with hosting(model, state_dir=tmp_path) as h:
        assert await statuses(h, await spawn(h, 20)) == {Status.SUCCESS: 20}


@pytest.mark.slow
@pytest.mark.parametrize("error", [down(transient=True), limited()], ids=["503", "429"])
async def test_runs_take_turns_to_probe_and_come_back_gradually(error, autojump_clock):
    (model := Timed(latency=1)).fail_for(HOUR, error)
    async with hosting(model, maxConcurrent=32) as h:
        assert await statuses(h, await spawn(h, 100)) == {Status.SUCCESS: 100}
    probes = [n for n, time in enumerate(model.times) if 10 < time < HOUR - 1]
    assert max(b - a for a, b in pairwise(model.times)) <= 61.01
    assert len(probes) < 70
    assert len({model.tasks[n] for n in probes}) == len(probes)
    waves = Counter(
        round(time - model.times[probes[-1] + 1]) for time in model.times[probes[-1] + 1 :]
    )
    assert [waves[second] for second in range(5)] == [1, 2, 4, 8, 16]


async def test_a_retry_after_is_kept_to_the_second(autojump_clock):
    (model := Timed()).fail_for(1, limited(retry_after=HOUR))
    async with hosting(model) as h:
        assert await statuses(h, await spawn(h, 30)) == {Status.SUCCESS: 30}
    assert set(model.times) == {0, HOUR}


async def test_a_waiting_run_holds_no_slot_and_says_what_it_waits_for(autojump_clock):
    (model := Timed()).fail_for(1, limited(retry_after=HOUR))
    async with hosting(model, maxConcurrent=1) as h:
        started, queued = await spawn(h, 2)
        await (await h.me.spawn("Go", model="b/model")).wait()
        assert trio.current_time() == 0
        infos = [await started.info(), await queued.info()]
        assert [info.status for info in infos] == [Status.WAITING, Status.QUEUED]
        assert all("a/model (rate limit); next try at" in info.detail for info in infos)
        assert (await h.supervisor.load()).running == 0
        for outcome in await h.me.wait([started, queued]):
            assert "Waited 1h00m for a model" in outcome.notes


async def test_a_brief_wait_is_not_noted(autojump_clock):
    (model := Timed()).fail_for(10)
    async with hosting(model) as h:
        assert not any("Waited" in note for note in (await (await h.me.spawn("Go")).wait()).notes)


@pytest.mark.parametrize("runs", [1, 40, 250])
async def test_no_run_waits_past_the_limit_started_or_queued(runs, autojump_clock):
    (model := Timed()).fail_for(10 * HOUR)
    async with hosting(model, maxWaitMinutes=30) as h:
        waiting = await spawn(h, runs)
        assert not await h.me.wait(waiting, count=1, timeout=28 * MINUTE)
        outcomes = await h.me.wait(waiting)
        assert trio.current_time() <= 31 * MINUTE
    assert all("maxWaitMinutes" in outcome.error for outcome in outcomes)
    assert len(h.heard) == runs


@pytest.mark.parametrize(("minutes", "retry_after"), [(0, 5), (0, None), (120, 3 * HOUR)])
async def test_a_run_fails_at_once_if_no_cooldown_ends_in_time(
    minutes, retry_after, autojump_clock
):
    (model := Timed()).fail_for(HOUR, limited(retry_after=retry_after))
    async with hosting(model, maxWaitMinutes=minutes) as h:
        assert await statuses(h, await spawn(h, 30)) == {Status.FAILURE: 30}
        assert trio.current_time() == 0


async def test_the_limit_is_on_all_of_a_runs_waits_together(autojump_clock):
    model = Timed(call("nap", seconds=10), "Done.")
    model.fail_for(1, limited(retry_after=20 * MINUTE))
    async with hosting(model, maxWaitMinutes=30) as h:
        run = await h.me.spawn("Go")
        await trio.sleep(20 * MINUTE + 5)
        model.fail_for(10, limited(retry_after=20 * MINUTE))
        assert "maxWaitMinutes" in (await run.wait()).error
        assert trio.current_time() == pytest.approx(20 * MINUTE + 10)


async def test_the_timeout_runs_for_a_started_run_and_not_for_a_queued_one(autojump_clock):
    (model := Timed()).fail_for(1, limited(retry_after=HOUR))
    async with hosting(model, maxConcurrent=1) as h:
        started, queued = await spawn(h, 2, run_timeout_seconds=100)
        outcome = await started.wait()
        assert outcome.status is Status.TIMEOUT
        assert (trio.current_time(), outcome.runtime) == pytest.approx((100, 100), abs=0.01)
        outcome = await queued.wait()
        assert (outcome.status, outcome.runtime) == (Status.SUCCESS, 0)


async def test_a_waiting_run_can_be_steered_and_killed(autojump_clock):
    (model := Timed(lambda request: " ".join(said(request)))).fail_for(HOUR)
    async with hosting(model) as h:
        steered, interrupted, killed = await spawn(h, 3)
        await trio.sleep(90)
        assert await steered.steer("later")
        assert await interrupted.steer("now", interrupt=True)
        assert await killed.kill()
        outcomes = await h.me.wait([steered, interrupted, killed])
    assert [outcome.result for outcome in outcomes] == ["task 0 later", "task 1 now", ""]


@pytest.mark.slow
async def test_crashes_count_nothing_against_a_stored_wait(tmp_path, autojump_clock):
    (model := Timed()).fail_for(HOUR)
    async with hosting(model, state_dir=tmp_path / "0") as h:
        ids = [run.run_id for run in await spawn(h, 20)]
        await trio.sleep(100)
        crash_image(tmp_path / "0", tmp_path / "1")
    for life in range(1, 6):
        before = len(model.times)  # the probe may be quicker than the open
        async with hosting(model, state_dir=tmp_path / str(life)) as h:
            await settle()
            assert len(model.times) - before == 1
            await trio.sleep(100)
            crash_image(tmp_path / str(life), tmp_path / str(life + 1))
    async with hosting(model, state_dir=tmp_path / "6") as h:
        runs = [await h.supervisor.get_run(run_id) for run_id in ids]
        assert await statuses(h, runs) == {Status.SUCCESS: 20}


async def test_a_restart_neither_resets_the_limit_nor_counts_the_time_away(
    tmp_path, autojump_clock
):
    (model := Timed()).fail_for(100 * HOUR)
    async with hosting(model, state_dir=tmp_path, maxWaitMinutes=30) as h:
        ids = [run.run_id for run in await spawn(h, 60)]
        await trio.sleep(20 * MINUTE)
    await trio.sleep(5 * HOUR)
    async with hosting(model, state_dir=tmp_path, maxWaitMinutes=30) as h:
        runs = [await h.supervisor.get_run(run_id) for run_id in ids]
        assert not await h.me.wait(runs, count=1, timeout=8 * MINUTE)
        assert len(await h.me.wait(runs, timeout=3 * MINUTE)) == 60


async def test_leaving_the_block_waits_out_an_outage(autojump_clock):
    (model := Timed()).fail_for(HOUR)
    async with hosting(model) as h:
        await spawn(h, 20)
        await h.supervisor._backend.owner.drain()
        assert [announce.status for announce in h.heard] == [Status.SUCCESS] * 20


async def test_max_concurrent_paces_a_provider_and_leaves_the_slots_to_others(autojump_clock):
    model = Timed(call("nap", seconds=1), "Done.", latency=10)
    async with hosting(model, providers={"a": {"maxConcurrent": 2}}, maxWaitMinutes=0) as h:
        runs = await spawn(h, 20)
        await (await h.me.spawn("Go", model="b/model")).wait()
        assert trio.current_time() == 0
        outcomes = await h.me.wait(runs)
        assert trio.current_time() <= 205
    assert {(outcome.status, outcome.notes) for outcome in outcomes} == {(Status.SUCCESS, ())}
    assert max(model.crowds) == 2


async def test_requests_per_minute_spreads_calls_evenly_and_never_falls_back(autojump_clock):
    model = Timed(call("nap", seconds=1), "Done.")
    async with hosting(model, fallback=True, providers={"a": {"requestsPerMinute": 6}}) as h:
        assert await statuses(h, await spawn(h, 20)) == {Status.SUCCESS: 20}
    assert model.times == pytest.approx(list(range(0, 400, 10)))


async def test_the_timeout_runs_while_a_started_run_waits_for_its_turn(autojump_clock):
    model = Timed(call("nap", seconds=1), "Done.")
    async with hosting(model, providers={"a": {"requestsPerMinute": 0.1}}) as h:
        outcome = await (await h.me.spawn("Go", run_timeout_seconds=60)).wait()
        assert outcome.status is Status.TIMEOUT
        assert trio.current_time() == pytest.approx(60, abs=0.01)


async def test_a_requester_that_keeps_spawning_still_gets_its_turn_to_probe(autojump_clock):
    model = Timed(lambda request: limited() if said(request) == ["poison"] else "Done.")
    async with hosting(model) as h:
        await h.supervisor.requester("agent:main:other").spawn("poison")
        await trio.sleep(10 * MINUTE)
        first = await h.me.spawn("good")
        for _ in range(13):
            await trio.sleep(10)
            await h.me.spawn("good")
        assert (await first.info()).status is Status.SUCCESS


async def test_a_stalled_model_is_waited_out(autojump_clock):
    async def stall_for_an_hour(request):
        if 1 < trio.current_time() < HOUR:
            await trio.sleep_forever()
        return "Done."

    async with hosting(Timed(stall_for_an_hour)) as h:
        await (await h.me.spawn("first")).wait()
        await trio.sleep(2)
        assert await statuses(h, await spawn(h, 20)) == {Status.SUCCESS: 20}


async def test_a_probe_that_is_killed_passes_its_turn_on(autojump_clock):
    (model := Timed(latency=5)).fail_for(6, limited(retry_after=100))
    async with hosting(model, maxConcurrent=1) as h:
        probe, other = await spawn(h, 2)
        await trio.sleep(106)
        assert (await probe.info()).status is Status.RUNNING
        await probe.kill()
        assert (await other.wait()).status is Status.SUCCESS
        assert trio.current_time() == 111


@pytest.mark.parametrize("is_back", [True, False])
@pytest.mark.parametrize("options", [{}, {"run_timeout_seconds": HOUR}])
async def test_runs_that_waited_long_for_a_slot_wait_for_the_probe(
    is_back, options, autojump_clock
):
    (model := Timed(latency=1)).fail_for(20 if is_back else 100 * HOUR)
    other = Timed(call("nap", seconds=3 * HOUR), "done")
    async with hosting(model, other, maxConcurrent=1) as h:
        runs = await spawn(h, 5, **options)
        await trio.sleep(10)
        await h.me.spawn("Hold the slot", model="b/model")
        assert (await statuses(h, runs))[Status.SUCCESS] == 5 * is_back
        assert 3 * HOUR < trio.current_time() < (3 if is_back else 5) * HOUR + 2 * MINUTE


async def test_a_run_that_times_out_in_its_wait_releases_a_delayed_one(autojump_clock):
    (model := Timed()).fail_for(HOUR, limited(retry_after=100))
    async with hosting(model) as h:
        first = await h.me.spawn("first", run_timeout_seconds=50)
        options = {"after": [first], "allow_failures": True, "start_at": wall_time() + 80}
        second = await h.me.spawn("second", model="b/model", **options)
        with trio.fail_after(81):
            assert (await second.wait()).status is Status.SUCCESS


async def test_a_bad_key_on_the_fallback_does_not_end_a_wait(autojump_clock):
    (model := Timed()).fail_for(HOUR)
    (other := Timed()).fail_for(2 * HOUR, ModelError("bad key", Failure.AUTH))
    async with hosting(model, other, fallback=True) as h:
        assert await statuses(h, await spawn(h, 30)) == {Status.SUCCESS: 30}
    assert len(model.times) + len(other.times) < 200


async def test_a_fallback_that_rejects_the_request_does_not_end_a_wait(autojump_clock):
    (model := Timed()).fail_for(HOUR)
    async with hosting(model, other := Timed(ModelError("no"), latency=1), fallback=True) as h:
        runs = await spawn(h, 5)
        await trio.sleep(100)
        assert (await h.supervisor.load()).running == 0
        assert "a/model" in (await runs[0].info()).detail
        assert await statuses(h, runs) == {Status.SUCCESS: 5}
    assert (len(model.times) < 100, len(other.times)) == (True, 5)


async def test_a_run_that_has_met_two_crashes_waits_like_any_other(tmp_path, autojump_clock):
    model = Timed(latency=10)
    for life in range(2):
        async with hosting(model, state_dir=tmp_path / str(life)) as h:
            if life == 0:
                run_id = (await h.me.spawn("Go")).run_id
            await settle()
            crash_image(tmp_path / str(life), tmp_path / str(life + 1))
    model.fail_for(HOUR)
    async with hosting(model, state_dir=tmp_path / "2") as h:
        assert (await (await h.supervisor.get_run(run_id)).wait()).status is Status.SUCCESS


async def test_a_fallback_that_has_left_the_config_does_not_end_a_wait(tmp_path, autojump_clock):
    async with hosting(model := Timed(latency=10), fallback=True, state_dir=tmp_path) as h:
        run = await h.me.spawn("Go")
    model.fail_for(HOUR)
    async with host(models={"a/model": model}, state_dir=tmp_path) as h:
        assert (await (await h.supervisor.get_run(run.run_id)).wait()).status is Status.SUCCESS


async def test_a_paced_runs_timeout_is_kept_after_a_restart(tmp_path, autojump_clock):
    async def hold_the_turn(request):
        await trio.sleep(HOUR if len(request.messages) > 1 else 0)
        return call("nap", seconds=1 if said(request) == ["First"] else 5)

    options = {"providers": {"a": {"maxConcurrent": 1}}, "state_dir": tmp_path}
    async with hosting(Timed(hold_the_turn), stallSeconds=2 * HOUR, **options) as h:
        await h.me.spawn("First")
        timed = await h.me.spawn("Timed", run_timeout_seconds=60)
        await trio.sleep(20)
    async with hosting(Timed(hold_the_turn), stallSeconds=2 * HOUR, **options) as h:
        outcome = await (await h.supervisor.get_run(timed.run_id)).wait()
        assert outcome.status is Status.TIMEOUT
        assert trio.current_time() == pytest.approx(60, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("latency", [0, 1])
async def test_an_outage_is_not_proved_again_by_every_slot(latency, autojump_clock):
    (model := Timed(latency=latency)).fail_for(90 * MINUTE)
    async with hosting(model, maxConcurrent=80) as h:
        assert await statuses(h, await spawn(h, 100)) == {Status.SUCCESS: 100}
    assert sum(time < 90 * MINUTE for time in model.times) < 200


async def test_quick_failures_cool_nothing_while_other_calls_are_in_flight(autojump_clock):
    async def flaky(request):
        if trio.current_time() == 0 and int(said(request)[0].split()[1]) >= 20:
            return down(transient=True)
        await trio.sleep(5)
        return "Done."

    other = ScriptedModel()
    async with hosting(Timed(flaky), other, fallback=True, maxConcurrent=60) as h:
        assert await statuses(h, await spawn(h, 60)) == {Status.SUCCESS: 60}
    assert not other.requests


async def test_runs_that_never_wait_still_retry_through_a_blip(autojump_clock):
    (model := Timed()).fail_for(0.2)
    async with hosting(model, maxConcurrent=40, maxWaitMinutes=0) as h:
        assert await statuses(h, await spawn(h, 40)) == {Status.SUCCESS: 40}

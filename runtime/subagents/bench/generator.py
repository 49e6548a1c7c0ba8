"""Puts a workload on a target, and reports what came of it."""

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial

import trio

from subagents.bench.latencies import Histogram
from subagents.bench.machine import describe_machine
from subagents.bench.report import AnnounceCheck, GeneratorCheck, Moment, Report
from subagents.bench.script import TASK, Script
from subagents.bench.target import Resources, Spawned, Target
from subagents.bench.workload import Arrival, Workload, schedule
from subagents.errors import InvalidRequest, SubagentsError
from subagents.runloop import open_plain_nursery

MOST_LIVE_RUNS = 100_000

_STEER = "Show your work."
_BEHIND_MS = 100
_MOMENTS = 120
_SHORTEST_INTERVAL = 0.5
_CLEAN_UP_SECONDS = 30


class Generator:
    """One test. `script` decides when steers and kills fall due, even if the models are real.

    `total_usd` is given only with real models, and is the most that they may cost. The cost of a
    spawn is learned from the first, unless the target's ledger already has it.
    """

    def __init__(
        self,
        target: Target,
        workload: Workload,
        script: Script,
        tasks: Sequence[str] = (TASK,),
        total_usd: float | None = None,
    ) -> None:
        self._target, self._ledger = target, target.ledger
        self._workload, self._script, self._tasks = workload, script, tasks
        self._total_usd = total_usd
        self._asked = self._spawning = 0
        self._too_late = 0
        self._stopped_early: str | None = None
        self._lag = Histogram()
        self._timeline: list[Moment] = []
        self._sampled: tuple[float, int, int, Resources | None] = (0, 0, 0, None)

    async def run(self) -> Report:
        """Raises `SubagentsError` if the target takes no spawn. It leaves no run going."""
        ledger, machine = self._ledger, describe_machine(self._target.folder)
        unfinished: list[str] = []
        try:
            before = await self._target.resources()
            ledger.begin(self._workload.warmup)
            self._sampled = (ledger.began, 0, 0, before)
            async with open_plain_nursery(first_only=True) as nursery:
                nursery.start_soon(self._keep_sampling)
                await self._generate(nursery)
                nursery.cancel_scope.cancel()
        finally:
            unfinished, live, missing = ledger.unfinished(), ledger.live, ledger.give_up()
            with trio.move_on_after(_CLEAN_UP_SECONDS, shield=True):
                await self._target.finish(unfinished)
        if ledger.refused and not ledger.accepted:
            raise SubagentsError(f"every spawn was refused: {ledger.refused.most_common()[0][0]}")
        after = await self._sample()
        extra = ledger.repeated + ledger.stray_announces(but_for=set(unfinished))
        announced = AnnounceCheck(not (missing or extra), ledger.announced, missing, extra)
        ended, seconds = ledger.statuses.total(), ledger.last_news - ledger.began
        cpu = (after.cpu_seconds - before.cpu_seconds) / ended if before and after and ended else 0
        lag = self._lag.percentiles()
        return Report(
            target=self._target.description,
            workload=self._workload,
            script=self._script if self._total_usd is None else None,
            runs=self._asked,
            statuses=dict(ledger.statuses),
            refused=dict(ledger.refused),
            unfinished=live + self._spawning,
            problems=dict(ledger.problems),
            too_late=self._too_late,
            stopped_early=self._stopped_early,
            announced=announced,
            generator=None if lag.max is None else GeneratorCheck(lag.max > _BEHIND_MS, lag),
            missed_events=ledger.missed_events,
            seconds=seconds,
            runs_per_second=ended / seconds if seconds else 0,
            cpu_us_per_run=cpu * 1e6 or None,
            peak_memory_mib=max((each.memory_mib or 0 for each in self._timeline), default=0)
            or None,
            spent_usd=ledger.spent,
            latency_ms={name: each.percentiles() for name, each in ledger.latencies.items()},
            timeline=self._timeline,
            curves_ms={name: each.curve() for name, each in ledger.latencies.items() if each.count},
            slowest_ms={
                name: [(at, round(longest * 1e3, 3)) for at, longest in sorted(steps.items())]
                for name in ledger.latencies
                if (steps := ledger.slowest[name])
            },
            machine=machine,
            lost=ledger.loss,
        )

    async def _generate(self, nursery: trio.Nursery) -> None:
        workload, ledger = self._workload, self._ledger
        arrivals = schedule(workload, self._script.seconds)
        with trio.CancelScope() as test:
            nursery.start_soon(self._stop_when_lost, test)
            async with open_plain_nursery(first_only=True) as work:
                if self._total_usd is not None:
                    if not ledger.highest_cost:
                        await self._learn_the_price(work, next(arrivals))
                    nursery.start_soon(self._stop_when_spent, self._total_usd, test)
                if workload.rate is None:
                    async with open_plain_nursery(first_only=True) as callers:
                        for _ in range(min(workload.concurrency, workload.runs)):
                            callers.start_soon(self._call_in_turn, work, arrivals)
                else:
                    await self._send_when_due(work, arrivals)
                test.relative_deadline = workload.drain + self._script.seconds
            await ledger.wait_for_all()

    async def _send_when_due(self, work: trio.Nursery, arrivals: Iterator[Arrival]) -> None:
        """The open loop. No spawn waits for another, so a stall delays all that fall due in it."""
        began = trio.current_time()
        for arrival in arrivals:
            if (due := began + arrival.due) > trio.current_time():
                await trio.sleep_until(due)
            if not self._admit(arrival):
                return
            work.start_soon(self._spawn, work, arrival, due)

    async def _call_in_turn(self, work: trio.Nursery, arrivals: Iterator[Arrival]) -> None:
        """One caller of the closed loop."""
        for arrival in arrivals:
            if not self._admit(arrival):
                return
            if spawned := await self._spawn(work, arrival, trio.current_time()):
                await self._ledger.wait_for_end(spawned.id)

    async def _learn_the_price(self, work: trio.Nursery, arrival: Arrival) -> None:
        """Run the first spawn alone. Its cost says how many more the total can pay for."""
        whole = arrival._replace(steer_after=None, kill_after=None)  # a kill would hide its cost
        await self._call_in_turn(work, iter([whole]))
        with trio.move_on_after(self._workload.drain):
            await self._ledger.wait_for_all()
        if not self._ledger.spent:
            ending = ", ".join(
                [*self._ledger.statuses, *self._ledger.refused, *self._ledger.problems]
            )
            raise SubagentsError(
                f"the first run ({ending}) had no known cost, so --total-usd can't be kept to. "
                "Try the model with `subagents run`, and give it a cost in the config"
            )
        self._ledger.timed_from = trio.current_time() + self._workload.warmup

    async def _stop_when_lost(self, test: trio.CancelScope) -> None:
        await self._ledger.target_lost.wait()
        test.cancel()

    async def _stop_when_spent(self, total_usd: float, test: trio.CancelScope) -> None:
        while self._ledger.spent < total_usd:  # noqa: ASYNC110
            await trio.sleep(0.05)
        self._stopped_early = "--total-usd was spent"
        test.cancel()

    def _admit(self, arrival: Arrival) -> bool:
        if self._ledger.live + self._spawning > MOST_LIVE_RUNS:
            self._stopped_early = f"over {MOST_LIVE_RUNS:,} runs were live"
        elif self._total_usd is not None:
            ledger, size = self._ledger, self._workload.group_size or 1
            # A spawn's cost comes with its announce. Until then its allowance is held for it.
            unpaid = math.ceil((self._asked - ledger.refused.total()) / size) - ledger.announced
            if ledger.spent + (unpaid + 1) * self._allowance(self._total_usd) > self._total_usd:
                self._stopped_early = "more runs could have passed --total-usd"
        if self._stopped_early:
            return False
        self._asked += arrival.size
        self._spawning += arrival.size
        return True

    def _allowance(self, total_usd: float) -> float:
        """What one spawn may cost. The first goes alone, so it may cost the total."""
        return self._ledger.highest_cost * self._target.cost_margin or total_usd

    async def _spawn(self, work: trio.Nursery, arrival: Arrival, due: float) -> Spawned | None:
        target, ledger, workload = self._target, self._ledger, self._workload
        if workload.rate is not None and due >= ledger.timed_from:
            self._lag.add(trio.current_time() - due)
        tasks = [self._tasks[(arrival.first + n) % len(self._tasks)] for n in range(arrival.size)]
        usd = self._total_usd and self._allowance(self._total_usd)
        try:
            if workload.group_size:
                spawned = await target.spawn_group(arrival.session, tasks, usd)
            else:
                spawned = await target.spawn(arrival.session, tasks[0], usd)
        except SubagentsError as error:
            if isinstance(error, InvalidRequest) and not ledger.accepted:
                raise
            self._spawning -= arrival.size
            ledger.note_refusal(str(error), arrival.size)
            return None
        except trio.Cancelled:
            ledger.record("spawn", due, trio.current_time())
            raise
        ledger.record("spawn", due, trio.current_time())
        if workload.group_size:
            ledger.expect_group(spawned.id, due)
            members = await target.members(spawned, arrival.size)
            ledger.expect_members(spawned.id, members, due)
            steered = members[0] if members else spawned.id
        else:
            ledger.expect_run(steered := spawned.id, due)
        self._spawning -= arrival.size
        if arrival.steer_after is not None:
            steer = partial(target.steer, steered, _STEER)
            work.start_soon(self._control, "steer", steer, due + arrival.steer_after)
        if arrival.kill_after is not None:
            kill = partial(target.kill, spawned.id)
            work.start_soon(self._control, "kill", kill, due + arrival.kill_after)
        if not (workload.events or workload.group_size):
            await target.watch(spawned)
        return spawned

    async def _control(self, name: str, send: Callable[[], Awaitable[bool]], due: float) -> None:
        await trio.sleep_until(due)
        try:
            if not await send():
                self._too_late += 1
        except SubagentsError as error:
            self._ledger.note_problem(f"a {name} failed: {error}")
        finally:
            self._ledger.record(name, due, trio.current_time())

    async def _keep_sampling(self) -> None:
        seconds = self._workload.warmup + self._workload.duration
        while True:
            elapsed = trio.current_time() - self._ledger.began
            await trio.sleep(max(_SHORTEST_INTERVAL, max(seconds, elapsed) / _MOMENTS))
            await self._sample()

    async def _sample(self) -> Resources | None:
        ledger, used = self._ledger, await self._target.resources()
        now, ended = trio.current_time(), ledger.statuses.total()
        then, accepted_then, ended_then, used_then = self._sampled
        seconds = (now - then) or math.inf
        cores = (used.cpu_seconds - used_then.cpu_seconds) / seconds if used and used_then else None
        # A last interval that is very short would show as a spike.
        if now - then >= _SHORTEST_INTERVAL / 2 or not self._timeline:
            self._timeline.append(
                Moment(
                    seconds=now - ledger.began,
                    spawned_per_second=(ledger.accepted - accepted_then) / seconds,
                    ended_per_second=(ended - ended_then) / seconds,
                    live_runs=ledger.live,
                    cpu_cores=cores,
                    memory_mib=used.memory_bytes / 2**20 if used else None,
                )
            )
            self._sampled = (now, ledger.accepted, ended, used)
        return used

"""The one timer for the deadlines of runs that are only rows, and the clock of a wait for a model.

Times here are wall times, as the store's are. trio's clock stands still while the machine sleeps.
"""

import math
from functools import partial

import attrs
import trio
from msgspec.structs import replace

from subagents.domain.lifecycle import FOR_MODEL
from subagents.env import current_env
from subagents.errors import StoreError
from subagents.policy.cooldowns import EVERYONE, Hold, Obstacle
from subagents.policy.in_force import CONFIGS_CREDENTIAL, Policy
from subagents.store.operations import ModelHold, PassDeadlines, SkipAbsence, Started
from subagents.store.operations.moves import TOLERANCE
from subagents.store.records import Lane, Unfinished
from subagents.store.store import Store
from subagents.supervisor.permits import ModelPermits, explain
from subagents.supervisor.registry import Registry
from subagents.supervisor.timers import LOOK_AT_CLOCKS_SECONDS, DeadlineDue, Timers

_RETRY_SECONDS = 1
# How far the two clocks must part to show that the machine has slept.
_SLEEP_SECONDS = 2
# A probe that has a slot begins sooner than this after its cooldown.
_PROMPT_PROBE_SECONDS = 1


@attrs.define
class _Outage:
    """The latest time that none of a lane's models could be called.

    While it goes on, `terms` has what its runs' deadlines were worked out from. Between the times
    in `untested`, a model could be called, but no run had a slot to do so.
    """

    began: float
    terms: tuple[object, ...] | None = None
    ended: float | None = None
    untested: tuple[float, float] = (0, 0)

    def untested_since(self, time: float) -> float:
        return max(0, self.untested[1] - max(self.untested[0], time))


class Deadlines:
    def __init__(
        self,
        policy: Policy,
        store: Store,
        registry: Registry,
        permits: ModelPermits,
        timers: Timers,
    ) -> None:
        self._policy, self._store, self._registry = policy, store, registry
        self._permits, self._timers, self._env = permits, timers, current_env()
        self._outages: dict[Lane, _Outage] = {}
        self._holds: dict[Lane, ModelHold] = {}
        self._changed_lanes: dict[Lane, None] = {}
        self._due_at, self._retry_at = math.inf, -math.inf
        # Whether the store is acting on deadlines.
        self.is_busy = False
        # The wall time at which trio's clock read 0.
        self._epoch = self._env.wall_time() - trio.current_time()

    def expect(self, due_at: float) -> None:
        if due_at < self._due_at:
            self._due_at = due_at
            self._set_timer()

    def woken(self) -> None:
        """The timer has fired. If nothing is due, that was only to look at the clocks."""
        if max(self._due_at, self._retry_at) > self._env.wall_time() + TOLERANCE:
            self._set_timer()

    def _set_timer(self) -> None:
        latest = trio.current_time() + self._env.real_seconds(LOOK_AT_CLOCKS_SECONDS)
        seconds = max(self._due_at, self._retry_at) - self._env.wall_time()
        when = min(trio.current_time() + seconds, latest) if seconds < math.inf else None
        self._timers.set(DeadlineDue(), when)

    def lane_changed(self, lane: Lane) -> None:
        """A run joined or left the lane, so the lane's earliest deadline may have changed."""
        if not self._permits.cooldowns.is_clear:
            self._permits.changed = True
        if lane in self._outages:
            self._changed_lanes[lane] = None

    def act(self) -> None:
        """Have the store act on whatever is due."""
        now = self._env.wall_time()
        if abs(slept := now - trio.current_time() - self._epoch) > _SLEEP_SECONDS:
            self._skip_time_asleep(slept)
        if self.is_busy or now + TOLERANCE < self._retry_at:
            return
        changed = self._take_changed_lanes() if self._changed_lanes else ()
        if changed or self._due_at <= now + TOLERANCE:
            self.is_busy, self._due_at = True, math.inf
            operation = PassDeadlines(dict(self._holds), changed)
            self._store.submit(operation, partial(self._passed, changed))

    def reconsider(self) -> None:
        """Find the lanes that an outage holds back."""
        if not (self._holds or self._permits.cooldowns.has_outage):
            return
        choices: dict[object, str | Obstacle | None] = {}
        for lane in self._lanes_that_may_wait():
            if self._registry.paused_with(lane):
                self._forget_outage(lane)
            elif not ((group := self._registry.groups.get(lane.group)) and group.is_held):
                alike = (self._permits.credential_of(lane.requester), lane.models)
                if alike not in choices:
                    choices[alike] = self._permits.first_model(lane.requester, lane.models)
                self._track_outage(lane, choices[alike])

    def count_wait(self, started: Started) -> Unfinished:
        """Add a claimed run's wait for a model to its clocks. Its wait for a slot doesn't count."""
        run, before, now = started.run, started.before, self._env.wall_time()
        assert before.lane is not None
        outage, queued_at = self._outages.get(before.lane), before.queued_at or 0
        until = outage.ended if outage and outage.ended and outage.ended > queued_at else now
        # Only an outage counts toward `maxWaitMinutes`. It may predate this host.
        since = self._permits.down_since(before.lane)
        began = outage.began if outage else None if since is None else since + self._epoch
        if outage:
            until -= outage.untested_since(queued_at)
        if began is not None and not (outage and outage.ended and outage.ended <= queued_at):
            down_for = max(0, until - max(began, queued_at))
        else:
            down_for = 0
        if before.state != FOR_MODEL:  # it had yet to start, so its timeout was paused
            run.progress.waited += down_for
            return run
        seconds_left = before.spec.timeout - run.elapsed if before.spec.timeout else math.inf
        seconds = round(max(0, min(until - queued_at, seconds_left)), 3)
        is_whole = began is None and not run.progress.paced
        run.progress.waited += seconds if is_whole else min(seconds, round(down_for, 3))
        run.progress.idle += seconds
        return replace(run, elapsed=run.elapsed + seconds)

    def _track_outage(self, lane: Lane, choice: str | Obstacle | None) -> None:
        outage = self._outages.get(lane)
        if isinstance(choice, Obstacle) and choice.hold is Hold.COOLING:
            max_wait, began = self._policy.max_wait(lane.agent_id), choice.since + self._epoch
            terms = (began, choice.until, max_wait)
            if outage is None or outage.terms != terms:
                until = (choice.until or trio.current_time()) + self._epoch
                since, untested = began, outage.untested if outage else (0, 0)
                due = math.inf if choice.until else self._probe_due_at(outage, choice)
                if due < until - _PROMPT_PROBE_SECONDS:
                    # The model may be back, so nobody gives up before this probe has failed.
                    since, untested = until, (due, until)
                self._outages[lane] = _Outage(began, terms, untested=untested)
                self._holds[lane] = ModelHold(since, until, max_wait, explain(choice))
                self._changed_lanes[lane] = None
        elif outage and outage.terms:
            outage.terms, outage.ended = None, self._env.wall_time()
            del self._holds[lane]

    def _probe_due_at(self, outage: _Outage | None, obstacle: Obstacle) -> float:
        """Since when nothing held a lane back, before the probe that now does."""
        if outage is None:
            return min(cooldown.until for cooldown in obstacle.cooldowns.values()) + self._epoch
        return outage.ended or math.inf

    def _forget_outage(self, lane: Lane) -> None:
        self._outages.pop(lane, None)
        self._holds.pop(lane, None)

    def _lanes_that_may_wait(self) -> list[Lane]:
        """While only some tenants' keys are cooling, the other tenants' lanes cost nothing."""
        cooling = dict.fromkeys(credential for credential, _ in self._permits.cooldowns.table)
        if EVERYONE in cooling or CONFIGS_CREDENTIAL in cooling:
            queues = list(self._registry.queues.values())
        else:
            of_tenant = self._registry.queues_of_tenant
            queues = [queue for tenant in cooling for queue in of_tenant.get(tenant, {}).values()]
        lanes = (lane for queue in queues for lane in queue if lane.models)
        return list(dict.fromkeys((*lanes, *self._holds)))

    def _take_changed_lanes(self) -> tuple[Lane, ...]:
        """The changed lanes that an outage holds back. An empty lane's outage is forgotten."""
        lanes, self._changed_lanes = self._changed_lanes, {}
        for lane in lanes:
            if not self._registry.size_of(lane):
                self._forget_outage(lane)
        return tuple(lane for lane in lanes if lane in self._holds)

    def _passed(self, changed: tuple[Lane, ...], due_at: float | StoreError) -> None:
        self.is_busy = False
        if isinstance(due_at, StoreError):
            due_at = self._retry_at = self._env.wall_time() + _RETRY_SECONDS
            self._changed_lanes.update(dict.fromkeys(changed))
        # The endings in that commit may have released runs, whose deadlines were set afterwards.
        self._due_at = min(self._due_at, due_at)
        self._set_timer()

    def _skip_time_asleep(self, slept: float) -> None:
        """Treat the time that the machine slept as time that the host was down."""
        self._epoch, self._retry_at = self._epoch + slept, -math.inf
        self._store.submit(SkipAbsence(slept, self._policy.longest_absence))
        for outage in self._outages.values():
            outage.began += slept
            outage.ended = outage.ended and outage.ended + slept
            outage.untested = outage.untested[0] + slept, outage.untested[1] + slept
        self._permits.cooldowns.skip(max(0, slept))
        self._permits.changed = True
        self.reconsider()
        self._set_timer()

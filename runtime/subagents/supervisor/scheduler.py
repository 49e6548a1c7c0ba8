"""Which run gets the next free slot. The queue is in the store; only its lanes' sizes are here."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import count

import attrs
import trio

from subagents.caching import BoundedCache
from subagents.domain.runs import RunSpec
from subagents.domain.tenants import tenant_of
from subagents.policy.cooldowns import EVERYONE, Hold, Obstacle
from subagents.policy.in_force import CONFIGS_CREDENTIAL, Policy
from subagents.runloop import wall_time
from subagents.store.operations import Claim, EndOverdue
from subagents.store.records import SUSPECTS, Lane, OpenGroup, Unfinished
from subagents.supervisor.effects import Commit, Effects, SetTimer
from subagents.supervisor.permits import ModelPermits, describe_wait, explain
from subagents.supervisor.timers import TrialOver
from subagents.supervisor.turns import Path, Turns

_TRIAL_SECONDS = 30
_PAUSE_AFTER_FAILURE_SECONDS = 1


@attrs.define
class _Queue:
    """The queued runs of one group, or a requester's others, by lane. Some are being claimed."""

    sizes: dict[Lane, int] = attrs.Factory(dict)
    claiming: int = 0


class Scheduler:
    """Holds `maxConcurrent`. Tenants take turns, then their requesters, then each one's groups.

    A lane whose models can't be called is passed over. A crash counts against every run that it
    caught, so runs on their last chance start one at a time, and the guilty one goes alone.
    """

    def __init__(
        self,
        policy: Policy,
        permits: ModelPermits,
        groups: Mapping[str, OpenGroup],
        queued: dict[Lane, int],
    ) -> None:
        self.queued = 0
        self._policy, self._permits = policy, permits
        self._groups = groups
        # Whoever has a slot, a run by its id or a claim by its ticket, and its queue.
        self._holders: dict[str | int, Path] = {}
        self._slots_used: Counter[Path] = Counter()
        self._tenants_slots: Counter[str] = Counter()
        self._tickets = count()
        self._queues: dict[Path, _Queue] = {}
        self._tenants_queues: dict[str, dict[Path, _Queue]] = {}
        # The queues that may have a run to start, and those with a lane that is held back.
        self._turns = Turns()
        self._held_back: dict[Path, None] = {}
        self._on_trial: str | int | None = None
        self._paused_until = -math.inf
        # When to look for overdue runs in each lane that waits for a model.
        self._checks: dict[Lane, float] = {}
        self._checked_until: BoundedCache[Lane, float] = BoundedCache(4096)
        # When each lane's chain last began to cool, and reopened, for the clocks of its runs.
        self._cooled_at: dict[Lane, float] = {}
        self._reopened_at: dict[Lane, float] = {}
        for lane, size in queued.items():
            self.add(lane, size)

    @property
    def _slots(self) -> int:
        return self._policy.config.defaults.subagents.max_concurrent

    @property
    def is_claiming(self) -> bool:
        return any(isinstance(holder, int) for holder in self._holders)

    @property
    def can_start_more(self) -> bool:
        """Whether a queued run is starting, or will start without another's giving up its slot."""
        if self.is_claiming or len(self._holders) >= self._slots:
            return self.is_claiming
        return any(map(self._has_room, self._queues))

    def queued_of(self, tenant: str) -> int:
        return sum(sum(q.sizes.values()) for q in self._tenants_queues.get(tenant, {}).values())

    def limits_changed(self) -> None:
        for tenant in self._tenants_slots:
            self._apply_limit(tenant)
        self._checks.clear()  # each was timed by the old `maxWaitMinutes`

    def take_free_slot(self, spec: RunSpec) -> bool:
        """Give a new run a slot at once, if there is one that no queued run could use."""
        path = _path(spec.requester, "")
        if len(self._holders) >= self._slots or self._turns or path in self._queues:
            return False
        if self._is_at_limit(path[0]):
            return False
        if not self._permits.cooldowns.is_clear:
            if isinstance(choice := self._choose(spec.requester, spec.models), Obstacle):
                return False
            self._reserve(spec.requester, choice, spec.run_id)
        self._take_slot(spec.run_id, path)
        return True

    def free_slot(self, run_id: str) -> None:
        self._give_back_slot(run_id)
        self._release_reservation(run_id)
        self.end_trial(run_id)

    def release_group(self, group_id: str) -> None:
        """Let a group's members start, as what it comes after has ended."""
        group = self._groups[group_id]
        group.is_held, self._permits.changed = False, True
        if (path := _path(group.requester, group_id)) in self._queues:
            self._turns.add(path)

    def end_trial(self, holder: str | int) -> None:
        if holder == self._on_trial:
            self._on_trial = None
            self._try_held_back()

    def add(self, lane: Lane, size: int = 1) -> None:
        if (queue := self._queues.get(path := _path_of(lane))) is None:
            queue = self._queues[path] = _Queue()
            self._tenants_queues.setdefault(path[0], {})[path] = queue
        queue.sizes[lane] = queue.sizes.get(lane, 0) + size
        self.queued += size
        self._give_turn(path)
        if not self._permits.cooldowns.is_clear:
            self._checks.pop(lane, None)  # the newcomer may be due before the others
            self._permits.changed = True

    def remove(self, lane: Lane, size: int = 1) -> None:
        if (queue := self._queues.get(_path_of(lane))) is None:
            return
        had = queue.sizes.pop(lane, 0)
        self.queued -= min(had, size)
        if had > size:
            queue.sizes[lane] = had - size
        else:
            self._checks.pop(lane, None)
            self._cooled_at.pop(lane, None)
            self._reopened_at.pop(lane, None)
        self._drop_if_empty(_path_of(lane))

    def fill(self) -> Effects:
        """Claim a run for each free slot."""
        while self._turns and len(self._holders) < self._slots:
            if trio.current_time() < self._paused_until:
                return
            path = self._turns.first()
            if claim := self._claim_for(path):
                self._turns.end_turn(path)
                self._take_slot(claim.ticket, path)
                yield Commit(claim)
            else:
                self._turns.discard(path)

    def claimed(self, claim: Claim, run: Unfinished | None) -> Effects:
        """Pass a claim's slot to the run that it found. If it found none, its lanes are empty."""
        was_on_trial = self._on_trial == claim.ticket
        self._end_claim(claim)
        if run is None:
            for lane in claim.lanes:
                self.remove(lane, self.queued)
            return
        assert run.lane is not None
        run_id = run.spec.run_id
        self._take_slot(run_id, _path_of(run.lane))
        self._count_wait_in_queue(run, run.lane)
        self.remove(run.lane)
        if not self._permits.cooldowns.is_clear and run.spec.models:
            choice = self._choose(run.requester, run.spec.models)
            if isinstance(choice, str):
                self._reserve(run.requester, choice, run_id)
        if was_on_trial and run.lane.name == SUSPECTS:
            self._on_trial = run_id
            yield SetTimer(TrialOver(run_id), trio.current_time() + _TRIAL_SECONDS)

    def claim_failed(self, claim: Claim) -> None:
        self._end_claim(claim)
        self._paused_until = trio.current_time() + _PAUSE_AFTER_FAILURE_SECONDS
        self._permits.changed = True  # so that the end of the pause gets a timer

    def seconds_delayed(self, run: Unfinished) -> float:
        """How long a run waited for a model. The wait for a slot after that doesn't count."""
        if run.delayed_since is None:
            return 0
        reopened_at = self._reopened_at.get(run.lane, 0) if run.lane else 0
        until = reopened_at if reopened_at > run.delayed_since else wall_time()
        seconds_left = run.spec.timeout - run.elapsed if run.spec.timeout else math.inf
        return round(max(0, min(until - run.delayed_since, seconds_left)), 3)

    def reconsider(self) -> Effects:
        """Let held-back lanes try again, and have runs ended that can't wait any longer."""
        self._try_held_back()
        permits = self._permits
        if not (self._checks or permits.cooldowns.table or permits.paces_timed_runs):
            return
        now, choices = trio.current_time(), dict[tuple[str, str], str | Obstacle]()
        for lane in self._lanes_that_may_wait():
            if (group := self._groups.get(lane.group)) and group.is_held:
                continue
            if (alike := (self._credential(lane.requester), lane.name)) not in choices:
                choices[alike] = self._choose(lane.requester, lane.models)
            choice = choices[alike]
            hold = choice.hold if isinstance(choice, Obstacle) else None
            if isinstance(choice, Obstacle) and hold is Hold.COOLING:
                if self._reopened_at.pop(lane, None) or lane not in self._cooled_at:
                    self._checks.pop(lane, None)
                self._cooled_at[lane] = wall_time() - (now - choice.since)
            elif lane in self._cooled_at and lane not in self._reopened_at:
                self._reopened_at[lane] = wall_time()
                self._checks.pop(lane, None)
            can_run_out = hold is Hold.COOLING or (hold is Hold.PACED and permits.paces_timed_runs)
            if isinstance(choice, str) or not can_run_out:
                self._checks.pop(lane, None)
                continue
            due, until = self._checks.get(lane, -math.inf), choice.until or now
            # A check that has seen this cooldown's end needn't be repeated until its time.
            if due <= now or (due < until and self._checked_until.get(lane) != until):
                self._checks[lane], self._checked_until[lane] = math.inf, until
                yield Commit(self._overdue_check(lane, choice, until))

    def checked(self, lane: Lane, next_due: float) -> None:
        """Note when, in wall time, a lane's next run could be overdue."""
        if lane in self._checks:
            self._checks[lane] = trio.current_time() + max(0, next_due - wall_time())
        self._permits.changed = True

    def next_deadline(self) -> float:
        now = trio.current_time()
        times = (self._paused_until, *self._checks.values())
        return min((time for time in times if time > now), default=math.inf)

    def waits_for(self, spec: RunSpec) -> str | None:
        """What keeps a queued run from starting, other than a lack of slots."""
        if self._permits.cooldowns.is_clear or not spec.models:
            return None
        choice = self._choose(spec.requester, spec.models)
        is_held = isinstance(choice, Obstacle) and choice.hold is not Hold.REFUSED
        return describe_wait(choice) if isinstance(choice, Obstacle) and is_held else None

    def _lanes_that_may_wait(self) -> list[Lane]:
        """While only some tenants' keys are cooling, the other tenants' lanes cost nothing."""
        cooling = dict.fromkeys(credential for credential, _ in self._permits.cooldowns.table)
        if self._permits.paces_timed_runs or EVERYONE in cooling or CONFIGS_CREDENTIAL in cooling:
            queues = list(self._queues.values())
        else:
            queues = [q for each in cooling for q in self._tenants_queues.get(each, {}).values()]
        lanes = [lane for queue in queues for lane in queue.sizes]
        lanes += [
            *self._checks,
            *(lane for lane in self._cooled_at if lane not in self._reopened_at),
        ]
        return [lane for lane in dict.fromkeys(lanes) if lane.models]

    def _is_at_limit(self, tenant: str) -> bool:
        limit = self._policy.config.tenant(tenant).max_concurrent if tenant else None
        return limit is not None and self._tenants_slots[tenant] >= limit

    def _apply_limit(self, tenant: str) -> None:
        if self._is_at_limit(tenant):
            self._turns.pause(tenant)
        else:
            self._turns.resume(tenant)

    def _has_room(self, path: Path) -> bool:
        """Whether a queue's own limits, and its tenant's, let it start another run."""
        if self._is_at_limit(path[0]):
            return False
        if (group := self._groups.get(path[-1])) is None:
            return True
        return not group.is_held and self._slots_used[path] < (
            group.terms.max_concurrent or math.inf
        )

    def _take_slot(self, holder: str | int, path: Path) -> None:
        self._holders[holder] = path
        self._slots_used[path] += 1
        if tenant := path[0]:
            self._tenants_slots[tenant] += 1
            self._apply_limit(tenant)

    def _give_back_slot(self, holder: str | int) -> None:
        if (path := self._holders.pop(holder, None)) is None:
            return
        if left := self._slots_used.pop(path) - 1:
            self._slots_used[path] = left
        if tenant := path[0]:
            if left := self._tenants_slots.pop(tenant) - 1:
                self._tenants_slots[tenant] = left
            self._apply_limit(tenant)
        if path in self._queues and path[-1] in self._groups:  # it may have been at its own limit
            self._give_turn(path)

    def _claim_for(self, path: Path) -> Claim | None:
        if (queue := self._queues.get(path)) is None or not self._has_room(path):
            return None
        lanes = tuple(filter(self._may_start, queue.sizes))
        if len(lanes) < len(queue.sizes):
            self._held_back[path] = None
        if sum(queue.sizes[lane] for lane in lanes) <= queue.claiming:
            return None
        claim = Claim(next(self._tickets), lanes)
        queue.claiming += 1
        # Which lane the run comes from isn't known yet, so a call is reserved for each.
        for lane, model in [(lane, self._first_model(lane)) for lane in lanes]:
            if isinstance(model, str):
                self._reserve(lane.requester, model, str(claim.ticket))
            if lane.name == SUSPECTS:
                self._on_trial = claim.ticket
        return claim

    def _may_start(self, lane: Lane) -> bool:
        if lane.name == SUSPECTS:
            return self._on_trial is None
        choice = self._first_model(lane)
        # Nobody waits for a bad key. The run starts, and fails with the cause.
        return not isinstance(choice, Obstacle) or choice.hold is Hold.REFUSED

    def _first_model(self, lane: Lane) -> str | Obstacle | None:
        """The model that a lane's next run would call, or None if nothing could hold it back."""
        if self._permits.cooldowns.is_clear or not lane.models:
            return None
        return self._choose(lane.requester, lane.models)

    def _credential(self, requester: str) -> str:
        return self._policy.credential_of(tenant_of(requester))

    def _choose(self, requester: str, chain: tuple[str, ...]) -> str | Obstacle:
        now = trio.current_time()
        return self._permits.cooldowns.choose(chain, self._credential(requester), now)

    def _reserve(self, requester: str, model: str, holder: str) -> None:
        self._permits.cooldowns.reserve(model, self._credential(requester), holder)

    def _overdue_check(self, lane: Lane, obstacle: Obstacle, until: float) -> EndOverdue:
        now = wall_time()
        offset, max_wait = now - trio.current_time(), self._permits.max_wait(lane.agent_id)
        since, why = obstacle.since + offset, explain(obstacle)
        if obstacle.hold is Hold.PACED:  # only timeouts run
            since, max_wait = 0, math.inf
        return EndOverdue(lane, since, until + offset, max_wait, why, self._policy.archive, now)

    def _end_claim(self, claim: Claim) -> None:
        path = _path_of(claim.lanes[0])
        self._give_back_slot(claim.ticket)
        self._release_reservation(str(claim.ticket))
        self.end_trial(claim.ticket)
        self._queues[path].claiming -= 1
        self._give_turn(path)
        self._drop_if_empty(path)

    def _give_turn(self, path: Path) -> None:
        """Those held back go first, or one requester's failing request could be every probe."""
        if self._held_back and path not in self._turns:
            self._try_held_back()
        self._turns.add(path)

    def _count_wait_in_queue(self, run: Unfinished, lane: Lane) -> None:
        """Time that a run was held in the queue by a cooldown counts toward `maxWaitMinutes`."""
        cooled_at = self._cooled_at.get(lane)
        since = self._permits.cooldowns.down_since(lane.models, self._credential(lane.requester))
        if cooled_at is None and since is not None:  # it is the first probe after a restart
            cooled_at = wall_time() - (trio.current_time() - since)
        if run.delayed_since is None and cooled_at is not None:
            began = max(cooled_at, run.queued_at or 0)
            run.progress.waited += max(0, self._reopened_at.get(lane, wall_time()) - began)

    def _release_reservation(self, holder: str) -> None:
        if self._permits.cooldowns.release(holder):
            self._permits.changed = True

    def _try_held_back(self) -> None:
        for path in self._held_back:
            self._turns.add(path)
        self._held_back.clear()

    def _drop_if_empty(self, path: Path) -> None:
        queue = self._queues[path]
        if not (queue.sizes or queue.claiming):
            del self._queues[path], self._tenants_queues[path[0]][path]
            if not self._tenants_queues[path[0]]:
                del self._tenants_queues[path[0]]
            self._turns.discard(path)
            self._held_back.pop(path, None)


def _path_of(lane: Lane) -> Path:
    return _path(lane.requester, lane.group)


def _path(requester: str, group: str) -> Path:
    """The requesters that have no tenant share one tenant's turn."""
    return tenant_of(requester) or "", requester, group

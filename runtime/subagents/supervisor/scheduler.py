"""Which run gets the next free slot. The queue is in the store, and its sizes in the registry."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple, TypeVar, cast

import trio

from subagents.domain.lifecycle import ALL_TENANTS
from subagents.domain.runs import RunSpec
from subagents.errors import StoreError
from subagents.policy.cooldowns import Gate, Obstacle
from subagents.policy.in_force import Policy
from subagents.store.operations import Claim, Started
from subagents.store.records import Lane
from subagents.store.store import Store
from subagents.supervisor.permits import ModelPermits, describe_wait, waits_at
from subagents.supervisor.registry import QueueKey, Registry
from subagents.supervisor.run import LiveRun
from subagents.supervisor.timers import Timers, TrialOver
from subagents.supervisor.turns import Turns

Key = TypeVar("Key")

_TRIAL_SECONDS = 30
_PAUSE_AFTER_FAILURE_SECONDS = 1


class _Claim(NamedTuple):
    """A slot that is held, under `ticket`, for the first run of these lanes."""

    ticket: str
    key: QueueKey
    lanes: tuple[Lane, ...]


class Scheduler:
    """Holds `maxConcurrent`. Tenants take turns, and each gives its turn to its highest priority.

    At that priority its requesters take turns, and then each one's groups.

    A queue whose models can't be called waits in line for them, and others pass it. Runs that were
    running in two crashes start one at a time, each on trial, to find which causes them.
    """

    def __init__(
        self,
        policy: Policy,
        store: Store,
        registry: Registry,
        permits: ModelPermits,
        timers: Timers,
        on_started: Callable[[Started], None],
    ) -> None:
        self._policy, self._store, self._registry = policy, store, registry
        self._permits, self._timers, self._on_started = permits, timers, on_started
        # Whoever has a slot, a run by its id or a claim by its ticket, and its queue.
        self._holders: dict[str, QueueKey] = {}
        self._groups_slots: Counter[str] = Counter()
        self._tenants_slots: Counter[str] = Counter()
        self._claims: Counter[QueueKey] = Counter()
        self._claimed_lanes: dict[QueueKey, set[Lane]] = {}
        self._tickets = count()
        self._unsent_claims: list[_Claim] = []
        self._has_claim_failed = False
        # The queues that may have a run to start, and those that wait for a trial to end.
        self._turns, self._lines = Turns(), permits.lines
        self._behind_trial: dict[QueueKey, None] = {}
        self._on_trial: str | None = None
        self._paused_until = -math.inf
        # No run is claimed while this is set.
        self.is_stopped = False
        for key in registry.queues:
            self._turns.add(key)
        for tenant in sorted(registry.paused_scopes):
            self.apply_limit(tenant)

    @property
    def _slots(self) -> int:
        return self._policy.config.defaults.subagents.max_concurrent

    @property
    def is_claiming(self) -> bool:
        return bool(self._claims)

    @property
    def can_start_more(self) -> bool:
        """Whether a queued run is starting, or will start without another's giving up its slot."""
        has_slot = self._has_free_slot()
        return self.is_claiming or (has_slot and any(map(self._has_room, self._registry.queues)))

    def has_members_to_run(self, group_id: str) -> bool:
        return group_id in self._groups_slots or group_id in self._registry.queues_of_group

    def queue_changed(self, key: QueueKey) -> None:
        """A queue has grown or shrunk, or its group has been released."""
        if key not in self._registry.queues:
            self._turns.discard(key)
            self._behind_trial.pop(key, None)
            self._lines.leave(key)
        else:
            self._turns.add(key)

    def limits_changed(self) -> None:
        for key in self._lines.dismiss_queues():
            self._turns.add(key)
        for tenant in self._tenants_slots:
            self.apply_limit(tenant)

    def take_free_slot(self, spec: RunSpec) -> bool:
        """Give a new run a slot at once, if there is one that no queued run could use."""
        key = self._registry.queue_of(spec)
        if not self._has_free_slot() or self._turns or key in self._registry.queues:
            return False
        if self._is_at_limit(key[0]) or (self._lines and self._lines.may_move()):
            return False
        if isinstance(choice := self._permits.first_model(spec.requester, spec.models), Obstacle):
            return False
        if choice:
            self._permits.reserve(spec.requester, choice, spec.run_id)
        self._take_slot(spec.run_id, key)
        return True

    def free_slot(self, holder: str) -> None:
        self._permits.release_place(holder)
        self.end_trial(holder)
        if (key := self._holders.pop(holder, None)) is None:
            return
        if tenant := key[0]:
            _count_down(self._tenants_slots, tenant)
            self.apply_limit(tenant)
        if group_id := key[-1]:  # which may have been at its own limit
            _count_down(self._groups_slots, group_id)
            for of_group in self._registry.queues_of_group.get(group_id, ()):
                self._turns.add(of_group)

    def end_trial(self, holder: str) -> None:
        if holder == self._on_trial:
            self._on_trial = None
            for key in self._behind_trial:
                self._turns.add(key)
            self._behind_trial.clear()

    def serve_lines(self) -> None:
        """Give each call that a model has room for to whoever's turn it is there."""
        for gate in self._lines.gates_to_try(self._has_slot):
            while member := self._lines.first(gate, self._has_slot()):
                if isinstance(member, LiveRun):
                    has_moved = self._permits.take_turn(member, gate)
                else:
                    has_moved = self._take_turn(member, gate)
                if not has_moved:
                    break
        self._send_claims()

    def fill(self) -> None:
        """Claim a run for each free slot."""
        while self._turns and self._has_slot():
            self._offer_slot(cast("QueueKey", self._turns.first()))
        self._send_claims()

    def next_deadline(self) -> float:
        """When the pause after a failed claim ends."""
        return self._paused_until if self._paused_until > trio.current_time() else math.inf

    def waits_for(self, spec: RunSpec) -> str | None:
        """What keeps a queued run from starting, other than a lack of slots."""
        choice = self._permits.first_model(spec.requester, spec.models)
        return describe_wait(choice) if isinstance(choice, Obstacle) and waits_at(choice) else None

    def _has_free_slot(self) -> bool:
        return len(self._holders) < self._slots and ALL_TENANTS not in self._registry.paused_scopes

    def _has_slot(self) -> bool:
        return (
            self._has_free_slot()
            and not self.is_stopped
            and trio.current_time() >= self._paused_until
        )

    def _offer_slot(self, key: QueueKey) -> None:
        if lanes := self._lanes_to_claim(key):
            self._turns.end_turn(key)
            self._claim(key, lanes)
        else:
            self._turns.discard(key)

    def _take_turn(self, key: QueueKey, gate: Gate) -> bool:
        """Start a run from the queue at the head of a line. False if the gate is shut after all."""
        if any(self._gate_of(lane) == gate for lane in self._registry.queues.get(key, ())):
            return False
        # A line may use only its own queues' turns at the slots, or it would starve other queues.
        self._turns.add(key)
        if next_for_slot := self._next_for_slot():
            if not self._lines.has(gate, next_for_slot):
                self._offer_slot(next_for_slot)
                return True
            self._turns.end_turn(next_for_slot)
        self._lines.end_turn(gate, key)
        if lanes := self._lanes_to_claim(key):
            self._claim(key, lanes)
            self._lines.join(gate, key)  # Its next run may outrank the next in line.
        self.queue_changed(key)
        return True

    def _next_for_slot(self) -> QueueKey:
        """Whose turn it is. A higher priority may wait in another line that has just opened too."""
        if key := cast("QueueKey", self._turns.first()):
            for other in self._lines.queues_that_may_move(key[0]):
                if other[1] > key[1] and self._lanes_to_claim(other):
                    self._turns.add(other)
        return cast("QueueKey", self._turns.first())

    def _lanes_to_claim(self, key: QueueKey) -> tuple[Lane, ...]:
        """The lanes that can start. For each of the others, the queue joins those who wait."""
        if (sizes := self._registry.queues.get(key)) is None or not self._has_room(key):
            return ()
        lanes = []
        for lane in sizes:
            if lane.suspects and self._on_trial:
                self._behind_trial[key] = None
            elif gate := self._gate_of(lane):
                self._lines.join(gate, key)
            else:
                lanes.append(lane)
        # A claim in flight may take its run from a lane that it has itself shut.
        counted = {*lanes, *self._claimed_lanes.get(key, ())}
        size = sum(sizes[lane] for lane in counted if lane in sizes)
        return tuple(lanes) if size > self._claims[key] else ()

    def _gate_of(self, lane: Lane) -> Gate | None:
        return waits_at(self._permits.first_model(lane.requester, lane.models))

    def _claim(self, key: QueueKey, lanes: tuple[Lane, ...]) -> None:
        ticket, permits = f"claim {next(self._tickets)}", self._permits
        self._claims[key] += 1
        self._claimed_lanes.setdefault(key, set()).update(lanes)
        self._take_slot(ticket, key)
        # Which lane the run comes from isn't known yet, so a call is reserved for each.
        for model in [permits.first_model(lane.requester, lane.models) for lane in lanes]:
            if isinstance(model, str):
                permits.reserve(lanes[0].requester, model, ticket)
        if any(lane.suspects for lane in lanes):
            self._on_trial = ticket
        self._unsent_claims.append(_Claim(ticket, key, lanes))

    def _send_claims(self) -> None:
        """Send claims as one operation, to share its reads. After a failure, send them singly."""
        if not self._unsent_claims:
            return
        claims, self._unsent_claims = self._unsent_claims, []
        for some in [[each] for each in claims] if self._has_claim_failed else [claims]:
            operation = Claim([claim.lanes for claim in some])
            self._store.submit(operation, partial(self._claimed, some))
        self._has_claim_failed = False

    def _claimed(self, claims: list[_Claim], found: list[Started | None] | StoreError) -> None:
        if isinstance(found, StoreError):
            self._has_claim_failed, found = True, [None] * len(claims)
            self._paused_until = trio.current_time() + _PAUSE_AFTER_FAILURE_SECONDS
            self._permits.changed = True  # so that the end of the pause gets a timer
        for claim, started in zip(claims, found, strict=True):
            self._pass_slot(claim.ticket, claim.key, started)

    def _pass_slot(self, ticket: str, key: QueueKey, started: Started | None) -> None:
        """Pass a claim's slot to the run that it found."""
        _count_down(self._claims, key)
        if key not in self._claims:
            del self._claimed_lanes[key]
        self.free_slot(ticket)
        self.queue_changed(key)
        if started:
            spec, lane = started.before.spec, started.before.lane
            self._take_slot(spec.run_id, key)
            if isinstance(model := self._permits.first_model(spec.requester, spec.models), str):
                self._permits.reserve(spec.requester, model, spec.run_id)
            if lane and lane.suspects:
                self._on_trial = spec.run_id
                self._timers.set(TrialOver(spec.run_id), trio.current_time() + _TRIAL_SECONDS)
            self._on_started(started)

    def _has_room(self, key: QueueKey) -> bool:
        """Whether a queue's own limits, and its tenant's, let it start another run."""
        if self._is_at_limit(key[0]):
            return False
        if (group := self._registry.groups.get(key[-1])) is None:
            return True
        is_full = self._groups_slots[key[-1]] >= (group.terms.max_concurrent or math.inf)
        return not (group.is_held or group.is_paused or is_full)

    def _take_slot(self, holder: str, key: QueueKey) -> None:
        self._holders[holder] = key
        if group_id := key[-1]:
            self._groups_slots[group_id] += 1
        if tenant := key[0]:
            self._tenants_slots[tenant] += 1
            self.apply_limit(tenant)

    def _is_at_limit(self, tenant: str) -> bool:
        """Whether a tenant has all the slots that it may. A paused tenant may have none."""
        if tenant in self._registry.paused_scopes:
            return True
        limit = self._policy.config.tenant(tenant).max_concurrent if tenant else None
        return limit is not None and self._tenants_slots[tenant] >= limit

    def apply_limit(self, tenant: str) -> None:
        if self._is_at_limit(tenant):
            self._turns.pause(tenant)
        else:
            self._turns.resume(tenant)


def _count_down(counts: Counter[Key], key: Key) -> None:
    if left := counts.pop(key) - 1:
        counts[key] = left

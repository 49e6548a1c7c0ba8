"""Whose turn it is at a model that can't take every call at once."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import cast

import trio

from subagents.policy.cooldowns import Cooldowns, Gate, Key
from subagents.supervisor.registry import QueueKey
from subagents.supervisor.run import LiveRun
from subagents.supervisor.turns import Turns

# A running run that waits for its next call, or a queue that waits to start a run.
Member = LiveRun | QueueKey

# At one priority, running runs go first, as their timeouts are counting, but only so many in a row.
_MOST_CALLS_OUT_OF_TURN = 4


class _Line:
    """Those who wait at one gate. They take turns as they do for slots."""

    def __init__(self) -> None:
        self.everyone, self._running = Turns(), Turns()
        self._runs: dict[QueueKey, dict[LiveRun, None]] = {}
        self.queues: dict[QueueKey, None] = {}
        self._calls_out_of_turn: Counter[str] = Counter()

    def add(self, member: Member) -> None:
        self.everyone.add(key := _key_of(member))
        if isinstance(member, LiveRun):
            self._running.add(key)
            self._runs.setdefault(key, {})[member] = None
        else:
            self.queues[key] = None

    def remove(self, member: Member) -> None:
        key = _key_of(member)
        if isinstance(member, LiveRun):
            del self._runs[key][member]
            if not self._runs[key]:
                del self._runs[key]
                self._running.discard(key)
        else:
            del self.queues[key]
        if key not in self._runs and key not in self.queues:
            self.everyone.discard(key)
            if key[:1] not in self.everyone:
                del self._calls_out_of_turn[key[0]]

    def first(self, has_slot: bool) -> Member | None:
        """With no slot free, only a running run can take a turn."""
        if not (path := (self.everyone if has_slot else self._running).first()):
            return None
        key = cast("QueueKey", path)
        if key[:2] in self._running and self._calls_out_of_turn[key[0]] < _MOST_CALLS_OUT_OF_TURN:
            key = cast("QueueKey", self._running.first(key[:2]))
        return next(iter(self._runs[key])) if key in self._runs else key

    def end_turn(self, member: Member) -> None:
        key = _key_of(member)
        if self.everyone.first(key[:1]) == key:
            del self._calls_out_of_turn[key[0]]
        else:
            self._calls_out_of_turn[key[0]] += 1
        self.everyone.end_turn(key)
        if key in self._running:
            self._running.end_turn(key)


class Lines:
    """A line for each gate that holds calls back.

    Only the head of a line whose gate may have opened is ever looked at, so a call costs the same
    however many wait.
    """

    def __init__(self, cooldowns: Cooldowns) -> None:
        self._cooldowns = cooldowns
        self._lines: dict[Gate, _Line] = {}
        self._gates_of: dict[Member, dict[Gate, None]] = {}
        self._gates_with: dict[Key, dict[Gate, None]] = {}
        # The gates that may be open, and those that were open while their queues had no slot.
        self._to_try: OrderedDict[Gate, None] = OrderedDict()
        self._short_of_slots: OrderedDict[Gate, None] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def has(self, gate: Gate, member: Member) -> bool:
        return gate in self._gates_of.get(member, ())

    def join(self, gate: Gate, member: Member) -> None:
        """One that is in this line already keeps its place."""
        if gate not in self._lines:
            self._lines[gate] = _Line()
            for key in gate:
                self._gates_with.setdefault(key, {})[gate] = None
        self._gates_of.setdefault(member, {})[gate] = None
        self._lines[gate].add(member)

    def leave(self, member: Member, but_for: Gate | None = None) -> None:
        for gate in list(self._gates_of.get(member, ())):
            if gate != but_for:
                self._remove(gate, member)

    def end_turn(self, gate: Gate, member: Member) -> None:
        """It leaves this line, and its tenant and its requester go to the back."""
        self._lines[gate].end_turn(member)
        for key in gate:  # several gates may share a pace, and they take turns at it too
            self._gates_with[key][gate] = self._gates_with[key].pop(gate)
        self._remove(gate, member)

    def dismiss_queues(self) -> list[QueueKey]:
        """Take every queue out of its lines."""
        queues = [key for line in self._lines.values() for key in line.queues]
        for key in queues:
            self.leave(key)
        return queues

    def may_move(self) -> bool:
        """Whether a gate may be open, so that whoever is in its line must be served first."""
        for key in self._cooldowns.take_eased(trio.current_time()):
            self._to_try.update(self._gates_with.get(key, {}))
        return bool(self._to_try or self._short_of_slots)

    def queues_that_may_move(self, tenant: str) -> list[QueueKey]:
        """A tenant's first in each line whose gate may be open, and that hasn't been served yet."""
        gates = (*self._to_try, *self._short_of_slots)
        waiting = [self._lines[gate].everyone for gate in gates if gate in self._lines]
        return [cast("QueueKey", each.first((tenant,))) for each in waiting if (tenant,) in each]

    def gates_to_try(self, has_slot: Callable[[], bool]) -> Iterator[Gate]:
        """The gates that may have opened since their lines were last served."""
        self.may_move()
        while gates := self._to_try or (has_slot() and self._short_of_slots):
            gate, _ = gates.popitem(last=False)
            yield gate

    def first(self, gate: Gate, has_slot: bool) -> Member | None:
        """Whose turn it is. A line in which nobody can move is tried again once a slot is free."""
        if (line := self._lines.get(gate)) is None:
            return None
        if (member := line.first(has_slot)) is None:
            self._short_of_slots[gate] = None
        return member

    def _remove(self, gate: Gate, member: Member) -> None:
        del self._gates_of[member][gate]
        if not self._gates_of[member]:
            del self._gates_of[member]
        self._lines[gate].remove(member)
        if not self._lines[gate].everyone:
            del self._lines[gate]
            self._short_of_slots.pop(gate, None)
            for key in dict.fromkeys(gate):
                del self._gates_with[key][gate]
                if not self._gates_with[key]:
                    del self._gates_with[key]


def _key_of(member: Member) -> QueueKey:
    return member.queue if isinstance(member, LiveRun) else member

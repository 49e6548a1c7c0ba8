"""Erases and forgets old sessions. What is due is in the store, so a restart misses nothing."""

import math

from subagents.domain.lifecycle import Status
from subagents.domain.runs import SESSION_IDLE_SECONDS, RunSpec
from subagents.errors import StoreError
from subagents.runloop import wall_time
from subagents.store import moves
from subagents.store.writer import Need
from subagents.supervisor.mailbox import Timer
from subagents.supervisor.state import State

# What a pending announce held back is picked up within this time of its acknowledgement.
_LONGEST_GAP_SECONDS = 3600
_SHORTEST_GAP_SECONDS = 1


class Janitor:
    def __init__(self, state: State) -> None:
        self._state = state
        self._retain_seconds = state.policy.config.defaults.subagents.retain_days * 86400
        self._timer: Timer | None = None
        self._next_sweep = math.inf

    def plan(self, spec: RunSpec, status: Status, now: float) -> tuple[float | None, float | None]:
        """When a run that ends now is to be archived, and when erased."""
        seconds = (
            self._state.policy.config.agent(spec.agent_id).subagents.archive_after_minutes * 60
        )
        idles = spec.mode == "session" and status is not Status.KILLED
        lapses_at = now + max(seconds, SESSION_IDLE_SECONDS if idles else 0)
        erase_at = None if spec.cleanup == "keep" else lapses_at if idles else now
        if erase_at and idles:
            self._sweep_by(erase_at)
        if self._retain_seconds:
            self._sweep_by(now + self._retain_seconds)
        return lapses_at if seconds else None, erase_at

    def sweep(self) -> None:
        self._next_sweep = math.inf
        self._state.store.submit(
            Need.OFFER, self._swept, moves.sweep, wall_time(), self._retain_seconds
        )

    def _swept(self, next_due: float | StoreError | None) -> None:
        now = wall_time()
        if isinstance(next_due, StoreError) or next_due is None:
            next_due = math.inf
        if next_due <= now:
            self.sweep()
        else:
            self._sweep_by(
                min(max(next_due, now + _SHORTEST_GAP_SECONDS), now + _LONGEST_GAP_SECONDS)
            )

    def _sweep_by(self, when: float) -> None:
        if when < self._next_sweep:
            self._next_sweep = when
            self._state.timers.cancel(self._timer)
            self._timer = self._state.timers.after(when - wall_time(), self.sweep)

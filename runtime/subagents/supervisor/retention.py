"""Erases and forgets old sessions. What is due is in the store, so a restart misses nothing."""

import math

import trio

from subagents.errors import StoreError, SupervisorClosed
from subagents.policy.in_force import Policy
from subagents.runloop import wall_time
from subagents.store.operations import Sweep
from subagents.store.store import Store

# A session that is kept for a pending announce is swept within this time of its acknowledgement.
_LONGEST_GAP_SECONDS = 3600
_SHORTEST_GAP_SECONDS = 1


class Retention:
    """A task that sweeps the store, and sleeps until more is due."""

    def __init__(self, store: Store, policy: Policy) -> None:
        self._store, self._policy = store, policy
        self._sleep = trio.CancelScope()

    @property
    def _retain_seconds(self) -> float:
        return self._policy.config.defaults.subagents.retain_days * 86400

    def sweep_now(self) -> None:
        self._sleep.cancel()

    def run_ended(self, erase_at: float | None) -> None:
        """Wake in time for a run that has just ended."""
        seconds = self._retain_seconds or math.inf
        if erase_at and (until_erased := erase_at - wall_time()) > 0:
            seconds = min(seconds, until_erased)
        if seconds >= _LONGEST_GAP_SECONDS:  # it never sleeps for longer
            return
        if (due := trio.current_time() + seconds) < self._sleep.deadline:
            self._sleep.deadline = due

    async def serve(self) -> None:
        while True:
            self._sleep = sleep = trio.CancelScope()
            try:
                next_due = await self._store.write(Sweep(self._retain_seconds))
            except SupervisorClosed:
                return
            except StoreError:
                next_due = None
            if (seconds := (next_due or math.inf) - wall_time()) > 0:
                seconds = min(max(seconds, _SHORTEST_GAP_SECONDS), _LONGEST_GAP_SECONDS)
                sleep.deadline = min(sleep.deadline, trio.current_time() + seconds)
                with sleep:
                    await trio.sleep_forever()

"""Which run gets the next free slot."""

from collections import deque
from collections.abc import Callable

from subagents.supervisor.mailbox import Timer
from subagents.supervisor.registry import FairQueue, LiveRun
from subagents.supervisor.state import State

MAX_CRASHES = 3
_TRIAL_SECONDS = 30


class Scheduler:
    """Holds `maxConcurrent`.

    A crash counts against every run that it caught. So runs on their last chance are tried one at
    a time, and the one that brings the host down doesn't take the others with it.
    """

    def __init__(self, state: State, launch: Callable[[LiveRun], None]) -> None:
        self.running: set[LiveRun] = set()
        self._state = state
        self._launch = launch
        self._slots = state.policy.config.defaults.subagents.max_concurrent
        self._queue = FairQueue()
        self._suspects: deque[LiveRun] = deque()
        self._on_trial: LiveRun | None = None
        self._trial_timer: Timer | None = None

    def add(self, run: LiveRun, *, first: bool = False) -> None:
        if run.crashes >= MAX_CRASHES - 1:
            self._suspects.append(run)
        elif self._queue or not self._has_room():
            self._queue.push(run, first=first)
        else:
            self._start(run)
        self._fill()

    def remove(self, run: LiveRun) -> None:
        """Free the run's slot, or its place in the queue."""
        if run in self.running:
            self.running.remove(run)
        elif run in self._suspects:
            self._suspects.remove(run)
        else:
            self._queue.discard(run)
        self.acquit(run)

    def acquit(self, run: LiveRun) -> None:
        if run is self._on_trial:
            self._on_trial = None
            self._state.timers.cancel(self._trial_timer)
        self._fill()

    def _has_room(self) -> bool:
        return len(self.running) < self._slots and not self._state.suspended

    def _fill(self) -> None:
        if self._suspects and self._on_trial is None and self._has_room():
            run = self._on_trial = self._suspects.popleft()
            self._trial_timer = self._state.timers.after(_TRIAL_SECONDS, lambda: self.acquit(run))
            self._start(run)
        while self._queue and self._has_room():
            self._start(self._queue.pop())

    def _start(self, run: LiveRun) -> None:
        self.running.add(run)
        self._launch(run)

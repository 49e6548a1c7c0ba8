"""The supervisor's inbox, and its timers, which also arrive there."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs
import trio

from subagents.future import Slot

# A handler and what it handles: a message, a commit's result or a timer.
Envelope = tuple[Callable[[Any], None], Any]

_PER_TURN = 256


class Mailbox:
    """Unbounded, so that a sender never waits. Admission bounds the work behind it."""

    def __init__(self) -> None:
        self._urgent: deque[Envelope] = deque()
        self._ordinary: deque[Envelope] = deque()
        self._idle: Slot[None] | None = None

    def post(self, handler: Callable[[Any], None], item: Any) -> None:
        self._ordinary.append((handler, item))
        if self._idle:
            self._wake()

    def post_urgent(self, handler: Callable[[Any], None], item: Any) -> None:
        """Goes ahead of everything else."""
        self._urgent.append((handler, item))
        self._wake()

    async def handle_some(self) -> None:
        """Wait for mail and handle a bounded amount, so that the host's tasks get their turn."""
        if self._urgent or self._ordinary:
            await trio.lowlevel.checkpoint()
        else:
            self._idle = Slot()
            await self._idle.wait()
        for lane in (self._urgent, self._ordinary):
            for _ in range(min(_PER_TURN, len(lane))):
                handler, item = lane.popleft()
                handler(item)

    def _wake(self) -> None:
        idle, self._idle = self._idle, None
        if idle:
            idle.fill(None)


@attrs.define(eq=False)
class Timer:
    when: float
    action: Callable[[], None] | None

    def __lt__(self, other: "Timer") -> bool:
        return self.when < other.when


class Timers:
    """Any number of timers for the price of one task."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._heap: list[Timer] = []
        self._cancelled = 0
        self._sleep = trio.CancelScope()

    def at(self, when: float, action: Callable[[], None]) -> Timer:
        """Call `action` in the supervisor's task at this time on trio's clock."""
        timer = Timer(when, action)
        heapq.heappush(self._heap, timer)
        if when < self._sleep.deadline:
            self._sleep.deadline = when
        return timer

    def after(self, seconds: float, action: Callable[[], None]) -> Timer:
        return self.at(trio.current_time() + seconds, action)

    def cancel(self, timer: Timer | None) -> None:
        if timer is None or timer.action is None:
            return
        timer.action = None
        self._cancelled += 1
        # Otherwise each ended run's timer would be held until its distant deadline.
        if self._cancelled > max(64, len(self._heap) // 2):
            self._heap = sorted(timer for timer in self._heap if timer.action)
            self._cancelled = 0

    async def serve(self) -> None:
        while True:
            self._sleep = trio.CancelScope(deadline=self._heap[0].when if self._heap else math.inf)
            with self._sleep:
                await trio.sleep_forever()
            now = trio.current_time()
            while self._heap and self._heap[0].when <= now:
                self._mailbox.post(_fire, heapq.heappop(self._heap))


def _fire(timer: Timer) -> None:
    action, timer.action = timer.action, None
    if action:
        action()

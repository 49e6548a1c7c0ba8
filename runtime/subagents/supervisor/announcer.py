"""Delivers the outbox. An announce leaves it only when it is acknowledged."""

import inspect
import logging
from collections import Counter, deque
from functools import partial
from weakref import WeakValueDictionary

import attrs
import trio

from subagents.domain.announce import Announce
from subagents.errors import StoreError, describe
from subagents.future import Slot
from subagents.runloop import must_propagate
from subagents.store import moves, queries
from subagents.store.writer import Need
from subagents.supervisor.mailbox import Timer
from subagents.supervisor.state import Sink, State

_SINK_SECONDS = 60
_FIRST_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 60
# Bounds the memory that a backlog takes. First attempts never wait for room.
_MAX_RETRIES_IN_FLIGHT = 1000

log = logging.getLogger("subagents.announce")


@attrs.define(eq=False)
class _Delivery:
    """Between attempts this is all that is held; the announce itself is read back."""

    id: str
    requester: str
    delay: float = _FIRST_RETRY_SECONDS
    timer: Timer | None = None
    attempt: trio.CancelScope | None = None
    had_last_try: bool = False


class Announcer:
    def __init__(self, state: State) -> None:
        self.holds: Counter[str] = Counter()
        self._state = state
        self._deliveries: dict[str, _Delivery] = {}
        self._due: deque[_Delivery] = deque()
        self._in_flight = 0
        self._closing = False
        self._arrivals: WeakValueDictionary[str, trio.Event] = WeakValueDictionary()

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or self._due)

    def is_with_sink(self, announce_id: str) -> bool:
        delivery = self._deliveries.get(announce_id)
        return bool(delivery and delivery.attempt)

    def next_arrival(self, requester: str) -> trio.Event:
        """An event that is set when this requester may have another announce to pull."""
        return self._arrivals.setdefault(requester, trio.Event())

    def restore(self, pending: list[tuple[str, str]]) -> None:
        self._deliveries = {id: _Delivery(id, requester) for id, requester in pending}
        self._due.extend(self._deliveries.values())
        self._start_due()

    def committed(self, announce: Announce) -> None:
        if self._arrivals and announce.requester in self._arrivals:
            self._arrivals.pop(announce.requester).set()
        if self._state.suspended or not (sink := self._state.host.sink_for(announce.route)):
            return
        delivery = self._deliveries[announce.id] = _Delivery(announce.id, announce.requester)
        if not (self.holds and announce.id in self.holds):
            self._state.nursery.start_soon(
                self._try, delivery, self._begin(delivery), sink, announce
            )

    def hold(self, ids: tuple[str, ...]) -> None:
        self.holds.update(ids)

    def release(self, ids: tuple[str, ...]) -> None:
        for id in ids:
            if left := self.holds.pop(id) - 1:
                self.holds[id] = left
            elif delivery := self._deliveries.get(id):
                self._retry(delivery)
        self.wake_pullers()

    def wake_pullers(self) -> None:
        for arrival in list(self._arrivals.values()):
            arrival.set()
        self._arrivals.clear()

    def acknowledge(self, requester: str, ids: tuple[str, ...], reply: Slot[None] | None) -> None:
        for id in ids:
            if (delivery := self._deliveries.get(id)) and delivery.requester == requester:
                self._state.timers.cancel(self._deliveries.pop(id).timer)
        then = reply.fill if reply else None
        self._state.store.submit(Need.INSIST, then, moves.acknowledge, requester, ids)

    def try_once_more(self) -> None:
        """From now on, each announce gets one more attempt, and no back-off."""
        if not self._closing:
            self._closing = True
            for delivery in list(self._deliveries.values()):
                if not delivery.attempt:
                    self._retry(delivery)

    def cancel_all(self) -> None:
        self._due.clear()
        for delivery in self._deliveries.values():
            self._state.timers.cancel(delivery.timer)
            if delivery.attempt:
                delivery.attempt.cancel()

    def _retry(self, delivery: _Delivery) -> None:
        self._state.timers.cancel(delivery.timer)
        delivery.had_last_try = self._closing
        self._due.append(delivery)
        self._start_due()

    def _start_due(self) -> None:
        while self._due and self._in_flight < _MAX_RETRIES_IN_FLIGHT:
            delivery = self._due.popleft()
            if not delivery.attempt and self._is_wanted(delivery):
                then = partial(self._read_back, delivery, self._begin(delivery))
                self._state.store.submit(Need.READ, then, queries.pending_by_id, delivery.id)

    def _is_wanted(self, delivery: _Delivery) -> bool:
        pending = delivery.id in self._deliveries
        return pending and delivery.id not in self.holds and not self._state.suspended

    def _begin(self, delivery: _Delivery) -> trio.CancelScope:
        self._in_flight += 1
        delivery.attempt = trio.CancelScope(relative_deadline=_SINK_SECONDS)
        return delivery.attempt

    def _read_back(
        self, delivery: _Delivery, scope: trio.CancelScope, announce: Announce | StoreError | None
    ) -> None:
        if isinstance(announce, StoreError) or not self._is_wanted(delivery):
            self._ended((delivery, "it could not be read"))
        elif announce and (sink := self._state.host.sink_for(announce.route)):
            self._state.nursery.start_soon(self._try, delivery, scope, sink, announce)
        else:
            del self._deliveries[delivery.id]
            self._make_room(delivery)

    async def _try(
        self, delivery: _Delivery, scope: trio.CancelScope, sink: Sink, announce: Announce
    ) -> None:
        problem: str | None = f"it took over {_SINK_SECONDS}s, or was stopped"
        try:
            with scope:
                if inspect.isawaitable(result := sink(announce)):
                    await result
                problem = None
        except BaseException as error:
            if must_propagate(error) or isinstance(error, SystemExit):
                raise
            problem = describe(error)
        self._state.mailbox.post(self._ended, (delivery, problem))

    def _ended(self, report: tuple[_Delivery, str | None]) -> None:
        delivery, problem = report
        self._make_room(delivery)
        if problem is None:
            self.acknowledge(delivery.requester, (delivery.id,), None)
        elif self._is_wanted(delivery):
            problem = self._state.policy.config.redact(problem)
            log.warning("announce %s stays pending, as its sink failed: %r", delivery.id, problem)
            if not self._closing:
                retry = partial(self._retry, delivery)
                delivery.timer = self._state.timers.after(delivery.delay, retry)
                delivery.delay = min(delivery.delay * 2, _LONGEST_RETRY_SECONDS)
            elif not delivery.had_last_try:
                self._retry(delivery)

    def _make_room(self, delivery: _Delivery) -> None:
        delivery.attempt = None
        self._in_flight -= 1
        self._start_due()

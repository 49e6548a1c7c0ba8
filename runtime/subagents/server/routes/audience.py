"""Shares one supervisor among any number of streaming clients, without slowing its runs."""

import re
import secrets
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, TypeVar, cast

import trio

from subagents import events
from subagents.bounded_cache import BoundedCache
from subagents.client.backend import Backend, EventFilter, EventStream
from subagents.server.routes.route import FeedEvent, event

T = TypeVar("T")

_SHARED_READS = 16
_BACKLOG_BYTES = 4 * 2**20
_BACKLOG_EVENTS = 10_000
# How long events are kept for a client that has gone, and for how many runs' clients at once.
_RESUME_SECONDS = 30
_MOST_KEPT_FOR_RESUME = 1000


class Heard:
    """An event, which is encoded once however many clients get it."""

    def __init__(self, happened: events.Event, subscription: str, number: int) -> None:
        self.event, self._subscription, self.number = happened, subscription, number

    @cached_property
    def encoded(self) -> FeedEvent:
        return event(type(self.event).__name__, self.event, f"{self._subscription}.{self.number}")

    def concerns(self, run_id: str | None) -> bool:
        return run_id is None or getattr(self.event, "run_id", run_id) == run_id


class Backlog:
    """The latest events. It drops the oldest to stay within its limits, and counts them."""

    def __init__(self) -> None:
        self.events: deque[Heard] = deque()
        self.bytes = self.dropped = 0

    def add(self, heard: Heard) -> None:
        while self.bytes > _BACKLOG_BYTES or len(self.events) >= _BACKLOG_EVENTS:
            self.take()
            self.dropped += 1
        self.events.append(heard)
        self.bytes += len(heard.encoded.data)

    def take(self) -> FeedEvent:
        oldest = self.events.popleft().encoded
        self.bytes -= len(oldest.data)
        return oldest


Listener = Callable[[Heard], None]


class _Subscription:
    """One of the supervisor's event streams, and who hears it: by run, or under None for all."""

    def __init__(self, stream: EventStream) -> None:
        self.stream, self.id, self.count = stream, secrets.token_hex(4), 0
        # For clients that reconnect: the latest events and, by run, the number they are kept from.
        self.recent = Backlog()
        self.kept_since: dict[str | None, int] = {}
        self.listeners: defaultdict[str | None, set[Listener]] = defaultdict(set)

    def narrow_text(self) -> None:
        run_ids = frozenset(filter(None, self.listeners))
        self.stream.text_of = None if None in self.listeners else run_ids

    async def relay(self) -> None:
        async for happened in self.stream:
            self.count += 1
            heard = Heard(happened, self.id, self.count)
            is_missed = isinstance(happened, events.Missed)
            if is_missed or any(key in self.kept_since for key in _keys_of(happened)):
                self.recent.add(heard)
            for key in self.listeners if is_missed else _keys_of(happened):
                for listener in self.listeners.get(key, ()):
                    listener(heard)

    def since(self, event_id: str, run_id: str | None) -> tuple[int, list[Heard]]:
        """Of the events after that one: how many may be lost, and the ones that were kept."""
        whose, _, written = event_id.partition(".")
        if whose != self.id or not re.fullmatch("[0-9]{1,18}", written):
            return 1, []
        last, recent = int(written), self.recent
        oldest = recent.events[0].number - 1 if recent.dropped else 0
        lost = max(0, max(oldest, self.kept_since[run_id]) - last)
        return lost, [
            each for each in recent.events if each.number > last and each.concerns(run_id)
        ]


def _keys_of(happened: events.Event) -> tuple[str | None, ...]:
    return None, getattr(happened, "run_id", "")


class Audience:
    """The streaming clients. With none, it unsubscribes, so the supervisor makes no events."""

    def __init__(self, backend: Backend, nursery: trio.Nursery) -> None:
        self._backend, self._nursery = backend, nursery
        self._subscriptions: dict[bool, _Subscription] = {}
        # When to stop keeping events, by whether they include text and by run.
        self._keep_until: dict[tuple[bool, str | None], float] = {}
        self._turn, self._reading = trio.Lock(), trio.Lock()
        self._reads: BoundedCache[Hashable, tuple[float, Any]] = BoundedCache(_SHARED_READS)

    @contextmanager
    def listening(self, listener: Listener, run_id: str | None, *, text: bool) -> Iterator[None]:
        """Call `listener` with the events of one run, or of all."""
        if (subscription := self._subscriptions.get(text)) is None:
            subscription = _Subscription(self._backend.events(EventFilter(100_000, text)))
            self._subscriptions[text] = subscription
            self._nursery.start_soon(subscription.relay)
        subscription.listeners[run_id].add(listener)
        subscription.narrow_text()
        try:
            yield
        finally:
            subscription.listeners[run_id].remove(listener)
            if not subscription.listeners[run_id]:
                del subscription.listeners[run_id]
                subscription.kept_since.pop(run_id, None)
                subscription.narrow_text()
            if not subscription.listeners:
                self._subscriptions.pop(text).stream.close()
                self._reads.clear()

    @contextmanager
    def resuming(
        self, backlog: Backlog, listener: Listener, run_id: str | None, text: bool, last_id: str
    ) -> Iterator[None]:
        """Like `listening`, but first puts the events after `last_id` in the backlog."""
        with self.listening(listener, run_id, text=text):
            subscription = self._subscriptions[text]
            subscription.kept_since.setdefault(run_id, subscription.count)
            if last_id:
                backlog.dropped, missed = subscription.since(last_id, run_id)
                for heard in missed:
                    backlog.add(heard)
            try:
                yield
            finally:
                self._keep_for_a_while(run_id, text)

    def _keep_for_a_while(self, run_id: str | None, text: bool) -> None:
        key, stack = (text, run_id), ExitStack()

        async def keep() -> None:
            with stack:
                while (until := self._keep_until[key]) > trio.current_time():  # noqa: ASYNC110
                    await trio.sleep_until(until)
                del self._keep_until[key]

        if key not in self._keep_until:
            if len(self._keep_until) >= _MOST_KEPT_FOR_RESUME:
                return
            stack.enter_context(self.listening(lambda _: None, run_id, text=text))
            self._nursery.start_soon(keep)
        self._keep_until[key] = trio.current_time() + _RESUME_SECONDS

    async def turn(self) -> None:
        """Let clients through one at a time, so that the loop runs other work between them."""
        async with self._turn:
            await trio.lowlevel.checkpoint()

    async def read(self, key: Hashable, since: float, read: Callable[[], Awaitable[T]]) -> T:
        """Call `read`, or reuse the result of a read of `key` that began after `since`."""
        async with self._reading:
            began, result = self._reads.get(key) or (since, None)
            if began <= since:
                began = trio.current_time()
                self._reads[key] = began, (result := await read())
            return cast("T", result)

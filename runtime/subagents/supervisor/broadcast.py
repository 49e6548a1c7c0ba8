"""Hands events to their readers without ever waiting for one."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Self

import trio

from subagents.events import Event, Missed, TextDelta


class EventStream:
    """An async iterator of the events since it was made. It ends when the supervisor closes.

    Drop it, close it or use it in a `with` block to unsubscribe. Cancelling a read loses nothing.
    """

    def __init__(self, hub: "Broadcast", buffer: int, text: bool) -> None:
        self.wants_text = text
        self._hub = hub
        self._buffer: deque[Event] = deque(maxlen=max(1, buffer))
        self._missed = 0
        self._closed = False
        self._readers = trio.lowlevel.ParkingLot()

    def close(self) -> None:
        """Take no more events. Those already buffered can still be read."""
        self._closed = True
        self._hub.streams.discard(self)
        self._readers.unpark_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        # A turn of the loop for each event would let a burst outrun any reader.
        if len(self._buffer) % 256 == 0:
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.checkpoint_if_cancelled()
        while not self._buffer:
            if self._closed:
                raise StopAsyncIteration
            await self._readers.park()
        if self._missed:
            missed, self._missed = self._missed, 0
            return Missed(missed)
        return self._buffer.popleft()

    def _offer(self, event: Event) -> None:
        if self.wants_text or not isinstance(event, TextDelta):
            self._missed += len(self._buffer) == self._buffer.maxlen
            self._buffer.append(event)
            self._readers.unpark_all()


class Broadcast:
    """`active` lets a publisher skip building an event that nobody would get."""

    def __init__(
        self, watch_text: Callable[[bool], None], listener: Callable[[Event], None] | None
    ) -> None:
        self.active = listener is not None
        self.streams: weakref.WeakSet[EventStream] = weakref.WeakSet()
        self._listener = listener
        self._watch_text = watch_text
        self._watching = False
        self._closed = False

    def subscribe(self, buffer: int, text: bool) -> EventStream:
        stream = EventStream(self, buffer, text)
        if self._closed:
            stream.close()
        else:
            self.streams.add(stream)
            self._reconsider()
        return stream

    def publish(self, event: Event) -> None:
        if self._listener:
            self._listener(event)
        for stream in self.streams:
            stream._offer(event)
        self._reconsider()

    def close(self) -> None:
        self._closed = True
        for stream in list(self.streams):
            stream.close()

    def _reconsider(self) -> None:
        self.active = bool(self.streams or self._listener)
        watching = any(stream.wants_text for stream in self.streams)
        if watching != self._watching:
            self._watching = watching
            self._watch_text(watching)

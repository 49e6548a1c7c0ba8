"""Hands events to their readers without ever waiting for one."""

import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Self

import trio

from subagents.domain.lifecycle import Status
from subagents.domain.runs import RunSpec
from subagents.events import Event, Missed, StateChanged, TextDelta
from subagents.supervisor.run import LiveRun

# It is given each event, and the spec of its run if that is running.
Listener = Callable[[Event, RunSpec | None], None]


class EventStream:
    """An async iterator of the events since it was made. It ends when the supervisor closes.

    Drop it, close it or use it in a `with` block to unsubscribe. Cancelling a read loses nothing.
    """

    def __init__(self, buffer: int, text: bool, tenant: str | None = None) -> None:
        self.wants_text, self._tenant = text, tenant
        # A reader that needs the text of only some runs can say which, by their ids.
        self.text_of: frozenset[str] | None = None
        # A stream of one run skips text until the child has resent the reply so far.
        self.awaits_repeat = False
        # An object that the stream keeps alive, such as the future of its run's outcome.
        self.holds: object = None
        self._buffer: deque[Event] = deque(maxlen=max(1, buffer))
        self._missed = 0
        self._closed = False
        self._readers = trio.lowlevel.ParkingLot()

    def close(self) -> None:
        """Take no more events. Those already buffered can still be read."""
        self._closed = True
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
        if not self._buffer:  # else its readers are awake
            self._readers.unpark_all()
        self._missed += len(self._buffer) == self._buffer.maxlen
        self._buffer.append(event)


class Broadcast:
    """`active` lets a publisher skip building an event that nobody would get."""

    def __init__(self, watch_text: Callable[[bool], None], listener: Listener | None) -> None:
        self.active = listener is not None
        # The supervisor sets this. Only a run that is in memory has events other than its state.
        self.live: Mapping[str, LiveRun] = {}
        # Weak, so that dropping a stream unsubscribes it. A `WeakSet` is slow to go through.
        self._streams: list[weakref.ref[EventStream]] = []
        self._text_streams: list[weakref.ref[EventStream]] = []
        self._followers: dict[str, list[weakref.ref[EventStream]]] = {}
        self._watches_text = False
        self._listener = listener
        self._watch_text = watch_text
        self._closed = False

    def subscribe(self, buffer: int, text: bool, tenant: str | None = None) -> EventStream:
        """With a `tenant`, the stream has only that tenant's events, or with "" those of none."""
        stream = EventStream(buffer, text, tenant)
        if self._closed:
            stream.close()
        else:
            self._keep([*self._open_streams(), stream])
        return stream

    def follow(self, run_id: str, buffer: int, text: bool, tenant: str | None) -> EventStream:
        """A stream of one run's events, which ends with that run."""
        stream = EventStream(buffer, text, tenant)
        if self._closed:
            stream.close()
        else:
            self._keep_followers(run_id, [*self._followers_of(run_id), stream])
        return stream

    def is_followed(self, run_id: str) -> bool:
        return not self._closed and run_id in self._followers

    def end_following(self, run_id: str, last: StateChanged | None) -> None:
        """Close a run's streams, if it ended before they began or its end had no event."""
        if last:
            self._tell_followers(last, is_repeat=False)
        for stream in self._followers_of(run_id):
            stream.close()
        self._keep_followers(run_id, [])

    def publish(self, event: Event, is_repeat: bool = False) -> None:
        if self._followers:
            self._tell_followers(event, is_repeat)
        if is_repeat:
            return
        if self._listener:
            self._listener(event, self._spec_of(event))
        has_lost_one = False
        for reference in self._text_streams if type(event) is TextDelta else self._streams:
            if (stream := reference()) and not stream._closed:
                if stream._tenant is None or stream._tenant == (self._tenant_of(event) or ""):
                    stream._offer(event)
            else:
                has_lost_one = True
        if has_lost_one:
            self._keep(self._open_streams())

    def wants_text_of(self, run_id: str) -> bool:
        """Text that nobody wants is best dropped before it reaches the supervisor's mailbox."""
        if run_id in self._followers:
            return True
        for reference in self._text_streams:
            if (stream := reference()) is None or stream._closed:
                return True  # so that `publish` notices that it has gone
            if stream.text_of is None or run_id in stream.text_of:
                return True
        return False

    def close(self) -> None:
        self._closed = True
        for stream in self._open_streams():
            stream.close()
        for run_id in self._followers:
            for stream in self._followers_of(run_id):
                stream.close()

    def _tell_followers(self, event: Event, is_repeat: bool) -> None:
        if isinstance(event, Missed) or event.run_id not in self._followers:
            return
        status = event.run.status if isinstance(event, StateChanged) else Status.RUNNING
        for stream in self._followers_of(event.run_id):
            if stream._tenant not in (None, self._tenant_of(event) or ""):
                continue
            if not isinstance(event, TextDelta):
                stream._offer(event)
                stream.awaits_repeat &= event.run_id in self.live
            elif stream.wants_text and stream.awaits_repeat == is_repeat:
                stream.awaits_repeat = False
                if event.text:
                    stream._offer(event)
            if status.ended:
                stream.close()
        self._keep_followers(event.run_id, self._followers_of(event.run_id))

    def _followers_of(self, run_id: str) -> list[EventStream]:
        return _still_open(self._followers.get(run_id, []))

    def _keep_followers(self, run_id: str, streams: list[EventStream]) -> None:
        if streams:
            self._followers[run_id] = list(map(weakref.ref, streams))
        else:
            self._followers.pop(run_id, None)
        self._note_interest()

    def _spec_of(self, event: Event) -> RunSpec | None:
        run = None if isinstance(event, Missed) else self.live.get(event.run_id)
        return run.spec if run else None

    def _tenant_of(self, event: Event) -> str | None:
        if isinstance(event, StateChanged):
            return event.run.tenant
        spec = self._spec_of(event)
        return spec.tenant if spec else None

    def _open_streams(self) -> list[EventStream]:
        return _still_open(self._streams)

    def _keep(self, streams: list[EventStream]) -> None:
        self._streams = [weakref.ref(stream) for stream in streams]
        self._text_streams = [weakref.ref(stream) for stream in streams if stream.wants_text]
        self._note_interest()

    def _note_interest(self) -> None:
        self.active = bool(self._streams or self._followers or self._listener)
        if (watches_text := bool(self._text_streams or self._followers)) != self._watches_text:
            self._watches_text = watches_text
            self._watch_text(watches_text)


def _still_open(references: list[weakref.ref[EventStream]]) -> list[EventStream]:
    return [stream for each in references if (stream := each()) and not stream._closed]

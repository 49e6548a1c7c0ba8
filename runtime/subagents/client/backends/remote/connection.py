"""A client's connection to whoever owns the store: it sends each request until one answers."""

import itertools
import logging
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import Any

import msgspec
import trio
from msgspec.structs import replace

from subagents.child.hooks import INSIDE_CHILD
from subagents.client import introductions, queries, requests
from subagents.client.backend import (
    Asking,
    Backend,
    EventFilter,
    EventStream,
    Instant,
    NoOwner,
    Query,
)
from subagents.client.backends.remote import wire
from subagents.client.backends.remote.links import Link, Lost, OnEvents, Unreached
from subagents.client.backends.remote.ownerless import answer_from_store
from subagents.client.backends.remote.whereabouts import LeaseLink, Place
from subagents.env import current_env
from subagents.errors import StateDirInUse, SubagentsError, SupervisorClosed
from subagents.events import Event, Missed, StateChanged
from subagents.runloop import new_id, open_plain_nursery, run_blocking, wall_time
from subagents.store.store import Unavailable
from subagents.supervisor.mailbox import SENDING, Sending

_RETRY_SECONDS = 0.02
_LONGEST_RETRY_SECONDS = 0.1
# Writing to the store takes its lock, which would hold up a takeover that is under way.
_TAKEOVER_SECONDS = 1
_LEASE_CHECK_SECONDS = 1
_NOTE_SECONDS = 0.02
# How long a change may be sent again, which is well within the life of its receipt. It is
# measured on the wall clock, as a machine may sleep during a call.
LONGEST_REPEAT_SECONDS = 12 * 3600
_GREETING_ATTEMPTS = 10
_MOST_NOTES = 1000
_WAITS = (requests.Collect, requests.Kill, requests.EraseTenant)

log = logging.getLogger("subagents.client")


class Connection:
    """`is_shared` says that this process may become the owner. `local` is set while it is."""

    def __init__(
        self, place: Place, link: Link, timeout: float, is_shared: bool, nursery: trio.Nursery
    ) -> None:
        self.place, self.timeout, self.is_shared = place, timeout, is_shared
        self.local: Backend | None = None
        self.greeting: introductions.Greeting | None = None
        self.answered_by = ""
        self.link = link
        self._nursery = nursery
        self.is_closed = False
        self._attempts: dict[trio.CancelScope, None] = {}
        # Requests with no answer. Each goes with every request, until one of those has a reply.
        self._notes: dict[int, tuple[Instant[None], str | None]] = {}
        self._note_numbers, self._noted = itertools.count(), trio.Event()
        self._streams: weakref.WeakSet[EventStream] = weakref.WeakSet()
        self._subscribing: list[trio.Event] = []
        nursery.start_soon(self._deliver_notes)
        if isinstance(self.link, LeaseLink):
            nursery.start_soon(self._watch_lease, self.link)

    async def greet(self) -> None:
        """Raises `SupervisorClosed` if no owner answers, but waits only for a server."""
        if self.place.url:
            self.greeting = await self.ask(introductions.Greet(), None)
            return
        for _ in range(_GREETING_ATTEMPTS):
            try:
                self.greeting = await self.send(introductions.Greet(), None, None)
                return
            except Unreached as error:
                raise NoOwner(str(error)) from None
            except Lost:
                await trio.sleep(_LONGEST_RETRY_SECONDS)
        raise SubagentsError(
            "the store's owner hangs up on clients, as one of 0.2.0 does; restart it with this "
            "release of trio-subagents"
        )

    async def ask(self, asking: Asking[Any], scope: str | None) -> Any:
        """Ask until an owner answers. A change can't be cancelled once it may have been sent."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._subscribing:  # a stream has the events of all that is asked after it was made
            with trio.move_on_after(self.timeout):
                for subscribed in self._subscribing.copy():
                    await subscribed.wait()
        sending, is_change = SENDING.get() or Sending(new_id()), _is_change(asking)
        began = since = trio.current_time()
        pause, last_repeat = _RETRY_SECONDS, wall_time() + LONGEST_REPEAT_SECONDS
        while True:
            self._check_open()
            if is_change and sending.is_repeat and wall_time() > last_repeat:
                raise SupervisorClosed("no owner answered, and it may have been done")
            tried_at = trio.current_time()
            try:
                with trio.CancelScope(shield=is_change):
                    return await self._attempt(
                        _with_time_left(asking, tried_at - began), scope, sending
                    )
            except (Unreached, Lost) as error:
                why = str(error)
                if isinstance(error, Lost):
                    sending = Sending(sending.id, is_repeat=True)
                    # After a long try, an owner was there until now, so the timeout starts again.
                    if trio.current_time() - tried_at > _TAKEOVER_SECONDS:
                        since = trio.current_time()
            waited = trio.current_time() - since
            rest = _with_time_left(asking, trio.current_time() - began)
            with trio.CancelScope(shield=is_change and sending.is_repeat):
                with suppress(NoOwner, StateDirInUse):
                    return await self._from_store(rest, scope, sending, waited)
                if waited >= self.timeout:
                    doubt = ", and it may have been done" if is_change and sending.is_repeat else ""
                    raise SupervisorClosed(f"no owner answered in {self.timeout:g} s{doubt}: {why}")
                await trio.sleep(pause)
            if waited > _TAKEOVER_SECONDS or self.place.url or self.place.database:
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    def note(self, request: Instant[None], scope: str | None) -> None:
        self._check_open()
        self._notes[next(self._note_numbers)] = (request, scope)
        if len(self._notes) > _MOST_NOTES and not self._attempts:  # there is no owner
            del self._notes[next(iter(self._notes))]
        self._noted.set()

    def events(self, wanted: EventFilter, scope: str | None) -> EventStream:
        stream = EventStream(wanted.buffer, wanted.text)
        if self.is_closed:
            stream.close()
            return stream
        self._streams.add(stream)
        self._subscribing.append(subscribed := trio.Event())
        own = self._own_events(wanted, scope)
        self._nursery.start_soon(self._follow, weakref.ref(stream), wanted, scope, subscribed, own)
        return stream

    def owner_changed(self) -> None:
        """Cancel the attempts in flight, so that they are sent again to the new owner."""
        for attempt in self._attempts:
            attempt.cancel()

    async def aclose(self) -> None:
        with (
            trio.move_on_after(_TAKEOVER_SECONDS, shield=True),
            suppress(Unreached, Lost, SubagentsError),
        ):
            if self._notes:
                await self.send(None, None, None)
        self.is_closed = True
        self.owner_changed()
        for stream in self._streams:
            stream.close()

    async def send(
        self,
        asking: Asking[Any] | EventFilter | None,
        scope: str | None,
        sending: Sending | None,
        on_events: OnEvents | None = None,
    ) -> Any:
        """One try, over the link. Raises `Unreached` and `Lost` too."""
        notes = dict(itertools.islice(self._notes.items(), _MOST_NOTES))
        envelope = wire.Envelope(
            wire.PROTOCOL,
            None if asking is None else wire.message_of(asking, scope),
            tuple(wire.message_of(*note) for note in notes.values()),
            sending.id if sending else None,
            bool(sending and sending.is_repeat),
            INSIDE_CHILD.get(),
        )
        with trio.CancelScope() as attempt:
            self._attempts[attempt] = None
            try:
                line = await self.link.exchange(wire.encode(envelope), on_events)
            finally:
                del self._attempts[attempt]
        if attempt.cancelled_caught:
            raise Lost("the owner has changed")
        reply = wire.decode(line, wire.Reply)
        if not reply.by:  # it was refused before it reached an answerer
            raise wire.error_of(reply.error or wire.Failure("that is not a supervisor's reply"))
        for number in notes:
            self._notes.pop(number, None)
        if reply.by != self.answered_by and not isinstance(asking, introductions.Greet):
            self._nursery.start_soon(self._greet_again)
        self.answered_by = reply.by
        if reply.error:
            raise wire.error_of(reply.error)
        return asking and wire.decode(reply.answer, wire.answer_type(type(asking)))

    async def _attempt(self, asking: Asking[Any], scope: str | None, sending: Sending) -> Any:
        try:
            if (local := self.local) is None:
                return await self.send(asking, scope, sending)
            self._apply_notes(local)
            # Only a lease can be lost while this process lives on, to ask again.
            needs_receipt = self.place.database or sending.is_repeat or SENDING.get()
            with _sent_as(sending if needs_receipt else None):
                return await _ask(within(local, scope), asking)
        except SupervisorClosed as error:
            raise Lost(str(error)) from None
        except Unavailable as error:
            if self.place.state_dir and not self.place.database:  # as when its disk is full
                raise
            raise Lost(str(error)) from None

    async def _from_store(
        self, asking: Asking[Any], scope: str | None, sending: Sending, waited: float
    ) -> Any:
        """Answer without an owner. A shared process waits instead, as it will soon have one."""
        if self.is_shared or (store := self.place.store()) is None:
            raise NoOwner
        may_write = self.greeting is None or waited >= min(_TAKEOVER_SECONDS, self.timeout)
        with closing(store), _sent_as(sending):
            if not await run_blocking(store.exists):
                raise NoOwner
            own = store if scope is None else store.within(scope)
            return await answer_from_store(own, asking, may_write)

    async def _follow(
        self,
        reference: weakref.ref[EventStream],
        wanted: EventFilter,
        scope: str | None,
        subscribed: trio.Event,
        own: EventStream | None,
    ) -> None:
        """Feed a stream from one owner after another, until it is closed or dropped."""
        has_gap = False

        def offer(events: list[Event]) -> None:
            nonlocal has_gap
            settle()
            if (stream := reference()) is None or stream._closed:
                following.cancel()
                return
            for event in [Missed(1), *events] if has_gap else events:
                stream._offer(event)
                if wanted.run_id and isinstance(event, StateChanged) and event.run.status.ended:
                    following.cancel()
            has_gap = False

        def settle() -> None:
            if not subscribed.is_set():
                subscribed.set()
                self._subscribing.remove(subscribed)

        with trio.CancelScope() as following:
            while not getattr(reference(), "_closed", True):
                try:
                    if own := own or self._own_events(wanted, scope):
                        with own:
                            offer([])
                            async for event in own:
                                offer([event])
                    else:
                        await self.send(wanted, scope, None, lambda line: offer(_events_in(line)))
                except (Unreached, Lost, SupervisorClosed):
                    pass
                except SubagentsError as error:
                    log.warning("a stream of events has ended: %s", error)
                    break
                own, has_gap = None, True
                settle()
                await trio.sleep(_LONGEST_RETRY_SECONDS)
                if wanted.run_id:  # it may have ended meanwhile, or be gone
                    try:
                        run = await self.ask(queries.GetRun(wanted.run_id), scope)
                    except SubagentsError:
                        break
                    if run.has_ended:
                        offer([StateChanged(wanted.run_id, run.info)])
        settle()
        if stream := reference():
            stream.close()

    def _own_events(self, wanted: EventFilter, scope: str | None) -> EventStream | None:
        return within(self.local, scope).events(wanted) if self.local else None

    async def _deliver_notes(self) -> None:
        """Send the notes that no request has carried within `_NOTE_SECONDS`."""
        while True:
            await self._noted.wait()
            self._noted = trio.Event()
            while self._notes:
                await trio.sleep(_NOTE_SECONDS)
                try:
                    if self.local:
                        self._apply_notes(self.local)
                    elif self._notes:
                        await self.send(None, None, None)
                except (Unreached, Lost, SubagentsError):
                    await trio.sleep(_TAKEOVER_SECONDS)

    def _apply_notes(self, local: Backend) -> None:
        while self._notes:
            request, scope = self._notes.pop(next(iter(self._notes)))
            within(local, scope).call_now(request)

    async def _greet_again(self) -> None:
        """A new owner may have another config."""
        with suppress(SubagentsError):
            await self.greet()

    async def _watch_lease(self, link: LeaseLink) -> None:
        while True:
            await trio.sleep(_LEASE_CHECK_SECONDS)
            if self._attempts and await link.has_moved():
                self.owner_changed()

    def _check_open(self) -> None:
        if self.is_closed:
            raise SupervisorClosed("the connection is closed")


@asynccontextmanager
async def open_connection(
    place: Place, timeout: float, is_shared: bool = False, link: Link | None = None
) -> AsyncIterator[Connection]:
    link = link or current_env().part(Place.link)(place)
    try:
        async with open_plain_nursery() as nursery:
            connection = Connection(place, link, timeout, is_shared, nursery)
            try:
                yield connection
            finally:
                await connection.aclose()
                nursery.cancel_scope.cancel()
    finally:
        with trio.move_on_after(_TAKEOVER_SECONDS, shield=True), suppress(Unreached):
            await link.aclose()


def within(backend: Backend, scope: str | None) -> Backend:
    return backend if scope is None else backend.within(scope)


async def _ask(backend: Backend, asking: Any) -> Any:
    if isinstance(asking, Instant):
        return backend.call_now(asking)
    return await (backend.query(asking) if isinstance(asking, Query) else backend.call(asking))


@contextmanager
def _sent_as(sending: Sending | None) -> Iterator[None]:
    before = SENDING.set(sending)
    try:
        yield
    finally:
        SENDING.reset(before)


def _is_change(asking: Asking[Any]) -> bool:
    """Whether this is a change whose caller must learn the result, so it can't be cancelled."""
    if isinstance(asking, requests.CallTool):
        return asking.name == "sessions_spawn"
    return not (isinstance(asking, (Query, *_WAITS)) or type(asking).__name__.startswith("Await"))


def _with_time_left(asking: Any, elapsed: float) -> Any:
    """A wait that is sent again ends when it would have."""
    seconds = getattr(asking, "seconds", None)
    return replace(asking, seconds=max(0, seconds - elapsed)) if seconds else asking


def _events_in(line: bytes) -> list[Event]:
    """The events in a line, without any of a kind that only a newer owner knows."""
    events = []
    for each in wire.decode(line, list[msgspec.Raw]):
        with suppress(msgspec.ValidationError):
            events.append(_EVENT.decode(each))
    return events


_EVENT = msgspec.json.Decoder(Event)

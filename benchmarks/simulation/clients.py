"""A client in another process: its changes cross the wire, lose replies and outlive their owner."""

from typing import Any

import trio
from msgspec.structs import replace

from benchmarks.simulation.world import World
from subagents import SupervisorClosed
from subagents.client import requests
from subagents.client.backends.remote import wire
from subagents.client.backends.remote.answerer import Answerer
from subagents.client.backends.remote.connection import LONGEST_REPEAT_SECONDS, Connection
from subagents.client.backends.remote.links import Lost
from subagents.client.backends.remote.whereabouts import Place

# By its id, when each request was first sent, and its repeat.
Unanswered = dict[str, tuple[float, bytes]]

_CHANGES = (
    requests.Spawn,
    requests.SpawnGroup,
    requests.Continue,
    requests.Steer,
    requests.Settle,
    requests.Kill,
    requests.Pause,
    requests.PauseAll,
)


class LossyLink:
    """To the owner of one life. `unanswered` is kept from one life to the next."""

    def __init__(
        self, world: World, local: Any, nursery: trio.Nursery, unanswered: Unanswered
    ) -> None:
        self._world, self._life, self._nursery = world, world.life, nursery
        self._answerer, self._unanswered = Answerer(local, nursery), unanswered

    async def exchange(self, line: bytes, on_events: object = None) -> bytes:
        envelope = wire.opened(line)
        if not isinstance(wire.request_in(envelope.message), _CHANGES):
            return await self._answerer.answer(line, _no_events)
        repeat = wire.encode(replace(envelope, is_repeat=True))
        self._unanswered.setdefault(envelope.id or "", (self._world.wall_time(), repeat))
        reply = await self._answer_in_owner(line)
        error = wire.decode(reply, wire.Reply).error
        if self._life.is_dead or (error and "SupervisorClosed" in error.kinds):
            raise OwnerGone
        if not error and self._world.random.random() < 0.3:
            self._world.record.faults["client's reply lost"] += 1
            raise Lost
        self._unanswered.pop(envelope.id or "", None)
        return reply

    async def send_again(self, request_id: str) -> None:
        """What the last owner never answered. The oracles see it if it then applies twice."""
        sent_at, line = self._unanswered.pop(request_id)
        if self._world.wall_time() - sent_at < LONGEST_REPEAT_SECONDS:
            self._world.record.faults["handover of a request"] += 1
            # It counts toward its requester's limits while it is on its way.
            caller = getattr(wire.request_in(wire.opened(line).message), "caller", None)
            with self._world.record.during(f"spawning {caller and caller.key}"):
                await self._answerer.answer(line, _no_events)

    async def _answer_in_owner(self, line: bytes) -> bytes:
        """In a task of the owner's, which ends with it even if the client would wait on."""
        send, receive = trio.open_memory_channel[bytes](1)

        async def answer() -> None:
            with send:
                send.send_nowait(await self._answerer.answer(line, _no_events))

        try:
            self._nursery.start_soon(answer)
            return await receive.receive()
        except trio.EndOfChannel:
            raise OwnerGone from None

    async def aclose(self) -> None:
        pass


class OwnerGone(Exception):
    """The request is left for the next life."""


class PartlyRemote:
    """A backend that sends changes through a real `Connection`. The oracles read directly."""

    def __init__(self, local: Any, connection: Connection) -> None:
        self._local, self._connection = local, connection

    @classmethod
    def of(
        cls, world: World, local: Any, nursery: trio.Nursery, unanswered: Unanswered
    ) -> "PartlyRemote":
        link = LossyLink(world, local, nursery, unanswered)
        for request_id in unanswered:
            nursery.start_soon(link.send_again, request_id)
        connection = Connection(Place(), link, 30, True, nursery)
        return cls(local, connection)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._local, name)

    def within(self, tenant: str | None) -> "PartlyRemote":
        return PartlyRemote(self._local.within(tenant), self._connection)

    async def call(self, request: Any) -> Any:
        if not isinstance(request, _CHANGES):
            return await self._local.call(request)
        try:
            return await self._connection.ask(request, self._local.scope)
        except OwnerGone:
            raise SupervisorClosed("the supervisor is closed") from None


async def _no_events(line: bytes) -> None:
    raise AssertionError("no stream was asked for")

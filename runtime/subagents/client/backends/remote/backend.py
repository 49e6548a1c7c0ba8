"""The remote backend. In a shared process, it is also the way to that process's own supervisor."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, cast

import attrs
import trio
from msgspec.structs import replace

from subagents.client import introductions, requests
from subagents.client.backend import EventFilter, EventStream, Instant, Query, Request, narrowed
from subagents.client.backends.remote import wire
from subagents.client.backends.remote.answerer import ANSWERERS
from subagents.client.backends.remote.connection import Connection, open_connection, within
from subagents.config.settings import Config
from subagents.domain.output_types import OutputTypes
from subagents.errors import SupervisorClosed
from subagents.runloop import new_id, wall_time

T = TypeVar("T")

_NO_LIMIT_SECONDS = 1e9
_BLOCKING_SECONDS = 2


@attrs.define(eq=False)
class ClientState:
    """What all the backends of one connection share.

    A client never gets the owner's config, which has secrets. `config` is its own, or the default.
    In a shared process, `stand_in` answers what can't wait while there is no owner.
    """

    config: Config
    stand_in: Callable[[Instant[Any]], Any] | None = None
    output_types: OutputTypes = attrs.Factory(OutputTypes)
    # This process's server, which becomes the owner's when this process does.
    server: introductions.Advertise | None = None


@attrs.frozen(eq=False)
class RemoteBackend:
    """A `Backend` whose calls wait through a handover, and apply once."""

    connection: Connection
    state: ClientState
    scope: str | None = None

    @property
    def config(self) -> Config:
        state, greeting = self.state, self.connection.greeting
        if local := self.connection.local:
            return local.config
        if greeting and greeting.default_agent != state.config.default_agent:
            state.config = attrs.evolve(state.config, default_agent=greeting.default_agent)
        return state.config

    @property
    def has_config(self) -> bool:
        return self.connection.is_shared

    @property
    def state_dir(self) -> Path | None:
        return self.connection.place.state_dir

    @property
    def output_types(self) -> OutputTypes:
        local = self.connection.local
        return local.output_types if local else self.state.output_types

    def now(self) -> float:
        return wall_time()

    def within(self, tenant: str | None) -> "RemoteBackend":
        return RemoteBackend(self.connection, self.state, narrowed(self.scope, tenant))

    async def query(self, query: Query[T]) -> T:
        return cast("T", await self.connection.ask(query, self.scope))

    async def call(self, request: Request[T]) -> T:
        if isinstance(request, introductions.Advertise):
            self.state.server = request
            if self.connection.local is None:
                return cast("T", None)
        if isinstance(request, requests.CallTool) and request.handover is None:
            return cast("T", await self._call_tool(request))
        return cast("T", await self.connection.ask(request, self.scope))

    def call_now(self, request: Instant[T]) -> T:
        connection = self.connection
        if connection.local:
            return within(connection.local, self.scope).call_now(request)
        if wire.answer_type(type(request)) in (None, NoneType):
            connection.note(cast("Instant[None]", request), self.scope)
            return cast("T", None)
        answerer = ANSWERERS.get(connection.answered_by)
        if answerer and answerer.loop is trio.lowlevel.current_trio_token():
            return within(answerer.backend, self.scope).call_now(request)
        try:
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(trio.run, self._ask_on_new_loop, request).result()
        except SupervisorClosed:
            if self.state.stand_in is None:
                raise
            return cast("T", self.state.stand_in(request))

    def events(self, wanted: EventFilter) -> EventStream:
        return self.connection.events(wanted, self.scope)

    async def _call_tool(self, call: requests.CallTool) -> requests.ToolAnswer:
        """Acknowledge a wait's announces only once its reply is here, in case that is lost."""
        handover = requests.Handover(new_id(), _NO_LIMIT_SECONDS)
        try:
            answer: requests.ToolAnswer = await self.call(replace(call, handover=handover))
            if answer.taken:
                with trio.CancelScope(shield=True):
                    await self.call(requests.Acknowledge(call.caller.key, tuple(answer.taken)))
        except SupervisorClosed as error:
            return requests.ToolAnswer({"status": "error", "error": str(error)}, [])
        finally:
            if not self.connection.is_closed:
                self.call_now(requests.EndHandover(handover.id))
        return answer

    async def _ask_on_new_loop(self, request: Instant[T]) -> T:
        """Ask from another thread, while the caller's loop is blocked.

        A shared process doesn't wait for an owner, as that may have to be its own blocked loop.
        """
        own = self.connection
        timeout = 0 if own.is_shared else own.timeout
        with trio.move_on_after(timeout + _BLOCKING_SECONDS):
            async with open_connection(own.place, timeout, own.is_shared) as connection:
                return cast("T", await connection.ask(request, self.scope))
        raise SupervisorClosed("the owner didn't answer in time")

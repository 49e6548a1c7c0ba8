"""The host's handle on the supervisor."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import trio
from msgspec import Struct

from subagents.api.engine import Engine, checked_limit
from subagents.api.requester import Requester
from subagents.api.run import Run
from subagents.config.settings import Config
from subagents.domain import session_keys
from subagents.domain.output import is_too_deep
from subagents.domain.runs import SESSION_IDLE_SECONDS, RunInfo, route_data
from subagents.domain.text import one_line, storable
from subagents.domain.transcript import Message, repair
from subagents.errors import InvalidRequest
from subagents.policy.admission import checked_name
from subagents.protocol import requests
from subagents.runloop import wall_time
from subagents.store import queries
from subagents.supervisor.broadcast import EventStream


class Load(Struct, frozen=True):
    """The supervisor at one moment.

    `running` includes runs that hold a slot while they wait. `cooling` gives the seconds left for
    each model or provider, and `spent_today` the USD of each requester in this UTC day.
    """

    queued: int
    running: int
    max_concurrent: int
    pending_announces: int
    cooling: dict[str, float]
    spent_today: dict[str, float]


class Supervisor:
    """What `open_supervisor` gives. It sees every requester's runs.

    Its methods raise `SupervisorClosed` once the block is left, and `StoreError` if the store
    fails. Cancelling a read changes nothing.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def config(self) -> Config:
        """The config as loaded. It can be given to `open_supervisor`; its fields aren't public."""
        return self._engine.config

    @property
    def state_dir(self) -> Path | None:
        """The state directory, or None if state is in memory."""
        return self._engine.state_dir

    def requester(
        self, key: str = "main", *, route: Any = None, model: str | None = None
    ) -> Requester:
        """The handle for one of the host's sessions. `main` is `agent:<default agent>:main`.

        `route` is any JSON data; it comes back on the announce of each child spawned through this
        handle. `model` is what the session itself runs on, for its children to inherit. Raises
        `InvalidRequest` for a malformed key or a route that isn't JSON.
        """
        if not (isinstance(key, str) and isinstance(model, str | None)):
            raise InvalidRequest("the key and the model are names, as text")
        try:
            encoded = None if route is None else msgspec.json.encode(route).decode()
            if is_too_deep(route_data(encoded)):
                raise ValueError("it is nested too deeply")
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"the route must be JSON data: {error}") from None
        engine = self._engine
        caller = requests.Caller(
            *session_keys.parse(engine.config, key), encoded, checked_name("model", model)
        )
        if encoded or caller.key not in engine.sessions:
            engine.sessions.remember(caller.key, (caller, wall_time()))
        return Requester(engine, caller)

    async def get_run(self, run_id: str) -> Run:
        """Find a run again, after a restart too. Raises `InvalidRequest` if there is none."""
        record = await self._engine.find(run_id)
        return Run(self._engine, self._engine.handle(record.spec))

    async def runs(
        self, requester: str | None = None, *, recent_minutes: float = 30, limit: int = 1000
    ) -> list[RunInfo]:
        """The live runs, then those that ended recently and aren't archived; `limit` of each."""
        engine, now = self._engine, wall_time()
        key = requester and session_keys.parse(engine.config, requester)[0]
        since = now - recent_minutes * 60
        return await engine.infos(
            await engine.actor.read(queries.listed, now, checked_limit(limit), key, since)
        )

    async def history(self, session_key: str) -> list[Message]:
        """A child's transcript so far; empty once erased. Raises `InvalidRequest` if unknown."""
        read = self._engine.actor.read
        record = await read(queries.by_session, storable(session_key), wall_time())
        if record is None:
            raise InvalidRequest(f'there is no sub-agent session "{one_line(session_key, 120)}"')
        entries = await read(queries.history, record.session)
        return repair(filter(None, entries), leave_open=record.outcome is None)

    def events(self, *, buffer: int = 10_000, text: bool = True) -> EventStream:
        """Every run's events from now on, as an async iterator; see `subagents.events`.

        A reader more than `buffer` events behind loses the oldest and is told how many, so it
        never slows a run. With `text=False` there are no text deltas.
        """
        return self._engine.actor.state.events.subscribe(buffer, text)

    async def load(self) -> Load:
        """How busy the supervisor is."""
        actor = self._engine.actor
        pending = await self._engine.actor.read(queries.pending_count)
        live, now = actor.state.registry.runs, trio.current_time()
        queued = sum(run.status == "queued" for run in live.values())
        cooldowns = actor.runner.gate.cooldowns.table
        return Load(
            queued=queued,
            running=len(live) - queued,
            max_concurrent=self._engine.config.defaults.subagents.max_concurrent,
            pending_announces=pending,
            cooling={name: c.until - now for name, c in cooldowns.items() if c.until > now},
            spent_today=dict(actor.state.spend.today()),
        )

    async def thread_message(self, route: Mapping[str, Any], text: str) -> Run | None:
        """Hand in a message from a chat thread, for the child that is bound to it.

        Returns the run that will answer in the thread, or None if no child is bound there, or its
        binding has lapsed. Otherwise it is `Run.send`.
        """
        engine, now = self._engine, wall_time()
        thread = storable(engine.switchboard.thread_key(route))
        record = await engine.actor.read(queries.by_thread, thread, now)
        if record is None or record.archived or record.erased:
            return None
        if record.ended_at is not None and now - record.ended_at >= SESSION_IDLE_SECONDS:
            return None
        return await Run(engine, engine.handle(record.spec)).send(text)

    async def suspend(self) -> None:
        """Stop every run, within five seconds, and leave it to resume at the next open.

        Afterwards only reads work, and waits on unfinished runs raise `SupervisorClosed`. If
        cancelled, nothing was stopped.
        """
        await self._engine.actor.ask(requests.Suspend())

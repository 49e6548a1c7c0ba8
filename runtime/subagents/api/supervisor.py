"""The host's handle on the supervisor."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from subagents.api.group import Group
from subagents.api.limits import checked_limit
from subagents.api.questions import QuestionMethods
from subagents.api.requester import Requester
from subagents.api.run import Run
from subagents.channels.switchboard import Switchboard
from subagents.config.settings import Config
from subagents.domain import session_keys
from subagents.domain.output import is_too_deep
from subagents.domain.runs import GROUP_RUNTIME, SESSION_IDLE_SECONDS, RunInfo, route_data
from subagents.domain.text import one_line, storable
from subagents.domain.transcript import Message, repair
from subagents.errors import InvalidRequest
from subagents.policy.admission import checked_name
from subagents.protocol import requests
from subagents.runloop import wall_time
from subagents.session_tools.questions import open_among
from subagents.supervisor.broadcast import EventStream
from subagents.supervisor.handlers import Measurement
from subagents.supervisor.ref import SupervisorRef


class Load(Struct, frozen=True):
    """The supervisor at one moment.

    `queued` includes runs that wait for a model, and `running` those that hold a slot while they
    wait. `parked` are in neither: they wait for an answer, out of the queue. `cooling` gives the
    seconds left for each model or provider, and `spent_today` the USD of each requester in this
    UTC day.
    """

    queued: int
    running: int
    max_concurrent: int
    pending_announces: int
    cooling: dict[str, float]
    spent_today: dict[str, float]
    parked: int = 0


class Supervisor(QuestionMethods):
    """What `open_supervisor` gives. It sees every requester's runs.

    Its methods raise `SupervisorClosed` once the block is left, and `StoreError` if the store
    fails. Cancelling a read changes nothing.
    """

    def __init__(self, ref: SupervisorRef, switchboard: Switchboard) -> None:
        super().__init__(ref, None)
        self._switchboard = switchboard

    @property
    def config(self) -> Config:
        """The config as loaded. It can be given to `open_supervisor`; its fields aren't public."""
        return self._ref.config

    @property
    def state_dir(self) -> Path | None:
        """The state directory, or None if state is in memory."""
        return self._ref.state_dir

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
        ref = self._ref
        caller = requests.Caller(
            *session_keys.parse(ref.config, key), encoded, checked_name("model", model)
        )
        if encoded or caller.key not in ref.sessions:
            ref.sessions[caller.key] = (caller, wall_time())
        return Requester(ref, caller)

    async def get_run(self, run_id: str) -> Run:
        """Find a run again, after a restart too. Raises `InvalidRequest` if there is none."""
        record = await self._ref.find(run_id)
        return Run(self._ref, await self._ref.ticket(record.spec))

    async def get_group(self, group_id: str) -> Group:
        """Find a group again, after a restart too. Raises `InvalidRequest` if there is none."""
        row = await self._ref.read(lambda reader: reader.run(storable(group_id)))
        if row is None or row.spec.runtime != GROUP_RUNTIME:
            raise InvalidRequest(f'there is no group "{one_line(group_id, 80)}"')
        return Group(self._ref, await self._ref.ticket(row.spec))

    async def runs(
        self, requester: str | None = None, *, recent_minutes: float = 30, limit: int = 1000
    ) -> list[RunInfo]:
        """The live runs, then those that ended recently and aren't archived; `limit` of each."""
        ref, now = self._ref, wall_time()
        key = requester and session_keys.parse(ref.config, requester)[0]
        since = now - recent_minutes * 60
        most = checked_limit(limit)
        rows = await ref.read(lambda reader: reader.list_runs(key, limit=most, ended_since=since))
        return await ref.infos(rows)

    async def history(self, session_key: str) -> list[Message]:
        """A child's transcript so far; empty once erased. Raises `InvalidRequest` if unknown."""
        record = await self._ref.read(lambda reader: reader.latest_run(storable(session_key)))
        if record is None:
            raise InvalidRequest(f'there is no sub-agent session "{one_line(session_key, 120)}"')
        entries = await self._ref.read(lambda reader: reader.history(record.session))
        return repair(entries, leave_open=record.outcome is None)

    def events(self, *, buffer: int = 10_000, text: bool = True) -> EventStream:
        """Every run's events from now on, as an async iterator; see `subagents.events`.

        A reader more than `buffer` events behind loses the oldest and is told how many, so it
        never slows a run. With `text=False` there are no text deltas.
        """
        return self._ref.around.watchers.subscribe(buffer, text)

    async def load(self) -> Load:
        """How busy the supervisor is."""
        pending = await self._ref.read(lambda reader: reader.pending_count())
        now: Measurement = await self._ref.ask(requests.Measure(), cancellable=True)
        slots = self._ref.config.defaults.subagents.max_concurrent
        return Load(
            now.queued, now.running, slots, pending, now.cooling, now.spent_today, now.parked
        )

    async def thread_message(self, route: Mapping[str, Any], text: str) -> Run | None:
        """Hand in a message from a chat thread, for the child that is bound to it.

        Returns the run that will answer in the thread, or None if no child is bound there, or its
        binding has lapsed. The message answers the child's oldest open question, but never settles
        an approval. Otherwise it is `Run.send`.
        """
        ref, now = self._ref, wall_time()
        thread = storable(self._switchboard.thread_key(route))
        record = await ref.read(lambda reader: reader.run_in_thread(thread))
        if record is None or record.archived or record.erased:
            return None
        if record.ended_at is not None and now - record.ended_at >= SESSION_IDLE_SECONDS:
            return None
        run = Run(ref, await ref.ticket(record.spec))
        for question in await open_among(ref, [record.spec]):
            if question.kind == "question" and await self.answer(question.id, text):
                return run
        return await run.send(text)

    async def suspend(self) -> None:
        """Stop every run, within five seconds, and leave it to resume at the next open.

        Afterwards only reads work, and waits on unfinished runs raise `SupervisorClosed`. If
        cancelled, nothing was stopped. Raises `StoreError` if the runs' last steps can't be stored;
        they are kept and tried again until the block is left, and you can call this again.
        """
        await self._ref.suspend()

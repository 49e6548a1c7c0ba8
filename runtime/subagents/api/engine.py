"""What every handle refers to: the actor, its store, and the operations that need both."""

from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Generic, TypeVar, cast
from weakref import WeakValueDictionary

import attrs
import trio

from subagents.channels.switchboard import Switchboard
from subagents.child.worker import INSIDE_CHILD
from subagents.config.settings import Config
from subagents.domain.options import SpawnOptions
from subagents.domain.output import checked_schema
from subagents.domain.runs import RunInfo, RunSpec
from subagents.domain.text import one_line, storable
from subagents.errors import Forbidden, InvalidRequest
from subagents.future import Slot
from subagents.models.prices import Prices
from subagents.policy.admission import checked_name
from subagents.protocol import requests
from subagents.protocol.requests import Caller
from subagents.runloop import run_blocking, wall_time
from subagents.store import queries
from subagents.store.queries import Record
from subagents.supervisor.actor import SupervisorActor
from subagents.supervisor.intake import Accepted
from subagents.supervisor.registry import LiveRun

V = TypeVar("V")


class Recent(OrderedDict[str, V], Generic[V]):
    """A table that keeps only its latest entries."""

    def remember(self, key: str, value: V) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > 1000:
            self.popitem(last=False)


@attrs.frozen(eq=False)
class Engine:
    config: Config
    state_dir: Path | None
    actor: SupervisorActor
    prices: Prices
    switchboard: Switchboard
    # The host's sessions, with when each was last seen, and the run ids in each one's last list.
    sessions: Recent[tuple[Caller, float]] = attrs.Factory(Recent)
    listings: Recent[list[str]] = attrs.Factory(Recent)
    _key_locks: WeakValueDictionary[tuple[str, str], trio.Lock] = attrs.Factory(WeakValueDictionary)

    def live(self, run_id: str) -> LiveRun | None:
        return self.actor.state.registry.runs.get(run_id)

    def live_of(self, requester: str) -> list[LiveRun]:
        runs = self.actor.state.registry.runs.values()
        return [run for run in runs if run.spec.requester == requester]

    async def info(self, record: Record) -> RunInfo:
        if live := self.live(record.spec.run_id):
            return live.info()
        if record.outcome is None:  # it ended after the record was read
            record = await self.find(record.spec.run_id)
        return record.info()

    async def infos(self, records: Iterable[Record]) -> list[RunInfo]:
        return [await self.info(record) for record in records]

    def handle(self, spec: RunSpec) -> Accepted:
        """A stored run. If it has ended, its slot holds None, and the store has the outcome."""
        if live := self.live(spec.run_id):
            return Accepted(live.spec, live.outcome)
        return Accepted(spec, _ENDED)

    async def find(self, run_id: str) -> Record:
        record = await self.actor.read(queries.by_id, storable(run_id), wall_time())
        if record is None:
            raise InvalidRequest(f'there is no run "{one_line(run_id, 80)}"')
        return record

    async def spawn(self, caller: Caller, options: SpawnOptions) -> Accepted:
        if options.output_schema:
            # Admission checks it too, in the supervisor's task, and will find the verdict ready.
            await run_blocking(checked_schema, options.output_schema)
        if options.budget and options.budget.usd is not None:
            await self.prices.load()
        request = requests.Spawn(_as_now(caller), options)
        key = options.idempotency_key and checked_name("idempotencyKey", options.idempotency_key)
        if not key or request.caller.inside_child:
            return cast("Accepted", await self.actor.ask(request))
        async with self._key_locks.setdefault((caller.key, key), trio.Lock()):
            # Before admission, so that a repeat isn't refused by a cap that its first try filled.
            if first := await self.actor.read(queries.by_key, caller.key, key):
                return self.handle(first.spec)
            return cast("Accepted", await self.actor.ask(request))

    async def send(self, caller: Caller, session_key: str, text: str) -> Accepted:
        """Steer the session's live run, or start its next one. Gives the run that will answer."""
        caller = _as_now(caller)
        while True:
            latest = await self.actor.read(queries.by_session, session_key, wall_time())
            if latest is None or latest.archived or latest.erased:
                raise Forbidden(f"{session_key} is archived or erased; spawn a new sub-agent")
            run = self.handle(latest.spec)
            if latest.outcome:
                started = await self.actor.ask(requests.FollowUp(caller, latest.spec, text))
                if isinstance(started, Accepted):
                    return started
            elif await self.actor.ask(requests.Steer(run.spec.run_id, text)):
                return run
            else:
                await run.outcome.wait()

    def take(self, spec: RunSpec) -> None:
        """Acknowledge a run's announce, as its requester has the outcome by another way."""
        self.actor.tell(requests.Acknowledge(spec.requester, (spec.run_id,)))


def _as_now(caller: Caller) -> Caller:
    """A handle belongs to the host, but a child's tool may have got hold of it."""
    return Caller(caller.key, caller.agent_id, inside_child=True) if INSIDE_CHILD.get() else caller


_ENDED: Slot[None] = Slot()
_ENDED.fill(None)


def checked_limit(limit: object) -> int:
    if not isinstance(limit, int) or limit < 1:
        raise InvalidRequest("limit must be a whole number from 1")
    return min(limit, 2**31)

"""A running supervisor's parts, and the steps that several requests share."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

import attrs
import trio
from msgspec.structs import replace

from subagents.bounded_cache import BoundedCache
from subagents.channels.switchboard import Switchboard
from subagents.child.hooks import INSIDE_CHILD, Hooks
from subagents.client.backend import not_found
from subagents.client.backends.local.reloader import Reloader
from subagents.client.requests import RunRef
from subagents.client.session_tools.host import ToolMemory
from subagents.config.settings import Config
from subagents.domain.lifecycle import Status
from subagents.domain.options import SpawnOptions
from subagents.domain.output import checked_schema
from subagents.domain.runs import GROUP_RUNTIME, Outcome, RunSpec
from subagents.domain.text import storable
from subagents.domain.views import NO_LIMIT
from subagents.env import current_env
from subagents.errors import InvalidRequest, NotFound, Refused
from subagents.models.prices import Prices
from subagents.policy import admission, forks
from subagents.policy.admission import Counts
from subagents.policy.in_force import Policy
from subagents.protocol import requests
from subagents.protocol.requests import Caller
from subagents.runloop import run_blocking, wall_time
from subagents.store.reader import Reader
from subagents.store.records import RunRow
from subagents.supervisor.actor import SupervisorActor
from subagents.supervisor.outcomes import RunTicket
from subagents.supervisor.receipts import earlier_receipt
from subagents.supervisor.services import Services
from subagents.workplaces.spawn_folder import locate

T = TypeVar("T")

_REMEMBERED_APPROVALS = 10_000
_SHORTEST_WAIT_SECONDS = 0.01


@attrs.frozen(eq=False)
class Owner:
    """The supervisor that owns a store. Its callers check authority; `scope` is as in `Backend`."""

    actor: SupervisorActor
    services: Services
    policy: Policy
    prices: Prices
    state_dir: Path | None
    switchboard: Switchboard
    reloader: Reloader
    # The host's functions that can be children, each with a line on what it is for.
    functions: dict[str, str]
    host_tools: tuple[str, ...]
    hooks: Hooks = attrs.Factory(Hooks)
    tool_memory: ToolMemory = attrs.Factory(ToolMemory)
    # The approvals that a parent model's wait has already returned.
    approvals_seen: BoundedCache[str, None] = attrs.Factory(
        lambda: BoundedCache(_REMEMBERED_APPROVALS)
    )
    # The digests of the tokens that its servers take for the operator's.
    operator_digests: set[str] = attrs.Factory(set)
    # What each handover holds, by its scope and id.
    handovers: dict[tuple[str | None, str], ExitStack] = attrs.Factory(dict)
    # The runs that a `RunRef` is held for. A request about one of these needs no read.
    _held: WeakValueDictionary[str, RunTicket] = attrs.Factory(WeakValueDictionary)

    @property
    def config(self) -> Config:
        return self.policy.config

    @property
    def is_durable(self) -> bool:
        return bool(self.state_dir or self.services.store.lease)

    async def read(self, read: Callable[[Reader], T], scope: str | None = None) -> T:
        if scope is None:
            return await self.services.store.read(read)
        return await self.services.store.read(lambda reader: read(reader.within(scope)))

    async def row(self, run_id: str, scope: str | None = None) -> RunRow:
        if (row := await self.read(lambda reader: reader.run(storable(run_id)), scope)) is None:
            raise not_found("run", run_id)
        return row

    def ref_to(self, ticket: RunTicket) -> RunRef:
        ref = RunRef(ticket.spec, ticket.warnings)
        # The ticket isn't a field, so it is never sent. It lives as long as the reference does.
        ref.__dict__["ticket"] = self._held.setdefault(ticket.spec.run_id, ticket)
        return ref

    async def ref_to_stored(self, spec: RunSpec) -> RunRef:
        return self.ref_to(RunTicket(spec, (await self.ticket(spec.run_id)).outcome))

    def held_ticket(self, run_id: str, scope: str | None) -> RunTicket | None:
        ticket = self._held.get(run_id)
        return ticket if ticket and scope in (None, ticket.spec.tenant or "") else None

    async def spec(self, run_id: str, scope: str | None) -> RunSpec:
        return (self.held_ticket(run_id, scope) or await self.row(run_id, scope)).spec

    async def ticket(self, run_id: str, scope: str | None = None) -> RunTicket:
        return (await self.tickets([run_id], scope))[0]

    async def tickets(self, run_ids: Sequence[str], scope: str | None) -> list[RunTicket]:
        found = {run_id: self.held_ticket(run_id, scope) for run_id in run_ids}
        if others := [run_id for run_id, ticket in found.items() if ticket is None]:
            outcomes = self.services.outcomes
            # Made before the read, or a run that ended just after it would never set its future.
            futures = [outcomes.future_of(run_id) for run_id in others]
            rows = await self.read(lambda reader: [reader.run(storable(i)) for i in others], scope)
            for run_id, future, row in zip(others, futures, rows, strict=True):
                if row is None:
                    raise not_found("run", run_id)
                spec = row.spec
                found[run_id] = outcomes.ended(spec) if row.outcome else RunTicket(spec, future)
        return [ticket for run_id in run_ids if (ticket := found[run_id])]

    async def stored_outcome(self, run_id: str) -> Outcome:
        if (outcome := await self.read(lambda reader: reader.outcome(run_id))) is None:
            raise InvalidRequest(f"run {run_id} is past retainDays or erased, and no longer kept")
        return outcome

    async def prepare(
        self, scope: str | None, caller: Caller, options: SpawnOptions
    ) -> requests.Spawn:
        """A spawn's request, after the slow work that admission can't do."""
        if options.output_schema:
            # The check is slow and cached, so this thread spares the supervisor's task the work.
            await run_blocking(checked_schema, options.output_schema)
        if options.budget and options.budget.usd is not None:
            await self.prices.load()
        request = requests.Spawn(marked_if_child(caller), options, by_operator=scope is None)
        if options.cwd or options.worktree or options.worktree_base_ref:
            state_dir = str(self.state_dir) if self.state_dir else None
            found = await run_blocking(
                current_env().part(locate),
                self.config,
                state_dir,
                caller.agent_id,
                caller.tenant,
                options,
                abandon=True,
            )
            request = replace(request, location=found)
        return request

    async def spawn(self, request: requests.Spawn) -> RunRef:
        is_repeat = await earlier_receipt(self.services, requests.Spawn)
        ref = self.ref_to(await self.actor.ask(request))
        if is_repeat:  # Warnings may quote the task, so they aren't stored, but worked out again.
            admit, spec = forks.admit if request.origin else admission.admit, ref.spec
            with suppress(Refused):
                again = admit(self.policy, request, Counts(0, 0), spec.run_id, spec.created_at)
                ref.warnings = again.warnings
        return ref

    async def kill(self, spec: RunSpec) -> bool:
        """Kill a run or a group, and return once its end is stored. Cancelling doesn't undo it."""
        if spec.runtime != GROUP_RUNTIME:
            # Look for an earlier receipt first, as this kill may store one of its own.
            was_sent = await earlier_receipt(self.services, requests.Kill, spec.run_id)
            is_cause = await self.actor.ask(requests.Kill(spec.run_id), cancellable=True)
            if was_sent and not is_cause:
                outcome = (await self.row(spec.run_id)).outcome
                return outcome is None or outcome.status is Status.KILLED
            return bool(is_cause)
        was_cause = await self.actor.ask(requests.KillGroup(spec.run_id), cancellable=True)
        if not self.policy.leaves_absent_worktrees:  # or a member may never end here
            with suppress(NotFound):  # it has ended, and been forgotten
                await (await self.ticket(spec.run_id)).outcome.wait()
        return bool(was_cause)

    async def drain(self) -> None:
        """Wait until nothing can happen without an answer. A sink may give one, or spawn more."""
        deny_questions = False
        while True:
            has_questions = await self.actor.ask(requests.Drain(deny_questions), cancellable=True)
            had_announces = await self.services.outbox.flush()
            deny_questions = has_questions and not (had_announces or self.is_durable)
            if had_announces or deny_questions:
                continue
            if self.is_durable or has_questions is None or not await self._finish_held_runs():
                return

    async def _finish_held_runs(self) -> bool:
        """Kill the paused runs, or else wait for the next delayed one: memory won't keep them.

        False if there are neither.
        """
        if paused := await self.read(lambda reader: reader.paused_runs(limit=NO_LIMIT)):
            for row in paused:
                await self.kill(row.spec)
        elif delayed := await self.read(lambda reader: reader.next_to_start()):
            seconds = max(_SHORTEST_WAIT_SECONDS, (delayed.spec.start_at or 0) - wall_time())
            with trio.move_on_after(seconds), suppress(NotFound):
                await (await self.ticket(delayed.spec.run_id)).outcome.wait()
        return bool(paused or delayed)

    async def suspend(self, grace: float | None = None) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        self.services.outbox.stop()
        try:
            await self.actor.ask(requests.Suspend(grace))
        finally:
            self.services.outcomes.close()


def marked_if_child(caller: Caller) -> Caller:
    """A child's tool may have got hold of the host's handle. The mark has admission refuse it."""
    return Caller(caller.key, caller.agent_id, inside_child=True) if INSIDE_CHILD.get() else caller

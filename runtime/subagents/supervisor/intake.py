"""How a new run is admitted: by a spawn, by a message to an ended session, or as a lead."""

import logging
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from functools import partial

from subagents.config.settings import Config
from subagents.domain.runs import Admitted, RunSpec
from subagents.env import current_env
from subagents.errors import Forbidden, InvalidRequest, Refused, StoreError, SupervisorClosed
from subagents.policy import admission, forks, groups
from subagents.policy.admission import Counts
from subagents.policy.in_force import Policy
from subagents.protocol.requests import Caller, Continue, Lead, Spawn, SpawnGroup
from subagents.store import operations as op
from subagents.store.records import Progress, RunRow, Unfinished
from subagents.store.store import Query
from subagents.supervisor.budgets import Account, Budgets
from subagents.supervisor.host import HostCalls
from subagents.supervisor.mailbox import Asked, ThreadOpened
from subagents.supervisor.outcomes import RunTicket, StillEnding
from subagents.supervisor.receipts import with_receipt
from subagents.supervisor.registry import Registry
from subagents.supervisor.repeats import first_use
from subagents.supervisor.runs import Runs
from subagents.supervisor.scheduler import Scheduler
from subagents.supervisor.services import Services
from subagents.supervisor.steers import Steers

_SPAWNS_PER_COMMIT = 32

NewSession = Spawn | SpawnGroup

log = logging.getLogger("subagents.runs")


class Intake:
    """Admits runs, and answers their requesters once they are stored.

    `ask_again` puts a request back in the mailbox, when what it acts on has changed meanwhile.
    """

    def __init__(
        self,
        policy: Policy,
        services: Services,
        registry: Registry,
        budgets: Budgets,
        scheduler: Scheduler,
        runs: Runs,
        host_calls: HostCalls,
        last_number: int,
        ask_again: Callable[[Asked], None],
    ) -> None:
        self.steers = Steers(policy, services, runs, self.next_number)
        self.tenants_being_erased: Counter[str | None] = Counter()
        self._policy, self._store, self._outcomes = policy, services.store, services.outcomes
        self._registry, self._budgets, self._scheduler = registry, budgets, scheduler
        self._runs, self._host_calls, self._ask_again = runs, host_calls, ask_again
        self._last_number, self._env = last_number, current_env()
        # By tenant, so that a burst of spawns delays no other tenant's.
        self._backlog: OrderedDict[str | None, deque[tuple[Asked, NewSession]]] = OrderedDict()
        # How many children each requester has that are admitted, and not yet in the registry.
        self._unstored: Counter[str] = Counter()
        self._committing = self._bound_for_queue = 0
        # For each idempotency key that a spawn is using, the repeats that wait behind it.
        self._repeats: dict[tuple[str, str], list[Asked]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._backlog or self._unstored or self._repeats or self._committing)

    @property
    def is_committing(self) -> bool:
        return self._committing > 0

    def spawn(self, asked: Asked, request: NewSession) -> None:
        if (key := _idempotency_key(request)) is None:
            self._add_to_backlog(asked, request)
        elif key in self._repeats:
            self._repeats[key].append(asked)
        else:
            # This comes before admission, or a cap that the first try filled would refuse a repeat.
            self._repeats[key] = []
            look_up = partial(first_use, config=self._policy.config, key=key, request=request)
            self._store.submit(Query(look_up), partial(self._found_first, asked, request))

    def admit_some(self) -> None:
        """Admit waiting spawns, but only a commit's worth at a time.

        So in a burst, the first runs finish and free their memory while the last are still
        only requests.
        """
        while self._backlog and self._committing < _SPAWNS_PER_COMMIT:
            asked, request = self._next_in_backlog()
            try:
                self._check_open()
                if isinstance(request, SpawnGroup):
                    self._admit_group(asked, request)
                else:
                    self._admit(asked, request)
            except (Refused, SupervisorClosed) as refusal:
                self._answer(asked, refusal)

    def thread_opened(self, opened: ThreadOpened) -> None:
        self._count_unstored(opened.admitted.spec, -1)
        if opened.refusal:
            self._answer(opened.asked, opened.refusal)
        else:  # the config may have been reloaded meanwhile
            self._accept(opened.asked, opened.admitted, admitted_by=None)

    def continue_session(self, asked: Asked, request: Continue) -> None:
        tenant, key = request.caller.tenant, request.session_key
        latest = Query(lambda reader: reader.within(tenant).latest_run(key))
        self._store.submit(latest, partial(self._found_session, asked, request))

    def lead(self, asked: Asked, request: Lead) -> None:
        """A lead takes no slot, as it spends most of its time waiting for its children."""
        if request.history:
            spec = admission.readmit(self._policy, request.spec)
            accept = op.Accept(self.next_number(), spec, request.history, starts=True)
            self._submit(asked, accept, (), self._policy.config)
            return

        def claimed(started: op.Started | StoreError | None) -> None:
            if isinstance(started, op.Started):
                self._runs.resume(started.run)
            asked.answer(started if isinstance(started, StoreError) else None)

        self._store.submit(op.ClaimLead(request.spec.run_id), claimed)

    def _admit(self, asked: Asked, request: Spawn) -> None:
        counts, config = self._counts(request.caller), self._policy.config
        admit = forks.admit if request.origin else admission.admit
        admitted = admit(self._policy, request, counts, self._env.new_id(), self._env.wall_time())
        for warning in admitted.warnings:
            log.warning("run %s: %s", admitted.spec.run_id, config.redact(warning))
        if admitted.wants_thread:
            self._count_unstored(admitted.spec, 1)
            self._host_calls.open_thread(asked, admitted)
        else:
            self._accept(asked, admitted, admitted_by=config)

    def _admit_group(self, asked: Asked, request: SpawnGroup) -> None:
        caller, terms = request.caller, request.terms
        groups.check_room(self._policy.config, caller, terms, self._counts(caller))
        number = self.next_number(followed_by=terms.size)
        accept = op.AcceptGroup(number, request.group, terms, request.members)
        self._submit(asked, accept, request.warnings, None)

    def _accept(self, asked: Asked, admitted: Admitted, admitted_by: Config | None) -> None:
        spec, files = admitted.spec, admitted.files
        # A new run mustn't overtake one that is still being stored on its way to the queue.
        may_start = not (spec.after or spec.start_at or self._bound_for_queue)
        starts = may_start and self._scheduler.take_free_slot(spec)
        copied = admitted.copied
        entries = copied.entries if copied else (admitted.opening,)
        accept = op.Accept(self.next_number(), spec, entries, files, starts, copied=copied)
        self._submit(asked, accept, admitted.warnings, admitted_by)

    def _submit(
        self,
        asked: Asked,
        accept: op.Accept | op.AcceptGroup,
        warnings: tuple[str, ...],
        admitted_by: Config | None,
    ) -> None:
        self._count_in_flight(accept, 1)
        # Made now, as the commit that stores the run may also end it.
        ticket = self._outcomes.ticket_for(accept.spec, warnings)
        stored = with_receipt(asked, accept, accept.spec.run_id)
        self._store.submit(stored, partial(self._accepted, asked, accept, ticket, admitted_by))

    def _accepted(
        self,
        asked: Asked,
        accept: op.Accept | op.AcceptGroup,
        ticket: RunTicket,
        admitted_by: Config | None,
        row: RunRow | InvalidRequest | StoreError | None,
    ) -> None:
        self._count_in_flight(accept, -1)
        if row is None:  # the run that it was to follow has been followed or erased
            self._ask_again(asked)
        elif not isinstance(row, RunRow):
            self._scheduler.free_slot(accept.spec.run_id)
            self._answer(asked, row)
        else:
            self._answer(asked, ticket)
            if isinstance(accept, op.Accept) and accept.starts:
                progress = Progress()
                # A lead may bring steps that it took elsewhere.
                for entry in () if accept.copied else accept.entries[1:]:
                    progress.tally.add(entry)
                # If the config was reloaded while this was being stored, it is admitted again.
                is_current = admitted_by is self._policy.config
                start = self._runs.start if is_current else self._runs.resume
                start(Unfinished(row, progress, accept.entries, accept.files))

    def _found_first(
        self, asked: Asked, request: NewSession, first: RunRow | Refused | StoreError | None
    ) -> None:
        """`first` is the run that has a spawn's idempotency key."""
        if first is None:
            self._add_to_backlog(asked, request)
        elif isinstance(first, RunRow):
            self._answer(asked, self._outcomes.ticket_for_row(first))
        else:
            self._answer(asked, first)

    def _found_session(
        self, asked: Asked, request: Continue, latest: RunRow | StoreError | None
    ) -> None:
        """Steer the session's latest run if that is unfinished, and else follow it with another."""
        try:
            self._check_open()
            if isinstance(latest, StoreError):
                raise latest
            if latest is None or latest.archived or latest.erased:
                key = request.session_key
                raise Forbidden(f"{key} is archived or erased; spawn a new sub-agent")
            if latest.outcome is None:
                ticket = self._outcomes.ticket_for(latest.spec)
                steered = partial(_message_stored, asked, ticket)
                self.steers.steer(latest.spec, request.text, False, steered, asked)
                return
            counts, earlier = self._counts(request.caller), latest.spec
            new = admission.admit_follow_up(
                self._policy, request, earlier, counts, self._env.new_id(), self._env.wall_time()
            )
        except (Refused, StoreError, SupervisorClosed) as refusal:
            asked.answer(refusal)
        else:
            accept = op.Accept(self.next_number(), new.spec, (new.opening,), follows=earlier.run_id)
            self._submit(asked, accept, (), None)

    def _add_to_backlog(self, asked: Asked, request: NewSession) -> None:
        self._backlog.setdefault(request.caller.tenant, deque()).append((asked, request))

    def _next_in_backlog(self) -> tuple[Asked, NewSession]:
        tenant, waiting = self._backlog.popitem(last=False)
        if len(waiting) > 1:
            self._backlog[tenant] = waiting
        return waiting.popleft()

    def _answer(self, asked: Asked, value: object) -> None:
        asked.answer(value)
        if isinstance(asked.request, NewSession) and (key := _idempotency_key(asked.request)):
            for repeat in self._repeats.pop(key):
                self._ask_again(repeat)

    def _counts(self, caller: Caller) -> Counts:
        key, tenant, spent = caller.key, caller.tenant, self._budgets.spent
        return Counts(
            self._registry.children.get(key, 0) + self._unstored.get(key, 0),
            spent(Account("requester", caller.payer or key)),
            spent(Account("tenant", tenant)) if tenant else 0,
            tenant in self.tenants_being_erased,
        )

    def _count_in_flight(self, accept: op.Accept | op.AcceptGroup, change: int) -> None:
        self._committing += change
        if isinstance(accept, op.AcceptGroup):
            change *= accept.terms.size if accept.terms.counts_members else 1
        elif not (accept.starts or accept.spec.after or accept.spec.start_at):
            self._bound_for_queue += change
        self._count_unstored(accept.spec, change)

    def _count_unstored(self, spec: RunSpec, change: int) -> None:
        if count := self._unstored.pop(spec.requester, 0) + change:
            self._unstored[spec.requester] = count

    def next_number(self, followed_by: int = 0) -> int:
        """A free number for a run or a steer, with this many more after it."""
        self._last_number += 1 + followed_by
        return self._last_number - followed_by

    def _check_open(self) -> None:
        if self._runs.is_suspended:
            raise SupervisorClosed("the supervisor is suspended")


def _message_stored(asked: Asked, ticket: RunTicket, result: bool | Forbidden | StoreError) -> None:
    if result is False:
        asked.answer(StillEnding(ticket))
    else:
        asked.answer(ticket if result is True else result)


def _idempotency_key(request: NewSession) -> tuple[str, str] | None:
    """Raises `InvalidRequest` for one that is too long. A child is refused, whatever its key."""
    written = (request.options if isinstance(request, Spawn) else request.group).idempotency_key
    if written is None or request.caller.inside_child:
        return None
    key = admission.checked_name("idempotencyKey", written)
    return (request.caller.key, key) if key else None

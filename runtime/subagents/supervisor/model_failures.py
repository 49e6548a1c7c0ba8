"""Decides why a model call failed: a bad request, an outage, or a model that is only busy."""

import math

import attrs
import trio
from msgspec import Struct

from subagents.bounded_cache import BoundedCache
from subagents.domain.failures import Failure
from subagents.policy.cooldowns import EVERYONE, Cooldown, Cooldowns, Key
from subagents.policy.in_force import Policy
from subagents.protocol.child_messages import Denied, ModelFailed, TryAgain
from subagents.runloop import wall_time
from subagents.store.operations import Opened, SaveOutages
from subagents.store.records import Outage
from subagents.supervisor.run import LiveRun
from subagents.supervisor.services import Services

# How often a request may fail while others succeed before the failure is taken to be its own.
_STRIKES = 2
# An overloaded provider turns good requests away too, so such a failure adds only the model's
# success rate to the strikes. A good request then reaches this total with a chance of e ** -12.
_STRIKES_IF_OVERLOADED = 12
_RECENT_CALLS = 16
# This many failures in a row show an outage, so the other runs needn't use up their retries.
_OUTAGE_FAILURES = 16
# A per-minute limit can silence a model for a minute, and the next probe may take another.
_LONGEST_BUSY_SILENCE_SECONDS = 150
# After this many probes in vain, which take a minute, another run makes the next.
_PROBES_BY_ONE_RUN = 7


class Call(Struct, frozen=True, gc=False):
    """A model call in flight, and the wall time when it was granted."""

    model: str
    credential: str
    granted_at: float


@attrs.define
class _Record:
    """How a model has done lately, for one credential or for everyone."""

    # The wall time at which the latest call that succeeded was granted.
    success_granted_at: float = 0
    success_rate: float = 1
    failures_in_a_row: int = 0
    # When it last turned a call away, and when it last answered soon after doing so.
    refused_at: float = -math.inf
    answered_under_load_at: float = -math.inf

    def note_answer(self, now: float) -> None:
        if now - self.refused_at < _LONGEST_BUSY_SILENCE_SECONDS:
            self.answered_under_load_at = now


class ModelFailures:
    """Cools what a failure belongs to, and tells the child what to do next."""

    def __init__(
        self, policy: Policy, services: Services, cooldowns: Cooldowns, opened: Opened
    ) -> None:
        self.calls: dict[LiveRun, Call] = {}
        self._policy, self._cooldowns = policy, cooldowns
        self._store, self._send = services.store, services.send
        self._answered = set(opened.models_that_answered)
        self._records: BoundedCache[Key, _Record] = BoundedCache(4096)
        self._saved: list[tuple[object, ...]] = []
        now = trio.current_time()
        for outage in opened.outages:
            # It is probed at once, as the restart may have brought a new key or address.
            since = now - (wall_time() - outage.since)
            cooldown = Cooldown(Failure(outage.kind), outage.error, since, until=now)
            cooldowns.table[outage.credential, outage.model] = cooldown
            self._saved.append((outage.credential, outage.model, since))

    def succeeded(self, run: LiveRun) -> None:
        run.probed = False
        run.progress.forget_failures()
        if (call := self.calls.get(run)) is None:
            return
        self._answered.add(call.model)
        for whose in (EVERYONE, call.credential):
            record = self._record(whose, call.model)
            record.success_granted_at = max(call.granted_at, record.success_granted_at)
            record.success_rate += (1 - record.success_rate) / _RECENT_CALLS
            record.failures_in_a_row = 0
            if record.refused_at > -math.inf:
                record.note_answer(trio.current_time())
        if self._cooldowns.table:
            self._cooldowns.succeeded(call.model, call.credential, trio.current_time())

    def failed(self, run: LiveRun, failure: ModelFailed) -> bool:
        """Gives whether something was cooled."""
        address = (failure.run_id, failure.attempt, failure.ticket)
        is_retried = failure.kind is Failure.UNAVAILABLE and not failure.ticket
        run.progress.retries = run.progress.retries + 1 if is_retried else 0
        if failure.kind in (Failure.AUTH, Failure.BILLING):
            return self._cool(run, failure)
        if _says_overloaded(failure):
            record = self._record_for(run, failure)
            record.success_rate -= record.success_rate / _RECENT_CALLS
        if not failure.ticket:
            run.progress.failed_at = run.progress.failed_at or wall_time()
            return self._shows_outage(run, failure) and self._cool(run, failure)
        others_succeed = self._count_strike(run, failure)
        is_told_to_wait = failure.kind is Failure.RATE_LIMIT or failure.retry_after
        if self._blames_request(run, failure):
            self._send(Denied(*address, failure.error))
        elif others_succeed and not is_told_to_wait:
            self._send(TryAgain(*address, others_first=True))
        else:
            self._send(TryAgain(*address, others_first=False))
            return self._cool(run, failure)
        return False

    def save_outages(self) -> None:
        """Store them if they have changed, so that a restart doesn't reset a run's wait."""
        cooling = {
            key: cooldown
            for key, cooldown in self._cooldowns.table.items()
            if cooldown.kind in (Failure.UNAVAILABLE, Failure.RATE_LIMIT) and cooldown.is_down
        }
        if (saved := [(*key, c.since) for key, c in cooling.items()]) != self._saved:
            self._saved = list(saved)
            offset = wall_time() - trio.current_time()
            outages = [
                Outage(*key, c.kind, c.error, c.since + offset) for key, c in cooling.items()
            ]
            self._store.submit(SaveOutages(tuple(outages)))

    def _shows_outage(self, run: LiveRun, failure: ModelFailed) -> bool:
        """Count a failure that will be retried. A call still in flight may yet succeed."""
        if failure.kind is not Failure.UNAVAILABLE or self._blames_request(run, failure):
            return False
        if not self._policy.max_wait(run.spec.agent_id):
            return False  # it may not wait out an outage, so it must keep its retries
        record = self._record_for(run, failure)
        record.failures_in_a_row += 1
        return record.failures_in_a_row >= _OUTAGE_FAILURES and not self._serves_others(
            run, failure
        )

    def _count_strike(self, run: LiveRun, failure: ModelFailed) -> bool:
        """Count a strike, and return True, if another call has succeeded since the last failure."""
        progress, model, record = run.progress, failure.model, self._record_for(run, failure)
        failed_at, progress.failed_at = progress.failed_at or math.inf, wall_time()
        if record.success_granted_at > progress.failed_at:  # the clock has been set back since
            record.success_granted_at = 0
        if record.success_granted_at <= failed_at:
            return False
        # An outage that names its own end is no request's fault, however often one meets it.
        if not (failure.kind is Failure.UNAVAILABLE and failure.retry_after):
            strike = record.success_rate if _says_overloaded(failure) else 1
            progress.strikes = (progress.strikes or {}) | {model: _strikes(run, model) + strike}
        return True

    def _blames_request(self, run: LiveRun, failure: ModelFailed) -> bool:
        if _says_overloaded(failure):
            return _strikes(run, failure.model) >= _STRIKES_IF_OVERLOADED
        # If it has never answered, a wrong address is more likely than an outage.
        return failure.model not in self._answered or _strikes(run, failure.model) >= _STRIKES

    def _cool(self, run: LiveRun, failure: ModelFailed) -> bool:
        tenant, now = run.spec.tenant, trio.current_time()
        credential = self._policy.credential_of(tenant)
        is_shared = failure.kind is Failure.UNAVAILABLE or credential != tenant
        is_full = is_busy = False
        if _says_overloaded(failure):
            record = self._record_for(run, failure)
            patience = min(self._policy.max_wait(run.spec.agent_id), _LONGEST_BUSY_SILENCE_SECONDS)
            if (failure.retry_after or 0) < patience:
                is_full = self._serves_others(run, failure)
                is_busy = is_full or now - record.answered_under_load_at < patience
            record.refused_at = now
        cooldown = self._cooldowns.failed(
            failure.model,
            credential,
            failure.run_id,
            failure.kind,
            # A provider's error may quote its request, and other tenants are told of this one.
            "it failed for a tenant" if tenant and is_shared else failure.error,
            failure.retry_after,
            now,
            is_busy,
        )
        # The request isn't to blame for a full model, so its run keeps its place in the queue.
        if is_full and cooldown.failures < _PROBES_BY_ONE_RUN:
            run.probed &= _strikes(run, failure.model) >= _STRIKES
        return True

    def _serves_others(self, run: LiveRun, failure: ModelFailed) -> bool:
        whose = self._whose(run, failure)
        return any(
            call.model == failure.model and whose in (EVERYONE, call.credential)
            for caller, call in self.calls.items()
            if caller is not run
        )

    def _whose(self, run: LiveRun, failure: ModelFailed) -> str:
        is_per_key = failure.kind is Failure.RATE_LIMIT
        return self._policy.credential_of(run.spec.tenant) if is_per_key else EVERYONE

    def _record_for(self, run: LiveRun, failure: ModelFailed) -> _Record:
        return self._record(self._whose(run, failure), failure.model)

    def _record(self, whose: str, model: str) -> _Record:
        if (record := self._records.get((whose, model))) is None:
            record = self._records[whose, model] = _Record()
        return record


def _says_overloaded(failure: ModelFailed) -> bool:
    return bool(failure.transient or failure.retry_after or failure.kind is Failure.RATE_LIMIT)


def _strikes(run: LiveRun, model: str) -> float:
    return (run.progress.strikes or {}).get(model, 0)

"""Decides, before each model call, whether the run may make it, and on which model."""

import math

import attrs
import trio

from subagents import events
from subagents.domain import session_keys
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.transcript import Note
from subagents.policy.cooldowns import Cooldowns
from subagents.protocol.child_messages import AskModel, Denied, Granted, ModelFailed, ModelRecovered
from subagents.supervisor.mailbox import Timer
from subagents.supervisor.registry import LiveRun
from subagents.supervisor.state import State


@attrs.frozen
class _Waiter:
    ask: AskModel
    deadline: float


class Gate:
    def __init__(self, state: State) -> None:
        self.cooldowns = Cooldowns()
        self._state = state
        self._waiters: dict[LiveRun, _Waiter] = {}
        self._timer: Timer | None = None
        config = state.policy.config
        agents = (config.defaults, *config.agents.values())
        self._has_daily = any(a.subagents.budget.usd_per_day is not None for a in agents)

    def ask(self, run: LiveRun, ask: AskModel) -> None:
        self.forget(run)  # an interrupt may have cut its last call or wait short
        now = trio.current_time()
        if not self._answer(run, ask, now + ask.patience, now):
            self._waiters[run] = _Waiter(ask, now + ask.patience)
            self._wake_by(min(now + ask.patience, self.cooldowns.next_lapse(now)))

    def failed(self, run: LiveRun, failure: ModelFailed) -> None:
        model, kind, error = failure.model, failure.kind, failure.error
        now = trio.current_time()
        self._state.record(run, failure.note())
        self._state.events.publish(events.ModelFailed(failure.run_id, model, kind, error))
        self.cooldowns.failed(model, failure.run_id, kind, error, failure.retry_after, now)
        self.reconsider_soon()

    def recovered(self, message: ModelRecovered) -> None:
        self.cooldowns.recovered(message.model, message.run_id)
        self.reconsider_soon()

    def reconsider_soon(self) -> None:
        self._wake_by(trio.current_time())

    def forget(self, run: LiveRun) -> None:
        self._waiters.pop(run, None)
        if self.cooldowns.table and self.cooldowns.abandon_probe(run.spec.run_id):
            self.reconsider_soon()

    def _answer(self, run: LiveRun, ask: AskModel, deadline: float, now: float) -> bool:
        """Grant or deny, if the run has nothing to wait for."""
        if refusal := run.tally.over_budget(run.spec) or self._over_daily_budget(run):
            return self._deny(run, ask, *refusal)
        choice = self.cooldowns.choose(ask.models, now, deadline)
        if isinstance(choice, str):
            return self._grant(run, ask, choice)
        if not choice.worth_waiting:
            return self._deny(run, ask, Reason.MODEL_ERROR, choice.why)
        self._state.move(run, Status.WAITING, choice.why)
        return False

    def _grant(self, run: LiveRun, ask: AskModel, model: str) -> bool:
        state, chain = self._state, run.spec.models
        previous, run.model = run.model or chain[0], model
        if model != previous and chain.index(model) > chain.index(previous):
            cooldown = self.cooldowns.blocking(previous, trio.current_time())
            why = f"is cooling ({cooldown.kind})" if cooldown else "failed"
            state.record(run, Note(f"Fell back to {model}, as {previous} {why}"))
            state.events.publish(events.FellBack(ask.run_id, previous, model, f"{previous} {why}"))
        state.move(run, Status.RUNNING)
        if state.events.active:
            state.events.publish(events.ModelCalled(ask.run_id, model))
        probe = bool(self.cooldowns.table) and self.cooldowns.begin_call(model, ask.run_id)
        state.placement.send(Granted(ask.run_id, ask.attempt, ask.ticket, model, probe))
        return True

    def _deny(self, run: LiveRun, ask: AskModel, reason: Reason, text: str) -> bool:
        self._state.move(run, Status.RUNNING)
        self._state.placement.send(Denied(ask.run_id, ask.attempt, ask.ticket, text, reason))
        return True

    def _over_daily_budget(self, run: LiveRun) -> tuple[Reason, str] | None:
        if not self._has_daily:
            return None
        config, requester = self._state.policy.config, run.spec.requester
        daily = config.agent(session_keys.parse(config, requester)[1]).subagents.budget.usd_per_day
        if daily is None:
            return None
        if self._state.spend.of(requester) >= daily:
            return Reason.BUDGET, f"its requester spent today's ${daily:g} (budget.usdPerDay)"
        return None if run.tally.cost_is_whole else (Reason.BUDGET, run.tally.unmetered)

    def _wake_by(self, when: float) -> None:
        if self._waiters and (self._timer is None or when < self._timer.when):
            self._state.timers.cancel(self._timer)
            self._timer = self._state.timers.at(when, self._reconsider)

    def _reconsider(self) -> None:
        self._timer, now = None, trio.current_time()
        for run, waiter in list(self._waiters.items()):
            if self._answer(run, waiter.ask, waiter.deadline, now):
                del self._waiters[run]
        deadline = min((waiter.deadline for waiter in self._waiters.values()), default=math.inf)
        self._wake_by(min(deadline, self.cooldowns.next_lapse(now)))

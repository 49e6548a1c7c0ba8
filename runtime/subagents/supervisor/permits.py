"""Decides whether a run may make a model call, and to which model."""

import math
from copy import deepcopy
from functools import partial

import attrs
import trio

from subagents import events
from subagents.domain import groups
from subagents.domain.conclusion import waited_too_long
from subagents.domain.figures import duration, moment
from subagents.domain.lifecycle import Reason
from subagents.domain.runs import Kind
from subagents.domain.tenants import tenant_of
from subagents.domain.transcript import ModelReply, Note, Usage
from subagents.env import current_env
from subagents.errors import StoreError
from subagents.policy.cooldowns import Cooldowns, Gate, Hold, Obstacle
from subagents.policy.in_force import Policy
from subagents.policy.limits import limit_at_hand
from subagents.protocol.child_messages import (
    BRIEF_WAIT_SECONDS,
    Allowed,
    AskAgain,
    AskModel,
    CheckBudgets,
    Denied,
    Leave,
    ModelFailed,
    NearsLimit,
    Permit,
    RevokePermit,
)
from subagents.runloop import wall_time
from subagents.store.operations import Append, Opened, PauseAtLimit, StopGroup
from subagents.store.records import Lane
from subagents.store.store import Unavailable
from subagents.supervisor.budgets import Budget, Budgets
from subagents.supervisor.function_costs import FunctionCosts
from subagents.supervisor.lines import Lines
from subagents.supervisor.model_failures import Call, ModelFailures
from subagents.supervisor.registry import Registry
from subagents.supervisor.run import LiveRun
from subagents.supervisor.services import Services
from subagents.supervisor.timers import LOOK_AT_CLOCKS_SECONDS
from subagents.supervisor.writes import Writes

_Ask = AskModel | CheckBudgets
_WAITS_FOR_MONEY = "calls in flight, which may spend the rest of a budget"


@attrs.define
class _Waiter:
    """A run that has asked to call a model or to spend, and keeps its slot until it is answered."""

    ask: _Ask
    # The likely length of its next turn.
    turn_seconds: float
    since: float = attrs.Factory(trio.current_time)
    # Since when its wait has counted toward `maxWaitMinutes`, if it does now.
    counted_since: float | None = None


class ModelPermits:
    """Grants model calls within the budgets, the cooldowns and each provider's pace.

    `changed` is set whenever a call that was held back might now go ahead, or the reverse.
    """

    def __init__(
        self,
        policy: Policy,
        services: Services,
        registry: Registry,
        budgets: Budgets,
        writes: Writes,
        opened: Opened,
    ) -> None:
        self.cooldowns = Cooldowns({}, 1, paces_apart=policy.has_credentials_hook)
        self.lines = Lines(self.cooldowns)
        self.changed = False
        self._registry, self._env = registry, current_env()
        self._policy, self.budgets, self._writes = policy, budgets, writes
        self._store, self._watchers, self._send = services.store, services.watchers, services.send
        # The runs whose children hold a permit for their next call.
        self._ahead: dict[LiveRun, None] = {}
        self.function_costs = FunctionCosts(self.budgets)
        self._short_of_money: dict[LiveRun, _Waiter] = {}
        self._waiters: dict[LiveRun, _Waiter] = {}
        # The runs that passed a limit where they couldn't pause. If it recurs, they fail.
        self._overspent: set[LiveRun] = set()
        self.configure()
        self._failures = ModelFailures(policy, services, self.cooldowns, opened)
        self._calls = self._failures.calls

    def configure(self) -> None:
        """Take up the config that is in force."""
        config = self._policy.config
        full_speed = config.defaults.subagents.max_concurrent
        self.cooldowns.configure(config.providers, full_speed, trio.current_time())
        self.budgets.configure()
        self.revoke_all()

    def credential_of(self, requester: str) -> str:
        return self._policy.credential_of(tenant_of(requester))

    def first_model(self, requester: str, chain: tuple[str, ...]) -> str | Obstacle | None:
        """The model that a run would call if it started now. None if nothing could hold it back."""
        if self.cooldowns.is_clear or not chain:
            return None
        return self.cooldowns.choose(chain, self.credential_of(requester), trio.current_time())

    def down_since(self, lane: Lane) -> float | None:
        return self.cooldowns.down_since(lane.models, self.credential_of(lane.requester))

    def reserve(self, requester: str, model: str, holder: str) -> None:
        """Keep a place at a model for a run that is starting."""
        self.cooldowns.reserve(model, self.credential_of(requester), holder)

    def release_place(self, holder: str) -> None:
        self.changed |= self.cooldowns.release(holder)

    def ask(self, run: LiveRun, ask: _Ask) -> None:
        waiter = _Waiter(ask, run.count_turn(run.elapsed()) if run.spec.timeout else 0)
        may_queue = self.lines and type(ask) is AskModel
        must_queue = may_queue and not self.cooldowns.has_place(ask.run_id)
        self._ahead.pop(run, None)
        self.end_call(run)  # an interrupt may have cut its last call or wait short
        if must_queue:  # `reconsider` answers it, once those in line have had their turns
            self._waiters[run], self.changed = waiter, True
        else:
            self._decide(run, waiter)

    def take_turn(self, run: LiveRun, gate: Gate) -> bool:
        """Answer the run at the head of a line. False if that line's gate is shut after all."""
        waiter = self._waiters[run]
        assert isinstance(waiter.ask, AskModel)
        if models := self._models_for(run, waiter.ask):
            choice = self.cooldowns.choose(models, self._credential(run), trio.current_time())
            if waits_at(choice) == gate:
                return False
        self.lines.end_turn(gate, run)
        self._decide(run, waiter)
        return True

    def grant_ahead(self, run: LiveRun) -> bool:
        """Whether a child may make its next call without asking, unless that is revoked first.

        It may unless a timeout, a budget, a cooldown or a limit could apply to that call.
        """
        spec, tally = run.spec, run.progress.tally
        has_met_trouble = run.refusal or run.progress.failed_at or run.progress.models_left
        if spec.timeout or spec.kind is not Kind.AGENT or has_met_trouble:
            return False
        if spec.models != run.row.spec.models:  # a reload took one, which its child doesn't know
            return False
        if not self.cooldowns.is_clear or self.budgets.of(spec) or tally.over_budget(spec):
            return False
        if limit_at_hand(spec, tally, 0, 0, (0, None), (0, None)):
            return False
        self._ahead[run] = None
        return True

    def used_ahead(self, run: LiveRun, model: str) -> None:
        self._ahead.pop(run, None)
        self.end_call(run)
        self._begin_call(run, model)

    def revoke_all(self) -> None:
        """Have every child ask before its next call."""
        ahead, self._ahead = self._ahead, {}
        for run in ahead:
            self._send(RevokePermit(*run.address))

    def withdraw_wait(self, run: LiveRun) -> None:
        """If a paused or updated run is waiting for a call, tell its child to ask again."""
        if waiter := self._waiters.get(run) or self._short_of_money.get(run):
            self._stop_waiting(run)
            self._send(AskAgain(*waiter.ask.reply_to))

    def forgive_overspending(self, run: LiveRun) -> None:
        self._overspent.discard(run)

    def reconsider(self) -> None:
        """Answer the waiters that can be answered, and store the outages if they have changed."""
        for run, waiter in list(self._waiters.items()):
            self._decide(run, waiter)
        for run, waiter in list(self._short_of_money.items()):
            waiter.since = trio.current_time()
            self._decide(run, waiter)
        self._failures.save_outages()

    def next_deadline(self) -> float:
        """When `reconsider` could next have something to do."""
        now = trio.current_time()
        times = []
        if self._short_of_money:
            times.append(self.function_costs.next_lapse(now))
        for run, waiter in self._waiters.items():
            times += [waiter.since + BRIEF_WAIT_SECONDS, self._gives_up_at(run, waiter)]
        if self._waiters:  # a machine that has slept is noticed only when a timer fires
            times.append(now + self._env.real_seconds(LOOK_AT_CLOCKS_SECONDS))
        return min([self.cooldowns.next_change(), *(time for time in times if time > now)])

    def release(self, run: LiveRun) -> None:
        """Release a run's permit, its reservations and its place in any line."""
        self._ahead.pop(run, None)
        self.function_costs.release(run)
        if not run.has_child:
            self._overspent.discard(run)
        self.end_call(run)

    def end_call(self, run: LiveRun) -> None:
        """Let go of a run's call, its wait, or the place that was kept for it."""
        self._calls.pop(run, None)
        if self._waiters or self._short_of_money:
            self._stop_waiting(run)
        frees_money = self.budgets.release(run.spec.run_id)
        if self._short_of_money and (frees_money or run.spec.is_function):
            self.changed = True
        self.changed |= self.cooldowns.release(run.spec.run_id)

    def probe_answered(self, run: LiveRun) -> None:
        if call := self._calls.get(run):
            self.cooldowns.answered(call.model, self._credential(run), run.spec.run_id)
            self.changed = True

    def succeeded(self, run: LiveRun, reply: ModelReply) -> None:
        self.budgets.learn(run.spec.run_id, reply)
        self._failures.succeeded(run)
        self.changed |= bool(self.cooldowns.table)
        self.end_call(run)

    def failed(self, run: LiveRun, failure: ModelFailed) -> None:
        self._watchers.publish(
            events.ModelFailed(failure.run_id, failure.model, failure.kind, failure.error)
        )
        if self._failures.failed(run, failure):
            self.changed = True
            self.revoke_all()
        self.release(run)

    def _credential(self, run: LiveRun) -> str:
        return self._policy.credential_of(run.spec.tenant)

    def _decide(self, run: LiveRun, waiter: _Waiter) -> None:
        ask, budgets = waiter.ask, self.budgets.of(run.spec)
        can_pause = isinstance(ask, AskModel) or ask.can_pause
        self._short_of_money.pop(run, None)
        if can_pause and (run.is_told_to_pause or self._registry.paused_with(run.spec)):
            self._stop_waiting(run)
            self._send(AskAgain(*ask.reply_to))
            return
        pauses = run.spec.on_limit == "pause"
        if refusal := run.refusal or self._over_any_budget(run, budgets):
            self._stop_waiting(run)
            if pauses and not run.refusal and self._pause_at_limit(run, ask, budgets, can_pause):
                return
            self._send(Denied(*ask.reply_to, refusal[1], refusal[0]))
            first = budgets[0] if budgets and not pauses else None
            if first and first.account.kind == "group" and first.is_spent:
                # The members that have yet to start end with it.
                self._store.submit(StopGroup(first.account.name, groups.over_budget(first.limit)))
        elif isinstance(ask, AskModel):
            self._choose_model(run, waiter, ask, budgets)
        else:
            self._allow_spending(run, waiter, budgets)

    def _allow_spending(self, run: LiveRun, waiter: _Waiter, budgets: list[Budget]) -> None:
        if run.spec.is_function and not self.function_costs.reserve(run, budgets):
            self.changed |= run.waits_for != _WAITS_FOR_MONEY  # so that a lapse gets a timer
            self._wait_for_money(run, waiter)
            return
        if run.waits_for == _WAITS_FOR_MONEY:
            self._show_wait(run, None)
        self._tell_of_limit(run, waiter)
        self._send(Allowed(*waiter.ask.reply_to))

    def _choose_model(
        self, run: LiveRun, waiter: _Waiter, ask: AskModel, budgets: list[Budget]
    ) -> None:
        if not (models := self._models_for(run, ask)):
            self._stop_waiting(run)
            why = "the config no longer lets it use that model"
            self._send(Denied(*ask.reply_to, why))
            return
        choice = self.cooldowns.choose(models, self._credential(run), trio.current_time())
        if isinstance(choice, str):
            self._stop_waiting(run)
            if not budgets:
                self._grant(run, waiter, choice)
            elif self.budgets.reserve(ask.run_id, budgets, choice, ask.input_tokens):
                self._grant(run, waiter, choice)
                self._store_open_call(run, choice, Usage(ask.input_tokens))
            else:
                self._wait_for_money(run, waiter)
        else:
            self._hold_back(run, waiter, ask, models, choice)

    def _pause_at_limit(
        self, run: LiveRun, ask: _Ask, budgets: list[Budget], can_pause: bool
    ) -> bool:
        """False if the run must fail after all. A budget that members share pauses their group."""
        spec, own = run.spec, run.progress.tally.spent_budget(run.spec)
        why = own[1] if own else next((each.refusal for each in budgets if each.is_spent), None)
        if why is None or (run in self._overspent and not can_pause):
            return False
        if can_pause:
            self._overspent.discard(run)
        else:
            self._overspent.add(run)
        pause = PauseAtLimit(spec.run_id, spec.revision, why)
        if not own and (group := self._registry.groups.get(spec.group or "")):
            pause = PauseAtLimit(group.group_id, group.revision, why.replace("its group ", "it "))
        self._store.submit(pause, partial(self._paused_at_limit, ask, why))
        return True

    def _paused_at_limit(self, ask: _Ask, why: str, failure: StoreError | None) -> None:
        if not isinstance(failure, Unavailable):
            self._send(
                Denied(*ask.reply_to, why, Reason.BUDGET) if failure else AskAgain(*ask.reply_to)
            )

    def _hold_back(
        self,
        run: LiveRun,
        waiter: _Waiter,
        ask: AskModel,
        models: tuple[str, ...],
        choice: Obstacle,
    ) -> None:
        """Have a run that can call no model now give up, leave its slot, or wait in line."""
        now = trio.current_time()
        run.progress.paced = choice.hold is Hold.PACED
        if run.progress.paced:
            _stop_counting(run, waiter)
        elif waiter.counted_since is None:
            waiter.counted_since = now
        gives_up_at, leaves_at = self._gives_up_at(run, waiter), waiter.since + BRIEF_WAIT_SECONDS
        is_brief = now < leaves_at and (choice.until or now) <= leaves_at
        if choice.hold is Hold.REFUSED or gives_up_at <= now or gives_up_at < (choice.until or now):
            self._stop_waiting(run)
            why = explain(choice)
            if choice.hold is Hold.COOLING:
                why = waited_too_long(why, self._policy.max_wait(run.spec.agent_id)).error or why
            self._send(Denied(*ask.reply_to, why))
        elif ask.can_leave and not is_brief:
            self._stop_waiting(run)
            # Queue it under only these models, or one that it can't use would start it at once.
            has_whole_chain = set(models) == set(run.spec.models)
            run.progress.models_left = run.spec.models if has_whole_chain else models
            run.progress.detail = None if has_whole_chain else f"its turn at {', '.join(models)}"
            self._send(Leave(*ask.reply_to))
        else:
            self.changed = self.changed or run not in self._waiters
            self._waiters[run] = waiter
            self.lines.leave(run, but_for=choice.gate)
            self.lines.join(choice.gate, run)
            if not is_brief:
                self._show_wait(run, describe_wait(choice))

    def _models_for(self, run: LiveRun, ask: AskModel) -> tuple[str, ...]:
        """A child may ask for a summary's model, or for one that a reload has taken away."""
        spec, allowed, left = run.spec, ask.models, run.progress.models_left
        if allowed != spec.models:
            catalog = self._policy.models(spec.agent_id, spec.tenant)
            allowed = tuple(m for m in allowed if m in spec.models or not catalog.problem(m))
        return (left and tuple(model for model in allowed if model in left)) or allowed

    def _gives_up_at(self, run: LiveRun, waiter: _Waiter) -> float:
        if waiter.counted_since is None:
            return math.inf
        return waiter.counted_since + self._policy.max_wait(run.spec.agent_id) - run.progress.waited

    def _stop_waiting(self, run: LiveRun) -> None:
        self._short_of_money.pop(run, None)
        if waiter := self._waiters.pop(run, None):
            _stop_counting(run, waiter)
            self.lines.leave(run)

    def _grant(self, run: LiveRun, waiter: _Waiter, model: str) -> None:
        self._tell_of_limit(run, waiter)
        self._begin_call(run, model)
        self._send(Permit(*waiter.ask.reply_to, model, run.probed, run.progress.retries))

    def _tell_of_limit(self, run: LiveRun, waiter: _Waiter) -> None:
        """Warn of a near limit. This waits for the permit, as a reload may yet raise the limit."""
        tally, allowances = run.progress.tally, self.budgets.allowances(run.spec)
        if limit := limit_at_hand(run.spec, tally, run.elapsed(), waiter.turn_seconds, *allowances):
            self._send(NearsLimit(*run.address, limit.value))

    def _begin_call(self, run: LiveRun, model: str) -> None:
        chain, credential = run.spec.models, self._credential(run)
        previous = run.model or chain[0]
        if model in chain:  # a summary may be asked of another model
            run.model = model
        if (
            model != previous
            and {model, previous} <= set(chain)
            and chain.index(model) > chain.index(previous)
        ):
            cooldown = self.cooldowns.blocking(previous, credential, trio.current_time())
            why = f"is cooling ({cooldown.kind})" if cooldown else "failed"
            self._writes.append(run, Note(f"Fell back to {model}, as {previous} {why}"))
            self._watchers.publish(
                events.FellBack(run.spec.run_id, previous, model, f"{previous} {why}")
            )
        self._show_wait(run, None)
        if self._watchers.active:
            self._watchers.publish(events.ModelCalled(run.spec.run_id, model))
        self._calls[run] = Call(model, credential, self._env.wall_time())
        run.probed = False
        if not self.cooldowns.is_clear:
            now = trio.current_time()
            run.probed = self.cooldowns.begin_call(model, credential, run.spec.run_id, now)
            self.changed = True

    def _over_any_budget(self, run: LiveRun, budgets: list[Budget]) -> tuple[Reason, str] | None:
        tally = run.progress.tally
        if refusal := tally.over_budget(run.spec):
            return refusal
        if spent := next((budget for budget in budgets if budget.is_spent), None):
            return Reason.BUDGET, spent.refusal
        if budgets and not tally.cost_is_whole:
            return Reason.BUDGET, tally.unmetered
        return None

    def _store_open_call(self, run: LiveRun, model: str, usage: Usage) -> None:
        """Leave a bill for the call's input, in case the host or the worker dies during it."""
        if cost := self._policy.price(model, usage):
            text = f"A call to {model} never ended, so its usage is an estimate"
            run.progress.open_call = Note(text, usage, cost, model)
            self._writes.submit(run, Append(run.steps(), progress=deepcopy(run.progress)))

    def _wait_for_money(self, run: LiveRun, waiter: _Waiter) -> None:
        """It keeps its slot: the calls ahead of it will soon leave room, or spend the budget."""
        self._short_of_money[run] = waiter
        self._show_wait(run, _WAITS_FOR_MONEY)

    def _show_wait(self, run: LiveRun, waits_for: str | None) -> None:
        if run.waits_for != waits_for:
            run.waits_for = waits_for
            self._watchers.publish(events.StateChanged(run.spec.run_id, run.info()))


def _stop_counting(run: LiveRun, waiter: _Waiter) -> None:
    if waiter.counted_since is not None:
        seconds = trio.current_time() - waiter.counted_since
        run.progress.waited += seconds
        run.progress.idle += seconds
        waiter.counted_since = None


def waits_at(choice: str | Obstacle | None) -> Gate | None:
    """The gate to wait at, if any. A refused key has none: its run starts, and fails."""
    return choice.gate if isinstance(choice, Obstacle) and choice.hold is not Hold.REFUSED else None


def explain(obstacle: Obstacle) -> str:
    """Why a run gives up on a chain."""
    now = trio.current_time()
    return "; ".join(
        f"{model} is cooling for {duration(max(0, c.until - now))} ({c.kind}): {c.error}"
        for model, c in obstacle.cooldowns.items()
    )


def describe_wait(obstacle: Obstacle) -> str:
    """What a run waits for, and until when."""
    if obstacle.hold is Hold.PACED:
        return "its turn at a model"
    models = ", ".join(f"{model} ({c.kind})" for model, c in obstacle.cooldowns.items())
    if obstacle.until is None:
        return f"cooling down: {models}; being probed"
    until = wall_time() + obstacle.until - trio.current_time()
    return f"cooling down: {models}; next try at {moment(round(until))}"

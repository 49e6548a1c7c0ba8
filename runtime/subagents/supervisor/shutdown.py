"""The two ways to stop: waiting until no run can go further, and suspending every run."""

import math

import trio

from subagents.domain.runs import Kind
from subagents.domain.views import Waits
from subagents.errors import StoreError
from subagents.policy.in_force import Policy
from subagents.protocol.child_messages import GRACE_SECONDS, CatchUp
from subagents.store import operations as op
from subagents.store.store import Query
from subagents.supervisor.deadlines import Deadlines
from subagents.supervisor.intake import Intake
from subagents.supervisor.mailbox import Asked
from subagents.supervisor.registry import Registry
from subagents.supervisor.run import LiveRun
from subagents.supervisor.runs import Runs
from subagents.supervisor.scheduler import Scheduler
from subagents.supervisor.services import Services
from subagents.supervisor.timers import GraceOver, Timers

# By default, a suspension leaves this much of `GRACE_SECONDS` for stopping the last tool calls.
_STOP_SECONDS = 1
_NOBODY_LEFT = "the host is stopping, and has no state directory to keep the question in"


class Shutdown:
    def __init__(
        self,
        policy: Policy,
        services: Services,
        registry: Registry,
        deadlines: Deadlines,
        scheduler: Scheduler,
        runs: Runs,
        intake: Intake,
        timers: Timers,
    ) -> None:
        self._timers, self._grace_ends_at, self._seconds_to_stop = timers, math.inf, GRACE_SECONDS
        self._policy, self._store, self._registry = policy, services.store, registry
        self._services = services
        self._deadlines, self._scheduler = deadlines, scheduler
        self._runs, self._intake = runs, intake
        # How many closing runs are left for the next owner.
        self.left_closing = 0
        self._drains: list[Asked] = []
        self._suspensions: list[Asked] = []

    def drain(self, asked: Asked, deny_questions: bool) -> None:
        """Answer once nothing can move without a person, with whether a question is open."""

        def go_on(failure: StoreError | None) -> None:
            if failure:  # asking again at once would spin for as long as the store fails
                asked.answer(failure)
            else:
                self._drains.append(asked)

        if deny_questions and not self._runs.is_suspended:
            self._store.submit(op.DenyQuestions(_NOBODY_LEFT), go_on)
        else:
            self._drains.append(asked)

    def suspend(self, asked: Asked, grace: float | None) -> None:
        """Answer once every run has stopped and been stored, ready to resume."""
        self._suspensions.append(asked)
        self._runs.is_suspended = True
        seconds = GRACE_SECONDS - _STOP_SECONDS if grace is None else grace
        if (ends_at := trio.current_time() + seconds) < self._grace_ends_at:
            self._grace_ends_at = ends_at
            self._seconds_to_stop = _STOP_SECONDS if grace is None else GRACE_SECONDS
            self._timers.set(GraceOver(), ends_at)
        for run in self._runs.live.values():
            # A lead's calls mostly wait for children, which are stopping.
            is_working = not run.is_idle and run.spec.kind is not Kind.LEAD
            if is_working and (run.progress.tally.open_calls if grace is None else grace):
                self._runs.tell_of_pause(run)
            else:
                self._runs.stop(run)

    def end_grace(self) -> None:
        for run in self._runs.live.values():
            self._runs.stop(run, seconds=self._seconds_to_stop)

    def answer_if_done(self) -> None:
        if self._runs.is_suspended and self._has_stopped():
            while self._suspensions:
                self._confirm(self._suspensions.pop())
            while self._drains:
                self._drains.pop().answer(None)
        elif self._drains and not self._runs.is_suspended and self._is_at_rest():
            while self._drains:
                self._look_for_questions(self._drains.pop())

    def _has_stopped(self) -> bool:
        is_starting = self._scheduler.is_claiming or self._intake.is_committing
        return not (is_starting or any(run.has_child for run in self._runs.live.values()))

    def _is_at_rest(self) -> bool:
        is_closing = self._registry.closing > self.left_closing
        if is_closing or self._intake.is_busy or self._deadlines.is_busy:
            return False
        can_start = not self._policy.is_offline and self._scheduler.can_start_more
        are_stuck = not can_start and all(map(self._is_stuck, self._runs.live.values()))
        return are_stuck and not self._ask_to_catch_up()

    def _is_stuck(self, run: LiveRun) -> bool:
        """A run that was just resumed, told something or stopped still looks idle."""
        is_resuming = run.waits_out_pause and not self._runs.pause_of(run)
        return run.is_idle and not (is_resuming or run.is_catching_up or run.is_stopping)

    def _ask_to_catch_up(self) -> bool:
        """Only a child knows if an answer or a steer wakes it. Gives whether any was asked."""
        live = self._runs.live.values()
        told = [run for run in live if run.has_news and run.spec.kind is not Kind.LEAD]
        for run in told:
            run.has_news, run.is_catching_up = False, True
            self._services.send(CatchUp(*run.address))
        return bool(told)

    def _confirm(self, asked: Asked) -> None:
        """Answer after one more write, whose success shows that all earlier ones have committed."""

        def answer(failure: StoreError | None) -> None:
            problem = f"the runs stopped, but aren't recorded yet: {failure}"
            asked.answer(failure and StoreError(problem))

        self._store.submit(op.MarkSeen(is_up=not self._policy.is_offline), answer)

    def _look_for_questions(self, asked: Asked) -> None:
        """The read comes after every write so far, any of which may wake a run."""

        def answer(waits: Waits | StoreError) -> None:
            if self._is_at_rest():
                asked.answer(isinstance(waits, Waits) and waits.next_expiry is not None)
            else:
                self._drains.append(asked)

        self._store.submit(Query(lambda reader: reader.waits()), answer)

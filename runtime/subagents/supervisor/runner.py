"""A run's life, from the queue to its outcome: starting, steering and stopping its child."""

import logging
from functools import partial

import trio
from msgspec.structs import replace

from subagents.domain.announce import announce_of, is_announced
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.runs import TIMED_OUT, Ending
from subagents.domain.transcript import Note
from subagents.errors import Forbidden, StoreError
from subagents.future import Slot
from subagents.policy.admission import checked_text
from subagents.protocol.child_messages import Exited, Start, Steered, Stop
from subagents.protocol.requests import Steer
from subagents.runloop import wall_time
from subagents.store import moves, queries
from subagents.store.writer import Need
from subagents.supervisor.announcer import Announcer
from subagents.supervisor.errands import Errands
from subagents.supervisor.gate import Gate
from subagents.supervisor.janitor import Janitor
from subagents.supervisor.registry import LiveRun, PendingSteer
from subagents.supervisor.scheduler import MAX_CRASHES, Scheduler
from subagents.supervisor.state import State

GRACE_SECONDS = 5

_KILLED = Ending(Status.KILLED)

log = logging.getLogger("subagents.runs")


def interrupted(why: str) -> Ending:
    return Ending(Status.FAILURE, Reason.INTERRUPTED, why)


class Runner:
    def __init__(self, state: State, announcer: Announcer) -> None:
        self.gate = Gate(state)
        self.errands = Errands(state)
        self.janitor = Janitor(state)
        self.scheduler = Scheduler(state, self._launch)
        self._state = state
        self._announcer = announcer

    def steer(self, request: Steer, reply: Slot[bool]) -> None:
        run = self._state.registry.runs.get(request.run_id)
        if run is None or run.ending:
            reply.fill(False)
            return
        limits = self._state.policy.config.agent(run.spec.agent_id).subagents
        text = checked_text("message", request.text, limits.max_steer_bytes, "maxSteerBytes")
        if len(run.steers) >= limits.max_pending_steers:
            raise Forbidden(
                f"{len(run.steers)} steers are still waiting to be applied, which is the limit "
                "(subagents.maxPendingSteers)"
            )
        number = self._state.registry.next_number()
        steer = run.steers[number] = PendingSteer(text, request.interrupt, committed=False)

        def committed(result: StoreError | None) -> None:
            if result:
                del run.steers[number]
            else:
                steer.committed = True
                if run.attached and not run.ending:
                    self._state.placement.send(_steered(run, number, steer))
            reply.fill(result or True)

        self._state.store.submit(Need.OFFER, committed, moves.add_steer, run.place, number, text)

    def kill(self, run_id: str, reply: Slot[bool]) -> None:
        if (run := self._state.registry.runs.get(run_id)) is None:
            reply.fill(False)
            return
        overdue = run.attached and 0 < run.spec.timeout <= run.elapsed(trio.current_time())
        run.killers += ((reply, not (run.ending or overdue)),)
        self.end(run, TIMED_OUT if overdue else _KILLED)

    def end(self, run: LiveRun, ending: Ending) -> None:
        """End a run, unless something else already has."""
        if run.ending is None:
            run.ending = ending
            self._stop(run)

    def suspend(self) -> None:
        for run in list(self.scheduler.running):
            if run.ending is None:
                self._stop(run)

    def exited(self, run: LiveRun, message: Exited) -> None:
        self._detach(run)
        ending = message.ending
        if ending and ending.status is Status.SUCCESS and run.steers and not run.ending:
            # The steer crossed the final reply on its way, and the run owes it a turn.
            if self._state.suspended:
                self._requeue(run)
            else:
                self._launch(run)
        elif ending := run.ending or ending:
            self._conclude(run, replace(ending, partial=message.partial))
        else:
            self._requeue(run)

    def lost(self, run: LiveRun) -> None:
        self._detach(run)
        run.crashes += 1
        if run.ending or run.crashes >= MAX_CRASHES:
            why = f"its worker was lost {run.crashes} times without progress"
            self._conclude(run, run.ending or interrupted(why))
        else:
            self._state.record(run, Note("Resumed after its worker was lost"))
            self._requeue(run)

    def progressed(self, run: LiveRun) -> None:
        run.crashes = 0
        self._state.store.submit(Need.INSIST, None, moves.clear_crashes, run.place)
        self.scheduler.acquit(run)

    def _launch(self, run: LiveRun) -> None:
        run.attempt += 1
        self._state.move(run, Status.RUNNING)
        store, opening, run.opening = self._state.store, run.opening, None
        if opening:
            store.submit(Need.INSIST, None, moves.begin, run.place, run.attempt)
            self._start(run, run.attempt, queries.Session((opening,), (), intact=True))
        else:
            start = partial(self._start, run, run.attempt)
            store.submit(Need.INSIST, start, moves.begin_from_history, run.place, run.attempt)

    def _start(self, run: LiveRun, attempt: int, session: queries.Session | StoreError) -> None:
        stale = attempt != run.attempt or run.status is not Status.RUNNING or run.ending
        if stale or isinstance(session, StoreError):
            return
        if not session.intact:
            self.end(run, interrupted(queries.CORRUPT))
            return
        state, spec = self._state, run.spec
        run.attached = True
        run.started_at = run.active_at = trio.current_time()
        seconds_left = max(0, spec.timeout - run.earlier_seconds) if spec.timeout else None
        if seconds_left is not None:
            overdue = partial(self._abandon, run, TIMED_OUT)
            run.watchdog = state.timers.after(seconds_left + GRACE_SECONDS, overdue)
        steers = tuple([_steered(run, n, s) for n, s in run.steers.items() if s.committed])
        asks = state.host.approve is not None
        history, files = session.history, session.files
        state.placement.send(
            Start(spec.run_id, attempt, spec, history, steers, files, seconds_left, asks)
        )

    def _stop(self, run: LiveRun) -> None:
        """Cancel the child, and give it the grace period to say that it has gone."""
        if not run.attached:
            self._abandon(run, None)
            return
        state = self._state
        state.placement.send(Stop(run.spec.run_id, run.attempt))
        if run.watchdog is None or run.watchdog.when > trio.current_time() + GRACE_SECONDS:
            state.timers.cancel(run.watchdog)
            run.watchdog = state.timers.after(GRACE_SECONDS, partial(self._abandon, run, None))

    def _abandon(self, run: LiveRun, otherwise: Ending | None) -> None:
        """Go on without the child, if there is one. Whatever it sends later is dropped."""
        resisted = run.attached
        self._detach(run)
        if (ending := run.ending or otherwise) is None:
            self._requeue(run)
        elif resisted:
            error = f"a tool or model call had not stopped {GRACE_SECONDS}s later"
            log.warning("run %s: %s", run.spec.run_id, error)
            self._state.placement.send(Stop(run.spec.run_id, run.attempt))
            self._conclude(run, replace(ending, error=error))
        else:
            self._conclude(run, ending)

    def _detach(self, run: LiveRun) -> None:
        run.earlier_seconds = run.elapsed(trio.current_time())
        self._state.timers.cancel(run.watchdog)
        run.attached, run.started_at, run.watchdog = False, None, None
        self.gate.forget(run)
        self.errands.cancel(run)

    def _requeue(self, run: LiveRun) -> None:
        self._state.move(run, Status.QUEUED)
        self._state.store.submit(
            Need.INSIST, None, moves.requeue, run.place, run.earlier_seconds, run.crashes
        )
        self.scheduler.remove(run)
        self.scheduler.add(run, first=True)

    def _conclude(self, run: LiveRun, ending: Ending) -> None:
        run.ending, spec, now = ending, run.spec, wall_time()
        unapplied = [steer.text for steer in run.steers.values()]
        outcome = run.tally.conclude(spec, ending, run.earlier_seconds, unapplied)
        announced = is_announced(spec, ending.status, run.tally.reply)
        announce = announce_of(spec, outcome) if announced else None
        end = moves.Finish(outcome, announce, now, *self.janitor.plan(spec, ending.status, now))
        then = partial(self._concluded, run, end)
        self._state.store.submit(
            Need.INSIST, then, moves.finish, run.place, run.attempt, end, bool(unapplied)
        )
        self.scheduler.remove(run)

    def _concluded(self, run: LiveRun, end: moves.Finish, failure: StoreError | None) -> None:
        killers, run.killers = run.killers, ()
        for reply, was_the_cause in killers:
            unrecorded = failure and StoreError(
                f"the run stopped, but isn't recorded yet: {failure}"
            )
            reply.fill(unrecorded or was_the_cause)
        if failure:
            return
        state = self._state
        del state.registry.runs[run.spec.run_id]
        state.registry.count_out(run.spec.requester)
        state.move(run, end.outcome.status)
        log.info("run %s ended: %s", run.spec.run_id, end.outcome.status)
        run.outcome.fill(end.outcome)
        if end.announce:
            self._announcer.committed(end.announce)


def _steered(run: LiveRun, number: int, steer: PendingSteer) -> Steered:
    return Steered(run.spec.run_id, run.attempt, number, steer.text, steer.interrupt)

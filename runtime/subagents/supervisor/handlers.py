"""The one match that takes each message to its handler.

A handler never waits. It changes the supervisor's state, and calls `store.submit`, `services.send`
and `timers.set`. What those lead to comes back as another message.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import assert_never

import trio
from msgspec.structs import replace

from subagents import events
from subagents.config.settings import Config
from subagents.domain.groups import describe_after
from subagents.domain.lifecycle import CLOSING, ENDED, QUEUED, RUNNING, Status
from subagents.domain.runs import KILLED, Kind, RunInfo, RunSpec
from subagents.errors import StoreError, SubagentsError, SupervisorClosed
from subagents.policy.in_force import Policy
from subagents.protocol import child_messages as child
from subagents.protocol import requests
from subagents.store import changes
from subagents.store import operations as op
from subagents.store.records import Lane, RunRow
from subagents.store.store import Committed, Query, Unavailable
from subagents.supervisor import timers
from subagents.supervisor.budgets import Budgets
from subagents.supervisor.controls import Controls
from subagents.supervisor.deadlines import Deadlines
from subagents.supervisor.host import HostCalls
from subagents.supervisor.intake import Intake
from subagents.supervisor.load import measure
from subagents.supervisor.mailbox import Asked, HostAnswered, LeaseChanged, Mail, ThreadOpened
from subagents.supervisor.permits import ModelPermits
from subagents.supervisor.receipts import answer_repeat, note_kill, with_receipt
from subagents.supervisor.registry import Registry
from subagents.supervisor.retention import Retention
from subagents.supervisor.run import LiveRun
from subagents.supervisor.runs import Runs
from subagents.supervisor.scheduler import Scheduler
from subagents.supervisor.services import Services
from subagents.supervisor.shutdown import Shutdown
from subagents.supervisor.steps import Steps
from subagents.supervisor.writes import Writes

_SERVED_WHILE_SUSPENDED = (
    requests.Describe,
    requests.Measure,
    requests.Drain,
    requests.Suspend,
    requests.StoreRequest,
)

log = logging.getLogger("subagents.runs")


class Handlers:
    """All of the supervisor's state, in parts. Each part uses only those made before it."""

    def __init__(
        self,
        policy: Policy,
        services: Services,
        opened: op.Opened,
        nursery: trio.Nursery,
        post: Callable[[Mail], None],
    ) -> None:
        self._policy, self._services, self._nursery = policy, services, nursery
        self._post = post
        store, host_calls = services.store, HostCalls(policy, services.host, nursery, post)
        self._timers = clock = timers.Timers(post)
        self.registry = registry = Registry(opened)
        budgets = Budgets(policy, registry)
        writes = Writes(store, budgets, lambda run, failure: runs.write_failed(run, failure))
        self._permits = permits = ModelPermits(policy, services, registry, budgets, writes, opened)
        self._deadlines = Deadlines(policy, store, registry, permits, clock)
        self._scheduler = scheduler = Scheduler(
            policy, store, registry, permits, clock, self._resume
        )
        runs = Runs(policy, services, registry, writes, permits, scheduler, clock, host_calls)
        self._runs = runs
        self._steps = Steps(policy, services, writes, permits, scheduler, runs, host_calls)
        self._intake = Intake(
            policy,
            services,
            registry,
            budgets,
            scheduler,
            runs,
            host_calls,
            opened.last_number,
            post,
        )
        self._shutdown = Shutdown(
            policy, services, registry, self._deadlines, scheduler, runs, self._intake, clock
        )
        self._controls = Controls(
            policy, services, registry, permits, scheduler, runs, self._intake
        )
        self._retention = Retention(store, policy)
        services.watchers.live = runs.live
        permits.changed = True
        nursery.start_soon(clock.serve)
        if not policy.is_offline:
            nursery.start_soon(self._retention.serve)
            nursery.start_soon(services.outbox.serve)

    def handle(self, some_mail: Iterable[Mail]) -> None:
        now = trio.current_time()
        for mail in some_mail:
            match mail:
                case Committed():
                    for change in mail.changes:
                        self.registry.apply(change)
                        self._on_change(change)
                    if mail.then:
                        mail.then(mail.result)
                case child.Addressed():
                    if run := self._run_of_attempt(mail.run_id, mail.attempt):
                        run.active_at = now
                        self._on_child(run, mail)
                case Asked(sending=sending) if sending and sending.is_repeat:
                    answer_repeat(self._services, mail, self._post)
                case Asked():
                    try:
                        self._on_request(mail)
                    except SubagentsError as refusal:  # raised before anything was changed
                        mail.answer(refusal)
                case HostAnswered(response):
                    if run := self._run_of_attempt(response.run_id, response.attempt):
                        self._steps.host_answered(run, response)
                case ThreadOpened():
                    self._intake.thread_opened(mail)
                case LeaseChanged(is_held):
                    self._runs.lease_is_in_doubt = not is_held
                    if not is_held:
                        self._runs.stop_for_handover()
                case timers.Timer():
                    self._on_timer(mail)
                case _:
                    assert_never(mail)
        self._make_progress()

    def _make_progress(self) -> None:
        """After each batch of mail: act on deadlines, answer waiting calls, and fill slots."""
        permits, scheduler = self._permits, self._scheduler
        if not (self._runs.is_suspended or self._policy.is_offline):
            scheduler.is_stopped = self._runs.lease_is_in_doubt
            self._deadlines.act()
            if permits.lines:
                scheduler.serve_lines()  # a slot may be free
            while permits.changed:
                permits.changed = False
                scheduler.serve_lines()
                permits.reconsider()
                self._deadlines.reconsider()
                self._deadlines.act()
                when = min(permits.next_deadline(), scheduler.next_deadline())
                self._timers.set(timers.Reconsider(), when if when < math.inf else None)
            scheduler.fill()
        self._intake.admit_some()
        self._shutdown.answer_if_done()

    def _on_request(self, asked: Asked) -> None:
        request, runs = asked.request, self._runs
        if runs.is_suspended and not isinstance(request, _SERVED_WHILE_SUSPENDED):
            raise SupervisorClosed("the supervisor is suspended")
        match request:
            case requests.Spawn() | requests.SpawnGroup():
                self._intake.spawn(asked, request)
            case requests.Continue():
                self._intake.continue_session(asked, request)
            case requests.Lead():
                self._intake.lead(asked, request)
            case requests.Steer(spec, text, interrupt):
                self._intake.steers.steer(spec, text, interrupt, asked.answer, asked)
            case requests.Settle():
                self._intake.steers.settle(asked, request)
            case requests.Kill(run_id, ending):
                if not ((run := runs.live.get(run_id)) and run.ending):
                    note_kill(self._services, asked, run_id)
                runs.kill(run_id, ending, asked.answer)
            case requests.KillGroup(group_id):
                stop = with_receipt(asked, op.StopGroup(group_id, KILLED))
                self._services.store.submit(stop, asked.answer)
            case requests.Pause() | requests.PauseScope() | requests.Update():
                self._controls.submit(asked, request)
            case requests.StoreRequest(run_id):
                if run := runs.live.get(run_id):
                    self._steps.store_request(run)
                self._services.store.submit(Query(lambda _: None), asked.answer)
            case requests.Describe(specs):
                asked.answer([self._describe(spec) for spec in specs])
            case requests.Measure(tenant):
                asked.answer(measure(tenant, runs, self.registry, self._permits.cooldowns))
            case requests.Reload(config):
                self._reload(config)
                asked.answer(None)
            case requests.MarkErasing():
                self._mark_erasing(request)
                asked.answer(None)
            case requests.Drain(deny_questions):
                self._shutdown.drain(asked, deny_questions)
            case requests.Suspend(grace):
                self._shutdown.suspend(asked, grace)
            case _:
                assert_never(request)

    def _on_child(self, run: LiveRun, message: child.FromChild) -> None:
        steps = self._steps
        match message:
            case child.Step():
                steps.record(run, message)
            case child.PermitUsed():
                steps.begin_turn(run)
                self._permits.used_ahead(run, message.model)
            case child.Requesting():
                steps.requesting(run, message)
            case child.AskModel():
                steps.begin_turn(run)
                self._permits.ask(run, message)
            case child.Exited():
                steps.count_and_publish(run, message.entries)
                self._runs.exited(run, message)
            case child.Delta():
                text = events.TextDelta(message.run_id, message.text)
                self._services.watchers.publish(text, message.is_repeat)
            case child.CheckBudgets():
                self._permits.ask(run, message)
            case child.KeepResult():
                steps.keep_result(run, message)
            case child.FetchKeptResults():
                steps.fetch_kept_results(run, message)
            case child.FetchPart():
                steps.fetch_part(run, message)
            case child.ModelFailed():
                steps.model_failed(run, message)
            case child.ReleasePermit():
                self._permits.end_call(run)
            case child.AskVerifier():
                steps.call_verifier(run, message)
            case child.ProbeAnswered():
                self._permits.probe_answered(run)
            case child.AskHook() | child.AskKey() | child.CallSessionTool() | child.CheckOutput():
                steps.call_host(run, message)
            case child.OpenQuestion():
                steps.open_question(run, message)
            case child.Idle():
                steps.idle(run, message)
            case child.CaughtUp():
                run.is_catching_up = False
            case child.Lost():
                self._runs.lost(run)
            case _:
                assert_never(message)

    def _on_change(self, change: changes.Change) -> None:
        """React to a committed change, which the registry has already applied."""
        services = self._services
        match change:
            case changes.Moved(before, after):
                self._on_moved(before, after)
            case changes.Ended():
                self._on_ended(change)
            case changes.Announced(announce):
                services.outbox.deliver(announce)
            case changes.Withdrawn(ids):
                services.outbox.withdraw(ids)
            case changes.Closing(spec) if (
                self._policy.leaves_absent_worktrees and not self._services.worktrees.is_here(spec)
            ):
                self._shutdown.left_closing += 1
            case changes.Closing():
                self._nursery.start_soon(self._close_worktree, change)
            case changes.SteerStored() | changes.AnswerStored():
                self._intake.steers.pass_on(change)
            case changes.DeadlineSet(due_at):
                self._deadlines.expect(due_at)
            case changes.GroupOpened(_, lanes):
                self._on_lanes_changed(lanes)
            case changes.GroupReleased(group_id):
                self._on_lanes_changed(self.registry.lanes_of_group(group_id))
            case changes.GroupStopped():
                self._on_group_stopped(change)
            case changes.LaneEmptied(lane):
                self._on_lanes_changed([lane])
            case (
                changes.GroupUpdated()
                | changes.Updated()
                | changes.PauseChanged()
                | changes.ScopePaused()
            ):
                self._controls.on_change(change)
            case changes.Charged() | changes.SpendErased():
                pass
            case _:
                assert_never(change)

    def _on_moved(self, before: RunRow | None, after: RunRow) -> None:
        spec, watchers = after.spec, self._services.watchers
        if before and before.state == RUNNING:
            self._runs.forget(spec.run_id)
        elif before and spec.sandbox and after.state in (CLOSING, ENDED):
            self._services.send(child.DiscardScratch(spec.run_id))
        if after.lane:
            self._on_lanes_changed([after.lane])
        if before and before.lane and before.lane != after.lane:
            self._on_lanes_changed([before.lane])
        if not watchers.active or spec.kind is Kind.GROUP or after.state in (CLOSING, ENDED):
            return
        if before is None and after.state == RUNNING:  # watchers see every run begin as queued
            after = replace(after, state=QUEUED)
        if after.state != RUNNING:  # `Runs.start` publishes that state
            after = replace(after, paused_with=self.registry.paused_with(spec))
            info = after.info(self._scheduler.waits_for(spec))
            watchers.publish(events.StateChanged(spec.run_id, info))

    def _on_ended(self, ended: changes.Ended) -> None:
        spec, end, services = ended.spec, ended.conclusion, self._services
        log.info("run %s ended: %s", spec.run_id, end.outcome.status)
        if services.watchers.active and spec.kind is not Kind.GROUP:
            row = RunRow(spec, 0, 0, ENDED, outcome=end.outcome, ended_at=end.ended_at)
            services.watchers.publish(events.StateChanged(spec.run_id, row.info()))
        services.outcomes.conclude(spec.run_id, end.outcome)
        if spec.group:
            services.outcomes.conclude_members(spec.group, frozenset())
        self._retention.run_ended(end.erase_at)

    def _on_group_stopped(self, stopped: changes.GroupStopped) -> None:
        self._on_lanes_changed(stopped.lanes)
        self._services.outcomes.conclude_members(stopped.group_id, stopped.run_ids)
        if stopped.ending.status is Status.KILLED:  # a spent budget lets calls in flight finish
            for run in self._runs.live.values():
                if run.spec.group == stopped.group_id:
                    self._runs.stop(run, stopped.ending)

    def _on_lanes_changed(self, lanes: Iterable[Lane]) -> None:
        for lane in lanes:
            self._scheduler.queue_changed(self.registry.queue_of(lane))
            self._deadlines.lane_changed(lane)

    def _on_timer(self, timer: timers.TimerFired) -> None:
        match timer:
            case timers.ChildOverdue(run_id, attempt):
                if (run := self._run_of_attempt(run_id, attempt)) and run.overdue_at is not None:
                    self._runs.overdue(run)
            case timers.TrialOver(run_id):
                self._scheduler.end_trial(run_id)
            case timers.Reconsider():
                self._permits.changed = True
            case timers.GraceOver():
                self._shutdown.end_grace()
            case timers.DeadlineDue():
                self._deadlines.woken()
            case _:
                assert_never(timer)

    def _resume(self, started: op.Started) -> None:
        self._runs.resume(self._deadlines.count_wait(started))

    def _reload(self, config: Config) -> None:
        self._policy.adopt(config)
        self._services.store.archive = self._policy.archive
        self._services.placement.reconfigure(config)
        self._retention.sweep_now()
        self._permits.configure()
        self._permits.changed = True
        self._scheduler.limits_changed()
        self._runs.readmit_live()
        if self._policy.leaves_runs_waiting:
            self._services.store.submit(op.RequeueForCode())

    def _mark_erasing(self, request: requests.MarkErasing) -> None:
        self._intake.tenants_being_erased += Counter({request.tenant: 1 if request.on else -1})
        if request.is_erased:
            self._permits.cooldowns.forget(request.tenant)
            self._permits.changed = True
            self._services.send(child.ForgetTenant(request.tenant))

    async def _close_worktree(self, closing: changes.Closing) -> None:
        run_id, store = closing.spec.run_id, self._services.store

        def stored(failure: StoreError | None) -> None:
            if failure and not isinstance(failure, Unavailable):
                log.error("run %s: what became of its worktree was not stored: %s", run_id, failure)
                store.submit(op.EndRow(run_id, KILLED, at_once=True))  # its stored ending wins

        entries = await self._services.worktrees.close(closing.spec, closing.written)
        store.submit(op.StoreClosing(run_id, entries), stored)

    def _run_of_attempt(self, run_id: str, attempt: int) -> LiveRun | None:
        """The running run, or None if that attempt is over, so that its late mail is dropped."""
        run = self._runs.live.get(run_id)
        return run if run and run.has_child and run.row.attempt == attempt else None

    def _describe(self, spec: RunSpec) -> RunInfo | str | None:
        """A running run's `RunInfo`. For any other, what keeps it from starting, if anything."""
        if (group := self.registry.groups.get(spec.group or "")) and group.is_held:
            return describe_after(spec) if spec.after else "its group's start_at"
        run = self._runs.live.get(spec.run_id)
        if run and not run.waits_for and self._runs.pause_of(run):
            return replace(run.info(), detail="pausing, once its calls in flight have ended")
        return run.info() if run else self._scheduler.waits_for(spec)

"""The supervisor's task: it takes each message to its handler, and knows when it may stop."""

import uuid
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar, assert_never, cast

import trio

from subagents import events
from subagents.domain.announce import message_from
from subagents.domain.transcript import AssistantTurn, ToolResult, UserTurn
from subagents.errors import Refused, StoreError, SupervisorClosed
from subagents.future import Slot
from subagents.policy.admission import Policy, checked_text
from subagents.protocol import child_messages as link
from subagents.protocol import requests
from subagents.runloop import open_plain_nursery, wall_time
from subagents.store import moves, queries
from subagents.store.sqlite.database import Database
from subagents.store.writer import Need, Store
from subagents.supervisor.announcer import Announcer
from subagents.supervisor.broadcast import Broadcast
from subagents.supervisor.intake import Intake
from subagents.supervisor.mailbox import Mailbox, Timers
from subagents.supervisor.registry import LiveRun
from subagents.supervisor.runner import Runner
from subagents.supervisor.state import Host, Placement, State

P = ParamSpec("P")
T = TypeVar("T")

OpenPlacement = Callable[
    [trio.Nursery, Callable[[link.FromChild], None]], AbstractAsyncContextManager[Placement]
]

_URGENT = (requests.Kill, requests.Hold, requests.Suspend)
_NEEDS_TO_RUN = (requests.Spawn, requests.FollowUp, requests.Steer, requests.Kill, requests.Notify)


class SupervisorActor:
    """Others may read `state`, between its messages. Only its own task changes it."""

    state: State
    announcer: Announcer
    runner: Runner
    _intake: Intake

    def __init__(self) -> None:
        self.crashed = False
        self.mailbox = Mailbox()
        self._scope = trio.CancelScope()
        self._closed = False
        self._unanswered: set[Slot[Any]] = set()
        self._drained: Slot[None] | None = None
        self._stopped: Slot[None] = Slot()
        self._flushing = False

    def tell(self, request: requests.Request, reply: Slot[Any] | None = None) -> None:
        post = self.mailbox.post_urgent if isinstance(request, _URGENT) else self.mailbox.post
        post(self._on_request, (request, reply))

    async def ask(self, request: requests.Request, *, cancellable: bool = False) -> Any:
        """Send a request and wait for its reply. Once sent, it is seen through, by default."""
        await trio.lowlevel.checkpoint_if_cancelled()
        reply = self._new_reply()
        self.tell(request, reply)
        try:
            return await reply.wait(cancellable=cancellable)
        finally:
            self._unanswered.remove(reply)

    async def read(
        self, query: Callable[Concatenate[Database, P], T], /, *args: P.args, **_: P.kwargs
    ) -> T:
        """Query the store. It goes by the mailbox both ways, so it sees every earlier request,
        and the registry already has every run that it finds unfinished."""
        submit: Callable[..., None] = self.state.store.submit
        reply = self._new_reply()
        self.mailbox.post(lambda _: submit(Need.READ, reply.fill, query, *args), None)
        try:
            return cast("T", await reply.wait())
        finally:
            self._unanswered.remove(reply)

    def _new_reply(self) -> Slot[Any]:
        if self._closed:
            raise SupervisorClosed("the supervisor is closed")
        reply: Slot[Any] = Slot()
        self._unanswered.add(reply)
        return reply

    def close(self) -> None:
        self._scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def serve(
        self,
        policy: Policy,
        host: Host,
        store: Store,
        open_placement: OpenPlacement,
        task_status: trio.TaskStatus[None],
    ) -> None:
        """Run until `close`. Once started it is shielded, so that it can stop in good order."""
        mailbox = self.mailbox
        with self._scope:
            async with (
                open_plain_nursery() as nursery,
                open_placement(nursery, partial(mailbox.post, self._on_child)) as placement,
            ):
                timers = Timers(mailbox)
                hub = Broadcast(lambda on: placement.send(link.Watch(on)), host.listener)
                self.state = State(policy, host, store, nursery, mailbox, timers, placement, hub)
                self.announcer = Announcer(self.state)
                self.runner = Runner(self.state, self.announcer)
                self._intake = Intake(self.state, self.runner)
                nursery.start_soon(store.serve)
                nursery.start_soon(timers.serve)
                try:
                    store.submit(
                        Need.READ, self._restore, queries.startup, wall_time(), host.has_sinks
                    )
                    await mailbox.handle_some()
                    self._scope.shield = True
                    task_status.started()
                    while True:
                        await mailbox.handle_some()
                        if self._drained or self.state.suspended:
                            self._wind_down()
                finally:
                    self.crashed = not self._scope.cancel_called
                    self._fail_the_waiting()

    def _restore(self, startup: queries.Startup | StoreError) -> None:
        if isinstance(startup, StoreError):
            raise startup
        self.announcer.restore(startup.pending)
        self._intake.restore(startup)
        self.runner.janitor.sweep()

    def _on_request(self, envelope: tuple[requests.Request, Any]) -> None:
        request, reply = envelope
        try:
            if isinstance(request, _NEEDS_TO_RUN):
                self.state.check_open()
            match request:
                case requests.Spawn():
                    self._intake.spawn(request, reply)
                case requests.Acknowledge():
                    self.announcer.acknowledge(request.requester, request.ids, reply)
                case requests.FollowUp():
                    self._intake.follow_up(request, reply)
                case requests.Steer():
                    self.runner.steer(request, reply)
                case requests.Kill():
                    self.runner.kill(request.run_id, reply)
                case requests.Notify():
                    self._notify(request, reply)
                case requests.Hold():
                    self.announcer.hold(request.ids)
                case requests.Release():
                    self.announcer.release(request.ids)
                case requests.Drain():
                    self._drained = reply
                    self._stopped.then(partial(reply.fill, None))
                case requests.Suspend():
                    self._suspend(reply)
                case _:
                    assert_never(request)
        except (Refused, SupervisorClosed) as refusal:
            reply.fill(refusal)

    def _on_child(self, message: link.FromChild) -> None:
        run = self.state.registry.runs.get(message.run_id)
        if run is None or not run.attached or run.attempt != message.attempt:
            return
        run.active_at = trio.current_time()
        runner = self.runner
        match message:
            case link.Step():
                self._on_step(run, message)
            case link.AskModel():
                runner.errands.cancel(run)
                runner.gate.ask(run, message)
            case link.Exited():
                runner.exited(run, message)
            case link.Delta():
                self.state.events.publish(events.TextDelta(message.run_id, message.text))
            case link.ModelFailed():
                runner.gate.failed(run, message)
            case link.ModelRecovered():
                runner.gate.recovered(message)
            case link.AskApproval() | link.CallSessionTool():
                runner.errands.start(run, message)
            case link.Lost():
                runner.lost(run)
            case _:
                assert_never(message)

    def _on_step(self, run: LiveRun, step: link.Step) -> None:
        state, message = self.state, step.message
        if isinstance(message, UserTurn) and message.steer is not None:
            del run.steers[message.steer]
        state.record(run, message, partial(self._step_committed, step) if step.ticket else None)
        tally = run.tally
        is_result = isinstance(message, ToolResult)
        if run.crashes and is_result and tally.batch_is_clean and not tally.open_calls:
            self.runner.progressed(run)
        if state.events.active:
            publish, run_id = state.events.publish, step.run_id
            if isinstance(message, AssistantTurn):
                publish(events.ModelAnswered(run_id, message.model, message.usage, message.cost))
                for call in message.calls:
                    publish(events.ToolStarted(run_id, call.id, call.name, call.arguments))
            elif isinstance(message, ToolResult):
                publish(events.ToolEnded(run_id, message.call_id, message.name, message.is_error))

    def _step_committed(self, step: link.Step, failure: object) -> None:
        if failure is None:
            self.state.placement.send(link.Granted(step.run_id, step.attempt, step.ticket))

    def _notify(self, request: requests.Notify, reply: Slot[None]) -> None:
        limit = self.state.policy.config.defaults.subagents.max_steer_bytes
        text = checked_text("message", request.text, limit, "maxSteerBytes")
        sender, recipient = request.sender, request.recipient
        announce = message_from(sender, recipient, request.route, text, str(uuid.uuid4()))

        def committed(failure: StoreError | None) -> None:
            reply.fill(failure)
            if not failure:
                self.announcer.committed(announce)

        self.state.store.submit(Need.OFFER, committed, moves.post, announce, None)

    def _suspend(self, reply: Slot[None]) -> None:
        self._stopped.then(partial(reply.fill, None))
        if not self.state.suspended:
            self.state.suspended = True
            self.announcer.cancel_all()
            self.runner.suspend()

    def _wind_down(self) -> None:
        """Take the next step of a drain or a suspension, if the one before is complete."""
        state = self.state
        if state.suspended:
            if not (self._flushing or self.runner.scheduler.running):
                self._flushing = True
                state.store.submit(Need.OFFER, self._flushed, moves.mark_seen, wall_time())
        elif self._drained and not state.registry.counts:
            self.announcer.try_once_more()
            if not self.announcer.busy:
                self._drained.fill(None)

    def _flushed(self, _: StoreError | None) -> None:
        self._release_run_waiters()
        self._stopped.fill(None)

    def _release_run_waiters(self) -> None:
        stopped = SupervisorClosed("the supervisor stopped before the run ended")
        for run in self.state.registry.runs.values():
            run.outcome.fill(stopped)

    def _fail_the_waiting(self) -> None:
        self._closed = True
        self._release_run_waiters()
        for reply in list(self._unanswered):
            reply.fill(SupervisorClosed("the supervisor is closed"))
        self.announcer.wake_pullers()
        self.state.events.close()

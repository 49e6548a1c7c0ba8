"""What a running child reports: its steps, its failures and its calls to the host."""

from subagents import events
from subagents.domain.text import one_line
from subagents.domain.transcript import AssistantTurn, Entry, ToolResult, UserTurn
from subagents.errors import StoreError
from subagents.protocol.child_messages import (
    AskHook,
    AskModel,
    CallSessionTool,
    Denied,
    Exited,
    Granted,
    ModelFailed,
    Step,
)
from subagents.store import operations as op
from subagents.supervisor.broadcast import Broadcast
from subagents.supervisor.effects import CallHost, CancelHostCalls, Commit, Effects, Publish, Send
from subagents.supervisor.permits import ModelPermits
from subagents.supervisor.run import LiveRun
from subagents.supervisor.runs import Runs
from subagents.supervisor.scheduler import Scheduler


class Steps:
    """Stores and publishes what children do."""

    def __init__(
        self, runs: Runs, permits: ModelPermits, scheduler: Scheduler, watchers: Broadcast
    ) -> None:
        self._runs, self._permits = runs, permits
        self._scheduler, self._watchers = scheduler, watchers

    def record(self, run: LiveRun, step: Step) -> Effects:
        steps, tally = self._runs.add_up(run, step.entries), run.progress.tally
        for entry in step.entries:
            if isinstance(entry, UserTurn) and entry.steer is not None:
                del run.steers[entry.steer]
            elif isinstance(entry, ToolResult) and entry.call_id in run.questions:
                del run.questions[entry.call_id]
                yield Commit(op.WithdrawQuestion(run.attempt, entry.call_id))
        # A whole batch of tool calls shows that this run isn't what crashed the host.
        progressed = bool(run.crashes and tally.batch_is_clean and not tally.open_calls)
        if progressed := progressed and any(isinstance(e, ToolResult) for e in step.entries):
            run.crashes = 0
            self._scheduler.end_trial(step.run_id)
        granted = Granted(step.run_id, step.attempt, step.ticket) if step.ticket else None
        yield Commit(op.Append(run.attempt, steps, clears_crashes=progressed), granted)
        yield from self._publish(step.run_id, step.entries)

    def recorded(
        self, append: op.Append, failure: op.Fenced | StoreError | None, granted: Granted | None
    ) -> Effects:
        if failure is None:
            if granted:
                yield Send(granted)
        elif self._runs.of(append.attempt):
            yield from self._runs.write_failed(append.attempt, failure)

    def exited(self, run: LiveRun, exit: Exited) -> Effects:
        yield from self._publish(exit.run_id, exit.entries)
        yield from self._runs.exited(run, exit)

    def ask_model(self, run: LiveRun, ask: AskModel) -> Effects:
        if run.host_calls:  # an interrupt has cut its last batch short
            run.host_calls = {}
            yield CancelHostCalls(ask.run_id)
            yield from self._show_hooks(run)
        yield from self._permits.ask(run, ask)

    def model_failed(self, run: LiveRun, failure: ModelFailed) -> Effects:
        yield Commit(op.Append(run.attempt, self._runs.add_up(run, (failure.note(),))))
        yield from self._permits.failed(run, failure)

    def call_host(self, run: LiveRun, call: AskHook | CallSessionTool) -> Effects:
        run.host_calls[call.ticket] = call.call.name if isinstance(call, AskHook) else None
        yield CallHost(run.spec, call)
        yield from self._show_hooks(run)

    def host_answered(self, response: Granted | Denied) -> Effects:
        run = self._runs.live.get(response.run_id)
        if run and run.has_child and run.attempt.number == response.attempt:
            run.host_calls.pop(response.ticket, None)
            yield from self._show_hooks(run)
            yield Send(response)

    def _show_hooks(self, run: LiveRun) -> Effects:
        names = ", ".join(filter(None, run.host_calls.values()))
        if (detail := one_line(f"approval: {names}", 200) if names else None) != run.waits_for:
            run.waits_for = detail
            yield from self._runs.publish_state(run)

    def _publish(self, run_id: str, entries: tuple[Entry, ...]) -> Effects:
        for entry in entries if self._watchers.active else ():
            if isinstance(entry, AssistantTurn):
                yield Publish(events.ModelAnswered(run_id, entry.model, entry.usage, entry.cost))
                for call in entry.calls:
                    yield Publish(events.ToolStarted(run_id, call.id, call.name, call.arguments))
            elif isinstance(entry, ToolResult):
                yield Publish(events.ToolEnded(run_id, entry.call_id, entry.name, entry.is_error))

"""What a running child reports and asks: its steps, its questions and its calls to the host."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial

from msgspec.structs import replace

from subagents import events
from subagents.domain.figures import moment
from subagents.domain.lifecycle import Status
from subagents.domain.questions import Question, headline
from subagents.domain.runs import Ending, File
from subagents.domain.text import one_line
from subagents.domain.transcript import (
    AssistantTurn,
    Checked,
    Entry,
    ModelReply,
    Note,
    Returned,
    Saved,
    Spent,
    Summary,
    ToolResult,
)
from subagents.errors import StoreError
from subagents.policy.in_force import Policy
from subagents.protocol import child_messages as child
from subagents.runloop import new_id, wall_time
from subagents.store import operations as op
from subagents.store.store import Query, Unavailable
from subagents.supervisor.host import HostCalls
from subagents.supervisor.permits import ModelPermits
from subagents.supervisor.run import LiveRun
from subagents.supervisor.runs import Runs
from subagents.supervisor.scheduler import Scheduler
from subagents.supervisor.services import Services
from subagents.supervisor.writes import Writes


class Steps:
    """Stores and publishes what children do."""

    def __init__(
        self,
        policy: Policy,
        services: Services,
        writes: Writes,
        permits: ModelPermits,
        scheduler: Scheduler,
        runs: Runs,
        host_calls: HostCalls,
    ) -> None:
        self._policy, self._services, self._writes = policy, services, writes
        self._permits, self._scheduler = permits, scheduler
        self._runs, self._host_calls = runs, host_calls

    def record(self, run: LiveRun, step: child.Step) -> None:
        self.count_and_publish(run, step.entries)
        for entry in step.entries:
            if isinstance(entry, (ToolResult, Checked)) and run.may_have_asked(entry.call_id):
                run.questions.pop(entry.call_id, None)
                self._writes.submit(run, op.WithdrawQuestion(run.row, entry.call_id))
        if clears_crashes := bool(run.crashes) and _is_progress(run, step.entries):
            run.crashes = 0
            self._scheduler.end_trial(step.run_id)
        # A copy, as the run goes on counting while the store's thread writes.
        progress = deepcopy(run.progress) if Summary in map(type, step.entries) else None
        then = partial(self._stored, run, step.ticket) if step.ticket else None
        self._writes.submit(run, op.Append(run.steps(step.entries), clears_crashes, progress), then)

    def count_and_publish(self, run: LiveRun, entries: tuple[Entry, ...]) -> None:
        """Count and publish entries that are about to be stored."""
        self._writes.add_up(run, entries)
        for entry in entries:
            if isinstance(entry, ModelReply) and entry.model:
                self._permits.succeeded(run, entry)
            elif isinstance(entry, Returned):
                self._permits.function_costs.learn(run)
            if self._services.watchers.active:
                for event in _events_of(run.spec.run_id, entry):
                    self._services.watchers.publish(event)

    def requesting(self, run: LiveRun, request: child.Requesting) -> None:
        """Hold a model request until the run's next steps, so that it costs no write of its own."""
        run.unstored_request = request.entry
        if request.parts:  # runs share these tuples, so they aren't paired until they are stored
            run.unstored_parts += request.parts
            run.unstored_digests += request.entry.parts

    def store_request(self, run: LiveRun) -> None:
        if run.unstored_request and run.has_child:
            self._writes.submit(run, op.Append(run.steps()))

    def keep_result(self, run: LiveRun, keep: child.KeepResult) -> None:
        self._writes.submit(run, op.Append(run.steps(), kept_result=keep.file))

    def fetch_kept_results(self, run: LiveRun, ask: child.FetchKeptResults) -> None:
        def send(found: list[File] | StoreError) -> None:
            files = () if isinstance(found, StoreError) else tuple(found)
            self._services.send(child.KeptResults(*ask.reply_to, files))

        what = (run.row.session, ask.names, ask.most_bytes)
        self._services.store.submit(Query(lambda reader: reader.kept_results(*what)), send)

    def fetch_part(self, run: LiveRun, ask: child.FetchPart) -> None:
        def send(part: op.Part | StoreError | None) -> None:
            if isinstance(part, op.Part):
                self._services.send(child.SharedPart(*ask.reply_to, part.data, part.next_part))
            elif not isinstance(part, Unavailable):  # after that, it is tried again
                self._services.send(
                    child.Denied(*ask.reply_to, str(part or "it is no longer kept"))
                )

        self._services.store.submit(op.ReadPart(ask.shared, ask.part), send)

    def begin_turn(self, run: LiveRun) -> None:
        """Cancel any calls to the host that an interrupt left unanswered in the last batch."""
        if run.host_calls:
            run.host_calls = {}
            self._host_calls.cancel(run.spec.run_id)
            self._show_pending_approvals(run)

    def model_failed(self, run: LiveRun, failure: child.ModelFailed) -> None:
        self._writes.append(run, note := failure.note())
        for event in _events_of(run.spec.run_id, note):
            self._services.watchers.publish(event)
        self._permits.failed(run, failure)

    def call_host(self, run: LiveRun, call: child.HostCall) -> None:
        run.host_calls[call.ticket] = call.call.name if isinstance(call, child.AskHook) else None
        self._host_calls.start(run.spec, call)
        self._show_pending_approvals(run)

    def call_verifier(self, run: LiveRun, ask: child.AskVerifier) -> None:
        """Give the host's verifier the outcome so far. Its branch is made only at the end."""
        spec = replace(run.spec, worktree=None)
        outcome = run.progress.tally.outcome(spec, Ending(Status.SUCCESS), run.elapsed(), ())
        run.host_calls[ask.ticket] = None
        self._host_calls.start(run.spec, ask, outcome)

    def host_answered(self, run: LiveRun, response: child.HostResponse) -> None:
        run.host_calls.pop(response.ticket, None)
        if isinstance(response, child.Denied):  # with no key, a call that was granted isn't made
            self._permits.end_call(run)
        self._show_pending_approvals(run)
        self._services.send(response)

    def open_question(self, run: LiveRun, ask: child.OpenQuestion) -> None:
        """Store a question. It stays in `run.questions` until its call has a result.

        So if the child leaves just before its answer comes, the store sees a settled question, and
        doesn't park the run.
        """
        spec = run.spec
        hours = self._policy.config.agent(spec.agent_id).subagents.ask_timeout_hours
        question = Question(
            id=new_id(),
            kind=ask.kind,
            run_id=spec.run_id,
            requester=spec.requester_key,
            tenant=spec.tenant,
            text=ask.text,
            tool=ask.tool,
            arguments=ask.arguments,
            choices=ask.choices,
            folder=ask.folder,
            expires_at=wall_time() + hours * 3600,
        )
        run.questions[ask.call_id] = f"{headline(question)}, until {moment(question.expires_at)}"
        self._writes.submit(run, op.AddQuestion(run.row, ask.call_id, question))

    def idle(self, run: LiveRun, idle: child.Idle) -> None:
        """A run that can't leave memory keeps its slot while it waits, but its clock stops."""
        is_idle, run.waits_out_pause = idle.on, idle.for_pause
        if is_idle and self._runs.is_suspended:
            self._runs.stop(run)
        if not run.is_stopping:
            if idle.for_pause:
                self._permits.end_call(run)
            pause = self._runs.pause_of(run) if idle.for_pause else None
            run.waits_for = (pause or run.describe_questions()) if is_idle else None
            self._permits.changed |= run.spec.is_function  # its reservation may now count for less
            (self._runs.stop_clock if is_idle else self._runs.start_clock)(run)
            self._runs.publish_state(run)

    def _stored(self, run: LiveRun, ticket: int) -> None:
        if run.has_child:
            self._services.send(child.Stored(*run.address, ticket, self._permits.grant_ahead(run)))

    def _show_pending_approvals(self, run: LiveRun) -> None:
        names = ", ".join(filter(None, run.host_calls.values()))
        if (detail := one_line(f"approval: {names}", 200) if names else None) != run.waits_for:
            run.waits_for = detail
            self._runs.publish_state(run)


def _is_progress(run: LiveRun, entries: tuple[Entry, ...]) -> bool:
    """A whole tool batch, a verdict or a new save shows that this run doesn't crash the host."""
    tally = run.progress.tally
    is_whole = tally.batch_is_clean and not tally.open_calls
    return any(
        entry.is_progress
        if isinstance(entry, Saved)
        else isinstance(entry, Checked) or (is_whole and isinstance(entry, ToolResult))
        for entry in entries
    )


def _events_of(run_id: str, entry: Entry) -> Iterator[events.Event]:
    if isinstance(entry, ModelReply) and entry.model:
        yield events.ModelAnswered(run_id, entry.model, entry.usage, entry.cost)
    if isinstance(entry, Summary):
        yield events.Summarised(run_id, entry.model or None, entry.text)
    elif isinstance(entry, AssistantTurn):
        for call in entry.calls:
            yield events.ToolStarted(run_id, call.id, call.name, call.arguments)
    elif isinstance(entry, Spent):
        yield events.ModelAnswered(run_id, entry.model or "", entry.usage, entry.cost)
    elif isinstance(entry, Note) and entry.usage:
        yield events.ModelBilled(run_id, entry.model or "", entry.usage, entry.cost)
    elif isinstance(entry, ToolResult):
        yield events.ToolEnded(run_id, entry.call_id, entry.name, entry.is_error, entry.text)

"""One run while it is running, which is the only time that it is in memory."""

from collections.abc import Callable

import attrs
import trio

from subagents.domain.lifecycle import Reason, Status
from subagents.domain.runs import Ending, Kind, RunInfo, RunSpec, info_of
from subagents.domain.transcript import AssistantTurn, Entry, Requested
from subagents.errors import StoreError
from subagents.runloop import wall_time
from subagents.store.operations.attempts import NewSteps, StepWrites
from subagents.store.records import Progress, RunRow
from subagents.supervisor.registry import QueueKey


@attrs.define(eq=False)
class LiveRun:
    """A running run. After its child exits, it is kept until its next state has committed.

    `row` is the run as it is stored, and `spec` is its spec under the config now in force. Times
    are on trio's clock.
    """

    row: RunRow
    spec: RunSpec
    progress: Progress
    crashes: int
    # The queue whose place in line its calls use, when they must wait for a model.
    queue: QueueKey
    # Its running time is `earlier_seconds`, and the time since `clock_started` if that is set.
    earlier_seconds: float
    clock_started: float | None = None
    has_child: bool = True
    # Whether its child has been told to stop. With no `ending`, the run will resume later.
    is_stopping: bool = False
    ending: Ending | None = None
    # Whether its child has been sent a `Pause`, and whether it now waits in place for any pause.
    is_told_to_pause: bool = False
    waits_out_pause: bool = False
    # Whether its child was sent an answer or a steer since the last `CatchUp`, and still owes one.
    has_news: bool = False
    is_catching_up: bool = False
    # Its latest model request, and any new parts and their digests, to store with its next steps.
    unstored_request: Requested | None = None
    unstored_parts: tuple[bytes, ...] = ()
    unstored_digests: tuple[int, ...] = ()
    # The request that was stored last, and whether a turn has answered it.
    stored_request: tuple[Requested, bool] | None = None
    # Whether the store has refused one of its records for good.
    has_failed: bool = False
    step_writes: StepWrites = attrs.Factory(StepWrites)
    # The replies to kills. Each is called once the ending is stored, or with the store's error.
    kill_replies: tuple[Callable[[StoreError | None], None], ...] = ()
    # Why it may make no more model calls, under a config that was reloaded as it ran.
    refusal: tuple[Reason, str] | None = None
    # What it waits for while it keeps its slot.
    waits_for: str | None = None
    # Its open questions, each in a few words, by the id of the call that asked.
    questions: dict[str, str] = attrs.Factory(dict)
    # The ids of the calls that an earlier attempt left open, which may have asked something then.
    inherited_calls: tuple[str, ...] = ()
    # Its calls to the host, by ticket: the tool's name for the `approve` hook, or else None.
    host_calls: dict[int, str | None] = attrs.Factory(dict)
    # The model of its latest call, and whether that call was the probe of a cooldown.
    model: str | None = None
    probed: bool = False
    # Its running time when each of its latest two turns began, if it has a timeout.
    turns_began: tuple[float, ...] = ()
    overdue_at: float | None = None
    active_at: float = attrs.Factory(trio.current_time)

    @property
    def address(self) -> tuple[str, int]:
        """Its id and attempt, which are the first fields of each message to its child."""
        return self.spec.run_id, self.row.attempt

    @property
    def is_idle(self) -> bool:
        """Whether its child does nothing but wait for an answer, or to be resumed."""
        return self.has_child and self.clock_started is None

    def elapsed(self) -> float:
        running = 0 if self.clock_started is None else trio.current_time() - self.clock_started
        return self.earlier_seconds + running

    def seconds_left(self) -> float | None:
        return max(0, self.spec.timeout - self.elapsed()) if self.spec.timeout else None

    def count_turn(self, seconds: float) -> float:
        """Note that a turn begins, and give the likely length of one.

        That is the shorter of the last two, as one slow tool call says little about the next.
        """
        times = (*self.turns_began, seconds)
        self.turns_began = times[-2:]
        return min(times[1] - times[0], times[2] - times[1]) if len(times) == 3 else 0

    def steps(self, entries: tuple[Entry, ...] = ()) -> NewSteps:
        """These entries to store, after their model request unless that is like the last one."""
        is_answered = AssistantTurn in map(type, entries)
        parts = tuple(zip(self.unstored_digests, self.unstored_parts, strict=True))
        if request := self.unstored_request:
            if not (is_answered and self.stored_request == (request, True)):
                entries = (request, *entries)
            self.stored_request = request, is_answered
            self.unstored_request, self.unstored_parts, self.unstored_digests = None, (), ()
        elif is_answered and self.stored_request:
            self.stored_request = self.stored_request[0], True
        writes = self.step_writes
        writes.count += 1
        return NewSteps(self.row, entries, self.elapsed(), parts, writes, writes.count)

    def may_have_asked(self, call_id: str) -> bool:
        return call_id in self.questions or call_id in self.inherited_calls

    def describe_questions(self) -> str:
        otherwise = "its sub-agents" if self.spec.kind is Kind.LEAD else "an answer"
        first, *others = list(self.questions.values()) or [otherwise]
        return f"{first}, and {len(others)} more" if others else first

    def info(self) -> RunInfo:
        tally = self.progress.tally
        return info_of(
            self.spec,
            Status.WAITING if self.waits_for else Status.RUNNING,
            detail=self.waits_for,
            model=self.model or tally.model,
            tool=tally.open_calls[0].name if tally.open_calls and self.has_child else None,
            usage=tally.usage,
            cost=tally.cost,
            runtime=self.elapsed(),
            last_activity=wall_time() - (trio.current_time() - self.active_at),
        )

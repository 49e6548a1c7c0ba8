"""A run's life: its stored phase, the one table that moves it, and what a host is told of it."""

from enum import IntFlag, StrEnum
from typing import NamedTuple


class Status(StrEnum):
    """Where a run is. The last four are final.

    Attributes:
        QUEUED: It waits for a slot, for its `start_at`, or for the runs that it comes `after`.
        RUNNING: It is at work.
        WAITING: It waits for a model, an answer, its host's code, or the end of a pause.
        SUCCESS: It gave a result that passed every check.
        FAILURE: It ended for a `Reason`.
        TIMEOUT: It ran for longer than its `run_timeout_seconds`.
        KILLED: It was stopped by a kill.
    """

    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    SUCCESS = "success"
    FAILURE = "failure"
    TIMEOUT = "timeout"
    KILLED = "killed"

    @property
    def ended(self) -> bool:
        """Whether this status is final."""
        return self not in _UNFINISHED


class Reason(StrEnum):
    """Why a run is a failure.

    Attributes:
        MODEL_ERROR: Every model in its chain failed.
        TURN_LIMIT: It used all its turns.
        BUDGET: It used all its tokens or USD.
        LOOP: It kept repeating one call, which failed or gave the same result.
        INVALID_OUTPUT: Its result broke the output schema three times.
        UNVERIFIED: Its verifier rejected every attempt.
        AGENT_ERROR: Its function raised, or its ACP agent failed.
        COMMIT_FAILED: Some of its worktree's work is on no branch. The `error` says where it is.
        INTERRUPTED: It couldn't be resumed after its host stopped.
        DEPENDENCY: A run or a group that it comes `after` didn't succeed.
        INTERNAL_ERROR: The runtime failed it, as when its attachments can't be written.
    """

    MODEL_ERROR = "model error"
    TURN_LIMIT = "turn limit"
    BUDGET = "budget"
    LOOP = "loop"
    INVALID_OUTPUT = "invalid output"
    UNVERIFIED = "unverified"
    AGENT_ERROR = "agent error"
    COMMIT_FAILED = "commit failed"
    INTERRUPTED = "interrupted"
    DEPENDENCY = "dependency"
    INTERNAL_ERROR = "internal error"


_UNFINISHED = frozenset({Status.QUEUED, Status.RUNNING, Status.WAITING})


class Phase(StrEnum):
    """Where a run is, as it is stored. Only a running run is in the supervisor's memory."""

    QUEUED = "queued"
    WAITING = "waiting"
    RUNNING = "running"
    CLOSING = "closing"
    """Its ending is stored, and its outcome waits only for its worktree to be closed."""
    ENDED = "ended"


class WaitsFor(StrEnum):
    """Why a run is waiting."""

    MODEL = "model"
    """It has started, and is back in the queue until one of its models can be called."""
    ANSWER = "answer"
    RUNS = "runs"
    """Those that it comes `after`."""
    MEMBERS = "members"
    """It is a group's own run."""
    HOST = "host"
    """It is a lead, which only its host can start."""
    CODE = "code"
    """A supervisor that has its host's tools, models, functions and hooks."""
    PAUSED = "paused"
    """It would be in the queue, but for a pause of its own."""
    TIME = "time"
    """Its `start_at`."""


class PausedBy(IntFlag):
    """Who has paused a run or a group. Each must be lifted before it goes on."""

    TENANT = 1
    OPERATOR = 2
    LIMIT = 4


NOT_PAUSED = PausedBy(0)
# What the supervisor's own pause is kept under. A tenant's is kept under its id.
ALL_TENANTS = "*"


class State(NamedTuple):
    """A phase and, if that is waiting, the reason."""

    phase: Phase
    reason: WaitsFor | None = None

    def __str__(self) -> str:
        return f"waiting for {self.reason}" if self.reason else self.phase


class Trigger(StrEnum):
    """What can happen to a run."""

    NEEDS_SLOT = "needs a slot"
    NEEDS_MODEL = "needs a model"
    NEEDS_ANSWER = "needs an answer"
    NEEDS_RUNS = "needs other runs"
    NEEDS_MEMBERS = "needs its members"
    NEEDS_HOST = "needs its host"
    NEEDS_CODE = "needs its host's code"
    NEEDS_TIME = "needs its time to come"
    PAUSES = "is paused"
    STARTS = "starts"
    MUST_CLOSE = "must close its worktree"
    ENDS = "ends"


QUEUED = State(Phase.QUEUED)
RUNNING = State(Phase.RUNNING)
CLOSING = State(Phase.CLOSING)
ENDED = State(Phase.ENDED)
FOR_MODEL = State(Phase.WAITING, WaitsFor.MODEL)
FOR_ANSWER = State(Phase.WAITING, WaitsFor.ANSWER)
FOR_RUNS = State(Phase.WAITING, WaitsFor.RUNS)
FOR_MEMBERS = State(Phase.WAITING, WaitsFor.MEMBERS)
FOR_HOST = State(Phase.WAITING, WaitsFor.HOST)
FOR_CODE = State(Phase.WAITING, WaitsFor.CODE)
FOR_TIME = State(Phase.WAITING, WaitsFor.TIME)
PAUSED = State(Phase.WAITING, WaitsFor.PAUSED)

_ENDINGS = {Trigger.MUST_CLOSE: CLOSING, Trigger.ENDS: ENDED}
_READY = {Trigger.NEEDS_SLOT: QUEUED, Trigger.PAUSES: PAUSED}

# Every move that there is. None is a run that isn't stored yet.
MOVES: dict[State | None, dict[Trigger, State]] = {
    None: {
        Trigger.STARTS: RUNNING,
        Trigger.NEEDS_SLOT: QUEUED,
        Trigger.NEEDS_RUNS: FOR_RUNS,
        Trigger.NEEDS_MEMBERS: FOR_MEMBERS,
        Trigger.NEEDS_TIME: FOR_TIME,
    },
    QUEUED: {Trigger.STARTS: RUNNING, **_READY, **_ENDINGS},
    RUNNING: {
        **_READY,
        Trigger.NEEDS_MODEL: FOR_MODEL,
        Trigger.NEEDS_ANSWER: FOR_ANSWER,
        Trigger.NEEDS_HOST: FOR_HOST,
        Trigger.NEEDS_CODE: FOR_CODE,
        **_ENDINGS,
    },
    FOR_MODEL: {Trigger.STARTS: RUNNING, **_READY, **_ENDINGS},
    FOR_ANSWER: {**_READY, **_ENDINGS},
    FOR_CODE: {**_READY, **_ENDINGS},
    FOR_RUNS: {**_READY, Trigger.NEEDS_TIME: FOR_TIME, Trigger.ENDS: ENDED},
    FOR_TIME: {**_READY, Trigger.ENDS: ENDED},
    PAUSED: {Trigger.NEEDS_SLOT: QUEUED, **_ENDINGS},
    FOR_MEMBERS: {Trigger.ENDS: ENDED},
    FOR_HOST: {Trigger.STARTS: RUNNING, Trigger.ENDS: ENDED},
    CLOSING: {Trigger.ENDS: ENDED},
}

# A run in one of these has a lane. A parked one is out of the queue until something wakes it.
IN_QUEUE = frozenset({QUEUED, FOR_MODEL})
PARKED = frozenset({FOR_ANSWER, FOR_RUNS, FOR_HOST, FOR_CODE, FOR_TIME, PAUSED})


def next_state(state: State | None, trigger: Trigger) -> State:
    """Raises `KeyError` for a move that the table lacks."""
    return MOVES[state][trigger]


def status_of(state: State, is_paused: bool = False) -> Status:
    """What a host is shown of an unfinished run, and can search by."""
    if is_paused and state.phase in (Phase.QUEUED, Phase.WAITING):
        return Status.WAITING
    if state in (QUEUED, FOR_RUNS, FOR_HOST, FOR_TIME):
        return Status.QUEUED
    return Status.WAITING if state in (FOR_MODEL, FOR_ANSWER, FOR_CODE, PAUSED) else Status.RUNNING

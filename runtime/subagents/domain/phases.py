"""A run's phases, and the one table that moves it between them.

The supervisor, the tests and the diagram in docs/design.md all read this table.
"""

from enum import StrEnum

from msgspec import Struct

from subagents.domain.lifecycle import Status
from subagents.domain.runs import Ending


class Phase(StrEnum):
    """Where a run is. In the first three it is only a row in the store."""

    QUEUED = "queued"
    """It waits for a slot."""
    DELAYED = "delayed"
    """It has started, and is back in the queue until one of its models can be called."""
    PARKED = "parked"
    """It is out of the queue until something wakes it, such as an answer."""
    RUNNING = "running"
    STOPPING = "stopping"
    """Its ending is decided, and its child has been told to stop."""
    SUSPENDING = "suspending"
    """The host is stopping, and its child has been told to stop so that it can resume later."""
    COMMITTING = "committing"
    """Its outcome is on its way to the store."""
    ENDED = "ended"


class Trigger(StrEnum):
    """What can happen to a run."""

    GOT_SLOT = "got a slot"
    WOKEN = "woken"
    MUST_END = "must end"
    """It was killed, it waited too long, or it can't go on."""
    HOST_STOPS = "host stops"
    CHILD_FINISHED = "child finished"
    CHILD_LEFT = "child left"
    """Its child is gone with work still to do: stopped, lost, or owing a steer its turn."""
    NEEDS_MODEL = "needs a model"
    NEEDS_WAKING = "needs waking"
    CHILD_OVERDUE = "child overdue"
    """Its child has not stopped within the grace period."""
    COMMITTED = "committed"
    FENCED = "fenced"
    """The store refused a write, as the row no longer belongs to this attempt."""


class Action(StrEnum):
    """What the supervisor does on a move. `LiveRun` turns each into effects."""

    START_CHILD = "start child"
    STOP_CHILD = "stop child"
    ABANDON_CHILD = "abandon child"
    STORE_QUEUED = "store as queued"
    STORE_DELAYED = "store as delayed"
    STORE_PARKED = "store as parked"
    STORE_OUTCOME = "store outcome"


_Move = tuple[Phase, tuple[Action, ...]]
_FINISH: _Move = (Phase.COMMITTING, (Action.STORE_OUTCOME,))
_ABANDON_AND_FINISH: _Move = (Phase.COMMITTING, (Action.ABANDON_CHILD, Action.STORE_OUTCOME))
_DROP: _Move = (Phase.ENDED, (Action.ABANDON_CHILD,))
_REQUEUE: _Move = (Phase.QUEUED, (Action.STORE_QUEUED,))
_START: _Move = (Phase.RUNNING, (Action.START_CHILD,))
_CHILD_EXITS: dict[Trigger, _Move] = {
    Trigger.CHILD_FINISHED: _FINISH,
    Trigger.CHILD_LEFT: _REQUEUE,
    Trigger.NEEDS_MODEL: (Phase.DELAYED, (Action.STORE_DELAYED,)),
    Trigger.NEEDS_WAKING: (Phase.PARKED, (Action.STORE_PARKED,)),
}

# A trigger that a phase doesn't list changes nothing.
MOVES: dict[Phase, dict[Trigger, _Move]] = {
    Phase.QUEUED: {
        Trigger.GOT_SLOT: _START,
        Trigger.MUST_END: _FINISH,
        Trigger.HOST_STOPS: _REQUEUE,
    },
    Phase.DELAYED: {Trigger.GOT_SLOT: _START, Trigger.MUST_END: _FINISH},
    Phase.PARKED: {Trigger.WOKEN: _REQUEUE, Trigger.MUST_END: _FINISH},
    Phase.RUNNING: {
        **_CHILD_EXITS,
        Trigger.MUST_END: (Phase.STOPPING, (Action.STOP_CHILD,)),
        Trigger.HOST_STOPS: (Phase.SUSPENDING, (Action.STOP_CHILD,)),
        Trigger.CHILD_OVERDUE: _ABANDON_AND_FINISH,
        Trigger.FENCED: _DROP,
    },
    Phase.STOPPING: {
        **dict.fromkeys(_CHILD_EXITS, _FINISH),
        Trigger.CHILD_OVERDUE: _ABANDON_AND_FINISH,
        Trigger.FENCED: _DROP,
    },
    Phase.SUSPENDING: {
        **_CHILD_EXITS,
        Trigger.MUST_END: (Phase.STOPPING, ()),
        Trigger.CHILD_OVERDUE: (Phase.QUEUED, (Action.ABANDON_CHILD, Action.STORE_QUEUED)),
        Trigger.FENCED: _DROP,
    },
    Phase.COMMITTING: {Trigger.COMMITTED: (Phase.ENDED, ()), Trigger.FENCED: (Phase.ENDED, ())},
    Phase.ENDED: {},
}

WITH_CHILD = frozenset({Phase.RUNNING, Phase.STOPPING, Phase.SUSPENDING})
AS_ROW = frozenset({Phase.QUEUED, Phase.DELAYED, Phase.PARKED})
_WITH_ENDING = frozenset({Phase.STOPPING, Phase.COMMITTING})


class State(Struct, frozen=True, gc=False):
    """A phase and, from when that is decided, how the run ends."""

    phase: Phase
    ending: Ending | None = None


def step(
    state: State, trigger: Trigger, ending: Ending | None = None
) -> tuple[State, tuple[Action, ...]]:
    """The next state, and what to do. `ending` counts only if it is the first to end the run."""
    if (move := MOVES[state.phase].get(trigger)) is None:
        return state, ()
    phase, actions = move
    return State(phase, state.ending or (ending if phase in _WITH_ENDING else None)), actions


def status_of(phase: Phase) -> Status:
    """What a host is shown of an unfinished run."""
    if phase in AS_ROW:
        return Status.QUEUED if phase is Phase.QUEUED else Status.WAITING
    return Status.RUNNING

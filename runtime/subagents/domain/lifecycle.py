"""A run's states. The code, the tests and the docs' diagram all read this one table."""

from enum import StrEnum


class Status(StrEnum):
    """Where a run is. `waiting` is for an approval or a cooling model; the last four are final."""

    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    SUCCESS = "success"
    FAILURE = "failure"
    TIMEOUT = "timeout"
    KILLED = "killed"

    @property
    def ended(self) -> bool:
        return not TRANSITIONS[self]


class Reason(StrEnum):
    """Why a run is a failure."""

    MODEL_ERROR = "model error"
    TURN_LIMIT = "turn limit"
    BUDGET = "budget"
    LOOP = "loop"
    INVALID_OUTPUT = "invalid output"
    INTERRUPTED = "interrupted"
    INTERNAL_ERROR = "internal error"


_STOPPED = (Status.FAILURE, Status.TIMEOUT, Status.KILLED)

TRANSITIONS: dict[Status, tuple[Status, ...]] = {
    Status.QUEUED: (Status.RUNNING, Status.FAILURE, Status.KILLED),
    Status.RUNNING: (Status.WAITING, Status.QUEUED, Status.SUCCESS, *_STOPPED),
    Status.WAITING: (Status.RUNNING, Status.QUEUED, *_STOPPED),
    Status.SUCCESS: (),
    Status.FAILURE: (),
    Status.TIMEOUT: (),
    Status.KILLED: (),
}


def check_transition(old: Status, new: Status) -> None:
    if new not in TRANSITIONS[old]:
        raise AssertionError(f"a run can't go from {old} to {new}")

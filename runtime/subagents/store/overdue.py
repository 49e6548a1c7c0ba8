"""When a run that waits for a model has waited too long. Every database asks this."""

import math

from subagents.domain.announce import duration
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.runs import Ending
from subagents.store.operations import EndOverdue
from subagents.store.records import RunRow

# Stored times are rounded more coarsely than the clock that set the timer.
_TOLERANCE = 0.001


def ending_or_deadline(check: EndOverdue, row: RunRow, queued_at: float) -> Ending | float:
    """How the run ends if it is overdue, or else the first time at which it could be."""
    began = max(queued_at, check.since)
    gives_up_at = began + check.max_wait - (row.progress.waited if row.progress else 0)
    times_out_at = math.inf
    if row.spec.timeout and row.phase == "delayed":
        times_out_at = began + row.spec.timeout - row.elapsed
    if times_out_at <= check.now + _TOLERANCE:
        return Ending(Status.TIMEOUT)
    if gives_up_at <= check.now + _TOLERANCE or gives_up_at < check.until - _TOLERANCE:
        return Ending(
            Status.FAILURE, Reason.MODEL_ERROR, waited_too_long(check.why, check.max_wait)
        )
    return min(gives_up_at, times_out_at)


def waited_too_long(why: str, max_wait: float) -> str:
    return f"{why}; a run waits at most {duration(max_wait)} (subagents.maxWaitMinutes)"

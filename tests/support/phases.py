"""The changes of status that a host can see, worked out from the phase table."""

from subagents import Status
from subagents.domain.phases import MOVES, Phase, status_of

ENDINGS = {status for status in Status if status.ended}


def shown(phase):
    """A run that keeps its slot while it waits shows as waiting."""
    if phase is Phase.ENDED:
        return ENDINGS
    return {status_of(phase)} | ({Status.WAITING} if phase is Phase.RUNNING else set())


def next_shown(phase):
    """No event marks the phases on the way to an ending."""
    for after, _ in MOVES[phase].values():
        yield from ENDINGS if after is Phase.COMMITTING else shown(after)


TRANSITIONS = {status: set() for status in Status}
for phase in set(Phase) - {Phase.ENDED}:
    for status in shown(phase):
        TRANSITIONS[status] |= {*next_shown(phase), *shown(phase)}

"""What a commit changed. A transaction collects these, so no caller can drop one."""

from collections.abc import Mapping

from msgspec import Struct

from subagents.domain.announce import Announce
from subagents.domain.conclusion import Conclusion
from subagents.domain.groups import GroupTerms
from subagents.domain.runs import Ending, RunSpec
from subagents.domain.transcript import Answer
from subagents.domain.views import StoredSteer
from subagents.store.records import Lane, OpenGroup, RunRow


class Moved(Struct, frozen=True, gc=False):
    """A run has changed its phase or its lane. `before` is None for a new run."""

    before: RunRow | None
    after: RunRow


class Ended(Struct, frozen=True, gc=False):
    """A run has its outcome."""

    spec: RunSpec
    conclusion: Conclusion


class Closing(Struct, frozen=True):
    """A run's worktree is to be closed. `written` are the files that its file tools changed."""

    spec: RunSpec
    written: tuple[str, ...]


class GroupOpened(Struct, frozen=True):
    """A group has been stored. `lanes` counts its members in each lane."""

    group: OpenGroup
    lanes: Mapping[Lane, int]


class GroupReleased(Struct, frozen=True):
    """A group's `after` and `start_at` are met, so its members may start."""

    group_id: str


class GroupStopped(Struct, frozen=True):
    """A group's members must end.

    Those that had never started have ended already. `run_ids` names them, and `lanes` counts them.
    """

    group_id: str
    ending: Ending
    lanes: Mapping[Lane, int]
    run_ids: frozenset[str]


class GroupUpdated(Struct, frozen=True):
    spec: RunSpec
    terms: GroupTerms


class Updated(Struct, frozen=True):
    """A run has a new spec."""

    spec: RunSpec


class PauseChanged(Struct, frozen=True):
    """A single run or group has been paused or resumed."""

    row: RunRow


class ScopePaused(Struct, frozen=True):
    """A tenant, or `ALL_TENANTS`, has been paused or resumed."""

    scope: str
    on: bool


class LaneEmptied(Struct, frozen=True):
    """A claim found no run in this lane."""

    lane: Lane


class Charged(Struct, frozen=True, gc=False):
    """A run has spent `usd`, which counts on this UTC day."""

    spec: RunSpec
    usd: float
    day: int


class SpendErased(Struct, frozen=True):
    tenant: str


class SteerStored(Struct, frozen=True):
    run_id: str
    number: int
    steer: StoredSteer


class AnswerStored(Struct, frozen=True):
    run_id: str
    answer: Answer


class Announced(Struct, frozen=True, gc=False):
    """An announce has joined the outbox."""

    announce: Announce


class Withdrawn(Struct, frozen=True):
    """These announces have left the outbox unacknowledged."""

    ids: tuple[str, ...]


class DeadlineSet(Struct, frozen=True):
    """A run is due at this wall time."""

    due_at: float


Change = (
    Moved
    | Ended
    | Closing
    | GroupOpened
    | GroupReleased
    | GroupStopped
    | GroupUpdated
    | Updated
    | PauseChanged
    | ScopePaused
    | LaneEmptied
    | Charged
    | SpendErased
    | SteerStored
    | AnswerStored
    | Announced
    | Withdrawn
    | DeadlineSet
)

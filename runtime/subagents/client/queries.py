"""What can be read through a `Backend`, and the answers. Times are seconds since the epoch.

A `requester` of None is any in the backend's scope. An unknown id raises `NotFound`.
"""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from subagents.client.backend import Query
from subagents.domain.announce import Announce
from subagents.domain.groups import GroupInfo, GroupTerms
from subagents.domain.questions import Question
from subagents.domain.results_table import ResultsPage
from subagents.domain.runs import Outcome, RunInfo, RunSpec
from subagents.domain.transcript import Entry, Message
from subagents.domain.views import (
    DailyUsage,
    RunSearch,
    StoredSteer,
    StoredStep,
    TenantUsage,
    WaitEnding,
    Waits,
)


class RunRecord(Struct):
    """A run as it is stored. `info` may be newer, as it has what the supervisor knows.

    `idle` is as in an `Outcome`. `is_paused` is its own pause, from when that is asked for.
    """

    spec: RunSpec
    info: RunInfo
    number: int
    has_ended: bool
    archived: bool
    erased: bool
    started_at: float | None
    idle: float = 0
    is_paused: bool = False


class GetRun(Query[RunRecord], frozen=True):
    run_id: str


class ListRuns(Query[list[RunRecord]], frozen=True):
    """Unfinished runs, then those that ended last: up to `limit` of each, newest first."""

    requester: str | None
    limit: int
    ended_since: float = 0
    archived: bool = False


class SearchRuns(Query[list[RunRecord]], frozen=True):
    search: RunSearch
    limit: int


class MatchTarget(Query[list[RunSpec]], frozen=True):
    """The runs that a target may mean. A number is a place in `listing`, from 1."""

    requester: str
    target: str
    listing: list[str] | None = None


class ListUnfinished(Query[list[RunSpec]], frozen=True):
    """Oldest first, with each group in place of its members."""

    requester: str


class Unheard(Struct, frozen=True):
    """The runs whose results a wait may take, and how many more a sink has in hand."""

    run_ids: list[str]
    with_sink: int = 0


class ListUnheard(Query[Unheard], frozen=True):
    """Up to `limit` runs whose announce is pending, and then those that are unfinished."""

    requester: str
    limit: int


class Activity(Struct, frozen=True):
    """`is_blocked` says that a run has an open question or is paused, and none is under way."""

    has_ended: bool
    is_blocked: bool
    questions: list[Question]


class GetActivity(Query[Activity], frozen=True):
    """How a requester's runs stand, taken together."""

    requester: str


class Standing(Struct, frozen=True):
    """Some runs, oldest first, and the open questions that hold them up."""

    runs: list[RunRecord]
    questions: list[Question]


class GetStanding(Query[Standing], frozen=True):
    """Of the runs and groups with these ids or numbers, those that are the requester's."""

    requester: str
    run_ids: Sequence[str] = ()
    numbers: Sequence[Annotated[int, Meta(ge=0, le=2**62)]] = ()


class GetWaitEnding(Query[WaitEnding | None], frozen=True):
    """What `EndWait` has stored."""

    requester: str
    wait_id: str


class Story(Struct, frozen=True):
    """A run, and what its transcript doesn't say. `steers` are those that it has yet to read."""

    run: RunRecord
    outcome: Outcome | None
    steers: list[StoredSteer]
    questions: list[Question]


class GetStory(Query[Story], frozen=True):
    run_id: str


class GetAnnounces(Query[dict[str, Announce]], frozen=True):
    """By id, an announce for each of these runs that has ended, whether or not it was heard."""

    run_ids: list[str]


class ListSteps(Query[list[StoredStep]], frozen=True):
    """The steps of a run's session with a number above `after`."""

    run_id: str
    after: int
    limit: int
    with_later_runs: bool = True


class GetHistory(Query[list[Message]], frozen=True):
    session_key: str


class StoredRequests(Struct, frozen=True):
    """What a run's model requests are made from. Its own entries begin at the index `first`."""

    spec: RunSpec
    entries: list[Entry]
    first: int
    parts: dict[int, bytes]


class GetRequests(Query[StoredRequests], frozen=True):
    allowed = "operator"
    action = "read what a model was sent"

    run_id: str


class ListHeld(Query[list[RunRecord]], frozen=True):
    """Up to `limit` paused runs and groups, and then the next that waits for its `start_at`."""

    limit: int


class ListPausedScopes(Query[list[str]], frozen=True):
    """The tenants that are paused, with `ALL_TENANTS` among them if the supervisor is."""


class ListNewestMessages(Query[list[Message]], frozen=True):
    """Of a run's session, newest first. Without tools, that is only what was said."""

    run_id: str
    limit: int
    with_tools: bool


class ListQuestions(Query[list[Question]], frozen=True):
    """Those that are open, oldest first."""

    requester: str | None
    limit: int
    start: int = 0


class ListRunsQuestions(Query[list[Question]], frozen=True):
    """The open questions of a run, or of a group's members."""

    run_id: str


class GroupRecord(Struct, frozen=True):
    """`task` is the start of its first member's, and `detail` says what holds it back.

    `is_paused` is about a pause of its own.
    """

    info: GroupInfo
    task: str
    terms: GroupTerms
    detail: str | None
    is_paused: bool


class GetGroup(Query[GroupRecord], frozen=True):
    group_id: str


class ListGroups(Query[list[GroupRecord]], frozen=True):
    """Newest first."""

    requester: str | None
    limit: int
    start: int = 0


class ListRecentGroups(Query[list[GroupInfo]], frozen=True):
    """Up to `limit` unfinished groups, and then those of the newest `limit` that ended since."""

    requester: str
    limit: int
    ended_since: float


class ListMembers(Query[list[RunRecord]], frozen=True):
    """In task order, from the one whose index is `start`."""

    group_id: str
    limit: int
    start: int = 0


class SearchMembers(Query[list[tuple[int, RunRecord]]], frozen=True):
    """Those that match, in task order, without the first `start`.

    Each comes with the number of its task, from 1, which a retry keeps.
    """

    group_id: str
    search: RunSearch
    limit: int
    start: int = 0


class ListResults(Query[ResultsPage], frozen=True):
    """Each member of the group that this is or retries, at its best. The first cursor is empty."""

    group_id: str
    cursor: tuple[Annotated[int, Meta(ge=0, le=2**31)], ...] = ()


class GetUsage(Query[list[DailyUsage]], frozen=True):
    """From the UTC day that `since` is in."""

    since: float


class GetUsageByTenant(Query[list[TenantUsage]], frozen=True):
    since: float
    limit: int


class Load(Struct, frozen=True):
    """The supervisor at one moment.

    Attributes:
        queued: Runs that are yet to get a slot, including those that wait for a model or for the
            runs that they come `after`.
        running: Runs that hold a slot, including those that wait while they hold it.
        parked: Runs that are neither: they wait for an answer, or are paused.
        max_concurrent: How many slots there are.
        pending_announces: Announces that aren't acknowledged yet.
        cooling: The seconds left, for each model or provider that is cooling down.
        spent_today: The USD of each requester in this UTC day, without those of tenants.
    """

    queued: int
    running: int
    max_concurrent: int
    pending_announces: int
    cooling: dict[str, float]
    spent_today: dict[str, float]
    parked: int = 0


class GetLoad(Query[Load], frozen=True):
    pass


class Gauges(Struct, frozen=True):
    """`usd_today` includes what tenants spent."""

    load: Load
    waits: Waits
    usd_today: float


class GetGauges(Query[Gauges], frozen=True):
    allowed = "operator"
    action = "read the metrics"


class Leftovers(Struct, frozen=True):
    """The unfinished spawns and some of their members, and who has those or a pending announce."""

    runs: list[RunSpec]
    requesters: set[str]


class GetLeftovers(Query[Leftovers], frozen=True):
    allowed = "operator"


class ListAgentIds(Query[list[str]], frozen=True):
    """Every agent that a stored run belongs to."""

    allowed = "operator"

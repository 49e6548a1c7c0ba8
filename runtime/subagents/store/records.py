"""What the store holds about a run, as structs that are the same for both databases."""

from msgspec import Struct, field

from subagents.domain import session_keys
from subagents.domain.figures import moment
from subagents.domain.groups import GroupTerms, describe_after
from subagents.domain.lifecycle import (
    CLOSING,
    FOR_MODEL,
    FOR_RUNS,
    FOR_TIME,
    NOT_PAUSED,
    PausedBy,
    Phase,
    Reason,
    State,
    Status,
    status_of,
)
from subagents.domain.runs import (
    File,
    Outcome,
    RunInfo,
    RunSpec,
    detail_of,
    info_of,
)
from subagents.domain.tally import Tally
from subagents.domain.transcript import Entry, Note
from subagents.domain.views import PAUSED, PAUSED_AT_LIMIT, PAUSED_WITH_ITS, StoredSteer

CORRUPT = "its stored record is corrupt, and was set aside in the store's `damaged` table"

MAX_CRASHES = 3


def day_of(time: float) -> int:
    """UTC days since the epoch."""
    return int(time // 86400)


class Lane(Struct, frozen=True, cache_hash=True):
    """Queued runs of one requester that can all start, or all be held back, together.

    `group` is their group's id, or the empty string. A lane with no models is never held back for
    one. A lane of `suspects` has the runs that one more crash of their host would end. With no
    `priority`, a lane has its group's, or else 0.
    """

    requester: str
    agent_id: str
    group: str = ""
    models: tuple[str, ...] = ()
    suspects: bool = False
    priority: int | None = None


def lane_of(spec: RunSpec, crashes: int = 0) -> Lane:
    suspects = crashes >= MAX_CRASHES - 1
    models = () if suspects else spec.models
    return Lane(spec.requester, spec.agent_id, spec.group or "", models, suspects, spec.priority)


def describe_pause(own: PausedBy, paused_with: str | None) -> str | None:
    if own:
        return PAUSED_AT_LIMIT if PausedBy.LIMIT in own else PAUSED
    return paused_with and PAUSED_WITH_ITS[paused_with]


class Progress(Struct, omit_defaults=True, gc=False):
    """What a run that has started takes with it when it leaves memory.

    `waited` is the seconds that count toward `maxWaitMinutes`. `paced` says that it waits only for
    its turn at a model, which doesn't count. `idle` is the seconds of its running time that it has
    spent waiting for a model. `detail` says what it waits for.

    Four fields describe its current request. `strikes` counts, by model, the times that it failed
    while other requests succeeded, and `failed_at` is the latest. `retries` counts its brief
    failures. `models_left` may still serve it, and are set once the run has left to wait for them.

    `open_call` is the bill for a call in flight. It is dropped when any later step is stored.
    """

    tally: Tally = field(default_factory=Tally)
    waited: float = 0
    paced: bool = False
    strikes: dict[str, float] | None = None
    failed_at: float | None = None
    detail: str | None = None
    models_left: tuple[str, ...] | None = None
    open_call: Note | None = None
    retries: int = 0
    idle: float = 0

    def forget_failures(self) -> None:
        """Its request has been answered, or will go to other models."""
        self.strikes = self.failed_at = self.models_left = None
        self.retries = 0


class RunRow(Struct, frozen=True, gc=False):
    """A run's row. Its outcome lacks the result, which `Reader.outcome` adds.

    `queued_at` is when it last joined the queue. `is_damaged` means that its stored phase or counts
    are corrupt, and have stand-ins here.

    Two fields are set only in a listing. `paused_with` is "group", "tenant" or "supervisor" if that
    is paused. `shown_as` replaces `state` for a group that can't begin yet.
    """

    spec: RunSpec
    number: int
    session: int
    state: State
    attempt: int = 0
    lane: Lane | None = None
    progress: Progress | None = None
    elapsed: float = 0
    crashes: int = 0
    queued_at: float | None = None
    started_at: float | None = None
    outcome: Outcome | None = None
    ended_at: float | None = None
    archived: bool = False
    erased: bool = False
    is_damaged: bool = False
    paused: PausedBy = NOT_PAUSED
    paused_with: str | None = None
    shown_as: State | None = None
    group_number: int | None = None

    def info(self, waits_for: str | None = None) -> RunInfo:
        """`waits_for` is what holds its lane back, which only a running supervisor knows."""
        if end := self.outcome:
            timed_out = f"timeout: its {self.spec.timeout:g}s ran out (runTimeoutSeconds)"
            return info_of(
                self.spec,
                end.status,
                detail=timed_out if end.status is Status.TIMEOUT else detail_of(end),
                model=end.model,
                usage=end.usage,
                cost=end.cost,
                runtime=end.runtime,
                last_activity=self.ended_at,
            )
        progress = self.progress or Progress()
        pause = None if self.state == CLOSING else describe_pause(self.paused, self.paused_with)
        return info_of(
            self.spec,
            status_of(self.shown_as or self.state, bool(pause)),
            detail=pause or self._detail(progress, waits_for),
            model=progress.tally.model,
            usage=progress.tally.usage,
            cost=progress.tally.cost,
            runtime=self.elapsed,
            last_activity=self.spec.created_at,
        )

    def _detail(self, progress: Progress, waits_for: str | None) -> str | None:
        state = self.shown_as or self.state
        if state == CLOSING:
            return "committing its worktree"
        if state == FOR_MODEL:
            return waits_for or progress.detail or "its turn at a model"
        if state == FOR_TIME:
            return f"starts at {moment(self.spec.start_at or 0)}"
        if state == FOR_RUNS:
            return describe_after(self.spec)
        if state.phase is Phase.WAITING:
            return progress.detail
        return waits_for


class Unfinished(Struct, frozen=True):
    """All that it takes to start a run, or to end it without a child.

    `progress` and `elapsed` count every stored step. `problem` says why it can't go on.
    """

    row: RunRow
    progress: Progress
    history: tuple[Entry, ...] = ()
    files: tuple[File, ...] = ()
    steers: dict[int, StoredSteer] = {}
    elapsed: float = 0
    after_restart: bool = False
    problem: str | None = None


class OpenGroup(Struct):
    """A group with unfinished members. It `is_held` until its `after` and `start_at` are met."""

    group_id: str
    terms: GroupTerms
    usd: float = 0
    is_held: bool = False
    is_paused: bool = False
    revision: int = 0


class Outage(Struct, frozen=True):
    """A model that was cooling when the store was last written, and since when."""

    credential: str
    model: str
    kind: str
    error: str
    since: float


def stand_in_spec(run_id: str, requester: str, agent: str) -> RunSpec:
    """What takes the place of a corrupt spec. It has no model or runtime, so it never runs."""
    key = session_keys.child_key(agent, run_id)
    return RunSpec(run_id, key, requester, agent, "(corrupt record)", 0, (), "", 0)


def stand_in_outcome(spec: RunSpec) -> Outcome:
    return Outcome(
        run_id=spec.run_id,
        session_key=spec.session_key,
        status=Status.FAILURE,
        reason=Reason.INTERRUPTED,
        error=CORRUPT,
        notes=(f"No outcome: {CORRUPT}",),
    )

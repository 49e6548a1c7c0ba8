"""What a `Backend` can be asked to do, and its answers.

One whose name begins with `Await` changes nothing, so it can be cancelled or sent again.
"""

from typing import Any

from msgspec import Struct

from subagents.client.backend import Instant, Request
from subagents.config.schema import Amount
from subagents.domain.announce import Announce
from subagents.domain.groups import GroupTerms, MemberResult
from subagents.domain.options import GroupUpdate, RunUpdate, TypedSpawnOptions
from subagents.domain.questions import Question
from subagents.domain.runs import Outcome, RunSpec
from subagents.domain.schemas import SchemaStyle
from subagents.domain.transcript import Verdict
from subagents.domain.views import WaitEnding
from subagents.protocol.requests import Caller

# A group's member: its task alone, or all of its options.
Member = str | TypedSpawnOptions


class RunRef(Struct, dict=True):
    """A stored run or group. While this is held, its owner can keep the outcome at hand."""

    spec: RunSpec
    warnings: tuple[str, ...] = ()


class Spawn(Request[RunRef], frozen=True):
    caller: Caller
    options: TypedSpawnOptions


class SpawnGroup(Request[RunRef], frozen=True):
    """Of `options`, the label, the key, the announce and `after` are the group's own."""

    caller: Caller
    members: list[Member]
    options: TypedSpawnOptions
    terms: GroupTerms


class Retried(Struct, frozen=True):
    """The new group, and the index that each of its members had in the earlier one."""

    group: RunRef
    indexes: list[int]


class RetryGroup(Request[Retried], frozen=True):
    group_id: str
    total_usd: Amount | None = None


class Continue(Request[RunRef], frozen=True):
    """Steer a session's unfinished run, or else start its next."""

    caller: Caller
    session_key: str
    text: str


class OpenRun(Request[RunRef], frozen=True):
    run_id: str


class FindRun(Request[RunRef], frozen=True):
    """One of the caller's runs, by any target that a session tool takes."""

    caller: Caller
    target: str


class OpenRunInThread(Request[RunRef | None], frozen=True):
    """The latest run of the session that is bound to a chat thread, while that binding lasts."""

    route: Any


class Steer(Request[bool], frozen=True):
    """True once it is stored, or False if the run had ended."""

    run_id: str
    text: str
    interrupt: bool = False


class Kill(Request[bool], frozen=True):
    """Answered once a run's or a group's end is stored, with whether this is what ended it."""

    run_id: str


class Pause(Request[bool], frozen=True):
    """Pause a run or a group, or with `on` False resume it. True if that changed anything."""

    run_id: str
    on: bool = True


class PauseAll(Request[bool], frozen=True):
    """Pause or resume one tenant's runs, or with None everyone's."""

    allowed = "operator"
    action = "pause or resume the supervisor"

    tenant: str | None
    on: bool = True


class UpdateRun(Request[bool], frozen=True):
    """True once it is stored, or False if the run had ended."""

    run_id: str
    update: RunUpdate


class UpdateGroup(Request[bool], frozen=True):
    """True once it is stored, or False if the group had ended or is being stopped."""

    group_id: str
    update: GroupUpdate


class Fork(Request[RunRef], frozen=True):
    """Of `options`, only those that are named in `given` count. The others are inherited."""

    run_id: str
    turn: int
    message: str | None
    options: TypedSpawnOptions
    given: tuple[str, ...]


class Settle(Request[bool], frozen=True):
    """Settle a question of `requester`'s, or with None anyone's. False if it is too late."""

    allowed = "no child"
    action = "settle a question"

    requester: str | None
    question_id: str
    verdict: Verdict
    text: str = ""


class AwaitOutcome(Request[Outcome], frozen=True):
    run_id: str


class AwaitEnds(Request[set[str]], frozen=True):
    """The runs that have ended, once `count` have or `seconds` have passed."""

    run_ids: list[str]
    count: int
    seconds: float | None


class EndedMembers(Struct, frozen=True):
    """In the order of their ending. There are none once the group has ended and all were given."""

    members: list[MemberResult]
    cursor: int


class AwaitMembers(Request[EndedMembers], frozen=True):
    """The next members of a group to have ended. The first cursor is 0."""

    group_id: str
    cursor: int


class MarkHeard(Instant[None], frozen=True):
    """The caller has a run's outcome, so acknowledge its announce, unless a sink would get it."""

    requester: str
    run_id: str
    route: str | None


class AwaitAnnounces(Request[list[Announce]], frozen=True):
    """The oldest that are pending, once there is one or `seconds` have passed.

    With no `requester`, here and in `Acknowledge`, they are every session's.
    """

    requester: str | None
    limit: int
    seconds: float | None


class Acknowledge(Request[None], frozen=True):
    requester: str | None
    ids: tuple[str, ...]


class PostMessage(Request[None], frozen=True):
    """Announce a message to `requester`, which is one of the host's sessions."""

    caller: Caller
    requester: str
    route: str | None
    text: str


class Handover(Struct, frozen=True):
    """For a transport whose client may stop listening before a tool's reply reaches it.

    A wait then takes at most `seconds`, and acknowledges nothing. It holds the announces of its
    runs until `EndHandover`, so that nobody else is told of them meanwhile.
    """

    id: str
    seconds: float


class EndHandover(Instant[None], frozen=True):
    id: str


class Collected(Struct, frozen=True):
    """Outcomes, and the open questions that hold up the other runs."""

    outcomes: list[Outcome]
    questions: list[Question]
    timed_out: bool


class Collect(Request[Collected], frozen=True):
    """A model's wait, until `count` have ended, one of them asks something, or the time is up.

    It takes the announces of the outcomes that it gives, which are `limit` at most.
    """

    run_ids: list[str]
    count: int
    seconds: float
    limit: int
    handover: Handover | None = None


class EndWait(Request[WaitEnding], frozen=True):
    """Store how a wait that is polled has ended. If it already had, give that ending instead."""

    requester: str
    wait_id: str
    run_ids: list[str]
    ending: WaitEnding


class ToolAnswer(Struct, frozen=True):
    """`taken` are the announces that the reply stands in for."""

    reply: dict[str, Any]
    taken: list[str]


class CallTool(Request[ToolAnswer], frozen=True):
    """Run a session tool at the owner, whose config says what the caller may use and see."""

    caller: Caller
    name: str
    arguments: Any
    from_program: bool = False
    handover: Handover | None = None


class ListTools(Instant[list[dict[str, Any]]], frozen=True):
    """The schemas of the session tools."""

    caller: Caller
    style: SchemaStyle


class ListHostTools(Instant[tuple[str, ...]], frozen=True):
    """The names of the tools that the host gives to children."""


class NoteSession(Instant[None], frozen=True):
    """Let the session tools list one of the host's sessions, and send to it."""

    caller: Caller


class Reload(Request[list[str]], frozen=True):
    """Answered with the new config's warnings. With no `source`, the last one is read again."""

    allowed = "operator"
    action = "reload the config"

    source: Any = None


class AwaitReload(Request[int], frozen=True):
    """How many reloads there have been, once that is more than `seen`."""

    seen: int


class EraseTenant(Request[None], frozen=True):
    allowed = "operator"
    action = "erase a tenant"

    tenant: str


class AwaitRest(Request[None], frozen=True):
    """Answered once no run can go further without a person, or before its `start_at`."""

    allowed = "operator"


class OutlastOutages(Instant[None], frozen=True):
    """From now on, have queries wait for a database that is away."""

    allowed = "operator"


class Suspend(Request[None], frozen=True):
    allowed = "operator"
    action = "suspend the supervisor"

    grace: float | None = None

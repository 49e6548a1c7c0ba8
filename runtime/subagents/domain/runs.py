"""What a run is to do, and what came of it. These are stored, so fields are only ever added."""

from enum import StrEnum
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from subagents.config.schema import Thinking, WorkspaceAccess
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.metadata import Metadata
from subagents.domain.tenants import key_of, tenant_of
from subagents.domain.transcript import Entry, Usage, UserTurn
from subagents.domain.verification import Verification

Mode = Literal["run", "session"]
Cleanup = Literal["keep", "delete"]
AnnouncePolicy = Literal["always", "errors", "never"]
OnLimit = Literal["fail", "pause"]

# The `runtime` of a lead's run. The host drives it in a task of its own, and no worker starts it.
LEAD_RUNTIME = "lead"
# The `runtime` of a group's own run, which has no child.
GROUP_RUNTIME = "group"
# The `runtime` of an ACP agent's run. Any other name is that of one of the host's functions.
ACP_RUNTIME = "acp"

# A session-mode child, and its binding to a chat thread, outlast at least this much idleness.
SESSION_IDLE_SECONDS = 24 * 3600

# The `max_usd` of a member that only its group's `total_usd` limits. Its calls still need a price.
ANY_USD = 1e15


class Kind(StrEnum):
    """What does a run's work."""

    AGENT = "agent"
    FUNCTION = "function"
    ACP = ACP_RUNTIME
    LEAD = LEAD_RUNTIME
    GROUP = GROUP_RUNTIME


_KINDS = {
    None: Kind.AGENT,
    ACP_RUNTIME: Kind.ACP,
    LEAD_RUNTIME: Kind.LEAD,
    GROUP_RUNTIME: Kind.GROUP,
}


class File(Struct, frozen=True, gc=False):
    """An attachment, decoded.

    One that is `shared` has no `data` here. It names content that the store keeps once for all the
    sessions that have it, and gives out in parts. One that `is_common` is given to several members
    of a group. It has its `data`, of which the store also keeps one copy.
    """

    name: str
    data: bytes
    shared: str | None = None
    is_common: bool = False


class WorktreeSpec(Struct, frozen=True, gc=False):
    """The repository that a session has a worktree of, and the commit that it starts from.

    The child works in `subfolder` of it. Our `git` uses `git_dir`, and never looks for another.
    `own_git_dir` differs from it if the checkout is a linked worktree. `filters` are those that may
    run, or None in a run of release 0.2.0. `submodules` are those that the user has checked out.
    """

    checkout: str
    git_dir: str
    base: str
    subfolder: str = "."
    branch_prefix: str = "subagents/"
    own_git_dir: str | None = None
    filters: tuple[str, ...] | None = None
    submodules: "tuple[WorktreeSpec, ...]" = ()

    @property
    def checkout_git_dir(self) -> str:
        return self.own_git_dir or self.git_dir

    @property
    def all_git_dirs(self) -> list[str]:
        return [self.git_dir, *(each for inner in self.submodules for each in inner.all_git_dirs)]


class Location(Struct, frozen=True):
    """What was found on the disk for a spawn that chose where to work."""

    cwd: str | None = None
    worktree: WorktreeSpec | None = None
    warnings: tuple[str, ...] = ()


class OwnBudget(Struct, frozen=True, gc=False, omit_defaults=True):
    """The caps that a spawn asked for, which bind whatever the config allows later."""

    turns: int | None = None
    tokens: int | None = None
    usd: float | None = None


class RunSpec(Struct, frozen=True, gc=False, omit_defaults=True):
    """A run as admitted, with nothing left to choose.

    `summary` is the start of the task, which is whole in the transcript. `route` and
    `output_schema` are JSON text. `models` is the chain. `tools` is the spawn's own narrowing.
    `group` is its group's id, and `after` has the ids of what it waits for, until it starts.
    `runtime` names its driver, where that isn't the agent loop. `cwd` is the folder that the spawn
    chose in place of `workspace`. A driver is given the folder to work in as its `workspace`.
    `requester` includes its tenant; see `domain/tenants.py`.
    """

    run_id: str
    session_key: str
    requester: str
    agent_id: str
    summary: str
    created_at: float
    models: tuple[str, ...]
    workspace: str
    max_turns: int
    max_tokens: int | None = None
    max_usd: float | None = None
    timeout: float = 0
    thinking: Thinking | None = None
    label: str | None = None
    route: str | None = None
    mode: Mode = "run"
    cleanup: Cleanup = "keep"
    announce: AnnouncePolicy = "always"
    tools: tuple[str, ...] | None = None
    sandbox: WorkspaceAccess | None = None
    output_schema: str | None = None
    idempotency_key: str | None = None
    thread: str | None = None
    runtime: str | None = None
    payer: str | None = None
    group: str | None = None
    after: tuple[str, ...] = ()
    allow_failures: bool = False
    cwd: str | None = None
    worktree: WorktreeSpec | None = None
    # When the session was spawned, if this is not its first run.
    spawned_at: float | None = None
    # A digest of the work that `idempotency_key` was given with. Releases to 0.2.0 stored none.
    fingerprint: str | None = None
    # The key of the Python type that `output_schema` was made from; see `domain/output_types.py`.
    output_type: str | None = None
    # With None, a member has its group's priority, and any other run has 0.
    priority: int | None = None
    start_at: float | None = None
    on_limit: OnLimit = "fail"
    # How often it has been updated, and a note on each of the latest changes.
    revision: int = 0
    changes: tuple[str, ...] = ()
    # The budgets that an operator has raised past the config's, by their fields' names.
    past_config: tuple[str, ...] = ()
    # The caps that only an operator may raise. None means all of its present caps.
    operators_caps: tuple[tuple[str, float], ...] | None = None
    verify: Verification | None = None
    # The hooks that it was spawned under, such as "around_tool". It never runs without them.
    hooks: tuple[str, ...] = ()
    # The host's code that it may use, such as "tool pack"; see `policy/host_code.py`.
    needs: tuple[str, ...] = ()
    metadata: Metadata = ()
    # The span that was current at its spawn, as a trace's id and a span's in hex, with a dash.
    span: str | None = None
    # The caps that its spawn asked for. Each `max_` field is the lower of this and the config's.
    own_budget: OwnBudget | None = None
    # How often it may start again after a failure or a timeout.
    retries: int = 0
    # A JSON object, which begins the member's row in its group's results.
    row: str | None = None

    @property
    def tenant(self) -> str | None:
        return tenant_of(self.requester)

    @property
    def requester_key(self) -> str:
        """The requester as its host knows it, without the tenant."""
        return key_of(self.requester)

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self.runtime, Kind.FUNCTION)

    @property
    def is_function(self) -> bool:
        return self.runtime not in _KINDS

    @property
    def asked_budget(self) -> OwnBudget:
        """Its `own_budget`. Releases to 0.2.0 stored none, so its caps stand in for that."""
        return self.own_budget or OwnBudget(self.max_turns, self.max_tokens, self.max_usd)

    @property
    def billed_to(self) -> str:
        """The requester whose daily budget this run spends."""
        return self.payer or self.requester


class Copied(Struct, frozen=True, gc=False):
    """What a fork takes from the run `source`: entries, and the kept results that they name."""

    source: str
    entries: tuple[Entry, ...]
    kept_results: tuple[str, ...]


class Admitted(Struct, frozen=True, gc=False):
    """A run that may be stored, with its first turn and its attachments.

    A fork begins with its `copied` entries instead.
    """

    spec: RunSpec
    opening: UserTurn
    files: tuple[File, ...] = ()
    warnings: tuple[str, ...] = ()
    wants_thread: bool = False
    copied: Copied | None = None


class Ending(Struct, frozen=True, gc=False):
    """How a run stopped. `partial` is what had been streamed of a reply that never completed."""

    status: Status
    reason: Reason | None = None
    error: str | None = None
    partial: str = ""


TIMED_OUT = Ending(Status.TIMEOUT)
KILLED = Ending(Status.KILLED)


class Outcome(Struct, frozen=True, kw_only=True):
    """How a run ended, from what the runtime saw and never from what the model said.

    Attributes:
        run_id, session_key, label: As on the `Run`.
        status: `success`, `failure`, `timeout` or `killed`.
        reason, error: The kind of a failure, and what happened in words.
        result: The whole final reply or, after any other ending, the partial work.
        output: The result as data, if the spawn had an `output_schema`.
        notes: What else the requester should know, such as a change of model.
        model: The `provider/model` that answered last.
        usage, cost: Its tokens and its USD. Each is None when unknown.
        turns: How many replies its model gave.
        runtime: Seconds spent running, without time in the queue.
        idle: The part of `runtime` that was spent waiting for a model to be available.
        branch: The Git branch that holds the work of a run in a worktree.
        changed_files: All that differ on `branch`. With no worktree, they are the files that this
            run's file tools changed.
        verified: Whether it succeeded, and the spawn's `verify` accepted this result.
    """

    run_id: str
    session_key: str
    label: str | None = None
    status: Status
    reason: Reason | None = None
    error: str | None = None
    result: str = ""
    output: Any = None
    notes: tuple[str, ...] = ()
    model: str | None = None
    usage: Usage | None = None
    cost: float | None = None
    turns: int = 0
    runtime: float = 0
    idle: float = 0
    branch: str | None = None
    changed_files: tuple[str, ...] = ()
    verified: bool = False


class RunInfo(Struct, frozen=True, kw_only=True):
    """A run at a glance.

    Attributes:
        run_id, session_key, label: As on the `Run`.
        requester, tenant: The session that spawned it, and that session's tenant, if any.
        agent_id: The agent that it runs as.
        task: The start of its task.
        mode, metadata: As the spawn gave them.
        status: Where it is now.
        detail: What a run that isn't running waits for, or why a run failed.
        model: The `provider/model` that it uses, if it has one.
        tool: The name of the tool call in flight, if any.
        usage, cost: Its tokens and its USD so far. Each is None when unknown.
        runtime: Seconds spent running, without time in the queue.
        created_at, last_activity: When it was spawned, and when it last did something, in seconds
            since the epoch.
    """

    run_id: str
    session_key: str
    requester: str
    agent_id: str
    label: str | None
    task: str
    mode: Mode
    status: Status
    detail: str | None = None
    model: str | None
    tool: str | None = None
    usage: Usage | None
    cost: float | None
    runtime: float
    created_at: float
    last_activity: float
    tenant: str | None = None
    metadata: dict[str, str] = {}


def interrupted(why: str) -> Ending:
    """The ending of a run that can't be resumed."""
    return Ending(Status.FAILURE, Reason.INTERRUPTED, why)


def for_another_run(spec: RunSpec, **changes: Any) -> RunSpec:
    """A copy of a spec for a later run, without its delayed start and its record of updates."""
    return replace(spec, start_at=None, revision=0, changes=(), past_config=(), **changes)


def with_own_usd(spec: RunSpec, usd: float | None) -> RunSpec:
    own = spec.own_budget and replace(spec.own_budget, usd=usd)
    return replace(spec, max_usd=usd, own_budget=own)


def route_data(route: str | None) -> Any:
    return route and msgspec.json.decode(route)


def detail_of(end: Ending | Outcome) -> str | None:
    return end.error and f"{end.reason or end.status}: {end.error}"


def info_of(spec: RunSpec, status: Status, **facts: Any) -> RunInfo:
    return RunInfo(
        run_id=spec.run_id,
        session_key=spec.session_key,
        requester=spec.requester_key,
        tenant=spec.tenant,
        agent_id=spec.agent_id,
        label=spec.label,
        task=spec.summary,
        mode=spec.mode,
        metadata=dict(spec.metadata),
        created_at=spec.created_at,
        status=status,
        model=facts.pop("model", None) or next(iter(spec.models), None),
        **facts,
    )

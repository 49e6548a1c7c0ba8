"""A history as data: a config, and the requests and faults that follow one another.

Each step waits `wait` seconds first. A step names a run by its task's first word, and does nothing
if there is no such run, so any step can be left out. "live3" names one of the unfinished runs.
"""

from typing import Literal

from msgspec import Struct

MODELS = ("p/large", "p/small", "q/spare")
RUNTIMES = ("function", "acp")
FALLBACKS = {"p/large": ("q/spare",)}


class Who(Struct, frozen=True):
    """A requester. One that `has_sink` is in a chat, and any other pulls its announces."""

    key: str
    tenant: str | None
    has_sink: bool

    @property
    def stored_key(self) -> str:
        return f"{self.tenant}\x1f{self.key}" if self.tenant else self.key

    @property
    def route(self) -> dict[str, str] | None:
        return {"channel": "chat", "to": f"{self.tenant}/{self.key}"} if self.has_sink else None


REQUESTERS = (
    Who("agent:main:a", None, True),
    Who("agent:main:b", None, False),
    Who("agent:main:a", "acme", True),
    Who("agent:main:b", "acme", False),
    Who("agent:main:a", "beta", True),
)


class _Data(Struct, frozen=True, kw_only=True, repr_omit_defaults=True):
    pass


class Settings(_Data, frozen=True, kw_only=True):
    """What the config says. Every model call costs a dollar."""

    slots: int = 2
    max_children: int = 50
    max_pending_steers: int = 100
    max_wait_minutes: float = 10
    ask_timeout_hours: float = 1
    retain_days: float = 30
    archive_minutes: float = 60
    usd_per_day: float | None = None
    max_timeout: float | None = None
    allowed_models: tuple[str, ...] = MODELS
    denies_effects: bool = False
    tenant_slots: int | None = None
    tenant_usd_per_day: float | None = None
    provider_slots: int | None = None
    requests_per_minute: float | None = None
    max_turns: int = 100
    max_absence_hours: float | None = None
    permission_mode: str = "approve-reads"
    asks_before_exec: bool = False


class Step(_Data, frozen=True, kw_only=True):
    wait: float = 0


class _NewWork(Step, frozen=True, kw_only=True):
    """`model` may also be a runtime. With `loses_reply`, the caller asks again with its key.

    With `attempts`, its result must pass the verifier, which is a command if it `runs_command`.
    `as_tenant` is without the operator's power, and with `has_schema` the result must be JSON.
    """

    name: str
    who: int = 0
    model: str = "q/spare"
    timeout: float = 0
    usd: float | None = None
    turns: int | None = None
    after: tuple[str, ...] = ()
    allow_failures: bool = False
    worktree: bool = False
    cleanup: Literal["keep", "delete"] = "keep"
    announce: Literal["always", "errors", "never"] = "always"
    attempts: int | None = None
    runs_command: bool = False
    as_tenant: bool = False
    has_schema: bool = False
    retries: int | None = None
    attaches: bool = False
    loses_reply: bool = False
    waits: bool = False
    priority: int | None = None
    start_in: float | None = None
    on_limit: Literal["fail", "pause"] = "fail"


class Spawn(_NewWork, frozen=True, kw_only=True):
    """`script` is the child's moves; see `children.py`."""

    script: str = ""
    mode: Literal["run", "session"] = "run"
    thread: bool = False


class SpawnGroup(_NewWork, frozen=True, kw_only=True):
    scripts: tuple[str, ...] = ("",)
    max_concurrent: int | None = None
    total_usd: float | None = None
    fail_fast: bool = False


class StartLead(Step, frozen=True, kw_only=True):
    """A lead spawns a child for each script, and waits for them."""

    name: str
    scripts: tuple[str, ...] = ("",)
    model: str = "q/spare"
    timeout: float = 0


class Retry(Step, frozen=True, kw_only=True):
    target: str
    total_usd: float | None = None


class SpawnTask(Step, frozen=True, kw_only=True):
    """A spawn by an MCP client. With `attempts`, its result must pass a command."""

    name: str
    who: int = 1
    script: str = ""
    model: str = "q/spare"
    attempts: int | None = None


class WaitTask(Step, frozen=True, kw_only=True):
    """An MCP client waits for its requester's latest live runs."""

    who: int = 1
    timeout: float | None = None


class UseTask(Step, frozen=True, kw_only=True):
    """Act on the task that is `back` from the latest, and poll it. To pry is to poll as another."""

    name: str = "yes"
    back: int = 0
    action: Literal["poll", "cancel", "answer", "pry"] = "poll"
    hears_reply: bool = True


class Steer(Step, frozen=True, kw_only=True):
    name: str
    target: str
    interrupt: bool = False


class Send(Step, frozen=True, kw_only=True):
    name: str
    target: str
    script: str = ""


class Kill(Step, frozen=True, kw_only=True):
    target: str


class Pause(Step, frozen=True, kw_only=True):
    """With `seconds`, it is resumed after so long. `as_tenant` is without the operator's power."""

    target: str
    as_tenant: bool = False
    on: bool = True
    seconds: float | None = None


class PauseAll(Step, frozen=True, kw_only=True):
    tenant: str | None = None
    on: bool = True
    seconds: float | None = None


class Update(Step, frozen=True, kw_only=True):
    """What its target can't have is left out. For a group, `usd` is the total."""

    target: str
    priority: int = 0
    model: str | None = None
    thinking: str | None = None
    usd: float | None = None
    turns: int | None = None
    timeout: float | None = None
    max_concurrent: int | None = None


class Fork(Step, frozen=True, kw_only=True):
    name: str
    target: str
    turn: int = 0
    script: str = ""
    model: str | None = None


class Settle(Step, frozen=True, kw_only=True):
    """Settle the question that is `back` from the latest, as its owner or as a stranger."""

    name: str
    back: int = 0
    agrees: bool = True
    as_stranger: bool = False


class Pull(Step, frozen=True, kw_only=True):
    who: int
    timeout: float = 0


class Look(Step, frozen=True, kw_only=True):
    """Make every kind of read."""

    who: int
    target: str


class Erase(Step, frozen=True, kw_only=True):
    tenant: str


class Reload(Step, frozen=True, kw_only=True):
    settings: Settings


class _Restart(Step, frozen=True, kw_only=True):
    """The host is `away` for so many seconds, in which `commands` act on the stopped store."""

    away: float = 1
    commands: tuple[Steer | Kill | Settle | Pause, ...] = ()


class Stop(_Restart, frozen=True, kw_only=True):
    how: Literal["suspend", "cancel", "leave"] = "suspend"
    grace: float | None = None
    # Whether a command then opens the store for a while, without the host's code.
    has_guest: bool = False


class Crash(_Restart, frozen=True, kw_only=True):
    """The host dies at its next commit but so many. The next lives die at the commits in `then`."""

    commits: int = 0
    when: Literal["before a commit", "after a commit", "with an answer lost"] = "before a commit"
    then: tuple[int, ...] = ()


TroubleKind = Literal[
    "slow commits",
    "failing commits",
    "sink raises",
    "sink hangs",
    "hook raises",
    "hook hangs",
    "git fails",
    "git is slow",
    "lease in doubt",
]


class Trouble(Step, frozen=True, kw_only=True):
    kind: TroubleKind
    seconds: float = 10


class Outage(Step, frozen=True, kw_only=True):
    model: str
    kind: Literal["outage", "rate limit", "bad key", "stall", "busy"] = "outage"
    seconds: float = 30
    says_when: bool = False


class RefuseRecord(Step, frozen=True, kw_only=True):
    """The store refuses this run's next step, as if it were malformed."""

    target: str


class LoseWorker(Step, frozen=True, kw_only=True):
    """Every child's worker is gone, as a node of a cluster may be."""


class JumpClock(Step, frozen=True, kw_only=True):
    seconds: float


class History(_Data, frozen=True, kw_only=True):
    """`seed` decides the scheduler's order and the ids. A commit takes up to `latency` seconds."""

    seed: int = 0
    settings: Settings = Settings()
    latency: float = 0
    has_hook: bool = False
    wraps_calls: bool = False
    # Whether `around_tool` now and then steers, pauses, updates or kills its own run.
    hook_meddles: bool = False
    # Whether the hooks change what they pass on, and now and then ask a model twice.
    hooks_rewrite: bool = False
    # A host with no store on disk has one life, which ends when it leaves its block.
    has_disk: bool = True
    is_remote: bool = False
    # Whether the host follows the events, and reads about each run as it ends.
    is_watched: bool = False
    seconds_to_midnight: float = 600
    steps: tuple[Step, ...] = ()

    @property
    def rewrites_calls(self) -> bool:
        return self.wraps_calls and self.hooks_rewrite

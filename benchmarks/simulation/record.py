"""All that has happened in one history, as it was seen from outside. The oracles judge by this."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import attrs
from msgspec.structs import replace

from benchmarks.simulation.history import History, Settings, SpawnGroup, Who
from benchmarks.simulation.stored import Question, Run, Stored

# How long a child may resist being stopped.
GRACE = 5
# How long a model is taken for busy after it answers, if it had refused a call as recently.
BUSY_SECONDS = 150
# What the config tells every child.
INSTRUCTIONS = "Be brief."
# What each tool gives, and `around_tool` removes.
PRIVATE = " <private>"
# What hooks that rewrite add to a system prompt, and to a tool's arguments.
REWRITTEN = " <rewritten>"
# What keeps the supervisor from acting on time, or from knowing the time.
DELAYS = ("slow commits", "failing commits", "lease in doubt", "answer lost", "clock jumps")


class Violation(NamedTuple):
    """`rule` names what was broken, so that a shrunk history can be told to break the same."""

    rule: str
    detail: str


class Charge(NamedTuple):
    """A cost, with when it was stored and on which day."""

    run: Run
    usd: float
    at: float
    day: int


class Cap(NamedTuple):
    name: str
    usd: float
    covers: Callable[[Run], bool]
    is_daily: bool


class Period(NamedTuple):
    kind: str
    start: float
    end: float


@attrs.define
class Task:
    """An MCP task. A wait's deadline is at a wall time in `due_between`."""

    id: str
    who: Who
    runs: list[Run]
    is_wait: bool = False
    due_between: tuple[float, float] = (math.inf, math.inf)
    cancel_was_asked: bool = False
    was_cancelled: bool = False
    ending: str | None = None


@attrs.define
class Notes:
    """What is known of one run beside its row. Times are the virtual clock's."""

    accepted_at: float = 0
    moved_at: float = 0
    # The seconds that it has been running or waiting for a model, with the host up.
    clocked: float = 0
    # The least that it has waited for a model: in all, and for outages since its last reply.
    waited: float = 0
    waited_for_outages: float = 0
    # When a kill was asked for, and whether a caller was told that it had ended the run.
    kill_asked_at: float | None = None
    was_killed: bool = False
    must_be_silent: bool = False
    killed_offline: bool = False
    was_paused_on_leaving: bool = False
    # The steers that callers were promised, and those that the child saw, in order.
    steers: list[str] = attrs.Factory(list)
    seen: list[str] = attrs.Factory(list)
    # Each reply that its model gave, with the seconds that it took and the life that heard it.
    replies: dict[str, tuple[float, int]] = attrs.Factory(dict)
    calls: dict[str, dict[str, Any]] = attrs.Factory(dict)
    losses: int = 0
    was_refused: bool = False
    misbehaved: bool = False
    # Since when a pause has covered it, when it was last updated, and what its models were sent.
    paused_at: float | None = None
    updated_at: float = -math.inf
    revisions: int = 1
    requests: list[Any] = attrs.Factory(list)
    hooks_asking_again: int = 0
    function_calls: int = 0
    # How often it has started since its last step, in each life.
    idle_starts: Counter[int] = attrs.Factory(Counter)
    # How often its verifier was called, and the result of the latest call if that accepted it.
    checks: int = 0
    accepted: str | None = None
    saved: int | None = None
    # The rejections that its function had met when it was last called.
    rejections: int = 0
    worktree_is_open: bool = False
    has_branch: bool = False
    # Whether it has called a tool that isn't idempotent.
    had_effect: bool = False
    # Each steer that was stored for it, in order.
    stored_steers: list[str] = attrs.Factory(list)

    # For an ACP agent: the life of each live process, its session, and whether it has lost one.
    processes: list[int] = attrs.Factory(list)
    agent_session: str = ""
    lost_session: bool = False
    # How many of its final replies have broken its schema.
    broken_replies: int = 0
    # For a group: its own id, and those of the groups that it retries.
    retry_chain: tuple[str, ...] = ()

    def begin_next_try(self, now: float) -> None:
        self.moved_at, self.clocked, self.waited, self.waited_for_outages = now, 0, 0, 0
        self.replies, self.requests = {}, []
        self.function_calls, self.checks, self.rejections = 0, 0, 0
        self.accepted = self.saved = None


class Record:
    def __init__(
        self, history: History, stored: Stored, now: Callable[[], float], wall: Callable[[], float]
    ) -> None:
        self.history, self.stored, self.now, self.wall = history, stored, now, wall
        self.violation: Violation | None = None
        self.on_violation: Callable[[], None] = lambda: None
        self.faults: Counter[str] = Counter()
        self.edges: Counter[str] = Counter()
        self.digest = hashlib.sha256()
        self.lines: list[str] | None = None
        # The host's lives are counted from 1.
        self.life, self.opened_at, self.is_serving = 0, 0.0, False
        # How many operations have been sent to the store to write.
        self.writes = 0
        self.crashed_lives: set[int] = set()
        self.notes: defaultdict[str, Notes] = defaultdict(Notes)
        self.groups: dict[str, SpawnGroup] = {}
        # How many runs may have each name, and the names of the runs that must never exist.
        self.asked_for: Counter[str] = Counter()
        self.refused: set[str] = set()
        self.questions: dict[str, Question] = {}
        # By question: the verdicts that were offered, and the one that a caller was promised.
        self.offered: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
        self.settled: dict[str, tuple[str, str]] = {}
        self.interrupted_at: dict[str, float] = {}
        # The announces that were heard, and those that may now leave the outbox.
        self.heard: dict[str, object] = {}
        self.acknowledged: set[str] = set()
        # When each announce was stored, and when the sink last took it.
        self.announced_at: dict[str, float] = {}
        self.posted_at: dict[str, float] = {}
        # The grace of the latest suspension.
        self.grace: float | None = None
        self.billed: Counter[str] = Counter()
        self.charges: list[Charge] = []
        # What ACP agents have spent, by our session's number and the id of theirs.
        self.agents_usd: Counter[tuple[int, str]] = Counter()
        self.tasks: list[Task] = []
        # By a group's id, the caps that its retries were asked for with. None keeps the group's.
        self.retry_caps: defaultdict[str, list[float | None]] = defaultdict(list)
        # By the first word of their kind.
        self._periods: defaultdict[str, list[Period]] = defaultdict(list)
        self._settings = [(0.0, history.settings)]

    def trace(self, *what: object) -> None:
        line = f"{self.now():10.3f}  {' '.join(map(str, what))}"
        self.digest.update(line.encode())
        if self.lines is not None:
            self.lines.append(line)

    def check(self, holds: object, rule: str, *detail: object) -> None:
        """It can't raise, as the runtime would take that for a failure of a model or a tool."""
        if not (holds or self.violation):
            self.violation = Violation(rule, " ".join(map(str, detail)))
            self.trace("VIOLATION:", rule, *detail)
            self.on_violation()

    def begin(self, kind: str, seconds: float = math.inf) -> None:
        period = Period(kind, self.now(), self.now() + seconds)
        self._periods[kind.partition(" ")[0]].append(period)

    def end(self, kind: str) -> None:
        """End the oldest period of this kind that has no end yet."""
        periods = self._periods[kind.partition(" ")[0]]
        for index, period in enumerate(periods):
            if (period.kind, period.end) == (kind, math.inf):
                periods[index] = period._replace(end=self.now())
                return

    @contextmanager
    def during(self, kind: str) -> Iterator[None]:
        self.begin(kind)
        try:
            yield
        finally:
            self.end(kind)

    def periods(self, kinds: str | tuple[str, ...], since: float) -> list[Period]:
        """Those that have been going on at any time since then, of kinds that begin so."""
        return [
            period
            for word in _first_words(kinds)
            for period in self._periods[word]
            if period.end >= since and period.kind.startswith(kinds)
        ]

    def is_during(self, kinds: str | tuple[str, ...]) -> bool:
        return bool(self.periods(kinds, self.now() + 1e-9))

    def is_prompt_since(self, since: float) -> bool:
        """Whether the supervisor has had no excuse for being late. Its retries take up to 5 s."""
        return not self.periods(DELAYS, since - GRACE - self.slack)

    @property
    def slack(self) -> float:
        """The seconds that a few commits may take."""
        return 12 * self.history.latency + 0.01

    @property
    def settings(self) -> Settings:
        return self._settings[-1][1]

    def adopt(self, settings: Settings) -> None:
        self._settings.append((self.now(), settings))

    def settings_since(self, since: float) -> list[Settings]:
        """Each that may have been in force since then. A reload takes a commit or two."""
        if not self.is_prompt_since(since):
            since = -math.inf
        ends = [start for start, _ in self._settings[1:]] + [math.inf]
        pairs = zip(self._settings, ends, strict=True)
        return [settings for (_, settings), end in pairs if end >= since - self.slack]

    def most(self, setting: str, since: float) -> float:
        """The highest that a limit has been."""
        return max(_limits(self.settings_since(since), setting))

    def least(self, setting: str, since: float) -> float:
        return min(_limits(self.settings_since(since), setting))

    def terms_of(self, run: Run, pick: Callable[[list[float]], float] = min) -> SpawnGroup | None:
        """`pick` chooses among the values that updates have given a cap."""
        group = self.stored.runs.get(run.group or run.id)
        if not (group and group.kind == "group" and (step := self.groups.get(group.name))):
            return None
        caps = {name: pick(group.limits(name)) for name in ("total_usd", "max_concurrent")}
        notes = self.notes[group.id]
        if self.has_been_heard(notes.updated_at) and notes.revisions == len(group.specs):
            caps["max_concurrent"] = group.limits("max_concurrent")[-1]
        return replace(step, **{name: None if n == math.inf else n for name, n in caps.items()})

    @property
    def is_leaving_for_good(self) -> bool:
        """Whether a host with no store on disk is leaving its block."""
        return not self.history.has_disk and self.is_during("stop")

    def has_been_heard(self, since: float) -> bool:
        """Whether the children must know by now of what was stored then."""
        return since < self.now() - self.slack and self.is_prompt_since(since)

    def caps_on(self, run: Run, pick: Callable[[str, float], float], since: float) -> list[Cap]:
        """The caps that a run shares. `pick` is `most` or `least`."""
        terms = self.terms_of(run, max if pick == self.most else min)
        caps = [Cap("usdPerDay", pick("usd_per_day", since), lambda r: r.payer == run.payer, True)]
        if run.tenant:
            usd = pick("tenant_usd_per_day", since)
            caps.append(Cap("a tenant's usdPerDay", usd, lambda r: r.tenant == run.tenant, True))
        if terms and terms.total_usd:
            retries = self.notes[run.group or run.id].retry_chain
            caps.append(Cap("total_usd", terms.total_usd, lambda r: r.group in retries, False))
        return [cap for cap in caps if cap.usd < math.inf]

    def spent_with_retried(self, group: Run) -> float:
        chain = self.notes[group.id].retry_chain
        return sum(charge.usd for charge in self.charges if charge.run.group in chain)

    @property
    def today(self) -> int:
        return int(self.wall() // 86400)


def _limits(among: list[Settings], setting: str) -> list[float]:
    return [math.inf if (n := getattr(each, setting)) is None else n for each in among]


@lru_cache(maxsize=1024)
def _first_words(kinds: str | tuple[str, ...]) -> tuple[str, ...]:
    several = (kinds,) if isinstance(kinds, str) else kinds
    return tuple(dict.fromkeys(kind.partition(" ")[0] for kind in several))

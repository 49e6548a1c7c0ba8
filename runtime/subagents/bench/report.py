"""What a test found. `--json` prints this, and `--baseline` reads it back."""

from msgspec import Struct

from subagents.bench.latencies import Percentiles
from subagents.bench.script import Script
from subagents.bench.workload import Workload

FAILED = ("failure", "timeout")


class Moment(Struct, frozen=True):
    """The interval that ends `seconds` after the start."""

    seconds: float
    spawned_per_second: float
    ended_per_second: float
    live_runs: int
    cpu_cores: float | None
    memory_mib: float | None


class AnnounceCheck(Struct, frozen=True):
    """`missing` had ended and never announced. `extra` came again, or for no known spawn."""

    ok: bool
    once: int
    missing: int
    extra: int


class GeneratorCheck(Struct, frozen=True):
    """`lag_ms` is how long after they were due spawns were sent. Latencies include it."""

    fell_behind: bool
    lag_ms: Percentiles


class Verdict(Struct, frozen=True):
    """One objective, or one comparison with a baseline."""

    rule: str
    ok: bool
    found: str


class Trial(Struct, frozen=True):
    rate: float
    ok: bool
    verdicts: list[Verdict]
    cut_short: bool = False


class Search(Struct, frozen=True):
    """`max_rate` is None if no rate met the objectives."""

    max_rate: float | None
    trials: list[Trial]


class Report(Struct, frozen=True, kw_only=True):
    """Counts, CPU and memory cover the whole test, and latencies all but its warm-up.

    `runs` were asked for: each is in `statuses`, in `refused` under its reason, or `unfinished`.
    `script` is None with real models. `problems` counts what else went wrong, by its text.
    `too_late` counts the steers and kills whose run had ended. `lost` says why the target could
    no longer be heard, which ends the test and fails it.
    `curves_ms` has pairs of a percentile and a latency, and `slowest_ms` pairs of a time and the
    longest latency that was due then.
    """

    target: str
    workload: Workload
    script: Script | None
    runs: int
    statuses: dict[str, int]
    refused: dict[str, int]
    unfinished: int
    problems: dict[str, int]
    too_late: int
    stopped_early: str | None
    announced: AnnounceCheck
    generator: GeneratorCheck | None
    missed_events: int
    seconds: float
    runs_per_second: float
    cpu_us_per_run: float | None
    peak_memory_mib: float | None
    spent_usd: float
    latency_ms: dict[str, Percentiles]
    timeline: list[Moment]
    curves_ms: dict[str, list[tuple[float, float]]]
    slowest_ms: dict[str, list[tuple[float, float]]]
    machine: dict[str, str]
    lost: str | None = None
    slo: list[Verdict] = []
    baseline: list[Verdict] = []
    search: Search | None = None

    @property
    def error_share(self) -> float:
        """Of the runs that were asked for, those that were refused, failed or never ended."""
        failed = sum(self.statuses.get(status, 0) for status in FAILED)
        return (failed + sum(self.refused.values()) + self.unfinished) / max(1, self.runs)

    @property
    def is_cut_short(self) -> bool:
        """Whether the target was lost or the money ran out, which says nothing of the rate."""
        return bool(self.lost or (self.stopped_early and self.script is None))

    @property
    def is_sound(self) -> bool:
        """Whether each announce came once and the target stayed up, as they must at any rate."""
        return self.announced.ok and self.lost is None

    @property
    def has_good_run(self) -> bool:
        """Whether any run ended without failing. If none did, the figures measure nothing."""
        return bool(self.statuses.keys() - {"failure", "timeout"})

    @property
    def ok(self) -> bool:
        verdicts = (*self.slo, *self.baseline)
        return self.is_sound and self.has_good_run and all(verdict.ok for verdict in verdicts)

"""Judging a report: by objectives, by an earlier report, and the search for the highest rate."""

import operator
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence

import attrs
from msgspec.structs import replace

from subagents.bench.latencies import LATENCIES, PERCENTILES
from subagents.bench.report import Report, Search, Trial, Verdict
from subagents.bench.script import Script
from subagents.bench.workload import Workload
from subagents.domain.text import one_line
from subagents.errors import InvalidRequest

HIGHEST_RATE = 100_000

_NUMBER = r"(<=?)(\d+\.?\d*|\.\d+)"
_OF_LATENCY = re.compile(rf"([a-z_-]+)\.(p[\d.]+|max){_NUMBER}(us|ms|s|m)")
_OF_ERRORS = re.compile(rf"errors{_NUMBER}%")
_MILLISECONDS = {"us": 1e-3, "ms": 1, "s": 1e3, "m": 60e3}
_COMPARISONS = {"<": operator.lt, "<=": operator.le}
_USUAL_ERRORS = "errors<1%"
# A latency must be worse by this many milliseconds too, as small ones vary by more than any share.
_NOISE_MS = {"p50": 5, "p99": 25}
_NOISE_CPU_SECONDS = 0.1
# The search ends when the rates that passed and failed are this close.
_PRECISION = 1.1


@attrs.frozen
class Objective:
    """With no `latency`, `limit` is a percentage of errors. Otherwise it is in milliseconds."""

    rule: str
    comparison: str
    limit: float
    latency: str | None = None
    percentile: str = ""

    def judge(self, report: Report) -> Verdict:
        if self.latency is None:
            found, shown = 100 * report.error_share, f"{report.error_share:.2%}"
        elif (found := getattr(report.latency_ms[self.latency], self.percentile)) is None:
            return Verdict(self.rule, False, "not measured")
        else:
            shown = f"{found:,.1f} ms"
        return Verdict(self.rule, _COMPARISONS[self.comparison](found, self.limit), shown)


def parse_objectives(written: Sequence[str]) -> list[Objective]:
    """Adds an objective for errors if none is given, as runs that fail at once look quick."""
    objectives = [_parse(rule) for each in written for rule in each.split(",")]
    if objectives and all(objective.latency for objective in objectives):
        objectives.append(_parse(_USUAL_ERRORS))
    return objectives


def _parse(written: str) -> Objective:
    rule = "".join(written.lower().split())
    if found := _OF_ERRORS.fullmatch(rule):
        return Objective(rule, found[1], float(found[2]))
    if found := _OF_LATENCY.fullmatch(rule):
        name, percentile = found[1].replace("-", "_"), found[2].replace("p99.9", "p999")
        if name in LATENCIES and percentile in PERCENTILES:
            limit = float(found[4]) * _MILLISECONDS[found[5]]
            return Objective(rule, found[3], limit, name, percentile)
    raise InvalidRequest(
        f'--slo "{one_line(written, 60)}": write it as "run.p99<5s", "spawn.p50<20ms" or '
        f'"errors<1%", of {", ".join(LATENCIES)}, at p50, p90, p99, p99.9 or max'
    )


def judged(report: Report, objectives: Sequence[Objective]) -> Report:
    return replace(report, slo=[objective.judge(report) for objective in objectives])


def compared(report: Report, baseline: Report, tolerance: float) -> Report:
    """A figure has regressed if it is worse by more than the share `tolerance`."""
    return replace(report, baseline=list(_comparisons(report, baseline, tolerance)))


def is_same_load(baseline: Report, workload: Workload, script: Script) -> bool:
    """A search's rate is not compared, nor the script of a test with real models."""
    rate = workload.rate if baseline.search else baseline.workload.rate
    return replace(baseline.workload, rate=rate) == workload and baseline.script in (script, None)


def _comparisons(now: Report, then: Report, tolerance: float) -> Iterator[Verdict]:
    def compare(
        rule: str, new: float | None, old: float | None, unit: str, noise: float | None = None
    ) -> Iterator[Verdict]:
        """With no `noise`, more is better."""
        if new is not None and old is not None:
            ok = old <= new * (1 + tolerance)
            if noise is not None:
                ok = new <= max(old * (1 + tolerance), old + noise)
            yield Verdict(rule, ok, f"{new:,.1f}{unit}, was {old:,.1f}")

    if now.search and then.search:  # their other figures are of different rates
        yield from compare("highest rate", now.search.max_rate or 0, then.search.max_rate, "")
        return
    for name in (name for name in LATENCIES if name in then.latency_ms):
        for rank, noise in _NOISE_MS.items():
            new, old = (getattr(each.latency_ms[name], rank) for each in (now, then))
            yield from compare(f"{name}.{rank}", new, old, " ms", noise)
    cpu_noise = _NOISE_CPU_SECONDS * 1e6 / max(1, now.runs)
    yield from compare("CPU a run", now.cpu_us_per_run, then.cpu_us_per_run, " µs", cpu_noise)
    yield from compare("runs a second", now.runs_per_second, then.runs_per_second, "")
    yield from compare("errors", 100 * now.error_share, 100 * then.error_share, "%", 1)


async def find_max(
    trial: Callable[[float], Awaitable[Report]], rate: float, lowest: float
) -> Report:
    """Double or halve `rate` until the verdict changes, and then close in on where it does.

    `trial` gives a judged report. This gives that of the highest rate that passed, or the last.
    """
    trials: list[Trial] = []
    passed: float | None = None
    failed: float | None = None
    best: Report | None = None
    while True:
        report = await trial(rate)
        ok = report.ok and not report.stopped_early
        trials.append(Trial(rate, ok, report.slo, report.is_cut_short))
        if ok:
            passed, best = rate, report
        else:
            failed = rate
        if passed and failed:
            rate, is_over = (passed * failed) ** 0.5, failed / passed <= _PRECISION
        else:
            rate *= 2 if passed else 0.5
            is_over = not lowest <= rate <= HIGHEST_RATE
        if is_over or report.is_cut_short or not report.is_sound:
            shown = report if best is None or not report.is_sound else best
            found = Search(passed, trials)
            return replace(shown, search=found, stopped_early=report.stopped_early)
        rate = float(f"{rate:.3g}")

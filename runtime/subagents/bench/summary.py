"""A report in words and rows, for the terminal and the page alike."""

import itertools
from collections.abc import Iterator, Mapping

from subagents.bench.latencies import PERCENTILES
from subagents.bench.report import Report
from subagents.bench.workload import Workload

LATENCY_HEADERS = ("Milliseconds", "count", "p50", "p90", "p99", "p99.9", "max")
_FEWEST_FOR_A_RATE = 50


def facts(report: Report) -> Iterator[tuple[str, str]]:
    workload, announced = report.workload, report.announced
    if workload.rate is None:
        load = f"{min(workload.concurrency, workload.runs):,} at a time"
    else:
        load = f"{workload.rate:,g} a second for {workload.duration:g}s ({workload.arrivals})"
    groups = f", in groups of {workload.group_size:,}" if workload.group_size else ""
    yield "Runs", f"{report.runs:,}, {load}{groups}, {report.target}"
    if mix := ", ".join(_mix(workload)):
        if report.too_late:
            mix += f"; {report.too_late:,} of those had already ended"
        yield "Load", mix
    if script := report.script:
        calls = f"{script.turns:,} call{'s' * (script.turns > 1)}"
        yield "Models", f"played; a run makes {calls}, and takes {script.seconds:,.3g}s at best"
    else:
        yield "Models", f"real; they cost ${report.spent_usd:,.4f}"
    lost = {"refused": sum(report.refused.values()), "unfinished": report.unfinished}
    yield "Outcomes", f"{_counted(report.statuses | lost)}; {announced.once:,} announced"
    faults = _counted({"missing": announced.missing, "extra": announced.extra})
    if not announced.ok:
        yield "Announces", f"FAILED: {faults}"
    else:
        yield "Announces", "each came exactly once" if report.statuses else "FAILED: no run ended"
    if report.statuses and not report.has_good_run:
        yield "Runs", "FAILED: none succeeded"
    overall, seconds = f"{report.runs_per_second:,.1f}", f"{report.seconds:.2f}s"
    if steady := _steady_rate(report):
        yield (
            "Throughput",
            f"{steady:,.1f} runs a second at full load; {overall} over all {seconds}",
        )
    else:
        yield "Throughput", f"{overall} runs a second, for {seconds}"
    if cpu := report.cpu_us_per_run:
        busiest = max(moment.cpu_cores or 0 for moment in report.timeline)
        yield "CPU", f"{cpu / 1e3:.3f} ms a run; {busiest:.0%} of a core at the peak"
    if report.peak_memory_mib:
        yield "Memory", f"{report.peak_memory_mib:,.0f} MiB at the peak"


def _mix(workload: Workload) -> Iterator[str]:
    if workload.warmup:
        yield f"{workload.warmup:g}s of warm-up"
    if workload.sessions > 1:
        yield f"{workload.sessions:,} requesters"
    for name, share in (("steered", workload.steer), ("killed", workload.kill)):
        if share:
            yield f"{100 * share:g}% {name}"


def _steady_rate(report: Report) -> float | None:
    """How fast runs ended in an open loop, from when the first did until the last was due."""
    last = report.workload.warmup + report.workload.duration
    ending = itertools.dropwhile(lambda moment: not moment.ended_per_second, report.timeline)
    moments = [moment for moment in ending if moment.seconds <= last]
    if report.script:  # kills end some runs sooner
        moments = [moment for moment in moments if moment.seconds >= report.script.seconds]
    spans = itertools.pairwise(moments)
    ended = sum(now.ended_per_second * (now.seconds - then.seconds) for then, now in spans)
    if report.workload.rate is None or ended < _FEWEST_FOR_A_RATE:
        return None
    return ended / (moments[-1].seconds - moments[0].seconds)


def machine_line(machine: Mapping[str, str]) -> str:
    described = "{cores} cores of {processor}, {memory}, {system}, {python}; load {load_average}"
    return described.format_map(machine)


def machine_rows(machine: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    names = {"sqlite": "SQLite", "load_average": "Load at the start"}
    for key, value in machine.items():
        yield names.get(key, key.replace("_", " ").capitalize()), value


def latency_rows(report: Report) -> Iterator[tuple[str, ...]]:
    for name, found in report.latency_ms.items():
        if found.count:
            figures = (f"{getattr(found, rank):,.1f}" for rank in PERCENTILES)
            yield name, f"{found.count:,}", *figures


def verdict_rows(report: Report) -> Iterator[tuple[str, str, str]]:
    for verdict in report.slo:
        yield verdict.rule, verdict.found, "met" if verdict.ok else "MISSED"
    for verdict in report.baseline:
        yield verdict.rule, verdict.found, "held" if verdict.ok else "REGRESSED"


def trial_rows(report: Report) -> Iterator[tuple[str, str, str]]:
    for trial in report.search.trials if report.search else ():
        found = "; ".join(f"{each.rule.partition('<')[0]} {each.found}" for each in trial.verdicts)
        verdict = "cut short" if trial.cut_short else "met" if trial.ok else "MISSED"
        yield f"{trial.rate:,g}", found, verdict


def headline(report: Report) -> str | None:
    if report.search is None:
        verdicts = [*report.slo, *report.baseline]
        if failed := [verdict.rule for verdict in verdicts if not verdict.ok]:
            return f"Failed: {', '.join(failed)}."
        return "Every check passed." if verdicts and report.ok else None
    best = report.search.max_rate
    if report.search.trials[-1].cut_short:
        found = f" {best:,g} runs a second met the objectives." if best else ""
        return f"The search ended before it found the limit.{found}"
    if best is None:
        return "No rate met the objectives."
    return f"The highest rate that met the objectives is {best:,g} runs a second."


def notes(report: Report) -> Iterator[str]:
    """What a reader must know before trusting the figures."""
    if report.workload.rate is None:
        yield (
            "This is a closed loop, which hides stalls: while the host is stalled, no new run "
            "starts to be timed. For latencies, use --rate."
        )
    if (generator := report.generator) and generator.fell_behind:
        yield (
            f"The generator fell behind, by up to {generator.lag_ms.max:,.0f} ms: its process was "
            "stalled or short of CPU. The latencies include that delay."
        )
    if report.stopped_early:
        yield f"The test stopped early, as {report.stopped_early}."
    if report.lost:
        yield (
            f"The test FAILED, as the server was lost: {report.lost}. Runs that had not ended are "
            "timed up to then, and may still be in its store, in sessions named bench-…"
        )
    elif report.unfinished:
        yield (
            f"{report.unfinished:,} runs had not ended, and were stopped. They are timed up to "
            "then, so the true latencies are longer. --drain gives them more time."
        )
    if report.missed_events:
        yield f"{report.missed_events:,} events were lost, so queue and first_text lack some runs."
    for reason, count in report.refused.items():
        yield f"{count:,} refused: {reason}"
    for what, count in report.problems.items():
        yield f"{'Once' if count == 1 else f'{count:,} times'}, {what}"


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"

"""The performance targets. Each is a ratio between figures from one run of the harness."""

import operator
from collections.abc import Iterator

import attrs

from benchmarks.plan import AUTOGEN, BARE, CONTENDERS, LANGCHAIN_SQLITE, OURS, OURS_DURABLE, PEERS
from benchmarks.results import Results

_RELATIONS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le, "<": operator.lt}
_STORES = {OURS: "in memory", OURS_DURABLE: "durable"}
# Ten times the work "in step" may cost this much: tenfold, with the margin that W and http have.
_IN_STEP = 13
# The most that counts as level, over the first tenth's figure.
_LEVEL = 1.1


@attrs.frozen
class Target:
    """`ratio` is None if a figure for it wasn't measured."""

    name: str
    ratio: float | None
    relation: str
    bound: float

    def verdict(self, shrink: int) -> str:
        if self.ratio is None:
            return "not measured"
        if shrink > 1:
            return "not judged"
        return "pass" if _RELATIONS[self.relation](self.ratio, self.bound) else "miss"


def targets(results: Results) -> list[Target]:
    groups = (_overhead, _memory, _http, _steadiness, _scaling)
    return [target for group in groups for target in group(results)]


def _over(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or not bottom else top / bottom


def _overhead(results: Results) -> Iterator[Target]:
    def cpu(contender: str, size: int = 1000) -> float | None:
        return results.median("W", size, contender, "cpu_us")

    for peer, us, factor in (
        (AUTOGEN, OURS, 4),
        (AUTOGEN, OURS_DURABLE, 2),
        (LANGCHAIN_SQLITE, OURS_DURABLE, 15),
    ):
        name = f"CPU per run, W at 1,000: {CONTENDERS[peer].title} / ours {_STORES[us]}"
        yield Target(name, _over(cpu(peer), cpu(us)), "≥", factor)
    for us, store in _STORES.items():
        name = f"CPU per run, {store}: W at 10,000 / at 100"
        yield Target(name, _over(cpu(us, 10_000), cpu(us, 100)), "≤", 1.3)


def _memory(results: Results) -> Iterator[Target]:
    theirs = results.median("M", 2000, AUTOGEN, "kib")
    for us, store in _STORES.items():
        ours = results.median("M", 2000, us, "kib")
        yield Target(f"Memory per live run: AutoGen / ours {store}", _over(theirs, ours), ">", 1)
    for us, store in _STORES.items():
        peak = results.median("hold", 50_000, us, "peak_rss_mib")
        yield Target(f"50,000 live runs, {store}: peak memory / 1 GiB", _over(peak, 1024), "<", 1)


def _http(results: Results) -> Iterator[Target]:
    def cpu(contender: str, streams: int) -> float | None:
        return results.median("http", streams, contender, "cpu_us")

    for streams in (64, 512):
        name, ours = f"CPU per run, {streams} HTTP streams", cpu(OURS_DURABLE, streams)
        yield Target(f"{name}: bare loop / ours durable", _over(cpu(BARE, streams), ours), "≥", 1)
        theirs = [cpu(peer, streams) for peer in PEERS]
        best = None if None in theirs else min(theirs)
        yield Target(f"{name}: best peer / ours durable", _over(best, ours), "≥", 2)
    growth = _over(cpu(OURS_DURABLE, 512), cpu(OURS_DURABLE, 64))
    yield Target("CPU per run, durable: 512 HTTP streams / 64", growth, "≤", 1.3)


def _steadiness(results: Results) -> Iterator[Target]:
    for what, figure in (("memory", "rss_growth"), ("open files", "open_files_growth")):
        growth = results.median("soak", 100_000, OURS_DURABLE, figure)
        yield Target(f"Soak, {what}: highest tenth / first tenth", growth, "≤", _LEVEL)
    for workload, source in (("burst-loop", "one task"), ("burst-tasks", "10,000 tasks")):
        for us, store in _STORES.items():
            share = results.median(workload, 10_000, us, "stall_share")
            yield Target(f"Burst from {source}, {store}: longest stall / its time", share, "≤", 0.1)


def _scaling(results: Results) -> Iterator[Target]:
    for name, workload, small, figure in (
        ("CPU of a run: 1,000 turns / 100", "turns", 100, "cpu_ms"),
        ("Memory of a run: 1,000 turns / 100", "turns", 100, "peak_heap_kib"),
        ("Time to start: 100,000 stored runs / 10,000", "start", 10_000, "wall_ms"),
        ("Memory to start: 100,000 stored runs / 10,000", "start", 10_000, "added_kib"),
    ):
        pair = [results.median(workload, n, OURS_DURABLE, figure) for n in (10 * small, small)]
        yield Target(name, _over(*pair), "≤", _IN_STEP)

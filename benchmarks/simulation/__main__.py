"""Simulate the whole runtime from seeds. It exits 1 if a rule was broken."""

import argparse
import hashlib
import json
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

from benchmarks.simulation.generator import history_of
from benchmarks.simulation.history import TroubleKind
from benchmarks.simulation.runner import all_edges, shrink, simulate

FAULTS = (
    "client's reply lost",
    "handover of a request",
    *("crash before a commit", "crash after a commit", "crash with an answer lost"),
    *("stop by suspend", "stop by cancel", "stop by leave", "command on a stopped store"),
    *get_args(TroubleKind),
    *("record refused", "outage", "rate limit", "bad key", "stall", "busy", "summary"),
    *("tool raises", "tool hangs", "worker lost", "clock jumps", "reload", "reply lost"),
    *("result rejected", "limit pauses", "update", "fork", "tried again"),
    *("opened without the host's code", "group retried", "schema broken", "hook meddles"),
    *("hook rewrites a call", "hook rewrites a request", "hook asks twice", "no store on disk"),
    *("command passes", "command fails", "command hangs"),
    *("agent exits", "agent hangs", "agent's session loaded", "agent's session lost"),
    *("MCP task", "task working", "task input_required", "task completed", "task cancelled"),
)
# With this many seeds, a fault or an edge that never fires means that the simulation is at fault.
_LONG_RUN = 2000
_MOST_SHRUNK = 3
# A seed takes about a second of CPU.
_SPIN_SECONDS = 60


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=100, help="how many seeds to run")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--trace", action="store_true", help="print a failure's shrunk trace")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")

    digest, began = hashlib.sha256(), time.process_time()
    faults, edges = Counter(dict.fromkeys(FAULTS, 0)), Counter(dict.fromkeys(all_edges(), 0))
    broken: dict[str, list[int]] = {}
    for seed in range(options.seed, options.seed + options.seeds):
        with _failing_on_a_spin(seed):
            result = simulate(history_of(seed))
        digest.update(result.digest.encode())
        faults.update(result.faults)
        edges.update(result.edges)
        if result.violation:
            if result.violation.rule not in broken and len(broken) < _MOST_SHRUNK:
                _explain(seed, result.violation.rule, options.trace)
            broken.setdefault(result.violation.rule, []).append(seed)
    never = [name for counts in (faults, edges) for name, count in counts.items() if not count]
    report = {
        "seed": options.seed,
        "seeds": options.seeds,
        "digest": digest.hexdigest(),
        "crashes": sum(count for name, count in faults.items() if name.startswith("crash")),
        "violations": sum(map(len, broken.values())),
        "seeds_by_rule": broken,
        "faults": faults,
        "edges": edges,
        "never_fired": never,
    }
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        for name, count in (*faults.items(), *edges.items()):
            print(f"{count:>10,}  {name}")
        for rule, seeds in broken.items():
            print(f"Broken by {len(seeds)} seeds, such as {seeds[0]}: {rule}")
        print(
            f"{options.seeds:,} seeds, {report['crashes']:,} crashes and {report['violations']} "
            f"violations in {time.process_time() - began:.0f} s of CPU; digest {report['digest']}"
        )
    return int(bool(broken or (never and options.seeds >= _LONG_RUN)))


@contextmanager
def _failing_on_a_spin(seed: int) -> Iterator[None]:
    """No rule can judge a runtime that is always busy, as virtual time then stands still."""

    def give_up(*_: object) -> None:
        print(f"Seed {seed} spins for ever.", _replay(seed), sep="\n", file=sys.stderr, flush=True)
        os._exit(1)  # the runtime would take an exception for a child's

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, _SPIN_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _replay(seed: int) -> str:
    return f"Replay it with: python -m benchmarks.simulation --seed {seed} --seeds 1 --trace"


def _explain(seed: int, rule: str, shows_trace: bool) -> None:
    history = shrink(history_of(seed), rule)
    result = simulate(history, keeps_trace=shows_trace)
    assert result.violation
    head = repr(history).partition("steps=(")[0]
    lines = [
        f"Seed {seed} breaks a rule: {rule}. {result.violation.detail}",
        f"{head}steps=(",
        *(f"    {step}," for step in history.steps),
        "))",
        *(result.trace or ()),
        _replay(seed),
    ]
    print(*lines, sep="\n", end="\n\n", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())

"""Throughput on one Ray worker and on two, and the supervisor's CPU for each remote run.

    python -m benchmarks.cluster [--runs N] [--rounds N]

It starts a cluster of its own, in a namespace with no network. It needs two idle cores, and exits
with 1 if two workers give less than 1.5 times the throughput of one.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from statistics import median

import trio

from subagents import open_supervisor
from subagents.testing import ScriptedModel, call
from tests.support.cluster import NoNamespace, is_isolated, isolated, ray_cluster

TARGET = 1.5
BUSY_STEPS = 1_000_000


def compute(steps: int) -> int:
    """Pure Python, so it holds one process's GIL."""
    return sum(step * step % 7 for step in range(steps))


@asynccontextmanager
async def open_host(address, workers, steps, at_once):
    """Each run is a model call, a tool call and another model call, and is stored on disk."""
    limits = {"maxConcurrent": at_once, "maxChildrenPerAgent": 1_000_000}
    config = {
        "agents": {"defaults": {"model": "bench/script", "subagents": limits}},
        "cluster": {"ray": {"address": address, "workers": workers}},
    }
    models = {"bench/script": ScriptedModel(call("compute", steps=steps), report)}
    with tempfile.TemporaryDirectory() as state:
        async with open_supervisor(
            config, state_dir=state, tools=[compute], models=models
        ) as supervisor:
            yield supervisor.requester()


def report(request):
    return request.messages[-1].text


async def measure(address, *, workers, steps, at_once, runs, rounds):
    """The medians of runs a second, and of this process's CPU seconds a run."""
    expected, rates, costs = str(compute(steps)), [], []
    async with open_host(address, workers, steps, at_once) as me:

        async def run_some(count):
            for _ in range(count):
                outcome = await (await me.spawn("Compute")).wait()
                if outcome.result != expected:
                    raise SystemExit(f"a run went wrong: {outcome}")

        for each in (1, *[max(1, runs // at_once)] * rounds):
            began, cpu = time.perf_counter(), time.process_time()
            async with trio.open_nursery() as nursery:
                for _ in range(at_once):
                    nursery.start_soon(run_some, each)
            rates.append(each * at_once / (time.perf_counter() - began))
            costs.append((time.process_time() - cpu) / (each * at_once))
    return median(rates[1:]), median(costs[1:])  # the first round only warms up


async def main(address, runs, rounds):
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, median of {rounds} rounds")
    rates = []
    for workers in (1, 2):
        rate, _ = await measure(
            address, workers=workers, steps=BUSY_STEPS, at_once=8, runs=runs, rounds=rounds
        )
        rates.append(rate)
        print(f"CPU-bound tool, {workers} worker(s): {rate:.1f} runs/s")
    print(f"Two workers against one: {rates[1] / rates[0]:.2f}x (target {TARGET}x)")
    for at_once, count in ((200, runs * 10), (1, runs)):
        _, cost = await measure(
            address, workers=2, steps=0, at_once=at_once, runs=count, rounds=rounds
        )
        print(
            f"Supervisor's CPU, {at_once} at once: {cost * 1000:.2f} ms a run, "
            f"so an estimated {1 / cost:.0f} runs/s on one core"
        )
    return rates[1] >= TARGET * rates[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=120, help="CPU-bound runs in a round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if min(options.runs, options.rounds) < 1:
        parser.error("--runs and --rounds must be at least 1")
    if not is_isolated():
        try:
            command = isolated(sys.executable, *sys.orig_argv[1:])
        except NoNamespace as why:
            sys.exit(str(why))
        os.execvp(command[0], command)
    with ray_cluster(nodes=2, cpus=1) as nodes:
        met = trio.run(main, nodes.address, options.runs, options.rounds)
    sys.exit(0 if met else 1)

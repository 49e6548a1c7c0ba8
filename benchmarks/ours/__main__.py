"""Runs one workload once, in this process, and prints its figures as JSON."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import trio

from benchmarks.ours import compared, controls, groups, growth, latency, pressure, tenants, waiting
from subagents.config.clouds import MESSAGES, RESPONSES

WORKLOADS = {
    "W": compared.work,
    "M": compared.memory,
    "streams": compared.streams,
    "streams-responses": partial(compared.streams, api=RESPONSES),
    "streams-messages": partial(compared.streams, api=MESSAGES),
    "streams-dashboard": partial(compared.streams, dashboard=True),
    "hold": pressure.hold,
    "latency": latency.in_process,
    "serve": latency.under_serve,
    "burst-loop": pressure.burst_from_one_task,
    "burst-tasks": pressure.burst_from_many_tasks,
    "soak": growth.soak,
    "turns": growth.turns,
    "start": growth.start,
    "outage": waiting.outage,
    "rate-limit": waiting.rate_limit,
    "approvals": waiting.approvals,
    "group": groups.accept,
    "long-queue": groups.long_queue,
    "pause": controls.pause,
    "pause-and-finish": partial(controls.pause, finishes_all=True),
    "restarts": controls.restarts,
    "requests-on-disk": controls.requests_on_disk,
    "tenants": tenants.many,
    "tenants-neighbour": tenants.neighbour,
}
_NEED_A_DISK = (
    "serve",
    "start",
    "approvals",
    "pause",
    "pause-and-finish",
    "restarts",
    "requests-on-disk",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ours", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("size", type=int, help="runs, streams or turns")
    parser.add_argument("--durable", action="store_true", help="keep state on disk, under TMPDIR")
    parser.add_argument("--server-python", help="for serve: the one that runs the server")
    options = parser.parse_args()
    if options.size < 1:
        parser.error("size must be at least 1")
    if options.workload in _NEED_A_DISK and not options.durable:
        parser.error(f"{options.workload} needs --durable")
    workload = WORKLOADS[options.workload]
    if options.server_python:
        if options.workload != "serve":
            parser.error("--server-python is for serve")
        workload = partial(workload, python=options.server_python)
    with tempfile.TemporaryDirectory() as folder:
        state_dir = Path(folder) if options.durable else None
        print(json.dumps(trio.run(workload, options.size, state_dir)))


if __name__ == "__main__":
    main()

"""Runs a second and CPU for each run: on SQLite, on PostgreSQL, and for two peers on PostgreSQL."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import uuid
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import psutil

from benchmarks import environments
from benchmarks.meter import Figures, WorkNotDone
from benchmarks.postgres import contender, servers
from benchmarks.postgres.link import Link

_SQLITE, _LOCAL, _DISTANT = "SQLite", "PostgreSQL", "PostgreSQL, 1 ms away"
_PEERS = {"DBOS": "dbos", "LangGraph": "langgraph"}
_PEER_ENVIRONMENT = "on-postgres"


def _cpu_of(server: servers.Server) -> float:
    """The seconds of all of its processes, living and ended."""
    first = psutil.Process(server.process.pid)
    seconds = sum(first.cpu_times()[:4])
    for process in first.children():
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:2])
    return seconds


def _measure(
    server: servers.Server, python: object, name: str, place: str, runs: int, at_once: int
) -> Figures:
    command = [python, "-m", contender.__name__, name, place, runs, at_once]
    marks, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), text=True, **pipes) as process:
        for line in process.stdout:
            if line.startswith("{"):
                marks.append((json.loads(line), _cpu_of(server)))
                print(file=process.stdin, flush=True)
    if process.returncode:
        raise WorkNotDone(f"{name} ended with status {process.returncode}")
    (_, before), (figures, after) = marks
    figures["server_cpu_us"] = (after - before) / runs * 1e6
    print(name, {key: round(value) for key, value in figures.items()}, file=sys.stderr)
    return figures


def _new_database(server: servers.Server, url: str) -> str:
    server.sql(f"CREATE DATABASE {(name := f'd{uuid.uuid4().hex}')}")
    return url.replace("/postgres?", f"/{name}?")


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000, help="ours, in each round (10000)")
    parser.add_argument("--peer-runs", type=int, default=1000, help="0 leaves the peers out (1000)")
    parser.add_argument("--at-once", type=int, default=1000, help="(1000)")
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown (3)")
    parser.add_argument("--peer-python", type=Path, help="default: one installed for the purpose")
    options = parser.parse_args()
    rounds: dict[str, list[Figures]] = defaultdict(list)
    with servers.postgres() as server, closing(Link(server.port, delay=0.001)) as link:
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as folder:
                for title, place in {
                    _SQLITE: folder,
                    _LOCAL: _new_database(server, server.url),
                    _DISTANT: _new_database(server, link.url),
                }.items():
                    load = options.runs, options.at_once
                    rounds[title].append(_measure(server, sys.executable, "ours", place, *load))
            for title, name in _PEERS.items() if options.peer_runs else ():
                python = options.peer_python or environments.python_for(
                    _PEER_ENVIRONMENT, environments.DEFAULT_HOME
                )
                url, load = _new_database(server, server.url), (options.peer_runs, options.at_once)
                rounds[title].append(_measure(server, python, name, url, *load))
    _print_table(rounds)


def _print_table(rounds: dict[str, list[Figures]]) -> None:
    medians = {
        title: [
            statistics.median(figures[key] for figures in each)
            for key in ("runs_per_second", "cpu_us", "server_cpu_us")
        ]
        for title, each in rounds.items()
    }
    print(
        "| | Runs a second | Share of SQLite's | Host CPU, µs | Server CPU, µs | Both, times ours |"
    )
    print("|---|---|---|---|---|---|")
    for title, (rate, host, server) in medians.items():
        share, times = rate / medians[_SQLITE][0], (host + server) / sum(medians[_LOCAL][1:])
        print(
            f"| {title} | {rate:,.0f} | {share:.2f} | {host:,.0f} | {server:,.0f} | {times:.1f} |"
        )


if __name__ == "__main__":
    main()

"""One run of many tool calls in a small window, against a server that enforces it.

A first run is killed 20 times, and must lose nothing. Two more, of the full size and a tenth of it,
show whether cost follows a run's length. Exits with 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import trio

from benchmarks.meter import Figures, expect
from tests.support.provider import Provider, Reply, Request
from tests.support.window import WindowedModel, asks_for_summary, work_tool

WINDOW = 32_000
KILLS = 20
STEER = "Keep this in mind to the very end."
_RESUMES = 9
_TURNS_BETWEEN_RESUMES = 5
_PATIENCE_SECONDS = 1800


async def _host(config: dict, state_dir: str, is_new: bool) -> None:
    """Start the run or resume it. Prints when it began to open its store, and then the outcome."""
    import subagents.models.http_models  # noqa: F401 (importing is no part of a resume)
    from subagents import open_supervisor

    async with open_supervisor(config):
        pass
    print(time.monotonic(), flush=True)
    async with open_supervisor(config, tools=[work_tool()], state_dir=state_dir) as supervisor:
        run = await supervisor.requester().spawn("Do every step.", idempotency_key="the run")
        if is_new:
            await run.steer(STEER)
        outcome = await run.wait()
        print(json.dumps([outcome.status, outcome.result]), flush=True)


class Trial:
    """A server, a store, and a host process that can be killed while a request is held."""

    def __init__(self, calls: int, server: Provider, state_dir: str) -> None:
        self.model = WindowedModel(calls, WINDOW)
        self.last_request: Request | None = None
        self.holds_a_summary = False
        self.resume_ms: list[float] = []
        self._server, self._state_dir = server, state_dir
        self._first_request_at: float | None = None
        self._host: subprocess.Popen | None = None
        self._opened_at = 0.0
        self._hold_at, self._held, self._gate = 0, threading.Event(), threading.Event()
        server.respond = self._respond

    def start(self, until_step: int) -> None:
        model = {"id": "big", "contextWindow": WINDOW, "cost": {"input": 1, "output": 1}}
        config = self._server.config(model, budget={"turns": 10**6})
        config["tools"] = {"profile": "minimal"}
        self._hold_at, self._first_request_at = until_step, None
        arguments = ["--host", json.dumps(config), self._state_dir, *["new"] * (not self._host)]
        command = [sys.executable, "-m", "benchmarks.long_run", *arguments]
        self._host = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self._opened_at = float(self._host.stdout.readline())

    def wait(self) -> psutil.Process:
        """Wait until the run is held at the step that was named."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._held.wait(0.2):
            expect("the host's exit", self._host.poll(), None)
            expect("a run that is stuck", time.monotonic() > deadline, False)
        self._held.clear()
        return psutil.Process(self._host.pid)

    def go_on(self, until_step: int) -> None:
        self._hold_at, gate, self._gate = until_step, self._gate, threading.Event()
        gate.set()

    def restart(self, until_step: int) -> None:
        self.kill()
        self.start(until_step)

    def kill(self) -> None:
        if self._host:
            self._host.kill()
            self._host.wait()
            self._host.stdout.close()
        self.go_on(0)

    def outcome(self) -> list[str]:
        return json.loads(self._host.stdout.readline())

    def _respond(self, request: Request) -> Reply:
        if self._first_request_at is None:
            self._first_request_at = time.monotonic()
            self.resume_ms.append((self._first_request_at - self._opened_at) * 1e3)
        self._server.requests.clear()
        self.last_request, reply = request, self.model(request)
        if 0 < self._hold_at <= self.model.step and (
            not self.holds_a_summary or asks_for_summary(request)
        ):
            reply.gate, self._hold_at = self._gate, 0
            self._held.set()
        return reply


@contextmanager
def _trial(calls: int) -> Iterator[Trial]:
    with Provider() as server, tempfile.TemporaryDirectory() as state_dir:
        trial = Trial(calls, server, state_dir)
        try:
            yield trial
        finally:
            trial.kill()


def killed(calls: int, kills: int) -> Figures:
    """Every other kill comes while a summary is being written."""
    stops = [calls * kill // (kills + 1) for kill in range(1, kills + 1)]
    with _trial(calls) as trial:
        trial.start(stops[0])
        for number, stop in enumerate([*stops[1:], 0]):
            trial.wait()
            trial.holds_a_summary = number % 2 == 0
            trial.restart(stop)
        status, result = trial.outcome()
    model = trial.model
    return {
        "status": status,
        "calls": model.step,
        "overflows": model.overflows,
        "has_fact": "FACT-3" in result,
        "has_steer": STEER in trial.last_request.text,
        "summary_share": model.summaries / (model.summaries + model.turns),
    }


def costs(calls: int, timed: int) -> Figures:
    """CPU over the last `timed` turns of one unbroken process, its memory, and then resumes."""
    with _trial(calls + 10 * _RESUMES * _TURNS_BETWEEN_RESUMES) as trial:
        trial.start(calls - timed)
        before = sum(trial.wait().cpu_times()[:2])
        trial.go_on(calls)
        host = trial.wait()
        cpu, rss = sum(host.cpu_times()[:2]) - before, host.memory_info().rss
        for _ in range(_RESUMES):
            trial.restart(trial.model.step + _TURNS_BETWEEN_RESUMES)
            trial.wait()
    resume_ms = statistics.median(trial.resume_ms[1:])
    return {"cpu_ms_per_turn": cpu / timed * 1e3, "rss_mib": rss / 2**20, "resume_ms": resume_ms}


def main() -> int:
    if sys.argv[1:2] == ["--host"]:
        trio.run(_host, json.loads(sys.argv[2]), sys.argv[3], len(sys.argv) > 4)
        return 0
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_run", description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000, help="at least 1,000")
    calls = parser.parse_args().calls
    if calls < 1000:
        parser.error("--calls must be at least 1,000, so that summaries fall between the kills")
    run = killed(calls, KILLS)
    print(f"{calls:,} calls, killed {KILLS} times: {json.dumps(run)}", flush=True)
    wanted = {"status": "success", "calls": calls, "overflows": 0}
    is_whole = wanted.items() <= run.items() and run["has_fact"] and run["has_steer"]
    verdicts = {
        "It succeeds, with no overflow, its fact and its steer": is_whole,
        "Summaries are under a tenth of the calls": run["summary_share"] < 0.1,
    }
    short, long = (costs(size, calls * 8 // 100) for size in (calls // 10, calls))
    for name, value in long.items():
        ratio = value / short[name]
        verdicts[f"{name}: {value:.2f} / {short[name]:.2f} = {ratio:.2f}, within 1.3"] = (
            ratio <= 1.3
        )
    for target, is_met in verdicts.items():
        print("pass" if is_met else "MISS", target)
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())

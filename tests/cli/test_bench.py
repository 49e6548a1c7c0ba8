import os
import pty
import signal
from pathlib import Path

import pytest

from subagents.bench.load import Percentiles, percentiles
from tests.cli.shell import finish, read_until, until


@pytest.mark.parametrize("store", ["memory", "durable"])
def test_every_run_is_done_and_announced(shell, store):
    ended = shell.call("bench", "--runs=60", "--concurrency=7", f"--store={store}", "--json")
    [report] = ended.lines
    assert (ended.code, ended.err) == (0, "")
    assert (report["store"], report["concurrency"]) == (store, 7)
    assert report["statuses"] == {"success": 60}
    assert (report["modelCalls"], report["toolCalls"], report["announces"]) == (120, 60, 60)
    assert 0 < report["spawnMs"]["p50"] <= report["runMs"]["p50"] <= report["runMs"]["max"]


def test_a_run_lasts_for_its_two_model_calls_and_waits_for_its_turn(shell):
    [report] = shell.call("bench", "--runs=4", "--concurrency=2", "--latency=0.03", "--json").lines
    assert report["runMs"]["p50"] >= 60
    assert report["seconds"] >= 0.12


def test_failing_calls_are_retried_and_their_runs_are_announced(shell, quick_retries):
    [report] = shell.call("bench", "--runs=5", "--failure-rate=1", "--json").lines
    assert report["statuses"] == {"failure": 5}
    assert (report["modelCalls"], report["toolCalls"], report["announces"]) == (15, 0, 5)


def test_the_summary_has_outcomes_and_percentiles(shell):
    lines = shell.call("bench", "--runs=3").out.splitlines()
    assert "Runs        3, 3 at a time, durable store" in lines
    assert "Outcomes    3 success; 3 announced" in lines
    assert ["Milliseconds", "p50", "p90", "p99", "max"] in [line.split() for line in lines]


def test_percentiles_are_by_nearest_rank():
    assert percentiles(range(200, 0, -1)) == Percentiles(100e3, 180e3, 198e3, 200e3)
    assert percentiles([2]) == Percentiles(2e3, 2e3, 2e3, 2e3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--runs=0"], "--runs takes a number from 1 to"),
        (["--concurrency=1000000"], "--concurrency takes a number from 1 to 100,000"),
        (["--latency=nan"], "--latency takes a number from 0 to 120"),
        (["--failure-rate=5"], "--failure-rate takes a number from 0 to 1"),
        (["--directory=missing"], "missing can't be used: No such file"),
        (["--directory=.", "--store=memory"], "--directory is for --store durable"),
    ],
)
def test_bad_options_are_refused(shell, arguments, message):
    assert shell.call("bench", *arguments).refusal.startswith(message)


def test_a_terminal_shows_progress_and_ctrl_c_leaves_no_files(shell, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    (disk := Path("disk")).mkdir()
    screen, terminal = pty.openpty()
    shell.callback(os.close, screen)
    shell.callback(os.close, terminal)
    process = shell.start(
        "bench", "--runs=777", "--latency=100", "--directory=disk", stderr=terminal
    )
    read_until(screen, "/777")
    until(lambda: list(disk.glob("*/subagents.db")))
    process.send_signal(signal.SIGINT)
    read_until(screen, "stopped by SIGINT")
    assert finish(process).code == 130
    assert list(disk.iterdir()) == []

import json
import os
import pty
import re
import signal
from pathlib import Path

import pytest

from subagents.tools.shell.child_mark import MARK_VARIABLE
from tests.cli.shell import finish, read_until, until


@pytest.mark.parametrize("store", ["memory", "durable"])
def test_every_run_is_done_and_announced(shell, store):
    ended = shell.call("bench", "--runs=60", "--concurrency=7", f"--store={store}", "--json")
    [report] = ended.lines
    assert (ended.code, ended.err) == (0, "")
    assert (report["target"], report["workload"]["concurrency"]) == (f"{store} store", 7)
    assert report["statuses"] == {"success": 60}
    assert report["announced"] == {"ok": True, "once": 60, "missing": 0, "extra": 0}
    spawn, run = report["latency_ms"]["spawn"], report["latency_ms"]["run"]
    assert 0 < spawn["p50"] <= run["p50"] <= run["max"]


def test_a_run_lasts_for_its_two_model_calls_and_waits_for_its_turn(shell):
    [report] = shell.call("bench", "--runs=4", "--concurrency=2", "--latency=0.03", "--json").lines
    assert report["latency_ms"]["run"]["p50"] >= 60
    assert report["seconds"] >= 0.12


def test_runs_whose_calls_fail_are_announced(shell, quick_retries):
    [report] = shell.call("bench", "--runs=5", "--failure-rate=1", "--json").lines
    assert report["statuses"] == {"failure": 5}
    assert report["announced"]["once"] == 5


def test_the_summary_has_outcomes_and_percentiles(shell):
    lines = shell.call("bench", "--runs=3").out.splitlines()
    assert "Runs        3, 3 at a time, durable store" in lines
    assert "Outcomes    3 success; 3 announced" in lines
    assert "Milliseconds count p50 p90 p99 p99.9 max" in [" ".join(x.split()) for x in lines]
    assert "closed loop, which hides stalls" in lines[-1]


@pytest.mark.slow
def test_an_open_loop_gives_every_latency_and_a_page_that_loads_nothing(shell):
    load = ("--rate=40", "--duration=0.25", "--arrivals=even", "--steer=1", "--kill=1")
    ended = shell.call("bench", *load, "--slo=run.p99.9<10m", "--json", "--report=out.html")
    [report] = ended.lines
    assert (ended.code, report["runs"], report["announced"]["once"]) == (0, 10, 10)
    names = ["spawn", "queue", "first_text", "steer", "kill", "run", "announce"]
    assert list(report["latency_ms"]) == names
    kill = report["latency_ms"]["kill"]
    assert 0 < kill["p50"] <= kill["p99"] <= kill["p999"] <= kill["max"]
    assert report["timeline"][-1]["memory_mib"] > 10
    page = Path("out.html").read_text()
    assert "run.p99.9&lt;10m" in page
    sources = re.findall(r'(?:src|href)="([^",]*)', page)
    assert sources == ["data:", *["data:image/svg+xml;base64"] * 6]


def test_a_missed_objective_or_a_regression_exits_with_1(shell):
    load = ("bench", "--rate=10", "--duration=0.2", "--arrivals=even", "--latency=0.05")
    missed = shell.call(*load, "--slo", "run.p50 < 99ms", "--json")
    assert (missed.code, [each["ok"] for each in missed.lines[0]["slo"]]) == (1, [False, True])
    [earlier] = missed.lines
    earlier["latency_ms"]["run"]["p99"] = 10
    Path("earlier.json").write_text(json.dumps(earlier))
    regressed = shell.call(*load, "--baseline=earlier.json")
    assert (regressed.code, regressed.err) == (1, "")
    assert re.search(r"run\.p99 .* was 10\.0 +REGRESSED", regressed.out)
    assert "another load" in shell.call("bench", "--runs=1", "--baseline=earlier.json").err


def test_a_closed_loop_follows_events_for_an_objective_that_needs_them(shell):
    ended = shell.call("bench", "--runs=2", "--slo=queue.p99<10m", "--json")
    assert (ended.code, ended.lines[0]["latency_ms"]["queue"]["count"]) == (0, 2)


def test_a_row_that_lacks_the_task_which_others_have_is_refused(shell):
    Path("a.jsonl").write_text('{"task": "One"}\n{"taks": "Two"}\n')
    assert 'line 2: it has no "task"' in shell.call("bench", "--each=a.jsonl").refusal


def test_a_search_in_which_no_rate_passes_says_so(shell):
    load = ("--rate=40", "--duration=0.1", "--latency=0.01")
    ended = shell.call("bench", *load, "--find-max", "--slo=run.p50<1ms")
    assert (ended.code, ended.out.splitlines()[-1]) == (1, "No rate met the objectives.")
    assert ended.err == "40 runs a second: missed\n20 runs a second: missed\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--runs=0"], "--runs takes a number from 1 to"),
        (["--concurrency=1000000"], "--concurrency takes a number from 1 to 100,000"),
        (["--latency=nan"], "--latency takes a number from 0 to 120"),
        (["--failure-rate=5"], "--failure-rate takes a number from 0 to 1"),
        (["--directory=missing"], "missing can't be used: No such file"),
        (["--directory=.", "--store=memory"], "--directory is for --store durable"),
        (["--rate=0"], "--rate takes a number from 0.001 to"),
        (["--duration=5"], "--duration needs --rate"),
        (["--rate=5", "--runs=5"], "--runs is for a closed loop"),
        (["--real-models"], "--real-models needs --total-usd"),
        (["--total-usd=1"], "--total-usd is for --real-models"),
        (["--call=exec {}"], "--call needs --real-tools"),
        (["--real-tools", "--call=exec ls"], "--call takes a tool's name, then a JSON object"),
        (["--find-max"], "--find-max needs an objective"),
        (["--slo=run.p98<1s"], '--slo "run.p98<1s": write it as'),
        (["--slo=run.p99<5"], '--slo "run.p99<5": write it as'),
        (["--slo=kill.p99<1s"], "an --slo for kill needs --kill"),
        (["--slo=queue.p99<1s", "--no-events"], "an --slo for queue or first_text needs events"),
        (["--url=x", "--config=y"], "--config can't be given with --url"),
        (["--report=missing/a.html"], "--report missing/a.html: no file can be written there"),
        ([f"--baseline={__file__}"], f"--baseline {__file__} is not the output of --json"),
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
    until(lambda: list(disk.glob("*/state/subagents.db")))
    process.send_signal(signal.SIGINT)
    read_until(screen, "stopped by SIGINT")
    assert finish(process).code == 130
    assert list(disk.iterdir()) == []


def test_a_sub_agent_cannot_start_real_runs_through_a_test(shell, monkeypatch):
    monkeypatch.setenv(MARK_VARIABLE, "1")
    refusal = shell.call("bench", "--real-models", "--total-usd=1", "--call=x").refusal
    assert "a sub-agent can't use `subagents bench --real-models`" in refusal


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "127.0.0.1:99999", "127.0.0.999"])
def test_a_malformed_url_is_refused(shell, monkeypatch, url):
    monkeypatch.setenv("SUBAGENTS_TOKEN", "of-this-test")
    assert shell.call("bench", f"--url={url}").refusal.startswith("--url")

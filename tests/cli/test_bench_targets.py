"""What `bench` uses of a host's config, app, database and server, and what it leaves alone."""

import signal
import socket
import ssl
import sys
from pathlib import Path

import psycopg
import pytest
import trustme

from subagents.bench.host_config import kept_local
from subagents.bench.provider_replies import PATHS
from subagents.config.loading import load_config
from subagents.errors import StoreError
from subagents.store.postgres.address import Address
from subagents.store.postgres.scratch import drop_namespace
from tests.cli.shell import finish, read_until, until, write_config
from tests.support.provider import Provider, Reply

FEW = ("--rate=40", "--duration=0.1", "--arrivals=even", "--json")
A_CENT_A_CALL = {"id": "big", "cost": {"input": 1000, "output": 0}}
APP = '''
from pathlib import Path

def note(what):
    with Path("seen").open("a") as file:
        print(what, file=file)

async def add(amount: int) -> str:
    """Pay."""
    note(f"paid {amount}")
    return "done"

async def sink(announce):
    note("announced")

async def around_model(request, proceed):
    note(f"{request.model} {request.messages[0].text.splitlines()[-1]}")
    return await proceed(request)

app = {"tools": [add], "on_announce": sink, "around_model": around_model, "state_dir": "state"}
'''


@pytest.fixture
def app(shell, monkeypatch):
    Path("bench_host.py").write_text(APP)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield "--app=bench_host:app"
    del sys.modules["bench_host"]


def measured(shell, *arguments):
    ended = shell.call("bench", *arguments)
    assert ended.code == 0, ended
    return ended.lines[0]


def seen():
    return set(Path("seen").read_text().splitlines())


def test_an_apps_hooks_run_but_none_of_its_models_tools_sink_or_store(shell, app, provider):
    config = provider.config() | {"tools": {"allow": ["exec"]}}
    config["mcp"] = {"servers": {"own": {"command": "touch", "args": [str(Path.cwd() / "mcp")]}}}
    Path("tasks.jsonl").write_text('{"task": "One"}\n{"task": "Two"}\n')
    report = measured(shell, app, write_config(config), "--each=tasks.jsonl", *FEW)
    assert (report["statuses"], report["problems"]) == ({"success": 4}, {})
    assert seen() == {"bench/played One", "bench/played Two"}
    assert (provider.requests, Path("state").exists(), Path("mcp").exists()) == ([], False, False)


def test_real_tools_are_called_when_asked_for(shell, app):
    measured(shell, app, "--real-tools", '--call=add {"amount": 7}', "Pay", *FEW)
    assert seen() == {"bench/played Pay", "paid 7"}


def test_a_call_that_the_tool_refuses_is_reported(shell, app):
    report = measured(shell, app, "--real-tools", '--call=add {"sum": 7}', "--runs=2", "--json")
    [(problem, count)] = report["problems"].items()
    assert (problem.startswith("a tool call failed"), "amount" in problem, count) == (True, True, 2)


@pytest.mark.parametrize(
    ("name", "text", "template", "tasks"),
    [
        ("a.csv", "id,Text\n1,One\n2,Two\n", ["Say {Text}"], {"Say One", "Say Two"}),
        ("a.csv", "id,task\n1,One\n2,Two\n", [], {"One", "Two"}),
        ("a.tab", "id\tTask\n1\tOne\n2\tTwo\n", [], {"One", "Two"}),
        ("a.jsonl", '{"Task": "One"}\n{"Task": "Two"}\n', [], {"One", "Two"}),
        ("a.txt", "One\nTwo\n", [], {"One", "Two"}),
    ],
)
def test_tasks_come_from_a_file_in_turn(shell, app, name, text, template, tasks):
    Path(name).write_text(text)
    measured(shell, app, f"--each={name}", *template, "--runs=3", "--json")
    assert seen() == {f"bench/played {task}" for task in tasks}


def test_a_configs_cluster_is_left_out():
    config = load_config({"cluster": {"ray": {"workers": 3}}})
    assert (config.document.cluster.ray.workers, kept_local(config).document.cluster.ray) == (
        3,
        None,
    )


@pytest.mark.parametrize("limited", ["slots", "provider"])
def test_the_configs_limits_hold_for_the_played_model(shell, provider, limited):
    config = provider.config(maxConcurrent=1 if limited == "slots" else 8)
    config["models"]["providers"]["lab"]["maxConcurrent"] = 1 if limited == "provider" else 8
    load = ("--runs=4", "--turns=1", "--latency=0.1", "--json")
    assert measured(shell, write_config(config), *load)["seconds"] >= 0.4


def test_refused_spawns_are_counted_with_their_reason(shell, provider):
    config = write_config(provider.config(maxChildrenPerAgent=1))
    burst = ("--rate=3", "--duration=1", "--arrivals=bursts")
    report = measured(shell, config, *burst, "--latency=0.2", "--json")
    [(reason, count)] = report["refused"].items()
    assert (report["statuses"], count, "maxChildrenPerAgent" in reason) == ({"success": 1}, 2, True)


def test_real_models_stop_short_of_the_total_and_are_offered_no_real_tool(shell, provider):
    config = write_config(provider.config(A_CENT_A_CALL))
    load = ("--rate=500", "--duration=60", "--json")
    report = measured(shell, config, "--real-models", "--total-usd=0.055", *load)
    assert 2 <= len(provider.requests) <= 5
    assert report["spent_usd"] == pytest.approx(0.01 * len(provider.requests))
    assert "--total-usd" in report["stopped_early"]
    assert {tool for request in provider.requests for tool in request.tools} == {"add"}


def test_the_run_that_learns_the_price_is_never_killed(shell, provider):
    config = write_config(provider.config(A_CENT_A_CALL))
    load = ("--runs=1", "--kill=1", "--json")
    report = measured(shell, config, "--real-models", "--total-usd=1", *load)
    assert (report["statuses"], report["latency_ms"]["kill"]["count"]) == ({"success": 1}, 0)


def test_a_search_that_runs_out_of_money_keeps_to_the_total_and_says_so(shell, provider):
    config = write_config(provider.config(A_CENT_A_CALL))
    search = ("--rate=10", "--duration=0.2", "--arrivals=even", "--find-max")
    real = ("--real-models", "--total-usd=0.025")
    ended = shell.call("bench", config, *real, *search, "--slo=run.p99<10m")
    assert len(provider.requests) == 2
    assert ended.err == "10 runs a second: met\n20 runs a second: cut short\n"
    assert ended.out.splitlines()[-1].startswith("The search ended before it found the limit. 10 ")


@pytest.mark.parametrize("command", [("bench", *FEW), ("list",)])
def test_a_certificate_that_is_not_trusted_is_named(shell, monkeypatch, command):
    monkeypatch.setenv("SUBAGENTS_TOKEN", "t" * 32)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with Provider(tls=tls) as server:
        ended = shell.call(*command, f"--url={server.url.removesuffix('/v1')}")
    assert ended.code and "certificate verify failed" in ended.err


def test_a_load_in_which_every_run_fails_is_a_failure(shell):
    ended = shell.call("bench", "--runs=2", "--failure-rate=1")
    assert ended.code == 1 and "FAILED: none succeeded" in ended.out


def test_a_closed_loop_goes_on_when_a_run_waits_for_an_approval(shell, provider):
    config = write_config(provider.config() | {"tools": {"allow": ["read"], "ask": ["read"]}})
    call = ("--real-tools", '--call=read {"path": "a"}')
    ended = shell.call("bench", config, *call, "--runs=2", "--concurrency=1", "--drain=0", "--json")
    assert ended.code == 1  # no run ended
    report = ended.lines[0]
    [(problem, count)] = report["problems"].items()
    assert (report["unfinished"], "approval" in problem, count) == (2, True, 2)


def test_a_real_model_with_no_price_is_never_called(shell, provider):
    ended = shell.call("bench", write_config(provider.config()), "--real-models", "--total-usd=1")
    assert ("price" in ended.refusal, provider.requests) == (True, [])


@pytest.mark.slow
@pytest.mark.parametrize("api", PATHS)
def test_the_provider_plays_the_script_over_tls(shell, api):
    script = ("--turns=3", "--pace=100", "--reply-chars=40")
    report = measured(shell, f"--provider={api}", *script, *FEW)
    assert (report["statuses"], report["latency_ms"]["first_text"]["count"]) == ({"success": 4}, 4)
    assert report["latency_ms"]["run"]["p50"] >= 3 * 90


@pytest.mark.slow
def test_a_namespace_is_made_and_dropped_and_one_with_work_is_refused(shell, postgres, provider):
    def schemas():
        with psycopg.connect(postgres.url) as connection:
            names = connection.execute("SELECT nspname FROM pg_namespace").fetchall()
        return {name for (name,) in names if "bench" in name}

    store = (f"--database={postgres.url}", "--namespace=beside-bench")
    assert shell.call("run", write_config(provider.config()), *store, "mine").code == 0
    assert "may hold other work" in shell.call("bench", *store, *FEW).refusal
    report = measured(shell, store[0], *FEW)
    assert (report["statuses"], report["target"]) == ({"success": 4}, "PostgreSQL store")
    assert schemas() == {"subagents_beside-bench"}
    assert shell.call("result", *store).out == "MINE\n"


def test_a_namespace_that_cant_be_dropped_is_named_for_removal():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = Address(f"postgresql://127.0.0.1:{deaf.getsockname()[1]}/gone", "bench-1")
        with pytest.raises(
            StoreError, match='left to remove, with DROP SCHEMA "subagents_bench-1"'
        ):
            drop_namespace(address)


@pytest.mark.slow
def test_a_server_is_measured_and_its_other_work_is_left_alone(shell, provider, monkeypatch):
    monkeypatch.setenv("SUBAGENTS_TOKEN", "of-this-test")
    config = provider.config(A_CENT_A_CALL)
    server = shell.start("serve", "--port=0", write_config(config))
    url = f"--url={read_until(server.stdout.fileno(), 'State and token').split()[2].decode()}"
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    played = (url, f"--provider-port={port}")

    def runs():
        return shell.call("list", url, "--json").lines

    assert f"127.0.0.1:{port}/v1" in shell.call("bench", *played, *FEW).refusal
    config["models"]["providers"]["bench"] = {"baseUrl": f"http://127.0.0.1:{port}/v1"}
    write_config(config)
    assert shell.call("reload", url).code == 0
    provider.script(Reply("Never", end="stall"))
    assert shell.call("spawn", url, "mine", "--label=mine").code == 0
    until(lambda: provider.requests)

    ended = shell.call("bench", *played, *FEW)
    assert ended.code == 0 and "each tool call failed" in ended.err
    report = ended.lines[0]
    counts = {name: found["count"] for name, found in report["latency_ms"].items()}
    assert [name for name, count in counts.items() if count != 4] == ["steer", "kill"]
    assert (report["statuses"], report["problems"]) == ({"success": 4}, {})
    assert report["cpu_us_per_run"] > 0 < report["peak_memory_mib"]
    report = measured(shell, *played, *FEW, "--group-size=2")
    assert (report["statuses"], report["announced"]["once"]) == ({"success": 4}, 2)
    assert len(provider.requests) == 1

    report = measured(shell, url, "--real-models", "--total-usd=0.055", "--runs=50", "--json")
    assert report["statuses"] == {"success": len(provider.requests) - 1}
    assert 0.02 <= report["spent_usd"] <= 0.055
    assert [request.tools for request in provider.requests[1:] if request.tools] == []

    before = len(runs())
    stopped = shell.start("bench", *played, "--runs=3", "--latency=120")
    until(lambda: len(runs()) == before + 3)
    stopped.send_signal(signal.SIGINT)
    assert finish(stopped).code == 130
    assert [run["label"] for run in runs() if run["status"] in ("queued", "running")] == ["mine"]

    monkeypatch.setenv("SUBAGENTS_TOKEN", "wrong")
    assert "token" in shell.call("bench", *played, *FEW).refusal

    monkeypatch.setenv("SUBAGENTS_TOKEN", "of-this-test")
    before = len(runs())
    # One caller, so the second run shows that the first's end was heard.
    bereft = shell.start("bench", *played, "--runs=1000000", "--concurrency=1", "--json")
    until(lambda: len(runs()) >= before + 2)
    server.kill()
    ended = finish(bereft)
    [report] = ended.lines
    assert (ended.code, report["statuses"]["success"] > 0) == (1, True)
    assert url.rpartition("/")[2] in report["lost"]

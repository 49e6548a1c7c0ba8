"""Chains, cooldowns, stalls and overflow, on real sockets. Their timing is tested elsewhere."""

import threading

import pytest

from subagents import open_supervisor, tool
from tests.support.provider import APIS, Reply
from tests.support.provider_calls import lookup, run_task

AN_HOUR = {"retry-after": "3600"}
FAULTS = {
    "limited": (Reply(status=429, headers=AN_HOUR), 1, "HTTP 429"),
    "down": (Reply(status=503), 3, "HTTP 503"),
    "overloaded": (Reply(status=529), 3, "HTTP 529"),
    "mid-stream": (Reply("one two three", error="It broke"), 3, "It broke"),
    "no-events": (Reply(raw=[]), 3, "no events"),
    "cut": (Reply("one two three", end="cut"), 3, "ended before"),
    "unknown": (Reply(status=404), 1, "no such model"),
}


async def test_each_fault_of_the_primary_moves_on_and_is_recorded(server, quick_retries):
    # All at once, so that the back-offs overlap.
    cases = {f"{fault}.{api}": (api, *FAULTS[fault]) for fault in FAULTS for api in APIS}
    server.respond = lambda request: cases[request.model][1] if request.model in cases else "Done"
    primaries = [{"id": name, "api": case[0]} for name, case in cases.items()]
    config = server.config("spare", *primaries, maxConcurrent=len(cases))
    config["agents"]["defaults"]["models"] = {f"lab/{n}": {"fallbacks": ["spare"]} for n in cases}
    async with open_supervisor(config) as supervisor:
        runs = {name: await supervisor.requester().spawn("Go", model=name) for name in cases}
        for name, (_, _, tries, cause) in cases.items():
            outcome = await runs[name].wait()
            assert (outcome.result, outcome.model) == ("Done", "lab/spare"), name
            assert server.models.count(name) == tries, name
            failed, fell_back = outcome.notes
            assert cause in failed
            assert ("(3 times)" in failed) == (tries == 3)
            assert "lab/spare" in fell_back


async def test_a_rate_limit_cools_one_model_and_a_bad_request_cools_nothing(server, api):
    server.script(Reply(status=429, headers=AN_HOUR), model="big")
    server.script(Reply(status=400), model="small")
    async with open_supervisor(server.config("big", "small", "last", api=api)) as supervisor:
        for answered in ("lab/last", "lab/small"):
            run = await supervisor.requester().spawn("Go")
            assert (await run.wait()).model == answered
    assert server.models == ["big", "small", "last", "small"]


async def test_a_bad_key_cools_its_whole_provider(server):
    server.script(Reply(status=401), model="big")
    config = server.config("big", "small")
    config["models"]["providers"]["other"] = server.settings("spare")
    config["agents"]["defaults"]["model"]["fallbacks"].append("other/spare")
    assert (await run_task(config)).model == "other/spare"
    assert server.models == ["big", "spare"]


async def test_only_the_failed_request_is_repeated(server, api):
    server.script(Reply(calls=[("lookup", {"order": 1})]), Reply(status=400), Reply(status=404))
    outcome = await run_task(server.config("big", "small", api=api))
    assert (outcome.status, outcome.result) == ("failure", "order 1 shipped")
    assert "lab/big: the server refused" in outcome.error
    assert "lab/small: the server has no such model" in outcome.error
    assert server.requests[2].steps == server.requests[1].steps


async def test_a_stream_of_keep_alives_stalls_out_and_is_retried(server, quick_retries):
    async with open_supervisor(
        server.config(*({"id": api, "api": api} for api in APIS), stallSeconds=1)
    ) as supervisor:
        for api in APIS:
            server.script(Reply("one two three", end="stall"), model=api)
        runs = [await supervisor.requester().spawn("Go", model=api) for api in APIS]
        for run in runs:
            outcome = await run.wait()
            assert outcome.result == "ok"
            assert "stallSeconds" in outcome.notes[0]
        await server.until(lambda: sum(request.hung_up for request in server.requests) >= 3)


async def test_overflow_moves_to_a_larger_window(server, api):
    server.script(Reply(status=400, error="prompt is too long"), model="big")
    windows = {"big": 8000, "small": 4000, "huge": 100_000}
    models = [{"id": name, "contextWindow": size} for name, size in windows.items()]
    assert (await run_task(server.config(*models, api=api))).model == "lab/huge"
    assert server.models == ["big", "huge"]


async def test_overflow_with_no_larger_window_summarises_old_turns(server, api):
    @tool
    async def page(number: int) -> str:
        """Read a page."""
        return f"page {number} " * 100

    reads = [Reply(calls=[("page", {"number": n})], thinking=f"read {n}") for n in (1, 2)]
    server.script(*reads, Reply(status=400, error="prompt is too long"), "Read page 1", "Done")
    assert (await run_task(server.config(api=api), tools=[page])).result == "Done"
    last = server.requests[-1].text
    assert "Read page 1" in last
    assert "page 1 page 1" not in last
    assert "page 2 " * 100 in last
    assert "read 2" not in server.requests[-1].text, "its signature covers what was removed"


async def test_the_spawns_model_outlasts_a_steer_and_a_restart(server, api, tmp_path):
    first, never = threading.Event(), threading.Event()
    server.script(Reply("Working", gate=first), Reply(gate=never), "Done")
    config = server.config("a", "b", api=api)
    async with open_supervisor(config, state_dir=tmp_path) as supervisor:
        run = await supervisor.requester().spawn("Go", model="lab/b")
        await server.until(lambda: server.requests)
        await run.steer("Also this")
        first.set()
        await server.until(lambda: len(server.requests) == 2)
        await supervisor.suspend()
    async with open_supervisor(config, state_dir=tmp_path) as supervisor:
        outcome = await (await supervisor.get_run(run.run_id)).wait()
    assert (outcome.result, outcome.model) == ("Done", "lab/b")
    assert server.models == ["b", "b", "b"]
    assert server.requests[2].text.count("Also this") == 1


async def test_an_agent_whose_model_is_a_plain_string_keeps_the_default_fallbacks(server):
    server.script(Reply(status=429, headers=AN_HOUR), model="own")
    config = server.config("big", "small", "own")
    config["agents"]["defaults"]["model"]["fallbacks"] = ["lab/small"]
    config["agents"]["list"] = [{"id": "main", "model": "lab/own"}]
    await run_task(config)
    assert server.models == ["own", "small"]


async def test_repeating_one_failing_call_ends_the_run(server, api):
    server.respond = lambda request: Reply(calls=[("lookup", {"order": "none"})])
    outcome = await run_task(server.config(api=api))
    assert (outcome.status, outcome.reason) == ("failure", "loop")
    assert len(server.requests) == 8


@pytest.mark.parametrize("budget", [{"tokens": 2500}, {"usd": 0.0025}])
async def test_a_budget_stops_the_next_call(server, budget):
    server.respond = lambda request: Reply(calls=[("lookup", {"order": 1})], usage=(900, 100))
    config = server.config({"id": "big", "cost": {"input": 1, "output": 1}})
    outcome = await run_task(config, tools=[lookup], budget=budget)
    assert (outcome.reason, outcome.usage.total) == ("budget", 3000)
    assert len(server.requests) == 3

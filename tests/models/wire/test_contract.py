"""What every protocol must do, through whole runs against a loopback provider."""

import base64
import json
import threading

import pytest
import trio

from subagents import ToolOutput, events, open_supervisor, tool
from subagents.domain.transcript import Image, Usage
from tests.support.provider import CHAT, MESSAGES, RESPONSES, Reply
from tests.support.provider_calls import lookup, run_task
from tests.support.provider_types import check_against_sdk

PNG = b"\x89PNG\r\n\x1a\n" + bytes(24)
PHOTO = {"name": "a.png", "content": base64.b64encode(PNG).decode(), "encoding": "base64"}


@tool
async def screenshot() -> ToolOutput:
    """Look at the screen."""
    return ToolOutput("the screen", (Image("image/png", PNG),))


async def test_parallel_calls_are_run_and_answered_in_order(server, api):
    calls = [("lookup", {"order": 17}), ("lookup", {"order": 18})]
    server.script(Reply("Checking.", calls), "Both shipped 📦\u2028on Monday.")
    outcome = await run_task(server.config(api=api))
    assert (outcome.status, outcome.model) == ("success", "lab/big")
    assert outcome.result == "Both shipped 📦\u2028on Monday."
    assert "lookup" in server.requests[0].tools
    assert [(step.kind, step.text) for step in server.requests[1].steps] == [
        ("user", "Check the orders"),
        ("assistant", "Checking."),
        ("call", '{"order": 17}'),
        ("call", '{"order": 18}'),
        ("result", "order 17 shipped"),
        ("result", "order 18 shipped"),
    ]


async def test_text_is_streamed_and_reasoning_is_not(server, api):
    server.script(Reply("one two three", thinking="a private thought"))
    pieces = []
    async with open_supervisor(server.config(api=api)) as supervisor:
        stream = supervisor.events()
        await supervisor.requester().spawn("Count")
        async for event in stream:
            if isinstance(event, events.TextDelta):
                pieces.append(event.text)
            elif isinstance(event, events.ModelAnswered):
                break
    assert len(pieces) > 1
    assert "".join(pieces) == "one two three"


async def test_usage_and_cost_are_exact_with_the_cache_included(server, api):
    server.script(
        Reply(calls=[("lookup", {"order": 1})], usage=(1000, 50, 0, 900)),
        Reply("Done", usage=(1200, 30, 900, 100)),
    )
    cost = {"input": 2, "output": 10, "cacheRead": 0.2, "cacheWrite": 2.5}
    outcome = await run_task(server.config({"id": "big", "cost": cost}, api=api))
    assert outcome.usage == Usage(2200, 80, cache_read=900, cache_write=1000)
    assert outcome.cost == pytest.approx((300 * 2 + 80 * 10 + 900 * 0.2 + 1000 * 2.5) / 1e6)


async def test_usage_that_is_not_reported_is_unknown(server, api):
    server.script(Reply("Done", usage=None))
    priced = {"id": "big", "cost": {"input": 1, "output": 1}}
    outcome = await run_task(server.config(priced, api=api))
    assert (outcome.status, outcome.usage, outcome.cost) == ("success", None, None)


async def test_odd_calls_get_results_and_replay_as_valid_ones(server, api):
    calls = [
        ("lookup", '{"order": 1', "same"),
        ("lookup", "[1]", "functions.lookup:0/" + "x" * 80),
        ("no such tool!", "", "same"),
        ("lookup", {"order": 4}, ""),
    ]
    server.script(Reply(" \n", calls), "Done")
    assert (await run_task(server.config(api=api))).result == "Done"
    sent = [json.loads(s.text) for s in server.requests[1].steps if s.kind == "call"]
    malformed = [{"malformed_arguments": text} for text in ('{"order": 1', "[1]")]
    assert sent == [*malformed, {}, {"order": 4}]
    assert server.requests[1].results[3] == "order 4 shipped"


@pytest.mark.parametrize("sees", [True, False])
async def test_images_go_only_to_a_model_that_takes_them(server, api, sees, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b.png").write_bytes(PNG)
    calls = [("screenshot", {}), ("lookup", {"order": 1}), ("read", {"path": "b.png"})]
    server.script(Reply(calls=calls), "A cat")
    model = {"id": "big", "input": ["text", "image"] if sees else ["text"]}
    config = server.config(model, api=api)
    await run_task(config, tools=[screenshot, lookup], attachments=[PHOTO])
    last = server.requests[1]
    assert sum(step.images for step in last.steps) == 3 * sees
    assert last.text.count(PHOTO["content"]) == 3 * sees
    assert last.text.count("can't view them") == 3 * (not sees)


@pytest.mark.slow
async def test_what_is_sent_fits_the_sdks_own_types(server, api):
    calls = [("screenshot", {}), ("lookup", "{")]
    # Chat's field for reasoning belongs to other vendors, so OpenAI's types lack it.
    server.script(Reply("Looking.", calls, thinking=None if api == CHAT else "Hm."), "A cat")
    model = "claude-opus-4-6" if api == MESSAGES else "gpt-5.2"
    listed = {"id": model, "maxTokens": 9000, "compat": {"supportsPromptCacheKey": True}}
    config = server.config(listed, api=api)
    await run_task(config, tools=[screenshot, lookup], attachments=[PHOTO], thinking="high")
    assert len(server.requests) == 2
    for request in server.requests:
        check_against_sdk(api, request.body)
    with pytest.raises(AssertionError):
        check_against_sdk(api, server.requests[0].body | {"tools": [{"nam": "x"}]})


async def test_a_model_without_tools_is_told_of_earlier_calls_as_text(server, api):
    server.script(Reply(calls=[("lookup", {"order": 1})]), Reply(status=400), "Done")
    plain = {"id": "plain", "compat": {"supportsTools": False}}
    assert (await run_task(server.config("big", plain, api=api))).model == "lab/plain"
    last = server.requests[-1]
    assert not last.tools
    assert [step.kind for step in last.steps] == ["user", "assistant", "user"]
    assert "order 1 shipped" in last.prompts[1]


@pytest.mark.parametrize(("stop", "cause"), [("length", "output cap"), ("refusal", "refused")])
async def test_a_reply_that_was_stopped_runs_no_tool_and_is_still_billed(server, api, stop, cause):
    ran = []

    @tool
    async def erase() -> str:
        """Erase it all."""
        ran.append(True)
        return "erased"

    tries = 3 if stop == "length" else 1
    server.script(*[Reply("So far", [("erase", {})], stop=stop, usage=(70, 30))] * tries)
    outcome = await run_task(server.config(api=api), tools=[erase])
    assert (outcome.status, outcome.result) == ("failure", "So far")
    assert outcome.usage == Usage(70 * tries, 30 * tries)
    assert cause in outcome.error
    assert not ran
    assert len(server.requests) == tries


async def test_a_reply_past_the_limit_is_dropped_without_waiting_for_its_end(server, api):
    server.script(Reply("é" * 3000, end="stall"))
    outcome = await run_task(server.config(api=api, maxReplyBytes=1500))
    assert "maxReplyBytes" in outcome.error
    await server.until(lambda: server.requests[0].hung_up)


@pytest.mark.parametrize("moment", ["before the headers", "mid-stream"])
async def test_a_kill_closes_the_connection(server, api, moment):
    gate = threading.Event() if moment == "before the headers" else None
    server.script(Reply("one two three", end="stall", gate=gate))
    async with open_supervisor(server.config(api=api)) as supervisor:
        run = await supervisor.requester().spawn("Count")
        await server.until(lambda: server.requests and (gate or server.requests[0].streaming))
        await run.kill()
        assert (await run.wait()).status == "killed"
        await server.until(lambda: server.requests[0].hung_up)


async def test_many_streams_run_at_once_and_reuse_their_connections(server, api):
    async with open_supervisor(server.config(api=api, maxConcurrent=40)) as supervisor:
        for total in (40, 80):
            gate = threading.Event()
            server.script(*[Reply("ok", gate=gate)] * 40)
            runs = [await supervisor.requester().spawn("Go") for _ in range(40)]
            await server.until(lambda total=total: len(server.requests) == total)
            gate.set()
            assert {(await run.wait()).result for run in runs} == {"ok"}
    assert len({request.connection for request in server.requests}) == 40
    await server.until(lambda: server.open_connections == 0)


async def test_cancelling_the_host_closes_idle_connections_too(server, api):
    with trio.CancelScope() as scope:
        async with open_supervisor(server.config(api=api)) as supervisor:
            await (await supervisor.requester().spawn("Go")).wait()
            assert server.open_connections == 1
            scope.cancel()
            await trio.sleep_forever()
    await server.until(lambda: server.open_connections == 0)


async def test_a_paused_turn_is_continued(server):
    server.script(Reply("First, ", stop="pause_turn", thinking="Hm."), "then the rest.")
    outcome = await run_task(server.config(api=MESSAGES))
    assert (outcome.result, outcome.usage) == ("First, then the rest.", Usage(20, 10))
    assert [step.kind for step in server.requests[1].steps] == ["user", "thinking", "assistant"]


async def test_anthropic_is_asked_to_cache_the_shared_prefix_and_the_latest_turns(server):
    server.script(*[Reply(calls=[("lookup", {"order": n})]) for n in range(4)], "Done")
    await run_task(server.config(api=MESSAGES))
    body = server.requests[-1].body
    assert "cache_control" in body["system"][0]
    marked = [n for n, m in enumerate(body["messages"]) if "cache_control" in m["content"][-1]]
    assert marked == [6, 8]


def summarised(effort):
    return {"reasoning": {"effort": effort, "summary": "auto"}}


def adaptive(effort):
    thinking = {"type": "adaptive", "display": "summarized"}
    return {"thinking": thinking, "output_config": {"effort": effort}}


def budget(tokens):
    return {"thinking": {"type": "enabled", "budget_tokens": tokens}}


WARM = {"temperature": 0.5}
QWEN = {"id": "q", "compat": {"thinkingFormat": "qwen-chat-template"}}


@pytest.mark.parametrize(
    ("api", "model", "thinking", "expected"),
    [
        (CHAT, {"id": "big"}, None, WARM),
        (CHAT, {"id": "big"}, "off", WARM),
        (CHAT, {"id": "big"}, "xhigh", {"reasoning_effort": "high", **WARM}),
        (CHAT, {"id": "big", "reasoning": False}, "high", WARM),
        (CHAT, {"id": "gpt-4o"}, "high", WARM),
        (CHAT, QWEN, "off", {"chat_template_kwargs": {"enable_thinking": False}, **WARM}),
        (RESPONSES, {"id": "gpt-5"}, "off", {"reasoning": {"effort": "minimal"}}),
        (RESPONSES, {"id": "gpt-5.2"}, "off", {"reasoning": {"effort": "none"}}),
        (RESPONSES, {"id": "gpt-5.3-codex"}, "minimal", summarised("low")),
        (RESPONSES, {"id": "gpt-5.4"}, "xhigh", summarised("xhigh")),
        (MESSAGES, {"id": "claude-sonnet-4-5"}, "off", WARM),
        (MESSAGES, {"id": "claude-sonnet-4-5"}, "high", budget(16_384)),
        (MESSAGES, {"id": "claude-sonnet-4-20250514"}, "low", budget(2048)),
        (MESSAGES, {"id": "claude-sonnet-4-5", "maxTokens": 4000}, "high", budget(3000)),
        (MESSAGES, {"id": "claude-sonnet-4-5", "maxTokens": 1000}, "high", WARM),
        (MESSAGES, {"id": "claude-opus-4-6"}, "xhigh", adaptive("max")),
        (MESSAGES, {"id": "claude-opus-4-7"}, "xhigh", adaptive("xhigh")),
        (MESSAGES, {"id": "claude-opus-4-7"}, "off", {}),
        (MESSAGES, {"id": "claude-opus-5-5"}, "off", adaptive("low")),
    ],
)
async def test_thinking_and_temperature_are_sent_as_the_model_takes_them(
    server, api, model, thinking, expected
):
    config = server.config(model, api=api)
    config["agents"]["defaults"]["models"] = {f"lab/{model['id']}": {"params": WARM}}
    await run_task(config, thinking=thinking)
    keys = "temperature reasoning_effort reasoning thinking output_config chat_template_kwargs"
    body = server.requests[0].body
    assert {key: body[key] for key in keys.split() if key in body} == expected


async def test_compat_overrides_the_table(server):
    compat = {
        "maxTokensField": "max_tokens",
        "supportsUsageInStreaming": False,
        "requiresAssistantAfterToolResult": True,
        "callIdPattern": "[A-Za-z0-9]{9}",
        "extraBody": {"seed": 7},
        "extraAssistantFields": {"prefix": False},
        "extraCallFields": {"signature": "none"},
        "aKeyOfAnotherProgram": True,
    }
    server.script(Reply(calls=[("screenshot", {})]), "Done")
    config = server.config({"id": "gpt-5.2", "maxTokens": 99, "compat": compat})
    await run_task(config, tools=[screenshot])
    body = server.requests[1].body
    assert (body["max_tokens"], body["seed"], "stream_options" in body) == (99, 7, False)
    _, _, calling, result, *rest = body["messages"]
    assert (calling["prefix"], calling["tool_calls"][0]["signature"]) == (False, "none")
    assert len(result["tool_call_id"]) == 9
    assert [message["role"] for message in rest] == ["assistant", "user"]


async def test_a_bad_compat_value_is_named(server):
    outcome = await run_task(server.config({"id": "big", "compat": {"supportsTools": "no"}}))
    assert "compat" in outcome.error
    assert "supportsTools" in outcome.error

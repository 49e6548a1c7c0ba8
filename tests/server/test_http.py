import json

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from subagents.models import Failure, ModelError
from tests.server.site import open_site, until


async def test_a_tool_call_has_the_shape_that_openclaw_clients_read(site):
    body = {"tool": "sessions_spawn", "args": {"task": "say hello"}, "dryRun": False}
    answer = (await site.http.post("/tools/invoke", json=body)).json()
    details = answer["result"]["details"]
    assert answer["ok"] is True
    assert details["status"] == "accepted"
    assert json.loads(answer["result"]["content"][0]["text"]) == details

    answer = await site.http.post("/tools/invoke", json={"tool": "subagents", "action": "wait"})
    [ended] = answer.json()["result"]["details"]["completed"]
    assert (ended["runId"], ended["result"]) == (details["runId"], "hello")


async def test_each_session_key_has_its_own_children(site):
    await site.invoke("sessions_spawn", "cron:nightly", task="hold a")
    assert (await site.invoke("subagents"))["active"] == []
    assert len((await site.invoke("subagents", "cron:nightly"))["active"]) == 1


async def test_a_follow_up_that_fails_is_not_a_bad_request(site):
    run = await site.me.spawn("say hi")
    await run.wait()
    reply = await site.invoke("sessions_send", sessionKey=run.session_key, message="fail badly")
    assert (reply["status"], reply["runStatus"]) == ("error", "failure")


async def test_tool_schemas_are_listed(site):
    tools = (await site.http.get("/tools?style=anthropic")).json()["tools"]
    assert tools == site.me.tool_schemas("anthropic")


def spawn(session="main", **args):
    return json.dumps({"tool": "sessions_spawn", "args": args, "sessionKey": session})


@pytest.mark.parametrize(
    ("request_line", "body", "status", "cause"),
    [
        ("POST /tools/invoke", "", 400, "JSON"),
        ("POST /tools/invoke", "{", 400, "truncated"),
        ("POST /tools/invoke", b"\xff\xfe", 400, "utf-8"),
        ("POST /tools/invoke", "[]", 400, "Expected `object`"),
        ("POST /tools/invoke", "{}", 400, "`tool`"),
        ("POST /tools/invoke", '{"tool": "x", "args": ' + "[" * 9999, 400, "JSON"),
        ("POST /tools/invoke", '{"tool": "subagents", "args": 3}', 400, "one JSON object"),
        ("POST /tools/invoke", '{"tool": "exec"}', 404, "use sessions_spawn"),
        ("POST /tools/invoke", spawn(), 400, "task is required"),
        ("POST /tools/invoke", spawn(task="x", model="nope"), 400, "nope"),
        ("POST /tools/invoke", spawn(task="x", agentId="ghost"), 403, "allowed: main"),
        ("POST /tools/invoke", spawn("agent:main:subagent:1", task="x"), 403, "spawn"),
        ("POST /tools/invoke", spawn("a\nb", task="x"), 400, "session key"),
        ("GET /tools/invoke", None, 405, "Method Not Allowed"),
        ("GET /tools?style=xml", None, 400, "style"),
        ("GET /nothing", None, 404, "/nothing"),
        ("GET /dashboard/app.py", None, 404, "Not Found"),
        ("GET /announces?timeoutSeconds=nan", None, 400, "timeoutSeconds"),
        ("GET /announces?session=x", None, 400, "`session`"),
        ("POST /announces/ack", '{"ids": "x"}', 400, "ids"),
        ("GET /runs?limit=0", None, 400, "limit"),
        ("GET /runs?follow=true&sessionKey=agent:%3F", None, 400, "malformed"),
        ("GET /runs/nope/transcript?follow=true", None, 404, 'no run "nope"'),
        ("POST /runs/nope/kill", None, 404, 'no run "nope"'),
        ("POST /mcp?sessionKey=", "{}", 400, "session key"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_request_is_told_its_cause(site, request_line, body, status, cause):
    response = await site.http.request(*request_line.split(), content=body)
    assert (response.status_code, response.json()["ok"]) == (status, False)
    assert cause in response.json()["error"]["message"]
    assert await site.supervisor.runs() == []


async def test_a_body_saved_with_a_byte_order_mark_is_read(site):
    response = await site.http.post("/tools/invoke", content="\ufeff" + spawn(task="say é"))
    assert response.json()["result"]["details"]["status"] == "accepted"


async def test_an_announce_is_pulled_until_its_own_requester_acknowledges_it(site):
    run = await site.me.spawn("say done")
    [announce] = (await site.http.get("/announces?timeoutSeconds=30")).json()["announces"]
    assert (announce["run_id"], announce["result"]) == (run.run_id, "done")

    await site.http.post("/announces/ack", json={"ids": [announce["id"]], "sessionKey": "other"})
    assert (await site.http.get("/announces")).json()["announces"] == [announce]
    await site.http.post("/announces/ack", json={"ids": [announce["id"]]})
    assert (await site.http.get("/announces")).json()["announces"] == []


async def test_a_wait_whose_client_hangs_up_takes_no_announce(site):
    first, _ = await site.me.spawn("say one"), await site.me.spawn("hold two")

    async def is_pending():
        return [a.id for a in await site.me.announcements()] == [first.run_id]

    async def is_held():
        return not await is_pending()

    await until(is_pending)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: site.invoke("subagents", action="wait", timeoutSeconds=600))
        await until(is_held)
        nursery.cancel_scope.cancel()
    await until(is_pending)


async def test_any_run_can_be_read_steered_and_killed(site):
    run = await site.supervisor.requester("hook:x").spawn("hold a", label="held")
    path = f"/runs/{run.run_id}"
    listed = (await site.http.get("/runs")).json()
    assert [row["label"] for row in listed["runs"]] == ["held"]
    assert listed["load"]["max_concurrent"] == 8
    assert (await site.http.get("/runs?sessionKey=main")).json()["runs"] == []

    assert (await site.http.post(f"{path}/steer", json={"message": " "})).status_code == 400
    assert (await site.http.post(f"{path}/steer", json={"message": "go"})).json()["steered"]
    assert (await site.http.post(f"{path}/kill")).json()["killed"] is True
    assert (await site.http.post(f"{path}/kill")).json()["killed"] is False
    assert (await site.http.post(f"{path}/steer", json={"message": "go"})).json()[
        "steered"
    ] is False
    assert (await site.http.get(path)).json()["run"]["status"] == "killed"
    assert (await site.http.get(f"{path}/transcript")).json()["messages"][0]["text"] == "hold a"
    assert await site.pending() == 1


async def test_events_stream_and_no_text_can_forge_one(site):
    forged = "a\n\nevent: Missed\r\ndata: {}\n\n"
    async with site.stream("/events") as events:
        run = await site.me.spawn("look hold a")
        await events.until("ToolEnded")
        site.puppet.speak("a", forged, None)
        assert (await events.until("TextDelta"))["text"] == forged
        ended = await events.until("StateChanged")
    assert (ended["run_id"], ended["run"]["status"]) == (run.run_id, "success")
    assert "Missed" not in dict(events.seen)


async def test_events_can_be_narrowed_to_one_run_without_text(site):
    run = await site.me.spawn("hold a")
    async with site.stream(f"/events?runId={run.run_id}&text=false") as events:
        await (await site.me.spawn("say other")).wait()
        site.puppet.speak("a", "words", None)
        await events.until("ModelAnswered")
    assert {data["run_id"] for _, data in events.seen} == {run.run_id}
    assert "TextDelta" not in dict(events.seen)


async def test_following_the_runs_gives_all_rows_then_only_changes(site):
    await (await site.me.spawn("say old")).wait()
    run = await site.me.spawn("hold a", cleanup="delete")
    async with site.stream("/runs?follow=true") as events:
        assert len((await events.until("runs"))["runs"]) == 2
        await run.kill()
        update = await events.until("runs", lambda u: u["runs"] and not u["load"]["running"])
        assert [(r["run_id"], r["status"]) for r in update["runs"]] == [(run.run_id, "killed")]
        await site.me.acknowledge(run.run_id)
        await site.me.spawn("hold b")
        assert (await events.until("runs", lambda update: update["gone"]))["gone"] == [run.run_id]


async def test_following_a_transcript_gives_each_message_once_and_voids_a_cut_reply(site):
    run = await site.me.spawn("hold a")
    async with site.stream(f"/runs/{run.run_id}/transcript?follow=true") as events:
        await events.until("run", lambda info: info["status"] == "running")
        await run.steer("look hold b", interrupt=True)
        await events.until("message", lambda message: message["role"] == "tool")
        site.puppet.speak("b", "lost")
        assert await events.until("text") == {"text": "lost", "whole": True}
        site.puppet.speak("b", ModelError("cut", Failure.UNAVAILABLE))
        await events.until("discard")
        site.puppet.speak("b", "kept")
        await events.until("text")
        site.puppet.speak("b", None)
        await events.until("run", lambda info: info["status"] == "success")
        assert await events.rest() == []
    texts = [data.get("text") for name, data in events.seen if name == "message"]
    assert texts == ["hold a", "look hold b", None, "hold b", "kept"]
    assert [name for name, _ in events.seen].count("discard") == 1


async def test_metrics_count_what_happened():
    async with open_site(maxConcurrent=1) as site:
        for task, model in ("look say a", None), ("fail", None), ("say b", "lab/limited"):
            await (await site.me.spawn(task, model=model)).wait()
        for name in "abc":
            await site.me.spawn(f"hold {name}")
        text = (await site.http.get("/metrics")).text
    families = list(text_string_to_metric_families(text))
    value = {
        (sample.name.removeprefix("subagents_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert all(family.type != "unknown" and family.documentation for family in families)
    assert 500 < value.pop(("cooling_seconds", "lab/limited")) <= 600
    expected = {
        ("runs_queued",): 2,
        ("runs_running",): 1,
        ("slots",): 1,
        ("spent_today_usd",): 0.06,
        ("runs_ended_total", "success"): 2,
        ("runs_ended_total", "failure"): 1,
        ("runs_ended_total", "killed"): 0,
        ("run_seconds_count",): 3,
        ("run_seconds_bucket", "+Inf"): 3,
        ("model_calls_total", "lab/puppet", "ok"): 3,
        ("model_calls_total", "lab/limited", Failure.RATE_LIMIT): 1,
        ("fallbacks_total", "lab/limited"): 1,
        ("tokens_total", "lab/puppet", "output"): 600,
        ("cost_usd_total", "lab/puppet"): 0.06,
        ("tool_calls_total", "ok"): 1,
    }
    assert {key: value[key] for key in expected} == pytest.approx(expected)

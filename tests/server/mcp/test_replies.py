"""What makes a reply usable by a real client: its size, progress before it, and tools' hints."""

import gc
import re
from functools import partial
from types import SimpleNamespace

import pytest
import trio

from subagents import open_supervisor
from subagents.runloop import open_plain_nursery
from subagents.server import serve
from subagents.server.mcp import tools as mcp_tools
from tests.server.mcp.test_mcp import connect, finished, heard, use  # noqa: F401

LONG = " ".join(f'"日本語{number}"\\' for number in range(2500))


async def small(client, name, **arguments):
    result = await client.call_tool(name, arguments)
    assert len(result.content[0].text.encode()) <= 10_000
    return result.structured_content


async def rest_of(client, run_id, offset):
    text = ""
    while offset:
        page = await small(client, "subagents", action="result", target=run_id, offset=str(offset))
        text, offset = text + page["result"], page.get("nextOffset")
    return text


async def test_waits_bring_every_result_whole_in_small_replies(site, connect):  # noqa: F811
    results = [LONG] * 2 + [LONG[:300].strip()] * 40
    ids = await finished(site, *(f"say {result}" for result in results))
    rows = []
    async with connect(site) as client:
        while len(rows) < len(ids):
            reply = await small(client, "subagents", action="wait")
            assert reply["completed"] and "announces" not in reply
            rows += reply["completed"]
        got = {
            row["runId"]: row["result"] + await rest_of(client, row["runId"], row.get("nextOffset"))
            for row in rows
        }
        assert [got[run_id] for run_id in ids] == results and len(rows) == len(ids)
        assert (await small(client, "subagents"))["truncated"]
        assert (await small(client, "sessions_list", messageLimit=2))["sessions"]
        assert (await small(client, "sessions_history", sessionKey=ids[0]))["messages"]


async def test_a_long_announce_is_cut_where_it_says_to_read_on(site, connect):  # noqa: F811
    [run_id] = await finished(site, f"say {LONG}")
    async with connect(site) as client:
        [announce] = (await small(client, "agents_list"))["announces"]
        start, offset = re.search(
            r"\n> (.*)\n.* offset (\d+)\.\]\nNotes", announce["text"]
        ).groups()
        assert start + await rest_of(client, run_id, int(offset)) == LONG


# The SDK's client leaves an event stream early, and trio then closes its generators for it.
@pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning")
async def test_a_wait_reports_progress_and_then_its_result_once(site, connect, monkeypatch):  # noqa: F811
    monkeypatch.setattr(mcp_tools, "PROGRESS_SECONDS", 0.02)
    run, reports = await site.supervisor.requester("mcp").spawn("hold a"), []

    async def on_progress(progress, total, message):
        reports.append(progress)
        if len(reports) == 2:
            site.puppet.speak("a", "done", None)

    async with connect(site) as client:
        with trio.fail_after(30):
            result = await client.call_tool("subagents", {"action": "wait"}, None, on_progress)
        assert heard(result.structured_content) == [run.run_id]
        assert heard(await use(client, "agents_list")) == []
    assert reports[0] < reports[1] and await site.pending() == 0
    gc.collect()  # while the filter applies


@pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning")
async def test_a_wait_cancelled_after_progress_takes_no_announce(site, connect, monkeypatch):  # noqa: F811
    monkeypatch.setattr(mcp_tools, "PROGRESS_SECONDS", 0.02)
    [run_id] = await finished(site, "say early")
    me = site.supervisor.requester("mcp")
    await me.spawn("hold a")

    async def give_up(*_):
        patience.cancel()

    async with connect(site) as client:
        with trio.CancelScope() as patience:
            await client.call_tool("subagents", {"action": "wait"}, None, give_up)
    assert patience.cancelled_caught
    assert [announce.id for announce in await me.announcements(timeout=30)] == [run_id]
    gc.collect()  # while the filter applies


def sandboxed_shell(hosts):
    sandbox = {"mode": "all", "network": {"allowHosts": hosts}}
    return {"tools": {"profile": "coding"}, "agents": {"defaults": {"sandbox": sandbox}}}


@pytest.mark.parametrize(
    ("config", "hints"),
    [
        ({}, (True, False)),
        ({"tools": {"deny": ["write", "edit"]}}, (False, False)),
        ({"tools": {"profile": "coding"}}, (True, True)),
        (sandboxed_shell([]), (True, False)),
        (sandboxed_shell(["example.test"]), (True, True)),
        ({"tools": {"profile": "minimal"}, "mcpServers": {"s": {"command": "x"}}}, (True, True)),
    ],
)
async def test_tools_are_marked_by_what_children_can_do(connect, config, hints):  # noqa: F811
    async with open_supervisor(config) as supervisor, open_plain_nursery() as nursery:
        address = await nursery.start(partial(serve, supervisor, port=0))
        async with connect(SimpleNamespace(address=address)) as client:
            marks = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
        nursery.cancel_scope.cancel()
    reading = {name for name, mark in marks.items() if mark.read_only_hint}
    assert reading == {"sessions_list", "sessions_history", "agents_list"}
    for name in marks.keys() - reading:
        assert (marks[name].destructive_hint, marks[name].open_world_hint) == hints


async def in_parts(client, reply):
    """The text of the announce whose first part is in `reply`, put together again."""
    text = ""
    while True:
        [part] = reply["announces"]
        assert part["offset"] == len(text) and part["text"].startswith("[Continued.]\n> ") == bool(
            text
        )
        text += re.sub(r"\A\[Continued\.\]\n> |\n\[It goes on .*\]\Z", "", part["text"])
        if "moreAnnounces" not in reply:
            return text
        reply = await small(client, "agents_list")


@pytest.mark.parametrize("kind", ["message", "question", "group"])
async def test_another_long_announce_comes_in_parts_and_is_then_settled(connect, kind):  # noqa: F811
    async def child(job):
        return await job.ask(LONG, ["はい" * 90] * 3) if kind == "question" else LONG

    config = {"tools": {"sessions": {"visibility": "all"}}}
    async with (
        open_supervisor(config, runtimes={"child": child}) as supervisor,
        open_plain_nursery() as nursery,
    ):
        address = await nursery.start(partial(serve, supervisor, port=0))
        me = supervisor.requester("mcp")
        if kind == "group":
            await me.spawn_many(["a"], runtime="child")
        else:
            run = await me.spawn("a", runtime="child", announce="never")
        if kind == "message":
            message = {"sessionKey": me.key, "message": LONG, "timeoutSeconds": 0}
            await supervisor.requester("other").call_tool("sessions_send", message)
        [announce] = await me.announcements(timeout=30)
        async with connect(SimpleNamespace(address=address)) as client:
            if kind == "question":
                reply = await small(client, "subagents", action="wait", target=run.run_id)
                assert reply["truncated"] and reply["questions"][0]["id"] == announce.id
            else:
                reply = await small(client, "agents_list")
            assert announce.kind == kind and await in_parts(client, reply) == announce.text
            assert "announces" not in await small(client, "agents_list")
        await supervisor.suspend()
        nursery.cancel_scope.cancel()

"""What a run gets from an MCP server: its own copy, whole results and current tools."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import trio

from tests.support import pdfs
from tests.support.desk import open_desk, until

SERVER = str(Path(__file__).parents[2] / "support/mcp_raw_server.py")
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()


@pytest.fixture
def config(tmp_path):
    server = {"command": sys.executable, "args": [SERVER, str(tmp_path)]}
    return lambda **settings: {"mcp": {"servers": {"s": server | settings}}}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def text(*texts):
    return {"content": [{"type": "text", "text": each} for each in texts]}


def block(**fields):
    return {"content": [fields]}


def blob(data):
    return block(type="resource", resource={"uri": "a:b", "blob": base64.b64encode(data).decode()})


def asking_before(config, name):
    return config | {"tools": {"ask": [name]}}


async def open_question(desk):
    me = desk.supervisor.requester()
    await until(me.questions)
    [question] = await me.questions()
    return question


async def test_whatever_a_call_returned_reaches_the_model(config):
    notes = {"uri": "a:b", "mimeType": "text/plain", "blob": base64.b64encode(b"hi").decode()}
    cases = [
        (text("Two.") | {"structuredContent": {"n": ["é", 2]}}, 'Two.\n{"n":["é",2]}'),
        (text('{ "n": 1 }') | {"structuredContent": {"n": 1}}, '{ "n": 1 }'),
        (text("1", "2") | {"structuredContent": {"result": [1, 2]}}, "1\n2"),
        (text("yes") | {"structuredContent": {"result": "yes"}}, "yes"),
        ({"structuredContent": [1]}, "[1]"),
        ({"content": "bare"}, "bare"),
        ({"toolResult": 5}, '{"toolResult":5}'),
        (block(type="chart", points=[1]), '{"type":"chart","points":[1]}'),
        (block(type="text", text={"a": 1}), '{"a":1}'),
        (block(type="resource", resource=notes), "[text/plain a:b]\nhi"),
        (block(type="resource", resource={"uri": "a:b", "text": "hi"}), "[Resource a:b]\nhi"),
        (block(type="resource_link", uri="a:b", name="n", description="d"), "[Resource n: a:b] d"),
        (blob(pdfs.document("One")), "[a:b]\n[Page 1 of 1]\nOne\n"),
        (blob(b"%PDF-1.7 cut"), "[Left out, as the PDF is damaged: a:b]"),
        (block(type="image", data="A"), "[Left out, as it is not valid base64: image]"),
        (block(type="audio", data="AAA"), "[Left out, as it is 2 bytes of binary data: audio]"),
    ]
    async with open_desk(config()) as desk:

        async def given(result):
            return await desk.call("s__give", result=json.dumps(result))

        for result, expected in cases:
            assert await desk.ok("s__give", result=json.dumps(result)) == expected
        assert (await given(text("half \ud83d of it"))).text.endswith(" of it")
        assert not (await given({})).is_error
        failed = await given(text("No.") | {"structuredContent": {"code": 7}, "isError": True})
        assert failed.is_error and failed.text == 'No.\n{"code":7}'
        for image in (
            block(type="image", data=f"data:image/png;base64,{PNG}"),
            block(type="resource", resource={"uri": "a:b", "blob": PNG}),
            block(type="image", data=PNG, mimeType="image/jpeg") | {"isError": True},
        ):
            shown = await given(image)
            assert [each.media_type for each in shown.images] == ["image/png"]
            assert shown.is_error == ("isError" in image)


async def test_arguments_are_read_by_the_tools_schema(config):
    cases = [
        ({"limit": "5", "ids": '["1.5", 2]'}, {"limit": 5, "ids": [1.5, 2]}),
        ({"filter": '{"open": "True"}'}, {"filter": {"open": True}}),
        ({"limit": "5.0", "order": "DESC"}, {"limit": 5, "order": "desc"}),
        ({"zip_code": "01234", "limit": None, "ids": ""}, {"zipCode": "01234"}),
    ]
    unchanged = {"zipCode": "5", "either": "5", "limit": "many", "filter": None}
    async with open_desk(config()) as desk:
        for given, passed in [*cases, (unchanged, unchanged)]:
            assert json.loads(await desk.ok("s__query", **given)) == passed
        assert "dry_run: unknown argument" in await desk.error("s__query", dry_run=True)
        assert "filter.shut: unknown" in await desk.error("s__query", filter={"shut": True})


async def test_an_approval_shows_the_arguments_as_they_will_be_passed(config):
    async with open_desk(asking_before(config(), "s__query")) as desk:
        run = await desk.start(("s__query", {"limit": "5"}))
        assert (await open_question(desk)).arguments == {"limit": 5}
        await run.kill()


@pytest.mark.parametrize("scope", ["shared", "run"])
async def test_tools_change_only_when_the_server_lists_others(config, scope):
    turns = [[("s__offer", {"names": []})], [("s__offer", {"names": ["new"]})], [("s__new", {})]]
    async with open_desk(config(scope=scope)) as desk:
        results = await desk.results(await desk.start_turns(turns))
        assert [result.is_error for result in results] == [False] * 3
        first, second, third, fourth = (request.tools for request in desk.model.requests)
        assert first == second != third == fourth
        assert ("s__new" in await desk.offered()) == (scope == "shared")


async def test_each_run_that_calls_gets_a_server_which_ends_with_it(config, tmp_path):
    async with open_desk(config(scope="run")) as desk:
        scripts = [
            [[("s__keep", {key: 1})], [("s__pids", {})], [("s__recall", {})]] for key in "ab"
        ]
        runs = [await desk.start_turns(turns) for turns in scripts]
        for run, key in zip(runs, "ab", strict=True):
            _, pids, recalled = await desk.results(run)
            assert json.loads(recalled.text) == {key: 1}
            assert not any(map(is_alive, json.loads(pids.text)))
        assert "s__keep" in await desk.offered()
    assert len((tmp_path / "starts").read_text().split()) == 2


@pytest.mark.parametrize("ending", ["approve", "kill"])
async def test_a_runs_own_server_lasts_through_a_question(config, ending):
    turns = [[("s__keep", {"page": 1}), ("s__pids", {})], [("s__recall", {})]]
    async with open_desk(asking_before(config(scope="run"), "s__recall")) as desk:
        run = await desk.start_turns(turns)
        question = await open_question(desk)
        pids = json.loads(desk.model.requests[-1].messages[-1].text)
        await trio.sleep(0.2)
        assert all(map(is_alive, pids))
        if ending == "kill":
            await run.kill()
        else:
            await desk.supervisor.requester().approve(question.id)
            assert (await desk.results(run))[-1].text == '{"page": 1}'
        assert not any(map(is_alive, pids))


async def test_a_model_is_told_once_that_its_server_has_lost_its_state(config):
    turns = [[("s__keep", {"page": 1})], [("s__die", {})], [("s__recall", {})] * 2]
    async with open_desk(config(scope="run")) as desk:
        kept, _, first, second = await desk.results(await desk.start_turns(turns))
    assert (kept.text, second.text) == ('{"page": 1}', "{}")
    assert "started again" in first.text


async def test_so_is_one_that_resumes_after_a_restart(config, tmp_path):
    settings, state = asking_before(config(scope="run"), "s__recall"), tmp_path / "state"
    async with open_desk(settings, state_dir=state) as first:
        run = await first.start_turns([[("s__keep", {"page": 1})], [("s__recall", {})]])
        question = await open_question(first)
        await first.supervisor.suspend()
    async with open_desk(settings, state_dir=state, scripts=first.scripts) as desk:
        await desk.supervisor.requester().approve(question.id)
        results = await desk.results(await desk.supervisor.get_run(run.run_id))
    assert "started again" in results[-1].text


async def test_a_shared_servers_helpers_end_with_it(config):
    async with open_desk(config()) as desk:
        _, orphan = json.loads(await desk.ok("s__pids"))
        await desk.error("s__die")
        await until(lambda: not is_alive(orphan))
        pids = json.loads(await desk.ok("s__pids"))
        assert all(map(is_alive, pids))
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize("scope", ["shared", "run"])
@pytest.mark.parametrize("required", [True, False])
async def test_a_missing_server_fails_the_run_or_is_in_its_notes(config, tmp_path, scope, required):
    async def check(run):
        outcome = await run.wait()
        assert outcome.status == ("failure" if required else "success")
        [note] = [note for note in outcome.notes if 'MCP server "s"' in note]
        assert "out of order" in note

    broken = tmp_path / "broken"
    async with open_desk(config(scope=scope, required=required)) as desk:
        await desk.ok("s__recall")

        def break_it(_request):
            broken.touch()
            return [("s__recall", {})]

        await check(await desk.start_turns([[("s__die", {})], break_it]))
    async with open_desk(config(scope=scope, required=required)) as desk:
        await check(await desk.start())
        assert bool(desk.model.requests) != required
        assert (await (await desk.start(tools=["read"])).wait()).notes == ()
        if required:
            broken.unlink()
            await desk.ok("s__recall")


HOST = """
import json, sys, trio
from tests.support.desk import open_desk

async def main():
    async with open_desk(json.loads(sys.argv[1])) as desk:
        print(await desk.ok("s__pids"), flush=True)
        await trio.sleep_forever()

trio.run(main)
"""


@pytest.mark.slow
def test_nothing_of_a_server_outlives_a_killed_host(config):
    command = [sys.executable, "-c", HOST, json.dumps(config())]
    with subprocess.Popen(command, cwd=Path(SERVER).parents[2], stdout=subprocess.PIPE) as host:
        try:
            pids = json.loads(host.stdout.readline())
            assert all(map(is_alive, pids))
        finally:
            host.kill()
    trio.run(until, lambda: not any(map(is_alive, pids)))

"""Several hosts on one store: who owns it, what a handover keeps, and who may be a client."""

import subprocess
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import msgspec
import pytest
import trio

from subagents import (
    ConfigError,
    Forbidden,
    InvalidRequest,
    SubagentsError,
    SupervisorClosed,
    connect,
    events,
    open_supervisor,
    tool,
)
from subagents.client import requests
from subagents.client.backends.remote import links, wire
from subagents.models.protocol import ModelError
from subagents.server import serve
from subagents.testing import ScriptedModel, call, hang
from tests.workplaces.test_worktrees import git

CONFIG = {"agents": {"defaults": {"subagents": {"model": "test/model"}}}}


def shared(folder, *script, config=CONFIG, **options):
    models = {"test/model": ScriptedModel(*script)}
    return open_supervisor(config, state_dir=folder, models=models, shared=True, **options)


@asynccontextmanager
async def worker(manager):
    """Gives its supervisor, and a function that makes it leave its block."""
    leave, has_left = trio.Event(), trio.Event()

    async def hold(task_status):
        async with manager as supervisor:
            task_status.started(supervisor)
            await leave.wait()
        has_left.set()

    async def stop():
        leave.set()
        await has_left.wait()

    async with trio.open_nursery() as nursery:
        yield await nursery.start(hold), stop
        leave.set()


async def test_a_client_takes_over_and_its_wait_and_its_stream_go_on(tmp_path):
    async with worker(shared(tmp_path, hang)) as (_, stop), shared(tmp_path, "second") as second:
        stream = second.events(text=False)
        run = await second.requester().spawn("task")
        assert (await anext(stream)).run_id == run.run_id
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop)
            assert (await run.wait()).result == "second"
        # Until the stream says so, it is still in the gap, and could miss a whole run.
        while not isinstance(await anext(stream), events.Missed):
            pass
        later = await second.requester().spawn("another")
        while (event := await anext(stream)).run_id != later.run_id:
            pass
        assert (type(event), event.run.status) == (events.StateChanged, "queued")


async def test_the_config_is_read_again_at_a_takeover(tmp_path):
    file = tmp_path / "config.json5"
    file.write_bytes(msgspec.json.encode(CONFIG))
    opened = partial(shared, tmp_path / "state", "done", config=file)
    async with worker(opened()) as (_, stop), opened() as second:
        file.write_text("{agents: {defaults: {subagents: {maxConcurrent: 3}}}}")
        assert (await second.load()).max_concurrent != 3
        await stop()
        await (await second.requester().spawn("task", model="test/model")).wait()
        assert (await second.load()).max_concurrent == 3


@pytest.mark.parametrize("hands_over", [False, True])
async def test_a_request_whose_reply_is_lost_applies_once(tmp_path, monkeypatch, hands_over):
    exchange, lost, stops = links.SocketLink.exchange, set(), []

    async def lose_first_reply(link, line, on_events):
        reply, envelope = await exchange(link, line, on_events), wire.opened(line)
        changes = ("Spawn", "SpawnGroup", "Steer", "Settle", "Continue")
        if envelope.message and envelope.message.kind in changes and envelope.id not in lost:
            lost.add(envelope.id)
            if hands_over:
                await stops.pop(0)()
                await start_next()
            raise links.Lost("on purpose")
        return reply

    @tool
    def deploy() -> str:
        """Put it live."""
        return "deployed"

    async def hold(task_status):
        config = CONFIG | {"tools": {"subagents": {"tools": {"ask": ["deploy"]}}}}
        opening = shared(tmp_path, call("deploy"), hang, config=config, tools=[deploy])
        async with worker(opening) as (_, stop):
            task_status.started(stop)
            await trio.sleep_forever()

    async def start_next():
        stops.append(await nursery.start(hold))

    monkeypatch.setattr(links.SocketLink, "exchange", lose_first_reply)
    async with trio.open_nursery() as nursery:
        await start_next()
        async with connect(state_dir=tmp_path) as client:
            me = client.requester()
            run = await me.spawn("task")
            [asked] = await me.announcements(timeout=30)
            assert await run.steer("first steer")
            assert (await run.send("second steer")).run_id == run.run_id
            story = await client._backend.query(wire.queries.GetStory(run.run_id))
            assert [steer.text for steer in story.steers] == ["first steer", "second steer"]
            assert await me.approve(asked.id)
            await me.spawn_many(["a", "b"])
            assert (len(await client.runs()), len(lost)) == (3, 5)
        nursery.cancel_scope.cancel()


async def test_with_no_owner_a_client_uses_the_store_but_cannot_spawn(tmp_path):
    async with shared(tmp_path, hang) as host:
        run_id = (await host.requester().spawn("task", label="mine")).run_id
    async with connect(state_dir=tmp_path, timeout=0.1) as client:
        assert (await client.requester().find("mine")).run_id == run_id
        run = await client.get_run(run_id)
        assert await run.steer("left")
        assert await run.kill()
        assert (await run.wait()).status == "killed"
        with pytest.raises(SupervisorClosed, match="no owner"):
            await client.requester().spawn("task")


async def test_with_no_owner_a_wait_returns_at_its_own_timeout(tmp_path):
    async with shared(tmp_path, hang) as host:
        run_id = (await host.requester().spawn("task")).run_id
    async with connect(state_dir=tmp_path) as client:
        assert await client.requester().wait([await client.get_run(run_id)], timeout=0.05) == []


async def test_with_no_owner_an_ended_group_gives_its_outcomes(tmp_path):
    async with shared(tmp_path, lambda request: request.messages[0].text) as host:
        ended = await host.requester().spawn_many(["a", "b"])
        await ended.wait()
        unfinished = await host.requester().spawn_many(["c"], start_at=time.time() + 3600)
    async with connect(state_dir=tmp_path, timeout=0.1) as client:
        group = await client.get_group(ended.group_id)
        assert [outcome.result for outcome in await group.wait()] == ["a", "b"]
        assert [outcome.result for outcome in await group.results()] == ["a", "b"]
        assert {outcome.result async for outcome in group.as_completed()} == {"a", "b"}
        with pytest.raises(SupervisorClosed, match="no owner"):
            await anext((await client.get_group(unfinished.group_id)).as_completed())


async def test_a_client_treats_bad_arguments_as_the_owner_does(tmp_path):
    async with shared(tmp_path) as host, connect(state_dir=tmp_path) as client:
        for supervisor in (host, client):
            assert "no tool" in (await supervisor.requester().call_tool(None))["error"]
            with pytest.raises(InvalidRequest, match="since is a date"):
                await supervisor.usage(since=True)
            with pytest.raises(InvalidRequest, match="malformed"):
                await supervisor.erase(tenant=3)


async def test_a_client_has_no_config_to_give_but_a_shared_host_has(tmp_path):
    async with shared(tmp_path), shared(tmp_path) as second, connect(state_dir=tmp_path) as client:
        assert second.config.defaults.subagents.model == "test/model"
        with pytest.raises(ConfigError, match="owner's config"):
            assert client.config


async def test_a_spawn_waits_for_an_owner(tmp_path):
    async def open_soon():
        await trio.sleep(0.1)
        async with shared(tmp_path / "new", "done"):
            await trio.sleep_forever()

    async with connect(state_dir=tmp_path / "new") as client, trio.open_nursery() as nursery:
        nursery.start_soon(open_soon)
        assert (await (await client.requester().spawn("task")).wait()).result == "done"
        assert client.requester().tool_schemas()
        nursery.cancel_scope.cancel()


async def test_a_replica_forwards_with_the_callers_authority(tmp_path):
    config = CONFIG | {"server": {"tokens": [{"token": "acmes-own-token", "tenant": "acme"}]}}
    async with (
        shared(tmp_path, "done", config=config) as owner,
        shared(tmp_path, "unused") as replica,
        trio.open_nursery() as nursery,
    ):
        address = await nursery.start(partial(serve, replica, port=0))
        await owner.requester().spawn("the host's own")
        async with connect(address.url, token="acmes-own-token") as tenant:
            run = await tenant.requester().spawn("task")
            assert (await run.wait()).result == "done"
            assert [each.tenant for each in await tenant.runs()] == ["acme"]
            await owner.reload(CONFIG)
            with pytest.raises(Forbidden):
                await tenant.runs()
        nursery.cancel_scope.cancel()


async def test_a_client_of_another_release_is_told_so(tmp_path, monkeypatch):
    class Steer(requests.Steer, frozen=True):
        urgency: int = 0

    async with shared(tmp_path, hang), connect(state_dir=tmp_path) as client:
        run = await client.requester().spawn("task")
        wire._requests()["Steer"] = requests.Steer  # the owner's, which lacks that field
        monkeypatch.setattr(wire, "answer_type", lambda kind: bool)
        assert await client._backend.call(Steer(run.run_id, "left"))
        with pytest.raises(InvalidRequest, match=r"urgency.*different releases"):
            await client._backend.call(Steer(run.run_id, "left", urgency=1))
        reply = await client._backend.connection.link.exchange(b'{"protocol":99}', None)
        error = wire.error_of(wire.decode(reply, wire.Reply).error)
        assert type(error) is SubagentsError
        assert "protocol 99" in str(error)


async def test_a_childs_tool_cannot_connect(tmp_path):
    @tool
    async def meddle() -> str:
        """Be a client."""
        async with connect(state_dir=tmp_path):
            return "connected"

    async with shared(tmp_path, call("meddle"), "done", tools=[meddle]) as host:
        run = await host.requester().spawn("task")
        await run.wait()
        assert "can't connect" in (await host.history(run.session_key))[-2].text


GREET = """
import socket, sys
with socket.socket(socket.AF_UNIX) as own:
    own.connect(sys.argv[1])
    own.sendall(b'{"protocol":1,"message":{"kind":"Greet","body":{}}}\\n')
    print(own.recv(1000).decode())
"""


async def test_the_hosts_own_process_may_be_a_client_but_not_a_childs(tmp_path):
    (script := tmp_path / "greet.py").write_text(GREET)
    argv = [sys.executable, str(script), str(tmp_path / "state" / "control.sock")]
    config = CONFIG | {"tools": {"subagents": {"tools": {"alsoAllow": ["exec"]}}}}
    config["agents"] = {"defaults": {**CONFIG["agents"]["defaults"], "workspace": str(tmp_path)}}
    command = call("exec", command=f"env -i {' '.join(argv)}")
    async with shared(tmp_path / "state", command, "done", config=config) as host:
        assert b"default_agent" in (await trio.run_process(argv, capture_stdout=True)).stdout
        run = await host.requester().spawn("task")
        await run.wait()
        assert "can't use this socket" in (await host.history(run.session_key))[-2].text


async def test_a_message_to_a_session_whose_reply_is_lost_is_posted_once(tmp_path, monkeypatch):
    exchange = links.SocketLink.exchange

    async def lose_first_reply(link, line, on_events):
        reply, envelope = await exchange(link, line, on_events), wire.opened(line)
        if envelope.message and envelope.message.kind == "PostMessage" and not envelope.is_repeat:
            raise links.Lost("on purpose")
        return reply

    monkeypatch.setattr(links.SocketLink, "exchange", lose_first_reply)
    async with shared(tmp_path), connect(state_dir=tmp_path) as client:
        sender, other = client.requester(), client.requester("other")
        await client._backend.call(requests.PostMessage(sender._caller, other.key, None, "hello"))
        assert len(await other.announcements()) == 1


async def test_a_retry_whose_reply_is_lost_gives_the_group_that_it_made(tmp_path, monkeypatch):
    exchange = links.SocketLink.exchange

    async def lose_first_reply(link, line, on_events):
        reply, envelope = await exchange(link, line, on_events), wire.opened(line)
        if envelope.message and envelope.message.kind == "RetryGroup" and not envelope.is_repeat:
            raise links.Lost("on purpose")
        return reply

    def answer(request):
        if "steady" in request.messages[0].text:
            return "done"
        return "[1]" if is_mended else ModelError("not yet")

    monkeypatch.setattr(links.SocketLink, "exchange", lose_first_reply)
    async with shared(tmp_path, answer), connect(state_dir=tmp_path) as client:
        is_mended = False
        tasks = ["steady", {"task": "flaky", "output_schema": tuple[int, ...]}]
        group = await client.requester().spawn_many(tasks)
        await group.wait()
        is_mended = True
        retry = await group.retry()
        assert [outcome.output for outcome in await retry.wait()] == [(1,)]
        assert ((await group.info()).retried_by, len(await client.runs())) == (retry.group_id, 3)


@pytest.mark.slow
@pytest.mark.parametrize("is_group", [False, True])
async def test_a_kill_from_another_folder_leaves_the_worktree_for_its_owner(
    tmp_path, postgres, namespace, is_group
):
    (repo := tmp_path / "repo").mkdir()
    git(repo, "init", "-qb", "main")
    git(repo, "commit", "--allow-empty", "-qm", "First")
    config = {"agents": {"defaults": {**CONFIG["agents"]["defaults"], "workspace": str(repo)}}}
    config["tools"] = {"profile": "coding", "ask": ["glob"]}
    script = (call("write", path="made", content="work"), call("glob", pattern="*"))
    store = {"database": postgres.url, "namespace": namespace}
    async with shared(tmp_path / "owners", *script, config=config, **store) as host:
        me = host.requester()
        made = await (
            me.spawn_many(["a"], worktree=True) if is_group else me.spawn("a", worktree=True)
        )
        [asked] = await me.announcements(timeout=60)
        [run] = await host.runs()
    async with connect(state_dir=tmp_path / "elsewhere", **store) as client:
        target = client.get_group(made.group_id) if is_group else client.get_run(run.run_id)
        assert await (await target).kill()
    async with shared(tmp_path / "owners", *script, config=config, **store) as host:
        outcome = await (await host.get_run(run.run_id)).wait()
    assert (asked.kind, outcome.status) == ("question", "killed")
    assert git(repo, "show", f"{outcome.branch}:made") == "work"


@pytest.mark.slow
@pytest.mark.parametrize("is_replica", [False, True])
async def test_the_serve_command_takes_clients(tmp_path, is_replica):
    command = [sys.executable, "-m", "subagents", "serve", "--port=0", f"--state-dir={tmp_path}"]
    starting = partial(trio.run_process, stdout=subprocess.PIPE, check=False)
    async with AsyncExitStack() as stack:
        if is_replica:
            await stack.enter_async_context(shared(tmp_path, "from the owner"))
        nursery = await stack.enter_async_context(trio.open_nursery())
        process = await nursery.start(starting, command + ["--shared"] * is_replica)
        async with process.stdout:
            url = (await process.stdout.receive_some()).decode().split()[2]
            token = (tmp_path / "token").read_text()
            way = {"url": url, "token": token} if is_replica else {"state_dir": tmp_path}
            async with connect(**way) as client:
                assert (await client.load()).running == 0
                if is_replica:
                    run = await client.requester().spawn("task")
                    assert (await run.wait()).result == "from the owner"
        nursery.cancel_scope.cancel()


async def test_a_failed_reload_shows_a_client_no_key(tmp_path):
    key, file = "the-providers-own-key", tmp_path / "config.json5"
    providers = {"own": {"baseUrl": "http://127.0.0.1:1/v1", "apiKey": key}}
    file.write_bytes(msgspec.json.encode(CONFIG | {"models": {"providers": providers}}))
    async with (
        shared(tmp_path / "state", config=file),
        connect(state_dir=tmp_path / "state") as client,
    ):
        file.write_bytes(msgspec.json.encode({"agents": {"defaults": {"subagents": {key: 1}}}}))
        with pytest.raises(ConfigError, match="redacted") as raised:
            await client.reload()
    assert key not in str(raised.value)

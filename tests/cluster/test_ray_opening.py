"""What is refused at the start, and whose connection to Ray it is."""

import socket
import sys
import threading
import types
from dataclasses import dataclass

import msgspec
import pytest
import ray
import trio

from subagents import ConfigError, open_supervisor, tool
from subagents.testing import ScriptedModel
from tests.support.cluster_script import heard, open_scripted, script, until


async def refusal(settings, **options):
    with pytest.raises(ConfigError, match=r"^cluster\.ray") as caught:
        async with open_supervisor({"cluster": {"ray": settings}}, **options):
            pytest.fail("it opened")
    assert not ray.is_initialized()
    return str(caught.value)


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install '.[ray]'" in await refusal({})


async def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with trio.fail_after(15):
            text = await refusal({"address": address, "connectTimeoutSeconds": 0.3})
    assert f'no Ray cluster answered at "{address}" within 0.3s' in text


@pytest.mark.parametrize(
    ("address", "cause"),
    [("local", "host:port"), ("", "host:port"), ("${NO_HEAD}", "NO_HEAD is not set")],
)
async def test_an_address_that_names_no_cluster_starts_none(address, cause):
    assert cause in await refusal({"address": address})


async def test_a_cluster_without_room_is_refused(on_ray):
    assert "no worker started within 2s" in await refusal(
        on_ray(numGpus=1, connectTimeoutSeconds=2)
    )


async def test_a_request_that_ray_rejects_is_refused(on_ray):
    assert "CPU" in await refusal(on_ray(resources={"CPU": 1}))


async def test_a_tool_or_model_that_cannot_be_packed_is_named(on_ray):
    lock = threading.Lock()

    def guarded() -> bool:
        return lock.locked()

    assert 'the tool "guarded" can\'t be sent' in await refusal(on_ray(), tools=[guarded])
    models = {"test/locked": ScriptedModel(lambda request: str(lock))}
    assert 'the model "test/locked" can\'t be sent' in await refusal(on_ray(), models=models)


async def test_a_struct_that_would_lose_its_fields_is_refused(on_ray):
    class Order(msgspec.Struct):
        number: int

    def ship(order: Order) -> None: ...

    text = await refusal(on_ray(), tools=[ship])
    assert 'the tool "ship"' in text
    assert "Order can't be imported" in text


async def test_a_tool_that_a_worker_cannot_import_is_named(on_ray, monkeypatch):
    module = types.ModuleType("only_on_the_host")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("def stranded() -> str: ...", vars(module))
    text = await refusal(on_ray(), tools=[module.stranded])
    assert 'the tool "stranded" can\'t be loaded on a worker' in text
    assert "No module named 'only_on_the_host'" in text


async def test_the_hosts_own_connection_is_used_and_kept(nodes, on_ray, tmp_path):
    seen = []

    @dataclass
    class Item:
        name: str

    @tool
    async def add(item: Item) -> str:
        seen.append(item.name)
        return "added"

    @tool
    async def show() -> list[str]:
        return seen

    ray.init(nodes.address, logging_level="error")
    try:
        settings = on_ray(address="auto", runtimeEnv={"env_vars": {"COLOUR": "green"}})
        async with open_scripted(tmp_path, settings, tools=[add, show]) as supervisor:
            task = script(
                ("exec", {"command": "echo $COLOUR"}),
                ("add", {"item": {"name": "a"}}),
                ("show", {}),
            )
            outcome = await (await supervisor.requester().spawn(task)).wait()
        assert ray.is_initialized()
        await until(lambda: ray.available_resources().get("CPU") == 2)
    finally:
        ray.shutdown()
    assert heard(outcome) == ["green\n", "added", '["a"]']
    assert seen == []  # a worker's tools share one copy of what they close over


async def test_no_cluster_is_started_here_when_the_host_shuts_ray_down(on_ray, tmp_path, caplog):
    async with open_scripted(tmp_path, on_ray(leaseSeconds=2)) as supervisor:
        await trio.to_thread.run_sync(ray.shutdown)
        await until(lambda: "could not start: RayError: the host has shut Ray down" in caplog.text)
        run = await supervisor.requester().spawn(script())
        await until(lambda: f"run {run.run_id} is waiting for a worker" in caplog.text)
        await supervisor.suspend()
    assert not ray.is_initialized()

"""Which worker gets a run, and what a worker brings to it."""

import logging
import os
import re

import json5
import pytest
import ray
import trio

from subagents import Forbidden, ToolOutput, open_supervisor, tool
from tests.support.cluster import ROOT
from tests.support.cluster_script import MODELS, config_for, heard, open_scripted, script, until
from tests.support.provider import Provider, Reply


@tool
async def ill_typed() -> ToolOutput:
    logging.getLogger("subagents.runs").warning("said on a worker")
    return ToolOutput("a picture", images=("not an image",))


async def test_workers_share_the_load_but_no_files_or_faults(on_ray, tmp_path, gate, caplog):
    # The workers' scratch folders are inside the workspace.
    settings = on_ray(workers=2, runtimeEnv={"env_vars": {"TMPDIR": str(tmp_path)}})
    async with open_scripted(tmp_path, settings, tools=[ill_typed]) as supervisor:
        me, runs = supervisor.requester(), []
        for number in range(1, 5):
            files = [{"name": "private.txt", "content": "private"}]
            runs.append(await me.spawn(script(gate.step), attachments=files))
            await gate.reached(number)
        emptied = gate.entered[1]
        for run, pid in zip(runs, gate.entered, strict=True):
            if pid == emptied:
                await run.kill()
        for _ in range(2):
            await me.spawn(script(gate.step))
        await gate.reached(6)
        assert gate.entered[4:] == [emptied, emptied]

        [others, _] = tmp_path.glob("subagents-*/*/*/private.txt")
        task = script(gate.step, ("read", {"path": others}))
        readers = [await me.spawn(task) for _ in range(2)]  # one on each worker

        faulty = await (await me.spawn(script(("ill_typed", {})))).wait()
        assert "ValidationError" in heard(faulty)[0]
        assert re.search(r"worker \S+: said on a worker", caplog.text)
        gate.open()
        for outcome in await me.wait(readers):
            assert "is protected" in heard(outcome)[1]
            assert outcome.notes == ()
    assert not ray.is_initialized()


@pytest.fixture
def node_without_sandbox(add_node, tmp_path):
    broken = tmp_path / "bin" / "bwrap"
    broken.parent.mkdir()
    broken.write_text("#!/bin/sh\necho no user namespaces >&2; exit 1\n")
    broken.chmod(0o755)
    add_node(env_vars={"PATH": f"{broken.parent}:{os.environ['PATH']}"})


async def test_a_reloads_first_sandbox_is_refused_where_it_cannot_work(
    on_ray, node_without_sandbox, tmp_path, caplog
):
    config = config_for(tmp_path, on_ray(numCpus=0, resources={"extra": 1}))
    unboxed = config | {"agents": {"defaults": config["agents"]["defaults"]}}
    async with open_supervisor(unboxed, models=MODELS) as supervisor:
        assert "sandbox" not in caplog.text
        await supervisor.reload(config)
        with pytest.raises(Forbidden, match=r"no worker can start one.*no user namespaces"):
            await supervisor.requester().spawn(script(), agent_id="boxed")


async def test_sandboxed_runs_go_only_where_the_sandbox_works(
    on_ray, node_without_sandbox, add_node, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("subagents.cluster.fleet._STRAGGLER_SECONDS", 0.1)
    caplog.set_level(logging.INFO, "subagents.cluster")
    settings = on_ray(workers=2, numCpus=0, resources={"extra": 1})
    async with open_scripted(tmp_path, settings) as supervisor:
        me, task = supervisor.requester(), script(("exec", {"command": "echo $HOME"}))
        assert "1 of 2 workers have started" in caplog.text
        with pytest.raises(Forbidden, match=r"no worker can start one.*no user namespaces"):
            await me.spawn(task, agent_id="boxed")

        await trio.to_thread.run_sync(add_node)
        await until(lambda: caplog.text.count("has started") == 2)
        runs = [await me.spawn(task, agent_id="boxed") for _ in range(4)]
        assert [heard(outcome) for outcome in await me.wait(runs)] == [["/tmp\n"]] * 4


async def test_the_example_in_the_docs_sends_its_code_and_keys(nodes, tmp_path, monkeypatch):
    [example] = re.findall(r"```json5\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)
    config = json5.loads(example)
    config["cluster"]["ray"] |= {"address": nodes.address, "workers": 1}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "src" / "shop").mkdir(parents=True)
    (tmp_path / "src/shop/__init__.py").write_text("def where() -> str:\n    return __file__\n")
    monkeypatch.syspath_prepend(tmp_path / "src")
    from shop import where

    # The cluster is running already, so no node has this variable.
    monkeypatch.setenv("LAB_KEY", "a-key-that-only-the-host-has")
    with Provider(key=os.environ["LAB_KEY"]) as server:
        server.script(Reply(calls=[("where", {})]), Reply("Done."))
        config |= server.config("big")
        config["models"]["providers"]["lab"]["apiKey"] = "${LAB_KEY}"
        async with open_supervisor(config, tools=[where]) as supervisor:
            outcome = await (await supervisor.requester().spawn("Where are you?")).wait()
    assert outcome.result == "Done."
    [path] = server.requests[1].results
    assert path.endswith("shop/__init__.py")
    assert path != where()

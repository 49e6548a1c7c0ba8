"""What a host sees is the same wherever its children run. Each test runs on both placements."""

import functools
import json
import os
import shutil
import threading
from concurrent.futures import Future
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from subagents import Budget, events
from tests.support.cluster_script import (
    PATIENCE,
    command_step,
    heard,
    is_gone,
    lines,
    open_scripted,
    script,
    until,
)

PID = ("pid", {})


@pytest.fixture(scope="module")
def host(placement, tmp_path_factory):
    """One supervisor, in a loop of its own, as starting workers is slow."""
    folder, opened, asked = tmp_path_factory.mktemp("host").resolve(), Future(), []

    def approve(request):
        asked.append(request)
        return "not that file" if "forbidden" in request.arguments.get("path", "") else True

    async def serve():
        async with open_scripted(folder, placement, approve=approve) as supervisor:
            shared = SimpleNamespace(supervisor=supervisor, me=supervisor.requester(), asked=asked)
            shared.folder, shared.done = folder, trio.Event()
            shared.token = trio.lowlevel.current_trio_token()
            opened.set_result(shared)
            await shared.done.wait()
            await supervisor.suspend()

    def run():
        try:
            trio.run(serve)
        except BaseException as error:
            opened.set_exception(error)

    thread = threading.Thread(target=run)
    thread.start()
    shared = opened.result()
    yield shared
    shared.token.run_sync_soon(shared.done.set)
    thread.join()


def in_hosts_loop(test):
    async def bounded(fixtures):
        with trio.fail_after(PATIENCE):
            await test(**fixtures)

    @functools.wraps(test)
    def run(**fixtures):
        trio.from_thread.run(bounded, fixtures, trio_token=fixtures["host"].token)

    return run


async def result_of(host, *steps, **options):
    return heard(await (await host.me.spawn(script(*steps), **options)).wait())


@in_hosts_loop
async def test_a_child_runs_where_the_config_says(host, placement):
    [pid] = await result_of(host, PID)
    assert (int(pid) == os.getpid()) == (placement is None)


@in_hosts_loop
async def test_steers_land_in_order_after_the_tool_batch(host, gate):
    run = await host.me.spawn(script(gate.step))
    await gate.reached()
    steers = [f"steer {number}" for number in range(30)]
    for steer in steers:
        assert await run.steer(steer)
    gate.open()
    assert heard(await run.wait()) == ["passed", *steers]


@in_hosts_loop
async def test_an_interrupt_cancels_the_tool(host, gate):
    run = await host.me.spawn(script(gate.step))
    await gate.reached()
    await run.steer("Stop that", interrupt=True)
    cut_short, steer = heard(await run.wait())
    assert "interrupted" in cut_short
    assert steer == "Stop that"
    assert gate.left == gate.entered


@in_hosts_loop
async def test_a_kill_ends_the_run_and_its_processes(host, tmp_path):
    run = await host.me.spawn(script(command_step(tmp_path / "pid")))
    await until(lambda: lines(tmp_path / "pid"))
    assert await run.kill()
    outcome = await run.wait()
    assert (outcome.status, outcome.error, outcome.usage.total) == ("killed", None, 15)
    assert is_gone(*lines(tmp_path / "pid"))


@in_hosts_loop
async def test_a_timeout_cancels_the_child(host, gate):
    outcome = await (await host.me.spawn(script(gate.step), run_timeout_seconds=0.5)).wait()
    assert (outcome.status, outcome.error) == ("timeout", None)
    assert outcome.runtime >= 0.5
    assert gate.left == gate.entered


@in_hosts_loop
async def test_events_arrive_in_order_with_the_text(host):
    seen = []
    with host.supervisor.events() as stream:
        run = await host.me.spawn(script(("exec", {"command": "echo many small words"})))
        async for event in stream:
            seen.append(event)
            if isinstance(event, events.StateChanged) and event.run.status.ended:
                break
    kinds = [type(event).__name__ for event in seen if not isinstance(event, events.StateChanged)]
    call, reply = ["ModelCalled", "ModelAnswered"], ["ModelCalled", *["TextDelta"] * 3]
    assert kinds == [*call, "ToolStarted", "ToolEnded", *reply, "ModelAnswered"]
    text = "".join(event.text for event in seen if isinstance(event, events.TextDelta))
    assert text == (await run.wait()).result


@in_hosts_loop
async def test_the_host_approves_or_denies_each_call(host, tmp_path):
    paths = [tmp_path / "allowed", tmp_path / "forbidden"]
    host.asked.clear()
    allowed, denied = await result_of(host, *(("record", {"path": path}) for path in paths))
    assert allowed == "recorded"
    assert "not that file" in denied
    assert [Path(request.arguments["path"]) for request in host.asked] == paths
    assert [path.exists() for path in paths] == [True, False]


@in_hosts_loop
async def test_attachments_are_files_for_the_length_of_the_run(host):
    data = os.urandom(1024 * 1024)
    files = [{"name": f"{number}.bin", "content": data} for number in range(5)]
    [reply] = await result_of(host, ("attached", {}), attachments=files)
    digests = json.loads(reply)
    assert sorted(Path(path).name for path in digests) == [file["name"] for file in files]
    assert set(digests.values()) == {sha256(data).hexdigest()}
    assert not any(Path(path).exists() for path in digests)


@in_hosts_loop
async def test_a_large_result_reaches_the_store_whole(host):
    run = await host.me.spawn(script(("large", {"size": 5_000_000})))
    assert heard(await run.wait()) == ["large"]
    [image] = (await host.supervisor.history(run.session_key))[2].images
    assert image.data == b"x" * 5_000_000


@in_hosts_loop
async def test_the_state_and_the_config_are_out_of_reach(host):
    (host.folder / "notes.txt").write_text("open to all")
    paths = ["notes.txt", "subagents.json5", next((host.folder / "state").iterdir())]
    notes, *refusals = await result_of(host, *(("read", {"path": path}) for path in paths))
    assert "open to all" in notes
    assert ["is protected" in refusal for refusal in refusals] == [True, True]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@in_hosts_loop
async def test_a_sandboxed_command_sees_only_the_workspace(host, tmp_path):
    (tmp_path / "outside").write_text("private")
    step = ("exec", {"command": f"echo made > made.txt; cat {tmp_path / 'outside'}"})
    [boxed] = await result_of(host, step, agent_id="boxed")
    assert "No such file" in boxed
    assert (host.folder / "made.txt").read_text() == "made\n"
    assert await result_of(host, step) == ["private"]


@in_hosts_loop
async def test_one_runs_rate_limit_cools_the_model_for_all(host, gate):
    first = await (await host.me.spawn(script(), model="test/busy")).wait()
    assert first.model == "test/script"
    assert any("slow down" in note for note in first.notes)
    assert "test/busy" in (await host.supervisor.load()).cooling

    runs = [await host.me.spawn(script(gate.step), model="test/busy") for _ in range(4)]
    await gate.reached(4)  # at once, so on every worker
    gate.open()
    for outcome in await host.me.wait(runs):
        assert outcome.model == "test/script"
        assert not any("slow down" in note for note in outcome.notes)


@pytest.mark.parametrize(
    ("budget", "reason"), [(Budget(turns=2), "turn limit"), (Budget(tokens=20), "budget")]
)
@in_hosts_loop
async def test_a_budget_ends_the_run(host, budget, reason):
    outcome = await (await host.me.spawn(script(*[PID] * 5), budget=budget)).wait()
    assert (outcome.status, outcome.reason, outcome.turns) == ("failure", reason, 2)


@in_hosts_loop
async def test_a_child_cannot_spawn(host):
    by_tool, by_code = await result_of(host, ("sessions_spawn", {"task": "Go"}), ("nest", {}))
    assert "is not available" in by_tool
    assert by_code == "a sub-agent can't spawn sub-agents"


@in_hosts_loop
async def test_a_granted_session_tool_is_answered_by_the_supervisor(host):
    run = await host.me.spawn(script(("sessions_list", {})))
    [reply] = heard(await run.wait())
    assert [session["key"] for session in json.loads(reply)["sessions"]] == [run.session_key]


@in_hosts_loop
async def test_a_session_continues_with_its_history(host):
    run = await host.me.spawn(script(PID), mode="session")
    before = heard(await run.wait())
    assert heard(await (await run.send("And now?")).wait()) == [*before, "And now?"]


async def test_a_suspended_run_resumes_at_the_next_open(placement, tmp_path, gate):
    placement = placement and placement | {"workers": 1}
    async with open_scripted(tmp_path, placement) as supervisor:
        task = script(("record", {"path": tmp_path / "calls"}), gate.idempotent_step)
        run = await supervisor.requester().spawn(task)
        await gate.reached()
        await run.steer("Remember this")
        await supervisor.suspend()
        assert gate.left == gate.entered
    gate.open()
    async with open_scripted(tmp_path, placement) as supervisor:
        outcome = await (await supervisor.get_run(run.run_id)).wait()
    assert heard(outcome) == ["recorded", "passed", "Remember this"]
    assert lines(tmp_path / "calls") == [run.run_id]

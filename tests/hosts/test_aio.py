"""The asyncio API, under a real asyncio loop."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import signal
import subprocess
import sys
import threading

import cloudpickle
import pytest

from subagents import (
    ConfigError,
    Forbidden,
    Status,
    SupervisorClosed,
    aio,
    events,
    tool,
)
from subagents.actors.supervisor.broadcast import Broadcast
from subagents.aio import host_loop
from subagents.models import AssistantTurn, ToolResult
from subagents.testing import ScriptedModel, call, hang
from tests.support.provider import Provider, Reply

ROUTE = {"channel": "mine", "to": "room"}


def under_asyncio(test):
    @functools.wraps(test)
    def run(*args, **fixtures):
        asyncio.run(asyncio.wait_for(test(*args, **fixtures), 60))

    return run


def opened(*steps, **options):
    return aio.open_supervisor(models={"test/model": ScriptedModel(*steps)}, **options)


def last_result(request):
    return next(m.text for m in reversed(request.messages) if isinstance(m, ToolResult))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


class Stuck:
    """A tool that never returns, and takes a turn of the loop to clean up."""

    def __init__(self):
        self.entered, self.cleaned_up = asyncio.Event(), False

    async def stuck(self) -> str:
        self.entered.set()
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.01)
            self.cleaned_up = True


class SlowChannel:
    """Holds a spawn at the point where it can no longer be cancelled."""

    def __init__(self):
        self.entered, self.go_on, self.posts = asyncio.Event(), asyncio.Event(), []

    async def open_thread(self, route, name):
        self.entered.set()
        await self.go_on.wait()
        return {**route, "thread": "t"}

    async def post(self, announce, text):
        self.posts.append(text)


@under_asyncio
async def test_every_handle_works(tmp_path):
    async with opened("first", hang, state_dir=tmp_path) as supervisor:
        me = supervisor.requester()
        run = await me.spawn("Check", label="orders")
        [announce] = await me.announcements(timeout=30)
        await me.acknowledge(announce)
        assert [outcome.result for outcome in await me.wait([run])] == ["first"]
        second = await run.send("More")
        assert (await second.steer("And this"), await second.kill()) == (True, True)
        found = await supervisor.get_run(second.run_id)
        assert (await found.wait()).status is (await found.info()).status is Status.KILLED
        assert (found.session_key, found.label, found.warnings) == (run.session_key, "orders", ())
        assert (await supervisor.history(run.session_key))[1].text == "first"
        assert second.run_id in [info.run_id for info in await supervisor.runs()]
        assert (await supervisor.load()).running == 0
        assert (await me.call_tool("agents_list"))["requester"] == "main"
        assert me.tool_schemas("mcp")[0]["name"] == "sessions_spawn"
        assert supervisor.state_dir == tmp_path.resolve()
        assert repr(me) == f"<Requester {me.key}>"
        with pytest.raises(Forbidden):
            await me.spawn("Check", agent_id="ghost")


@under_asyncio
async def test_the_hosts_code_runs_on_the_hosts_loop():
    loops = {}

    def note(name, result=None):
        loops[name] = asyncio.get_running_loop()
        return result

    async def lookup() -> str:
        return note("tool", "found")

    def blocking() -> bool:
        return threading.current_thread() is threading.main_thread()

    async def sink(announce):
        note("sink")

    class Mine:
        async def complete(self, request, on_text):
            calls = (call("lookup"), call("blocking")) if len(request.messages) == 1 else ()
            return note("model", AssistantTurn("" if calls else last_result(request), calls=calls))

        async def post(self, announce, text):
            note("post")

        async def open_thread(self, route, name):
            return note("thread", {**route, "thread": "t"})

    async with aio.open_supervisor(
        tools=[lookup, blocking],
        models={"my/model": Mine()},
        on_announce=sink,
        approve=lambda request: note("approve", True),
        channels={"mine": Mine()},
    ) as supervisor:
        assert (await (await supervisor.requester().spawn("Check")).wait()).result == "false"
        await supervisor.requester(route=ROUTE).spawn("Check", thread=True)
        answering = await supervisor.thread_message(ROUTE | {"thread": "t"}, "More")
        assert isinstance(answering, aio.Run)
    names = ["tool", "sink", "model", "post", "thread", "approve"]
    assert loops == dict.fromkeys(names, asyncio.get_running_loop())


@under_asyncio
async def test_a_tool_starts_blind_and_cannot_spawn():
    user = contextvars.ContextVar("user", default="nobody")
    user.set("ada")
    loop = asyncio.get_running_loop()

    async def delegate() -> str:
        reply = await asyncio.create_task(me.call_tool("sessions_spawn", {"task": "Nested"}))
        with pytest.raises(Forbidden):
            await me.spawn("Nested")
        return f"{user.get()} {reply['status']}"

    def from_a_thread() -> str:
        return repr(asyncio.run_coroutine_threadsafe(me.spawn("Nested"), loop).exception())

    async with opened(
        [call("delegate"), call("from_a_thread")], "Done", tools=[delegate, from_a_thread]
    ) as supervisor:
        me = supervisor.requester()
        run = await me.spawn("Check")
        await run.wait()
        first, second = (await supervisor.history(run.session_key))[2:4]
        assert (first.text, second.text[:9]) == ("nobody forbidden", "Forbidden")
        assert len(await supervisor.runs()) == 1


@pytest.mark.parametrize("error", [ValueError("no"), SystemExit(3), asyncio.CancelledError()])
@under_asyncio
async def test_whatever_a_tool_raises_is_an_error_result(error):
    async def broken() -> str:
        raise error

    async with opened(call("broken"), "Carried on", tools=[broken]) as supervisor:
        run = await supervisor.requester().spawn("Check")
        assert (await run.wait()).result == "Carried on"
        assert (await supervisor.history(run.session_key))[2].is_error


@under_asyncio
async def test_a_sink_that_raises_is_tried_again():
    ids = []

    async def sink(announce):
        ids.append(announce.id)
        if len(ids) == 1:
            raise ConnectionError

    async with opened(on_announce=sink) as supervisor:
        run = await supervisor.requester().spawn("Check")
    assert ids == [run.run_id] * 2


@under_asyncio
async def test_a_kill_cancels_the_hosts_tool_and_waits_for_its_cleanup():
    held = Stuck()
    async with opened(call("stuck"), tools=[held.stuck]) as supervisor:
        run = await supervisor.requester().spawn("Check")
        await held.entered.wait()
        assert await run.kill()
        assert held.cleaned_up


@under_asyncio
async def test_a_timeout_cancels_the_hosts_model():
    async with opened(hang) as supervisor:
        before = asyncio.all_tasks()
        run = await supervisor.requester().spawn("Check", run_timeout_seconds=0.05)
        assert (await run.wait()).status is Status.TIMEOUT
        assert asyncio.all_tasks() == before


@under_asyncio
async def test_a_tool_that_ignores_cancellation_is_abandoned(monkeypatch):
    monkeypatch.setattr(host_loop, "GRACE_SECONDS", 0.05)
    entered, released = asyncio.Event(), asyncio.Event()

    async def stubborn() -> str:
        entered.set()
        while not released.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await released.wait()
        return "late"

    async with opened(call("stubborn"), tools=[stubborn]) as supervisor:
        run = await supervisor.requester().spawn("Check")
        await entered.wait()
        assert await run.kill()
    released.set()


@under_asyncio
async def test_a_cancelled_wait_changes_nothing():
    go_on = asyncio.Event()

    async def later(request):
        await go_on.wait()
        return "Done"

    async with opened(later) as supervisor:
        me = supervisor.requester()
        run = await me.spawn("Check")
        for waiting in (run.wait(), me.wait([run]), me.call_tool("subagents", {"action": "wait"})):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waiting, 0.01)
        go_on.set()
        assert [announce.result for announce in await me.announcements(timeout=30)] == ["Done"]


@under_asyncio
async def test_a_spawn_cancelled_too_late_returns_its_run_and_the_next_await_is_cancelled():
    channel, runs = SlowChannel(), []
    async with opened(channels={"mine": channel}) as supervisor:

        async def parent():
            runs.append(await supervisor.requester(route=ROUTE).spawn("Check", thread=True))
            await supervisor.load()
            runs.append("not reached")

        task = asyncio.create_task(parent())
        await channel.entered.wait()
        for _ in range(2):
            task.cancel("why")
            await asyncio.sleep(0)
        channel.go_on.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        [run] = runs
        assert (await run.wait()).status is Status.SUCCESS
    assert (channel.posts, task.cancelling()) == (["Done."], 2)


@under_asyncio
async def test_a_timeout_that_comes_too_late_does_not_leak_out_of_its_block():
    channel = SlowChannel()
    async with opened(channels={"mine": channel}) as supervisor:

        async def expire():
            await channel.entered.wait()
            timeout.reschedule(0)
            await until(timeout.expired)
            channel.go_on.set()

        expiring = asyncio.create_task(expire())
        async with asyncio.timeout(None) as timeout:
            run = await supervisor.requester(route=ROUTE).spawn("Check", thread=True)
        await expiring
        assert (await run.wait()).status is Status.SUCCESS


@under_asyncio
async def test_whenever_a_spawn_is_cancelled_its_caller_knows_of_every_run(tmp_path):
    known = set()
    async with opened(state_dir=tmp_path) as supervisor:
        me = supervisor.requester()

        async def spawn_for_ever():
            while True:
                known.add((await me.spawn("Check")).run_id)

        for step in range(40):
            task = asyncio.create_task(spawn_for_ever())
            await asyncio.sleep(step % 8 * 0.0005)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        assert known == {info.run_id for info in await supervisor.runs()} != set()


@pytest.mark.parametrize("error", [KeyError("mine"), ExceptionGroup("mine", [OSError()]), None])
@under_asyncio
async def test_an_exception_or_a_cancellation_comes_out_as_itself_and_runs_resume(tmp_path, error):
    held, runs = Stuck(), []

    async def host():
        async with opened(call("stuck"), tools=[held.stuck], state_dir=tmp_path) as supervisor:
            runs.append(await supervisor.requester().spawn("Check"))
            await held.entered.wait()
            if error:
                raise error
            asyncio.get_running_loop().call_soon(task.cancel)

    task = asyncio.create_task(host())
    with pytest.raises(type(error or asyncio.CancelledError())) as caught:
        await task
    assert error is None or (caught.value is error and error.__context__ is None)
    assert held.cleaned_up
    async with opened("unused", "Resumed", state_dir=tmp_path) as supervisor:
        assert (await (await supervisor.get_run(runs[0].run_id)).wait()).result == "Resumed"


@under_asyncio
async def test_a_failure_of_the_supervisor_cancels_the_block_and_comes_out(monkeypatch):
    def bug(*_):
        raise ZeroDivisionError

    monkeypatch.setattr(Broadcast, "publish", bug)
    with pytest.RaisesGroup(ZeroDivisionError, allow_unwrapped=True):
        async with opened(hang) as supervisor:
            with supervisor.events(), contextlib.suppress(SupervisorClosed):
                await supervisor.requester().spawn("Check")
            await asyncio.Future()
    assert asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize("options", [{"config": {"agents": 3}}, {"models": {"a/b": object()}}])
@under_asyncio
async def test_a_failure_to_open_comes_out_as_itself(options):
    with pytest.raises(ConfigError):
        async with aio.open_supervisor(**options):
            pytest.fail("it opened")


@under_asyncio
async def test_leaving_waits_for_runs_and_leaves_no_thread_and_handles_still_answer():
    async with aio.open_supervisor(models={"a/b": ScriptedModel(latency=0.05)}) as supervisor:
        me = supervisor.requester()
        run = await me.spawn("Check")
    assert (await run.wait()).result == "Done."
    with pytest.raises(SupervisorClosed):
        await me.spawn("Check")
    await until(lambda: "subagents" not in [thread.name for thread in threading.enumerate()])


@under_asyncio
async def test_events_arrive_in_order_and_end_with_the_supervisor():
    text = " ".join(map(str, range(270)))
    async with opened(text) as supervisor:
        stream, small = supervisor.events(), supervisor.events(buffer=1)
        with supervisor.events() as closed, pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        await supervisor.requester().spawn("Check")
    seen = [event async for event in stream]
    assert "".join(event.text for event in seen if isinstance(event, events.TextDelta)) == text
    assert [event async for event in small] == [events.Missed(len(seen) - 1), seen[-1]]
    assert [event async for event in closed] == []


@under_asyncio
async def test_a_dropped_stream_unsubscribes():
    async with opened() as supervisor:
        inner = supervisor.events()._inner
        gc.collect()
        assert await supervisor._thread.call(lambda: anext(inner, "ended")) == "ended"


@under_asyncio
async def test_runs_go_on_while_the_hosts_loop_is_blocked():
    ran = threading.Event()
    with Provider() as server:
        server.script(Reply(calls=[("mark", {})]), "Done")
        mark = tool(lambda: ran.set(), name="mark")
        async with aio.open_supervisor(server.config(), tools=[mark]) as supervisor:
            await supervisor.requester().spawn("Check")
            assert ran.wait(30)


@under_asyncio
async def test_only_plain_tools_can_be_packed_for_a_cluster():
    def plain() -> str:
        return "ok"

    host = host_loop.HostLoop()
    assert cloudpickle.dumps(host.tool(tool(plain)))
    with pytest.raises(TypeError, match="runs on the host's loop"):
        cloudpickle.dumps(host.tool(tool(until)))


HOST = """
import asyncio, signal, sys
from subagents import aio
from subagents.testing import ScriptedModel, call

async def stuck():
    try:
        print("running", flush=True)
        await asyncio.Future()
    finally:
        print("cleaned up")

async def main():
    models = {"test/model": ScriptedModel(call("stuck"))}
    async with aio.open_supervisor(state_dir=sys.argv[1], models=models, tools=[stuck]) as s:
        run = await s.requester().spawn("Check")
        if sys.argv[2] == "inside":
            await run.wait()

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
try:
    asyncio.run(main())
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("where", ["inside", "leaving"])
def test_ctrl_c_stops_cleanly_and_the_run_resumes(tmp_path, where):
    with subprocess.Popen(
        [sys.executable, "-W", "error", "-c", HOST, tmp_path, where],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            assert process.stdout.readline() == "running\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30)[0] == "cleaned up\ninterrupted\n"
        finally:
            process.kill()

    async def resume():
        async with opened("unused", "Resumed", state_dir=tmp_path) as supervisor:
            return await supervisor.requester().announcements(timeout=30)

    assert [announce.result for announce in asyncio.run(resume())] == ["Resumed"]

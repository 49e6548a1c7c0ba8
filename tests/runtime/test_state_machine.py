"""Random histories on the virtual clock and an unsteady store, checked after every move."""

import os
import queue
import tempfile
import threading
from collections import Counter, defaultdict
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path

import trio
import trio.testing
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from subagents import Forbidden, StoreError, ToolContext, open_supervisor
from subagents.events import StateChanged
from subagents.models import AssistantTurn, Failure, ModelError
from subagents.testing import ScriptedModel, call
from tests.support.host import assert_valid, crash_image, limits, said, settle
from tests.support.phases import TRANSITIONS
from tests.support.unsteady_store import unsteady_store

SLOTS = 2


class World:
    """A host that can be stopped and crashed, and a record of all that it was promised."""

    def __init__(self, root, weather):
        self.weather = weather
        self.limited_until = 0
        self.folders = (root / str(n) for n in count())
        self.state_dir = next(self.folders)
        self.model = ScriptedModel(self.reply, latency=1)
        self.sink_is_up = True
        self.accepted = {}  # run id -> (requester, timeout)
        self.steers = defaultdict(list)
        self.kills = set()
        self.unrecorded_kills = set()
        self.announces = defaultdict(list)
        self.outcomes = {}
        self.effects = Counter()
        self.busy, self.most_at_once = Counter(), 0

    def reply(self, request):
        assert_valid(request.messages)
        if (left := self.limited_until - trio.current_time()) > 0:
            return ModelError("slow down", Failure.RATE_LIMIT, retry_after=left)
        turns = sum(isinstance(message, AssistantTurn) for message in request.messages)
        if turns < int(said(request)[0]):
            return [call("effect", seconds=1), call("effect", seconds=3)]
        return " ".join(said(request))

    async def effect(self, seconds: int, context: ToolContext) -> str:
        """Do something that must not be done twice."""
        self.effects[context.session_key, context.call_id] += 1
        self.busy[context.run_id] += 1
        self.most_at_once = max(self.most_at_once, len(+self.busy))
        try:
            await trio.sleep(seconds)
        finally:
            self.busy[context.run_id] -= 1
        return "ok"

    async def sink(self, announce):
        await trio.sleep(0.5)
        if not self.sink_is_up:
            raise ConnectionError
        self.announces[announce.run_id].append(announce)

    async def serve(self, commands):
        """Blocks the whole loop between commands, so that virtual time passes only within one."""
        while self.state_dir:
            async with open_supervisor(
                limits(maxConcurrent=SLOTS),
                state_dir=self.state_dir,
                tools=[self.effect],
                models={"test/model": self.model},
                on_announce=self.sink,
            ) as self.supervisor:
                self.events, self.reopening = self.supervisor.events(text=False), False
                while not self.reopening:
                    action, future = commands.get()
                    try:
                        future.set_result(await action())
                    except Exception as error:
                        future.set_exception(error)
                with suppress(StoreError):
                    await self.supervisor.suspend()
            self.weather.is_failing = False
            paths = defaultdict(list)
            async for event in self.events:
                if isinstance(event, StateChanged):
                    path = paths[event.run_id]
                    assert not path or event.run.status in TRANSITIONS[path[-1]]
                    path.append(event.run.status)


SOME_RUN = st.integers(0, 5)
REQUESTS = st.one_of(
    st.tuples(
        st.just("spawn"), st.sampled_from("ab"), st.integers(0, 2), st.sampled_from([0, 0, 1, 4.5])
    ),
    st.tuples(st.just("steer"), SOME_RUN, st.booleans()),
    st.tuples(st.just("send"), SOME_RUN),
    st.tuples(st.just("kill"), SOME_RUN),
)
SECONDS = st.sampled_from([0, 0.5, 1, 1, 2, 3, 10])


class Supervision(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.patches = ExitStack()
        self.world = World(Path(self.folder.name), self.patches.enter_context(unsteady_store()))
        self.commands = queue.SimpleQueue()
        self.serial = count()
        self.thread = threading.Thread(target=self.run_loop, daemon=True)
        self.stopped = Future()
        self.thread.start()

    def run_loop(self):
        try:
            clock = trio.testing.MockClock(autojump_threshold=0)
            self.stopped.set_result(trio.run(self.world.serve, self.commands, clock=clock))
        except BaseException as error:
            self.stopped.set_exception(error)

    def do(self, action):
        future = Future()
        self.commands.put((action, future))
        wait([future, self.stopped], return_when=FIRST_COMPLETED)
        return future.result() if future.done() else self.stopped.result()

    async def make(self, kind, *arguments):
        """Make a request. A number stands for one of the latest runs."""
        world = self.world
        if kind != "spawn":
            if not (ids := list(world.accepted)):
                return
            run = await world.supervisor.get_run(ids[-1 - arguments[0] % len(ids)])
            arguments = (run, *arguments[1:])
        try:
            with trio.fail_after(200):
                await getattr(self, kind)(*arguments)
        except StoreError:
            assert world.weather.is_failing
            if kind == "kill":
                world.unrecorded_kills.add(run.run_id)

    async def spawn(self, requester, batches, timeout):
        me = self.world.supervisor.requester(requester, route=requester.upper())
        run = await me.spawn(str(batches), run_timeout_seconds=timeout)
        self.world.accepted[run.run_id] = (requester, timeout)

    async def steer(self, run, interrupt):
        text = f"steer-{next(self.serial)}."
        if await run.steer(text, interrupt):
            self.world.steers[run.run_id].append(text)

    async def send(self, run):
        text = f"message-{next(self.serial)}."
        with suppress(Forbidden):
            answering = await run.send(text)
            if answering.run_id in self.world.accepted:
                self.world.steers[answering.run_id].append(text)
            self.world.accepted[answering.run_id] = self.world.accepted[run.run_id]

    async def kill(self, run):
        if await run.kill():
            assert run.run_id not in self.world.kills
            self.world.kills.add(run.run_id)
        assert (await run.info()).status.ended

    @rule(request=REQUESTS)
    def ask(self, request):
        async def action():
            began = trio.current_time()
            await self.make(*request)
            weather = self.world.weather
            assert trio.current_time() - began <= 8 * weather.delay + 5 * weather.is_failing

        self.do(action)

    @rule(requests=st.lists(st.tuples(REQUESTS, SECONDS), max_size=4))
    def ask_while_commits_are_held(self, requests):
        async def action():
            async with trio.open_nursery() as nursery:
                with self.world.weather.holding():
                    for request, seconds in requests:
                        nursery.start_soon(self.make, *request)
                        await trio.sleep(seconds)

        self.do(action)

    @rule(delay=st.sampled_from([0, 0.25, 1]), failing=st.sampled_from([False, False, True]))
    def change_the_stores_weather(self, delay, failing):
        self.world.weather.delay, self.world.weather.is_failing = delay, failing

    @rule(seconds=st.sampled_from([1, 8]))
    def limit_the_model(self, seconds):
        async def action():
            self.world.limited_until = trio.current_time() + seconds

        self.do(action)

    @rule(seconds=SECONDS)
    def pass_time(self, seconds):
        self.do(partial(trio.sleep, seconds))

    @rule()
    def toggle_sink(self):
        self.world.sink_is_up = not self.world.sink_is_up

    @rule(crash=st.booleans())
    def reopen(self, crash):
        async def action():
            world = self.world
            if crash:
                await settle()
                world.weather.is_failing = True  # or the dying host would go on acting
                world.state_dir = crash_image(world.state_dir, next(world.folders))
            world.reopening = True

        self.do(action)

    @invariant()
    def promises_hold(self):
        self.do(self.check)

    async def check(self):
        world = self.world
        infos = {info.run_id: info for info in await world.supervisor.runs(recent_minutes=999)}
        assert infos.keys() == world.accepted.keys()
        assert world.most_at_once <= SLOTS
        assert set(world.effects.values()) <= {1}
        for run_id, (requester, timeout) in world.accepted.items():
            if run_id in world.outcomes:
                assert infos[run_id].status == world.outcomes[run_id].status
            elif infos[run_id].status.ended:
                outcome = await (await world.supervisor.get_run(run_id)).wait()
                world.outcomes[run_id] = outcome
                if run_id not in world.unrecorded_kills:
                    assert (outcome.status == "killed") == (run_id in world.kills)
                assert outcome.reason in (None, "interrupted"), outcome.error
                assert outcome.runtime <= (timeout or float("inf")) + 0.01
                for text in world.steers[run_id]:
                    if outcome.status == "success":
                        assert outcome.result.count(text) == 1
                    else:
                        seen = any(text in said(request) for request in world.model.requests)
                        assert seen or any(text in note for note in outcome.notes)
            for announce in world.announces[run_id]:
                assert announce == world.announces[run_id][0]
                assert (announce.requester, announce.route) == (requester, requester.upper())
                assert announce.status == infos[run_id].status

    def teardown(self):
        async def finish():
            world = self.world
            try:
                world.sink_is_up, world.weather.is_failing = True, False
                await trio.sleep(900)
                await self.check()
                assert world.outcomes.keys() == world.accepted.keys()
                assert all(world.announces[run_id] for run_id in world.accepted)
                assert (await world.supervisor.load()).pending_announces == 0
            finally:
                world.state_dir, world.reopening = None, True

        with self.folder, self.patches:
            try:
                self.do(finish)
            finally:
                self.stopped.result()


TestSupervision = Supervision.TestCase
TestSupervision.settings = settings(
    max_examples=int(os.environ.get("HISTORIES", 30)),
    stateful_step_count=30,
    phases=[Phase.generate],  # shrinking a history takes minutes
)

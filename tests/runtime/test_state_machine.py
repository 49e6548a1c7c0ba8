"""Random histories on the virtual clock, checked against the invariants after every move."""

import queue
import tempfile
import threading
from collections import Counter, defaultdict
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from itertools import count
from pathlib import Path

import trio
import trio.testing
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule

from subagents import Forbidden, ToolContext, open_supervisor
from subagents.events import StateChanged
from subagents.models import AssistantTurn
from subagents.testing import ScriptedModel, call
from tests.support.host import assert_valid, crash_image, limits, said, settle
from tests.support.phases import TRANSITIONS

SLOTS = 2


class World:
    """A host that can be stopped and crashed, and a record of all that it was promised."""

    def __init__(self, root):
        self.folders = (root / str(n) for n in count())
        self.state_dir = next(self.folders)
        self.model = ScriptedModel(self.reply, latency=1)
        self.sink_is_up = True
        self.accepted = {}  # run id -> (requester, timeout)
        self.steers = defaultdict(list)
        self.kills = set()
        self.announces = defaultdict(list)
        self.outcomes = {}
        self.effects = Counter()
        self.busy, self.most_at_once = Counter(), 0

    def reply(self, request):
        assert_valid(request.messages)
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
                await self.supervisor.suspend()
            paths = defaultdict(list)
            async for event in self.events:
                if isinstance(event, StateChanged):
                    path = paths[event.run_id]
                    assert not path or event.run.status in TRANSITIONS[path[-1]]
                    path.append(event.run.status)


class Supervision(RuleBasedStateMachine):
    runs = Bundle("runs")

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.world, self.commands = World(Path(self.folder.name)), queue.SimpleQueue()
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

    @rule(
        target=runs,
        requester=st.sampled_from("ab"),
        batches=st.integers(0, 2),
        timeout=st.sampled_from([0, 0, 1, 4.5]),
    )
    def spawn(self, requester, batches, timeout):
        async def action():
            me = self.world.supervisor.requester(requester, route=requester.upper())
            run = await me.spawn(str(batches), run_timeout_seconds=timeout)
            self.world.accepted[run.run_id] = (requester, timeout)
            return run.run_id

        return self.do(action)

    @rule(run_id=runs, interrupt=st.booleans())
    def steer(self, run_id, interrupt):
        async def action():
            text = f"steer-{next(self.serial)}."
            if await (await self.world.supervisor.get_run(run_id)).steer(text, interrupt):
                self.world.steers[run_id].append(text)

        self.do(action)

    @rule(target=runs, run_id=runs)
    def send(self, run_id):
        async def action():
            text = f"message-{next(self.serial)}."
            try:
                answering = await (await self.world.supervisor.get_run(run_id)).send(text)
            except Forbidden:
                return run_id
            if answering.run_id in self.world.accepted:
                self.world.steers[answering.run_id].append(text)
            self.world.accepted[answering.run_id] = self.world.accepted[run_id]
            return answering.run_id

        return self.do(action)

    @rule(run_id=runs)
    def kill(self, run_id):
        async def action():
            run, before = await self.world.supervisor.get_run(run_id), trio.current_time()
            if await run.kill():
                assert run_id not in self.world.kills
                self.world.kills.add(run_id)
            assert (await run.info()).status.ended
            assert trio.current_time() == before

        self.do(action)

    @rule(seconds=st.sampled_from([0, 0.5, 1, 1, 2, 3, 10]))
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
                await settle()  # or the dying host would act after its image was taken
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
                assert (outcome.status == "killed") == (run_id in world.kills)
                assert outcome.reason in (None, "interrupted"), outcome.error
                assert outcome.runtime <= (timeout or float("inf"))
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
                world.sink_is_up = True
                await trio.sleep(900)
                await self.check()
                assert world.outcomes.keys() == world.accepted.keys()
                assert all(world.announces[run_id] for run_id in world.accepted)
                assert (await world.supervisor.load()).pending_announces == 0
            finally:
                world.state_dir, world.reopening = None, True

        with self.folder:
            try:
                self.do(finish)
            finally:
                self.stopped.result()


TestSupervision = Supervision.TestCase
TestSupervision.settings = settings(max_examples=40, stateful_step_count=30)

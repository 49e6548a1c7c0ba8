"""Plays a history: the host's lives one after another, and a last one in which all must end."""

import logging
import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import attrs
import trio
import trio.testing

from benchmarks.simulation import children, fakes
from benchmarks.simulation import history as h
from benchmarks.simulation.acp_agent import Agents
from benchmarks.simulation.clients import PartlyRemote, Unanswered
from benchmarks.simulation.config import config_of
from benchmarks.simulation.offline import Offline
from benchmarks.simulation.oracles import registry
from benchmarks.simulation.oracles.calls import Calls
from benchmarks.simulation.oracles.events import Events
from benchmarks.simulation.requests import Client
from benchmarks.simulation.world import Life, World
from subagents import StoreError, Supervisor, open_supervisor
from subagents.child.worker import open_worker
from subagents.client.lead.agent import Brief
from subagents.config.loading import load_config
from subagents.runloop import in_thread
from subagents.store.sqlite.database import open_database
from subagents.store.store import Committed
from subagents.supervisor.actor import SupervisorActor
from subagents.supervisor.mailbox import LeaseChanged
from subagents.tools.shell.processes import open_process, run_command
from subagents.workplaces.spawn_folder import locate
from subagents.workplaces.worktrees import Worktrees

# Longer than a wait for a model and a few questions' expiries, one after another.
_LONGEST_HEALING_SECONDS = 20 * 86400
_CHANGES = (h.Spawn, h.SpawnGroup, h.Steer, h.Send, h.Settle)
_CAUSES_OF_ERRORS = ("failing commits", "record refused", "crash", "lease in doubt")


class Host:
    def __init__(self, world: World, root: str) -> None:
        self._world, self._record, self._root = world, world.record, root
        self._stored, self._calls = world.record.stored, Calls(world.record)
        self._children = children.Children(world, self._calls)
        self._agents = Agents(self._children)
        self._steps = deque(world.record.history.steps)
        self._leads: dict[str, Brief] = {}
        self._restart: h.Stop | h.Crash | None = None
        self._later_crashes: deque[int] = deque()
        self._unanswered: Unanswered = {}
        self._is_done = False
        children.CURRENT.set(self._children)
        world.record.on_violation = world.kill_host

    async def play(self) -> None:
        while not (self._is_done or self._record.violation):
            await self._live()
            await self._stay_away()

    def on_log(self, entry: logging.LogRecord) -> None:
        record = self._record
        if entry.levelno >= logging.ERROR and not self._world.life.is_dead:
            has_cause = record.periods(_CAUSES_OF_ERRORS, record.now() - 10)
            record.check(has_cause, "an error is logged only for a fault", entry.getMessage())

    async def _live(self) -> None:
        world, record, last_stop = self._world, self._record, self._restart
        is_guest = getattr(last_stop, "has_guest", False)
        life = world.life = Life(record.life + 1)
        record.life, record.opened_at, self._restart = life.number, record.now(), None
        record.trace("life", life.number)
        self._wire, code = fakes.Wire(world), fakes.HostCode(world, self._calls, life)
        world.parts = {
            open_database: world.open_database,
            open_worker: self._wire.open_worker,
            Worktrees: partial(fakes.Git, world),
            locate: fakes.locate,
            SupervisorActor: self._new_actor,
            open_process: self._agents.open_process,
            run_command: code.run_command,
            in_thread: world.run_blocking,
        }
        config = load_config(config_of(record.settings, self._root))
        try:
            with life.scope:
                async with open_supervisor(
                    attrs.evolve(config, leaves_runs_waiting=True) if is_guest else config,
                    state_dir=f"{self._root}/state" if record.history.has_disk else None,
                    tools=() if is_guest else children.TOOLS,
                    models=dict.fromkeys(h.MODELS, children.Model(self._children, life)),
                    runtimes={} if is_guest else {"function": children.function},
                    channels={"chat": code},
                    approve=code.approve if record.history.has_hook else None,
                    around_tool=code.around_tool if record.history.wraps_calls else None,
                    around_model=code.around_model if record.history.wraps_calls else None,
                    verifiers={} if is_guest else {"check": code.verify},
                ) as supervisor:
                    if is_guest:
                        await self._look_in(supervisor, last_stop)
                    else:
                        await self._serve(supervisor, code)
                self._check_left()
        except Exception as error:
            # With no disk, leaving must store a denial for each open question.
            causes = ("failing commits", *("record refused",) * (not record.history.has_disk))
            is_expected = isinstance(error, StoreError) and record.periods(causes, 0)
            record.check(life.is_dead or is_expected, "the supervisor never raises", repr(error))
        record.check(life.scope.deadline > record.now(), "a host can stop", self._restart)

    def _new_actor(self) -> SupervisorActor:
        """One whose registry is compared with the store as soon as it has heard of each commit."""
        actor, world = SupervisorActor(), self._world
        self._actor, take_some, life = actor, actor.mailbox.take_some, world.life

        def checking() -> Iterator[Any]:
            for mail in take_some():
                yield mail
                if type(mail) is Committed:
                    world.results_heard += bool(mail.changes)
                    if actor.handlers and mail.changes and world.is_heard and not life.is_dead:
                        registry.compare(self._record, actor.handlers.registry)

        vars(actor.mailbox)["take_some"] = checking
        world.results_heard = world.results_given = 0
        return actor

    async def _serve(self, supervisor: Supervisor, code: fakes.HostCode) -> None:
        record = self._record
        record.is_serving = True
        async with trio.open_nursery() as nursery:
            client_of = partial(Client, self._world, self._calls, self._leads, self._root, nursery)
            remote = client = client_of(supervisor)
            code.make = client.make
            if record.history.is_remote:
                far = PartlyRemote.of(self._world, supervisor._backend, nursery, self._unanswered)
                remote = client_of(Supervisor(far))
                remote.awaited = client.awaited
            look = partial(nursery.start_soon, client.look_at)
            events = (
                Events(record, supervisor, nursery, look) if record.history.is_watched else None
            )
            nursery.start_soon(self._audit, client, events)
            for run in self._stored.unfinished.values():
                if run.kind == "lead":
                    nursery.start_soon(client.drive_lead, run.name)
            while self._steps and self._restart is None:
                await trio.sleep(self._steps[0].wait)
                record.trace(step := self._steps.popleft())
                self._take(step, nursery, remote if isinstance(step, _CHANGES) else client)
            if not record.history.has_disk:
                record.faults["no store on disk"] += 1
                self._restart, self._is_done = h.Stop(how="leave"), True
            if self._restart is None:
                await self._heal(supervisor, client)
            else:
                await self._stop(supervisor)
            nursery.cancel_scope.cancel()

    async def _look_in(self, supervisor: Supervisor, last_stop: Any) -> None:
        """A life in which nobody asks for anything, and some runs lack what they need."""
        self._record.faults["opened without the host's code"] += 1
        await trio.sleep(3)
        self._restart = h.Stop(commands=last_stop.commands)
        await self._stop(supervisor)

    def _take(self, step: h.Step, nursery: trio.Nursery, client: Client) -> None:
        world, record = self._world, self._record
        if isinstance(step, h.Stop):
            self._restart = step
        elif isinstance(step, h.Crash):
            if world.crash is None:
                world.crash, world.commits_to_crash = step, step.commits
                self._later_crashes = deque(step.then)
        elif isinstance(step, h.Trouble) and step.kind == "lease in doubt":
            nursery.start_soon(self._doubt_lease, step.seconds)
        elif isinstance(step, h.Trouble):
            record.begin(step.kind, step.seconds)
        elif isinstance(step, h.Outage):
            record.begin(f"{step.kind} {step.model}", step.seconds)
            self._children.outages.append((step, record.now() + step.seconds))
        elif isinstance(step, h.RefuseRecord):
            if (run := self._stored.named(step.target)) and run.holds_slot:
                world.refusing.append(run)
                self._stored.refuse_steps(run, True)
        elif isinstance(step, h.LoseWorker):
            self._wire.lose_children()
        elif isinstance(step, h.JumpClock):
            record.faults["clock jumps"] += 1
            record.begin("clock jumps")
            world.epoch += step.seconds
        else:
            nursery.start_soon(client.make, step)

    async def _doubt_lease(self, seconds: float) -> None:
        mailbox, record = self._actor.mailbox, self._record
        if record.is_during("lease in doubt"):
            return
        record.faults["lease in doubt"] += 1
        record.begin("lease in doubt")
        mailbox.post(LeaseChanged(False))
        try:
            await trio.sleep(seconds)
        finally:  # A host that leaves its block waits for the runs, which need the lease.
            mailbox.post(LeaseChanged(True))
            record.end("lease in doubt")

    async def _stop(self, supervisor: Supervisor) -> None:
        record, scope = self._record, self._world.life.scope
        assert isinstance(self._restart, h.Stop)
        record.faults[f"stop by {self._restart.how}"] += 1
        record.begin("stop")
        record.is_serving = False
        scope.deadline = record.now() + _LONGEST_HEALING_SECONDS
        if self._restart.how == "cancel":
            scope.cancel()
        elif self._restart.how == "suspend":
            began, record.grace = record.now(), self._restart.grace
            record.begin("suspension", 0)
            with suppress(StoreError):
                await supervisor.suspend(grace := self._restart.grace)
            is_prompt = (
                record.now() - began <= 5 + (grace or 0) + record.slack or self._world.life.is_dead
            )
            record.check(is_prompt or not record.is_prompt_since(began), "suspending is prompt")

    def _check_left(self) -> None:
        """Leaving the block waits for every run that needs no person."""
        record, stored = self._record, self._stored
        if getattr(self._restart, "how", None) != "leave" or self._world.life.is_dead:
            return
        if not record.history.has_disk:
            # A lead stops with the task that drives it, and its children are then nobody's.
            left = [run for run in stored.unfinished.values() if run.kind != "lead"]
            record.check(not left, "leaving ends what memory won't keep", left)
            return
        asking = [question.run for question in stored.open_questions.values()]
        # A stopped group's member that waits in memory for an answer ends as it is put away.
        asking += [
            run
            for run in (question.run for question in record.questions.values())
            if run.group
            and run.kind != "agent"
            and record.notes[run.id].moved_at >= record.now() - 5 - record.slack
        ]
        runs = stored.unfinished.values()
        is_held = any(stored.is_paused(run) or "start_at" in run.spec for run in runs)
        if not (asking or is_held) and record.is_prompt_since(record.opened_at):
            left = [r for r in stored.unfinished.values() if r.kind != "lead"]
            has_lead = len(left) < len(stored.unfinished)
            record.check(not left or has_lead, "leaving waits for the runs", left)

    async def _stay_away(self) -> None:
        world, record = self._world, self._record
        record.is_serving = False
        record.end("answer lost")
        crashed = world.life.number in record.crashed_lives
        restart = world.crash if crashed else self._restart
        if crashed:
            world.commits_to_crash = self._later_crashes.popleft() if self._later_crashes else -1
            world.crash = None if world.commits_to_crash < 0 else world.crash
        if record.violation or self._is_done:
            return
        commands = restart.commands if restart else ()
        if (world.crash and crashed) or getattr(restart, "has_guest", False):
            commands = ()  # they come after its last crash, or its guest
        for command in commands:
            await Offline(world).run(command)
        began = record.now()
        await trio.sleep(restart.away if restart else 1)
        for run in self._stored.unfinished.values():
            record.notes[run.id].moved_at += record.now() - began
        record.end("crash")
        record.end("stop")

    async def _audit(self, client: Client, events: Events | None) -> None:
        """After each commit, once all that follows from it has been done."""
        world, record, life = self._world, self._record, self._world.life
        while True:
            await world.committed.wait()
            await trio.testing.wait_all_tasks_blocked()
            world.committed = trio.Event()
            is_retrying = record.periods("failing commits", record.now() - 6)
            if world.is_committing or is_retrying or life.is_dead or not record.is_serving:
                continue
            registry.compare_runs(record, self._actor.handlers)
            world.rows.scheduling.when_still()
            world.rows.when_still()
            if events:
                events.when_still()
            ended = [run for run in client.awaited if run.status]
            record.check(not ended, "an ending wakes those who wait", ended)

    async def _heal(self, supervisor: Supervisor, client: Client) -> None:
        """No more faults. Once questions and pauses are over, each run ends and is announced."""
        world, record, stored = self._world, self._record, self._stored
        world.crash = None
        record.trace("healing")
        gives_up_at, pause = record.now() + _LONGEST_HEALING_SECONDS, 10.0
        while (stored.unfinished or stored.outbox) and record.now() < gives_up_at:
            version = stored.version
            asked = list(record.questions)
            for question_id in list(stored.open_questions):
                await client.make(
                    h.Settle(name="yes", back=len(asked) - 1 - asked.index(question_id))
                )
                asked = list(record.questions)
            await self._lift_pauses(client)
            for index, who in enumerate(h.REQUESTERS):
                if not who.has_sink:
                    await client.make(h.Pull(who=index))
            for announce_id, requester in stored.outbox.items():
                lead = stored.runs.get(requester.rpartition(":")[2])
                if ":lead:" in requester and not (lead and not lead.status):
                    with suppress(StoreError):  # the last fault may not be over
                        await supervisor.requester(requester).acknowledge(announce_id)
            await trio.sleep(pause)
            pause = 10 if version != stored.version else min(pause * 2, 86400)
        record.check(not stored.unfinished, "every run can end", list(stored.unfinished.values()))
        record.check(not stored.outbox, "every announce arrives", stored.outbox)
        await trio.sleep(3700)
        # A request may still have been on its way.
        if (stored.unfinished or stored.outbox) and not record.violation:
            await self._heal(supervisor, client)
        else:
            for back in range(len(record.tasks)):
                await client.make(h.UseTask(back=back))
            self._check_the_end()
            self._is_done = True

    async def _lift_pauses(self, client: Client) -> None:
        for scope in sorted(self._stored.paused_scopes):
            await client.make(h.PauseAll(tenant=None if scope == "*" else scope, on=False))
        for run in [run for run in self._stored.unfinished.values() if run.state.paused]:
            await client.lift_pause(run)

    def _check_the_end(self) -> None:
        record, stored = self._record, self._stored
        registry.check_empty(record, self._actor.handlers)
        self._world.rows.check_leftovers()
        for run in stored.runs.values():
            last = stored.session_of(run)[-1]
            age = record.wall() - (last.state.ended_at or 0)
            is_held = run.group or any(each.group for each in stored.session_of(run))
            is_overdue = (
                last.status and age > record.settings.retain_days * 86400 + 3650 and not is_held
            )
            is_exact = record.is_prompt_since(record.opened_at)
            record.check(not (is_overdue and is_exact), "old runs are forgotten", run)
            if last.spec.get("cleanup") == "delete" and last.spec.get("mode") != "session":
                record.check(run.state.erased or not is_exact, "cleanup erases", run)
        billed = stored.billed()
        for tenant in ("", "acme", "beta"):
            is_right = math.isclose(billed.get(tenant, 0), record.billed[tenant])
            record.check(is_right or record.periods(f"erasing {tenant or '-'}", 0), "usage adds up")

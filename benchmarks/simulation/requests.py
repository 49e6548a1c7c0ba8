"""Makes each request through the public API, and has its reply judged."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from benchmarks.simulation import controls, reads
from benchmarks.simulation import history as h
from benchmarks.simulation.config import config_of
from benchmarks.simulation.mcp_tasks import TaskClient
from benchmarks.simulation.oracles import replies
from benchmarks.simulation.oracles.calls import Calls
from benchmarks.simulation.record import Record
from benchmarks.simulation.stored import AT_LIMIT, Question, Run
from benchmarks.simulation.world import World
from subagents import Attachment, Group, InvalidRequest, Requester, SubagentsError, Supervisor
from subagents.client.lead.agent import Brief, open_lead

# An update that lifts a limit may be refused, as when the config has lost the run's model.
_MOST_LIFTS = 3
_LEAD_RETRY_SECONDS = 20


class HostDied(Exception):
    """The caller died with its host, so it was promised nothing."""


class Done(Struct):
    """The output that a spawn with a schema asks for."""

    text: str


def verdict_for(record: Record, step: h.Settle) -> tuple[Question, str, str] | None:
    if not (asked := list(record.questions.values())):
        return None
    question = asked[-1 - step.back % len(asked)]
    if question.kind == "question":
        return question, "answered", step.name
    return (question, "approved", "") if step.agrees else (question, "denied", step.name)


class Client:
    """The host's own code, for one life. `unanswered` are the spawns to ask for again."""

    def __init__(
        self,
        world: World,
        calls: Calls,
        leads: dict[str, Brief],
        root: str,
        nursery: trio.Nursery,
        supervisor: Supervisor,
    ) -> None:
        self._world, self._record, self._life = world, world.record, world.life
        self._stored, self._calls, self._supervisor = world.record.stored, calls, supervisor
        self._leads, self._root = leads, root
        self._tasks = TaskClient(self._record, self.requester, self._reply, nursery)
        self._lifts: Counter[str] = Counter()
        # The runs that a caller is waiting for.
        self.awaited: list[Run] = []

    async def make(self, step: h.Step) -> None:
        method: Callable[[Any], Awaitable[None]] = getattr(self, f"_{type(step).__name__.lower()}")
        with suppress(HostDied):
            await method(step)

    async def drive_lead(self, name: str) -> None:
        """If the store refuses to start it, its host tries again later."""
        began = self._record.now()
        with suppress(HostDied), self._refusable("lead", name=None):
            async with open_lead(self._supervisor, self._leads[name]) as lead:
                await self._reply(lead.run())
                await self._reply(lead.settle())
        run, record = self._stored.named(name), self._record
        if run and run.state.reason == "host" and record.periods("failing commits", began):
            await trio.sleep(_LEAD_RETRY_SECONDS)
            await self.drive_lead(name)

    async def lift_pause(self, run: Run) -> None:
        """One at a limit is given more. If it still can't go on, it is killed."""
        with suppress(HostDied), self._refusable(run.requester, run):
            handle = await self._handle(run)
            if not run.state.paused & AT_LIMIT:
                await controls.pause(
                    self._record, handle, run, h.Pause(target="", on=False), self._reply
                )
            elif self._lifts[run.id] < _MOST_LIFTS:
                self._lifts[run.id] += 1
                more = h.Update(target=run.name, usd=99, turns=99)
                await controls.update(self._record, handle, run, more, self._reply)
            else:
                self._record.notes[run.id].kill_asked_at = self._record.now()
                await self._reply(handle.kill())

    async def look_at(self, run: Run) -> None:
        """Read about a run, and about its group."""
        for each in (run, self._stored.runs.get(run.group or "")):
            if each:
                with suppress(HostDied), self._refusable(each.requester, each):
                    await reads.look_at(self._record, self._supervisor, each, self._reply)

    def requester(self, who: h.Who, as_tenant: bool = False) -> Requester:
        is_confined = as_tenant and who.tenant
        seen = reads.confined(self._supervisor, who.tenant) if is_confined else self._supervisor
        return seen.requester(who.key, route=who.route, tenant=who.tenant)

    async def _reply(self, request: Awaitable[Any]) -> Any:
        try:
            return await request
        finally:
            if self._life.is_dead:
                raise HostDied

    @contextmanager
    def _refusable(
        self, requester: str, run: Run | None = None, name: str | None = None, doing: str = ""
    ) -> Iterator[None]:
        """`name` is the run or the steer that must not exist if this is refused."""
        record, began = self._record, self._record.now()
        record.begin(doing)
        try:
            yield
        except SubagentsError as error:
            if self._life.is_dead:
                raise HostDied from None
            record.trace("refused", name, type(error).__name__)
            replies.refused(record, error, began, requester, run)
            if name and type(error).__name__ != "SupervisorClosed":
                record.refused.add(name)
                record.check(not self._stored.named(name), "a refusal leaves nothing", name)
        finally:
            record.end(doing)

    async def _handle(self, run: Run, as_tenant: bool = False) -> Any:
        seen = reads.confined(self._supervisor, run.tenant) if as_tenant else self._supervisor
        get = seen.get_group if run.kind == "group" else seen.get_run
        return await self._reply(get(run.id))

    async def _spawn(self, step: h.Spawn) -> None:
        self._record.asked_for[step.name] += 1
        me = self.requester(h.REQUESTERS[step.who], step.as_tenant)
        own = {"mode": step.mode, "thread": step.thread}
        await self._start(step, lambda **o: me.spawn(f"{step.name}: {step.script}", **own, **o))

    async def _spawngroup(self, step: h.SpawnGroup) -> None:
        tasks = [f"{step.name}.{index}: {script}" for index, script in enumerate(step.scripts)]
        self._record.asked_for.update([step.name, *(task.partition(":")[0] for task in tasks)])
        self._record.groups[step.name] = step
        terms: Any = {k: getattr(step, k) for k in ("max_concurrent", "total_usd", "fail_fast")}
        me = self.requester(h.REQUESTERS[step.who], step.as_tenant)
        await self._start(step, lambda **options: me.spawn_many(tasks, **terms, **options))

    async def _start(self, step: h.Spawn | h.SpawnGroup, spawn: Callable[..., Any]) -> None:
        record, who = self._record, h.REQUESTERS[step.who].stored_key
        after = [run for run in map(self._stored.named, step.after) if run]
        attached = f"attached to {step.name}"
        record.asked_for.update([attached] * step.attaches)
        options = {
            "label": step.name,
            "runtime" if step.model in h.RUNTIMES else "model": step.model,
            "run_timeout_seconds": step.timeout or None,
            "budget": {k: v for k, v in (("usd", step.usd), ("turns", step.turns)) if v},
            "after": [run.id for run in after],
            "allow_failures": step.allow_failures,
            "worktree": step.worktree,
            "verify": step.attempts
            and {"command" if step.runs_command else "name": "check", "attempts": step.attempts},
            "output_schema": Done if step.has_schema else None,
            "retries": step.retries or 0,
            "metadata": {"tenant": h.REQUESTERS[step.who].tenant or "none", "name": step.name},
            "cleanup": step.cleanup,
            "announce": step.announce,
            "priority": step.priority,
            "start_at": step.start_in and record.wall() + step.start_in,
            "on_limit": step.on_limit,
            "attachments": [Attachment("note.txt", attached)] * step.attaches,
            "idempotency_key": step.name if step.loses_reply else None,
        }
        handles = []

        async def ask() -> None:
            name = None if step.loses_reply else step.name
            with self._refusable(who, None, name, f"spawning {who}"):
                handles.append(handle := await self._reply(spawn(**options)))
                replies.accepted(record, _id_of(handle), step.name)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(_unless_dead, ask)
            if step.loses_reply:
                record.faults["reply lost"] += 1
                await trio.sleep(self._world.random.choice((0, 0.1, 2)))
                if any(record.periods(f"erasing {who.partition(chr(31))[0]}", 0)):
                    record.asked_for.update(
                        n for n in list(record.asked_for) if n.startswith(step.name)
                    )
                nursery.start_soon(_unless_dead, ask)
        if len(handles) == 2 and isinstance(step, h.Spawn):
            await self._misuse_key(step, handles[0].run_id)
        if handles and step.waits:
            await self._wait(handles[-1])

    async def _misuse_key(self, step: h.Spawn, run_id: str) -> None:
        me, run = self.requester(h.REQUESTERS[step.who]), self._stored.runs.get(run_id)
        is_kept = run and not run.status and not self._record.periods("erasing", 0)
        if is_kept and self._record.is_prompt_since(0):
            with suppress(SubagentsError):
                await self._reply(me.spawn("other work: ", idempotency_key=step.name))
                self._record.check(run_id not in self._stored.runs, "a key is for one task", run)

    async def _wait(self, handle: Any) -> None:
        record = self._record
        if (run := self._stored.runs.get(_id_of(handle))) is None or self._life.is_dead:
            return
        members = self._stored.members(run)
        if not run.spec.get("route"):
            record.acknowledged.add(run.id)
        self.awaited.append(run)
        try:
            with self._refusable(run.requester, run):
                if isinstance(handle, Group) and len(members) % 2:
                    await self._reply(self._follow(handle, members))
                elif not members and run.number % 2:
                    await self._reply(self._follow_events(handle, run))
                result = await self._reply(handle.wait())
                outcomes = result if isinstance(handle, Group) else [result]
                record.check(len(outcomes) == len(members or [run]), "a wait gives every member")
                for each, outcome in zip(members or [run], outcomes, strict=False):
                    replies.waited(record, each, outcome)
        finally:
            self.awaited.remove(run)

    async def _follow(self, group: Group, members: list[Run]) -> None:
        record, ended = self._record, [each.run_id async for each in group.as_completed()]
        record.check(sorted(ended) == sorted(run.id for run in members), "each member comes once")
        times = [record.notes[run_id].moved_at for run_id in ended]
        record.check(times == sorted(times), "members come in the order of their ending", times)

    async def _follow_events(self, handle: Any, run: Run) -> None:
        record, told = self._record, [event async for event in handle.events()]
        record.check(all(each.run_id == run.id for each in told), "a run's events are its own")
        last = told and getattr(told[-1], "run", None)
        is_cut = not record.is_serving or self._life.is_dead or run.id not in self._stored.runs
        has_end = last and last.status == run.status
        record.check(has_end or is_cut, "a run's last event is its end", run)

    async def _retry(self, step: h.Retry) -> None:
        if not ((group := self._stored.named(step.target)) and group.kind == "group"):
            return
        while later := replies.retry_of(self._record, group):  # a retry goes on from the latest
            group = later
        record, members = self._record, self._stored.members(group)
        failed = [member.name for member in members if member.status != "success"]
        is_retryable = group.status and failed and group.spec.get("after") is None
        if not is_retryable or self._record.groups[group.name].cleanup == "delete":
            return
        record.asked_for.update([group.name, *failed])
        record.retry_caps[group.id].append(step.total_usd)
        with self._refusable(group.requester, group, doing=f"spawning {group.requester}"):
            again = await self._reply((await self._handle(group)).retry(total_usd=step.total_usd))
            replies.accepted(record, again.group_id, group.name)
            if new := self._stored.runs.get(again.group_id):
                names = [member.name for member in self._stored.members(new)]
                record.check(names == failed, "a retry has the members that failed", names)
            await self._compare_results(again, group)

    async def _compare_results(self, retry: Group, retried: Run) -> None:
        record, results = self._record, await self._reply(retry.results())
        chain = [self._stored.runs.get(each) for each in record.notes[retried.id].retry_chain]
        if not all(chain):
            return  # the first have been forgotten
        last = retried
        while later := replies.retry_of(record, last):
            chain.append(last := later)
        best = {run.name: run.id for each in chain if each for run in self._stored.members(each)}
        is_right = [outcome.run_id for outcome in results] == list(best.values())
        record.check(is_right or not last.status, "results are each member's latest try", retried)

    async def _spawntask(self, step: h.SpawnTask) -> None:
        who = h.REQUESTERS[step.who].stored_key
        with self._refusable(who, doing=f"spawning {who}"):
            await self._tasks.spawn(step)

    async def _waittask(self, step: h.WaitTask) -> None:
        who = h.REQUESTERS[step.who].stored_key
        with self._refusable(who), self._record.during(f"collecting {who}"):
            await self._tasks.wait(step)

    async def _usetask(self, step: h.UseTask) -> None:
        if tasks := self._record.tasks:
            task = tasks[-1 - step.back % len(tasks)]
            who = task.who.stored_key
            with self._refusable(who, task.runs[0]), self._record.during(f"collecting {who}"):
                await self._tasks.use(task, step)

    async def _startlead(self, step: h.StartLead) -> None:
        goal = f"{step.name}: {'|'.join(step.scripts)}"
        brief = Brief(goal, model=step.model, timeout=step.timeout, id=self._world.new_id())
        self._leads[step.name] = brief
        self._record.asked_for[step.name] += 1
        self._record.asked_for.update(f"{step.name}.{n}" for n in range(len(step.scripts)))
        await self.drive_lead(step.name)

    async def _steer(self, step: h.Steer) -> None:
        if not (run := self._stored.named(step.target)) or run.kind == "group":
            return
        record, text, began = self._record, f"{step.name}!", self._record.now()
        with self._refusable(run.requester, run, text, f"steering {run.session}"):
            handle = await self._handle(run)
            if step.interrupt:
                record.interrupted_at.setdefault(run.id, -1)
                record.begin(f"interrupting {run.id}")
            was_taken = await self._reply(handle.steer(text, step.interrupt))
            record.end(f"interrupting {run.id}" * step.interrupt)
            replies.steered(record, run, text, was_taken, began)
            if step.interrupt and was_taken and run.kind not in h.RUNTIMES:
                record.interrupted_at[run.id] = record.now()

    async def _send(self, step: h.Send) -> None:
        run = self._stored.named(step.target)
        if not run or run.kind in ("group", "lead") or ":lead:" in run.requester:
            return
        if (run.spec.get("cleanup"), run.spec.get("mode", "run")) == ("delete", "run"):
            return
        record, began = self._record, self._record.now()
        text = f"{step.name}: {'' if run.kind in h.RUNTIMES else step.script},look0!"
        record.asked_for[step.name] += 1
        record.begin(f"steering {run.session}", 0)
        with self._refusable(run.requester, run, step.name, f"spawning {run.requester}"):
            handle = await self._reply((await self._handle(run)).send(text))
            if (answering := self._stored.runs.get(handle.run_id)) is None:
                return
            record.check(answering.session == run.session, "a message stays in its session", run)
            if answering.name == step.name:
                replies.followed(record, self._stored.session_of(run)[-2], began)
            else:
                replies.steered(record, answering, text, True, began)

    async def _kill(self, step: h.Kill) -> None:
        if not (run := self._stored.named(step.target)):
            return
        record, began = self._record, self._record.now()
        with self._refusable(run.requester, run, doing=f"killing {run.id}"):
            handle = await self._handle(run)
            record.notes[run.id].kill_asked_at = record.now()
            replies.killed(record, run, await self._reply(handle.kill()), began)

    async def _pause(self, step: h.Pause) -> None:
        if not (run := self._stored.named(step.target)):
            return
        with self._refusable(run.requester, run):
            step = replace(step, as_tenant=step.as_tenant and bool(run.tenant))
            handle = await self._handle(run, step.as_tenant)
            await controls.pause(self._record, handle, run, step, self._reply)
            if step.on and step.seconds is not None:
                await trio.sleep(step.seconds)
                await controls.pause(
                    self._record, handle, run, replace(step, on=False), self._reply
                )

    async def _pauseall(self, step: h.PauseAll) -> None:
        with self._refusable(""):
            await controls.pause_all(self._record, self._supervisor, step, self._reply)
        if step.on and step.seconds is not None:
            await trio.sleep(step.seconds)
            await self._pauseall(replace(step, on=False))

    async def _update(self, step: h.Update) -> None:
        if (run := self._stored.named(step.target)) and run.kind != "lead":
            with self._refusable(run.requester, run):
                await controls.update(self._record, await self._handle(run), run, step, self._reply)

    async def _fork(self, step: h.Fork) -> None:
        run, record = self._stored.named(step.target), self._record
        if not run or run.kind != "agent" or ":lead:" in run.requester:
            return
        record.asked_for[step.name] += 1
        with self._refusable(run.requester, run, step.name, f"spawning {run.requester}"):
            handle = await self._handle(run)
            task = f"{step.name}: {step.script}"
            fork = await self._reply(handle.fork(step.turn, task, model=step.model))
            record.faults["fork"] += 1
            replies.accepted(record, fork.run_id, step.name)
            if stored := self._stored.runs.get(fork.run_id):
                turns = sum(each["role"] == "assistant" for each in stored.copied)
                record.check(turns == step.turn, "a fork has the turns that were asked for", run)
                record.check(step.model in (None, stored.models[0]), "a fork has its model", run)

    async def _settle(self, step: h.Settle) -> None:
        if not (chosen := verdict_for(record := self._record, step)):
            return
        question, verdict, text = chosen
        run = question.run
        owners = [who for who in h.REQUESTERS if who.stored_key == run.requester]
        strangers = [who for who in h.REQUESTERS if who not in owners]
        who = strangers[step.back] if step.as_stranger else next(iter(owners), None)
        me = self.requester(who) if who else self._supervisor
        if not step.as_stranger:
            record.offered[question.id].add((verdict, text))
        settle = {"approved": me.approve, "denied": me.deny, "answered": me.answer}[verdict]
        with self._refusable(run.requester, run):
            try:
                won = await self._reply(settle(question.id, *filter(None, [text])))
            except InvalidRequest:
                is_gone = run.state.erased or run.id not in self._stored.runs
                record.check(step.as_stranger or is_gone, "an owner can settle its question", run)
            else:
                record.check(not step.as_stranger, "a stranger settles nothing", run)
                replies.settled(record, question, (verdict, text), won)

    async def _pull(self, step: h.Pull) -> None:
        who, record = h.REQUESTERS[step.who], self._record
        me, version = self.requester(who), self._stored.version
        with self._refusable(who.stored_key):
            began = record.now()
            announces = await self._reply(me.announcements(timeout=step.timeout))
            first = min(
                (record.announced_at.get(each.id, math.inf) for each in announces), default=math.inf
            )
            is_prompt = record.now() <= max(first, began) + record.slack
            record.check(is_prompt or not record.is_prompt_since(began), "an announce wakes a pull")
            pending = [id for id, to in self._stored.outbox.items() if to == who.stored_key]
            if version == self._stored.version:
                ids = [announce.id for announce in announces]
                if record.periods(f"collecting {who.stored_key}", began):
                    pending = [id for id in pending if id in ids]  # a task's wait holds its own
                record.check(ids == pending[:100], "a pull gives what is pending", ids, pending)
            for announce in announces:
                self._calls.announced(announce, (announce.route or {}).get("to"))
                record.acknowledged.add(announce.id)
            # It also names every other requester's, which must be left alone.
            others = [id for id, to in self._stored.outbox.items() if to != who.stored_key]
            await self._reply(me.acknowledge(*announces, *others))
            left = [each.id for each in announces if each.id in self._stored.outbox]
            record.check(not left, "an acknowledged announce is gone", left)

    async def _look(self, step: h.Look) -> None:
        who, run = h.REQUESTERS[step.who], self._stored.named(step.target)
        with self._refusable(who.stored_key, run):
            await reads.look(self._record, self._supervisor, self.requester(who), run, self._reply)

    async def _erase(self, step: h.Erase) -> None:
        record, began = self._record, self._record.now()
        with self._refusable(step.tenant, doing=f"erasing {step.tenant}"):
            await self._reply(self._supervisor.erase(tenant=step.tenant))
            replies.erased(record, step.tenant, began)

    async def _reload(self, step: h.Reload) -> None:
        record = self._record
        record.faults["reload"] += 1
        record.adopt(step.settings)
        with self._refusable("", doing="reload"):
            try:
                await self._reply(self._supervisor.reload(config_of(step.settings, self._root)))
            except (SubagentsError, trio.Cancelled):
                record.begin("answer lost")  # until the next life, either config may be in force
                raise


async def _unless_dead(work: Callable[[], Awaitable[None]]) -> None:
    with suppress(HostDied):
        await work()


def _id_of(handle: Any) -> str:
    return str(handle.group_id if isinstance(handle, Group) else handle.run_id)

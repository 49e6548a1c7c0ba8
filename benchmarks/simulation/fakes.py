"""Stand-ins for what is outside the process: Git, the chat, the hooks, a command and a worker."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import attrs
import trio
from msgspec.structs import replace

from benchmarks.simulation import history as h
from benchmarks.simulation.oracles.calls import Calls
from benchmarks.simulation.record import PRIVATE, REWRITTEN, Record
from benchmarks.simulation.world import Life, World
from subagents import Announce, ApprovalRequest, Outcome, ToolContext
from subagents.child.worker import Worker, open_worker
from subagents.domain.runs import Location, RunSpec, WorktreeSpec
from subagents.domain.transcript import Entry, WorktreeClosed
from subagents.models import ModelRequest
from subagents.policy import tenants
from subagents.protocol.child_messages import Exited, Lost, Start, Stop
from subagents.workplaces.git import GitError

_SLOW_GIT_SECONDS = 20
# In a child's task, its run's id. Nothing that a real process is given says that.
STARTED_RUN = ContextVar[str]("started_run")


async def _misbehave(record: Record, life: Life, part: str) -> None:
    """Raise or hang, if this part is having that trouble."""
    if life.is_dead:
        await trio.sleep_forever()
    for trouble in (f"{part} raises", f"{part} hangs"):
        if record.is_during(trouble):
            record.faults[trouble] += 1
            if trouble.endswith("raises"):
                raise ConnectionError(trouble)
            await trio.sleep_forever()


@attrs.define
class HostCode:
    """The chat channel, which is the sink, the hooks and the verifiers."""

    _world: World
    _calls: Calls
    _life: Life
    # How a hook makes a request, once the host is serving.
    make: Callable[[h.Step], Awaitable[None]] | None = None

    async def post(self, announce: Announce, text: str) -> None:
        record = self._world.record
        await trio.sleep(self._world.random.choice((0, 0.5)))
        await _misbehave(record, self._life, "sink")
        record.trace("heard", announce.kind, announce.label, announce.status)
        self._calls.announced(announce, announce.route["to"])
        self._calls.posted(announce)

    async def open_thread(self, route: Mapping[str, Any], name: str) -> Mapping[str, Any]:
        await trio.sleep(1)
        await _misbehave(self._world.record, self._life, "sink")
        return {**route, "thread": name}

    async def approve(self, request: ApprovalRequest) -> bool:
        # A pause doesn't stop a call that has begun, which the rules would take for a new one.
        if not request.arguments.get("mark", "").endswith(REWRITTEN):
            await trio.sleep(self._world.random.choice((0, 0.5)))
        await _misbehave(self._world.record, self._life, "hook")
        self._calls.hook_allowed(
            request.run_id if request.tool == "exec" else request.arguments.get("mark", "")
        )
        return True

    async def around_tool(self, request: ApprovalRequest, proceed: Any) -> Any:
        await self._meddle(request.run_id)
        output = await proceed(self._rewritten(request))
        await _misbehave(self._world.record, self._life, "hook")
        return output.text.replace(PRIVATE, "")

    def _rewritten(self, request: ApprovalRequest) -> dict[str, Any] | None:
        """Other arguments for a call. Now and then it tries that on an approved one."""
        record = self._world.record
        if not (record.history.hooks_rewrite and "mark" in request.arguments):
            return None
        if request.tool == "guarded" and self._world.random.random() < 0.7:
            return None
        record.faults["hook rewrites a call"] += 1
        return {**request.arguments, "mark": request.arguments["mark"] + REWRITTEN}

    async def _meddle(self, run_id: str) -> None:
        record, random = self._world.record, self._world.random
        run = record.stored.runs.get(run_id)
        if not (self.make and run and record.history.hook_meddles) or random.random() > 0.2:
            return
        record.faults["hook meddles"] += 1
        steer = h.Steer(name=self._world.new_id()[:8], target=run.name)
        update = h.Update(target=run.name, usd=3)
        pause, kill = h.Pause(target=run.name), h.Kill(target=run.name)
        await self.make(random.choice((steer, update, pause, kill)))

    async def around_model(self, request: ModelRequest, proceed: Any) -> Any:
        record = self._world.record
        notes = record.notes[request.run_id]
        notes.misbehaved |= record.is_during("hook")
        await _misbehave(record, self._life, "hook")
        if record.history.hooks_rewrite:
            record.faults["hook rewrites a request"] += 1
            request = replace(request, system=request.system + REWRITTEN)
            if self._world.random.random() < 0.2:
                await proceed(request)
                record.faults["hook asks twice"] += 1
                notes.hooks_asking_again += 1
                try:
                    return await proceed(request)
                finally:
                    notes.hooks_asking_again -= 1
        return await proceed(request)

    async def verify(self, outcome: Outcome, context: ToolContext) -> bool | str:
        record, random = self._world.record, self._world.random
        run, notes = record.stored.runs.get(outcome.run_id), record.notes[outcome.run_id]
        if self._life.is_dead or not run:
            await trio.sleep_forever()
        record.trace("verifier", run.name)
        self._calls.verifier_called(run, outcome.result)
        await trio.sleep(random.choice((0, 0.5, 3)))
        await _misbehave(record, self._life, "hook")
        if random.random() < 0.5:
            record.faults["result rejected"] += 1
            return random.choice((False, "Try again."))
        notes.accepted = outcome.result
        return True

    async def run_command(self, command: Any, timeout: float, output: Any) -> int | None:
        await trio.lowlevel.checkpoint_if_cancelled()
        record, random = self._world.record, self._world.random
        run = record.stored.runs.get(STARTED_RUN.get())
        if self._life.is_dead or not (self._calls.may_act(run) and run):
            await trio.sleep_forever()
        status, reply = random.choice((0, 0, 0, 1, 1, None)), run.last_reply.get("text", "")
        record.trace("command", run.name, status)
        record.faults[{0: "command passes", 1: "command fails", None: "command hangs"}[status]] += 1
        self._calls.command_called(run, reply)
        await trio.sleep(timeout if status is None else random.choice((0, 0.5, 3)))
        await output.collect(_printed(f"checked{PRIVATE * record.history.wraps_calls}"))
        if status == 0:
            record.notes[run.id].accepted = reply
        return status


async def _printed(text: str) -> AsyncIterator[bytes]:
    yield text.encode()


def locate(
    config: Any, state_dir: Any, agent_id: str, tenant: str | None, options: Any
) -> Location:
    workspace = tenants.confined(config, config.agent(agent_id), tenant).workspace or ""
    return Location(None, WorktreeSpec(workspace, f"{workspace}/.git", "0" * 40))


class Git:
    """In place of `Worktrees`. It keeps only whether each session's worktree is open."""

    def __init__(self, world: World, *_: object) -> None:
        self._record = world.record
        # A command on a stopped store is a process of its own, which never crashes here.
        self._life = Life(0) if world.record.is_during("offline") else world.life

    async def open(self, spec: RunSpec, history: Sequence[Entry]) -> tuple[Path, bool]:
        if not await self._work():
            raise GitError("it failed")
        self._record.notes[spec.run_id].worktree_is_open |= not self._life.is_dead
        return Path(spec.workspace), False

    async def close(self, spec: RunSpec, written: Sequence[str]) -> tuple[Entry, ...]:
        has_worked, notes = await self._work(), self._record.notes[spec.run_id]
        if not self._life.is_dead:
            notes.worktree_is_open, notes.has_branch = False, has_worked
        closed = WorktreeClosed(spec.run_id, "1" * 40)
        return (closed if has_worked else WorktreeClosed(error="Git failed"),)

    def is_here(self, spec: RunSpec) -> bool:
        return True

    async def sessions(self) -> list[str]:
        return []

    async def aclose(self) -> None:
        pass

    async def _work(self) -> bool:
        record = self._record
        troubles = [kind for kind in ("git is slow", "git fails") if record.is_during(kind)]
        record.faults.update(troubles)
        await trio.sleep(_SLOW_GIT_SECONDS if "git is slow" in troubles else 0.5)
        return "git fails" not in troubles


class Wire:
    """What stands between the supervisor and the real worker, and can lose every child."""

    def __init__(self, world: World) -> None:
        self._record = world.record
        self._children: dict[str, int] = {}
        self._lost: set[tuple[str, int]] = set()

    @asynccontextmanager
    async def open_worker(
        self, spec: Any, nursery: trio.Nursery, post: Callable[[Any], None], worktrees: Any
    ) -> AsyncIterator[Worker]:
        def from_child(message: Any) -> None:
            if type(message) is Exited and self._children.get(message.run_id) == message.attempt:
                del self._children[message.run_id]
            if (message.run_id, message.attempt) not in self._lost:
                post(message)

        def to_child(message: Any) -> None:
            if type(message) is Start:
                self._children[message.run_id] = message.attempt
                worker._blank_context.run(STARTED_RUN.set, message.run_id)
            self._send(message)

        async with open_worker(spec, nursery, from_child, worktrees) as worker:
            self._send, self._post = worker.send, post
            vars(worker)["send"] = to_child
            yield worker

    def lose_children(self) -> None:
        children, self._children = self._children, {}
        for run_id, attempt in children.items():
            self._record.faults["worker lost"] += 1
            self._record.begin("worker lost", 1)
            self._record.notes[run_id].losses += 1
            self._lost.add((run_id, attempt))
            self._send(Stop(run_id, attempt))
            self._post(Lost(run_id, attempt))

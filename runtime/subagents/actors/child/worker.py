"""Runs children as tasks in a nursery, and passes their messages along."""

import contextvars
import logging
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from subagents.actors.child.calls import Caller
from subagents.actors.child.kit import NO_TOOLS, Kit, KitSpec, open_kit
from subagents.actors.child.link import Link, RunFailed
from subagents.actors.child.loop import AgentLoop
from subagents.actors.child.router import Router
from subagents.core.lifecycle import Reason, Status
from subagents.core.link import Exited, FromChild, Start, ToChild, Watch
from subagents.core.prompt import system_prompt
from subagents.core.runs import TIMED_OUT, Ending, File
from subagents.core.session_keys import first_run_id
from subagents.core.text import one_line
from subagents.core.tool_policy import tool_policy
from subagents.core.transcript import repair
from subagents.errors import describe
from subagents.runloop import must_propagate, run_blocking
from subagents.tools.sandbox import sandbox_problem

# True in a child's task, and so in every task and thread that its tools start.
INSIDE_CHILD = contextvars.ContextVar("inside_child", default=False)

_SUCCEEDED = Ending(Status.SUCCESS)

log = logging.getLogger("subagents.runs")


class Worker:
    def __init__(
        self,
        nursery: trio.Nursery,
        kit: Kit,
        post: Callable[[FromChild], None],
        sandbox_problem: str | None,
    ) -> None:
        self.sandbox_problem = sandbox_problem
        self.links: dict[str, Link] = {}
        # An attempt that resisted a kill can outlast the start of its session's next one.
        self._folder_owners: dict[Path, Link] = {}
        self._nursery, self.kit, self._post = nursery, kit, post
        # A child's context is a copy of this one, so it has none of the host's variables.
        self._blank_context = contextvars.Context()
        self._blank_context.run(INSIDE_CHILD.set, True)

    def send(self, message: ToChild) -> None:
        if isinstance(message, Start):
            link = self.links[message.run_id] = Link(message, self._post)
            self._blank_context.run(self._nursery.start_soon, self._run, message, link)
        elif isinstance(message, Watch):
            self.kit.text_is_watched = message.on
        elif (known := self.links.get(message.run_id)) and known.attempt == message.attempt:
            known.receive(message)

    @trio.lowlevel.enable_ki_protection
    async def _run(self, start: Start, link: Link) -> None:
        """The child's task. No exception of the child's gets past it."""
        kit, spec = self.kit, start.spec
        agent = kit.config.agent(spec.agent_id)
        router = Router(spec, agent.subagents, link, kit)
        folder = kit.scratch / first_run_id(spec.session_key) if start.files else None
        if folder:
            self._folder_owners[folder] = link
        ending = None
        try:
            with link.scope:
                offer = NO_TOOLS
                if any(map(kit.backends.takes_tools, spec.models)):
                    offer = await kit.offer(tool_policy(kit.config, agent, spec.tools))
                paths = await run_blocking(_lay_out, folder, start.files) if folder else ()
                system = system_prompt(spec, agent.instructions, bool(offer.schemas), paths)
                caller = Caller(spec, link, kit.config, offer, folder, start.needs_approval)
                messages = repair(start.history, leave_open=True)
                await AgentLoop(spec, agent.subagents, system, messages, link, router, caller).run()
                ending = _SUCCEEDED
        except RunFailed as failure:
            ending = Ending(Status.FAILURE, failure.reason, str(failure))
        except BaseException as error:
            if must_propagate(error):
                raise
            cause = one_line(kit.config.redact(describe(error)), 500)
            log.error("run %s failed: %s", spec.run_id, cause)
            ending = Ending(Status.FAILURE, Reason.INTERNAL_ERROR, cause)
        finally:
            if self.links.get(spec.run_id) is link:
                del self.links[spec.run_id]
            if folder and self._folder_owners.get(folder) is link:
                del self._folder_owners[folder]
                with trio.CancelScope(shield=True):
                    await run_blocking(shutil.rmtree, folder, True)
        if ending is not _SUCCEEDED and link.scope.cancel_called:
            ending = TIMED_OUT if trio.current_time() >= link.scope.deadline else None
        link.send(Exited(link.run_id, link.attempt, ending, router.partial))


def _lay_out(folder: Path, files: Sequence[File]) -> list[str]:
    """Write a session's attachments for the length of an attempt. The store has the originals."""
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)
    for file in files:
        (folder / file.name).write_bytes(file.data)
        (folder / file.name).chmod(0o400)
    return [str(folder / file.name) for file in files]


@asynccontextmanager
async def open_worker(
    spec: KitSpec, nursery: trio.Nursery, post: Callable[[FromChild], None]
) -> AsyncIterator[Worker]:
    """Children run in `nursery`. Stop them before leaving, as their models and tools close."""
    if spec.scratch.exists():
        await run_blocking(shutil.rmtree, spec.scratch, True)  # what a crash left
    agents = (spec.config.defaults, *spec.config.agents.values())
    problem = await sandbox_problem() if any(a.sandbox.mode != "off" for a in agents) else None
    try:
        async with open_kit(spec) as kit:
            yield Worker(nursery, kit, post, problem)
    finally:
        with suppress(OSError):
            spec.scratch.rmdir()

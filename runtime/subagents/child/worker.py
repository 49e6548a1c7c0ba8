"""Runs children as tasks in a nursery, and passes their messages along."""

import contextvars
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from subagents.child.attachments import AttachmentFolders, open_attachment_folders
from subagents.child.drivers.loop import AgentLoop
from subagents.child.link import Link, RunFailed
from subagents.child.resources import NO_TOOLS, ChildResources, ResourceSpec, open_resources
from subagents.child.router import Router
from subagents.child.tool_executor import Caller
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.prompt import system_prompt
from subagents.domain.runs import TIMED_OUT, Ending
from subagents.domain.text import one_line
from subagents.domain.transcript import repair
from subagents.errors import describe
from subagents.policy.tools import tool_policy
from subagents.protocol.child_messages import Exited, FromChild, Start, ToChild, Watch
from subagents.runloop import must_propagate
from subagents.tools.sandbox import sandbox_problem

# True in a child's task, and so in every task and thread that its tools start.
INSIDE_CHILD = contextvars.ContextVar("inside_child", default=False)

_SUCCEEDED = Ending(Status.SUCCESS)

log = logging.getLogger("subagents.runs")


class Worker:
    def __init__(
        self,
        nursery: trio.Nursery,
        kit: ChildResources,
        folders: AttachmentFolders,
        post: Callable[[FromChild], None],
        sandbox_problem: str | None,
    ) -> None:
        self.sandbox_problem = sandbox_problem
        self.links: dict[str, Link] = {}
        self._folders = folders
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
        ending = None
        try:
            with link.scope:
                async with AsyncExitStack() as stack:
                    offer = NO_TOOLS
                    if any(map(kit.backends.takes_tools, spec.models)):
                        offer = await kit.offer(
                            tool_policy(kit.config, agent, spec.tools, spec.models)
                        )
                        kit.toolbox.seen_files.recall(spec.session_key, start.history)
                    folder, paths = None, []
                    if start.files:
                        laid_out = self._folders.lay_out(spec.session_key, start.files)
                        folder = await stack.enter_async_context(laid_out)
                        paths = [str(folder / file.name) for file in start.files]
                    system = system_prompt(spec, agent.instructions, bool(offer.schemas), paths)
                    caller = Caller(spec, link, kit.config, offer, folder, start.needs_approval)
                    messages = repair(start.history, leave_open=True)
                    await AgentLoop(
                        spec, agent.subagents, system, messages, link, router, caller
                    ).run()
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
        if ending is not _SUCCEEDED and link.scope.cancel_called:
            ending = TIMED_OUT if trio.current_time() >= link.scope.deadline else None
        link.send(Exited(link.run_id, link.attempt, ending, router.partial))


@asynccontextmanager
async def open_worker(
    spec: ResourceSpec, nursery: trio.Nursery, post: Callable[[FromChild], None]
) -> AsyncIterator[Worker]:
    """Children run in `nursery`. Stop them before leaving, as their models and tools close."""
    agents = (spec.config.defaults, *spec.config.agents.values())
    problem = await sandbox_problem() if any(a.sandbox.mode != "off" for a in agents) else None
    async with open_attachment_folders(spec.scratch) as folders, open_resources(spec) as kit:
        yield Worker(nursery, kit, folders, post, problem)

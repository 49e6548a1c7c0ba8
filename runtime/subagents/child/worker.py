"""Runs children as tasks in a nursery, and passes their messages along."""

import contextvars
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Protocol

import trio

from subagents.child.acp.driver import AcpDriver
from subagents.child.agent.loop import LoopDriver
from subagents.child.function import FunctionDriver, JobFunction
from subagents.child.hooks import INSIDE_CHILD
from subagents.child.link import Link, MustWait, RunFailed
from subagents.child.paused_scopes import PausedScopes
from subagents.child.resources import ChildResources, ResourceSpec, open_resources
from subagents.child.workplace import ChildKind, InWorkplace, Workplaces, open_workplaces
from subagents.config.secrets import CHILDS_TENANT
from subagents.config.settings import Config
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.runs import ACP_RUNTIME, TIMED_OUT, Ending
from subagents.domain.text import one_line, storable
from subagents.errors import describe
from subagents.policy.tenants import may_need_sandbox
from subagents.protocol.child_messages import (
    CatchUp,
    DiscardScratch,
    ForgetTenant,
    FromChild,
    PauseScopes,
    Start,
    ToChild,
    WatchText,
)
from subagents.runloop import must_propagate
from subagents.tools.shell.sandbox.bubblewrap import sandbox_problem
from subagents.tools.shell.sandbox.support import unenforceable
from subagents.workplaces.worktrees import Worktrees

_SUCCEEDED = Ending(Status.SUCCESS)

log = logging.getLogger("subagents.runs")


class Driver(Protocol):
    """Does the work of an attempt. It needn't handle a kill, the timeout or its own exceptions."""

    async def run(self, start: Start, link: Link) -> None:
        """Do the work, and return once the final reply is recorded. Raise `RunFailed` to fail."""


class Worker:
    """The children on one machine. A run's `runtime` chooses its driver."""

    def __init__(
        self,
        nursery: trio.Nursery,
        resources: ChildResources,
        post: Callable[[FromChild], None],
        workplaces: Workplaces,
        sandbox_problem: str | None,
        functions: Mapping[str, JobFunction],
    ) -> None:
        self.resources = resources
        self.sandbox_problem = sandbox_problem
        self._nursery, self._post, self._workplaces = nursery, post, workplaces
        kinds: Mapping[str | None, ChildKind] = {
            None: LoopDriver(resources),
            ACP_RUNTIME: AcpDriver(resources),
            **{name: FunctionDriver(resources, own) for name, own in functions.items()},
        }
        self._drivers = {
            name: InWorkplace(kind, workplaces, resources.attachments)
            for name, kind in kinds.items()
        }
        self._links: dict[str, Link] = {}
        self._paused_scopes = PausedScopes()
        # A child's context is a copy of this one, so it has none of the host's variables.
        self._blank_context = contextvars.Context()
        self._blank_context.run(INSIDE_CHILD.set, True)
        # A child with no tenant then sets nothing new, so its copy shares this one's memory.
        self._blank_context.run(CHILDS_TENANT.set, "")

    def send(self, message: ToChild) -> None:
        if isinstance(message, Start):
            link = self._links[message.run_id] = Link(message, self._post, self._paused_scopes)
            driver, config = self._drivers[message.spec.runtime], self.resources.config
            self._blank_context.run(
                lambda: self._nursery.start_soon(
                    run_attempt, driver, message, link, config, self._forget, name="child"
                )
            )
        elif isinstance(message, WatchText):
            self.resources.text_is_watched = message.on
        elif isinstance(message, PauseScopes):
            self._paused_scopes.set(message.scopes)
        elif isinstance(message, ForgetTenant):
            for source in self.resources.toolbox.sources:
                source.forget(message.tenant)
        elif isinstance(message, DiscardScratch):
            self._workplaces.discard_tmp(message.run_id)
        elif (known := self._links.get(message.run_id)) and known.attempt == message.attempt:
            if isinstance(message, CatchUp):
                self._nursery.start_soon(known.catch_up)
            else:
                known.receive(message)

    def reconfigure(self, config: Config) -> None:
        self.resources.reconfigure(config)

    def _forget(self, link: Link) -> None:
        """Drop a link, unless it is an abandoned attempt's and the next one has replaced it."""
        if self._links.get(link.run_id, link) is link:
            self._links.pop(link.run_id, None)
            self.resources.config.hidden.release(link.run_id)


@trio.lowlevel.enable_ki_protection
async def run_attempt(
    driver: Driver,
    start: Start,
    link: Link,
    config: Config,
    on_exit: Callable[[Link], None] | None = None,
) -> None:
    """Run a driver under the run's timeout and its kill, and report how that ended.

    No exception of the driver's gets past this.
    """
    ending, waits_for = None, None
    outside = CHILDS_TENANT.set(start.spec.tenant or "")
    try:
        with link.scope:
            await driver.run(start, link)
            ending = _SUCCEEDED
    except MustWait as wait:
        waits_for = wait.waits_for
    except RunFailed as failure:
        ending = Ending(Status.FAILURE, failure.reason, str(failure))
    except BaseException as error:
        if must_propagate(error):
            raise
        cause = one_line(config.redact(describe(error)), 500)
        log.error("run %s failed: %s", start.run_id, cause)
        ending = Ending(Status.FAILURE, Reason.INTERNAL_ERROR, cause)
    finally:
        CHILDS_TENANT.reset(outside)  # a lead runs in the host's own task
    if ending is not _SUCCEEDED and link.scope.cancel_called:
        ending = TIMED_OUT if trio.current_time() >= link.scope.deadline else None
    limit = config.agent(start.spec.agent_id).subagents.max_reply_bytes
    if on_exit:
        on_exit(link)
    link.exit(ending, storable("".join(link.streamed)[:limit]), waits_for)


@asynccontextmanager
async def open_worker(
    spec: ResourceSpec,
    nursery: trio.Nursery,
    post: Callable[[FromChild], None],
    worktrees: Worktrees | None = None,
) -> AsyncIterator[Worker]:
    """Children run in `nursery`. Stop them before leaving, as their models and tools close."""
    # A reload may turn a sandbox on, and can't test a Ray worker then. So a worker tests it now.
    may_sandbox = may_need_sandbox(spec.config) or spec.config.document.cluster.ray
    problem = await sandbox_problem() if may_sandbox else None
    if spec.config.document.cluster.ray and not problem:
        agents = (spec.config.defaults, *spec.config.agents.values())
        problem = next(filter(None, (unenforceable(agent.sandbox) for agent in agents)), None)
    async with (
        open_resources(spec) as resources,
        open_workplaces(nursery, spec.scratch, worktrees) as workplaces,
    ):
        yield Worker(nursery, resources, post, workplaces, problem, spec.functions)

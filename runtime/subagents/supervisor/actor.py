"""The supervisor's task: it opens the store, and gives its mail to `Handlers`."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import trio

from subagents.errors import SupervisorClosed
from subagents.future import Future
from subagents.policy.in_force import Policy
from subagents.policy.tenants import configured_folders
from subagents.protocol.requests import Request
from subagents.runloop import open_plain_nursery
from subagents.store.operations import Opened, Recover
from subagents.store.store import Committed
from subagents.supervisor.handlers import Handlers
from subagents.supervisor.mailbox import SENDING, Asked, Mail, Mailbox
from subagents.supervisor.services import Services


class SupervisorActor:
    """The one task that decides what runs. The only way to it is `ask`, or `mailbox.post`."""

    def __init__(self) -> None:
        self.mailbox = Mailbox()
        self.crashed = False
        # Set once it serves. Only the simulation reads this, to compare it with the store.
        self.handlers: Handlers | None = None
        self._scope = trio.CancelScope()
        self._closed = False
        self._unanswered: set[Future[Any]] = set()

    async def ask(self, request: Request, *, cancellable: bool = False) -> Any:
        """Send a request and wait for its reply. By default, the wait can't be cancelled."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._closed:
            raise SupervisorClosed("the supervisor is closed")
        reply: Future[Any] = Future()
        self._unanswered.add(reply)
        self.mailbox.post(Asked(request, reply, SENDING.get()))
        try:
            return await reply.wait(cancellable=cancellable)
        finally:
            self._unanswered.remove(reply)

    def close(self) -> None:
        self._scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def serve(
        self,
        policy: Policy,
        open_services: Callable[[trio.Nursery], AbstractAsyncContextManager[Services]],
        task_status: trio.TaskStatus[Services],
    ) -> None:
        """Run until `close`. Once started it is shielded, so that it can stop in good order."""
        with self._scope:
            async with open_plain_nursery() as nursery, open_services(nursery) as services:
                try:
                    self.handlers = handlers = await self._open(policy, services, nursery)
                    self._scope.shield = True
                    task_status.started(services)
                    while True:
                        handlers.handle(self.mailbox.take_some())
                        await self.mailbox.wait()
                finally:
                    self.crashed = not self._scope.cancel_called
                    self._fail_pending_requests(services)

    async def _open(self, policy: Policy, services: Services, nursery: trio.Nursery) -> Handlers:
        """Recover the store, and build the supervisor's state from the counts that it gives."""
        store = services.store
        store.archive, store.has_heartbeat = policy.archive, not policy.is_offline
        nursery.start_soon(store.serve)
        self.mailbox.wants_text_of = services.watchers.wants_text_of
        folders = None if policy.is_offline else configured_folders(policy.config)
        store.submit(Recover(policy.longest_absence, folders), lambda _: None)
        mail: list[Mail] = []  # on a slow machine, doubt about the lease can come first
        while not (recovery := next((m for m in mail if isinstance(m, Committed)), None)):
            await self.mailbox.wait()
            mail += self.mailbox.take_some()
        if isinstance(opened := recovery.result, Exception):
            raise opened
        assert isinstance(opened, Opened)
        if any(group.terms.total_usd is not None for group in opened.groups):
            await policy.load_prices()  # for its members' reservations
        if opened.tenant_folders:
            policy.adopt(
                attrs.evolve(
                    policy.config,
                    earlier_tenant_folders=opened.tenant_folders,
                    expects_tenants=True,
                )
            )
            services.placement.reconfigure(policy.config)
        policy.sandbox_problem = lambda: services.placement.sandbox_problem
        handlers = Handlers(policy, services, opened, nursery, self.mailbox.post)
        handlers.handle(mail)
        return handlers

    def _fail_pending_requests(self, services: Services) -> None:
        self._closed = True
        for reply in self._unanswered:
            reply.fail(SupervisorClosed("the supervisor is closed"))
        services.store.close()
        services.outcomes.close()
        services.outbox.stop()
        services.watchers.close()

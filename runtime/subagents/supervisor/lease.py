"""Tells the supervisor when its lease is in doubt, so that two hosts never run one child."""

import logging

import trio

from subagents.env import current_env
from subagents.errors import StoreError
from subagents.store.store import Lease
from subagents.supervisor.mailbox import LeaseChanged, Mailbox

_CHECKS_IN_A_LEASE = 40

log = logging.getLogger("subagents.store")


async def watch_lease(lease: Lease, mailbox: Mailbox) -> None:
    """Poll the lease, as its own thread may be stuck. Raises `StoreError` once it is lost."""
    was_held = True
    while lease.loss is None:
        if lease.is_held != was_held:
            was_held = not was_held
            mailbox.post(LeaseChanged(was_held))
            if was_held:
                log.warning("the lease is renewed, and runs go on")
            else:
                log.error("runs are stopped until the lease can be renewed: %s", lease.trouble)
        await trio.sleep(current_env().real_seconds(lease.seconds / _CHECKS_IN_A_LEASE))
    raise StoreError(lease.loss)

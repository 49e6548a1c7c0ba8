"""A standby that becomes the crash harness's busy host. It says `Opening` at each of the two."""

import itertools
import random
import signal
import sys
from contextlib import suppress

import msgspec
import trio

from benchmarks.crash import groups, host, records
from subagents import StoreError, Supervisor, open_supervisor, tool
from subagents.runloop import open_plain_nursery
from subagents.store.postgres import database

NAMESPACE = "failover"
GAVE_UP = 3  # the exit code after a `StoreError`

_CALLERS = 16
_SLOTS = 12  # fewer than the callers, so that a fault also finds runs in the queue


class Life(msgspec.Struct):
    """One start of a host. In the last, `audit` has the run id of each accepted ticket."""

    url: str
    number: int
    seed: int
    lease_seconds: float
    has_fence: bool
    audit: dict[str, str] | None = None
    groups: dict[str, str] = msgspec.field(default_factory=dict)
    dependents: dict[str, str] = msgspec.field(default_factory=dict)


async def keep_trying(supervisor: Supervisor, name: str) -> None:
    for serial in itertools.count():
        with suppress(StoreError):
            await host.keep_spawning(supervisor, f"{name}-{serial}")
        await trio.sleep(0.1)


async def keep_trying_groups(supervisor: Supervisor, life: Life) -> None:
    for caller in itertools.count():
        with suppress(StoreError):
            await groups.keep_spawning(supervisor, host.report, caller, life.number)
        await trio.sleep(0.1)


async def work(life: Life) -> None:
    limits = {"maxConcurrent": _SLOTS, "maxChildrenPerAgent": 100_000}
    sink = host.Sink(failure_rate=0.05 if life.audit is None else 0)
    host.report(records.Opening())
    async with open_supervisor(
        {
            "agents": {"defaults": {"model": "crash/model", "subagents": limits}},
            "tools": {"subagents": {"tools": {"alsoAllow": ["ask_parent"]}}},
            "database": {"leaseSeconds": life.lease_seconds},
        },
        database=life.url,
        namespace=NAMESPACE,
        standby=True,
        tools=[host.charge, tool(host.look_up, idempotent=True), tool(host.refund, ask=True)],
        models={"crash/model": host.Model(), groups.MODEL: groups.Model(host.report)},
        on_announce=sink,
    ) as supervisor:
        sink.supervisor = supervisor
        host.report(records.Opening())
        if life.audit is not None:
            await groups.audit(supervisor, host.report, life.groups, life.dependents)
            await host.audit(supervisor, life.audit)
            return
        async with open_plain_nursery(first_only=True) as nursery:
            nursery.start_soon(keep_trying_groups, supervisor, life)
            for caller in range(_CALLERS):
                nursery.start_soon(keep_trying, supervisor, f"t{life.number}-{caller}")


async def live(life: Life) -> None:
    async def stop_when_told() -> None:
        await anext(signals)
        nursery.cancel_scope.cancel()

    random.seed(f"{life.seed}/{life.number}")
    if not life.has_fence:
        database.Lease.fence = lambda lease: b"SELECT 1"
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(stop_when_told)
            await work(life)
            nursery.cancel_scope.cancel()


if __name__ == "__main__":
    try:
        trio.run(live, msgspec.json.decode(sys.stdin.buffer.read(), type=Life))
    except StoreError:
        sys.exit(GAVE_UP)

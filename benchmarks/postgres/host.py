"""A standby that becomes the crash harness's busy host. It says `Opening` at each of the two."""

import signal
import sys

import msgspec
import trio

from benchmarks.crash import records
from benchmarks.crash.host import Host, Life
from subagents import StoreError
from subagents.runloop import open_plain_nursery
from subagents.store.postgres import database

GAVE_UP = 3  # the exit code after a `StoreError`
NO_FENCE = "no-fence"


async def work(life: Life) -> None:
    host = Host(life)
    async with host.open() as supervisor:
        records.report(records.Opening())
        while True:
            try:
                return await host.work(supervisor)
            except StoreError:
                if life.audit:
                    raise
            await trio.sleep(0.1)


async def live(life: Life) -> None:
    async def stop_when_told() -> None:
        await anext(signals)
        nursery.cancel_scope.cancel()

    if life.sabotage == NO_FENCE:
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

"""The last life, which finishes the work and reports what the store has."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

import trio
from msgspec import Struct

from benchmarks.crash import records, tenants
from benchmarks.crash.records import report, report_end
from subagents import InvalidRequest, Outcome, Supervisor

_READERS = 32


class Audit(Struct):
    """The id of all that was accepted, by ticket, and how long nothing may happen, in seconds."""

    runs: dict[str, str]
    groups: dict[str, str]
    dependents: dict[str, str]
    patience: float = 60

    async def report_all(self, supervisor: Supervisor) -> None:
        """What the store lacks, and what never ends, goes unreported."""

        async def read_run(ticket: str, run_id: str) -> None:
            _report_stored(await (await supervisor.get_run(run_id)).wait())

        async def read_group(ticket: str, group_id: str) -> None:
            outcomes = await (await supervisor.get_group(group_id)).wait()
            report(records.GroupStored(ticket, [outcome.status for outcome in outcomes]))
            for outcome in outcomes:
                _report_stored(outcome)

        async def read_dependent(ticket: str, run_id: str) -> None:
            await read_run(ticket, run_id)
            report(records.DependentStored(ticket))

        await self._wait_until_idle(supervisor)
        kinds = {read_run: self.runs, read_group: self.groups, read_dependent: self.dependents}
        async with trio.open_nursery() as nursery:
            for read, ids in kinds.items():
                unread = iter(ids.items())
                for _ in range(_READERS):
                    nursery.start_soon(self._read_each, read, unread)
        await tenants.audit_bills(supervisor)
        await supervisor.suspend()

    async def _wait_until_idle(self, supervisor: Supervisor) -> None:
        earlier = None
        with trio.move_on_after(self.patience) as scope:
            while True:
                live = await supervisor.runs(recent_minutes=0)
                pending = (await supervisor.load()).pending_announces
                if not (live or pending):
                    return
                if (state := (pending, [(i.run_id, i.status, i.cost) for i in live])) != earlier:
                    earlier, scope.deadline = state, trio.current_time() + self.patience
                await trio.sleep(0.1)

    async def _read_each(
        self, read: Callable[[str, str], Awaitable[None]], unread: Iterator[tuple[str, str]]
    ) -> None:
        for ticket, its_id in unread:
            with suppress(InvalidRequest), trio.move_on_after(self.patience):
                await read(ticket, its_id)


def _report_stored(outcome: Outcome) -> None:
    report_end(outcome)
    report(records.Stored(outcome.label, outcome.reason, outcome.error))

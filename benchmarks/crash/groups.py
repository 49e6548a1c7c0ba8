"""Groups and the runs that come after them: the host's part of the load, and its judgement."""

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import trio

from benchmarks.crash import records
from subagents import InvalidRequest, Supervisor
from subagents.domain.transcript import AssistantTurn
from subagents.models.protocol import ModelRequest
from subagents.testing import call

MODEL = "crash/groups"
REQUESTER = "agent:main:groups"
CALLERS = 3
_PATIENCE_SECONDS = 30

Report = Callable[[records.Record], None]


class Model:
    """A member makes one call that must not be repeated. A dependent reads its members' results."""

    def __init__(self, report: Report) -> None:
        self._report = report

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantTurn:
        task, _, results = request.messages[0].text.partition("\n")
        ticket, _, member = task.partition("/")
        if member:
            self._report(records.MemberAsked(ticket, member, request.session_key))
        else:
            self._report(records.DependentAsked(ticket, re.findall('"status":"(\\w+)"', results)))
        await trio.sleep(random.uniform(0, 0.02))
        if member and len(request.messages) == 1:
            return AssistantTurn(calls=(call("charge", what=task),))
        return AssistantTurn("Done")


async def keep_spawning(supervisor: Supervisor, report: Report, caller: int, life: int) -> None:
    """It begins by repeating the last life's first keys, as a host that retries would."""
    me = supervisor.requester(REQUESTER)
    repeats = [f"g{life - 1}-{caller}-{serial}" for serial in range(2 * bool(life))]
    for ticket in itertools.chain(repeats, (f"g{life}-{caller}-{n}" for n in itertools.count())):
        plan = random.Random(ticket)
        tasks = [f"{ticket}/{n}" for n in range(plan.randint(1, 12))]
        group = await me.spawn_many(
            tasks,
            model=MODEL,
            label=ticket,
            idempotency_key=ticket,
            max_concurrent=plan.choice([None, 2]),
        )
        report(records.GroupAccepted(ticket, group.group_id, len(tasks)))
        dependent = await me.spawn(
            ticket,
            model=MODEL,
            after=[group],
            allow_failures=True,
            announce="never",
            idempotency_key=f"after {ticket}",
        )
        report(records.DependentAccepted(ticket, dependent.run_id))
        if plan.random() < 0.2:
            await trio.sleep(random.uniform(0, 0.05))
            await group.kill()
        await dependent.wait()


async def audit(
    supervisor: Supervisor, report: Report, groups: dict[str, str], dependents: dict[str, str]
) -> None:
    for ticket, group_id in groups.items():
        with suppress(InvalidRequest), trio.move_on_after(_PATIENCE_SECONDS):
            outcomes = await (await supervisor.get_group(group_id)).wait()
            report(records.GroupStored(ticket, [outcome.status for outcome in outcomes]))
    for ticket, run_id in dependents.items():
        with suppress(InvalidRequest), trio.move_on_after(_PATIENCE_SECONDS):
            await (await supervisor.get_run(run_id)).wait()
            report(records.DependentStored(ticket))


class GroupLedger:
    """Takes the records about groups, and names what went wrong."""

    def __init__(self) -> None:
        self.groups: dict[str, str] = {}
        self.dependents: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        self._ids: dict[str, set[str]] = defaultdict(set)
        self._sessions: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._inputs: dict[str, list[list[str]]] = defaultdict(list)
        self._announces: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self._statuses: dict[str, list[str]] = {}
        self._ended_dependents: set[str] = set()
        self._early: set[str] = set()

    def add(self, record: records.GroupRecord) -> None:
        ticket = record.ticket
        match record:
            case records.GroupAccepted():
                self.groups[ticket], self._sizes[ticket] = record.group_id, record.size
                self._ids[ticket].add(record.group_id)
            case records.DependentAccepted():
                self.dependents[ticket] = record.run_id
            case records.MemberAsked():
                self._sessions[ticket, record.member].add(record.session_key)
                if ticket in self._inputs:
                    self._early.add(ticket)
            case records.DependentAsked():
                self._inputs[ticket].append(record.statuses)
            case records.GroupAnnounced():
                self._announces[ticket].add((record.id, record.text))
            case records.GroupStored():
                self._statuses[ticket] = record.statuses
            case records.DependentStored():
                self._ended_dependents.add(ticket)

    def faults(self) -> dict[str, list[str]]:
        doubled = {ticket for (ticket, _), keys in self._sessions.items() if len(keys) > 1}
        return {
            "groups with members lost or doubled": [
                t
                for t, size in self._sizes.items()
                if len(self._statuses.get(t, ())) != size or len(self._ids[t]) > 1 or t in doubled
            ],
            "groups without exactly one announce": [
                t for t in self.groups if len(self._announces.get(t, ())) != 1
            ],
            "dependents started early": [
                t
                for t, inputs in self._inputs.items()
                if t in self._early or any(seen != self._statuses.get(t, seen) for seen in inputs)
            ],
            "dependents left behind": [
                t for t in self.dependents if t not in self._ended_dependents
            ],
        }

    def activity(self) -> dict[str, int]:
        return {
            "groups accepted": len(self.groups),
            "members": sum(self._sizes.values()),
            "dependents accepted": len(self.dependents),
        }

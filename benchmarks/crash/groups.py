"""Groups and the runs that come after them: the host's part of the load, and its judgement.

If a group's ticket is `acme.g7`, its first member's is `acme.g7#0`. Then comes `acme.g7-after`.
"""

import itertools
import random
import re
from collections import defaultdict

from benchmarks.crash import records
from benchmarks.crash.records import report
from benchmarks.crash.runs import kind_of, meddle
from benchmarks.crash.tenants import owner_of, tenant_of
from benchmarks.crash.tools import pause
from subagents import Supervisor

_REQUESTER = "agent:main:groups"
_AFTER = "-after"


def report_start(ticket: str, session_key: str, given: str) -> None:
    """For a member or a dependent, which was `given` the results of its group."""
    group, _, member = ticket.partition("#")
    if member:
        report(records.MemberAsked(group, member, session_key))
    elif ticket.endswith(_AFTER):
        statuses = re.findall(r'"status":"(\w+)"', given)
        report(records.DependentAsked(ticket.removesuffix(_AFTER), statuses))


async def keep_spawning(supervisor: Supervisor, owner: str, first: int) -> None:
    """Every owner uses the same keys, and begins by repeating one, as a host that retries would."""
    me = supervisor.requester(_REQUESTER, tenant=tenant_of(owner))
    for serial in itertools.count(first):
        ticket = f"{owner}.g{serial}"
        plan, after = random.Random(ticket), ticket + _AFTER
        members = [f"{ticket}#{n}" for n in range(plan.randint(1, 8))]
        group = await me.spawn_many(
            [{"task": member, "label": member, **kind_of(member)} for member in members],
            label=ticket,
            idempotency_key=f"group {serial}",
            max_concurrent=plan.choice([None, None, 2]),
            fail_fast=plan.random() < 0.2,
        )
        report(records.GroupAccepted(ticket, group.group_id, len(members)))
        dependent = await me.spawn(
            after,
            label=after,
            after=[group],
            allow_failures=True,
            announce="never",
            idempotency_key=f"after {serial}",
            **kind_of(after),
        )
        report(records.Attributed("an idempotency key", dependent.label, me.tenant))
        report(records.DependentAccepted(ticket, dependent.run_id))
        await meddle(dependent)
        if plan.random() < 0.2:
            await pause(0.1)
            await group.kill()
        await dependent.wait()


class GroupLedger:
    """Takes the records about groups, and names what went wrong."""

    def __init__(self) -> None:
        self.groups: dict[str, str] = {}
        self.dependents: dict[str, str] = {}
        self.latest_serials: dict[str, int] = {}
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
                self.latest_serials[owner_of(ticket)] = int(ticket.partition(".g")[2])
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

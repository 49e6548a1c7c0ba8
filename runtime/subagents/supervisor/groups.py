"""What the supervisor does about groups, and about all else that follows from a run's end."""

from typing import assert_never

from subagents.domain import groups
from subagents.domain.lifecycle import Status
from subagents.domain.runs import KILLED, Ending
from subagents.errors import StoreError
from subagents.future import Future
from subagents.policy.in_force import Policy
from subagents.protocol.child_messages import AskModel, Denied
from subagents.protocol.requests import Kill, KillGroup
from subagents.runloop import wall_time
from subagents.store import operations as op
from subagents.supervisor.effects import AskAgain, Commit, ConcludeMembers, Effects, Reply, Send
from subagents.supervisor.ledger import Ledger
from subagents.supervisor.mailbox import Asked
from subagents.supervisor.run import LiveRun
from subagents.supervisor.runs import Runs
from subagents.supervisor.scheduler import Scheduler


class Groups:
    """The store works out what follows from an ending. This brings the rest up to date with it."""

    def __init__(self, policy: Policy, ledger: Ledger, scheduler: Scheduler, runs: Runs) -> None:
        self._policy, self._ledger, self._scheduler, self._runs = policy, ledger, scheduler, runs

    def kill(self, asked: Asked, request: KillGroup) -> Effects:
        yield Commit(self._stop(request.group_id, KILLED), asked)

    def stopped(self, result: op.Consequences | StoreError | None, asked: Asked | None) -> Effects:
        yield from self.follow_up(result)
        if asked:
            yield Reply(asked, result if isinstance(result, StoreError) else result is not None)

    def is_over_budget(self, run: LiveRun) -> bool:
        group = self._ledger.groups.get(run.spec.group) if run.spec.group else None
        return bool(
            group and group.terms.total_usd is not None and group.usd >= group.terms.total_usd
        )

    def refuse_call(self, run: LiveRun, ask: AskModel) -> Effects:
        """End a member whose group has spent its budget, and those that have yet to start."""
        assert run.spec.group is not None
        ending = groups.over_budget(self._ledger.groups[run.spec.group].terms.total_usd or 0)
        assert ending.error and ending.reason
        yield Send(Denied(ask.run_id, ask.attempt, ask.ticket, ending.error, ending.reason))
        yield Commit(self._stop(run.spec.group, ending))

    def follow_up(self, result: object) -> Effects:
        """Act on the consequences that an operation's result lists, if it is one that has any."""
        if not isinstance(result, op.Ended | op.Overdue | op.Consequences):
            return
        for consequence in result.then:
            match consequence:
                case op.Ended() | op.Reclaimed():
                    yield from self._runs.ended(consequence)
                case op.Left():
                    yield from self._runs.woken(consequence)
                case op.GroupReleased():
                    self._scheduler.release_group(consequence.group_id)
                case op.MembersEnded():
                    yield from self._members_ended(consequence)
                case _:
                    assert_never(consequence)

    def _members_ended(self, ended: op.MembersEnded) -> Effects:
        for lane, size in ended.lanes.items():
            self._scheduler.remove(lane, size)
            self._ledger.count_members_out(ended.group_id, size)
        self._scheduler.release_group(ended.group_id)
        yield ConcludeMembers(ended.group_id, ended.run_ids)
        if ended.ending.status is Status.KILLED:
            for run_id in ended.running:
                yield AskAgain(Asked(Kill(run_id, ended.ending), Future()))

    def _stop(self, group_id: str, ending: Ending) -> op.StopGroup:
        return op.StopGroup(group_id, ending, self._policy.archive, wall_time())

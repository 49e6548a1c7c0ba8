"""A handle on a group of runs."""

from collections.abc import AsyncIterator, Callable
from typing import Self

from subagents.client import requests
from subagents.client.backend import Backend
from subagents.client.handles.run import Run
from subagents.client.queries import GetGroup, ListResults
from subagents.client.requests import RunRef
from subagents.client.session_tools import arguments
from subagents.domain.groups import GroupInfo, MemberResult
from subagents.domain.options import GroupUpdate
from subagents.domain.output_types import OutputType
from subagents.domain.runs import Outcome
from subagents.errors import NotFound
from subagents.policy.groups import no_longer_kept


class Group:
    """A reference to a group, from `Requester.spawn_many` or `Supervisor.get_group`.

    Dropping it changes nothing. Its methods raise `InvalidRequest` for a bad argument or a group
    that is past `retainDays`, `SupervisorClosed` once the supervisor has stopped, and `StoreError`
    if the store fails.
    """

    def __init__(
        self,
        backend: Backend,
        ref: RunRef,
        output_type: Callable[[int], OutputType | None] | None = None,
    ) -> None:
        self._backend, self._ref, self._output_type = backend, ref, output_type
        # The handle that this is a retry of, which knows the types of all the members.
        self._original: Group | None = None

    def __repr__(self) -> str:
        label = self._ref.spec.label
        return f"<Group {self.group_id}{f' {label!r}' if label else ''}>"

    @property
    def group_id(self) -> str:
        """What `Supervisor.get_group` takes, and the `id` of the group's announce."""
        return self._ref.spec.run_id

    @property
    def warnings(self) -> tuple[str, ...]:
        """Advice on the spawn, as for a `Run`. Each names the first task that it applies to."""
        return self._ref.warnings

    async def info(self) -> GroupInfo:
        """The group's counts and its cost, as they stand now. Cancelling changes nothing."""
        try:
            return (await self._backend.query(GetGroup(self.group_id))).info
        except NotFound:
            raise no_longer_kept(self.group_id) from None

    async def wait(self) -> list[Outcome]:
        """Wait for every member to end, and return their outcomes in task order.

        This acknowledges the group's announce, unless `on_announce` or a channel would get it.
        Cancelling changes nothing.
        """
        await self._backend.call(requests.AwaitEnds([self.group_id], 1, None))
        members = [member async for member in _EndedMembers(self)]
        return [self._typed(member) for member in sorted(members, key=lambda m: m.index)]

    def as_completed(self) -> AsyncIterator[Outcome]:
        """An iterator of every member's outcome, in the order of their ending, from the first.

        Reaching its end acknowledges the announce as `wait` does. Cancelling a read loses nothing.
        """
        return _Outcomes(_EndedMembers(self), self._typed)

    async def kill(self) -> bool:
        """Stop every unfinished member, and return once the group's end is stored.

        Returns True if this ended it, and False if it had ended or was already being killed.
        Cancelling doesn't undo the kill.
        """
        return await self._backend.call(requests.Kill(self.group_id))

    async def pause(self) -> bool:
        """Pause every member, as `Run.pause` does.

        Returns whether that changed anything. If cancelled, nothing was paused.
        """
        return await self._backend.call(requests.Pause(self.group_id))

    async def resume(self) -> bool:
        """Lift the group's pause, as `Run.resume` does. A member's own pause stays.

        Returns whether that changed anything. If cancelled, nothing was resumed.
        """
        return await self._backend.call(requests.Pause(self.group_id, on=False))

    async def update(
        self,
        *,
        total_usd: float | None = None,
        max_concurrent: int | None = None,
        priority: int | None = None,
    ) -> bool:
        """Change what is given. It stops no member that is running.

        `total_usd`, `max_concurrent` and `priority` are as in `Requester.spawn_many`. Raising
        `total_usd` resumes a group that paused at it.

        Returns True once that is stored, or False if the group had ended or is being killed. Raises
        `Forbidden` if a tenant's token would lift the operator's cap. If cancelled, nothing has
        changed.
        """
        given = {"total_usd": total_usd, "max_concurrent": max_concurrent, "priority": priority}
        update = arguments.convert(given, GroupUpdate)
        return await self._backend.call(requests.UpdateGroup(self.group_id, update))

    async def results(self) -> list[Outcome]:
        """Wait for the group and its retries, and return each original member's best outcome.

        That is its success, or else its latest try. They are in task order. Unlike `wait`, this
        acknowledges no announce. Cancelling changes nothing.
        """
        outcomes: list[Outcome | None] = [None]
        while None in outcomes:  # a retry may begin meanwhile
            latest = await self.info()
            while latest.retried_by:
                latest = (await self._backend.query(GetGroup(latest.retried_by))).info
            await self._backend.call(requests.AwaitEnds([latest.group_id], 1, None))
            outcomes, page = [], await self._backend.query(ListResults(self.group_id))
            while page.rows:
                outcomes += [row.outcome for row in page.rows]
                page = await self._backend.query(ListResults(self.group_id, page.cursor))
        original = self._original or self
        return [original._typed(MemberResult(i, "", end)) for i, end in enumerate(outcomes) if end]

    async def retry(self, *, total_usd: float | None = None) -> "Group":
        """Start and return a new group of the members that have yet to succeed in any try.

        Each begins its task again. A group and its retries share one cap, which `total_usd`
        replaces if it is given.

        Raises `InvalidRequest` if this one or a retry hasn't ended, if all succeeded, if the cap is
        spent, if a task has been erased, or if what it comes after didn't succeed; and otherwise as
        `Requester.spawn_many` does. If cancelled, nothing was spawned.
        """
        cap = arguments.convert({"total_usd": total_usd}, GroupUpdate).total_usd
        retried = await self._backend.call(requests.RetryGroup(self.group_id, cap))
        earlier, indexes = self._output_type, retried.indexes
        group = Group(self._backend, retried.group, earlier and (lambda i: earlier(indexes[i])))
        group._original = self._original or self
        return group

    def _as_run(self) -> Run:
        return Run(self._backend, self._ref)

    def _typed(self, member: MemberResult) -> Outcome:
        kind = self._output_type(member.index) if self._output_type else None
        return kind.applied_to(member.outcome) if kind else member.outcome


class _EndedMembers:
    """Reads a group's members as they end, a page at a time."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._page: list[MemberResult] = []
        self._cursor = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> MemberResult:
        if not self._page:
            group = self._group
            ended = await group._backend.call(requests.AwaitMembers(group.group_id, self._cursor))
            self._page, self._cursor = ended.members[::-1], ended.cursor
            if not self._page:
                group._as_run()._acknowledge()
                raise StopAsyncIteration
        return self._page.pop()


class _Outcomes:
    """What `as_completed` gives. A generator would need closing if its loop were left early."""

    def __init__(self, members: _EndedMembers, typed: Callable[[MemberResult], Outcome]) -> None:
        self._members, self._typed = members, typed

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Outcome:
        return self._typed(await anext(self._members))

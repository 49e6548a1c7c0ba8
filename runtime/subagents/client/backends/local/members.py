"""Admitting a group's members in the caller's own task, a few at a time, so that nothing stalls."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from itertools import count

import trio
from msgspec.structs import replace

from subagents.client.requests import Member
from subagents.domain.groups import GroupTerms
from subagents.domain.handoff import task_warnings
from subagents.domain.options import HostSpawnOptions, SpawnOptions
from subagents.domain.runs import Admitted, File, RunSpec
from subagents.errors import InvalidRequest, Refused
from subagents.policy import groups
from subagents.policy.in_force import Policy
from subagents.protocol.requests import Spawn
from subagents.runloop import new_id

_MEMBERS_BETWEEN_CHECKPOINTS = 100
_MAX_WARNINGS = 10
# Later tasks are mostly made from the same template, so they would get the same warnings.
_TASKS_CHECKED = 100


def options_of(member: Member, shared: SpawnOptions) -> SpawnOptions:
    return replace(shared, task=member) if isinstance(member, str) else member


def _without_own_text(options: SpawnOptions) -> SpawnOptions:
    if isinstance(options, HostSpawnOptions):
        return replace(options, task="", label=None, row=None)
    return replace(options, task="", label=None)


class MemberAdmission:
    """Gathers the members of one group. A refusal names its task by its place, from 1."""

    def __init__(self, policy: Policy, group: RunSpec, terms: GroupTerms) -> None:
        self.admitted: list[Admitted] = []
        self.warnings: dict[str, None] = {}
        self._policy, self._group, self._terms = policy, group, terms
        self._room = policy.config.agent(group.agent_id).subagents.max_group_bytes
        self._limit = self._room
        # One object for each attachment, and how many members have it.
        self._files: dict[File, File] = {}
        self._uses = Counter[File]()

    async def add_new(
        self,
        members: Iterable[Member],
        shared: SpawnOptions,
        prepare: Callable[[SpawnOptions], Awaitable[Spawn]],
    ) -> None:
        """`shared` has the options of the members that are only a task."""
        policy = self._policy
        # The last member that was admitted in full. One that differs only in its text is cheaper.
        like: tuple[SpawnOptions, Admitted] | None = None
        for place, member in zip(count(1), members):
            if place % _MEMBERS_BETWEEN_CHECKPOINTS == 0:
                await trio.lowlevel.checkpoint()
            run_id = new_id()
            try:
                options = options_of(member, shared)
                if like and like[0] == _without_own_text(options):
                    admitted = groups.admit_sibling(policy, like[1], options, run_id)
                    if place <= _TASKS_CHECKED:
                        self._warn(place, task_warnings(options.task))
                else:
                    request = await prepare(options)
                    admitted = groups.admit_member(
                        policy, request, self._group, self._terms, run_id
                    )
                    like = _without_own_text(options), admitted
                    self._warn(place, admitted.warnings)
            except Refused as refusal:
                raise type(refusal)(f"task {place}: {refusal}") from None
            self._add(admitted)

    async def add_again(self, members: Iterable[tuple[int, Admitted]]) -> None:
        """Members of an earlier group, each with its place there."""
        for place, earlier in members:
            if len(self.admitted) % _MEMBERS_BETWEEN_CHECKPOINTS == 0:
                await trio.lowlevel.checkpoint()
            try:
                again = groups.readmit_member(self._policy, earlier, self._group, new_id())
            except Refused as refusal:
                raise type(refusal)(f"task {place}: {refusal}") from None
            self.admitted.append(self._with_one_copy_of_files(again))

    def with_common_files_marked(self) -> tuple[Admitted, ...]:
        marked = {f: replace(f, is_common=uses > 1) for f, uses in self._uses.items()}
        return tuple(
            replace(member, files=tuple(marked[f] for f in member.files))
            if member.files
            else member
            for member in self.admitted
        )

    def _with_one_copy_of_files(self, member: Admitted) -> Admitted:
        if not member.files:
            return member
        files = tuple(self._files.setdefault(file, file) for file in member.files)
        self._uses.update(files)
        return replace(member, files=files)

    def _add(self, member: Admitted) -> None:
        new_bytes = sum(len(file.data) for file in member.files if file not in self._files)
        self._room -= len(member.opening.text) + len(member.spec.row or "") + new_bytes
        if self._room < 0:
            raise InvalidRequest(
                f"the tasks and attachments total over {self._limit} bytes "
                "(subagents.maxGroupBytes)"
            )
        self.admitted.append(self._with_one_copy_of_files(member))

    def _warn(self, place: int, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if len(self.warnings) < _MAX_WARNINGS and not any(warning in w for w in self.warnings):
                self.warnings[f"task {place}: {warning}"] = None

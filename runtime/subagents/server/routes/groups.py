"""The routes of groups."""

from typing import Any

import attrs
from msgspec import field
from msgspec.structs import asdict

from subagents.client import queries, requests
from subagents.client.backend import Backend
from subagents.client.handles.group import Group
from subagents.client.handles.supervisor import Supervisor
from subagents.domain.groups import GroupInfo
from subagents.domain.results_table import Format, ResultsPage, Table
from subagents.domain.runs import RunInfo
from subagents.domain.views import RunSearch
from subagents.server.routes.filters import Page, SearchText, Whose, requester_of, statuses_of
from subagents.server.routes.route import Arguments, Download, Reply, Route
from subagents.server.routes.spawn import (
    check_runtime,
    keywords,
    options_in_camel_case,
    requester_for,
)

_MEDIA_TYPES = {"csv": "text/csv; charset=utf-8", "jsonl": "application/jsonl"}
_STARTED = {"group": GroupInfo, "warnings": list[str]}


class _ListedGroup(GroupInfo, frozen=True, kw_only=True):
    """`task` is the start of its first member's, and `detail` says what holds it back.

    `is_paused` is about a pause of its own. `spent_usd` counts toward `total_usd`, and includes
    what the groups that it retries spent.
    """

    task: str
    detail: str | None
    is_paused: bool
    total_usd: float | None
    spent_usd: float
    max_concurrent: int | None
    priority: int


class _Member(RunInfo, frozen=True, kw_only=True):
    """`number` is its task's, from 1. A retry keeps the numbers of the original group."""

    number: int


class _Members(Page, frozen=True):
    text: SearchText = ""
    status: str = ""


class _Spawn(Arguments, frozen=True):
    tasks: list[str | dict[str, Any]]
    options: dict[str, Any] = field(default_factory=dict)
    max_concurrent: int | None = None
    total_usd: float | None = None
    fail_fast: bool = False
    session_key: str = "main"
    route: Any = None


class _Retry(Arguments, frozen=True):
    total_usd: float | None = None


class _Results(Arguments, frozen=True):
    format: Format = "csv"


@attrs.frozen
class GroupRoutes:
    _backend: Backend

    def routes(self) -> list[Route]:
        tables = tuple(each.partition(";")[0] for each in _MEDIA_TYPES.values())
        return [
            Route("POST", "/groups", self.spawn, _Spawn, _STARTED),
            Route("GET", "/groups", self.groups, Whose, {"groups": list[_ListedGroup]}),
            Route("GET", "/groups/{id}", self.group, gives={"group": _ListedGroup}),
            Route("GET", "/groups/{id}/members", self.members, _Members, {"runs": list[_Member]}),
            Route("POST", "/groups/{id}/kill", self.kill, gives={"killed": bool}),
            Route("POST", "/groups/{id}/retry", self.retry, _Retry, _STARTED),
            Route("GET", "/groups/{id}/results", self.results, _Results, media_types=tables),
        ]

    async def spawn(self, asked: _Spawn) -> Reply:
        backend = self._backend
        requester = requester_for(backend, asked.session_key, asked.route)
        with options_in_camel_case():
            tasks = [
                task if isinstance(task, str) else keywords(task, f"task {number}", "task")
                for number, task in enumerate(asked.tasks, 1)
            ]
            options = keywords(asked.options, "options")
            for own in (options, *(task for task in tasks if isinstance(task, dict))):
                check_runtime(backend, requester, own.get("runtime"))
            group = await requester.spawn_many(
                tasks,
                max_concurrent=asked.max_concurrent,
                total_usd=asked.total_usd,
                fail_fast=asked.fail_fast,
                **options,
            )
        return await _started(group)

    async def groups(self, asked: Whose) -> Reply:
        whose = requester_of(self._backend, asked.session_key)
        groups = await self._backend.query(queries.ListGroups(whose, asked.limit, asked.start))
        return {"groups": list(map(_listed, groups))}

    async def group(self, group_id: str) -> Reply:
        return {"group": _listed(await self._backend.query(queries.GetGroup(group_id)))}

    async def members(self, group_id: str, asked: _Members) -> Reply:
        search = RunSearch(text=asked.text.strip(), statuses=statuses_of(asked.status))
        found = await self._backend.query(
            queries.SearchMembers(group_id, search, asked.limit, asked.start)
        )
        return {"runs": [_Member(**asdict(run.info), number=number) for number, run in found]}

    async def kill(self, group_id: str) -> Reply:
        await self.group(group_id)
        return {"killed": await self._backend.call(requests.Kill(group_id))}

    async def retry(self, group_id: str, asked: _Retry) -> Reply:
        group = await Supervisor(self._backend).get_group(group_id)
        with options_in_camel_case():
            return await _started(await group.retry(total_usd=asked.total_usd))

    async def results(self, group_id: str, asked: _Results) -> Reply:
        async def read(cursor: tuple[int, ...]) -> ResultsPage:
            return await self._backend.query(queries.ListResults(group_id, cursor))

        # The header needs every row's columns, so the rows are read twice.
        page = await read(())
        table = Table(page.output_schema, asked.format)
        while page.rows:
            table.measure(page.rows)
            page = await read(page.cursor)
        cursor: tuple[int, ...] = ()

        async def next_part() -> bytes:
            nonlocal cursor
            start = b"" if cursor else table.start()
            page = await read(cursor)
            cursor = page.cursor
            return start + table.lines(page.rows)

        return Download(next_part, _MEDIA_TYPES[asked.format])


def _listed(group: queries.GroupRecord) -> _ListedGroup:
    terms = group.terms
    return _ListedGroup(
        **asdict(group.info),
        task=group.task,
        detail=group.detail,
        is_paused=group.is_paused,
        total_usd=terms.total_usd,
        spent_usd=terms.earlier_usd + (group.info.cost or 0),
        max_concurrent=terms.max_concurrent,
        priority=terms.priority,
    )


async def _started(group: Group) -> Reply:
    return {"group": await group.info(), "warnings": group.warnings}

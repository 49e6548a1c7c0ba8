"""The routes that find, read, steer and kill runs, and that sum their usage."""

from typing import Annotated, Any

import attrs
import msgspec
from msgspec import Meta
from msgspec.structs import asdict, replace

from subagents.client import queries, requests
from subagents.client.backend import Backend
from subagents.client.queries import RunRecord, Story
from subagents.client.transcripts import readable
from subagents.domain.lifecycle import Reason
from subagents.domain.metadata import checked_metadata
from subagents.domain.runs import ANY_USD, GROUP_RUNTIME, Kind, Outcome, OwnBudget, RunInfo
from subagents.domain.views import DailyUsage, RunSearch
from subagents.errors import InvalidRequest
from subagents.server.routes.filters import (
    Cursor,
    Limit,
    Period,
    SearchText,
    of_tenant,
    requester_of,
    statuses_of,
)
from subagents.server.routes.questions import ShownQuestion, shown_questions
from subagents.server.routes.route import Arguments, Reply, Route


class Listing(Arguments, frozen=True):
    """Which runs `GET /runs` gives."""

    follow: bool = False
    session_key: str = ""
    recent_minutes: Annotated[float, Meta(ge=0)] = 30
    archived: bool = False
    tenant: str = ""
    limit: Limit = 1000


class ListedRun(RunInfo, frozen=True, kw_only=True):
    """A run on a timeline. `started_at` is when it first ran, if it has and that is known.

    `idle` is the part of its `runtime` that it spent waiting for a model.
    """

    started_at: float | None = None
    idle: float = 0


class _Settings(msgspec.Struct, frozen=True):
    """What a run works under. `paused` is its own pause, and a `priority` of None its group's."""

    kind: Kind
    model: str | None
    budget: OwnBudget
    priority: int | None
    paused: bool
    folder: str | None


class _Search(Arguments, frozen=True):
    text: SearchText = ""
    tenant: str = ""
    id: str = ""
    label: str = ""
    child_session_key: str = ""
    session_key: str = ""
    status: str = ""
    reason: Reason | None = None
    before: Cursor | None = None
    groups: bool = False
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    limit: Limit = 100


class _Steps(Arguments, frozen=True):
    after: Cursor = 0
    limit: Limit = 200


class _Steer(Arguments, frozen=True):
    message: str
    interrupt: bool = False


_STORY = {
    "run": RunInfo,
    "outcome": Outcome | None,
    "steers": list[dict[str, Any]],
    "questions": list[ShownQuestion],
    "archived": bool,
    "erased": bool,
    "started_at": float | None,
    "settings": _Settings,
}


@attrs.frozen
class RunRoutes:
    _backend: Backend

    def routes(self) -> list[Route]:
        return [
            Route(
                "GET", "/search", self.search, _Search, {"runs": list[RunInfo], "next": int | None}
            ),
            Route("GET", "/usage", self.usage, Period, {"usage": list[DailyUsage]}),
            Route("GET", "/runs/{id}", self.run, gives=_STORY),
            Route("GET", "/runs/{id}/steps", self.steps, _Steps, {"steps": list[dict[str, Any]]}),
            Route("POST", "/runs/{id}/steer", self.steer, _Steer, {"steered": bool}),
            Route("POST", "/runs/{id}/kill", self.kill, gives={"killed": bool}),
        ]

    async def listed(self, asked: Listing) -> list[ListedRun]:
        backend = of_tenant(self._backend, asked.tenant)
        whose = requester_of(backend, asked.session_key)
        since = backend.now() - asked.recent_minutes * 60
        records = await backend.query(queries.ListRuns(whose, asked.limit, since, asked.archived))
        return [
            ListedRun(**asdict(run.info), started_at=run.started_at, idle=run.idle)
            for run in records
        ]

    async def search(self, asked: _Search) -> Reply:
        backend = of_tenant(self._backend, asked.tenant)
        search = RunSearch(
            text=asked.text.strip() or None,
            id_prefix=asked.id or None,
            label=asked.label or None,
            session_key=asked.child_session_key or None,
            requester=requester_of(backend, asked.session_key),
            statuses=statuses_of(asked.status),
            reason=asked.reason,
            before=asked.before,
            metadata=checked_metadata(asked.metadata),
            with_groups=asked.groups,
        )
        rows = await backend.query(queries.SearchRuns(search, asked.limit + 1))
        page = rows[: asked.limit]
        more = page[-1].number if len(rows) > len(page) else None
        return {"runs": [run.info for run in page], "next": more}

    async def usage(self, asked: Period) -> Reply:
        usage = queries.GetUsage(asked.start(self._backend))
        return {"usage": await of_tenant(self._backend, asked.tenant).query(usage)}

    async def run(self, run_id: str) -> Reply:
        story = await self._backend.query(queries.GetStory(run_id))
        if story.run.info.status.ended and not story.outcome:  # it ended just after the read
            story = await self._backend.query(queries.GetStory(run_id))
        return {"run": story.run.info, **facts_of(story)}

    async def steps(self, run_id: str, asked: _Steps) -> Reply:
        steps = await self._backend.query(queries.ListSteps(run_id, asked.after, asked.limit))
        return {"steps": [replace(step, entry=readable(step.entry)) for step in steps]}

    async def steer(self, run_id: str, steer: _Steer) -> Reply:
        if (await self._backend.query(queries.GetRun(run_id))).spec.runtime == GROUP_RUNTIME:
            raise InvalidRequest("that is a group; steer one of its members")
        request = requests.Steer(run_id, steer.message, steer.interrupt)
        return {"steered": await self._backend.call(request)}

    async def kill(self, run_id: str) -> Reply:
        return {"killed": await self._backend.call(requests.Kill(run_id))}


def facts_of(story: Story) -> dict[str, Any]:
    """What a reader needs beside a run's transcript."""
    return {
        "outcome": story.outcome,
        "steers": story.steers,
        "questions": shown_questions(story.questions),
        "archived": story.run.archived,
        "erased": story.run.erased,
        "started_at": story.run.started_at,
        "settings": _settings_of(story.run),
    }


def _settings_of(run: RunRecord) -> _Settings:
    spec = run.spec
    usd = None if spec.max_usd == ANY_USD else spec.max_usd
    return _Settings(
        spec.kind,
        next(iter(spec.models), None),
        OwnBudget(spec.max_turns, spec.max_tokens, usd),
        spec.priority,
        run.is_paused,
        None if spec.worktree else spec.cwd or spec.workspace,
    )

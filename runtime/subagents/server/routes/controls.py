"""The routes that pause, update and fork, and that show what a model was sent."""

from itertools import islice
from typing import Annotated, Any

import attrs
from msgspec import Meta, field
from msgspec.structs import asdict

from subagents.client import queries, requests
from subagents.client.backend import Backend
from subagents.client.handles.supervisor import Supervisor
from subagents.client.model_requests import rebuilt
from subagents.config.schema import Amount, ThinkingSetting
from subagents.domain.options import Budget, GroupUpdate, Priority, RunUpdate, StoredCount
from subagents.domain.runs import RunInfo
from subagents.models.protocol import ModelRequest
from subagents.server.routes.route import Arguments, Reply, Route
from subagents.server.routes.spawn import keywords, options_in_camel_case

_PAUSED, _RESUMED, _UPDATED = {"paused": bool}, {"resumed": bool}, {"updated": bool}


class _Tenant(Arguments, frozen=True):
    tenant: str | None = None


class _UpdateRun(Arguments, frozen=True):
    model: str | None = None
    thinking: ThinkingSetting | None = None
    budget: Budget | None = None
    run_timeout_seconds: Amount | None = None
    priority: Priority | None = None


class _UpdateGroup(Arguments, frozen=True):
    total_usd: Amount | None = None
    max_concurrent: StoredCount | None = None
    priority: Priority | None = None


class _Fork(Arguments, frozen=True):
    turn: int
    message: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


class _Requests(Arguments, frozen=True):
    """A page is short, as each request holds the run's whole context."""

    start: Annotated[int, Meta(ge=0, le=2**40)] = 0
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


@attrs.frozen
class ControlRoutes:
    _backend: Backend

    def routes(self) -> list[Route]:
        forked, sent = {"run": RunInfo, "warnings": list[str]}, {"requests": list[ModelRequest]}
        return [
            Route("POST", "/pause", self.pause_all, _Tenant, _PAUSED),
            Route("POST", "/resume", self.resume_all, _Tenant, _RESUMED),
            Route("POST", "/runs/{id}/pause", self.pause, gives=_PAUSED),
            Route("POST", "/runs/{id}/resume", self.resume, gives=_RESUMED),
            Route("POST", "/runs/{id}/update", self.update, _UpdateRun, _UPDATED),
            Route("POST", "/runs/{id}/fork", self.fork, _Fork, forked),
            Route("GET", "/runs/{id}/requests", self.model_requests, _Requests, sent),
            Route("POST", "/groups/{id}/pause", self.pause_group, gives=_PAUSED),
            Route("POST", "/groups/{id}/resume", self.resume_group, gives=_RESUMED),
            Route("POST", "/groups/{id}/update", self.update_group, _UpdateGroup, _UPDATED),
        ]

    async def pause_all(self, asked: _Tenant) -> Reply:
        return {"paused": await Supervisor(self._backend).pause(asked.tenant)}

    async def resume_all(self, asked: _Tenant) -> Reply:
        return {"resumed": await Supervisor(self._backend).resume(asked.tenant)}

    async def pause(self, run_id: str) -> Reply:
        return {"paused": await self._backend.call(requests.Pause(run_id))}

    async def resume(self, run_id: str) -> Reply:
        return {"resumed": await self._backend.call(requests.Pause(run_id, on=False))}

    async def update(self, run_id: str, asked: _UpdateRun) -> Reply:
        update = requests.UpdateRun(run_id, RunUpdate(**asdict(asked)))
        return {"updated": await self._backend.call(update)}

    async def fork(self, run_id: str, asked: _Fork) -> Reply:
        source = await Supervisor(self._backend).get_run(run_id)
        with options_in_camel_case():
            run = await source.fork(asked.turn, asked.message, **keywords(asked.options, "options"))
        return {"run": await run.info(), "warnings": run.warnings}

    async def model_requests(self, run_id: str, asked: _Requests) -> Reply:
        stored = await self._backend.query(queries.GetRequests(run_id))
        return {"requests": list(islice(rebuilt(stored, asked.start), asked.limit))}

    async def pause_group(self, group_id: str) -> Reply:
        await self._backend.query(queries.GetGroup(group_id))
        return await self.pause(group_id)

    async def resume_group(self, group_id: str) -> Reply:
        await self._backend.query(queries.GetGroup(group_id))
        return await self.resume(group_id)

    async def update_group(self, group_id: str, asked: _UpdateGroup) -> Reply:
        update = requests.UpdateGroup(group_id, GroupUpdate(**asdict(asked)))
        return {"updated": await self._backend.call(update)}

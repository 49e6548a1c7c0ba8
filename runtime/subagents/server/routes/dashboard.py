"""The routes that only the dashboard uses. They are private, and change with its pages."""

from typing import Annotated, Any

import attrs
from msgspec import Meta, to_builtins
from msgspec.structs import replace

from subagents.client import queries
from subagents.client.backend import Backend
from subagents.client.model_requests import rebuilt, turns_asked_for
from subagents.client.transcripts import readable
from subagents.domain.call_display import fields_of_written
from subagents.domain.transcript import Message
from subagents.errors import NotFound
from subagents.runloop import run_blocking
from subagents.server.routes.filters import Period, of_tenant
from subagents.server.routes.route import Arguments, Reply, Route

_MOST_TENANTS = 200

_Place = Annotated[int, Meta(ge=1)]


class _Spend(Period, frozen=True):
    no_tenant: bool = False


class _ResultsPage(Arguments, frozen=True):
    """`cursor` is that of the page before, with dots between its numbers."""

    cursor: Annotated[str, Meta(pattern=r"^([0-9]{1,9}(\.[0-9]{1,9})*)?$")] = ""


class _Written(Arguments, frozen=True):
    text: str


class _Which(Arguments, frozen=True):
    """A request by its `number`, or the last for a `turn` of the session, or else the last."""

    number: _Place | None = None
    turn: _Place | None = None


@attrs.frozen
class DashboardRoutes:
    _backend: Backend

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/dashboard/arguments", self.arguments, _Written),
            Route("GET", "/dashboard/runs/{id}/request", self.request, _Which),
            Route("GET", "/dashboard/groups/{id}/results", self.results, _ResultsPage),
            Route("GET", "/dashboard/spend", self.spend, _Spend),
            Route("GET", "/dashboard/pauses", self.pauses),
        ]

    async def results(self, group_id: str, asked: _ResultsPage) -> Reply:
        cursor = tuple(int(number) for number in asked.cursor.split(".") if number)
        return {"page": await self._backend.query(queries.ListResults(group_id, cursor))}

    async def spend(self, asked: _Spend) -> Reply:
        backend, since = self._backend, asked.start(self._backend)
        backend = backend.within(None) if asked.no_tenant else of_tenant(backend, asked.tenant)
        return {
            "days": await backend.query(queries.GetUsage(since)),
            "tenants": await backend.query(queries.GetUsageByTenant(since, _MOST_TENANTS)),
        }

    async def pauses(self) -> Reply:
        scopes = await self._backend.query(queries.ListPausedScopes())
        return {"scopes": scopes, "is_operator": self._backend.scope is None}

    async def arguments(self, written: _Written) -> Reply:
        return {"fields": await run_blocking(fields_of_written, written.text)}

    async def request(self, run_id: str, which: _Which) -> Reply:
        stored = await self._backend.query(queries.GetRequests(run_id))
        turns = turns_asked_for(stored)
        numbers = [
            number
            for number, turn in enumerate(turns, 1)
            if which.number in (None, number) and which.turn in (None, turn)
        ]
        if not numbers:
            raise NotFound("this run has made no such request")
        number = numbers[-1]
        request = next(rebuilt(stored, number - 1))
        shown = to_builtins(replace(request, messages=()))
        shown["messages"] = list(map(_with_images_counted, request.messages))
        return {"request": shown, "number": number, "count": len(turns), "turn": turns[number - 1]}


def _with_images_counted(message: Message) -> dict[str, Any]:
    return {**to_builtins(readable(message)), "images": len(getattr(message, "images", ()))}

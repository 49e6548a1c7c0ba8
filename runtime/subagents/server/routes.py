"""The HTTP API. Each handler reads its arguments and makes one or two calls to the Python API."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, TypeVar

import attrs
import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from subagents import events
from subagents.api.run import Run
from subagents.api.supervisor import Supervisor
from subagents.domain.schemas import SchemaStyle
from subagents.errors import InvalidRequest
from subagents.server import metrics
from subagents.server.address import MAX_ROWS
from subagents.server.feeds import TranscriptFollower, follow_runs
from subagents.server.replies import EventStreamResponse, Feed, is_refusal, refusal, reply
from subagents.server.transcripts import readable
from subagents.session_tools import arguments
from subagents.session_tools.schemas import TOOLS

T = TypeVar("T")


class _Arguments(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    pass


class _Invoke(_Arguments, frozen=True, forbid_unknown_fields=False):
    """OpenClaw's clients send further fields, such as `dryRun`, that mean nothing there either."""

    tool: str
    args: Any = None
    action: str | None = None
    session_key: str | None = None


class _Schemas(_Arguments, frozen=True):
    session_key: str = "main"
    style: SchemaStyle = "openai"


class _Pull(_Arguments, frozen=True):
    session_key: str = "main"
    timeout_seconds: Annotated[float, Meta(ge=0, le=3600)] = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class _Acknowledge(_Arguments, frozen=True):
    ids: Annotated[list[str], Meta(max_length=1000)]
    session_key: str = "main"


class _Events(_Arguments, frozen=True):
    run_id: str | None = None
    text: bool = True


class _Follow(_Arguments, frozen=True):
    follow: bool = False


class _Runs(_Follow, frozen=True):
    session_key: str | None = None
    recent_minutes: Annotated[float, Meta(ge=0)] = 30
    limit: Annotated[int, Meta(ge=1, le=MAX_ROWS)] = 1000


class _Steer(_Arguments, frozen=True):
    message: str
    interrupt: bool = False


@attrs.frozen
class Api:
    supervisor: Supervisor
    counters: metrics.Metrics

    def routes(self) -> list[Route]:
        return [
            Route("/tools", self.tools),
            Route("/tools/invoke", self.invoke, methods=["POST"]),
            Route("/announces", self.announces),
            Route("/announces/ack", self.acknowledge, methods=["POST"]),
            Route("/events", self.stream_events),
            Route("/runs", self.runs),
            Route("/runs/{id}", self.run),
            Route("/runs/{id}/transcript", self.transcript),
            Route("/runs/{id}/steer", self.steer, methods=["POST"]),
            Route("/runs/{id}/kill", self.kill, methods=["POST"]),
            Route("/health", self.health),
            Route("/metrics", self.scrape),
        ]

    async def tools(self, request: Request) -> Response:
        asked = _query(request, _Schemas)
        schemas = self.supervisor.requester(asked.session_key).tool_schemas(asked.style)
        return reply({"ok": True, "tools": schemas})

    async def invoke(self, request: Request) -> Response:
        call = await _body(request, _Invoke)
        name, given = call.tool.strip().lower(), arguments.as_object(call.args)
        if call.action and name == "subagents":
            given.setdefault("action", call.action)
        details = await self.supervisor.requester(call.session_key or "main").call_tool(name, given)
        if is_refusal(details):
            status = 403 if details["status"] == "forbidden" else 400
            return refusal(status if name in TOOLS else 404, details["error"])
        content = [{"type": "text", "text": msgspec.json.encode(details).decode()}]
        return reply({"ok": True, "result": {"content": content, "details": details}})

    async def announces(self, request: Request) -> Response:
        pull = _query(request, _Pull)
        requester = self.supervisor.requester(pull.session_key)
        pending = await requester.announcements(timeout=pull.timeout_seconds, limit=pull.limit)
        return reply({"ok": True, "announces": pending})

    async def acknowledge(self, request: Request) -> Response:
        heard = await _body(request, _Acknowledge)
        await self.supervisor.requester(heard.session_key).acknowledge(*heard.ids)
        return reply({"ok": True})

    async def stream_events(self, request: Request) -> Response:
        wanted = _query(request, _Events)
        # Before the reply begins, so that a client which has its headers misses nothing.
        stream = self.supervisor.events(text=wanted.text)

        async def relay(feed: Feed) -> None:
            with stream:
                async for event in stream:
                    if isinstance(event, events.Missed) or wanted.run_id in (None, event.run_id):
                        await feed.send(type(event).__name__, event)

        return EventStreamResponse(relay)

    async def runs(self, request: Request) -> Response:
        asked = _query(request, _Runs)
        key = asked.session_key and self.supervisor.requester(asked.session_key).key
        read = partial(
            self.supervisor.runs,
            key or None,
            recent_minutes=asked.recent_minutes,
            limit=asked.limit,
        )
        if asked.follow:
            return EventStreamResponse(partial(follow_runs, self.supervisor, read))
        return reply({"ok": True, "runs": await read(), "load": await self.supervisor.load()})

    async def run(self, request: Request) -> Response:
        return reply({"ok": True, "run": await (await self._run(request)).info()})

    async def transcript(self, request: Request) -> Response:
        run = await self._run(request)
        if _query(request, _Follow).follow:
            return EventStreamResponse(TranscriptFollower(self.supervisor, run))
        messages = await self.supervisor.history(run.session_key)
        return reply({"ok": True, "messages": [readable(message) for message in messages]})

    async def steer(self, request: Request) -> Response:
        run, steer = await self._run(request), await _body(request, _Steer)
        return reply({"ok": True, "steered": await run.steer(steer.message, steer.interrupt)})

    async def kill(self, request: Request) -> Response:
        return reply({"ok": True, "killed": await (await self._run(request)).kill()})

    async def health(self, request: Request) -> Response:
        await self.supervisor.load()
        return reply({"ok": True})

    async def scrape(self, request: Request) -> Response:
        text = self.counters.render(await self.supervisor.load())
        return Response(text, media_type=metrics.CONTENT_TYPE)

    async def _run(self, request: Request) -> Run:
        try:
            return await self.supervisor.get_run(request.path_params["id"])
        except InvalidRequest as error:
            raise HTTPException(404, str(error)) from None


def _query(request: Request, kind: type[T]) -> T:
    given: Mapping[str, str] = dict(request.query_params)
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"the query is not valid: {error}") from None


async def _body(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode((await request.body()).decode("utf-8-sig"), type=kind)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body must be a JSON object for this route: {error}") from None

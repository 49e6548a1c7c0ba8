"""Every route. A handler makes one or two calls to a handle or to the backend."""

from functools import partial
from typing import Annotated, Any

import msgspec
import trio
from msgspec import Meta

from subagents.client import queries, requests
from subagents.client.backend import Backend
from subagents.client.handles.supervisor import Supervisor
from subagents.client.session_tools import arguments
from subagents.client.session_tools.schemas import TOOLS
from subagents.client.transcripts import readable
from subagents.domain.announce import Announce
from subagents.domain.runs import RunInfo
from subagents.domain.schemas import SchemaStyle
from subagents.errors import ConfigError, Forbidden, InvalidRequest, NotFound
from subagents.server.routes.audience import Audience
from subagents.server.routes.controls import ControlRoutes
from subagents.server.routes.dashboard import DashboardRoutes
from subagents.server.routes.feeds import EventRelay, Position, RunsFollower, TranscriptFollower
from subagents.server.routes.filters import Cursor, of_tenant, requester_of
from subagents.server.routes.groups import GroupRoutes
from subagents.server.routes.questions import QuestionRoutes
from subagents.server.routes.route import EVENT_STREAM, Arguments, Reply, Route, Stream, is_refusal
from subagents.server.routes.runs import ListedRun, Listing, RunRoutes
from subagents.server.routes.spawn import spawn_route

_EVERY_SESSION = "*"
_LISTING = {"runs": list[ListedRun], "load": queries.Load}


class _Invoke(Arguments, frozen=True):
    """OpenClaw's clients send `action` with any tool, and `dryRun: false`."""

    tool: str
    args: Any = None
    action: str | None = None
    session_key: str | None = None
    tenant: Any = None
    dry_run: bool | None = None

    def __post_init__(self) -> None:
        if self.tenant is not None:  # if it were ignored, the run would have the host's own keys
            raise ValueError("`tenant` can't be given; use that tenant's token in server.tokens")
        if self.dry_run:
            raise ValueError("`dryRun` can't be honoured, as every call is real")


class _Schemas(Arguments, frozen=True):
    session_key: str = "main"
    style: SchemaStyle = "openai"


class _Pull(Arguments, frozen=True):
    session_key: str = "main"
    timeout_seconds: Annotated[float, Meta(ge=0, le=3600)] = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class _Acknowledge(Arguments, frozen=True):
    ids: Annotated[list[str], Meta(max_length=1000)]
    session_key: str = "main"


class _Events(Arguments, frozen=True):
    run_id: str | None = None
    text: bool = True
    last_event_id: str = ""


class _Transcript(Arguments, frozen=True):
    follow: bool = False
    after: Cursor = 0
    last_event_id: str = ""


class _Send(Arguments, frozen=True):
    message: str


class _Erase(Arguments, frozen=True):
    tenant: str


class Api:
    """The routes of one backend. `nursery` runs what its streams share."""

    def __init__(self, backend: Backend, nursery: trio.Nursery) -> None:
        self._backend, self._supervisor = backend, Supervisor(backend)
        self._audience = Audience(backend, nursery)
        self._runs = RunRoutes(backend)

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/tools", self.tools, _Schemas, {"tools": list[dict[str, Any]]}),
            Route("POST", "/tools/invoke", self.invoke, _Invoke, {"result": dict[str, Any]}),
            Route("GET", "/announces", self.announces, _Pull, {"announces": list[Announce]}),
            Route("POST", "/announces/ack", self.acknowledge, _Acknowledge, {}),
            Route("GET", "/events", self.events, _Events, media_types=(EVENT_STREAM,)),
            Route("GET", "/runs", self.runs, Listing, _LISTING, (EVENT_STREAM,)),
            Route(
                "GET",
                "/runs/{id}/transcript",
                self.transcript,
                _Transcript,
                {"messages": list[dict[str, Any]]},
                (EVENT_STREAM,),
            ),
            Route("POST", "/runs/{id}/send", self.send, _Send, {"run": RunInfo}),
            Route("POST", "/reload", self.reload, gives={"warnings": list[str]}),
            Route("POST", "/erase", self.erase, _Erase, {}),
            Route("GET", "/health", self.health, gives={}),
            *self._runs.routes(),
            spawn_route(self._backend),
            *GroupRoutes(self._backend).routes(),
            *ControlRoutes(self._backend).routes(),
            *QuestionRoutes(self._backend).routes(),
            *DashboardRoutes(self._backend).routes(),
        ]

    async def tools(self, asked: _Schemas) -> Reply:
        return {"tools": self._supervisor.requester(asked.session_key).tool_schemas(asked.style)}

    async def invoke(self, call: _Invoke) -> Reply:
        name, given = call.tool.strip().lower(), arguments.as_object(call.args)
        if call.action and name == "subagents":
            given["action"] = given.get("action") or call.action
            if str(given["action"]).lower() != call.action.lower():
                raise InvalidRequest("`action` and `args.action` differ")
        requester = self._supervisor.requester(call.session_key or "main")
        request = requests.CallTool(requester._caller, name, given, from_program=True)
        details = (await self._backend.call(request)).reply
        if is_refusal(details):
            kind = Forbidden if details["status"] == "forbidden" else InvalidRequest
            raise (kind if name in TOOLS else NotFound)(details["error"])
        content = [{"type": "text", "text": msgspec.json.encode(details).decode()}]
        return {"result": {"content": content, "details": details}}

    async def announces(self, pull: _Pull) -> Reply:
        wait = requests.AwaitAnnounces(
            self._whose(pull.session_key), pull.limit, pull.timeout_seconds
        )
        return {"announces": await self._backend.call(wait)}

    async def acknowledge(self, heard: _Acknowledge) -> Reply:
        request = requests.Acknowledge(self._whose(heard.session_key), tuple(heard.ids))
        await self._backend.call(request)
        return {}

    def _whose(self, session_key: str) -> str | None:
        if session_key == _EVERY_SESSION:
            return None
        return self._supervisor.requester(session_key)._caller.key

    async def events(self, wanted: _Events) -> Reply:
        return Stream(EventRelay(self._audience, wanted.run_id, wanted.text, wanted.last_event_id))

    async def runs(self, asked: Listing) -> Reply:
        read = partial(self._runs.listed, asked)
        if asked.follow:
            # Check the filters now, as a stream that has begun can't be refused.
            requester_of(of_tenant(self._backend, asked.tenant), asked.session_key)
            return Stream(RunsFollower(self._backend, self._audience, asked, read))
        return {"runs": await read(), "load": await self._supervisor.load()}

    async def transcript(self, run_id: str, asked: _Transcript) -> Reply:
        run = await self._backend.query(queries.GetRun(run_id))
        if asked.follow:
            last_id = asked.last_event_id
            start = Position.parse(last_id) if last_id else Position(asked.after)
            return Stream(TranscriptFollower(self._backend, self._audience, run_id, start))
        if asked.after:
            raise InvalidRequest("after goes with follow; to read in pages, use /runs/ID/steps")
        messages = await self._supervisor.history(run.spec.session_key)
        return {"messages": [readable(message) for message in messages]}

    async def send(self, run_id: str, send: _Send) -> Reply:
        run = await (await self._supervisor.get_run(run_id)).send(send.message)
        return {"run": await run.info()}

    async def reload(self) -> Reply:
        """It only reads the host's file again, so that a request can't supply a config."""
        try:
            return {"warnings": await self._backend.call(requests.Reload())}
        except ConfigError as error:
            raise InvalidRequest(str(error)) from None

    async def erase(self, asked: _Erase) -> Reply:
        await self._supervisor.erase(tenant=asked.tenant)
        return {}

    async def health(self) -> Reply:
        await self._supervisor.load()
        return {}

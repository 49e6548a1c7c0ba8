"""What a route is, apart from the HTTP server that runs it."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol

import attrs
import msgspec

from subagents.domain.text import one_line
from subagents.errors import Forbidden, InvalidRequest, NotFound, SubagentsError

EVENT_STREAM = "text/event-stream"

_ERROR_TYPES = {400: "invalid_request", 413: "too_large"}


class Arguments(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """The base of what a route takes: the query of a GET, or the body of a POST."""


class FeedEvent(NamedTuple):
    """`data` is JSON. A reader who gives back the latest `id` that it saw goes on from there."""

    name: str
    data: bytes
    id: str = ""


class Feed(Protocol):
    """The writing end of a stream. It waits for a slow reader."""

    async def send(self, *events: FeedEvent) -> None: ...


@attrs.frozen
class Stream:
    """A reply that goes on for as long as `produce` runs.

    The reader hears nothing until `produce` first waits, so it can subscribe before that.
    """

    produce: Callable[[Feed], Awaitable[None]]


@attrs.frozen
class Text:
    """A reply that isn't JSON."""

    content: str
    media_type: str


@attrs.frozen
class Download:
    """A reply that may be too large to hold. `read` gives its next part, and none at the end."""

    read: Callable[[], Awaitable[bytes]]
    media_type: str


Reply = dict[str, Any] | Stream | Text | Download


@attrs.frozen
class Route:
    """`handler` gets the path's id if it has one, and then the arguments if it `takes` any.

    For the OpenAPI document, `gives` has the type of each field of a JSON reply, and `media_types`
    are those of any other reply. With neither, the document allows any.
    """

    method: str
    path: str
    handler: Callable[..., Awaitable[Reply]]
    takes: type[Arguments] | None = None
    gives: Mapping[str, Any] | None = None
    media_types: tuple[str, ...] = ()

    @property
    def resumes(self) -> bool:
        """Whether its stream can go on from the last event that a reader saw."""
        return self.takes is not None and "last_event_id" in self.takes.__struct_fields__

    async def call(self, ids: Iterable[str], query: Mapping[str, str], body: bytes) -> Reply:
        """Raises `SubagentsError`, for which `status_of` has a status."""
        if self.method != "GET" and query:
            raise InvalidRequest(f"a {self.method} takes its arguments in its body, not in a query")
        if self.method != "GET" and not self.takes and body.strip():
            self._arguments(Arguments, query, body)  # refuses any argument that is given
        given = [self._arguments(self.takes, query, body)] if self.takes else []
        reply = await self.handler(*ids, *given)
        return {"ok": True, **reply} if isinstance(reply, dict) else reply

    def _arguments(self, kind: type[Arguments], query: Mapping[str, str], body: bytes) -> Arguments:
        try:
            if self.method == "GET":
                return msgspec.convert(_nested(query), kind, strict=False)
            return msgspec.json.decode(body.decode("utf-8-sig") or "{}", type=kind)
        except (ValueError, RecursionError) as error:
            if self.method == "GET":
                raise InvalidRequest(f"the query is not valid: {error}") from None
            problem = f"the body must be a JSON object for this route: {error}"
            raise InvalidRequest(problem) from None


def _nested(query: Mapping[str, str]) -> dict[str, Any]:
    """A mapping is given as `name[key]=value`, once for each key."""
    mappings: dict[str, dict[str, str]] = {}
    plain = {}
    for written, value in query.items():
        name, bracket, key = written.partition("[")
        if bracket and key.endswith("]"):
            mappings.setdefault(name, {})[key[:-1]] = value
        else:
            plain[written] = value
    return {**mappings, **plain}


def event(name: str, data: object, event_id: str = "") -> FeedEvent:
    return FeedEvent(name, msgspec.json.encode(data), event_id)


def status_of(error: SubagentsError) -> int:
    if isinstance(error, InvalidRequest):
        return 404 if isinstance(error, NotFound) else 400
    return 403 if isinstance(error, Forbidden) else 503


def refusal_body(status: int, message: str) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status) or HTTPStatus(status).name.lower()
    return {"ok": False, "error": {"type": kind, "message": one_line(message, 2000)}}


def is_refusal(tool_reply: Mapping[str, object]) -> bool:
    """Whether the call was at fault. `sessions_send` also says "error" of a run that failed."""
    return tool_reply.get("status") in ("error", "forbidden") and "runId" not in tool_reply

"""What the built-in channels share: posting JSON at the pace that the service allows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from http.client import responses
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import quote, urlsplit

import attrs
import msgspec
import trio

from subagents.channels.protocol import Route
from subagents.channels.refusals import Refusals
from subagents.config.settings import Config
from subagents.domain.announce import Announce
from subagents.domain.text import one_line
from subagents.errors import SubagentsError, describe
from subagents.models.classify import retry_after
from subagents.models.transport.network_settings import NetworkSettings, network_settings
from subagents.runloop import import_off_loop

if TYPE_CHECKING:
    from subagents.models.transport.curl import CurlTransport

EVERYWHERE = "*"

_REQUEST_SECONDS = 20
# This limits how many requests are under way when a working service begins to refuse us.
_MAX_IN_FLIGHT = 16
# A request that is cut off may have been posted, so none starts this close to the deadline.
_MARGIN_SECONDS = 10
_SHORTEST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 24 * 3600
_LONGEST_REPLY_BYTES = 2**20
_HEADERS = {"content-type": "application/json; charset=utf-8", "user-agent": "trio-subagents"}
_SAFE_IN_A_URL = "%/:@!$&'()*+,;=?#[]"


class ChannelError(SubagentsError):
    """A channel isn't set up, or its service failed. The text holds no token and no URL."""


@attrs.define
class Response:
    """A service's answer. The names of its headers are in lower case."""

    status: int = 0
    headers: Mapping[str, str] = attrs.Factory(dict)
    body: bytes = b""

    def take_head(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self.headers = status, headers

    def take_body(self, chunk: bytes) -> None:
        self.body += chunk[: _LONGEST_REPLY_BYTES - len(self.body)]


class Service(ABC):
    """A `Channel` over HTTP. Making one raises `ChannelError` if a setting can't be used."""

    name: ClassVar[str]

    def __init__(self, config: Config) -> None:
        self._config = config
        self._network: NetworkSettings | None = None
        self._transport: CurlTransport | None = None
        self._paused_until: dict[str, float] = {}
        self._refusals = Refusals()
        self._in_flight = trio.Semaphore(_MAX_IN_FLIGHT)
        # Until a request has succeeded, and again after the service fails, they go one at a time.
        self._is_up = False
        self._probing = trio.Lock()

    @abstractmethod
    async def post(self, announce: Announce, text: str) -> None: ...

    @abstractmethod
    async def open_thread(self, route: Route, name: str) -> Route: ...

    def route_problem(self, route: Route) -> str | None:
        """Why no attempt on this route could succeed, if that is plain from the route."""
        return None

    async def aclose(self) -> None:
        if self._transport:
            await self._transport.aclose()

    def _setting(self, key: str, value: object) -> str:
        text = value.strip() if isinstance(value, str) else ""
        if not (problem := self._config.unresolved(value)):
            if text and text.isascii() and text.isprintable():
                return text
            problem = "it has a line break or a character outside ASCII" if text else "it is unset"
        raise ChannelError(f"channels.{self.name}.{key} can't be used, as {problem}")

    def _url_setting(self, key: str, value: object) -> str:
        url = self._setting(key, value)
        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return quote(url, _SAFE_IN_A_URL)
        raise ChannelError(f"channels.{self.name}.{key} is not an http:// or https:// URL")

    async def _request(
        self, place: str, request_id: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> dict[str, Any]:
        """The service's JSON reply. A rate limit on `place` is waited out, if there is time.

        While we are backing off from the service or the place, this raises without sending.
        """
        while True:
            await self._wait_for_turn(place)
            async with self._in_flight, AsyncExitStack() as stack:
                if not self._is_up:
                    await stack.enter_async_context(self._probing)
                    if self._is_up:
                        continue
                if why := self._refusals.why_not(EVERYWHERE) or self._refusals.why_not(place):
                    raise self._error(why)
                if self._seconds_to_wait(place):
                    continue
                await self._wait_for_turn(place)  # it raises if too little time is left by now
                reply = await self._send_once(place, request_id, url, headers, body)
                if reply is not None:
                    return reply

    async def _send_once(
        self, place: str, request_id: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> dict[str, Any] | None:
        """The service's JSON reply, or None if it was rate limited."""
        try:
            response = await self._exchange(url, headers, body)
        except Exception as error:
            cause = f"gave no answer ({describe(error)})"
            raise self._refused(EVERYWHERE, request_id, cause) from None
        self._note_limits(place, response)
        if (status := response.status) == 429:
            self._is_up = self._is_up and not self._seconds_to_wait(EVERYWHERE)
            return None
        try:
            reply = msgspec.json.decode(response.body, type=dict[str, Any])
        except ValueError:
            reply = {}
        if status >= 300:
            said = reply.get("message") or reply.get("error") or responses.get(status, "")
            seconds = min(retry_after(response.headers) or 0, _LONGEST_PAUSE_SECONDS)
            whose = EVERYWHERE if status == 401 or status >= 500 else place
            is_certain = status in (401, 410) or seconds > 0
            cause = f"answered HTTP {status}: {said}"
            raise self._refused(whose, request_id, cause, is_certain, seconds)
        self._check_reply(place, request_id, reply)
        self._is_up = True
        self._refusals.succeeded(EVERYWHERE)
        self._refusals.succeeded(place)
        return reply

    def _check_reply(self, place: str, request_id: str, reply: dict[str, Any]) -> None:
        """Raise `_refused` if a reply with a good status is a refusal after all."""
        return

    def _refused(
        self, place: str, request_id: str, cause: str, is_certain: bool = False, seconds: float = 0
    ) -> ChannelError:
        self._is_up = self._is_up and place != EVERYWHERE
        via = self._network.via if self._network else ""
        cause = one_line(self._redact(cause), 250) + via
        self._refusals.failed(place, request_id, cause, is_certain=is_certain, seconds=seconds)
        return self._error(cause)

    def _note_limits(self, place: str, response: Response) -> None:
        if response.status == 429:
            asked = retry_after(response.headers)
            self._pause(place, 1 if asked is None else max(asked, _SHORTEST_PAUSE_SECONDS))

    def _pause(self, place: str, seconds: float) -> None:
        now = trio.current_time()
        pauses = {other: until for other, until in self._paused_until.items() if until > now}
        pauses[place] = max(pauses.get(place, now), now + min(seconds, _LONGEST_PAUSE_SECONDS))
        self._paused_until = pauses

    def _error(self, what: str) -> ChannelError:
        return ChannelError(f"{self.name} {one_line(self._redact(what), 400)}")

    def _redact(self, text: str) -> str:
        return self._config.redact(text)

    async def _wait_for_turn(self, place: str) -> None:
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            wait = self._seconds_to_wait(place)
            if trio.current_time() + wait + _MARGIN_SECONDS > trio.current_effective_deadline():
                raise self._error(f"is rate limited, with {wait:.0f}s to wait")
            if not wait:
                return
            await trio.sleep(wait)

    def _seconds_to_wait(self, place: str) -> float:
        until = max(self._paused_until.get(key, -math.inf) for key in (place, EVERYWHERE))
        return max(0, until - trio.current_time())

    async def _exchange(self, url: str, headers: Mapping[str, str], body: bytes) -> Response:
        """No redirect is followed, as one could carry a token or a result elsewhere."""
        await import_off_loop("subagents.models.transport.curl")
        from subagents.models.transport.curl import CurlTransport

        self._network = self._network or network_settings(url)
        self._transport = self._transport or CurlTransport(self._network)
        response = Response()
        with trio.fail_after(_REQUEST_SECONDS):
            await self._transport.request(
                "POST", url, {**_HEADERS, **headers}, body, response.take_head, response.take_body
            )
        return response

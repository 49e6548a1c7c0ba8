"""The two ways to carry a client's lines: the control socket, and HTTP."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import msgspec
import trio

from subagents.client.backends.remote import wire
from subagents.client.backends.remote.socket_file import is_own_socket, socket_address
from subagents.errors import (
    ConfigError,
    Forbidden,
    InvalidRequest,
    SubagentsError,
    describe_http,
)
from subagents.forks import keep_from_forks
from subagents.lines import LineSplitter
from subagents.models.transport.network_settings import network_settings, tls_context
from subagents.runloop import import_off_loop

OnEvents = Callable[[bytes], None]

_IDLE_CONNECTIONS = 16
_CONNECT_SECONDS = 5
_GATEWAY_ERRORS = (502, 503, 504)


class Unreached(Exception):
    """No owner got the request."""


class Lost(Exception):
    """An owner may have got the request, but its reply didn't arrive."""


class Link(Protocol):
    async def exchange(self, line: bytes, on_events: OnEvents | None) -> bytes:
        """The reply. Raises `Unreached`, `Lost` or `SubagentsError`. Cancelling hangs up."""

    async def aclose(self) -> None: ...


class _Lines:
    """Passes on the lines of events that come before a reply."""

    def __init__(self, on_events: OnEvents | None) -> None:
        self._on_events, self._splitter = on_events, LineSplitter()

    def reply_in(self, chunk: bytes) -> bytes | None:
        for line in map(bytes, self._splitter.feed(chunk)):
            if not (self._on_events and line.startswith(b"[")):
                return line
            self._on_events(line)
        return None


class SocketLink:
    """A connection carries one request at a time, and is kept for the next."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._idle: list[trio.SocketStream] = []

    async def exchange(self, line: bytes, on_events: OnEvents | None) -> bytes:
        stream, lines = await self._connection(), _Lines(on_events)
        try:
            try:  # noqa: SIM105
                await stream.send_all(line + b"\n")
            except trio.BrokenResourceError:
                pass  # a reply may say why it stopped reading
            while chunk := await stream.receive_some():
                if (reply := lines.reply_in(chunk)) is not None:
                    break
            else:
                raise Lost("the owner stopped")
        except BaseException as error:
            stream.socket.close()
            if isinstance(error, trio.BrokenResourceError):
                raise Lost("the owner stopped") from None
            raise
        if len(self._idle) < _IDLE_CONNECTIONS:
            self._idle.append(stream)
        else:
            stream.socket.close()
        return reply

    async def until_hung_up(self) -> None:
        """Returns when the owner stops listening, or at once if none does."""
        with suppress(Unreached, trio.BrokenResourceError):
            async with await self._connection() as stream:
                await stream.receive_some()

    async def aclose(self) -> None:
        while self._idle:
            self._idle.pop().socket.close()

    async def _connection(self) -> trio.SocketStream:
        while self._idle:
            if not (stream := self._idle.pop()).socket.is_readable():  # or it has been closed
                return stream
            stream.socket.close()
        if not is_own_socket(self._path):
            raise Unreached(f"nothing listens in {self._path.parent}")
        try:
            with socket_address(self._path) as address:
                stream = await trio.open_unix_socket(address)
        except OSError as error:
            raise Unreached(f"{self._path}: {error.strerror}") from None
        keep_from_forks(stream.socket.fileno())
        return stream


class _Refusal(msgspec.Struct):
    ok: bool
    error: wire.Failure


class HttpLink:
    def __init__(self, url: str, token: str) -> None:
        self.url, self.token = url.rstrip("/"), token
        self._http: Any = None

    async def exchange(self, line: bytes, on_events: OnEvents | None) -> bytes:
        await import_off_loop("httpx2")
        import httpx2

        if self._http is None:
            # Plain HTTP needs no certificates, and mustn't show the token to a proxy.
            secure = self.url.lower().startswith("https:")
            self._http = httpx2.AsyncClient(
                timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
                limits=httpx2.Limits(max_keepalive_connections=_IDLE_CONNECTIONS),
                verify=secure and tls_context(),
                proxy=(network_settings(self.url).proxy or None) if secure else None,
                trust_env=False,
                headers={"authorization": f"Bearer {self.token}"},
            )
        lines, reply = _Lines(on_events), None
        try:
            async with self._http.stream("POST", self.url + wire.HTTP_PATH, content=line) as answer:
                if not answer.is_success:
                    raise self._refusal(answer.status_code, await answer.aread())
                if answer.headers.get("content-type") != wire.MEDIA_TYPE:
                    raise self._not_ours(answer.status_code)
                async for chunk in answer.aiter_bytes():
                    reply = reply or lines.reply_in(chunk)
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol) as error:
            raise ConfigError(f"url: {error}") from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise Unreached(f"no answer from {self.url}: {describe_http(error)}") from None
        except httpx2.HTTPError as error:
            raise Lost(f"no answer from {self.url}: {describe_http(error)}") from None
        if reply is None:
            raise Lost(f"{self.url} stopped before it answered")
        return reply

    async def aclose(self) -> None:
        if self._http:
            await self._http.aclose()

    def _not_ours(self, status: int) -> SubagentsError:
        return SubagentsError(f"{self.url} doesn't answer as `subagents serve` does ({status})")

    def _refusal(self, status: int, body: bytes) -> Exception:
        if status in _GATEWAY_ERRORS:  # a proxy may have passed it on first
            return Lost(f"{self.url} answered {status}")
        try:
            why = msgspec.json.decode(body, type=_Refusal).error.message
        except ValueError:
            return self._not_ours(status)
        if status in (404, 405):
            return SubagentsError(
                f"{self.url} takes no clients, like a server of 0.2.0; restart it with this "
                "release of trio-subagents"
            )
        return (Forbidden if status in (401, 403) else InvalidRequest)(why)

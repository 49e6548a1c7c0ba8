"""What every request passes first: its Host, Origin, token, size and pace."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from urllib.parse import urlsplit

import attrs
import trio
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from subagents.client.introductions import Bearer
from subagents.errors import SubagentsError
from subagents.runloop import open_plain_nursery
from subagents.server.http.listener import TRUST
from subagents.server.http.replies import refusal
from subagents.server.http.tokens import Tokens

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_LINGER_SECONDS = 5
# A body may pause for this long, and must keep up this rate on the whole.
_STALL_SECONDS = 30
_SLOWEST_BYTES_A_SECOND = 1000
_BYTES_A_VALUE = 64
_FEW_VALUES = 10_000
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        b"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        b"require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]


def host_names(written: Iterable[str]) -> frozenset[str]:
    """The bare names of hosts that may be written with a scheme or a port."""
    return frozenset(_host_name(host) for host in written) - {""}


def _host_name(written: str) -> str:
    try:
        return (
            urlsplit(written.strip() if "//" in written else f"//{written.strip()}").hostname or ""
        )
    except ValueError:
        return ""


@attrs.frozen(repr=False)
class Guard:
    """Reads a whole request, and hands it to the app of its token's tenant, or the operator's.

    It cancels the request if the client hangs up, or if a reload takes the token away.
    """

    app_for: Callable[[str | None], ASGIApp]
    tokens: Tokens
    bound_host: str
    allowed_hosts: frozenset[str]
    max_bytes: int
    open_paths: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        token = Headers(scope=scope).get("authorization", "").partition(" ")[2]
        try:
            bearer = await self.tokens.bearer_of(token)
            refused = self._check(scope, bearer)
        except SubagentsError as error:  # the store's owner, who knows the tokens, is unreachable
            bearer, refused = None, refusal(503, str(error))
        tenant = bearer.tenant if bearer else None
        has_token = not refused and scope["path"] not in self.open_paths
        if has_token:
            scope["state"][TRUST]()
        exchange = _Exchange(receive, send, self.max_bytes if has_token else 0)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(exchange.listen, nursery.cancel_scope)
            if refused := refused or await self._check_body(exchange, has_token):
                await exchange.refuse(refused)
            else:
                if bearer and tenant:
                    nursery.start_soon(self._end_if_revoked, token, bearer, nursery.cancel_scope)
                scope["state"]["tenant"] = tenant
                await self.app_for(tenant)(scope, exchange.receive, exchange.send)
            nursery.cancel_scope.cancel()

    async def _end_if_revoked(self, token: str, bearer: Bearer, handling: trio.CancelScope) -> None:
        with suppress(SubagentsError):
            await self.tokens.until_revoked(token, bearer)
        handling.cancel()

    def _check(self, scope: Scope, bearer: Bearer | None) -> Response | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        own = (*_LOOPBACK, self.bound_host.lower(), scope["server"][0])
        if (name := _host_name(host)) not in own and name not in self.allowed_hosts:
            return refusal(403, f'the Host "{host[:200]}" is not in server.allowedHosts')
        same_origin = origin is None or origin.lower() == f"http://{host}".lower()
        if not same_origin and _host_name(origin or "") not in self.allowed_hosts:
            return refusal(403, f'the Origin "{origin!s:.200}" is not in server.allowedHosts')
        if scope["path"] not in self.open_paths:
            scheme = headers.get("authorization", "").partition(" ")[0]
            challenge = {"www-authenticate": "Bearer"}
            if scheme.lower() != "bearer":
                return refusal(401, "send the token as `Authorization: Bearer TOKEN`", challenge)
            if bearer is None:
                return refusal(401, "the token is not this server's", challenge)
        if int(headers.get("content-length", 0)) > self.max_bytes:
            return self._too_large()
        return None

    async def _check_body(self, exchange: "_Exchange", has_token: bool) -> Response | None:
        if not await exchange.arrives():
            return refusal(408, "the request's body came too slowly")
        if (body := exchange.body()) is None:
            return self._too_large() if has_token else refusal(413, "it takes no body")
        if _has_more_values(body, most := max(_FEW_VALUES, self.max_bytes // _BYTES_A_VALUE)):
            limit = f"{most} JSON values, one for each {_BYTES_A_VALUE} of server.maxRequestBytes"
            return refusal(413, f"the request has over {limit}")
        return None

    def _too_large(self) -> Response:
        return refusal(413, f"the request is over {self.max_bytes} bytes (server.maxRequestBytes)")


def _has_more_values(body: bytes, limit: int) -> bool:
    """Parsing blocks the process, for a time that grows with the values more than the bytes."""

    def values(text: bytes) -> int:
        return sum(map(text.count, b",[{"))

    if values(body) <= limit:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * limit:  # a value has at most a key and a text
        return True
    return values(b"".join(unescaped.split(b'"')[::2])) > limit


class _Exchange:
    """One request and its reply. The body is always read, as hypercorn stalls if it isn't."""

    def __init__(self, receive: Receive, send: Send, room: int) -> None:
        self._receive, self._send, self._room = receive, send, room
        self._chunks: list[bytes] = []
        self._whole_or_too_large, self._complete = trio.Event(), trio.Event()
        self._replayed = self._answered = False
        self._stall_limit = trio.CancelScope(deadline=trio.current_time() + _STALL_SECONDS)

    async def listen(self, handling: trio.CancelScope) -> None:
        while (message := await self._receive())["type"] == "http.request":
            self._room -= len(message["body"])
            earned = self._stall_limit.deadline + len(message["body"]) / _SLOWEST_BYTES_A_SECOND
            self._stall_limit.deadline = min(earned, trio.current_time() + _STALL_SECONDS)
            if self._room >= 0:
                self._chunks.append(message["body"])
            if not message["more_body"]:
                self._complete.set()
            if self._room < 0 or self._complete.is_set():
                self._whole_or_too_large.set()
        if not self._answered:
            handling.cancel()

    async def arrives(self) -> bool:
        """Wait until the body is whole or too large. Gives False if it stalls first."""
        with self._stall_limit:
            await self._whole_or_too_large.wait()
        return self._whole_or_too_large.is_set()

    def body(self) -> bytes | None:
        """None if it is too large."""
        self._chunks = [b"".join(self._chunks)]
        return self._chunks[0] if self._room >= 0 else None

    async def receive(self) -> Message:
        if self._replayed:
            await trio.sleep_forever()
        self._replayed = True
        return {"type": "http.request", "body": b"".join(self._chunks), "more_body": False}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), *_HEADERS]}
        elif not message.get("more_body"):
            self._answered = True
        await self._send(message)

    async def refuse(self, response: Response) -> None:
        start = {"status": response.status_code, "headers": response.raw_headers}
        await self.send({"type": "http.response.start", **start})
        await self.send({"type": "http.response.body", "body": response.body, "more_body": True})
        # Closing while the client still sends would reset the connection, and lose the refusal.
        with trio.move_on_after(_LINGER_SECONDS):
            await self._complete.wait()
        await self.send({"type": "http.response.body"})

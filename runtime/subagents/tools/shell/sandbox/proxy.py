"""The HTTP proxy through which one run's sandboxed commands reach `sandbox.network.allowHosts`."""

import math
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

import attrs
import h11
import trio

from subagents.config.hosts import Destination, is_listed
from subagents.config.settings import Config
from subagents.errors import describe
from subagents.forks import keep_from_forks
from subagents.models.transport.network_settings import network_settings
from subagents.runloop import in_thread, open_plain_nursery
from subagents.tools.shell.sandbox import bubblewrap
from subagents.tools.shell.sandbox.network import listen_inside
from subagents.tools.shell.sandbox.outbound import (
    Header,
    Outbound,
    next_event,
    open_outbound,
    send_events,
)
from subagents.tools.web import addresses

# Each takes two of the host's descriptors. Further ones wait their turn.
_MAX_CONNECTIONS = 128
_REQUEST_SECONDS = 30
_MAX_REFUSALS_NOTED = 5
_URL = re.compile(r"http://([^/?#]*)([^#]*)", re.IGNORECASE)
_FOR_ONE_HOP = (
    *(b"connection", b"keep-alive", b"upgrade", b"te", b"host"),
    *(b"proxy-connection", b"proxy-authorization", b"proxy-authenticate"),
)
_CLOSE = (b"Connection", b"close")
_BROKEN = (h11.ProtocolError, trio.BrokenResourceError, trio.ClosedResourceError, OSError)


class _NotServed(Exception):
    def __init__(self, status: HTTPStatus, text: str) -> None:
        super().__init__(text)
        self.status = status


@attrs.define
class Proxy:
    """`config` gives the config in force. `note` adds to the run's Notes.

    The lines in `told` are shown to the child with its command's result.
    """

    port: int
    _config: Callable[[], Config]
    _agent_id: str
    _tenant: str | None
    _note: Callable[[str], None]
    _told: list[str]
    _noted: set[str] = attrs.Factory(set)

    async def serve(self, listener: trio.SocketListener) -> None:
        places = trio.Semaphore(_MAX_CONNECTIONS)
        async with open_plain_nursery() as nursery:
            while True:
                await places.acquire()
                try:
                    nursery.start_soon(self._serve_one, await listener.accept(), places)
                except OSError:  # the host is out of descriptors for now
                    places.release()
                    await trio.sleep(0.1)

    async def _serve_one(self, stream: trio.SocketStream, places: trio.Semaphore) -> None:
        """A connection gets one request, so that no later one can go unchecked."""
        client = h11.Connection(h11.SERVER)
        try:
            with stream.socket, suppress(*_BROKEN, trio.TooSlowError):
                keep_from_forks(stream.socket.fileno())
                with trio.fail_after(_REQUEST_SECONDS):
                    request = await next_event(client, stream)
                if isinstance(request, h11.Request):
                    try:
                        await self._relay(request, client, stream)
                    except _NotServed as refusal:
                        await _answer(request, client, stream, refusal)
        finally:
            places.release()

    async def _relay(
        self, request: h11.Request, client: h11.Connection, stream: trio.SocketStream
    ) -> None:
        destination, authority, path = _read_target(request)
        is_tunnel = request.method == b"CONNECT"
        # Before any look-up, as the name in a DNS query can itself carry data out.
        if why := self._why_unlisted(destination):
            raise self._refusal(destination, why)
        url = f"{'https' if is_tunnel else 'http'}://{destination}"
        try:
            proxy = (await in_thread(network_settings, url)).proxy
            checked = await self._checked_addresses(destination, may_have_none=bool(proxy))
            async with open_outbound(destination, checked, proxy, is_tunnel=is_tunnel) as outbound:
                if is_tunnel:
                    await self._tunnel(destination, client, stream, outbound)
                else:
                    await _forward(request, authority, path, client, stream, outbound)
        except (OSError, ValueError) as error:
            text = f"The sandbox's proxy can't reach {destination}: {describe(error)}"
            self._tell(text)
            raise _NotServed(HTTPStatus.BAD_GATEWAY, text) from None

    def _why_unlisted(self, destination: Destination) -> str | None:
        config = self._config()
        if not is_listed(destination, config.agent(self._agent_id).sandbox.network.allow_hosts):
            return "sandbox.network.allowHosts doesn't list it"
        narrower = config.tenant(self._tenant).allow_hosts if self._tenant else None
        if narrower is not None and not is_listed(destination, narrower):
            return "the tenant's allowHosts doesn't list it"
        return None

    async def _checked_addresses(
        self, destination: Destination, may_have_none: bool
    ) -> Sequence[addresses.Address]:
        """Behind a company's proxy, this machine may be unable to look up any outside name."""
        try:
            found = await addresses.resolve(destination.host)
        except OSError:
            if may_have_none:
                return ()
            raise
        network = self._config().agent(self._agent_id).sandbox.network
        allowed = addresses.parse_networks(network.allow_networks)
        if not all(addresses.is_allowed(address, allowed) for address in found):
            why = "its address is not public, and sandbox.network.allowNetworks doesn't list it"
            raise self._refusal(destination, why)
        return found

    async def _tunnel(
        self,
        destination: Destination,
        client: h11.Connection,
        stream: trio.SocketStream,
        outbound: Outbound,
    ) -> None:
        async def copy(source: trio.abc.Stream, sink: trio.abc.Stream, first: bytes) -> None:
            checked_under = self._config()
            with suppress(*_BROKEN):
                if first:
                    await sink.send_all(first)
                async for chunk in source:
                    if checked_under is not (config := self._config()):
                        checked_under = config
                        if self._why_unlisted(destination):
                            break
                    await sink.send_all(chunk)
                    if nursery.cancel_scope.deadline < math.inf:
                        nursery.cancel_scope.relative_deadline = _REQUEST_SECONDS
                else:
                    if isinstance(sink, trio.SocketStream):
                        await sink.send_eof()
                        # The other side may still answer, but loses its place if it goes quiet.
                        nursery.cancel_scope.relative_deadline = _REQUEST_SECONDS
                        return
            nursery.cancel_scope.cancel()

        await stream.send_all(b"HTTP/1.1 200 Connection established\r\n\r\n")
        async with open_plain_nursery() as nursery:
            nursery.start_soon(copy, stream, outbound.stream, client.trailing_data[0])
            nursery.start_soon(copy, outbound.stream, stream, outbound.early_data)

    def _refusal(self, destination: Destination, why: str) -> _NotServed:
        text = f"The sandbox refused {destination}, as {why}"
        self._tell(text)
        if text not in self._noted and len(self._noted) <= _MAX_REFUSALS_NOTED:
            self._noted.add(text)
            is_too_many = len(self._noted) > _MAX_REFUSALS_NOTED
            self._note("The sandbox refused other hosts too" if is_too_many else text)
        return _NotServed(HTTPStatus.FORBIDDEN, text)

    def _tell(self, text: str) -> None:
        """Few programs show what a proxy answers, so the command's result says it as well."""
        if f"[{text}.]" not in self._told and len(self._told) < _MAX_REFUSALS_NOTED:
            self._told.append(f"[{text}.]")


def _read_target(request: h11.Request) -> tuple[Destination, str, str]:
    """The request's destination, its host and port as they were written, and its path."""
    target = request.target.decode("latin-1")
    with suppress(ValueError):
        if request.method == b"CONNECT":
            return Destination.parse(target, 443), target, ""
        if url := _URL.fullmatch(target):
            return Destination.parse(url[1], 80), url[1], "/" + url[2].removeprefix("/")
    raise _NotServed(HTTPStatus.BAD_REQUEST, "This proxy takes CONNECT, or a whole http:// URL")


async def _forward(
    request: h11.Request,
    authority: str,
    path: str,
    client: h11.Connection,
    stream: trio.SocketStream,
    outbound: Outbound,
) -> None:
    """`Host` is set to the name that was checked, as a server may answer for others too."""
    server = h11.Connection(h11.CLIENT)
    target = path if outbound.proxy_headers is None else f"http://{authority}{path}"
    headers = [(b"Host", authority.encode()), *_passed_on(request), *(outbound.proxy_headers or ())]
    head = h11.Request(method=request.method, target=target.encode("latin-1"), headers=headers)

    async def send_request() -> None:
        with suppress(*_BROKEN):  # a server may answer, and close, before it has read the body
            await send_events(server, outbound.stream, head)
            while isinstance(
                event := await next_event(client, stream), h11.Data | h11.EndOfMessage
            ):
                await send_events(server, outbound.stream, event)
        with suppress(*_BROKEN):
            while await stream.receive_some():
                pass
        nursery.cancel_scope.cancel()  # the command has gone

    async with open_plain_nursery() as nursery:
        nursery.start_soon(send_request)
        with suppress(*_BROKEN):
            while client.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
                event = await next_event(server, outbound.stream)
                if isinstance(event, h11.Response):
                    event = h11.Response(
                        status_code=event.status_code,
                        reason=event.reason,
                        headers=_passed_on(event),
                    )
                if not isinstance(event, h11.Event):
                    break
                await send_events(client, stream, event)
        nursery.cancel_scope.cancel()


def _passed_on(message: h11.Request | h11.Response) -> list[Header]:
    """A chunked body's stated length is dropped, as two servers could disagree on which counts."""
    is_chunked = any(name == b"transfer-encoding" for name, _ in message.headers)
    dropped = (*_FOR_ONE_HOP, b"content-length") if is_chunked else _FOR_ONE_HOP
    kept = [each for each in message.headers.raw_items() if each[0].lower() not in dropped]
    return [*kept, _CLOSE]


async def _answer(
    request: h11.Request, client: h11.Connection, stream: trio.SocketStream, refusal: _NotServed
) -> None:
    body, status = f"{refusal}.\n".encode(errors="replace"), refusal.status
    headers = [(b"Content-Type", b"text/plain"), (b"Content-Length", b"%d" % len(body)), _CLOSE]
    head = h11.Response(status_code=int(status), reason=status.phrase, headers=headers)
    await send_events(
        client, stream, head, *([] if request.method == b"HEAD" else [h11.Data(body)])
    )
    await stream.send_eof()
    # Closing with some of the request unread would reset the connection, and lose the answer.
    with trio.move_on_after(1):
        while await stream.receive_some():
            pass


@asynccontextmanager
async def open_proxy(
    shared: bubblewrap.Shared,
    config: Callable[[], Config],
    agent_id: str,
    tenant: str | None,
    note: Callable[[str], None],
) -> AsyncIterator[Proxy]:
    """Leaving closes every connection. Raises `OSError`."""
    with trio.socket.from_stdlib_socket(await listen_inside(shared)) as listening:
        keep_from_forks(listening.fileno())
        proxy = Proxy(listening.getsockname()[1], config, agent_id, tenant, note, shared.notes)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(proxy.serve, trio.SocketListener(listening))
            yield proxy
            nursery.cancel_scope.cancel()

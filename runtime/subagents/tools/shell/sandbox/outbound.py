"""Connecting to a host for a sandboxed command, directly or through the host's own proxy."""

import base64
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

import h11
import trio
from socksio import ProtocolError, socks5

from subagents.config.hosts import Destination
from subagents.forks import keep_from_forks
from subagents.models.transport.network_settings import tls_context
from subagents.runloop import in_thread
from subagents.tools.web.addresses import Address

Header = tuple[bytes, bytes]

_CONNECT_SECONDS = 10
_HANDSHAKE_SECONDS = 30
_PROXY_PORTS = {"http": 1080, "https": 443, "socks5": 1080, "socks5h": 1080}  # as libcurl has them


class Outbound(NamedTuple):
    """With `proxy_headers`, the stream leads to an HTTP proxy, which wants those and whole URLs."""

    stream: trio.abc.Stream
    proxy_headers: list[Header] | None = None
    early_data: bytes = b""


@asynccontextmanager
async def open_outbound(
    destination: Destination, checked: Sequence[Address], proxy: str, *, is_tunnel: bool
) -> AsyncIterator[Outbound]:
    """With no `proxy`, it connects only to a `checked` address. Raises `OSError`.

    Most proxies are given the name and look it up again, so they decide which address is reached.
    """
    if not proxy:
        async with await _connect([str(each) for each in checked], destination.port) as stream:
            yield Outbound(stream)
        return
    parts = urlsplit(proxy)
    if parts.scheme not in _PROXY_PORTS or not parts.hostname:
        raise OSError(f"the host's proxy must be one of {', '.join(_PROXY_PORTS)}")
    port = parts.port or _PROXY_PORTS[parts.scheme]
    async with await _connect([parts.hostname], port) as stream:
        try:
            with trio.fail_after(_HANDSHAKE_SECONDS):
                if parts.scheme == "socks5" and checked:  # this kind is given addresses
                    destination = Destination(str(checked[0]), destination.port)
                outbound = await _through_proxy(stream, parts, destination, is_tunnel)
        except (ProtocolError, h11.ProtocolError, trio.TooSlowError):
            raise OSError("the host's proxy gave no proper answer") from None
        except trio.BrokenResourceError as error:
            is_tls = isinstance(error.__cause__, ssl.SSLError)
            raise OSError(error.__cause__ if is_tls else "the host's proxy hung up") from None
        yield outbound


async def next_event(connection: h11.Connection, stream: trio.abc.ReceiveStream) -> object:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(bytes(await stream.receive_some()))
    return event


async def send_events(
    connection: h11.Connection, stream: trio.abc.SendStream, *events: h11.Event
) -> None:
    await stream.send_all(b"".join(connection.send(event) or b"" for event in events))


async def _connect(hosts: Sequence[str], port: int) -> trio.SocketStream:
    failure = OSError("it has no address")
    for host in hosts:
        try:
            with trio.fail_after(_CONNECT_SECONDS):
                stream = await trio.open_tcp_stream(host, port)
        except trio.TooSlowError:
            failure = OSError("the connection timed out")
        except OSError:
            failure = OSError("the connection failed")
        else:
            keep_from_forks(stream.socket.fileno())
            return stream
    raise failure


async def _through_proxy(
    stream: trio.abc.Stream, proxy: SplitResult, destination: Destination, is_tunnel: bool
) -> Outbound:
    user, password = unquote_to_bytes(proxy.username or ""), unquote_to_bytes(proxy.password or "")
    if proxy.scheme.startswith("socks"):
        await _ask_socks(stream, destination, user, password)
        return Outbound(stream)
    if proxy.scheme == "https":
        context = await in_thread(tls_context)
        stream = tls = trio.SSLStream(
            stream, context, server_hostname=proxy.hostname, https_compatible=True
        )
        await tls.do_handshake()
    login = b"Basic " + base64.b64encode(user + b":" + password)
    headers = [(b"Proxy-Authorization", login)] if user or password else []
    if not is_tunnel:
        return Outbound(stream, headers)
    connection, target = h11.Connection(h11.CLIENT), str(destination).encode()
    request = h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *headers])
    await send_events(connection, stream, request, h11.EndOfMessage())
    while not isinstance(response := await next_event(connection, stream), h11.Response):
        pass
    if response.status_code // 100 != 2:
        raise OSError(f"the host's proxy answered {response.status_code}")
    return Outbound(stream, early_data=connection.trailing_data[0])


async def _ask_socks(
    stream: trio.abc.Stream, destination: Destination, user: bytes, password: bytes
) -> None:
    connection, methods = socks5.SOCKS5Connection(), socks5.SOCKS5AuthMethod

    async def answer(size: int) -> bytes:
        await stream.send_all(connection.data_to_send())
        return await _receive_exactly(stream, size)

    offered = [methods.NO_AUTH_REQUIRED, *([methods.USERNAME_PASSWORD] if user else [])]
    connection.send(socks5.SOCKS5AuthMethodsRequest(offered))
    chosen = connection.receive_data(await answer(2))
    if chosen == socks5.SOCKS5AuthReply(methods.USERNAME_PASSWORD):
        connection.send(socks5.SOCKS5UsernamePasswordRequest(user, password))
        connection.receive_data(await answer(2))
    connection.send(
        socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, destination)
    )
    _, status, _, address_kind, first = await answer(5)
    if status:
        raise OSError(f"the host's proxy answered with SOCKS code {status}")
    # The rest of the proxy's own address, and its port. What follows is the destination's.
    await _receive_exactly(stream, {1: 3, 4: 15}.get(address_kind, first) + 2)


async def _receive_exactly(stream: trio.abc.ReceiveStream, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await stream.receive_some(size - len(data))):
            raise OSError("the host's proxy hung up")
        data += more
    return data

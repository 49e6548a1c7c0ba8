"""The generator's requests to a server."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any
from urllib.parse import urlsplit

from subagents.errors import InvalidRequest, SubagentsError, describe_http
from subagents.models.transport.network_settings import tls_context
from subagents.server.address import Address

_CONNECT_SECONDS = 15


class Unreachable(SubagentsError):
    """A request got no whole answer."""


class HttpClient:
    """Each request in flight has a transport of its own, which later requests use again.

    One shared pool slows as it grows, and its delay would be measured as the server's.
    """

    def __init__(self, address: Address) -> None:
        try:
            url = urlsplit(address.url)
            is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_valid = False
        if not (is_valid and address.url.isascii()):
            raise InvalidRequest("--url takes an address such as http://127.0.0.1:7733")
        self.host = url.netloc.rpartition("@")[2]
        self._url, self._headers = address.url, {"authorization": f"Bearer {address.token}"}
        self._tls = url.scheme == "https" and tls_context()
        self._idle: list[Any] = []

    async def request(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        on_data: Callable[[bytes], None] | None = None,
    ) -> tuple[int, bytes]:
        """The status and the body.

        With `on_data`, a 200's body goes to that instead: b"" for the headers, then each piece.
        """
        import httpx2  # here, or it would count as the memory of a host in this process

        transport = self._idle.pop() if self._idle else httpx2.AsyncHTTPTransport(verify=self._tls)
        try:
            request = httpx2.Request(method, self._url + path, headers=self._headers, content=body)
            request.extensions["timeout"] = {"connect": _CONNECT_SECONDS}
            async with aclosing(await transport.handle_async_request(request)) as response:
                if not on_data or response.status_code != 200:
                    return response.status_code, await response.aread()
                on_data(b"")
                async for piece in response.aiter_bytes():
                    on_data(piece)
                return 200, b""
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise InvalidRequest(f"--url: {error}") from None
        except httpx2.HTTPError as error:
            raise Unreachable(f"no answer from {self.host}: {describe_http(error)}") from None
        finally:
            self._idle.append(transport)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

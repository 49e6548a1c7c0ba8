"""One provider's server: its address, the headers that it is sent, and what its responses mean."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal
from urllib.parse import quote, urlsplit

import msgspec
import trio

from subagents.config.presets import KEY_HEADERS, preset_behind
from subagents.config.schema import Provider
from subagents.domain.failures import Failure
from subagents.models.classify import classify, error_body
from subagents.models.protocol import ModelError
from subagents.models.transport.curl import CurlTransport, TransportError
from subagents.models.transport.network_settings import network_settings
from subagents.models.wire.reply import Reply

Vendor = Literal["openai", "anthropic"]
"""Whose conventions a protocol follows, for its paths and its headers."""

_DRAIN_SECONDS = 1
_ERROR_BODY_BYTES = 65_536
_ERROR_BODY_SECONDS = 5
_LOOK_UP_SECONDS = 2
_COMMON_HEADERS = {
    "accept": "application/json",  # as the official SDKs send, also for a stream
    "content-type": "application/json",
    "user-agent": "trio-subagents",
}
# Compatible servers know this version too.
_ANTHROPIC_VERSION = "2023-06-01"
_OPENAI_VARIABLES = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_SAFE_IN_A_URL = "%/:@!$&'()*+,;=?"


class Endpoint:
    """Where one provider's requests go. It holds no credential but the config's."""

    def __init__(self, name: str, provider: Provider, url: str, vendor: Vendor) -> None:
        try:
            parts = urlsplit(url.strip())
            user, at, host = parts.netloc.rpartition("@")
            ascii_host = host.encode("idna").decode()
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            problem = "baseUrl must be an address such as https://example.com/v1"
            raise ModelError(f"models.providers.{name}: {problem}") from None
        self._shown = f"{parts.scheme}://{host}{parts.path}"
        path = parts.path.rstrip("/")
        # Anthropic's paths begin with /v1, which people also write into its base URL.
        path = quote(path.removesuffix("/v1") if vendor == "anthropic" else path, _SAFE_IN_A_URL)
        self._base = f"{parts.scheme}://{quote(user, '%:')}{at}{ascii_host}{path}"
        self._query = f"?{quote(parts.query, _SAFE_IN_A_URL)}" if parts.query else ""
        preset = preset_behind(name, provider)
        self._vendor, self._preset = vendor, preset.id if preset else ""
        self._hostname, self._has_login = parts.hostname, bool(user)
        self._key = str(provider.api_key or "")
        # A vendor's environment variables go only to the provider that has the vendor's name.
        self._defaults = _COMMON_HEADERS | (_environment_headers(vendor) if name == vendor else {})
        if vendor == "anthropic":
            self._defaults["anthropic-version"] = _ANTHROPIC_VERSION
        self._configured = {h.lower(): str(v).strip() for h, v in provider.headers.items() if v}
        self._network = network_settings(self._base)
        self._shown += self._network.via
        self._transport = CurlTransport(self._network)

    async def stream(self, path: str, body: bytes, reply: Reply, key: str | None = None) -> None:
        """Post `body`, and feed the answer to `reply`. Cancelling closes the connection.

        `key` stands in for the configured one, in this call alone. With "", none is sent.
        """
        url, headers = self._base + path + self._query, self._headers(key)
        response = _Response(reply)
        try:
            with response.reading:
                await self._transport.request(
                    "POST", url, headers, body, response.on_head, response.on_body
                )
        except TransportError as error:
            if not response.status:
                message = f"no answer from {self._shown} ({error})"
                raise ModelError(message, Failure.UNAVAILABLE) from None
            with suppress(ModelError):  # a server may end its last event only by hanging up
                reply.feed(b"\n\n")
            if response.is_success and not reply.is_whole:
                message = f"the connection to {self._shown} broke mid-reply ({error})"
                is_final = response.headers.get("x-should-retry") == "false"
                kind = Failure.REJECTED if is_final else Failure.UNAVAILABLE
                raise ModelError(message, kind) from None
        except _ReadEnough:
            pass
        if not response.is_success:
            refusal = classify(error_body(response.error), response.status, response.headers)
            # Without TLS, the proxy may be the one that answered.
            if self._network.proxy and self._base.startswith("http:"):
                refusal.args = (f"{self._shown}: {refusal}",)
            raise refusal
        reply.feed(b"\n\n")
        if reply.first_bytes is not None:
            raise self._no_events(
                reply.first_bytes, response.headers.get("content-type", "no type")
            )

    async def look_up(self, path: str, key: str | None) -> bytes:
        """Get a short document from a path outside `/v1`. Empty if that fails or is slow."""
        url, body = self._base.removesuffix("/v1") + path + self._query, bytearray()

        def on_body(chunk: bytes) -> None:
            body.extend(chunk)
            if len(body) > _ERROR_BODY_BYTES:
                raise _ReadEnough

        with trio.move_on_after(_LOOK_UP_SECONDS), suppress(TransportError, OSError, _ReadEnough):
            await self._transport.request(
                "GET", url, self._headers(key), b"", lambda *_: None, on_body
            )
            return bytes(body)
        return b""

    async def aclose(self) -> None:
        await self._transport.aclose()

    def _headers(self, key: str | None) -> dict[str, str]:
        headers, configured = self._defaults.copy(), self._configured
        if key is not None:  # a lent key must not be sent with the config's account headers
            own = (*KEY_HEADERS, *_OPENAI_VARIABLES)
            headers = {name: value for name, value in headers.items() if name not in own}
            headers |= {name: key for name in KEY_HEADERS[1:] if key and name in configured}
            configured = {name: value for name, value in configured.items() if name not in own}
        if key := (self._key if key is None else key.strip()):
            headers |= self._key_headers(key)
        headers |= configured
        text = "".join([*headers, *headers.values()])
        if not (text.isascii() and text.isprintable()):
            problem = "the API key or a header holds a line break or a character outside ASCII"
            raise ModelError(problem, Failure.AUTH)
        return headers

    def _key_headers(self, key: str) -> dict[str, str]:
        bearer = {} if self._has_login else {"authorization": f"Bearer {key}"}
        if self._vendor != "anthropic":
            return bearer
        plain = {"x-api-key": key}
        if self._preset == "azure":  # an Entra token is a JWT, and an API key never is
            return bearer if key.count(".") == 2 else plain
        if self._hostname == "api.anthropic.com" or "bedrock-runtime" in self._hostname:
            return plain
        # Servers that imitate Anthropic's differ in which of the two forms of a key they read.
        return bearer if self._preset == "bedrock" else bearer | plain

    def _no_events(self, start: bytes, content_type: str) -> ModelError:
        try:
            return classify(msgspec.json.decode(start)["error"])
        except (ValueError, LookupError, TypeError):
            message = f"{self._shown} answered with no events ({content_type})"
            hint = "" if "event-stream" in content_type else "; check the baseUrl and api"
            return ModelError(message + hint, Failure.UNAVAILABLE)


class _ReadEnough(Exception):
    """Ends the reading of an error's body."""


class _Response:
    """One response as it arrives. A good one's body goes to the reply, and a bad one's is kept."""

    def __init__(self, reply: Reply) -> None:
        self.status, self.is_success = 0, False
        self.headers: Mapping[str, str] = {}
        self.error = b""
        self.reading = trio.CancelScope()
        self._reply = reply

    def on_head(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self.headers, self.is_success = status, headers, status < 300
        seconds = math.inf if self.is_success else _ERROR_BODY_SECONDS
        self.reading.deadline = trio.current_time() + seconds

    def on_body(self, chunk: bytes) -> None:
        if not self.is_success:
            self.error += chunk[: _ERROR_BODY_BYTES - len(self.error)]
            if len(self.error) == _ERROR_BODY_BYTES:
                raise _ReadEnough
        elif not (reply := self._reply).is_over:
            reply.feed(chunk)
            if reply.is_over:
                # Reading to the end frees the connection for reuse, but isn't worth a wait.
                self.reading.deadline = trio.current_time() + _DRAIN_SECONDS


def _environment_headers(vendor: Vendor) -> dict[str, str]:
    """The headers that the vendor's own SDK would take from the environment, except for a key."""
    variables = _OPENAI_VARIABLES if vendor == "openai" else {}
    headers = {name: os.environ[each] for name, each in variables.items() if os.environ.get(each)}
    for line in os.environ.get(f"{vendor.upper()}_CUSTOM_HEADERS", "").split("\n"):
        name, colon, value = line.partition(":")
        if colon and (name := name.strip().lower()) not in ("", "authorization"):
            headers[name] = value
    return {name: value.strip() for name, value in headers.items()}

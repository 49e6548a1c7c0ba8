"""One provider's server, reached through its protocol's official SDK."""

import importlib
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import attrs
import msgspec
import trio

from subagents.config.schema import Provider
from subagents.domain.failures import Failure
from subagents.errors import describe
from subagents.models.classify import classify, error_body, lacks_descriptors
from subagents.models.protocol import ModelError
from subagents.models.reply import Reply

# A connection pool's cost per request grows with its size, so there are many small ones.
_STREAMS_PER_CLIENT = 16
_CONNECT_SECONDS = 15
_IDLE_SECONDS = 30
_DRAIN_SECONDS = 1
_ERROR_BODY_BYTES = 65_536
_ERROR_BODY_SECONDS = 5
_PROTOCOL_HEADERS = ("accept", "content-type", "user-agent")
# We write the bodies, so an upgrade of the SDK mustn't change their meaning. Compatible servers
# know this version too.
_ANTHROPIC_VERSION = "2023-06-01"


@attrs.frozen
class Sdk:
    """An official SDK: its module, its client class and that client's options."""

    module: str
    client: str
    options: dict[str, Any] = attrs.Factory(dict)


OPENAI = Sdk("openai", "AsyncOpenAI")
ANTHROPIC = Sdk("anthropic", "AsyncAnthropic", {"open_telemetry": False})


class _BadStatus(Exception):
    """Carries an error through the SDK, which logs an exception's text. That may quote a key."""

    def __init__(self, verdict: ModelError) -> None:
        super().__init__()
        self.verdict = verdict


class Endpoint:
    """The connections to one provider. Make it in a thread: it imports an SDK and certificates."""

    def __init__(self, name: str, provider: Provider, url: str, sdk: Sdk) -> None:
        self._http = importlib.import_module("httpx2")
        self._module = importlib.import_module(sdk.module)
        importlib.import_module("anyio._backends._trio")  # the SDKs would do it on the loop
        self._sdk = sdk
        self._lost = (self._module.APIConnectionError, self._http.RequestError)
        # Anthropic's paths begin with /v1, which people also write into its base URL.
        self._url = url.rstrip("/").removesuffix("/v1") if sdk is ANTHROPIC else url
        parts = urlsplit(url)
        self._shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        # Loading certificates is slow, and plain HTTP has no use for them.
        plain = parts.scheme == "http"
        self._tls = (
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if plain else self._http.create_ssl_context()
        )
        self._clients: list[Any] = []
        self._free: list[Any] = []
        self._add_client()
        self._options = {"headers": self._headers(name, provider)}

    async def stream(self, path: str, body: bytes, reply: Reply) -> None:
        """Post `body`, and feed the answer to `reply`. Cancelling closes the connection."""
        if not self._free:
            self._add_client()
        client = self._free.pop()
        try:
            # `post` with bytes skips the SDK's walk over the parameters, and its typed events.
            response = await client.post(
                path, cast_to=self._http.Response, content=body, options=self._options, stream=True
            )
            await self._read(response, reply)
        except _BadStatus as bad:
            raise bad.verdict from None
        except self._lost as error:
            if isinstance(error.__cause__, _BadStatus):  # Anthropic's SDK wraps what a hook raises
                raise error.__cause__.verdict from None
            message = f"no answer from {self._shown} ({_root_cause(error)})"
            passing = lacks_descriptors(error)
            raise ModelError(message, Failure.UNAVAILABLE, transient=passing) from None
        finally:
            self._free.append(client)

    async def aclose(self) -> None:
        for client in self._clients:
            await client.close()

    async def _raise_for_status(self, response: Any) -> None:
        """A hook that gets to an error's body before the SDK, which would read all of it."""
        if response.is_success:
            return
        body = b""
        with suppress(*self._lost), trio.move_on_after(_ERROR_BODY_SECONDS) as reading:
            async for chunk in response.aiter_bytes():
                body += chunk[: _ERROR_BODY_BYTES - len(body)]
                if len(body) == _ERROR_BODY_BYTES:
                    reading.cancel()  # see `_read` for why this isn't a break
        raise _BadStatus(classify(error_body(body), response.status_code, response.headers))

    async def _read(self, response: Any, reply: Reply) -> None:
        # The SDKs' nested generators close only when an exception starts in the innermost.
        # So the loop is never left from here: it is cancelled, and the failure is raised after.
        failure: BaseException | None = None
        try:
            with trio.CancelScope() as reading:
                async for chunk in response.aiter_bytes():
                    if failure or reply.over:
                        continue
                    try:
                        reply.feed(chunk)
                    except BaseException as error:
                        failure = error
                        reading.cancel()
                    if reply.over:
                        # Reading to the end frees the connection for reuse, but isn't worth a wait.
                        reading.relative_deadline = _DRAIN_SECONDS
        except self._lost as error:
            if not failure and not reply.whole:
                message = f"the connection to {self._shown} broke mid-reply ({_root_cause(error)})"
                failure = ModelError(message, Failure.UNAVAILABLE)
        if failure:
            raise failure
        reply.feed(b"\n\n")
        if reply.start is not None:
            raise self._no_events(reply.start, response.headers.get("content-type", "no type"))

    def _no_events(self, start: bytes, content_type: str) -> ModelError:
        try:
            return classify(msgspec.json.decode(start)["error"])
        except (ValueError, LookupError, TypeError):
            message = f"{self._shown} answered with no events ({content_type})"
            hint = "" if "event-stream" in content_type else "; check the baseUrl and api"
            return ModelError(message + hint, Failure.UNAVAILABLE)

    def _add_client(self) -> None:
        limits = self._http.Limits(max_connections=None, keepalive_expiry=_IDLE_SECONDS)
        client_type: Callable[..., Any] = getattr(self._module, self._sdk.client)
        client = client_type(
            api_key="unused",  # it stops the search of the environment; `_headers` has the key
            base_url=self._url,
            max_retries=0,
            timeout=self._http.Timeout(None, connect=_CONNECT_SECONDS),
            # Unlike the SDKs' own, this client follows no redirect, which could carry a key away.
            http_client=self._http.AsyncClient(
                verify=self._tls, limits=limits, event_hooks={"response": [self._raise_for_status]}
            ),
            **self._sdk.options,
        )
        self._clients.append(client)
        self._free += [client] * _STREAMS_PER_CLIENT

    def _headers(self, name: str, provider: Provider) -> dict[str, object]:
        omit = self._module.omit
        own: dict[str, str] = {}
        if key := provider.api_key:
            # Servers that imitate Anthropic's differ in which of the two forms they read.
            if not self._url.startswith("https://api.anthropic.com"):
                own["authorization"] = f"Bearer {key}"
            if self._sdk is ANTHROPIC:
                own["x-api-key"] = str(key)
        if self._sdk is ANTHROPIC:
            own["anthropic-version"] = _ANTHROPIC_VERSION
        own |= {h.lower(): str(value).strip() for h, value in provider.headers.items() if value}
        if not all(value.isascii() and value.isprintable() for value in own.values()):
            problem = "the API key or a header holds a line break or a character outside ASCII"
            raise ModelError(problem, Failure.AUTH)
        # The SDKs add headers from variables such as OPENAI_ORG_ID and ANTHROPIC_CUSTOM_HEADERS.
        # Those are meant for the provider of the same name, and no other may see them.
        defaults = [header.lower() for header in self._clients[0].default_headers]
        unwanted = [
            header
            for header in (*defaults, "x-stainless-retry-count", "x-stainless-timeout")
            if header.startswith("x-stainless")
            or (name != self._sdk.module and header not in _PROTOCOL_HEADERS)
        ]
        return dict.fromkeys([*unwanted, "authorization"], omit) | own


def _root_cause(error: BaseException) -> str:
    """The libraries wrap an error such as "connection refused" in several vaguer ones."""
    if isinstance(error, BaseExceptionGroup):
        return _root_cause(error.exceptions[0])
    cause = error.__cause__ or error.__context__
    ours = not isinstance(cause, Exception) or isinstance(cause, trio.TooSlowError)
    return describe(error) if cause is None or ours else _root_cause(cause)

"""Puts the server together."""

import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from subagents.client.backend import Backend, token_digest
from subagents.client.backends.remote.answerer import Answerer
from subagents.client.handles.supervisor import Supervisor
from subagents.client.introductions import Advertise
from subagents.errors import ConfigError, SubagentsError
from subagents.runloop import open_plain_nursery, run_blocking
from subagents.server.address import Address, choose_token, published
from subagents.server.http import listener
from subagents.server.http.clients import clients_route
from subagents.server.http.guard import Guard, host_names
from subagents.server.http.replies import over_http, refusal
from subagents.server.http.tokens import Tokens
from subagents.server.mcp.http import McpEndpoint
from subagents.server.routes.api import Api
from subagents.server.routes.markdown import markdown_route
from subagents.server.routes.metrics import Metrics
from subagents.server.routes.openapi import with_openapi
from subagents.server.routes.route import status_of

_TENANTS_APPS = 256
_OPEN_ROUTES = ("/health",)
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


async def run(
    supervisor: Supervisor,
    host: str,
    port: int,
    token: str | None,
    task_status: trio.TaskStatus[Address],
) -> None:
    config = supervisor._backend.config
    settings, state_dir = config.document.server, supervisor.state_dir
    if problem := config.unresolved(settings.public_url):
        raise ConfigError(f"server.publicUrl: {problem}")
    token = await run_blocking(choose_token, token, config, state_dir)
    pages, metrics = await run_blocking(_dashboard), Metrics()
    with ExitStack() as stack:
        listeners = await listener.bind(host, port)
        address = Address(stack.enter_context(listener.url_of(listeners)), token)
        if state_dir:
            await run_blocking(stack.enter_context, published(address, state_dir))
        stream = stack.enter_context(supervisor.events(buffer=100_000, text=False))
        async with open_plain_nursery() as nursery:
            mcp = McpEndpoint(supervisor, nursery, settings.max_request_bytes)

            @lru_cache(maxsize=_TENANTS_APPS)
            def app_for(tenant: str | None) -> Starlette:
                """A tenant gets the same routes, on a backend that has only its own runs."""
                backend = supervisor._within(tenant)
                routes = [*Api(backend, nursery).routes(), metrics.route(backend), markdown_route()]
                routes = with_openapi(routes, _OPEN_ROUTES)
                clients = clients_route(Answerer(backend, nursery))
                return Starlette(
                    routes=[*map(over_http, routes), clients, Route("/mcp", mcp), *pages],
                    exception_handlers={SubagentsError: _explain, HTTPException: _explain},
                )

            guard = Guard(
                app_for,
                Tokens(supervisor._backend, {token_digest(token)}),
                bound_host=host,
                allowed_hosts=host_names([*settings.allowed_hosts, settings.public_url or ""]),
                max_bytes=settings.max_request_bytes,
                open_paths={*_OPEN_ROUTES, *(page.path for page in pages)},
            )
            public = Address(settings.public_url or address.url, token)
            async with mcp.manager.run(), _advertised(supervisor._backend, public):
                nursery.start_soon(listener.accept, listeners, guard)
                task_status.started(address)
                async for event in stream:
                    metrics.count(event)
                nursery.cancel_scope.cancel()


@asynccontextmanager
async def _advertised(backend: Backend, address: Address) -> AsyncIterator[None]:
    """Put the address in the lease, for other machines, while this process owns the store."""
    key = secrets.token_urlsafe(32)
    await backend.call(Advertise(address.url, key, token_digest(address.token)))
    try:
        yield
    finally:
        with trio.CancelScope(shield=True), suppress(SubagentsError):
            await backend.call(Advertise())


def _dashboard() -> list[Route]:
    """The page's own files. They hold no data, so a browser may have them without the token."""

    async def page(content: bytes, media_type: str, _: Request) -> Response:
        return Response(content, media_type=media_type)

    return [
        Route(
            "/" if file.name == "index.html" else f"/dashboard/{file.name}",
            partial(page, file.read_bytes(), _MEDIA_TYPES[file.suffix]),
        )
        for file in (Path(__file__).parents[1] / "dashboard").iterdir()
        if file.suffix in _MEDIA_TYPES
    ]


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path'][:200]}: {error.detail}"
        return refusal(error.status_code, message, error.headers)
    assert isinstance(error, SubagentsError)
    return refusal(status_of(error), str(error))

"""A web service with two customers. Serve `app` with any ASGI server on asyncio."""

import os
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.routing import Route

from subagents import InvalidRequest
from subagents.aio import open_supervisor

TENANTS = ("acme", "bolt")


async def credentials(tenant, provider):
    return os.environ.get(f"{tenant}_{provider}_KEY".upper())


@asynccontextmanager
async def lifespan(app):
    config = os.environ.get("SUBAGENTS_CONFIG")
    async with open_supervisor(config, state_dir="state", credentials=credentials) as supervisor:
        app.state.supervisor = supervisor
        yield


def requester(request):
    # A proxy in front signs the customer in, and sets this header.
    if (tenant := request.headers.get("x-customer")) not in TENANTS:
        raise HTTPException(401)
    return request.app.state.supervisor.requester("web", tenant=tenant)


async def start(request):
    run = await requester(request).spawn((await request.body()).decode())
    return JSONResponse({"id": run.run_id})


async def result(request):
    try:
        run = await requester(request).find(request.path_params["id"])
    except InvalidRequest:
        raise HTTPException(404) from None
    return JSONResponse({"result": (await run.wait()).result})


routes = [Route("/jobs", start, methods=["POST"]), Route("/jobs/{id}", result)]
app = Starlette(routes=routes, lifespan=lifespan)

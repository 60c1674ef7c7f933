"""The FastAPI application."""

import asyncio

from fastapi import FastAPI

from remory import __version__
from remory.gateway.console.router import ROUTERS as CONSOLE_ROUTERS
from remory.gateway.guard import Guard, Keys
from remory.gateway.proxy import Proxy
from remory.gateway.responses import documented, explain_errors
from remory.gateway.routes import (
    copies,
    health,
    jobs,
    mcp,
    memories,
    proxy,
    recall,
    sessions,
    stats,
)
from remory.settings import GatewaySettings
from remory.tenant import Backend

API_ROUTERS = (
    jobs.router,
    memories.router,
    sessions.router,
    copies.router,
    stats.router,
    recall.router,
    proxy.router,
)


def create_app(backend: Backend, settings: GatewaySettings, keys: Keys) -> FastAPI:
    mcp_app = mcp.mcp_app(backend)
    app = FastAPI(
        title="REMORY",
        summary="Context compaction for long-running agents.",
        version=__version__,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        lifespan=mcp_app.router.lifespan_context,
    )
    app.state.backend = backend
    app.state.probes = health.Probes(backend)
    app.state.proxy = Proxy(settings) if settings.upstream_url else None
    app.state.draining = asyncio.Event()
    app.state.keys = keys
    app.add_middleware(Guard, keys, backend.settings, settings.max_body_bytes)
    explain_errors(app)
    app.include_router(health.router)
    for router in CONSOLE_ROUTERS:
        app.include_router(router)
    app.router.routes += mcp_app.routes
    for router in API_ROUTERS:
        app.include_router(router, responses=documented(401, 404, 422, 503))
    return app

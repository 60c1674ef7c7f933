"""The FastAPI application."""

import asyncio
from importlib.metadata import version

from fastapi import FastAPI

from remory.client.client import Client
from remory.gateway.dependencies import Tenants
from remory.gateway.guard import Guard, Keys
from remory.gateway.proxy import Proxy
from remory.gateway.responses import documented, explain_errors
from remory.gateway.routes import chat, health, jobs, memories, recall, sessions
from remory.settings import GatewaySettings

API_ROUTERS = (jobs.router, memories.router, sessions.router, recall.router, chat.router)


def create_app(client: Client, settings: GatewaySettings, keys: Keys) -> FastAPI:
    app = FastAPI(
        title="REMORY",
        summary="Context compaction for long-running agents.",
        version=version("remory-service"),
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.tenants = Tenants(client)
    app.state.probes = health.Probes(client)
    app.state.proxy = Proxy(settings) if settings.upstream_url else None
    app.state.draining = asyncio.Event()
    app.add_middleware(Guard, keys, client._settings.tenant, settings.max_body_bytes)
    explain_errors(app)
    app.include_router(health.router)
    for router in API_ROUTERS:
        app.include_router(router, responses=documented(401, 404, 422, 503))
    return app

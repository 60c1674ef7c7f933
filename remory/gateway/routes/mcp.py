"""`/mcp`: the recall tools over MCP's streamable HTTP."""

from mcp.server.mcpserver import Context
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.requests import Request

from remory.gateway.dependencies import session_in_header
from remory.mcp_server import Caller, create_server
from remory.tenant import Backend, Tenant


def mcp_app(backend: Backend) -> Starlette:
    """Return an application whose routes and lifespan the gateway takes over."""

    def caller_of(context: Context) -> Caller:
        request = context.request_context.request
        assert isinstance(request, Request)
        session = session_in_header(request.headers.get("x-remory-session", ""))
        return Caller(Tenant(request.state.tenant, backend), session)

    return create_server(caller_of).streamable_http_app(
        # With no state and no stream, any replica can answer any request, and can drain.
        stateless_http=True,
        json_response=True,
        json_cancel_on_disconnect=True,
        # The guard has checked the key, or else the host and the origin. The SDK's own check
        # would refuse every host but localhost.
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )

"""`remory serve` and `remory mcp`."""

import sys
from functools import cache
from typing import Annotated

import typer

from remory.arguments import check_session
from remory.cli.options import (
    HostOption,
    JsonFlag,
    PortOption,
    clear_errors,
    needs_extra,
    print_json,
    say,
)
from remory.tenant import Tenant


def serve(
    host: HostOption = "127.0.0.1",
    port: PortOption = 8080,
    as_json: JsonFlag = False,
) -> None:
    """Serve the HTTP API, and with REMORY_UPSTREAM_URL the proxy, until stopped."""

    def announce(url: str) -> None:
        if as_json:
            print_json({"url": url})
        else:
            say(f"Serving on {url}: the console is at /console and the API's reference at /docs")
        sys.stdout.flush()

    with clear_errors(as_json):
        with needs_extra("gateway"):
            from remory.gateway import server
        server.serve(host, port, announce)


def mcp(
    session: Annotated[
        str | None, typer.Option(help="The one session to serve. By default each call names one.")
    ] = None,
) -> None:
    """Serve search, research and handover notes to an MCP client, on stdin and stdout."""
    with clear_errors(as_json=False):
        with needs_extra("mcp"):
            from remory.mcp_server import Caller, create_server
        if session is not None:
            check_session(session)
    # A client starts this once, perhaps before the stack. So only a call looks for the services.
    connect = cache(Tenant.connect)
    create_server(lambda _: Caller(connect(), session or "")).run("stdio")

"""`remory serve`."""

import sys
from typing import Annotated

import typer

from remory.cli.options import JsonFlag, clear_errors, needs_extra, print_json, say


def serve(
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs REMORY_API_KEYS.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8080,
    as_json: JsonFlag = False,
) -> None:
    """Serve the HTTP API, and with REMORY_UPSTREAM_URL the proxy, until stopped."""

    def announce(url: str) -> None:
        if as_json:
            print_json({"url": url})
        else:
            say(f"Serving on {url}, with the API's reference at {url}/docs")
        sys.stdout.flush()

    with clear_errors(as_json):
        with needs_extra("gateway"):
            from remory.gateway import server
        server.serve(host, port, announce)

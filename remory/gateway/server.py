"""Binding a port, serving the application, and draining on SIGTERM."""

import asyncio
import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from remory.errors import ConfigError
from remory.gateway.app import create_app
from remory.gateway.guard import Keys, is_loopback
from remory.settings import GatewaySettings, find_services, load
from remory.tenant import Backend
from worker.logs import configure_logging

# Longer than a load balancer's, which might otherwise send a request into a closing connection.
_KEEP_ALIVE_S = 75
# Waiting jobs poll S3 in the loop's own threads, which also look up the upstream's name.
_LOOP_THREADS = 64
_BACKLOG = 2048


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, draining: asyncio.Event, announce: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._draining = draining
        self._announce = announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_LOOP_THREADS))
        await super().startup(sockets)
        self._announce()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._draining.set()
        await super().shutdown(sockets)


def serve(host: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve until SIGTERM, and then drain. `announce` gets the URL once requests are served."""
    settings = load(GatewaySettings)
    keys = Keys(settings)
    if not len(keys) and not is_loopback(host):
        raise ConfigError(
            "without keys the server binds to loopback only: "
            f"set REMORY_API_KEYS to serve on {host!r}"
        )
    app = create_app(Backend(find_services()), settings, keys)
    configure_logging()
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=settings.gateway_drain_s,
    )
    with _listen(host, port) as listener:
        url_host = f"[{host}]" if ":" in host else host
        url = f"http://{url_host}:{listener.getsockname()[1]}"
        server = _Server(config, app.state.draining, lambda: announce(url))
        # Uvicorn raises the signal again after draining, so a clean stop would look like a crash.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    # Connections inherit this. Without it, a body waits for its headers' acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

"""Whether a worker is alive, ready, and able to take work."""

import multiprocessing
import re
import socket
import time
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import structlog
from celery import bootsteps

from remory.errors import ConfigError, RemoryError
from remory.jobs.connection import translated_errors
from remory.jobs.queue import REDIS_IS_FULL, Queue
from remory.settings import ServiceSettings, load
from remory.store.bucket import Bucket
from remory.store.keys import ROOT_PREFIX
from worker.repeating import start_repeating

_LONGEST_SILENCE_S = 30
_TICK_S = 1
_CONNECT_TIMEOUT_S = 3
_GRPC_DEFAULT_PORT = 443
_GRPC_SCHEME = re.compile(r"^(dns|ipv4|ipv6):(?!\d+$)")

log = structlog.get_logger()


class Pulse:
    """A heartbeat, which only the loop that does the process's work may beat."""

    def __init__(self) -> None:
        self.beat()

    def beat(self) -> None:
        self._at = time.monotonic()

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._at


PULSE = Pulse()


class Probes:
    """Answers /healthz and /readyz, for a worker or the sweeper: what is wrong, or else None."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def why_not_alive(self) -> str | None:
        stall = _why_stalled()
        # The loop also stands still while Redis is away, which no restart would mend.
        return stall if stall and not self._why_no_redis() else None

    def why_not_ready(self) -> str | None:
        """This holds back a rollout whose new pods have a wrong address or wrong credentials."""
        return self._why_no_redis() or self._why_full() or self._why_no_s3() or _why_stalled()

    def _why_no_redis(self) -> str | None:
        try:
            with translated_errors():
                self._queue.redis.ping()
        except RemoryError as error:
            return str(error)
        return None

    def _why_full(self) -> str | None:
        try:
            return None if self._queue.has_room() else REDIS_IS_FULL
        except RemoryError as error:
            return str(error)

    def _why_no_s3(self) -> str | None:
        try:
            self._bucket.first_key(ROOT_PREFIX)
        except RemoryError as error:
            return str(error)
        return None

    @cached_property
    def _bucket(self) -> Bucket:
        return Bucket(load(ServiceSettings))


class EngineWatch:
    """Waits up to `wait_s` for Triton's port to open, each time that it is found closed.

    An open port is enough: Triton opens it once its models are loaded, and Kubernetes names only
    the replicas that are ready.
    """

    def __init__(self, url: str, wait_s: float) -> None:
        self.address = _host_and_port(url)
        self.is_awaited = False
        self._wait_s = wait_s
        self._away_since: float | None = None

    def look(self) -> None:
        """Try the port, and update `is_awaited`."""
        if self._is_listening():
            self._away_since = None
            is_awaited = False
            event = "engine_found"
        else:
            self._away_since = self._away_since or time.monotonic()
            is_awaited = time.monotonic() - self._away_since < self._wait_s
            event = "engine_awaited" if is_awaited else "engine_wait_over"
        if is_awaited != self.is_awaited:
            log.info(event)
        self.is_awaited = is_awaited

    def _is_listening(self) -> bool:
        # Not over gRPC, because this process forks.
        try:
            socket.create_connection(self.address, _CONNECT_TIMEOUT_S).close()
        except OSError:
            return False
        return True


class Intake:
    """Holds a worker back from taking jobs while the engine is away. Make it before the pool forks.

    A job's attempts last about three minutes, and a large model takes far longer to load. A job
    that is not claimed spends none of them.
    """

    def __init__(self, triton_url: str, engine_wait_s: float) -> None:
        self._engine = EngineWatch(triton_url, engine_wait_s) if engine_wait_s else None
        # Shared with the pool's children, whose threads start claiming before the first look.
        self._is_closed = multiprocessing.RawValue("b", self._engine is not None)

    @property
    def is_open(self) -> bool:
        return not self._is_closed.value

    def start(self, consumer: Any) -> None:
        """Begin to beat the pulse from the loop of Celery's consumer, and to watch the engine."""
        start_repeating("pulse", _TICK_S, lambda: consumer.call_soon(PULSE.beat))
        engine = self._engine
        if engine is None:
            return

        def steer() -> None:
            # On every tick, since reconnecting to Redis makes a new task consumer.
            tasks = consumer.task_consumer
            if consumer.blueprint.state != bootsteps.RUN or not tasks:  # type: ignore[attr-defined]
                return
            if engine.is_awaited:
                tasks.cancel()
            else:
                tasks.consume()

        def tick() -> None:
            engine.look()
            self._is_closed.value = engine.is_awaited
            consumer.call_soon(steer)

        # Celery's loop has not begun, so a worker that starts during the wait takes nothing either.
        engine.look()
        steer()
        start_repeating("engine", _TICK_S, tick)


def _why_stalled() -> str | None:
    silent_s = PULSE.silent_s
    if silent_s > _LONGEST_SILENCE_S:
        return f"the main loop has stood still for {silent_s:.0f} s"
    return None


def _host_and_port(url: str) -> tuple[str, int]:
    """Return where gRPC connects for a target such as `triton`, `[::1]:81` or `dns:///triton:81`."""
    addresses = _GRPC_SCHEME.sub("", url).rpartition("/")[2]
    try:
        parts = urlsplit(f"//{addresses.partition(',')[0]}")
        if parts.hostname and not url.startswith("unix:/"):
            return parts.hostname, parts.port or _GRPC_DEFAULT_PORT
    except ValueError:
        pass
    raise ConfigError(
        f"REMORY_ENGINE_WAIT_S needs a REMORY_TRITON_URL like host:port, and it is {url!r}"
    )

"""Watching the loop in which a worker takes messages, and holding it back while the engine is away.

A job's attempts last about three minutes, and a large model takes far longer to load. A job that is not claimed
spends none of them.
"""

import multiprocessing
import socket
import time
from typing import Any

import structlog
from celery import bootsteps

from remory.settings import IntakeSettings, ServiceSettings, load
from worker.probes import PULSE
from worker.repeating import start_repeating

_TICK_S = 1
_CONNECT_TIMEOUT_S = 3

log = structlog.get_logger()
settings = load(IntakeSettings)
# Shared with the pool's children, whose threads claim research and indexing. They start before the first look.
_is_engine_awaited = multiprocessing.RawValue("b", bool(settings.engine_wait_s))


def may_take_work() -> bool:
    return not _is_engine_awaited.value


class EngineWatch:
    """Triton opens its port once its models are loaded, and Kubernetes names only the replicas that are ready."""

    def __init__(self, url: str, wait_s: float) -> None:
        host, _, port = url.rpartition("/")[2].rpartition(":")
        self._host, self._port, self._wait_s = host.strip("[]"), port, wait_s
        self._away_since: float | None = None
        self.is_awaited = False

    def look(self) -> None:
        self._away_since = None if self._is_listening() else self._away_since or time.monotonic()
        is_awaited = self._away_since is not None and time.monotonic() - self._away_since < self._wait_s
        if is_awaited != self.is_awaited:
            log.info("engine_awaited" if is_awaited else "engine_wait_over" if self._away_since else "engine_found")
        self.is_awaited = is_awaited

    def _is_listening(self) -> bool:
        # Not over gRPC, because this process forks.
        try:
            socket.create_connection((self._host, int(self._port)), _CONNECT_TIMEOUT_S).close()
        except OSError:
            return False
        return True


def watch_intake(sender: Any) -> None:
    """`sender` is Celery's consumer, as the worker becomes ready."""
    start_repeating("pulse", _TICK_S, lambda: sender.call_soon(PULSE.beat))
    if not settings.engine_wait_s:
        return
    engine = EngineWatch(load(ServiceSettings).require("triton_url"), settings.engine_wait_s)

    def steer() -> None:
        # On every tick, since a reconnection to Redis makes a new consumer. Both calls are safe to repeat.
        if sender.blueprint.state == bootsteps.RUN and (consumer := sender.task_consumer):  # type: ignore[attr-defined]
            (consumer.cancel if engine.is_awaited else consumer.consume)()

    def tick() -> None:
        engine.look()
        _is_engine_awaited.value = engine.is_awaited
        sender.call_soon(steer)

    # The loop has not begun, so a worker that starts during the wait takes nothing either.
    engine.look()
    steer()
    start_repeating("engine", _TICK_S, tick)

"""Checking the local stack's services. The base install can, and `local` adds detail."""

import socket
from dataclasses import dataclass
from importlib.util import find_spec

from kombu.exceptions import OperationalError
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from remory.engine.probe import why_not_serving
from remory.errors import RemoryError, UnavailableError
from remory.jobs.wakeup import make_app
from remory.local.state import HOST, SERVICES, WORKER_NODE, StackState
from remory.settings import LocalSettings
from remory.store.bucket import Bucket

_CHECK_TIMEOUT_S = 3
_PING_TIMEOUT_WHILE_STARTING_S = 0.5


@dataclass(frozen=True, kw_only=True)
class ServiceStatus:
    running: bool
    detail: str
    address: str | None = None
    """None if the service is stopped, as opposed to failing."""
    pid: int | None = None


_STOPPED = ServiceStatus(running=False, detail="stopped")
NOT_NEEDED = ServiceStatus(running=False, detail="not needed: memories are text only")


def stack_status(settings: LocalSettings) -> dict[str, ServiceStatus]:
    state = StackState.read(settings.state_file)
    return {name: _status_of(name, state, settings) if state else _STOPPED for name in SERVICES}


def is_all_running(services: dict[str, ServiceStatus]) -> bool:
    return all(service.running or service == NOT_NEEDED for service in services.values())


def check_service(name: str, state: StackState, *, is_starting: bool = False) -> str:
    """Return a line about the service. Raises a `RemoryError` unless it answers."""
    if name == "s3":
        Bucket(state.services).create_if_missing()
        return "MinIO"
    if name == "triton":
        return _check_engine(state)
    try:
        return _check_redis(state) if name == "redis" else _check_worker(state, is_starting)
    except (RedisError, OperationalError) as error:
        raise UnavailableError(str(error)) from error


def _status_of(name: str, state: StackState, settings: LocalSettings) -> ServiceStatus:
    if name not in state.running_services:
        return NOT_NEEDED if settings.connection_file.exists() else _STOPPED
    pid = None
    if find_spec("psutil"):
        from remory.local import processes

        found = processes.find(state.label(name))
        if not found:
            return _STOPPED
        pid = found[0].pid
    elif not settings.connection_file.exists():
        return _STOPPED

    address = state.address(name) if name in state.ports else None
    try:
        detail = check_service(name, state)
    except RemoryError as error:
        return ServiceStatus(running=False, detail=str(error), address=address, pid=pid)
    return ServiceStatus(running=True, detail=detail, address=address, pid=pid)


def _check_redis(state: StackState) -> str:
    url = state.services.require("redis_url")
    with Redis.from_url(url, socket_timeout=_CHECK_TIMEOUT_S, retry=Retry(NoBackoff(), 0)) as redis:
        redis.ping()
    return "Redis"


def _check_worker(state: StackState, is_starting: bool) -> str:
    timeout_s = _PING_TIMEOUT_WHILE_STARTING_S if is_starting else _CHECK_TIMEOUT_S
    with make_app(state.services) as app:
        replies = app.control.broadcast(
            "describe_worker", destination=[WORKER_NODE], reply=True, timeout=timeout_s
        )
    if not replies:
        raise UnavailableError("it does not answer a ping")
    # A worker of an earlier release replies that it does not know the command.
    return str(replies[0][WORKER_NODE].get("ok", "Celery"))


def _check_engine(state: StackState) -> str:
    reason = state.without_triton
    server = f"The engine runs without Triton ({reason})" if reason else "Triton"
    try:
        from remory.engine.client import TritonClient
    except ModuleNotFoundError:
        _check_engine_without_grpc(state)
        return server
    served = TritonClient(state.services).describe(_CHECK_TIMEOUT_S)
    model = served.model
    network = model.checkpoint or "no checkpoint"
    return f"{server}: {model.actor} with {network}, {model.dtype} on {served.device}"


def _check_engine_without_grpc(state: StackState) -> None:
    if not state.without_triton:
        problem = why_not_serving(state.address("triton_http"))
        if problem:
            raise UnavailableError(problem)
        return
    # The plain server speaks only gRPC, but it opens its port only once the model is loaded.
    try:
        socket.create_connection((HOST, state.ports["triton"]), _CHECK_TIMEOUT_S).close()
    except OSError as error:
        raise UnavailableError(f"the engine did not answer: {error}") from error

"""The Celery app and its one task."""

import random
from functools import cache
from typing import Any, NamedTuple

import structlog
from celery import Task, signals
from redis import Redis

# Imported before the pool forks, so that each child does not spend seconds on it during its first job.
from transformers import AutoTokenizer  # noqa: F401

from remory.engine.client import TritonClient
from remory.errors import ConfigError, RemoryError, UnavailableError
from remory.jobs.lease import session_lease
from remory.jobs.queue import COMPACT_TASK, make_app
from remory.jobs.records import JobLog
from remory.settings import ServiceSettings, WorkerSettings, load
from remory.store.bucket import Bucket
from remory.store.session import Session
from worker.attempts import attempt
from worker.logs import configure_logging

_LEASE_WAIT_S = 1
_LONGEST_BACKOFF_S = 30

log = structlog.get_logger()
services = load(ServiceSettings)
settings = load(WorkerSettings)
for required in ("s3_bucket", "triton_url"):
    services.require(required)
app = make_app(services.require("redis_url"))


class Connections(NamedTuple):
    redis: Redis
    bucket: Bucket
    engine: TritonClient


@cache
def _connections() -> Connections:
    """Opened on first use in each pool child, because a gRPC channel must not cross a fork."""
    redis = Redis.from_url(services.require("redis_url"), socket_timeout=10, socket_connect_timeout=5)
    return Connections(redis, Bucket(services), TritonClient(services))


@signals.celeryd_init.connect
@signals.setup_logging.connect
def _set_up_logging(loglevel: int | str | None = None, **_: Any) -> None:
    configure_logging(loglevel or "INFO")


# Attempts are counted in the job's record, which survives a killed worker; Celery's own count does not.
@app.task(name=COMPACT_TASK, bind=True, max_retries=None)
def compact(task: "Task[..., None]", *, tenant: str, session: str, generation: str, job: str) -> None:
    with structlog.contextvars.bound_contextvars(tenant=tenant, session=session, job=job):
        try:
            wait_s = _run(JobLog(Session(_connections().bucket, tenant, session, generation), job))
        except (UnavailableError, ConfigError) as error:
            # S3 cannot be written, so the job cannot even fail. It waits for the outage or the credentials to be fixed.
            log.warning("job_postponed", error=str(error))
            wait_s = _backoff_s(task.request.retries)
        except RemoryError as error:
            log.error("job_unreadable", error=str(error))
            return
    if wait_s is not None:
        raise task.retry(countdown=wait_s)


def _run(job: JobLog) -> float | None:
    """None if the job has ended, or else the seconds to wait before coming back to it."""
    connections = _connections()
    with session_lease(connections.redis, job.session) as is_ours:
        if not is_ours:
            return _LEASE_WAIT_S
        state = attempt(job, connections.engine, settings)
    return None if state.has_ended else _backoff_s(state.attempt)


def _backoff_s(failures: int) -> float:
    return min(2.0 ** min(failures, 10), _LONGEST_BACKOFF_S) * random.uniform(0.75, 1)

"""The queue in Redis. A message only names a job; everything else is in S3."""

from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery
from kombu.exceptions import OperationalError
from redis import RedisError

from remory.errors import UnavailableError
from remory.jobs.records import JobLog

QUEUE = "remory"
COMPACT_TASK = "remory.compact"

# How long a dead worker's job stays hidden. A job that outlasts it is delivered again, and waits on the lease.
_VISIBILITY_TIMEOUT_S = 60


def make_app(redis_url: str) -> Celery:
    # The agent may have a Celery app of its own, which must stay the current one.
    app = Celery("remory", set_as_current=False)
    broker_url = _verifying(redis_url)
    app.conf.update(
        # Set apart from broker_url, which the agent's own CELERY_BROKER_URL would override.
        broker_read_url=broker_url,
        broker_write_url=broker_url,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options={
            "visibility_timeout": _VISIBILITY_TIMEOUT_S,
            "unacked_restore_interval": 1,
            "unacked_restore_throttle": 1,
            "unacked_mutex_expire": 30,
            "socket_connect_timeout": 5,
            "socket_timeout": 30,
        },
        task_default_queue=QUEUE,
        task_ignore_result=True,
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        worker_prefetch_multiplier=1,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    return app


def _verifying(redis_url: str) -> str:
    """A TLS address that checks the certificate and its host name, unless it says outright not to.

    Left to itself, Celery accepts any certificate. The defaults go into the URL because kombu does not merge:
    one `ssl_` parameter there replaces the whole of `broker_use_ssl`.
    """
    parts = urlsplit(redis_url)
    if parts.scheme != "rediss":
        return redis_url
    options = {"ssl_cert_reqs": "required", **dict(parse_qsl(parts.query))}
    if options["ssl_cert_reqs"] not in ("none", "CERT_NONE"):
        options.setdefault("ssl_check_hostname", "true")
    return parts._replace(query=urlencode(options)).geturl()


def publish(app: Celery, job: JobLog) -> None:
    session = job.session
    names = {"tenant": session.tenant, "session": session.id, "generation": session.generation, "job": job.id}
    try:
        app.send_task(COMPACT_TASK, kwargs=names, ignore_result=True)
    except (OperationalError, RedisError) as error:
        raise UnavailableError(f"Redis did not take the job, so submit it again: {error}") from error

"""All that touches Celery.

Its messages name no job. Each only wakes a worker, which then claims a job from our own queue.
"""

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from kombu.exceptions import OperationalError
from redis import RedisError

from remory.jobs.connection import (
    connection_url,
    master_name,
    sentinel_options,
    socket_timeouts,
    tls_options,
)
from remory.settings import ServiceSettings

if TYPE_CHECKING:
    from celery import Celery

CELERY_QUEUE = "remory"
COMPACT_TASK = "remory.compact"


class Waker:
    """Sends the messages that wake workers."""

    def __init__(self, settings: ServiceSettings) -> None:
        self._settings = settings

    def wake(self, count: int) -> None:
        # Within a second, some worker makes up for a message that is not sent now.
        with suppress(OperationalError, RedisError):
            for _ in range(count):
                self._app.send_task(COMPACT_TASK, ignore_result=True)

    @cached_property
    def _app(self) -> "Celery":
        return make_app(self._settings)


def make_app(settings: ServiceSettings) -> "Celery":
    """Make a Celery app that reaches Redis just as `open_redis` does."""
    from celery import Celery  # Slow to import, and a client that only fetches has no use for it.

    # The agent may have a Celery app of its own, which must stay the current one.
    app = Celery("remory", set_as_current=False)
    url = connection_url(settings)
    # A message that is lost or delivered twice does no harm. So acknowledgements stay out of
    # Redis, where one that timed out would cost the worker a slot for good.
    transport = {**socket_timeouts(settings), "ack_emulation": False}
    app.conf.broker_transport = "remory.jobs.transport:Transport"
    if settings.redis_sentinels:
        app.conf.broker_transport = "remory.jobs.transport:SentinelTransport"
        transport["master_name"] = master_name(url)
        transport["sentinel_kwargs"] = sentinel_options(settings, url)
        tls = {key: value for key, value in tls_options(url).items() if key != "ssl"}
        app.conf.broker_use_ssl = tls or None
        url = _sentinel_urls(url, settings.redis_sentinels)
    app.conf.update(
        # Not broker_url, which the agent's own CELERY_BROKER_URL would override.
        broker_read_url=url,
        broker_write_url=url,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options=transport,
        task_default_queue=CELERY_QUEUE,
        task_ignore_result=True,
        # With these two, a busy worker leaves messages to idle ones.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    return app


def _sentinel_urls(url: str, sentinels: str) -> str:
    """Write Celery's form: a URL for each sentinel, with the master's account and database."""
    parts = urlsplit(url)
    account, at_sign, _ = parts.netloc.rpartition("@")
    addresses = [each.strip() for each in sentinels.split(",")]
    return ";".join(f"sentinel://{account}{at_sign}{each}{parts.path}" for each in addresses)

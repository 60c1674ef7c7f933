"""All that touches Celery. Its messages name no job: each only wakes a worker, which then claims one from our queue."""

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from remory.jobs.connection import connection_url, master_name, sentinel_options, socket_timeouts, tls_options
from remory.settings import ServiceSettings

if TYPE_CHECKING:
    from celery import Celery

CELERY_QUEUE = "remory"
COMPACT_TASK = "remory.compact"


def make_app(settings: ServiceSettings) -> "Celery":
    from celery import Celery  # Slow to import, and a client that only fetches has no use for it.

    url = connection_url(settings)
    # A message only wakes a worker, so one that is lost or delivered twice does no harm. Acknowledgements
    # therefore stay out of Redis, where one that timed out would cost the worker a slot for good.
    transport = {**socket_timeouts(settings), "ack_emulation": False}
    # The agent may have a Celery app of its own, which must stay the current one.
    app = Celery("remory", set_as_current=False)
    if settings.redis_sentinels:
        transport |= {"master_name": master_name(url), "sentinel_kwargs": sentinel_options(settings, url)}
        app.conf.broker_use_ssl = {key: value for key, value in tls_options(url).items() if key != "ssl"} or None
        parts = urlsplit(url)
        account = "".join(parts.netloc.rpartition("@")[:2])
        url = ";".join(
            f"sentinel://{account}{each.strip()}{parts.path}" for each in settings.redis_sentinels.split(",")
        )
    app.conf.update(
        # Set apart from broker_url, which the agent's own CELERY_BROKER_URL would override.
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

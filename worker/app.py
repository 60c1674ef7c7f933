"""The Celery app and its one task."""

import multiprocessing
import time
from typing import Any

import structlog
from celery import signals

# Imported before the pool forks, so that each child does not spend seconds on it during its first job.
from transformers import AutoTokenizer  # noqa: F401

from remory.errors import ConfigError, UnavailableError
from remory.jobs.queue import Queue
from remory.jobs.wakeup import COMPACT_TASK, make_app
from remory.settings import ServiceSettings, WorkerSettings, load
from worker.chores import start_chores
from worker.claims import work_once
from worker.connections import connections
from worker.intake import watch_intake
from worker.logs import configure_logging
from worker.metrics import serve_metrics
from worker.recall import Recall

log = structlog.get_logger()
services = load(ServiceSettings)
settings = load(WorkerSettings)
for required in ("s3_bucket", "triton_url"):
    services.require(required)
recall = Recall(services, settings)
app = make_app(services)
# A child opens its connections before it reports for work, which can outlast the default on a busy machine.
app.conf.worker_proc_alive_timeout = 60

# Shared with the pool's children, which do not get the signal themselves.
_hand_back_at = multiprocessing.RawValue("d", float("inf"))


@signals.celeryd_init.connect
@signals.setup_logging.connect
def _set_up_logging(loglevel: int | str | None = None, **_: Any) -> None:
    configure_logging(loglevel or "INFO")


@signals.worker_process_init.connect
def _start_chores_in_child(**_: Any) -> None:
    # Not in the main process: it forks, and a lock held by another thread would stay locked in the child.
    start_chores(services, settings)
    recall.start()


@signals.worker_ready.connect
def _start_serving(sender: Any, **_: Any) -> None:
    watch_intake(sender)
    if not type(sender.pool).__module__.endswith(("prefork", "solo")):
        start_chores(services, settings)
        recall.start()
    if settings.metrics_port:
        try:
            serve_metrics(settings.metrics_host, settings.metrics_port, Queue(services))
        except ConfigError as error:
            log.error("metrics_not_served", error=str(error))


@signals.worker_shutting_down.connect
def _begin_drain(**_: Any) -> None:
    if settings.drain_timeout_s is not None:
        _hand_back_at.value = min(_hand_back_at.value, time.monotonic() + settings.drain_timeout_s)


# At the limit the child is killed, its lease lapses, and the job has spent an attempt.
@app.task(name=COMPACT_TASK, time_limit=settings.job_timeout_s)
def compact() -> None:
    try:
        if ended := work_once(connections(), settings, lambda: time.monotonic() >= _hand_back_at.value):
            recall.after_compaction(ended)
    except (UnavailableError, ConfigError) as error:
        log.warning("queue_unavailable", error=str(error))

"""The Celery app: its one task, and the threads that a worker runs beside its pool.

The task does compactions. Research, indexing and chores run in threads, so they take no pool slot.
"""

import math
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import structlog
from celery import signals
from celery.worker.control import inspect_command

from remory.errors import ConfigError, NewerFormatError, UnavailableError
from remory.jobs.pending import Pending
from remory.jobs.queue import Queue
from remory.jobs.wakeup import COMPACT_TASK, make_app
from remory.search.relay import Relay
from remory.settings import (
    EmbedderSettings,
    RecallSettings,
    ServiceSettings,
    WorkerSettings,
    load,
)
from remory.store.keys import Lane
from worker.chores import start_announcing_model, start_queue_chores
from worker.compaction.attempt import CompactionWork
from worker.connections import connections, model_without_engine
from worker.indexing import IndexWork, Pacer, answer_query
from worker.lanes import Work, work_once
from worker.logs import configure_logging
from worker.metrics import serve_metrics
from worker.repeating import start_repeating
from worker.research import ResearchWork
from worker.startup import (
    check_store,
    check_store_if_it_answers,
    how_it_counts,
    prepare_for_engine,
    prepare_without_engine,
)

_POLL_S = 0.5
_LISTEN_FOR_QUERY_S = 1
_REST_AFTER_EMBEDDER_FAULT_S = 10

log = structlog.get_logger()

# Settings are read as the module loads, so that a wrong one stops the worker at once.
services = load(ServiceSettings)
settings = load(WorkerSettings)
recall = load(RecallSettings)
# The embedder is one of Triton's models.
has_embedder = load(EmbedderSettings).is_on and not settings.without_engine
services.require("s3_bucket")
if settings.without_engine:
    intake = prepare_without_engine(services)
else:
    intake = prepare_for_engine(services)
check_store_if_it_answers(services)

app = make_app(services)
# A child connects before it reports for work, which can outlast the default on a busy machine.
app.conf.worker_proc_alive_timeout = 60

# Shared with the pool's children, which do not get the signal to shut down themselves.
_hand_back_at = multiprocessing.RawValue("d", math.inf)


# At the time limit the child is killed, its lease lapses, and the job has spent an attempt.
@app.task(name=COMPACT_TASK, time_limit=settings.job_timeout_s)
def compact() -> None:
    """Do the compaction whose turn it is. The message that woke the worker names none."""
    if _must_hand_back():
        return
    try:
        check_store(services)
        queue = connections().queue
        if work_once(queue, settings, _compaction_work):
            queue.wake()
    except (UnavailableError, ConfigError, NewerFormatError) as error:
        log.warning("queue_unavailable", error=str(error))


@inspect_command()
def describe_worker(_state: object) -> dict[str, str]:
    """Answer `remory status`, which asks for this by name."""
    if not settings.without_engine:
        return {"ok": "Celery"}
    return {"ok": f"Celery, without an engine: {how_it_counts(model_without_engine())}"}


@signals.celeryd_init.connect
@signals.setup_logging.connect
def _set_up_logging(loglevel: int | str | None = None, **_: Any) -> None:
    configure_logging(loglevel or "INFO")


@signals.worker_process_init.connect
def _start_threads_in_child(**_: Any) -> None:
    # Not in the main process: it forks, and a lock that another thread held would stay locked.
    _start_threads()


@signals.worker_ready.connect
def _start_serving(sender: Any, **_: Any) -> None:
    intake.start(sender)
    if settings.without_engine:
        served = model_without_engine()
        write = log.warning if served.why_estimated else log.info
        write("running_without_engine", tokens=how_it_counts(served))
    pool_sends_init = type(sender.pool).__module__.endswith(("prefork", "solo"))
    if not pool_sends_init:
        _start_threads()
    if settings.metrics_port:
        try:
            serve_metrics(settings.metrics_host, settings.metrics_port, Queue(services))
        except ConfigError as error:
            log.error("metrics_not_served", error=str(error))


@signals.worker_shutting_down.connect
def _begin_drain(**_: Any) -> None:
    if settings.drain_timeout_s is not None:
        _hand_back_at.value = min(_hand_back_at.value, time.monotonic() + settings.drain_timeout_s)


def _must_hand_back() -> bool:
    return time.monotonic() >= float(_hand_back_at.value)


def _compaction_work(pending: Pending) -> Work:
    return CompactionWork(pending, connections(), settings, _must_hand_back, has_embedder)


def _start_threads() -> None:
    shared = connections()
    start_announcing_model(shared.queue, shared.engine)
    start_queue_chores(shared.queue, shared.bucket, services, settings)
    _start_lane("research", lambda job: ResearchWork(job, shared, settings, recall, has_embedder))
    if has_embedder:
        pacer = Pacer(shared.queue, recall.index_busy_share)
        _start_lane("index", lambda job: IndexWork(job, shared, pacer, recall.atom_quantile))
        start_repeating("queries", _POLL_S, _serve_queries)


def _start_lane(lane: Lane, work_for: Callable[[Pending], Work]) -> None:
    queue = connections().queue.in_lane(lane)

    def work_until_idle() -> None:
        has_worked = True
        while has_worked and intake.is_open:
            has_worked = work_once(queue, settings, work_for)

    start_repeating(lane, _POLL_S, work_until_idle)


def _serve_queries() -> None:
    relay = Relay(connections().queue.redis)
    wait_s = min(_LISTEN_FOR_QUERY_S, services.redis_timeout_s / 2)
    is_embedder_well = True
    while is_embedder_well:
        is_embedder_well = answer_query(relay, connections().engine, recall.atom_quantile, wait_s)
    # While nobody offers to answer, searches go to keywords at once and do not each wait in vain.
    time.sleep(_REST_AFTER_EMBEDDER_FAULT_S)

"""The chores in a process of their own, `python -m worker.sweeper`, which needs no Triton.

With no worker running, it still puts back what Redis has lost, and exports the queue's depth for an
autoscaler.
"""

import signal
import sys
import threading

import structlog

from remory.errors import ConfigError
from remory.jobs.queue import Queue
from remory.settings import ServiceSettings, WorkerSettings, load
from remory.store.bucket import Bucket
from worker.chores import start_queue_chores
from worker.health import PULSE
from worker.logs import configure_logging
from worker.metrics import serve_metrics

log = structlog.get_logger()


def main() -> None:
    configure_logging()
    stopped = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopped.set())
    try:
        services = load(ServiceSettings)
        settings = load(WorkerSettings)
        queue = Queue(services)
        bucket = Bucket(services)
        if settings.metrics_port:
            serve_metrics(settings.metrics_host, settings.metrics_port, queue)
    except ConfigError as error:
        log.error("sweeper_not_started", error=str(error))
        sys.exit(1)
    start_queue_chores(queue, bucket, services, settings, on_tick=PULSE.beat)
    log.info("sweeper_started")
    # There is nothing to drain, since every chore may be cut short.
    stopped.wait()


if __name__ == "__main__":
    main()

"""What keeps the queue moving. Every worker offers to do each chore, and Redis gives the turn to one."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import structlog

from remory.errors import UnavailableError
from remory.jobs.sweeper import sweep
from remory.jobs.tidy import tidy
from remory.settings import ServiceSettings, WorkerSettings
from worker import metrics
from worker.connections import connections
from worker.repeating import start_repeating

_TICK_S = 1
_DESCRIBE_EVERY_S = 5

log = structlog.get_logger()


def start_chores(services: ServiceSettings, settings: WorkerSettings) -> None:
    queue, bucket, engine = connections()

    def wake() -> None:
        """For retries that are due, leases that have lapsed, and messages that were lost."""
        queue.announce(queue_limit=str(services.queue_limit or ""))
        queue.wake()

    def describe() -> None:
        # A busy engine does not answer, and then each job announces what it was served by.
        with suppress(UnavailableError):
            queue.announce(model=engine.describe(_DESCRIBE_EVERY_S).model.fingerprint)

    def sweep_once() -> None:
        counts = sweep(bucket, queue)
        metrics.SWEEPS.inc()
        metrics.REPUBLISHED.inc(counts["republished"])
        _log_counts("swept", counts)

    def tidy_once() -> None:
        counts = tidy(bucket, queue, settings)
        for kind, count in counts.items():
            metrics.TIDIED.labels(kind).inc(count)
        _log_counts("tidied", counts)

    def in_turns(name: str, interval_s: float, chore: Callable[[], None]) -> None:
        if interval_s:
            start_repeating(
                name, min(_TICK_S, interval_s), lambda: chore() if queue.take_turn(name, interval_s) else None
            )

    in_turns("wake", _TICK_S / 2, wake)
    in_turns("describe", _DESCRIBE_EVERY_S, describe)
    in_turns("sweep", settings.sweep_interval_s, sweep_once)
    in_turns("tidy", settings.tidy_interval_s, tidy_once)


def _log_counts(event: str, counts: Counter[str]) -> None:
    if counts:
        (log.warning if counts["unreadable"] else log.info)(event, **counts)

"""What keeps the queue moving. Every worker offers to do each chore, and Redis gives the turn to one."""

from collections.abc import Callable
from contextlib import suppress

import structlog

from remory.errors import RemoryError, UnavailableError
from remory.jobs.sweeper import sweep
from remory.jobs.tidy import tidy
from remory.settings import ServiceSettings, WorkerSettings
from worker import metrics
from worker.connections import connections
from worker.repeating import repeating, start_repeating

_TICK_S = 1
_LONGEST_TURN_S = 60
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
        if count := sweep(bucket, queue, _log_skipped):
            log.info("swept", republished=count)
        metrics.SWEEPS.inc()
        metrics.REPUBLISHED.inc(count)

    def tidy_once() -> None:
        if counts := tidy(bucket, queue, settings, _log_skipped):
            log.info("tidied", **counts)
        for kind, count in counts.items():
            metrics.TIDIED.labels(kind).inc(count)

    def in_turns(name: str, interval_s: float, chore: Callable[[], None]) -> None:
        # The full interval begins only on success, so a pass that fails or is killed is soon made again.
        turn_s = min(interval_s, _LONGEST_TURN_S)

        def offer() -> None:
            if queue.take_turn(name, turn_s):
                with repeating(name, _LONGEST_TURN_S / 3, lambda: queue.take_turn(name, turn_s, is_ours=True)):
                    chore()
                if interval_s > turn_s:
                    queue.take_turn(name, interval_s, is_ours=True)

        if interval_s:
            start_repeating(name, min(_TICK_S, interval_s), offer)

    in_turns("wake", _TICK_S / 2, wake)
    in_turns("describe", _DESCRIBE_EVERY_S, describe)
    in_turns("sweep", settings.sweep_interval_s, sweep_once)
    in_turns("tidy", settings.tidy_interval_s, tidy_once)


def _log_skipped(error: RemoryError) -> None:
    log.warning("object_skipped", error=str(error))

"""What keeps the queue moving. Every worker and sweeper offers to do each chore, and Redis gives the turn to one."""

from collections.abc import Callable
from contextlib import suppress

import structlog

from remory.errors import RemoryError, UnavailableError
from remory.jobs.queue import Queue
from remory.jobs.sweeper import sweep
from remory.settings import ServiceSettings, WorkerSettings
from remory.store.bucket import Bucket
from worker import metrics
from worker.connections import connections
from worker.repeating import repeating, start_repeating
from worker.retention import tidy

_TICK_S = 1
_LONGEST_TURN_S = 60
_DESCRIBE_EVERY_S = 5

log = structlog.get_logger()


def start_chores(services: ServiceSettings, settings: WorkerSettings) -> None:
    queue, bucket, engine = connections()

    def describe() -> None:
        with suppress(UnavailableError):
            queue.announce(model=engine.describe(_DESCRIBE_EVERY_S).model.fingerprint)

    _in_turns(queue, "describe", _DESCRIBE_EVERY_S, describe)
    start_queue_chores(queue, bucket, services, settings)


def start_queue_chores(
    queue: Queue,
    bucket: Bucket,
    services: ServiceSettings,
    settings: WorkerSettings,
    on_tick: Callable[[], None] = lambda: None,
) -> None:
    """Those that need no Triton. `on_tick` is called for as long as the most frequent of them comes round."""

    def wake() -> None:
        """For retries that are due, leases that have lapsed, and messages that were lost."""
        queue.announce(queue_limit=str(services.queue_limit or ""))
        queue.wake()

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

    _in_turns(queue, "wake", _TICK_S / 2, wake, on_tick)
    _in_turns(queue, "sweep", settings.sweep_interval_s, sweep_once)
    _in_turns(queue, "tidy", settings.tidy_interval_s, tidy_once)


def start_research_sweeps(queue: Queue, bucket: Bucket, settings: WorkerSettings) -> None:
    research = queue.in_lane("research")
    _in_turns(research, "sweep", settings.sweep_interval_s, lambda: sweep(bucket, research, _log_skipped))


def _in_turns(
    queue: Queue, name: str, interval_s: float, chore: Callable[[], object], on_tick: Callable[[], None] = lambda: None
) -> None:
    # The full interval begins only on success, so a pass that fails or is killed is soon made again.
    turn_s = min(interval_s, _LONGEST_TURN_S)

    def offer() -> None:
        on_tick()
        if queue.take_turn(name, turn_s):
            with repeating(name, _LONGEST_TURN_S / 3, lambda: queue.take_turn(name, turn_s, is_ours=True)):
                chore()
            if interval_s > turn_s:
                queue.take_turn(name, interval_s, is_ours=True)

    if interval_s:
        start_repeating(name, min(_TICK_S, interval_s), offer)


def _log_skipped(error: RemoryError) -> None:
    log.warning("object_skipped", error=str(error))

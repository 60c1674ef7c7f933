"""What keeps the queue moving. Every worker and sweeper offers to do each chore, and a lock in Redis picks one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

import structlog

from remory.errors import ConfigError, CorruptDataError, RemoryError, UnavailableError
from remory.jobs.pending import pending_ids, read_pending
from remory.jobs.queue import Queue
from remory.settings import ServiceSettings, WorkerSettings
from remory.store.bucket import Bucket
from remory.store.keys import ROOT_PREFIX
from worker import metrics
from worker.connections import connections
from worker.repeating import repeating, start_repeating
from worker.retention import apply_retention

_IDS_AT_ONCE = 500


def sweep(bucket: Bucket, queue: Queue, on_error: Callable[[RemoryError], object]) -> int:
    """How many jobs it put back. One bad record or forbidden tenant does not stop it.

    A job that has ended is put back like any other. The worker that claims it sees that, and clears its record.
    """
    count = 0
    for folder in bucket.folders(ROOT_PREFIX):
        with reporting(on_error):
            for pending_id in _missing(bucket, queue, folder):
                with reporting(on_error):
                    pending = read_pending(bucket, folder, pending_id, queue.lane)
                    count += bool(pending and queue.enqueue(pending))
    return count


@contextmanager
def reporting(on_error: Callable[[RemoryError], object]) -> Iterator[None]:
    """For faults of one object or folder. An outage would fail all the rest too, so it ends the pass."""
    try:
        yield
    except (ConfigError, CorruptDataError) as error:
        on_error(error)


def _missing(bucket: Bucket, queue: Queue, folder: str) -> Iterator[str]:
    ids = pending_ids(bucket, folder, lane=queue.lane)
    while batch := list(islice(ids, _IDS_AT_ONCE)):
        yield from queue.missing(folder, batch)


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
        if counts := apply_retention(bucket, queue, settings, _log_skipped):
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
        if queue.try_lock(name, turn_s):
            with repeating(name, _LONGEST_TURN_S / 3, lambda: queue.try_lock(name, turn_s, is_ours=True)):
                chore()
            if interval_s > turn_s:
                queue.try_lock(name, interval_s, is_ours=True)

    if interval_s:
        start_repeating(name, min(_TICK_S, interval_s), offer)


def _log_skipped(error: RemoryError) -> None:
    log.warning("object_skipped", error=str(error))

"""What keeps the queue moving: waking workers, sweeping S3 for lost jobs, and retention.

Every worker and sweeper offers to do each chore, and a lock in Redis gives it to one of them.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

import structlog

from remory.engine.served import EngineClient
from remory.errors import RemoryError, UnavailableError, skipping_damage
from remory.jobs.pending import pending_ids, read_pending
from remory.jobs.queue import Queue
from remory.settings import ServiceSettings, WorkerSettings
from remory.store.bucket import Bucket
from remory.store.keys import ROOT_PREFIX
from worker import metrics
from worker.repeating import repeating, start_repeating
from worker.retention import apply_retention

_TICK_S = 1
_LONGEST_LOCK_S = 60
_DESCRIBE_EVERY_S = 5
_IDS_AT_ONCE = 500

log = structlog.get_logger()


def start_announcing_model(queue: Queue, engine: EngineClient) -> None:
    """Keep telling clients which model is served, so that another's memory is made again."""

    def announce() -> None:
        with suppress(UnavailableError):
            model = engine.describe(_DESCRIBE_EVERY_S).model
            queue.announce(model=model.fingerprint, actor=model.actor)

    start_chore(queue, "describe", _DESCRIBE_EVERY_S, announce)


def start_queue_chores(
    queue: Queue,
    bucket: Bucket,
    services: ServiceSettings,
    settings: WorkerSettings,
    on_tick: Callable[[], None] = lambda: None,
) -> None:
    """Start the chores that need no Triton. The most frequent of them calls `on_tick`."""
    research = queue.in_lane("research")

    def wake() -> None:
        """Wake workers for retries that are due, leases that have lapsed, and lost messages."""
        queue.announce(queue_limit=str(services.queue_limit or ""))
        queue.wake()

    def sweep_compactions() -> None:
        count = sweep(bucket, queue, _log_skipped)
        if count:
            log.info("swept", republished=count)
        metrics.SWEEPS.inc()
        metrics.REPUBLISHED.inc(count)

    def tidy() -> None:
        counts = apply_retention(bucket, queue, settings, _log_skipped)
        if counts:
            log.info("tidied", **counts)
        for kind, count in counts.items():
            metrics.TIDIED.labels(kind).inc(count)

    sweep_research = partial(sweep, bucket, research, _log_skipped)
    start_chore(queue, "wake", _TICK_S / 2, wake, on_tick)
    start_chore(queue, "sweep", settings.sweep_interval_s, sweep_compactions)
    start_chore(research, "sweep", settings.sweep_interval_s, sweep_research)
    start_chore(queue, "tidy", settings.tidy_interval_s, tidy)


def start_chore(
    queue: Queue,
    name: str,
    interval_s: float,
    chore: Callable[[], object],
    on_tick: Callable[[], None] = lambda: None,
) -> None:
    """Keep offering to do a chore. An interval of 0 turns it off."""

    def offer() -> None:
        on_tick()
        do_chore_if_due(queue, name, interval_s, chore)

    if interval_s:
        start_repeating(name, min(_TICK_S, interval_s), offer)


def do_chore_if_due(
    queue: Queue, name: str, interval_s: float, chore: Callable[[], object]
) -> None:
    """Do the chore, unless some process is doing it or has done it within the interval."""
    # The lock is short, so that a pass that fails or is killed is soon made again.
    lock_s = min(interval_s, _LONGEST_LOCK_S)
    if not queue.try_lock(name, lock_s):
        return
    with repeating(name, lock_s / 3, lambda: queue.try_lock(name, lock_s, is_ours=True)):
        chore()
    if interval_s > lock_s:
        queue.try_lock(name, interval_s, is_ours=True)


def sweep(bucket: Bucket, queue: Queue, on_error: Callable[[RemoryError], object]) -> int:
    """Put back the jobs that Redis has lost or never got, and count them.

    Any number of sweeps may run at once. A job that has ended is put back like any other: the
    worker that claims it sees that, and clears its record.
    """
    count = 0
    for folder in bucket.folders(ROOT_PREFIX):
        with skipping_damage(on_error):
            for pending_id in _missing_from_redis(bucket, queue, folder):
                with skipping_damage(on_error):
                    pending = read_pending(bucket, folder, pending_id, queue.lane)
                    if pending is not None:
                        count += queue.enqueue(pending)
    return count


def _missing_from_redis(bucket: Bucket, queue: Queue, tenant_folder: str) -> Iterator[str]:
    ids = pending_ids(bucket, tenant_folder, lane=queue.lane)
    while batch := list(islice(ids, _IDS_AT_ONCE)):
        yield from queue.missing(tenant_folder, batch)


def _log_skipped(error: RemoryError) -> None:
    log.warning("object_skipped", error=str(error))

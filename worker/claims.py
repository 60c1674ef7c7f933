"""One claim on the queue: hold the session's lease, attempt its job, and hand the session back."""

import random
import threading
from collections.abc import Callable

import structlog

from remory.engine.client import stopped_by
from remory.errors import ConfigError, CorruptDataError, SessionDeletedError, UnavailableError
from remory.jobs.control import finish
from remory.jobs.queue import Lease, Queue
from remory.jobs.records import JobLog
from remory.settings import WorkerSettings
from remory.store.removal import purge_ended_generations
from worker.attempts import attempt
from worker.connections import Connections
from worker.repeating import repeating

_LONGEST_BACKOFF_S = 60
_WATCH_EVERY_S = 2

log = structlog.get_logger()


def work_once(connections: Connections, settings: WorkerSettings, must_hand_back: Callable[[], bool]) -> None:
    queue = connections.queue
    if must_hand_back() or not (claimed := queue.claim(settings.lease_s)):
        return
    pending, lease = claimed
    job, stop, renewal = pending.log(connections.bucket), threading.Event(), _Renewal(queue, lease)

    def watch() -> None:
        if must_hand_back() or not _is_wanted(job):
            stop.set()

    with (
        structlog.contextvars.bound_contextvars(tenant=pending.tenant, session=pending.session, job=pending.job),
        repeating("lease", settings.lease_s / 3, renewal.renew),
        repeating("watch", _WATCH_EVERY_S, watch),
        stopped_by(stop),
    ):
        delay_s = _run(job, connections, settings)
        if delay_s is None:
            finish(queue, connections.bucket, pending)
    renewal.release(0 if stop.is_set() else delay_s or 0)
    queue.wake()


class _Renewal:
    """A renewal that was under way must not take the lease again after its release."""

    def __init__(self, queue: Queue, lease: Lease) -> None:
        self._queue, self._lease, self._lock, self._is_released = queue, lease, threading.Lock(), False

    def renew(self) -> None:
        with self._lock:
            if not self._is_released:
                self._queue.hold(self._lease)

    def release(self, delay_s: float) -> None:
        with self._lock:
            self._is_released = True
            self._queue.release(self._lease, delay_s)


def _run(job: JobLog, connections: Connections, settings: WorkerSettings) -> float | None:
    """None if the job has ended, or else the seconds to wait before coming back to it."""
    try:
        failures = _attempt_unless_deleted(job, connections, settings)
    except (UnavailableError, ConfigError) as error:
        # S3 cannot be written, so the job cannot even fail. It waits for the outage or the credentials to be fixed.
        log.warning("job_postponed", error=str(error))
        failures = 2
    except CorruptDataError as error:
        log.error("job_unreadable", error=str(error))
        return None
    if failures is None:
        return None
    return min(settings.retry_backoff_s * 2.0 ** min(failures - 1, 20), _LONGEST_BACKOFF_S) * random.uniform(0.75, 1)


def _attempt_unless_deleted(job: JobLog, connections: Connections, settings: WorkerSettings) -> int | None:
    """The attempts that the job has spent, or None if it has ended."""
    session = job.session
    try:
        state = attempt(job, connections.engine, settings, connections.queue)
        session.check_live()
    except SessionDeletedError:
        purge_ended_generations(session.bucket, session.tenant, session.id)
        log.info("job_deleted")
        return None
    return None if state.has_ended else state.attempt


def _is_wanted(job: JobLog) -> bool:
    try:
        job.session.check_live()
        return not job.state().has_ended
    except SessionDeletedError:
        return False

"""One claim on the queue: hold the session's lease, attempt its job, and hand the session back."""

import random
import threading
from collections.abc import Callable
from typing import NamedTuple

import structlog

from remory.cancellation import stopped_by
from remory.errors import ConfigError, CorruptDataError, NewerFormatError, SessionDeletedError, UnavailableError
from remory.jobs.control import finish
from remory.jobs.log import JobLog
from remory.jobs.pending import Pending
from remory.jobs.queue import Lease, Queue
from remory.settings import WorkerSettings
from remory.store.removal import purge_ended_generations
from worker.compaction.attempt import attempt
from worker.connections import Connections
from worker.repeating import repeating

_LONGEST_BACKOFF_S = 60
_WATCH_EVERY_S = 2

log = structlog.get_logger()


class _Turn(NamedTuple):
    has_ended: bool
    has_memory: bool = False
    delay_s: float = 0
    """Before the session's next turn."""


def work_once(connections: Connections, settings: WorkerSettings, must_hand_back: Callable[[], bool]) -> Pending | None:
    """The job that it ended, if any."""
    queue = connections.queue
    if must_hand_back() or not (claimed := queue.claim(settings.lease_s)):
        return None
    pending, lease = claimed
    renewal = Renewal(queue, lease)
    with repeating("lease", settings.lease_s / 3, renewal.renew):
        turn = _work_on(pending, connections, settings, must_hand_back)
        has_ended = turn.has_ended
        # They are superseded, and would otherwise wait for as long as newer jobs keep coming.
        for older in queue.older_than(pending) if turn.has_memory else ():
            if not (turn := _work_on(older, connections, settings, must_hand_back)).has_ended:
                break
    renewal.release(turn.delay_s)
    queue.wake()
    return pending if has_ended else None


class Renewal:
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


def _work_on(
    pending: Pending, connections: Connections, settings: WorkerSettings, must_hand_back: Callable[[], bool]
) -> _Turn:
    job, stop = pending.log(connections.bucket), threading.Event()

    def watch() -> None:
        if must_hand_back() or not _is_wanted(job):
            stop.set()

    with (
        structlog.contextvars.bound_contextvars(tenant=pending.tenant, session=pending.session, job=pending.job),
        repeating("watch", _WATCH_EVERY_S, watch),
        stopped_by(stop),
    ):
        try:
            turn = _attempt(job, pending.submission, connections, settings)
        except (UnavailableError, ConfigError, CorruptDataError) as error:
            # The job cannot even be failed. It waits for S3, its credentials, or a worker of a later release.
            log.warning("job_postponed", error=str(error))
            return _Turn(has_ended=False, delay_s=backoff_s(2, settings))
    if turn.has_ended:
        finish(connections.queue, connections.bucket, pending)
    return turn._replace(delay_s=0) if stop.is_set() else turn


def _attempt(job: JobLog, submission: int, connections: Connections, settings: WorkerSettings) -> _Turn:
    session = job.session
    try:
        state = attempt(job, connections.engine, settings, connections.queue)
        session.check_live()
    except SessionDeletedError:
        purge_ended_generations(session.bucket, session.folder)
        log.info("job_deleted")
        return _Turn(has_ended=True)
    except NewerFormatError:
        raise
    except CorruptDataError as error:
        log.error("job_unreadable", error=str(error))
        job.fail_unreadable(submission, error)
        return _Turn(has_ended=True)
    if state.has_ended:
        return _Turn(has_ended=True, has_memory=state.version is not None)
    return _Turn(has_ended=False, delay_s=backoff_s(state.attempt, settings))


def backoff_s(failures: int, settings: WorkerSettings) -> float:
    return min(settings.retry_backoff_s * 2.0 ** min(failures - 1, 20), _LONGEST_BACKOFF_S) * random.uniform(0.75, 1)


def _is_wanted(job: JobLog) -> bool:
    try:
        job.session.check_live()
        return not job.state_since_update().has_ended
    except SessionDeletedError:
        return False

"""The one loop that claims work, for compactions, research and indexing alike.

It holds the session's lease, watches for a reason to stop, and decides when work is tried again.
What each lane does with a claimed job is a `Work`.
"""

import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import structlog

from remory.cancellation import stopped_by
from remory.errors import (
    ConfigError,
    CorruptDataError,
    NewerFormatError,
    RemoryError,
    SessionDeletedError,
    UnavailableError,
)
from remory.jobs.control import finish
from remory.jobs.pending import Pending
from remory.jobs.queue import Lease, Queue
from remory.settings import WorkerSettings
from remory.store.removal import purge_ended_generations
from remory.store.session import Session
from worker.repeating import repeating

_LONGEST_BACKOFF_S = 60
_WATCH_EVERY_S = 2

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a turn at a job ended: for good, or to be taken up again after `delay_s`."""

    has_ended: bool
    delay_s: float = 0
    version: int | None = None
    """The one that answers a compaction. The session's older jobs can then be ended at no cost."""


ENDED = Outcome(has_ended=True)


def again_after(delay_s: float) -> Outcome:
    return Outcome(has_ended=False, delay_s=delay_s)


def backoff_s(failures: int, settings: WorkerSettings) -> float:
    """Return the pause after so many failures. It doubles each time, with some jitter."""
    doublings = min(failures - 1, 20)
    pause_s = min(settings.retry_backoff_s * 2.0**doublings, _LONGEST_BACKOFF_S)
    return pause_s * random.uniform(0.75, 1)


def describe_failure(error: Exception) -> str:
    """Word an error for a job's record. One that we did not raise may quote the history."""
    if isinstance(error, RemoryError):
        return str(error)
    return "the worker crashed; its log has the traceback"


class Work(ABC):
    """One turn at one claimed job."""

    session: Session

    @abstractmethod
    def run(self) -> Outcome:
        """Do the work, and record a failure that is the job's own. It must be safe to repeat."""

    def is_wanted(self) -> bool:
        """Tell whether to go on. Another thread asks, and a no ends `run`'s wait for a model."""
        return True

    def fail_unreadable(self, error: CorruptDataError) -> None:  # noqa: B027
        """Tell the job's waiters, if it has any, that its records are damaged."""

    def after_end(self) -> None:  # noqa: B027
        """Queue whatever follows from the job, which has left the queue. A failure is ignored."""


def work_once(queue: Queue, settings: WorkerSettings, work_for: Callable[[Pending], Work]) -> bool:
    """Claim the job whose turn it is in the queue's lane, and work on it.

    Returns False if no job was due.
    """
    claimed = queue.claim(settings.lease_s)
    if claimed is None:
        return False
    pending, lease = claimed
    holder = _LeaseHolder(queue, lease)
    with repeating("lease", settings.lease_s / 3, holder.renew):
        outcome = _work_on(pending, work_for(pending), queue, settings)
        if outcome.version:
            # They would otherwise wait for as long as newer jobs keep coming.
            for older in queue.older_than(pending):
                outcome = _work_on(older, work_for(older), queue, settings)
                if not outcome.has_ended:
                    break
    holder.release(outcome.delay_s)
    return True


def _work_on(pending: Pending, work: Work, queue: Queue, settings: WorkerSettings) -> Outcome:
    stop = threading.Event()

    def watch() -> None:
        try:
            if not work.is_wanted():
                stop.set()
        except SessionDeletedError:
            stop.set()

    # In the logs, a plain `job` is always a compaction.
    is_compaction = pending.lane == "compaction"
    noun = "job" if is_compaction else pending.lane
    id_field = "job" if is_compaction else f"{pending.lane}_job"
    log_fields = {"tenant": pending.tenant, "session": pending.session, id_field: pending.job}
    with (
        structlog.contextvars.bound_contextvars(**log_fields),
        repeating("watch", _WATCH_EVERY_S, watch),
        stopped_by(stop),
    ):
        try:
            outcome = _run(work, noun)
        except (UnavailableError, ConfigError, CorruptDataError) as error:
            # The job cannot even be failed. It waits for S3, for working credentials, or for a
            # worker of a later release.
            log.warning(f"{noun}_postponed", error=str(error))
            return again_after(backoff_s(2, settings))

    if outcome.has_ended:
        finish(queue, work.session.bucket, pending, outcome.version)
        with suppress(RemoryError):
            work.after_end()
    # A job that was stopped did not fail, so the next worker need not wait.
    return replace(outcome, delay_s=0) if stop.is_set() else outcome


def _run(work: Work, noun: str) -> Outcome:
    session = work.session
    try:
        outcome = work.run()
        session.check_live()
    except SessionDeletedError:
        # The deletion may have missed what this worker wrote meanwhile.
        purge_ended_generations(session.bucket, session.folder)
        log.info(f"{noun}_deleted")
        return ENDED
    except NewerFormatError:
        raise
    except CorruptDataError as error:
        log.error(f"{noun}_unreadable", error=str(error))
        work.fail_unreadable(error)
        return ENDED
    return outcome


class _LeaseHolder:
    """Keeps a renewal that is under way from taking the lease again after its release."""

    def __init__(self, queue: Queue, lease: Lease) -> None:
        self._queue = queue
        self._lease = lease
        self._lock = threading.Lock()
        self._is_released = False

    def renew(self) -> None:
        with self._lock:
            if not self._is_released:
                self._queue.hold(self._lease)

    def release(self, delay_s: float) -> None:
        with self._lock:
            self._is_released = True
            self._queue.release(self._lease, delay_s)

"""Submitting, retrying and cancelling jobs, and deleting sessions. Each changes S3 first and Redis second."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import product

from remory.errors import ConfigError, CorruptDataError, SessionDeletedError, UnavailableError
from remory.jobs.log import JobLog, JobState, Request
from remory.jobs.pending import Pending, clear_pending, pending_ids, read_pending
from remory.jobs.queue import Queue, Reservation
from remory.store.bucket import Bucket
from remory.store.keys import Lane, session_prefix, tenant_prefix
from remory.store.removal import end_generation, purge_ended_generations
from remory.store.session import Session

_LANES_IN_S3: tuple[Lane, ...] = ("compaction", "research")


def submit(
    bucket: Bucket, queue: Queue, tenant: str, session: str, prepare: Callable[[Session, bool], Request]
) -> JobLog:
    """`prepare` makes the request, and stores its history if told to. Once this returns, the job will end."""
    with reserving(queue, tenant, session) as reservation:
        if reservation.refusal:
            # Repeating a request adds no work, so it is not refused.
            stored = Session.find(bucket, tenant, session)
            job = JobLog.of(stored, prepare(stored, False)) if stored else None
            if job is None or job.needs_queueing(job.find_state(), reservation.model):
                raise reservation.refusal
            state = job.state()
        else:
            stored = Session.find_or_create(bucket, tenant, session)
            job, state = JobLog.submit(stored, prepare(stored, True), reservation.model)
        publish(queue, job, state, reservation)
    return job


def request_index(queue: Queue, stored: Session) -> None:
    """Redis alone knows of this. If it is lost, the session's next compaction or search asks again."""
    queue.in_lane("index").enqueue(Pending.in_lane("index", stored, "index"))


def retry(queue: Queue, job: JobLog) -> JobState:
    """Run an ended job again with a new allowance of attempts, as the session's latest submission."""
    with reserving(queue, job.session.tenant, job.session.id) as reservation:
        if reservation.refusal:
            raise reservation.refusal
        state = job.update(lambda state: job.queued_anew() if state.has_ended else None)
        publish(queue, job, state, reservation)
    return state


def publish(queue: Queue, job: JobLog, state: JobState, reservation: Reservation | None = None) -> None:
    """Also for a job that was queued before, whose submitter may have died at this point."""
    if state.has_ended:
        return
    pending = Pending.of(job, state)
    pending.write(job.session.bucket)
    # From here on the sweeper would find it.
    with suppress(UnavailableError):
        if queue.enqueue(pending, reservation):
            queue.wake(1)


def cancel(queue: Queue | None, job: JobLog) -> bool:
    """Whether the job is now cancelled. One that has begun to commit is past stopping."""
    try:
        state = job.update(lambda state: None if state.has_ended or state.is_committing else state.then("cancelled"))
    except SessionDeletedError:
        return True
    if state.status == "cancelled":
        finish(queue, job.session.bucket, Pending.of(job, state))
    return state.status == "cancelled"


def finish(queue: Queue | None, bucket: Bucket, pending: Pending) -> None:
    """Forget a job whose end is recorded. A worker or the sweeper does whatever part of this fails."""
    with suppress(UnavailableError, ConfigError):
        pending.clear(bucket)
    if queue:
        with suppress(UnavailableError, ConfigError):
            queue.in_lane(pending.lane).remove(pending)


def delete(bucket: Bucket, queue: Queue | None, tenant: str, session: str) -> bool:
    """Whether there was anything to delete. Safe to repeat, which finishes a deletion that was cut short."""
    had_head = end_generation(bucket, tenant, session)
    generations, folder = purge_ended_generations(bucket, session_prefix(tenant, session)), tenant_prefix(tenant)
    for generation, lane in product(generations, _LANES_IN_S3):
        for pending_id in pending_ids(bucket, folder, generation, lane):
            with suppress(CorruptDataError, UnavailableError, ConfigError):
                # The job stays in Redis, so that a worker purges again after whoever is writing for it now.
                if queue and (pending := read_pending(bucket, folder, pending_id, lane)):
                    queue.notify(pending)
            clear_pending(bucket, folder, pending_id, lane)
    return had_head or bool(generations)


@contextmanager
def reserving(queue: Queue, tenant: str, session: str) -> Iterator[Reservation]:
    reservation = queue.reserve(tenant, session)
    try:
        yield reservation
    finally:
        with suppress(UnavailableError):
            queue.give_up(tenant, session, reservation)

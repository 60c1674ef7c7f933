"""Submitting, retrying and cancelling jobs, and deleting sessions.

Each of them changes S3 first and Redis second, so the sweeper can finish what a dead caller began.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from remory.errors import ConfigError, CorruptDataError, SessionDeletedError, UnavailableError
from remory.history.messages import Message, Tool
from remory.jobs.log import JobLog, JobState, Request
from remory.jobs.pending import LANES_IN_S3, Pending, clear_pending, pending_ids, read_pending
from remory.jobs.queue import Queue, Reservation
from remory.store.bucket import Bucket
from remory.store.flags import flags_of
from remory.store.keys import session_prefix, tenant_prefix
from remory.store.records import Span
from remory.store.removal import end_generation, purge_ended_generations
from remory.store.session import Session
from remory.store.subagents import Finished, take_in


@dataclass(frozen=True, kw_only=True)
class NewJob:
    """A compaction that has been checked, and is not stored yet."""

    messages: list[Message]
    tools: list[Tool]
    summary: str | None
    budget: int | None
    soft_tokens: bool = True
    subagents: Sequence[str] = ()
    """What `take_in` returned."""

    def request(self, history: Span) -> Request:
        return Request(
            history=history,
            tools=self.tools,
            summary=self.summary,
            budget=self.budget,
            soft_tokens=self.soft_tokens,
            subagents=tuple(self.subagents),
        )


def submit(
    bucket: Bucket,
    queue: Queue,
    tenant: str,
    session: str,
    new: NewJob,
    subagents: Sequence[Finished] = (),
) -> JobLog:
    """Store a compaction and queue it. Once this returns, the job will reach an end."""
    with queue.reserving(tenant, session) as reservation:
        if reservation.refusal:
            # Repeating a request adds no work, so a full queue does not refuse it.
            job = None if subagents else _find_same_job(Session.find(bucket, tenant, session), new)
            if job is None or job.needs_queueing(job.find_state(), reservation.model):
                raise reservation.refusal
            state = job.state()
        else:
            stored = Session.find_or_create(bucket, tenant, session)
            history = stored.write_history(_raw_history(stored, new.messages))
            if subagents:
                new = replace(new, subagents=take_in(stored, subagents))
            request = _request_for(stored, new, history)
            job, state = JobLog.submit(stored, request, reservation.model)
        publish(queue, job, state, reservation)
    return job


def retry(queue: Queue, job: JobLog) -> JobState:
    """Queue an ended job again, as the session's latest submission and with fresh attempts."""
    with queue.reserving(job.session.tenant, job.session.id) as reservation:
        if reservation.refusal:
            raise reservation.refusal
        state = job.update(lambda state: job.queued_anew() if state.has_ended else None)
        publish(queue, job, state, reservation)
    return state


def publish(
    queue: Queue, job: JobLog, state: JobState, reservation: Reservation | None = None
) -> None:
    """Put the job on the queue. Safe to repeat, so a retry can finish what a dead client began."""
    if state.has_ended:
        return
    pending = Pending.of(job, state)
    pending.write(job.session.bucket)
    # From here on the sweeper would find the job, so an outage of Redis does not lose it.
    with suppress(UnavailableError):
        is_new = queue.enqueue(pending, reservation)
        if is_new:
            queue.wake(1)


def request_index(queue: Queue, stored: Session) -> None:
    """Ask the workers to index a session for search by meaning.

    Only Redis records the request. If it is lost, the next compaction or search asks again.
    """
    queue.in_lane("index").enqueue(Pending.in_lane("index", stored, "index"))


def cancel(queue: Queue | None, job: JobLog) -> bool:
    """Cancel a job, unless it has ended or begun to commit. Return whether it is now cancelled."""

    def cancelled(state: JobState) -> JobState | None:
        return None if state.has_ended or state.is_committing else state.then("cancelled")

    try:
        # Read afresh, since going on from a remembered state could write into a deleted session.
        state = JobLog(job.session, job.id).update(cancelled)
    except SessionDeletedError:
        return True
    if state.status != "cancelled":
        return False
    finish(queue, job.session.bucket, Pending.of(job, state))
    return True


def finish(
    queue: Queue | None, bucket: Bucket, pending: Pending, version: int | None = None
) -> None:
    """Take an ended job off both lists. If either step fails, a worker repeats it later."""
    with suppress(UnavailableError, ConfigError):
        pending.clear(bucket)
    if queue:
        with suppress(UnavailableError, ConfigError):
            queue.in_lane(pending.lane).remove(pending, version)


def delete(bucket: Bucket, queue: Queue | None, tenant: str, session: str) -> bool:
    """Delete a session, and return whether there was anything to delete.

    Safe to repeat, which finishes a deletion that was cut short.
    """
    had_head = end_generation(bucket, tenant, session)
    generations = purge_ended_generations(bucket, session_prefix(tenant, session))
    folder = tenant_prefix(tenant)
    for generation, lane in product(generations, LANES_IN_S3):
        for pending_id in pending_ids(bucket, folder, generation, lane):
            # Its waiters are woken, but the job stays in Redis. A worker may be writing for it
            # right now, and whoever claims it next purges the session again.
            with suppress(CorruptDataError, UnavailableError, ConfigError):
                pending = read_pending(bucket, folder, pending_id, lane) if queue else None
                if queue and pending:
                    queue.notify(pending)
            clear_pending(bucket, folder, pending_id, lane)
    return had_head or bool(generations)


def _find_same_job(stored: Session | None, new: NewJob) -> JobLog | None:
    """Name the job that `new` would be, without storing anything."""
    if stored is None:
        return None
    history = Span.of(_raw_history(stored, new.messages))
    return JobLog.of(stored, _request_for(stored, new, history))


def _request_for(stored: Session, new: NewJob, history: Span) -> Request:
    """Return the request, or the same one as a release that recorded no flags has stored it."""
    request = new.request(history)
    if not history.flags or stored.is_new:
        return request
    older = JobLog.of(stored, new.request(Span(count=history.count, chain=history.chain)))
    with suppress(CorruptDataError):
        if older.find_state():
            older_request = older.request()
            if flags_of(stored.read_history(older_request.history)) == history.flags:
                return older_request
    return request


def _raw_history(stored: Session, messages: list[Message]) -> list[Message]:
    try:
        return stored.raw_history(messages)
    except CorruptDataError:
        # Objects also go missing when the session is deleted, which is the better error.
        stored.check_live()
        raise

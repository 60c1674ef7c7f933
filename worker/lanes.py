"""Taking turns at work other than compactions. It runs in threads, so it holds no pool slot and no session's lease."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from remory.errors import SessionDeletedError
from remory.jobs.pending import Pending
from remory.jobs.queue import Queue
from remory.store.removal import purge_ended_generations
from remory.store.session import Session
from worker.claims import Renewal
from worker.repeating import repeating


def work_through(
    queue: Queue, lease_s: float, work_on: Callable[[Pending], float], may_claim: Callable[[], bool] = lambda: True
) -> None:
    """Until the lane has nothing that is due. `work_on` gives the seconds until the session's next turn."""
    while may_claim() and (claimed := queue.claim(lease_s)):
        pending, lease = claimed
        renewal = Renewal(queue, lease)
        # Not `job`, which names a compaction in every other line.
        names = {"tenant": pending.tenant, "session": pending.session, f"{pending.lane}_job": pending.job}
        with structlog.contextvars.bound_contextvars(**names), repeating("lease", lease_s / 3, renewal.renew):
            delay_s = work_on(pending)
        renewal.release(delay_s)


@contextmanager
def purging_if_deleted(session: Session) -> Iterator[None]:
    """However the block ends: if the session was deleted, removes what it wrote and raises `SessionDeletedError`."""
    try:
        yield
    finally:
        if not session.is_live():
            purge_ended_generations(session.bucket, session.folder)
            raise SessionDeletedError(f"session {session.id!r} was deleted")

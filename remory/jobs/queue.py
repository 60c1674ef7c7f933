"""The queue in Redis, where tenants take turns and so do a tenant's sessions.

queue.lua has the operations, and explains the keys. Celery's own queue is first come, first
served, so it is used only to wake the workers.
"""

import copy
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any, NamedTuple, Self

from remory.errors import QueueFullError, UnavailableError
from remory.jobs.connection import open_redis, translated_errors
from remory.jobs.pending import Pending
from remory.jobs.wakeup import CELERY_QUEUE, Waker
from remory.settings import DEFAULT_QUEUE_LIMIT, ServiceSettings
from remory.store.keys import Lane, session_prefix, tenant_prefix

_SCRIPT = files("remory.jobs").joinpath("queue.lua").read_text()
_LONGEST_RETRY_AFTER_S = 60
REDIS_IS_FULL = "Redis is at its maxmemory, so new jobs are refused while the queued ones finish"
_SERVICE_KEY = "remory:service"


class Reservation(NamedTuple):
    """A place in the queue that is held while a job is being stored, or the refusal of one."""

    token: str
    refusal: QueueFullError | None
    model: str | None
    """The fingerprint of the model that workers last saw."""


class Lease(NamedTuple):
    """Gives a session to one worker at a time.

    It only saves work. Safety comes from the conditional commit in S3.
    """

    tenant_prefix: str
    session_prefix: str
    token: str
    duration_s: float


class Depth(NamedTuple):
    """A tenant's backlog."""

    tenant_prefix: str
    jobs: int
    oldest_age_s: float


def events_channel(tenant: str, session: str, lane: Lane = "compaction") -> str:
    """Name the channel that gets a message whenever one of the session's jobs ends."""
    return f"{_namespace(lane)}events:{session_prefix(tenant, session)}"


def version_announced(news: str, job: Pending) -> int | None:
    """Return the version that answers the job, if a message on its channel names one."""
    job_id, _, version = news.partition(" ")
    return int(version) if job_id == job.id and version.isdecimal() else None


class Queue:
    """Every method raises `UnavailableError` if Redis does not answer, and is safe to repeat."""

    def __init__(self, settings: ServiceSettings) -> None:
        self.redis = open_redis(settings)
        self.lane: Lane = "compaction"
        self._own_limit = settings.queue_limit
        self._script = self.redis.register_script(_SCRIPT)
        self._waker = Waker(settings)

    def in_lane(self, lane: Lane) -> Self:
        """Return a lane's queue. It has its own turns, leases and limits, but our connections."""
        other = copy.copy(self)
        other.lane = lane
        return other

    def reserve(self, tenant: str, session: str) -> Reservation:
        token = secrets.token_hex(8)
        full, limit, oldest_age_s, model = self._run(
            "reserve",
            tenant_prefix(tenant),
            session_prefix(tenant, session),
            token,
            self._own_limit or "",
            DEFAULT_QUEUE_LIMIT,
        )
        if not full:
            return Reservation(token, None, model or None)
        # The queue turns over in about its oldest job's age. By then a tenth of it should be free.
        wait_s = min(max(1.0, round(float(oldest_age_s) / 10)), _LONGEST_RETRY_AFTER_S)
        if full == "redis":
            return Reservation(token, QueueFullError(REDIS_IS_FULL, wait_s), model or None)
        whose = f"tenant {tenant!r}" if full == "tenant" else f"session {session!r}"
        message = (
            f"{whose} has reached its limit of {limit} unfinished jobs; try again in {wait_s:.0f} s"
        )
        return Reservation(token, QueueFullError(message, wait_s), model or None)

    @contextmanager
    def reserving(self, tenant: str, session: str) -> Iterator[Reservation]:
        """Hold a place for the length of the block. The caller must check for a refusal."""
        reservation = self.reserve(tenant, session)
        try:
            yield reservation
        finally:
            with suppress(UnavailableError):
                folders = (tenant_prefix(tenant), session_prefix(tenant, session))
                self._run("give_up", *folders, reservation.token)

    def enqueue(self, job: Pending, reservation: Reservation | None = None) -> bool:
        """Add a job, and return whether it was not there yet."""
        is_new = self._run(
            "enqueue",
            job.tenant_prefix,
            job.session_prefix,
            job.id,
            job.submission,
            job.to_bytes(),
            reservation.token if reservation else "",
        )
        return bool(is_new)

    def claim(self, lease_s: float) -> tuple[Pending, Lease] | None:
        """Take the job whose turn it is, with its session's lease.

        The job stays in the queue until it is removed, so a worker that dies takes nothing with it.
        """
        token = secrets.token_hex(8)
        record = self._run("claim", token, lease_s)
        if not record:
            return None
        job = _parse(record)
        return job, Lease(job.tenant_prefix, job.session_prefix, token, lease_s)

    def older_than(self, job: Pending) -> list[Pending]:
        """List the session's jobs that were submitted before this one."""
        records = self._run("older_than", job.session_prefix, job.submission)
        return [_parse(record) for record in records if record]

    def hold(self, lease: Lease) -> bool:
        """Take or renew the lease. Return False if another worker has it."""
        return bool(self._run("hold", *lease))

    def release(self, lease: Lease, delay_s: float = 0) -> None:
        """Give up the lease. The session's next turn comes after `delay_s` at the earliest."""
        self._run("release", lease.tenant_prefix, lease.session_prefix, lease.token, delay_s)

    def remove(self, job: Pending, version: int | None = None) -> None:
        """Remove an ended job, and wake whoever waits for it with the version that answers it."""
        news = f"{job.id} {version}" if version else ""
        self._run("remove", job.tenant_prefix, job.session_prefix, job.id, news)

    def notify(self, job: Pending) -> None:
        """Wake whoever waits for the job, and leave it in the queue."""
        with translated_errors():
            self.redis.publish(events_channel(job.tenant, job.session, job.lane), "")

    def missing(self, tenant_folder: str, ids: Sequence[str]) -> list[str]:
        """Return those of a tenant's pending ids that are neither queued nor running."""
        key = f"{_namespace(self.lane)}waiting:{tenant_folder}"
        with translated_errors():
            scores = self.redis.zmscore(key, list(ids))
        return [each for each, score in zip(ids, scores, strict=True) if score is None]

    def seal_directory(self, tenant_folder: str, token: str) -> None:
        """Mark the tenant's `JobDirectory` as whole, if it still holds the lister's token."""
        self._run("seal_directory", tenant_folder, token)

    def wake(self, count: int | None = None) -> None:
        """Wake `count` workers, or by default one for each due job that has no message yet."""
        if count is None:
            count = self._run("shortfall", CELERY_QUEUE)
        self._waker.wake(count)

    def try_lock(self, name: str, duration_s: float, *, is_ours: bool = False) -> bool:
        """Take a lock that expires by itself. Return False if it is held.

        The holder passes `is_ours` to prolong it.
        """
        duration_ms = max(1, round(duration_s * 1000))
        return bool(self._run("try_lock", name, duration_ms, "yes" if is_ours else ""))

    def announce(self, **facts: str) -> None:
        """Tell clients what only workers know: `queue_limit`, `actor`, `model` (a fingerprint)."""
        names_and_values = [word for fact in facts.items() for word in fact]
        self._run("announce", *names_and_values)

    def has_room(self) -> bool:
        """Tell whether Redis is below its `maxmemory`, and so takes new jobs."""
        return bool(self._run("has_room"))

    def served_actor(self) -> str | None:
        """Return the name of the actor that workers last saw, if any has said so yet."""
        with translated_errors():
            actor = self.redis.hget(_SERVICE_KEY, "actor")
        return str(actor) if actor else None

    def is_busy(self) -> bool:
        """Tell whether a job is unfinished, or one ended within the last second."""
        return bool(self._run("is_busy"))

    def depths(self) -> list[Depth]:
        return [Depth(tenant, jobs, float(age_s)) for tenant, jobs, age_s in self._run("depths")]

    def _run(self, operation: str, *arguments: str | bytes | float) -> Any:
        with translated_errors():
            return self._script(args=[_namespace(self.lane), operation, *arguments])


def _namespace(lane: Lane) -> str:
    return "remory:" if lane == "compaction" else f"remory:{lane}:"


def _parse(record: str) -> Pending:
    return Pending.from_bytes(record.encode(), "a job in Redis")

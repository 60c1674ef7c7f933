"""The queue in Redis, where tenants take turns and so do a tenant's sessions. queue.lua has its keys.

Celery's own queue is first come, first served, so its messages name no job. Each only tells a worker to claim one.
"""

import copy
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib.resources import files
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from kombu.exceptions import OperationalError
from redis import RedisError

from remory.errors import QueueFullError
from remory.jobs.connection import open_redis, translated_errors
from remory.jobs.pending import Pending
from remory.jobs.wakeup import CELERY_QUEUE, COMPACT_TASK, make_app
from remory.settings import DEFAULT_QUEUE_LIMIT, ServiceSettings
from remory.store.keys import Lane, session_prefix, tenant_prefix

if TYPE_CHECKING:
    from celery import Celery

_SCRIPT = files("remory.jobs").joinpath("queue.lua").read_text()
_LONGEST_HINT_S = 60


class Reservation(NamedTuple):
    """The answer to asking for a place in the queue."""

    token: str
    refusal: QueueFullError | None
    model: str | None
    """The fingerprint of the model that workers last saw."""


class Lease(NamedTuple):
    """One worker at a time for each session. It saves work; safety comes from the conditional commit."""

    tenant_prefix: str
    session_prefix: str
    token: str
    duration_s: float


class Depth(NamedTuple):
    tenant_prefix: str
    jobs: int
    oldest_age_s: float


def _namespace(lane: Lane) -> str:
    return "remory:" if lane == "compaction" else f"remory:{lane}:"


def events_channel(tenant: str, session: str, lane: Lane = "compaction") -> str:
    """Gets a message whenever one of the session's jobs ends."""
    return f"{_namespace(lane)}events:{session_prefix(tenant, session)}"


class Queue:
    """Every method raises `UnavailableError` if Redis does not answer, and is safe to repeat."""

    def __init__(self, settings: ServiceSettings) -> None:
        self._settings = settings
        self.redis = open_redis(settings)
        self._script = self.redis.register_script(_SCRIPT)
        self.lane: Lane = "compaction"

    def in_lane(self, lane: Lane) -> Self:
        """A queue of other work, with its own turns, leases and limits, over the same connections."""
        other = copy.copy(self)
        other.lane = lane
        return other

    def reserve(self, tenant: str, session: str) -> Reservation:
        token, limits = secrets.token_hex(8), (self._settings.queue_limit or "", DEFAULT_QUEUE_LIMIT)
        names = (tenant_prefix(tenant), session_prefix(tenant, session))
        full, limit, oldest_age_s, model = self._run("reserve", *names, token, *limits)
        if not full:
            return Reservation(token, None, model or None)
        # The queue has taken about that long to turn over, and a tenth of it should be free again.
        wait_s = min(max(1.0, round(float(oldest_age_s) / 10)), _LONGEST_HINT_S)
        whose = f"tenant {tenant!r}" if full == "tenant" else f"session {session!r}"
        message = f"{whose} has reached its limit of {limit} unfinished jobs; try again in {wait_s:.0f} s"
        return Reservation(token, QueueFullError(message, wait_s), model or None)

    def give_up(self, tenant: str, session: str, place: Reservation) -> None:
        self._run("give_up", tenant_prefix(tenant), session_prefix(tenant, session), place.token)

    def enqueue(self, job: Pending, place: Reservation | None = None) -> bool:
        """Whether the job was not there yet."""
        names = (job.tenant_prefix, job.session_prefix, job.id, job.submission)
        return bool(self._run("enqueue", *names, job.to_bytes(), place.token if place else ""))

    def claim(self, lease_s: float) -> tuple[Pending, Lease] | None:
        """The job stays in the queue until it is removed, so a worker that dies takes nothing with it."""
        token = secrets.token_hex(8)
        if not (record := self._run("claim", token, lease_s)):
            return None
        job = _parse(record)
        return job, Lease(job.tenant_prefix, job.session_prefix, token, lease_s)

    def older_than(self, job: Pending) -> list[Pending]:
        """The session's jobs that were submitted before it."""
        return [_parse(record) for record in self._run("older_than", job.session_prefix, job.submission) if record]

    def hold(self, lease: Lease) -> bool:
        """Take or renew the lease. False if another worker has it."""
        return bool(self._run("hold", *lease))

    def release(self, lease: Lease, delay_s: float = 0) -> None:
        self._run("release", lease.tenant_prefix, lease.session_prefix, lease.token, delay_s)

    def remove(self, job: Pending) -> None:
        """Also wakes whoever waits for it."""
        self._run("remove", job.tenant_prefix, job.session_prefix, job.id)

    def notify(self, job: Pending) -> None:
        with translated_errors():
            self.redis.publish(events_channel(job.tenant, job.session, job.lane), "")

    def missing(self, tenant_folder: str, ids: Sequence[str]) -> list[str]:
        """Those of a tenant's jobs that are neither queued nor running."""
        with translated_errors():
            scores = self.redis.zmscore(f"{_namespace(self.lane)}waiting:{tenant_folder}", list(ids))
        return [each for each, score in zip(ids, scores, strict=True) if score is None]

    def wake(self, count: int | None = None) -> None:
        """By default, as many workers as have something to claim and no message yet."""
        # A message that is not sent now is made up for within a second, by any worker.
        with suppress(OperationalError, RedisError):
            for _ in range(self._run("shortfall", CELERY_QUEUE) if count is None else count):
                self._app.send_task(COMPACT_TASK, ignore_result=True)

    def try_lock(self, chore: str, duration_s: float, *, is_ours: bool = False) -> bool:
        """True for one caller in each period, and at once after Redis was emptied. `is_ours` prolongs a turn."""
        key = f"{_namespace(self.lane)}turn:{chore}"
        with translated_errors():
            return bool(self.redis.set(key, "", nx=not is_ours, px=max(1, round(duration_s * 1000))))

    def announce(self, **facts: str) -> None:
        with translated_errors():
            self.redis.hset("remory:service", items=[word for fact in facts.items() for word in fact])

    def is_busy(self) -> bool:
        return bool(self._run("is_busy"))

    def depths(self) -> list[Depth]:
        return [Depth(tenant, jobs, float(age_s)) for tenant, jobs, age_s in self._run("depths")]

    @cached_property
    def _app(self) -> "Celery":
        return make_app(self._settings)

    def _run(self, operation: str, *arguments: str | bytes | float) -> Any:
        with translated_errors():
            return self._script(args=[_namespace(self.lane), operation, *arguments])


def _parse(record: str) -> Pending:
    return Pending.from_bytes(record.encode(), "a job in Redis")

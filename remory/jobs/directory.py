"""Finding a tenant's jobs without visiting each of its sessions.

S3 files a job under its session, and a job's id does not name that. So the first search lists the
tenant's keys once, and leaves a directory in Redis, which the queue keeps up to date for an hour.
"""

import math
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

from remory.errors import (
    ConfigError,
    CorruptDataError,
    UnavailableError,
    not_a_cursor,
)
from remory.jobs.connection import translated_errors
from remory.jobs.log import JobLog
from remory.jobs.pending import LANES_IN_S3, Pending
from remory.jobs.queue import Queue
from remory.store.bucket import Bucket
from remory.store.keys import (
    Lane,
    job_of_key,
    parent_folder,
    pending_prefix,
    record_name,
    tenant_prefix,
)
from remory.store.session import Session, read_record

# queue.lua has this word as well.
_WHOLE = "whole"
_LIFE_S = 3600
_LONGEST_WAIT_S = 1
_ENTRIES_AT_ONCE = 1000
_LISTING: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
"""By tenant, so that searches that come together share one listing."""


class _Entry(NamedTuple):
    changed_at: float
    generation_folder: str


class Listed(NamedTuple):
    """A compaction or a research job."""

    changed_at: float
    id: str
    session: Session

    @property
    def changed_on(self) -> datetime:
        return datetime.fromtimestamp(self.changed_at, UTC)

    @property
    def cursor(self) -> str:
        return f"{self.changed_at!r}-{self.id}"


def place_of(cursor: str) -> tuple[float, str]:
    """Return what a job's time and id must sort before, to follow a cursor or to begin a list."""
    if not cursor:
        return math.inf, ""
    changed_at, _, job_id = cursor.partition("-")
    with suppress(ValueError):
        if JobLog.is_id(job_id):
            return float(changed_at), job_id
    raise not_a_cursor(cursor)


def jobs_in(session: Session) -> list[Listed]:
    """List one session's jobs, latest change first."""
    prefixes = (session.keys.jobs, session.keys.all_research)
    entries = _entries(chain.from_iterable(map(session.bucket.dated_keys, prefixes)))
    return sorted(
        (Listed(entry.changed_at, job_id, session) for job_id, entry in entries.items()),
        reverse=True,
    )


def unfinished_jobs(bucket: Bucket, tenant: str, job_id: str = "") -> list[Listed]:
    """List the jobs that are queued or running, latest first, or the compaction with that id."""
    folder = tenant_prefix(tenant)
    jobs = {}
    lanes: tuple[Lane, ...] = ("compaction",) if job_id else LANES_IN_S3
    for lane in lanes:
        for key, written in bucket.dated_keys(pending_prefix(folder, lane)):
            if job_id not in record_name(key):
                continue
            # The sweeper reports a damaged record.
            with suppress(CorruptDataError):
                pending = read_record(bucket, key, Pending)
                if pending is not None:
                    stored = pending.stored(bucket)
                    jobs[pending.job] = Listed(written.timestamp(), pending.job, stored)
    return sorted(jobs.values(), reverse=True)


def _entries(dated_keys: Iterable[tuple[str, datetime]]) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for key, written in dated_keys:
        found = job_of_key(key)
        if found:
            generation_folder, job_id = found
            entry = _Entry(written.timestamp(), generation_folder)
            entries[job_id] = max(entry, entries.get(job_id, entry))
    return entries


class JobDirectory:
    """It works without Redis too, by listing each time."""

    def __init__(self, bucket: Bucket, queue: Queue | None, tenant: str) -> None:
        self._bucket = bucket
        self._queue = queue
        self._tenant = tenant
        self._folder = tenant_prefix(tenant)
        self._places_key = f"remory:directory:{self._folder}"
        self._recent_key = f"remory:recent:{self._folder}"
        self._session_at = cache(partial(Session.at, bucket, tenant))

    def session_of(self, job_id: str) -> Session | None:
        places = self._places_in_redis([job_id]) or [self._place_by_listing(job_id)]
        return self._session(places[0])

    def latest_first(self, before: tuple[float, str] = (math.inf, "")) -> Iterator[Listed]:
        """Yield the jobs by their last change, to the precision of the servers' clocks."""
        for changed_at, job_id, place in self._changed_by(before[0]):
            session = self._session(place) if (changed_at, job_id) < before else None
            if session is not None:
                yield Listed(changed_at, job_id, session)

    def add_jobs_of(self, session: Session) -> None:
        """Add jobs that never passed through the queue, as a fork's and an import's have not."""
        jobs = jobs_in(session)
        places = {job.id: session.prefix for job in jobs}
        self._write(places, {job.id: job.changed_at for job in jobs})

    def _changed_by(self, latest: float) -> Iterator[tuple[float, str, str | None]]:
        """Yield each job's time, id and folder, the latest first and a batch at a time."""
        batch = self._batch_in_redis(latest, 0)
        if batch is None:
            with self._turn_to_list():
                batch = self._batch_in_redis(latest, 0)
                entries = self._list_and_keep() if batch is None else {}
            rows = [(at, job_id, folder) for job_id, (at, folder) in entries.items()]
            yield from sorted(rows, reverse=True)
        num_read = 0
        while batch:
            yield from batch
            num_read += len(batch)
            batch = self._batch_in_redis(latest, num_read)
            if batch is None:
                raise UnavailableError("Redis lost the directory of jobs meanwhile; try again")

    def _place_by_listing(self, job_id: str) -> str | None:
        with self._turn_to_list():
            places = self._places_in_redis([job_id])
            if places is not None:
                return places[0]
            entry = self._list_and_keep().get(job_id)
        return entry.generation_folder if entry else None

    @contextmanager
    def _turn_to_list(self) -> Iterator[None]:
        turn = _LISTING[self._tenant]
        # Each waiter holds one of the threads that all tenants share.
        if not turn.acquire(timeout=_LONGEST_WAIT_S):
            raise UnavailableError("this tenant's jobs are being listed; try again shortly")
        try:
            yield
        finally:
            turn.release()

    def _session(self, generation_folder: str | None) -> Session | None:
        """Return a job's session, unless it has been deleted."""
        session = self._session_at(parent_folder(generation_folder)) if generation_folder else None
        return session if session and session.prefix == generation_folder else None

    def _places_in_redis(self, job_ids: list[str]) -> list[str | None] | None:
        """Return the jobs' folders, or None if Redis has no whole directory."""
        if self._queue:
            with suppress(UnavailableError, ConfigError), translated_errors():
                whole, *places = self._queue.redis.hmget(self._places_key, [_WHOLE, *job_ids])
                if whole:
                    return [str(place) if place else None for place in places]
        return None

    def _batch_in_redis(
        self, latest: float, skip: int
    ) -> list[tuple[float, str, str | None]] | None:
        if self._queue:
            with suppress(UnavailableError, ConfigError), translated_errors():
                scored: Any = self._queue.redis.zrevrangebyscore(
                    self._recent_key, latest, -math.inf, skip, _ENTRIES_AT_ONCE, withscores=True
                )
                places = self._places_in_redis([job_id for job_id, _ in scored])
                if places is not None:
                    pairs = zip(scored, places, strict=True)
                    return [(score, job_id, place) for (job_id, score), place in pairs]
        return None

    def _list_and_keep(self) -> dict[str, _Entry]:
        # The directory is opened first, so that the queue adds whatever comes during the listing.
        token = secrets.token_hex(8)
        is_open = self._write({token: "listing"}, {})
        # This takes one request for about a hundred jobs.
        entries = _entries(self._bucket.dated_keys(self._folder))
        remaining = iter(entries.items())
        while is_open and (batch := list(islice(remaining, _ENTRIES_AT_ONCE))):
            places = {job: entry.generation_folder for job, entry in batch}
            is_open = self._write(places, {job: entry.changed_at for job, entry in batch})
        if is_open and self._queue:
            with suppress(UnavailableError, ConfigError):
                self._queue.seal_directory(self._folder, token)
        return entries

    def _write(self, places: dict[str, str], changed_at: dict[str, float]) -> bool:
        """Add to the directory. Return False if Redis is absent, down or full."""
        if self._queue is None:
            return False
        try:
            with translated_errors(), self._queue.redis.pipeline() as writes:
                if places:
                    writes.hset(self._places_key, items=list(chain.from_iterable(places.items())))
                if changed_at:
                    writes.zadd(self._recent_key, changed_at, nx=True)
                writes.expire(self._places_key, _LIFE_S)
                writes.expire(self._recent_key, _LIFE_S)
                writes.execute()
        except (UnavailableError, ConfigError):
            return False
        return True

"""Finding a tenant's jobs without visiting each of its sessions.

S3 files a job under its session, and a job's id does not name that. So the first search lists the
tenant's keys once, and leaves a directory in Redis, which the queue keeps up to date for an hour.
"""

import heapq
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain, islice
from typing import NamedTuple

from remory.errors import ConfigError, UnavailableError
from remory.jobs.connection import translated_errors
from remory.jobs.log import JobLog
from remory.jobs.queue import Queue
from remory.store.bucket import Bucket
from remory.store.keys import job_of_state_key, parent_folder, tenant_prefix
from remory.store.session import Session

# queue.lua has these two as well.
_MOST_RECENT = 1000
_WHOLE = "whole"
_LIFE_S = 3600
_LONGEST_WAIT_S = 1
_ENTRIES_AT_ONCE = 1000
_LISTING: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
"""By tenant, so that searches that come together share one listing."""


class _Entry(NamedTuple):
    changed_at: float
    generation_folder: str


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

    def find(self, job_id: str) -> JobLog | None:
        places = self._places_in_redis([job_id]) or [self._place_by_listing(job_id)]
        job = self._job(job_id, places[0])
        return job if job and job.find_state() else None

    def latest_first(self) -> Iterator[JobLog]:
        """Yield the jobs by their last change, to the precision of the servers' clocks."""
        recent = self._recent_in_redis()
        for job_id, place in (recent or {}).items():
            if job := self._job(job_id, place):
                yield job
        if recent is not None and len(recent) < _MOST_RECENT:
            return
        entries = self._list_and_keep()
        for job_id in sorted(entries, key=entries.__getitem__, reverse=True):
            is_shown = recent is not None and job_id in recent
            if not is_shown and (job := self._job(job_id, entries[job_id].generation_folder)):
                yield job

    def _place_by_listing(self, job_id: str) -> str | None:
        turn = _LISTING[self._tenant]
        # Each waiter holds one of the threads that all tenants share.
        if not turn.acquire(timeout=_LONGEST_WAIT_S):
            raise UnavailableError("this tenant's jobs are being listed; try again shortly")
        try:
            places = self._places_in_redis([job_id])
            if places is not None:
                return places[0]
            entry = self._list_and_keep().get(job_id)
        finally:
            turn.release()
        return entry.generation_folder if entry else None

    def _job(self, job_id: str, generation_folder: str | None) -> JobLog | None:
        """Return the job, unless its session has been deleted."""
        session = self._session_at(parent_folder(generation_folder)) if generation_folder else None
        return JobLog(session, job_id) if session and session.prefix == generation_folder else None

    def _places_in_redis(self, job_ids: list[str]) -> list[str | None] | None:
        """Return the jobs' folders, or None if Redis has no whole directory."""
        if self._queue:
            with suppress(UnavailableError, ConfigError), translated_errors():
                whole, *places = self._queue.redis.hmget(self._places_key, [_WHOLE, *job_ids])
                if whole:
                    return [str(place) if place else None for place in places]
        return None

    def _recent_in_redis(self) -> dict[str, str | None] | None:
        if self._queue:
            with suppress(UnavailableError, ConfigError), translated_errors():
                job_ids = list(map(str, self._queue.redis.zrevrange(self._recent_key, 0, -1)))
                places = self._places_in_redis(job_ids)
                if places is not None:
                    return dict(zip(job_ids, places, strict=True))
        return None

    def _list_and_keep(self) -> dict[str, _Entry]:
        # The directory is opened first, so that the queue adds whatever comes during the listing.
        token = secrets.token_hex(8)
        is_open = self._write({token: "listing"}, {})
        entries = self._list()
        remaining = iter(entries.items())
        while is_open and (batch := list(islice(remaining, _ENTRIES_AT_ONCE))):
            is_open = self._write({job: entry.generation_folder for job, entry in batch}, {})
        recent = heapq.nlargest(_MOST_RECENT, entries, key=entries.__getitem__)
        if (
            is_open
            and self._queue
            and self._write({}, {job: entries[job].changed_at for job in recent})
        ):
            with suppress(UnavailableError, ConfigError):
                self._queue.seal_directory(self._folder, token)
        return entries

    def _list(self) -> dict[str, _Entry]:
        """List every key of the tenant. That takes one request for about a hundred jobs."""
        entries: dict[str, _Entry] = {}
        for key, written in self._bucket.dated_keys(self._folder):
            if found := job_of_state_key(key):
                generation_folder, job_id = found
                # A job's newest state is listed first.
                entries.setdefault(job_id, _Entry(written.timestamp(), generation_folder))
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

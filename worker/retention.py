"""Retention, and collecting what killed clients and workers left behind."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta

from remory.errors import RemoryError
from remory.jobs import control
from remory.jobs.log import JobLog
from remory.jobs.pending import pending_ids
from remory.jobs.queue import Lease, Queue
from remory.settings import WorkerSettings
from remory.store.bucket import Bucket
from remory.store.keys import ROOT_PREFIX, is_session_folder, tenant_prefix
from remory.store.records import now
from remory.store.removal import purge_ended_generations, retire_versions, unneeded_tensors
from remory.store.session import Session
from worker.chores import reporting


def apply_retention(
    bucket: Bucket,
    queue: Queue,
    settings: WorkerSettings,
    on_error: Callable[[RemoryError], object],
    at: datetime | None = None,
) -> Counter[str]:
    """Visits every session of every tenant, and counts what it removed. Any number of copies may run at once."""
    counts: Counter[str] = Counter()
    for folder in _session_folders(bucket):
        with reporting(on_error):
            if settings.collect_orphans:
                counts["generations"] += len(purge_ended_generations(bucket, folder))
            if session := Session.at(bucket, None, folder):
                counts += _tidy_session(session, queue, settings, at or now())
    return +counts


def _session_folders(bucket: Bucket) -> Iterator[str]:
    for tenant_folder in bucket.folders(ROOT_PREFIX):
        yield from filter(is_session_folder, bucket.folders(tenant_folder))


def _tidy_session(session: Session, queue: Queue, settings: WorkerSettings, at: datetime) -> Counter[str]:
    if _has_pending(session):
        return Counter()
    job = JobLog.latest(session)
    state = job.find_state() if job else None
    if job and state and not state.has_ended:
        # Its submitter died before writing the pending record.
        control.publish(queue, job, state)
        return Counter(jobs=1)
    idle_days = settings.idle_session_days
    if idle_days and _last_write(session) < at - timedelta(days=idle_days) and JobLog.latest(session) == job:
        control.delete(session.bucket, queue, session.tenant, session.id)
        return Counter(sessions=1)
    counts = Counter(versions=retire_versions(session, settings.keep_versions) if settings.keep_versions else 0)
    if settings.collect_orphans:
        counts["tensors"] = _collect_tensors(session, queue, settings, at)
    return counts


def _collect_tensors(session: Session, queue: Queue, settings: WorkerSettings, at: datetime) -> int:
    newest = session.versions.last_number()
    unneeded = unneeded_tensors(session, at - timedelta(seconds=settings.orphan_age_s))
    # Tensors are named by content, so a new version could name one of these again.
    lease = Lease(tenant_prefix(session.tenant), session.folder, secrets.token_hex(8), settings.lease_s)
    if not unneeded or not queue.hold(lease):
        return 0
    try:
        if _has_pending(session) or session.versions.last_number() != newest:
            return 0
        session.bucket.delete_all(unneeded)
        return len(unneeded)
    finally:
        queue.release(lease)


def _has_pending(session: Session) -> bool:
    return any(pending_ids(session.bucket, tenant_prefix(session.tenant), session.generation))


def _last_write(session: Session) -> datetime:
    dates = (written for _, written in session.bucket.dated_keys(session.folder))
    return max(dates, default=now())

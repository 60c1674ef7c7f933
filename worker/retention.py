"""Removing old versions and idle sessions, and what killed clients and workers left behind."""

from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta

from remory.errors import RemoryError, skipping_damage
from remory.jobs import control
from remory.jobs.log import JobLog
from remory.jobs.pending import pending_ids
from remory.jobs.queue import Queue
from remory.settings import WorkerSettings
from remory.store.bucket import Bucket
from remory.store.keys import ROOT_PREFIX, is_session_folder, tenant_prefix
from remory.store.records import now
from remory.store.removal import purge_ended_generations, retire_versions, unneeded_tensors
from remory.store.session import Session


def apply_retention(
    bucket: Bucket,
    queue: Queue,
    settings: WorkerSettings,
    on_error: Callable[[RemoryError], object],
) -> Counter[str]:
    """Visit every session of every tenant, and count what was dealt with.

    Any number of copies may run at once.
    """
    counts: Counter[str] = Counter()
    for folder in _session_folders(bucket):
        with skipping_damage(on_error):
            if settings.collect_orphans:
                recently = now() - timedelta(seconds=settings.orphan_age_s)
                counts["generations"] += len(purge_ended_generations(bucket, folder, recently))
            session = Session.at(bucket, None, folder)
            if session is not None:
                counts += _apply_to_session(session, queue, settings)
    return Counter({kind: count for kind, count in counts.items() if count})


def _session_folders(bucket: Bucket) -> Iterator[str]:
    for tenant_folder in bucket.folders(ROOT_PREFIX):
        yield from filter(is_session_folder, bucket.folders(tenant_folder))


def _apply_to_session(session: Session, queue: Queue, settings: WorkerSettings) -> Counter[str]:
    if _has_pending(session):
        return Counter()
    job = JobLog.latest(session)
    state = job.find_state() if job else None
    if job and state and not state.has_ended:
        # Its submitter died before writing the pending record.
        control.publish(queue, job, state)
        return Counter(jobs=1)

    # The latest job is read again, in case one was submitted while the objects were being listed.
    if _is_idle(session, settings.idle_session_days) and JobLog.latest(session) == job:
        control.delete(session.bucket, queue, session.tenant, session.id)
        return Counter(sessions=1)

    counts: Counter[str] = Counter()
    if settings.keep_versions:
        counts["versions"] = retire_versions(session, settings.keep_versions)
    if settings.collect_orphans:
        unneeded = unneeded_tensors(session, now() - timedelta(seconds=settings.orphan_age_s))
        session.bucket.delete_all(unneeded)
        counts["tensors"] = len(unneeded)
    return counts


def _has_pending(session: Session) -> bool:
    return any(pending_ids(session.bucket, tenant_prefix(session.tenant), session.generation))


def _is_idle(session: Session, idle_days: float | None) -> bool:
    if not idle_days:
        return False
    return _last_write(session) < now() - timedelta(days=idle_days)


def _last_write(session: Session) -> datetime:
    dates = (written for _, written in session.bucket.dated_keys(session.folder))
    return max(dates, default=now())

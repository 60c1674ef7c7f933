"""Handover notes of stored sessions. Each follows its session's latest history, so it forgets what a rewind undid."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from remory.errors import CorruptDataError, SessionDeletedError
from remory.handover.anchors import ANCHORS_VERSION, Anchor, anchors_in
from remory.handover.note import Handover, merge, write_note
from remory.jobs.log import JobLog
from remory.store.bucket import Bucket
from remory.store.records import Record
from remory.store.removal import purge_ended_generations
from remory.store.repositories import filing_of, filings_of, repository_of
from remory.store.session import Session, read_record

_MOST_SESSIONS = 20
"""Older ones would hardly find room in the note."""
_READS_AT_ONCE = 8


class _Anchors(Record, frozen=True):
    anchors: list[Anchor]


def session_note(session: Session) -> Handover:
    repository = repository_of(session)
    filing = filing_of(session, repository) if repository else None
    stated = (filing.commit, filing.outcome) if filing else ()
    return write_note(_anchors_of(session, keep=False), [session.id], repository, *stated)


def repository_note(bucket: Bucket, tenant: str, repository: str) -> Handover:
    filed = list(islice(filings_of(bucket, tenant, repository), _MOST_SESSIONS))
    if not filed:
        return Handover(text="", repository=repository, sessions=[], anchors=[], omitted=0)
    sessions, newest = [session for session, _ in filed], filed[0][1]
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        anchors = merge(pool.map(_anchors_of, sessions))
    return write_note(anchors, [session.id for session in sessions], repository, newest.commit, newest.outcome)


def _anchors_of(session: Session, keep: bool = True) -> list[Anchor]:
    """`keep` stores them, which spares a repository's next reader the whole history."""
    try:
        if (job := JobLog.latest(session)) is None:
            return []
        history = job.request().history
        key, stored = f"{session.prefix}anchors/{ANCHORS_VERSION}-{history.chain}.json", None
        with suppress(CorruptDataError):
            stored = read_record(session.bucket, key, _Anchors)
        if stored is None:
            stored = _Anchors(anchors=anchors_in(session.read_history(history)))
            if keep and session.bucket.create(key, stored.to_bytes()):
                session.check_live()
    except (CorruptDataError, SessionDeletedError):
        if session.is_live():
            raise
        purge_ended_generations(session.bucket, session.folder)
        return []
    return [replace(anchor, session=session.id) for anchor in stored.anchors]

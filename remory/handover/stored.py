"""Handover notes of stored sessions.

A note is read from its session's latest history, so it forgets what a rewind undid.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from remory.errors import CorruptDataError, InvalidInputError, SessionDeletedError
from remory.handover.anchors import ANCHORS_VERSION, Anchor, anchors_in
from remory.handover.note import Handover, merge, write_note
from remory.jobs.log import JobLog
from remory.store.bucket import Bucket
from remory.store.records import Record
from remory.store.removal import purge_ended_generations
from remory.store.repositories import add_to_repository, entry_of, live_entries, repository_of
from remory.store.session import Session, read_record
from remory.store.subagents import MOST_SUBAGENTS, histories_and_mask, subagents_of

_MOST_SESSIONS = 20
"""Older ones would hardly find room in the note."""
_READS_AT_ONCE = 8
_LONGEST_NAME = 1000


class _Anchors(Record, frozen=True):
    anchors: list[Anchor]


def check_handover(
    session: str | None, repository: str | None, commit: str | None, outcome: str | None
) -> None:
    """Refuse arguments of `Client.handover` that are no text, or that do not go together."""
    for name, value in {"repository": repository, "commit": commit, "outcome": outcome}.items():
        is_valid = isinstance(value, str) and value.strip() and len(value) <= _LONGEST_NAME
        if value is not None and not is_valid:
            raise InvalidInputError(
                f"{name} must be text of 1 to {_LONGEST_NAME:,} characters, got {value!r:.40}"
            )
    if (commit or outcome) and None in (session, repository):
        raise InvalidInputError("a commit or an outcome needs both a session and a repository")


def hand_over(session: Session, repository: str, commit: str | None, outcome: str | None) -> None:
    """Add a session to a repository, and leave nothing behind if it is deleted meanwhile."""
    add_to_repository(session, repository, commit, outcome)
    if not session.is_live():
        purge_ended_generations(session.bucket, session.folder)


def session_note(session: Session) -> Handover:
    repository = repository_of(session)
    entry = entry_of(session, repository) if repository else None
    anchors = _anchors_of(session, store=False)
    if entry is None:
        return write_note(anchors, [session.id], repository)
    return write_note(anchors, [session.id], repository, entry.commit, entry.outcome)


def repository_note(bucket: Bucket, tenant: str, repository: str) -> Handover:
    """Merge the notes of a repository's newest sessions."""
    entries = list(islice(live_entries(bucket, tenant, repository), _MOST_SESSIONS))
    if not entries:
        return Handover(text="", repository=repository, sessions=[], anchors=[], omitted=0)
    sessions = [session for session, _ in entries]
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        anchors = merge(pool.map(_anchors_of, sessions))
    _, newest = entries[0]
    session_ids = [session.id for session in sessions]
    return write_note(anchors, session_ids, repository, newest.commit, newest.outcome)


def _anchors_of(session: Session, store: bool = True) -> list[Anchor]:
    """Return a session's anchors, or none if it has been deleted meanwhile."""
    try:
        anchors = _read_or_find_anchors(session, store)
    except (CorruptDataError, SessionDeletedError):
        if session.is_live():
            raise
        purge_ended_generations(session.bucket, session.folder)
        return []
    return [replace(anchor, session=session.id) for anchor in anchors]


def _read_or_find_anchors(session: Session, store: bool) -> list[Anchor]:
    """Storing the anchors spares a repository's next reader the whole history."""
    job = JobLog.latest(session)
    if job is None:
        return []
    history = job.request().history
    subagents = subagents_of(session)[-MOST_SUBAGENTS:]
    # A new sub-agent may show that a word of the same history is a credential.
    newest_subagent = f"-{subagents[-1].number}" if subagents else ""
    key = session.keys.anchors(ANCHORS_VERSION, history.cache_key + newest_subagent)
    with suppress(CorruptDataError):
        stored = read_record(session.bucket, key, _Anchors)
        if stored is not None:
            return stored.anchors
    messages = session.read_history(history)
    _, mask = histories_and_mask(session, messages, subagents)
    found = _Anchors(anchors=anchors_in(messages, mask))
    if store and session.bucket.create(key, found.to_bytes()):
        session.check_live()
    return found.anchors

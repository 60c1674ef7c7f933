"""Which code repository a session worked on, and each repository's list of its sessions."""

from collections.abc import Iterable, Iterator

from remory.errors import CorruptDataError, InvalidInputError
from remory.store.bucket import Bucket
from remory.store.keys import (
    GenerationKeys,
    generation_in_repository_key,
    next_repository_key,
    parent_folder,
    repository_prefix,
    subfolder,
    tenant_prefix,
)
from remory.store.records import Record
from remory.store.session import Session, read_record


class RepositoryLink(Record, frozen=True):
    """A session's repository. It is written once, so a note can never move to another."""

    repository: str


class RepositoryEntry(Record, frozen=True):
    """One session in a repository's list."""

    session: str
    generation: str
    commit: str | None = None
    outcome: str | None = None


def repository_of(session: Session) -> str | None:
    link = read_record(session.bucket, session.keys.repository_link, RepositoryLink)
    return link.repository if link else None


def add_to_repository(
    session: Session, repository: str, commit: str | None, outcome: str | None
) -> None:
    """Make the session the repository's newest. A commit or outcome that is not given is kept."""
    bucket = session.bucket
    bucket.create(session.keys.repository_link, RepositoryLink(repository=repository).to_bytes())
    linked = repository_of(session)
    if linked not in (repository, None):
        raise InvalidInputError(
            f"session {session.id!r} belongs to the repository {linked!r}, not {repository!r}"
        )

    prefix = repository_prefix(tenant_prefix(session.tenant), repository)
    keys = list(bucket.keys(prefix))
    newest_key = keys[0] if keys else None
    own_keys = _keys_of_generation(keys, session.generation)
    earlier = entry_of(session, repository)
    entry = RepositoryEntry(
        session=session.id,
        generation=session.generation,
        commit=commit or (earlier.commit if earlier else None),
        outcome=outcome or (earlier.outcome if earlier else None),
    )
    if entry == earlier and own_keys[:1] == keys[:1]:
        return

    key = next_repository_key(prefix, newest_key, session.generation)
    bucket.create(key, entry.to_bytes())
    if not session.is_live():
        # The session was deleted meanwhile, and that deletion may have missed the new entry.
        own_keys.append(key)
    bucket.delete_all(own_keys)


def entry_of(session: Session, repository: str) -> RepositoryEntry | None:
    keys = session.bucket.keys(repository_prefix(tenant_prefix(session.tenant), repository))
    own_keys = _keys_of_generation(keys, session.generation)
    return read_record(session.bucket, own_keys[0], RepositoryEntry) if own_keys else None


def live_entries(
    bucket: Bucket, tenant: str, repository: str
) -> Iterator[tuple[Session, RepositoryEntry]]:
    """Yield a repository's sessions, newest first. Entries of deleted sessions are removed."""
    seen = set()
    for key in bucket.keys(repository_prefix(tenant_prefix(tenant), repository)):
        entry = read_record(bucket, key, RepositoryEntry)
        if entry is None or entry.generation in seen:
            continue
        seen.add(entry.generation)
        session = Session(bucket, tenant, entry.session, entry.generation)
        if session.is_live():
            yield session, entry
        else:
            bucket.delete(key)


def remove_from_repository(bucket: Bucket, session_folder: str, generation: str) -> None:
    """Remove a generation's entries. Call it before the purge, which takes the link with it."""
    link_key = GenerationKeys(subfolder(session_folder, generation)).repository_link
    try:
        link = read_record(bucket, link_key, RepositoryLink)
    except CorruptDataError:
        # The repository's next reader removes the entry.
        return
    if link is not None:
        keys = bucket.keys(repository_prefix(parent_folder(session_folder), link.repository))
        bucket.delete_all(_keys_of_generation(keys, generation))


def _keys_of_generation(keys: Iterable[str], generation: str) -> list[str]:
    return [key for key in keys if generation_in_repository_key(key) == generation]

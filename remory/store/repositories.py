"""Which repository a session worked on, and each repository's list of its sessions."""

from collections.abc import Iterator

from remory.errors import CorruptDataError, InvalidInputError
from remory.hashing import hash_json
from remory.store.bucket import Bucket
from remory.store.keys import LAST_NUMBER, tenant_prefix
from remory.store.records import Record
from remory.store.session import Session, read_record


class RepositoryLink(Record, frozen=True):
    """Written once, so a session's note can never move to another repository."""

    repository: str


class RepositoryEntry(Record, frozen=True):
    session: str
    generation: str
    commit: str | None = None
    outcome: str | None = None


def repository_of(session: Session) -> str | None:
    binding = read_record(session.bucket, _binding_key(session.prefix), RepositoryLink)
    return binding.repository if binding else None


def file_session(session: Session, repository: str, commit: str | None, outcome: str | None) -> None:
    """As the repository's newest. What an earlier filing stated stays, unless it is stated anew."""
    bucket, prefix = session.bucket, _filings_prefix(tenant_prefix(session.tenant), repository)
    bucket.create(_binding_key(session.prefix), RepositoryLink(repository=repository).to_bytes())
    if (bound := repository_of(session)) not in (repository, None):
        raise InvalidInputError(f"session {session.id!r} belongs to the repository {bound!r}, not {repository!r}")
    keys = list(bucket.keys(prefix))
    own, earlier = _of_generation(keys, session.generation), filing_of(session, repository)
    filing = RepositoryEntry(
        session=session.id,
        generation=session.generation,
        commit=commit or (earlier.commit if earlier else None),
        outcome=outcome or (earlier.outcome if earlier else None),
    )
    if filing == earlier and own[:1] == keys[:1]:
        return
    # Counting down lists the newest first, with no clock to trust.
    number = int(keys[0].removeprefix(prefix).partition("-")[0]) - 1 if keys else LAST_NUMBER
    key = f"{prefix}{number:010d}-{session.generation}.json"
    bucket.create(key, filing.to_bytes())
    # A deletion that came meanwhile may have missed it.
    bucket.delete_all(own if session.is_live() else [*own, key])


def filing_of(session: Session, repository: str) -> RepositoryEntry | None:
    keys = session.bucket.keys(_filings_prefix(tenant_prefix(session.tenant), repository))
    own = _of_generation(list(keys), session.generation)
    return read_record(session.bucket, own[0], RepositoryEntry) if own else None


def filings_of(bucket: Bucket, tenant: str, repository: str) -> Iterator[tuple[Session, RepositoryEntry]]:
    """Of live sessions, newest first."""
    seen = set()
    for key in bucket.keys(_filings_prefix(tenant_prefix(tenant), repository)):
        if (filing := read_record(bucket, key, RepositoryEntry)) is None or filing.generation in seen:
            continue
        seen.add(filing.generation)
        if (session := Session(bucket, tenant, filing.session, filing.generation)).is_live():
            yield session, filing
        else:
            bucket.delete(key)


def unfile(bucket: Bucket, session_folder: str, generation: str) -> None:
    """Before the generation is purged, since only its binding says where it is filed."""
    try:
        binding = read_record(bucket, _binding_key(f"{session_folder}{generation}/"), RepositoryLink)
    except CorruptDataError:
        # The repository's next reader removes the filing.
        return
    if binding:
        tenant_folder = session_folder.rstrip("/").rpartition("/")[0] + "/"
        keys = bucket.keys(_filings_prefix(tenant_folder, binding.repository))
        bucket.delete_all(_of_generation(list(keys), generation))


def _of_generation(keys: list[str], generation: str) -> list[str]:
    return [key for key in keys if key.endswith(f"-{generation}.json")]


def _binding_key(generation_prefix: str) -> str:
    return f"{generation_prefix}repository.json"


def _filings_prefix(tenant_folder: str, repository: str) -> str:
    """No folder for each, which an earlier release's tidying would take for a deleted generation."""
    return f"{tenant_folder}_repositories/{hash_json(repository)[:32]}-"

"""Writing a session to one file. Indexes, memos and anchors are derived, and are left out."""

import sys
import zipfile
from collections.abc import Iterator
from typing import IO

from remory.copies.session_file import INDEX_NAME, DamagedFileError, Index, SessionFile
from remory.errors import CorruptDataError, UnavailableError
from remory.hashing import hash_bytes
from remory.savings import calls
from remory.store.records import Manifest
from remory.store.repositories import entry_of, repository_of
from remory.store.session import Session


def export_session(session: Session, file: IO[bytes]) -> None:
    """Write to a file that can be read back, which checks that an import will take it."""
    members = {}
    with zipfile.ZipFile(file, "w") as archive:
        for key, data in _objects(session):
            name = key.removeprefix(session.prefix)
            members[name] = hash_bytes(data)
            method = zipfile.ZIP_DEFLATED if name.endswith(".json") else zipfile.ZIP_STORED
            archive.writestr(name, data, method)
        repository = repository_of(session)
        entry = entry_of(session, repository) if repository else None
        index = Index(
            session=session.id,
            members=members,
            repository=repository,
            commit=entry.commit if entry else None,
            outcome=entry.outcome if entry else None,
        )
        archive.writestr(INDEX_NAME, index.to_bytes(), zipfile.ZIP_DEFLATED)
    session.check_live()
    try:
        SessionFile(file, max_bytes=sys.maxsize)
    except DamagedFileError as error:
        raise CorruptDataError(f"session {session.id!r:.200} is damaged: {error.fault}") from None


def _objects(session: Session) -> Iterator[tuple[str, bytes]]:
    """Yield records before what they point to, so that a job that runs meanwhile leaves no gap."""
    keys = session.keys
    tensors = set()
    for key, data in _under(session, keys.manifests):
        yield key, data
        tensor = keys.tensor(Manifest.from_bytes(data, key).soft_tokens.sha256)
        if tensor not in tensors:
            tensors.add(tensor)
            yield tensor, _tensor_of(session, key, tensor)
    records = (keys.retired_manifests, keys.submissions, keys.jobs, keys.all_research)
    for prefix in (*records, keys.subagents, keys.subagent_tensors, keys.history):
        yield from _under(session, prefix)
    yield calls.series_of(session).key(1), calls.read_calls(session).to_bytes()


def _under(session: Session, prefix: str) -> Iterator[tuple[str, bytes]]:
    for key in session.bucket.keys(prefix):
        data = session.bucket.get(key)
        if data is not None:
            yield key, data


def _tensor_of(session: Session, manifest_key: str, tensor_key: str) -> bytes:
    data = session.bucket.get(tensor_key)
    if data is not None:
        return data
    session.check_live()
    if session.bucket.get(manifest_key) is None:
        raise UnavailableError("a version was retired during the export; try again")
    raise CorruptDataError(f"{tensor_key} is missing")

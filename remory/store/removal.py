"""Removing a session's objects, or only those that no kept version needs."""

from datetime import datetime

from remory.store.bucket import Bucket
from remory.store.keys import head_key, session_prefix
from remory.store.repositories import unfile
from remory.store.session import Session


def end_generation(bucket: Bucket, tenant: str, session: str) -> bool:
    """Whether the session existed. From here on no reader finds it, and its id starts afresh."""
    key = head_key(session_prefix(tenant, session))
    existed = bucket.get(key) is not None
    if existed:
        bucket.delete(key)
    return existed


def purge_ended_generations(bucket: Bucket, folder: str) -> list[str]:
    """Remove every generation in a session's folder but the live one, and name them."""
    # Listed before the head is read, so that a generation begun meanwhile is not among them.
    generations = [each.removeprefix(folder).rstrip("/") for each in bucket.folders(folder)]
    live = Session.at(bucket, None, folder)
    ended = [each for each in generations if live is None or each != live.generation]
    for generation in ended:
        unfile(bucket, folder, generation)
        bucket.delete_all(bucket.keys(f"{folder}{generation}/"))
    return ended


def retire_versions(session: Session, keep: int) -> int:
    """A retired manifest is set aside and not deleted, since an agent's context may still lead back through it."""
    numbers = list(session.versions.numbers())[keep:]
    if numbers and (newest := session.versions.last()):
        # Raises if it is damaged, and the earlier ones are then all that opens.
        session.read_tensor(newest.soft_tokens)
    for number in reversed(numbers):
        if (data := session.bucket.get(session.versions.key(number))) is not None:
            session.bucket.create(session.retired.key(number), data)
            session.bucket.delete(session.versions.key(number))
    return len(numbers)


def unneeded_tensors(session: Session, written_before: datetime) -> list[str]:
    """The keys of those that no kept version names. Raises if a manifest cannot be read, since it might name any."""
    stored = [key for key, written in session.bucket.dated_keys(session.tensor_prefix) if written < written_before]
    if not stored:
        return []
    needed = {session.tensor_key(manifest.soft_tokens.sha256) for manifest in session.versions.newest_first()}
    return [key for key in stored if key not in needed]

"""Removing a session's objects, or only those that no kept version needs."""

from datetime import datetime

from remory.store.bucket import Bucket
from remory.store.keys import GenerationKeys, folder_name, head_key, session_prefix, subfolder
from remory.store.repositories import remove_from_repository
from remory.store.session import Session
from remory.tensors import HEADER_BYTES, stated_version


def end_generation(bucket: Bucket, tenant: str, session: str) -> bool:
    """Delete a session's head, so that no reader finds it. Return whether it existed."""
    key = head_key(session_prefix(tenant, session))
    existed = bucket.get(key) is not None
    if existed:
        bucket.delete(key)
    return existed


def purge_ended_generations(
    bucket: Bucket, folder: str, spare_copies_since: datetime | None = None
) -> list[str]:
    """Remove every generation in a session's folder but the live one, and name them.

    A fork or an import has no head until it is whole. One that began after `spare_copies_since` is
    left alone. Any other fails cleanly if it is still being written, as `new_generation` explains.
    """
    # Listed before the head is read, so that a generation begun meanwhile is not among them.
    generations = [folder_name(each) for each in bucket.folders(folder)]
    live_generation = _live_generation(bucket, folder)
    ended = []
    for generation in generations:
        if generation == live_generation:
            continue
        keys = GenerationKeys(subfolder(folder, generation))
        if spare_copies_since and any(
            written > spare_copies_since for _, written in bucket.dated_keys(keys.origin)
        ):
            continue
        bucket.delete(keys.origin)
        if _live_generation(bucket, folder) == generation:
            continue
        remove_from_repository(bucket, folder, generation)
        bucket.delete_all(bucket.keys(keys.prefix))
        ended.append(generation)
    return ended


def _live_generation(bucket: Bucket, folder: str) -> str | None:
    live = Session.at(bucket, None, folder)
    return live.generation if live else None


def retire_versions(session: Session, keep: int) -> int:
    """Retire all but the newest `keep` versions, and count them.

    A manifest is set aside and not deleted, since an agent's context may still lead back to it.
    """
    numbers = list(session.versions.numbers())[keep:]
    newest = session.versions.last() if numbers else None
    if newest is not None:
        # This raises if the newest is damaged. The earlier ones are then all that opens.
        session.read_tensor(newest.soft_tokens)
    for number in reversed(numbers):
        data = session.bucket.get(session.versions.key(number))
        if data is not None:
            session.bucket.create(session.retired.key(number), data)
            session.bucket.delete(session.versions.key(number))
    return len(numbers)


def unneeded_tensors(session: Session, written_before: datetime) -> list[str]:
    """List the keys of old tensors that no kept version names, and no later one ever can.

    So they may be deleted however much later. Raises if a manifest cannot be read, since it might
    name any of them.
    """
    stored = session.bucket.dated_keys(session.keys.tensors)
    old = [key for key, written in stored if written < written_before]
    if not old:
        return []
    manifests = list(session.versions.newest_first())
    needed = {session.keys.tensor(manifest.soft_tokens.sha256) for manifest in manifests}
    newest = manifests[0].version if manifests else 0

    def may_yet_be_committed(key: str) -> bool:
        # A file that states no version is of an earlier release. No worker makes its name again.
        version = stated_version(session.bucket.get(key, HEADER_BYTES) or b"")
        return version is not None and version > newest

    return [key for key in old if key not in needed and not may_yet_be_committed(key)]

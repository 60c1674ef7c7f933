"""Making a session appear whole or not at all."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Literal

from pydantic import Field

from remory.errors import RemoryError, SessionExistsError, UnavailableError
from remory.store.bucket import Bucket
from remory.store.keys import head_key
from remory.store.records import Manifest, Record, SessionHead, now
from remory.store.session import Session, read_record


class Origin(Record, frozen=True):
    """Where a copied session came from."""

    kind: Literal["fork", "import"]
    session: str
    version: int | None = None
    at: datetime = Field(default_factory=now)


def origin_of(session: Session) -> Origin | None:
    return read_record(session.bucket, session.keys.origin, Origin)


@contextmanager
def new_generation(
    bucket: Bucket, tenant: str, session_id: str, origin: Origin
) -> Iterator[Session]:
    """Yield a generation to fill. It gets its head, and so becomes the session, after the block.

    Until then a purge could take it for a deleted one. A purge removes the origin and then looks
    for the head, while this writes the head and then looks for the origin. So one of the two always
    sees the other, and a session is never left with objects missing.
    """
    taken = SessionExistsError(f"session {session_id!r:.200} exists: delete it, or use another id")
    if Session.find(bucket, tenant, session_id) is not None:
        raise taken
    session = Session(bucket, tenant, session_id, secrets.token_hex(8))
    head = SessionHead(tenant=tenant, session=session_id, generation=session.generation)
    try:
        bucket.create(session.keys.origin, origin.to_bytes())
        yield session
        # A write whose answer was lost is repeated, and then finds its own key taken.
        if not bucket.create(head_key(session.folder), head.to_bytes()) and not session.is_live():
            raise taken
    except BaseException:
        with suppress(RemoryError):
            if not session.is_live():
                bucket.delete_all(bucket.keys(session.prefix))
        raise
    if bucket.get(session.keys.origin) is None:
        if session.is_live():
            bucket.delete(head_key(session.folder))
        bucket.delete_all(bucket.keys(session.prefix))
        raise UnavailableError("a clean-up removed the copy while it was written; try again")


def moved_to(session: Session, manifest: Manifest, job_id: str) -> Manifest:
    """Return a manifest as the copy's own. Its contexts keep their bytes, marker and all."""
    identity = {"tenant": session.tenant, "session": session.id, "job": job_id}
    return manifest.model_copy(update=identity | {"copied_tag": manifest.marker.tag})

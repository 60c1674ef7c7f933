"""One session's objects in S3: its raw history, tensors and versions."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

from remory.context.fold import find_markers
from remory.errors import CorruptDataError, NewerFormatError, SessionDeletedError
from remory.hashing import checksum, hash_bytes
from remory.history.chain import hash_chain
from remory.history.messages import Message
from remory.store.bucket import Bucket
from remory.store.flags import flags_of, with_flags
from remory.store.keys import (
    GenerationKeys,
    folder_name,
    head_key,
    number_of,
    numbered_key,
    parent_folder,
    session_prefix,
    subfolder,
)
from remory.store.records import Manifest, Record, SessionHead, SoftTokensInfo, Span
from remory.store.segments import read_segments, write_segments

R = TypeVar("R", bound=Record)


def read_record(bucket: Bucket, key: str, kind: type[R]) -> R | None:
    data = bucket.get(key)
    return None if data is None else kind.from_bytes(data, key)


@dataclass(frozen=True)
class Series(Generic[R]):
    """Records numbered from 1. A number can be taken once, which is the only lock we rely on."""

    bucket: Bucket
    prefix: str
    kind: type[R]

    def last_number(self) -> int:
        """Return the newest record's number, or 0 if there is none."""
        key = self.bucket.first_key(self.prefix)
        return number_of(key) if key else 0

    def key(self, number: int) -> str:
        return numbered_key(self.prefix, number)

    def numbers(self) -> Iterator[int]:
        """List the records' numbers, newest first."""
        return (number_of(key) for key in self.bucket.keys(self.prefix))

    def get(self, number: int) -> R | None:
        return read_record(self.bucket, self.key(number), self.kind) if number else None

    def last(self) -> R | None:
        number = self.last_number()
        while True:
            record = self.get(number)
            # Retention may have removed it since the listing, once there was a newer one.
            newer = self.last_number() if number and record is None else number
            if newer <= number:
                return record
            number = newer

    def newest_first(self) -> Iterator[R]:
        for number in self.numbers():
            record = self.get(number)
            if record is not None:
                yield record

    def create(self, number: int, record: R) -> bool:
        """Write the record under that number. Return False if the number is taken."""
        return self.bucket.create(self.key(number), record.to_bytes())

    def append(self, record: R, *, expects_none: bool = False) -> int:
        """Write the record under the next free number, and return that number."""
        if expects_none and self.create(1, record):
            return 1
        while True:
            number = self.last_number() + 1
            if self.create(number, record):
                return number


@dataclass(frozen=True)
class Session:
    """One generation of a session. It is live until the session is deleted."""

    bucket: Bucket
    tenant: str
    id: str
    generation: str
    is_new: bool = field(default=False, compare=False)
    """Whether we have just created it. That is only a hint, since others may have written since."""

    @classmethod
    def find(cls, bucket: Bucket, tenant: str, session_id: str) -> Self | None:
        return cls.at(bucket, tenant, session_prefix(tenant, session_id))

    @classmethod
    def find_or_create(cls, bucket: Bucket, tenant: str, session_id: str) -> Self:
        while True:
            session = cls.find(bucket, tenant, session_id)
            if session is not None:
                return session
            head = SessionHead(tenant=tenant, session=session_id, generation=secrets.token_hex(8))
            if bucket.create(head_key(session_prefix(tenant, session_id)), head.to_bytes()):
                return cls(bucket, tenant, session_id, head.generation, is_new=True)

    @classmethod
    def at(cls, bucket: Bucket, tenant: str | None, folder: str) -> Self | None:
        """Return the live generation in a session's folder, if it has one.

        Without `tenant`, the session's head or else its folder says whose it is.
        """
        head = read_record(bucket, head_key(folder), SessionHead)
        if head is None:
            return None
        owner = tenant or head.tenant or folder_name(parent_folder(folder))
        return cls(bucket, owner, head.session, head.generation)

    @property
    def folder(self) -> str:
        """The folder that all the session's generations share."""
        return session_prefix(self.tenant, self.id)

    @property
    def prefix(self) -> str:
        """This generation's folder."""
        return subfolder(self.folder, self.generation)

    @property
    def keys(self) -> GenerationKeys:
        return GenerationKeys(self.prefix)

    @property
    def versions(self) -> Series[Manifest]:
        return Series(self.bucket, self.keys.manifests, Manifest)

    @property
    def retired(self) -> Series[Manifest]:
        """Versions that retention no longer keeps. Their tensors are gone."""
        return Series(self.bucket, self.keys.retired_manifests, Manifest)

    def is_live(self) -> bool:
        return self.find(self.bucket, self.tenant, self.id) == self

    def check_live(self) -> None:
        if not self.is_live():
            raise SessionDeletedError(f"session {self.id!r} was deleted")

    def manifest(self, version: int | None = None) -> Manifest | None:
        """Return that version's manifest, or by default the newest."""
        return self.versions.last() if version is None else self.versions.get(version)

    def kept_or_retired(self, version: int) -> Manifest | None:
        """Return a version's manifest, even if retention has removed its tensor."""
        return self.versions.get(version) or self.retired.get(version)

    def intact_versions(self, newest: int) -> Iterator[Manifest]:
        """Yield manifests from `newest` down, skipping damaged ones so the session can go on."""
        for number in range(newest, 0, -1):
            try:
                manifest = self.versions.get(number)
            except NewerFormatError:
                raise
            except CorruptDataError:
                continue
            if manifest is None:
                return
            yield manifest

    def commit(self, manifest: Manifest) -> bool:
        """Make a version exist. Return False if its number is taken.

        Everything that the manifest points to must be written first.
        """
        if not self.versions.create(manifest.version, manifest):
            return False
        # A worker that stood still for long may find its number free again, because the version
        # that took it has been retired since.
        retired = self.retired.get(manifest.version)
        if retired is None:
            return True
        self.bucket.delete(self.versions.key(manifest.version))
        return (retired.job, retired.submission) == (manifest.job, manifest.submission)

    def write_tensor(self, data: bytes) -> str:
        """Store a safetensors file under its SHA-256, and return that hash."""
        digest = hash_bytes(data)
        key = self.keys.tensor(digest)
        is_new = self.bucket.create(key, data)
        if not is_new and self.bucket.get(key) != data:
            self.bucket.mend(key, data)
        return digest

    def read_tensor(self, stated: SoftTokensInfo) -> bytes:
        key = self.keys.tensor(stated.sha256)
        data = self.bucket.get(key)
        if data is None:
            raise CorruptDataError(f"{key} is missing")
        # The checksum goes first: on some CPUs, SHA-256 takes longer than the download.
        if checksum(data) != stated.xxh3_128 and hash_bytes(data) != stated.sha256:
            raise CorruptDataError(f"{key} is damaged: it fails its SHA-256")
        return data

    def write_history(self, messages: Sequence[Message]) -> Span:
        """Store a history. Doing so again mends any of its segments that has been damaged."""
        chain = hash_chain(messages)
        write_segments(self.bucket, self.keys, messages, chain)
        return Span(count=len(messages), chain=chain[-1], flags=flags_of(messages))

    def read_history(self, span: Span) -> list[Message]:
        messages = read_segments(self.bucket, self.keys, span)
        return messages if span.flags is None else with_flags(messages, span.flags)

    def raw_history(self, messages: list[Message]) -> list[Message]:
        """Expand a context of this session into the history that it stands for.

        Messages that do not begin with such a context are returned as they are.
        """
        found = self.version_behind(messages, self.versions.get)
        if found is None:
            return messages
        summary_at, manifest = found
        assert manifest.fold is not None
        return manifest.fold.unfold(messages, summary_at, self.read_history(manifest.history))

    def version_behind(
        self, messages: list[Message], get_version: Callable[[int], Manifest | None]
    ) -> tuple[int, Manifest] | None:
        """If the messages begin with a context, return its summary's place and its version."""
        for position, marker in find_markers(messages):
            manifest = get_version(marker.version) or self.retired.get(marker.version)
            if manifest and manifest.fold and manifest.has_marker(marker):
                return position, manifest
        return None

"""One session's objects: its raw history, tensors and versions."""

import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from remory.context.fold import find_markers
from remory.errors import CorruptDataError, NewerFormatError, SessionDeletedError
from remory.hashing import checksum, hash_bytes
from remory.history.chain import hash_chain
from remory.history.messages import Message
from remory.store.bucket import Bucket
from remory.store.keys import head_key, number_of, numbered_key, session_prefix, tenant_prefix
from remory.store.records import Manifest, Record, Segment, SessionHead, SoftTokensInfo, Span

# Only the last, unfinished segment is uploaded again as a history grows.
SEGMENT_BYTES = 32 * 1024

R = TypeVar("R", bound=Record)


def read_record(bucket: Bucket, key: str, kind: type[R]) -> R | None:
    data = bucket.get(key)
    return None if data is None else kind.from_bytes(data, key)


@dataclass(frozen=True)
class Series(Generic[R]):
    """Records numbered from 1. Each number can be taken once, which is the only lock that safety needs."""

    bucket: Bucket
    prefix: str
    kind: type[R]

    def last_number(self) -> int:
        key = self.bucket.first_key(self.prefix)
        return number_of(key) if key else 0

    def key(self, number: int) -> str:
        return numbered_key(self.prefix, number)

    def numbers(self) -> Iterator[int]:
        """Newest first."""
        return map(number_of, self.bucket.keys(self.prefix))

    def get(self, number: int) -> R | None:
        return read_record(self.bucket, self.key(number), self.kind) if number else None

    def last(self) -> R | None:
        return self.get(self.last_number())

    def newest_first(self) -> Iterator[R]:
        return filter(None, map(self.get, self.numbers()))

    def create(self, number: int, record: R) -> bool:
        return self.bucket.create(self.key(number), record.to_bytes())


@dataclass(frozen=True)
class Session:
    bucket: Bucket
    tenant: str
    id: str
    generation: str

    @classmethod
    def find(cls, bucket: Bucket, tenant: str, session_id: str) -> Self | None:
        return cls.at(bucket, tenant, session_prefix(tenant, session_id))

    @classmethod
    def find_or_create(cls, bucket: Bucket, tenant: str, session_id: str) -> Self:
        while not (session := cls.find(bucket, tenant, session_id)):
            head = SessionHead(tenant=tenant, session=session_id, generation=secrets.token_hex(8))
            if bucket.create(head_key(session_prefix(tenant, session_id)), head.to_bytes()):
                return cls(bucket, tenant, session_id, head.generation)
        return session

    @classmethod
    def all_of(cls, bucket: Bucket, tenant: str) -> Iterator[Self]:
        for prefix in bucket.folders(tenant_prefix(tenant)):
            if session := cls.at(bucket, tenant, prefix):
                yield session

    @classmethod
    def at(cls, bucket: Bucket, tenant: str | None, folder: str) -> Self | None:
        """The live generation in a session's folder. Without `tenant`, the one that the folder belongs to."""
        head = read_record(bucket, head_key(folder), SessionHead)
        return (
            cls(bucket, tenant or head.tenant or folder.split("/")[1], head.session, head.generation) if head else None
        )

    @property
    def folder(self) -> str:
        return session_prefix(self.tenant, self.id)

    @property
    def prefix(self) -> str:
        return f"{self.folder}{self.generation}/"

    @property
    def tensor_prefix(self) -> str:
        return f"{self.prefix}tensors/"

    @property
    def versions(self) -> Series[Manifest]:
        return Series(self.bucket, f"{self.prefix}manifests/", Manifest)

    @property
    def retired(self) -> Series[Manifest]:
        """Versions that retention no longer keeps. Their tensors are gone."""
        return Series(self.bucket, f"{self.prefix}retired/", Manifest)

    def is_live(self) -> bool:
        return self.find(self.bucket, self.tenant, self.id) == self

    def check_live(self) -> None:
        if not self.is_live():
            raise SessionDeletedError(f"session {self.id!r} was deleted")

    def intact_versions(self, newest: int) -> Iterator[Manifest]:
        """From `newest` down. A damaged manifest is passed over, so that the session can go on."""
        for number in range(newest, 0, -1):
            try:
                if (manifest := self.versions.get(number)) is None:
                    return
            except NewerFormatError:
                raise
            except CorruptDataError:
                continue
            yield manifest

    def commit(self, manifest: Manifest) -> bool:
        """False if its number is taken. Everything that it points to must be written first."""
        if not self.versions.create(manifest.version, manifest):
            return False
        # A worker that stood still for long may find its number free again, because that version was retired.
        retired = self.retired.get(manifest.version)
        if retired:
            self.bucket.delete(self.versions.key(manifest.version))
        return retired is None or (retired.job, retired.submission) == (manifest.job, manifest.submission)

    def write_tensor(self, data: bytes) -> str:
        digest = hash_bytes(data)
        key = self.tensor_key(digest)
        if not self.bucket.create(key, data) and self.bucket.get(key) != data:
            self.bucket.mend(key, data)
        return digest

    def read_tensor(self, stated: SoftTokensInfo) -> bytes:
        key = self.tensor_key(stated.sha256)
        data = self.bucket.get(key)
        if data is None:
            raise CorruptDataError(f"{key} is missing")
        # The checksum first: on a CPU with no instructions for it, SHA-256 takes longer than the download.
        if checksum(data) != stated.xxh3_128 and hash_bytes(data) != stated.sha256:
            raise CorruptDataError(f"{key} is damaged: it fails its SHA-256")
        return data

    def write_history(self, messages: Sequence[Message]) -> Span:
        """Upload the segments that are not stored yet, oldest first, so that a stored one implies all before it."""
        chain = hash_chain(messages)
        missing = []
        for start, stop in reversed(_segment_bounds(messages)):
            if self.bucket.first_key(self._segment_key(chain[stop])):
                break
            missing.append((start, stop))
        for start, stop in reversed(missing):
            segment = Segment(after=Span(count=start, chain=chain[start]), messages=list(messages[start:stop]))
            self.bucket.create(self._segment_key(chain[stop]), segment.to_bytes())
        return Span(count=len(messages), chain=chain[-1])

    def read_history(self, span: Span) -> list[Message]:
        segments = []
        while span.count:
            key = self._segment_key(span.chain)
            segment = read_record(self.bucket, key, Segment)
            if segment is None:
                raise CorruptDataError(f"{key} is missing")
            if not segment.messages or hash_chain(segment.messages, segment.after.chain)[-1] != span.chain:
                raise CorruptDataError(f"{key} is damaged: it fails its hash chain")
            segments.append(segment.messages)
            span = segment.after
        return [message for messages in reversed(segments) for message in messages]

    def raw_history(self, messages: list[Message]) -> list[Message]:
        """If `messages` begin with a context of this session, the history that it stands for."""
        for position, marker in find_markers(messages):
            manifest = self.versions.get(marker.version) or self.retired.get(marker.version)
            if manifest and manifest.fold and manifest.marker == marker:
                return manifest.fold.unfold(messages, position, self.read_history(manifest.history))
        return messages

    def tensor_key(self, digest: str) -> str:
        return f"{self.tensor_prefix}{digest}.safetensors"

    def _segment_key(self, chain: str) -> str:
        return f"{self.prefix}history/{chain}.json"


def _segment_bounds(messages: Sequence[Message]) -> list[tuple[int, int]]:
    """Cut from the start, so that a grown history keeps its earlier segments."""
    bounds, start, size = [], 0, 0
    for stop, message in enumerate(messages, 1):
        size += len(json.dumps(message))
        if size >= SEGMENT_BYTES or stop == len(messages):
            bounds.append((start, stop))
            start, size = stop, 0
    return bounds

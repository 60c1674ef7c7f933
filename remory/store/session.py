"""One session's objects: its raw history, tensors and versions."""

import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from remory.errors import CorruptDataError
from remory.hashing import hash_bytes
from remory.history.chain import hash_chain
from remory.history.fold import find_markers
from remory.history.messages import Message
from remory.store.bucket import Bucket
from remory.store.keys import number_of, numbered_key, session_prefix, tenant_prefix
from remory.store.records import Manifest, Record, Segment, SessionHead, Span

# Only the last, unfinished segment is uploaded again as a history grows.
SEGMENT_BYTES = 32 * 1024
_HEAD = "session.json"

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

    def get(self, number: int) -> R | None:
        return read_record(self.bucket, numbered_key(self.prefix, number), self.kind) if number else None

    def last(self) -> R | None:
        return self.get(self.last_number())

    def newest_first(self) -> Iterator[R]:
        for key in self.bucket.keys(self.prefix, page_size=20):
            if record := read_record(self.bucket, key, self.kind):
                yield record

    def create(self, number: int, record: R) -> bool:
        return self.bucket.create(numbered_key(self.prefix, number), record.to_bytes())


@dataclass(frozen=True)
class Session:
    bucket: Bucket
    tenant: str
    id: str
    generation: str

    @classmethod
    def find(cls, bucket: Bucket, tenant: str, session_id: str) -> Self | None:
        return cls._at(bucket, tenant, session_prefix(tenant, session_id))

    @classmethod
    def find_or_create(cls, bucket: Bucket, tenant: str, session_id: str) -> Self:
        while not (session := cls.find(bucket, tenant, session_id)):
            head = SessionHead(session=session_id, generation=secrets.token_hex(8))
            bucket.create(session_prefix(tenant, session_id) + _HEAD, head.to_bytes())
        return session

    @classmethod
    def all_of(cls, bucket: Bucket, tenant: str) -> Iterator[Self]:
        for prefix in bucket.folders(tenant_prefix(tenant)):
            if session := cls._at(bucket, tenant, prefix):
                yield session

    @classmethod
    def _at(cls, bucket: Bucket, tenant: str, prefix: str) -> Self | None:
        head = read_record(bucket, prefix + _HEAD, SessionHead)
        return cls(bucket, tenant, head.session, head.generation) if head else None

    @property
    def prefix(self) -> str:
        return f"{session_prefix(self.tenant, self.id)}{self.generation}/"

    @property
    def versions(self) -> Series[Manifest]:
        """Creating a manifest is the commit. Everything that it points to must be written first."""
        return Series(self.bucket, f"{self.prefix}manifests/", Manifest)

    def write_tensor(self, data: bytes) -> str:
        digest = hash_bytes(data)
        self.bucket.create(self._tensor_key(digest), data)
        return digest

    def read_tensor(self, digest: str) -> bytes:
        key = self._tensor_key(digest)
        data = self.bucket.get(key)
        if data is None or hash_bytes(data) != digest:
            raise CorruptDataError(f"{key} is {'missing' if data is None else 'damaged: it fails its SHA-256'}")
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
            manifest = self.versions.get(marker.version)
            if manifest and manifest.fold and manifest.marker == marker:
                return manifest.fold.unfold(messages, position, self.read_history(manifest.history))
        return messages

    def _tensor_key(self, digest: str) -> str:
        return f"{self.prefix}tensors/{digest}.safetensors"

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

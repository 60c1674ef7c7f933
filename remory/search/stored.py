"""A session's search index: its chunks' vectors and atoms, in segments that are named by the history they end."""

import base64
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np

from remory.errors import CorruptDataError
from remory.store.records import Record
from remory.store.session import Session, read_record
from remory.tensors import Array

_STORED_TYPE = "<f2"
_READS_AT_ONCE = 8


class IndexSegment(Record, frozen=True):
    """The chunks of messages `start` up to `end`."""

    start: int
    end: int
    places: list[tuple[int, int]]
    """Each chunk's position and offset."""
    vectors: str
    """Base64 of little-endian float16, a row for each chunk."""
    atoms: list[int]
    """Of the last so many chunks of the index. The segment that freezes the threshold also relabels earlier ones."""
    threshold: float | None

    @classmethod
    def of(cls, vectors: Sequence[Array], **fields: object) -> Self:
        return cls.model_validate({"vectors": base64.b64encode(np.array(vectors, _STORED_TYPE).tobytes()), **fields})

    def rows(self) -> list[Array]:
        values = np.frombuffer(base64.b64decode(self.vectors), _STORED_TYPE).astype(np.float32)
        return list(values.reshape(len(self.places), -1)) if self.places else []


def as_stored(vectors: Array) -> Array:
    """Rounded, so that atoms come out the same whether an index is built at once or resumed."""
    return vectors.astype(_STORED_TYPE).astype(np.float32)


@dataclass(frozen=True)
class StoredIndex:
    session: Session
    recipe: str
    """A hash of all that shapes an index: the embedder, the chunking and the quantile."""

    @staticmethod
    def any_in(session: Session) -> bool:
        return session.bucket.first_key(_prefix(session)) is not None

    def read(
        self, chain: Sequence[str], known: Mapping[str, IndexSegment] | None = None, *, drop_damaged: bool = False
    ) -> dict[str, IndexSegment]:
        """By key and in order: an unbroken run from this history's start. No other history's segment is among them."""

        def fetch(key: str) -> IndexSegment | None:
            try:
                return (known or {}).get(key) or read_record(self.session.bucket, key, IndexSegment)
            except CorruptDataError:
                if drop_damaged:
                    self.session.bucket.delete(key)
                return None

        keys, segments = self._keys_along(chain), {}
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            for key, segment in zip(keys, pool.map(fetch, keys), strict=True):
                if segment is None:
                    break
                segments[key] = segment
        return segments

    def write(self, segment: IndexSegment, chain: Sequence[str]) -> None:
        key = f"{self._prefix}{segment.start}-{segment.end}-{chain[segment.end]}.json"
        self.session.bucket.create(key, segment.to_bytes())

    def drop_other_recipes(self) -> None:
        bucket = self.session.bucket
        for folder in bucket.folders(_prefix(self.session)):
            if folder != self._prefix:
                bucket.delete_all(bucket.keys(folder))

    def _keys_along(self, chain: Sequence[str]) -> list[str]:
        longest: dict[int, tuple[int, str]] = {}
        for key in self.session.bucket.keys(self._prefix):
            first, last, link = key.removeprefix(self._prefix).removesuffix(".json").split("-")
            start, end = int(first), int(last)
            if start < end < len(chain) and chain[end] == link:
                longest[start] = max((end, key), longest.get(start, (0, "")))
        keys, at = [], 0
        while at in longest:
            at, key = longest[at]
            keys.append(key)
        return keys

    @property
    def _prefix(self) -> str:
        return f"{_prefix(self.session)}{self.recipe}/"


def _prefix(session: Session) -> str:
    return f"{session.prefix}index/"

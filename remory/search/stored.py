"""A session's search index in S3: segments of vectors, each named by the history that it ends."""

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Self

import numpy as np

from remory.errors import CorruptDataError
from remory.hashing import hash_json
from remory.history.messages import Message
from remory.search.passages import Passage, passages_of, pieces_of
from remory.search.vectors import Atoms, DenseIndex
from remory.store.keys import FORMAT_VERSION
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


_CHUNKING_VERSION = 1
"""Raise it when the same messages come to give other chunks."""
_SEGMENT_CHUNKS = 128
_MOST_CHUNKS_A_MESSAGE = 2000
"""A segment holds whole messages, and one vast log must not take a worker's memory. Keywords find the rest."""


def index_id_of(fingerprint: str, quantile: float) -> str:
    return hash_json([FORMAT_VERSION, _CHUNKING_VERSION, fingerprint, quantile])[:16]


def join_segments(segments: Iterable[IndexSegment]) -> DenseIndex | None:
    """None if they hold no chunk."""
    places, rows = [], []
    labels: list[int] = []
    for segment in segments:
        places += segment.places
        rows += segment.rows()
        labels[len(places) - len(segment.atoms) :] = segment.atoms
    return DenseIndex(places, np.stack(rows), labels) if rows else None


def further_segments(
    messages: Sequence[Message], stored: Sequence[IndexSegment], embed: Callable[[list[str]], Array], quantile: float
) -> Iterator[IndexSegment]:
    """For the messages after `stored`. Only those are embedded."""
    index, start = join_segments(stored), stored[-1].end if stored else 0
    atoms = Atoms.restored(quantile, index.vectors, index.labels, stored[-1].threshold) if index else Atoms(quantile)
    chunks: list[Passage] = []
    for position in range(start, len(messages)):
        passages = (each for piece in pieces_of(messages[position]) for each in passages_of(position, piece))
        chunks += islice((each for each in passages if each.is_chunk), _MOST_CHUNKS_A_MESSAGE)
        if len(chunks) < _SEGMENT_CHUNKS and position + 1 < len(messages):
            continue
        texts = [chunk.readable for chunk in chunks]
        distinct = list(dict.fromkeys(texts))
        vector_of = dict(zip(distinct, as_stored(embed(distinct)), strict=True)) if distinct else {}
        unchanged = 0 if atoms.threshold is None else len(atoms.labels)
        for text in texts:
            atoms.add(vector_of[text])
        yield IndexSegment.of(
            [vector_of[text] for text in texts],
            start=start,
            end=position + 1,
            places=[chunk.place for chunk in chunks],
            atoms=atoms.labels[unchanged:],
            threshold=atoms.threshold,
        )
        start, chunks = position + 1, []

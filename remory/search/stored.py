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
from remory.store.keys import FORMAT_VERSION, index_segment_key, parse_index_segment_key, subfolder
from remory.store.records import Record
from remory.store.session import Session, read_record
from remory.tensors import Array

_CHUNKING_VERSION = 1
"""Raise it when the same messages come to give other chunks."""
_SEGMENT_CHUNKS = 128
_MOST_CHUNKS_A_MESSAGE = 2000
"""One vast log must not take a worker's memory. Keywords still find the rest of it."""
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
    """The atoms of the index's last so many chunks.

    Usually those are this segment's. The one that fixes the threshold relabels earlier chunks too.
    """
    threshold: float | None

    @classmethod
    def of(cls, vectors: Sequence[Array], **fields: object) -> Self:
        encoded = base64.b64encode(np.array(vectors, _STORED_TYPE).tobytes())
        return cls.model_validate({"vectors": encoded, **fields})

    def rows(self) -> list[Array]:
        values = np.frombuffer(base64.b64decode(self.vectors), _STORED_TYPE).astype(np.float32)
        return list(values.reshape(len(self.places), -1)) if self.places else []


@dataclass(frozen=True)
class StoredIndex:
    session: Session
    index_id: str
    """From `index_id_of`."""

    @staticmethod
    def any_in(session: Session) -> bool:
        return session.bucket.first_key(session.keys.indexes) is not None

    def read(
        self,
        chain: Sequence[str],
        known: Mapping[str, IndexSegment] | None = None,
        *,
        drop_damaged: bool = False,
    ) -> dict[str, IndexSegment]:
        """Return, by key, the unbroken run of segments from the start of this history.

        Those in `known` are not downloaded again.
        """
        bucket = self.session.bucket

        def fetch(key: str) -> IndexSegment | None:
            if known and key in known:
                return known[key]
            try:
                return read_record(bucket, key, IndexSegment)
            except CorruptDataError:
                if drop_damaged:
                    bucket.delete(key)
                return None

        keys = self._keys_along(chain)
        segments = {}
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            for key, segment in zip(keys, pool.map(fetch, keys), strict=True):
                if segment is None:
                    break
                segments[key] = segment
        return segments

    def write(self, segment: IndexSegment, chain: Sequence[str]) -> None:
        key = index_segment_key(self._folder, segment.start, segment.end, chain[segment.end])
        self.session.bucket.create(key, segment.to_bytes())

    def drop_other_indexes(self) -> None:
        """Delete the indexes that were built with another embedder or other settings."""
        bucket = self.session.bucket
        for folder in bucket.folders(self.session.keys.indexes):
            if folder != self._folder:
                bucket.delete_all(bucket.keys(folder))

    def _keys_along(self, chain: Sequence[str]) -> list[str]:
        """List the keys of this history's segments in order, taking the longest at each start."""
        longest_from: dict[int, tuple[int, str]] = {}
        for key in self.session.bucket.keys(self._folder):
            start, end, link = parse_index_segment_key(key)
            if start < end < len(chain) and chain[end] == link:
                longest_from[start] = max((end, key), longest_from.get(start, (0, "")))
        keys = []
        position = 0
        while position in longest_from:
            position, key = longest_from[position]
            keys.append(key)
        return keys

    @property
    def _folder(self) -> str:
        return subfolder(self.session.keys.indexes, self.index_id)


def index_id_of(fingerprint: str, quantile: float) -> str:
    """Hash all that shapes an index: the embedder's fingerprint, the chunking and the quantile."""
    return hash_json([FORMAT_VERSION, _CHUNKING_VERSION, fingerprint, quantile])[:16]


def as_stored(vectors: Array) -> Array:
    """Round vectors as storing would, so a resumed index gets the same atoms as an unbroken one."""
    return vectors.astype(_STORED_TYPE).astype(np.float32)


def join_segments(segments: Iterable[IndexSegment]) -> DenseIndex | None:
    """Put segments together into one index. Return None if they hold no chunk."""
    places = []
    rows = []
    labels: list[int] = []
    for segment in segments:
        places += segment.places
        rows += segment.rows()
        first_labelled = len(places) - len(segment.atoms)
        labels[first_labelled:] = segment.atoms
    return DenseIndex(places, np.stack(rows), labels) if rows else None


def further_segments(
    messages: Sequence[Message],
    stored: Sequence[IndexSegment],
    embed: Callable[[list[str]], Array],
    quantile: float,
) -> Iterator[IndexSegment]:
    """Yield segments for the messages after `stored`. Only those messages are embedded."""
    index = join_segments(stored)
    if index is None:
        atoms = Atoms(quantile)
    else:
        atoms = Atoms.restored(quantile, index.vectors, index.labels, stored[-1].threshold)

    start = stored[-1].end if stored else 0
    chunks: list[Passage] = []
    for position in range(start, len(messages)):
        chunks += islice(_chunks_of(position, messages[position]), _MOST_CHUNKS_A_MESSAGE)
        end = position + 1
        # A segment holds whole messages.
        if len(chunks) < _SEGMENT_CHUNKS and end < len(messages):
            continue
        vectors = _embed_once_each([chunk.readable for chunk in chunks], embed)
        # Until the threshold is fixed, adding a vector may relabel every earlier chunk.
        num_settled = 0 if atoms.threshold is None else len(atoms.labels)
        for vector in vectors:
            atoms.add(vector)
        yield IndexSegment.of(
            vectors,
            start=start,
            end=end,
            places=[chunk.place for chunk in chunks],
            atoms=atoms.labels[num_settled:],
            threshold=atoms.threshold,
        )
        start = end
        chunks = []


def _chunks_of(position: int, message: Message) -> Iterator[Passage]:
    for piece in pieces_of(message):
        yield from (passage for passage in passages_of(position, piece) if passage.is_chunk)


def _embed_once_each(texts: list[str], embed: Callable[[list[str]], Array]) -> list[Array]:
    if not texts:
        return []
    distinct = list(dict.fromkeys(texts))
    vector_of = dict(zip(distinct, as_stored(embed(distinct)), strict=True))
    return [vector_of[text] for text in texts]

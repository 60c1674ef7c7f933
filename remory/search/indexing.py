"""Bringing a history's index up to date, a segment at a time, and putting its segments together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from remory.hashing import hash_json
from remory.history.messages import Message
from remory.search.atoms import Atoms
from remory.search.dense import DenseIndex
from remory.search.index import Passage, passages_of
from remory.search.pieces import pieces_of
from remory.search.stored import IndexSegment, as_stored
from remory.store.keys import FORMAT_VERSION
from remory.tensors import Array

_CHUNKING_VERSION = 1
"""Raise it when the same messages come to give other chunks."""
_SEGMENT_CHUNKS = 128
_MOST_CHUNKS_A_MESSAGE = 2000
"""A segment holds whole messages, and one vast log must not take a worker's memory. Keywords find the rest."""


def recipe_of(fingerprint: str, quantile: float) -> str:
    return hash_json([FORMAT_VERSION, _CHUNKING_VERSION, fingerprint, quantile])[:16]


def joined(segments: Iterable[IndexSegment]) -> DenseIndex | None:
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
    index, start = joined(stored), stored[-1].end if stored else 0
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

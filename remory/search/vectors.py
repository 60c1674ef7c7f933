"""Ranking a history's chunks by their vectors: one by one, or in clusters.

The clusters are those of the RSM-full method, which calls them atoms.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from remory.tensors import Array

CALIBRATION_CHUNKS = 64
"""How many chunks it takes to set the threshold for joining an atom."""
_MEMBERS_AT_ONCE = 64
_TOP_ATOMS = 8
_TOP_MEMBERS = 4

Place = tuple[int, int]
"""A chunk's message, and its offset there."""


class Atoms:
    """Clusters chunks as they come.

    A chunk joins the atom with the nearest centroid if it is close enough to one of its members.
    Otherwise it starts a new atom. Chunks are numbered in the order that they came, and an atom's
    label is the number of its first chunk.
    """

    def __init__(self, quantile: float) -> None:
        self._quantile = quantile
        self.threshold: float | None = None
        """The least cosine that counts as close. It is set once, when there are enough chunks.
        Until then each chunk is its own atom."""
        self._vectors: list[Array] = []
        self._forget_atoms()

    @classmethod
    def restored(
        cls, quantile: float, vectors: Array, labels: Sequence[int], threshold: float | None
    ) -> "Atoms":
        """Rebuild a stored clustering, so that more chunks can be added to it."""
        atoms = cls(quantile)
        atoms._restore(vectors, labels, threshold)
        return atoms

    def add(self, vector: Array) -> None:
        """Add the next chunk, whose vector has unit length."""
        self._vectors.append(vector)
        if self.threshold is None and len(self._vectors) == CALIBRATION_CHUNKS:
            self.threshold = self._calibrated_threshold()
            # The chunks so far are clustered again, now that there is a threshold.
            self._forget_atoms()
        for chunk in range(len(self.labels), len(self._vectors)):
            self._label_next_chunk(self._choose_atom(chunk))

    def _restore(self, vectors: Array, labels: Sequence[int], threshold: float | None) -> None:
        self._vectors = list(vectors)
        self.threshold = threshold
        for label in labels:
            self._label_next_chunk(label)

    def _forget_atoms(self) -> None:
        self.labels: list[int] = []
        """Each chunk's atom."""
        self._row_of: dict[int, int] = {}
        """By an atom's label, its row in the three below."""
        self._members: list[list[int]] = []
        self._sums: list[Array] = []
        self._centroids = np.empty((0, 0), np.float32)

    def _calibrated_threshold(self) -> float:
        """Return the quantile of the cosines between each chunk and its nearest earlier one."""
        cosines = np.stack(self._vectors) @ np.stack(self._vectors).T
        nearest = [cosines[chunk, :chunk].max() for chunk in range(1, CALIBRATION_CHUNKS)]
        return float(np.quantile(nearest, self._quantile))

    def _choose_atom(self, chunk: int) -> int:
        """Return the label of the atom that a chunk joins, or its own number for a new atom."""
        if self.threshold is None or not self._members:
            return chunk
        vector = self._vectors[chunk]
        centroids = self._centroids[: len(self._members)]
        # Of equals, argmax takes the first, which is the older.
        members = self._members[int(np.argmax(centroids @ vector))]
        # Members are tried newest first and a block at a time, since a log's thousands of like
        # chunks nearly always match a recent one.
        for end in range(len(members), 0, -_MEMBERS_AT_ONCE):
            block = members[max(0, end - _MEMBERS_AT_ONCE) : end]
            cosines = np.stack([self._vectors[member] for member in block]) @ vector
            if np.max(cosines) >= self.threshold:
                return self.labels[members[0]]
        return chunk

    def _label_next_chunk(self, label: int) -> None:
        """Put the first chunk that has no atom into the atom with this label, new or not."""
        chunk = len(self.labels)
        vector = self._vectors[chunk]
        if label not in self._row_of:
            self._row_of[label] = len(self._members)
            self._members.append([])
            self._sums.append(np.zeros_like(vector))
        row = self._row_of[label]
        if row == len(self._centroids):
            # Doubling spares a copy for each new atom.
            self._centroids = np.resize(self._centroids, (2 * row + 1, len(vector)))
        self.labels.append(label)
        self._members[row].append(chunk)
        self._sums[row] += vector
        self._centroids[row] = unit(self._sums[row])


class DenseIndex:
    """Each chunk's place, vector and atom. It may cover only the beginning of a history.

    It never changes, so threads may share it.
    """

    def __init__(self, places: Sequence[Place], vectors: Array, labels: Sequence[int]) -> None:
        self.places = places
        self.vectors = vectors
        self.labels = labels
        members = defaultdict(list)
        for chunk, label in enumerate(labels):
            members[label].append(chunk)
        self._members = list(members.values())

    def nearest(self, query: Array) -> list[int]:
        """Return every chunk's number, closest first. The newer wins a tie."""
        order: list[int] = np.argsort(self.vectors @ query, kind="stable")[::-1].tolist()
        return order

    def by_atom(self, query: Array, *, singular: bool = False) -> list[int]:
        """Return every chunk's number, in RSM-full's order.

        The best members of the best atoms come first, then those atoms' other members, then the
        remaining atoms. `singular` scores an atom by its top singular vector, not its centroid.
        """
        cosines = (self.vectors @ query).tolist()
        scores = np.abs(self._singular_vectors @ query) if singular else self._centroids @ query
        atoms = [
            sorted(self._members[row], key=lambda chunk: (-cosines[chunk], -chunk))
            for row in np.argsort(-scores, kind="stable").tolist()
        ]
        order: list[int] = []
        for members in atoms[:_TOP_ATOMS]:
            order += members[:_TOP_MEMBERS]
        for members in atoms[:_TOP_ATOMS]:
            order += members[_TOP_MEMBERS:]
        for members in atoms[_TOP_ATOMS:]:
            order += members
        return order

    @cached_property
    def atoms(self) -> dict[Place, int]:
        """Each chunk's atom, by the chunk's place."""
        return dict(zip(self.places, self.labels, strict=True))

    @cached_property
    def _centroids(self) -> Array:
        return unit(np.stack([self.vectors[members].sum(0) for members in self._members]))

    @cached_property
    def _singular_vectors(self) -> Array:
        return np.stack([_top_singular_vector(self.vectors[members]) for members in self._members])


@dataclass(frozen=True)
class EmbeddedQuery:
    """A query's vector, with an index that the same model made."""

    index: DenseIndex
    query: Array


def unit(vectors: Array) -> Array:
    """Scale each vector to length 1. A vector of zeros stays as it is."""
    scaled: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return scaled


def _top_singular_vector(rows: Array) -> Array:
    _, _, right_vectors = np.linalg.svd(rows, full_matrices=False)
    top: Array = right_vectors[0]
    return top

"""Ranking a history's chunks by their vectors: one by one, or in clusters that RSM-full calls atoms."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from remory.tensors import Array

CALIBRATION_CHUNKS = 64
_MEMBERS_AT_ONCE = 64


class Atoms:
    """A chunk is named by its place in the stream, and an atom by its first chunk."""

    def __init__(self, quantile: float) -> None:
        self._quantile = quantile
        self.threshold: float | None = None
        """Frozen once there are enough chunks. Until then each is its own atom."""
        self._vectors: list[Array] = []
        self._forget_atoms()

    @classmethod
    def restored(cls, quantile: float, vectors: Array, labels: Sequence[int], threshold: float | None) -> "Atoms":
        atoms = cls(quantile)
        atoms._vectors, atoms.threshold = list(vectors), threshold
        for label in labels:
            atoms._join(label)
        return atoms

    def add(self, vector: Array) -> None:
        """`vector` has unit length."""
        self._vectors.append(vector)
        if self.threshold is None and len(self._vectors) == CALIBRATION_CHUNKS:
            cosines = np.stack(self._vectors) @ np.stack(self._vectors).T
            nearest = [cosines[at, :at].max() for at in range(1, CALIBRATION_CHUNKS)]
            self.threshold = float(np.quantile(nearest, self._quantile))
            self._forget_atoms()
        while len(self.labels) < len(self._vectors):
            self._join(self._atom_for(len(self.labels)))

    def _forget_atoms(self) -> None:
        self.labels: list[int] = []
        """Each chunk's atom."""
        self._row_of: dict[int, int] = {}
        self._members: list[list[int]] = []
        self._sums: list[Array] = []
        self._centroids = np.empty((0, 0), np.float32)

    def _atom_for(self, chunk: int) -> int:
        if self.threshold is None or not self._members:
            return chunk
        vector = self._vectors[chunk]
        # Of equals, argmax takes the first, which is the older.
        members = self._members[int(np.argmax(self._centroids[: len(self._members)] @ vector))]
        # Newest first and a block at a time, since a log's thousands of like chunks nearly always match a recent one.
        blocks = (members[max(0, end - _MEMBERS_AT_ONCE) : end] for end in range(len(members), 0, -_MEMBERS_AT_ONCE))
        closest = (np.max(np.stack([self._vectors[each] for each in block]) @ vector) for block in blocks)
        return self.labels[members[0]] if any(cosine >= self.threshold for cosine in closest) else chunk

    def _join(self, label: int) -> None:
        chunk = len(self.labels)
        vector, row = self._vectors[chunk], self._row_of.setdefault(label, len(self._members))
        if row == len(self._members):
            self._members.append([])
            self._sums.append(np.zeros_like(vector))
        if row == len(self._centroids):
            self._centroids = np.resize(self._centroids, (2 * row + 1, len(vector)))
        self.labels.append(label)
        self._members[row].append(chunk)
        self._sums[row] += vector
        self._centroids[row] = unit(self._sums[row])


def unit(vectors: Array) -> Array:
    scaled: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return scaled


_TOP_ATOMS = 8
_TOP_MEMBERS = 4

Place = tuple[int, int]
"""A chunk's message, and its offset there."""


class DenseIndex:
    """It never changes, so threads may share it. It may cover only the beginning of a history."""

    def __init__(self, places: Sequence[Place], vectors: Array, labels: Sequence[int]) -> None:
        self.places, self.vectors, self.labels = places, vectors, labels
        members = defaultdict(list)
        for chunk, label in enumerate(labels):
            members[label].append(chunk)
        self._members = list(members.values())

    def nearest(self, query: Array) -> list[int]:
        """Every chunk, closest first. The newer wins a tie."""
        order: list[int] = np.argsort(self.vectors @ query, kind="stable")[::-1].tolist()
        return order

    def by_atom(self, query: Array, *, singular: bool = False) -> list[int]:
        """Every chunk: the best members of the best atoms, then those atoms' others, then further atoms."""
        cosines = (self.vectors @ query).tolist()
        scores = np.abs(self._singular_vectors @ query) if singular else self._centroids @ query
        atoms = [
            sorted(self._members[row], key=lambda chunk: (-cosines[chunk], -chunk))
            for row in np.argsort(-scores, kind="stable").tolist()
        ]
        best = atoms[:_TOP_ATOMS]
        parts = [*(each[:_TOP_MEMBERS] for each in best), *(each[_TOP_MEMBERS:] for each in best), *atoms[_TOP_ATOMS:]]
        return [chunk for part in parts for chunk in part]

    @cached_property
    def atoms(self) -> dict[Place, int]:
        return dict(zip(self.places, self.labels, strict=True))

    @cached_property
    def _centroids(self) -> Array:
        return unit(np.stack([self.vectors[members].sum(0) for members in self._members]))

    @cached_property
    def _singular_vectors(self) -> Array:
        return np.stack([np.linalg.svd(self.vectors[members], full_matrices=False)[2][0] for members in self._members])


@dataclass(frozen=True)
class EmbeddedQuery:
    """A query's vector, with an index that the same model made."""

    index: DenseIndex
    query: Array

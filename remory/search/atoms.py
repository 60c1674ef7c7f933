"""RSM-full's memory: chunks stream into atoms, by a cosine gate on the closest member of the closest atom."""

from collections.abc import Sequence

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

"""Ranking a history's chunks by what they mean: one by one, or atom by atom."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from remory.search.atoms import unit
from remory.tensors import Array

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
class Meaning:
    """A query's vector, with an index that the same model made."""

    index: DenseIndex
    query: Array

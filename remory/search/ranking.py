"""The ways to rank a history's passages, and fusing several rankings into one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

from remory.errors import InvalidInputError

T = TypeVar("T")

Method = Literal["fusion", "rsm", "dense", "bm25", "recency"]
METHODS: tuple[Method, ...] = get_args(Method)
NEEDS_MEANING = ("fusion", "rsm", "dense")
"""The methods that need the query's vector."""
DEFAULT_METHOD: Method = "fusion"


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The choices within the ranking methods. The manual says how the defaults were chosen."""

    singular: bool = False
    """Whether an atom is scored by its top singular vector, in place of its centroid."""
    fuses_atoms: bool = True
    """Whether the fusion takes RSM-full's ranking, in place of the flat one."""
    rank_constant: float = 60
    """The `constant` of `fuse`. The larger it is, the less a top rank stands out."""
    keyword_weight: float = 1
    """What the ranking by keywords counts for, where the ranking by meaning counts for 1."""


def check_method(method: object) -> None:
    """Raise `InvalidInputError` unless `method` is None or names a method."""
    if method is not None and method not in METHODS:
        raise InvalidInputError(f"method must be one of {', '.join(METHODS)}, got {method!r:.40}")


def fuse(
    rankings: Iterable[Sequence[T]], constant: float = 60, weights: Sequence[float] = ()
) -> list[T]:
    """Merge rankings by reciprocal rank, since BM25's scores and cosines cannot be compared.

    The earlier ranking wins a tie.
    """
    scores: defaultdict[T, float] = defaultdict(float)
    for index, ranking in enumerate(rankings):
        weight = weights[index] if weights else 1
        for rank, item in enumerate(ranking, 1):
            scores[item] += weight / (constant + rank)
    return sorted(scores, key=lambda item: -scores[item])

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
DEFAULT_METHOD: Method = "fusion"


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """docs/recall.md says how the defaults were chosen."""

    singular: bool = False
    """Whether an atom is scored by its top singular vector, in place of its centroid."""
    fuses_atoms: bool = True
    """Whether the fusion takes RSM-full's ranking, in place of the flat one."""
    rank_constant: float = 60
    keyword_weight: float = 1


def check_method(method: object) -> None:
    if method is not None and method not in METHODS:
        raise InvalidInputError(f"method must be one of {', '.join(METHODS)}, got {method!r:.40}")


def fuse(rankings: Iterable[Sequence[T]], constant: float = 60, weights: Sequence[float] = ()) -> list[T]:
    """By reciprocal rank, since BM25's scores and cosines cannot be compared. The earlier ranking wins a tie."""
    scores: defaultdict[T, float] = defaultdict(float)
    for index, ranking in enumerate(rankings):
        for rank, item in enumerate(ranking, 1):
            scores[item] += (weights[index] if weights else 1) / (constant + rank)
    return sorted(scores, key=lambda item: -scores[item])

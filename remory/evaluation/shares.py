"""A share over many cases, with its interval."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from remory.evaluation.statistics import clustered_interval


class Tally(NamedTuple):
    cluster: str
    """Cases that share it are not independent, and are drawn together."""
    part: float
    whole: int


def share_of(tallies: Sequence[Tally]) -> dict[str, Any]:
    counted = [each for each in tallies if each.whole]
    if not counted:
        return {"share": None, "ci95": None, "of": 0}
    clusters, parts, wholes = zip(*counted, strict=True)
    return {"share": sum(parts) / sum(wholes), "ci95": clustered_interval(clusters, parts, wholes), "of": sum(wholes)}

"""Bootstrap intervals, and shares over many cases with their intervals. It loads no torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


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


_RESAMPLES = 4000


def clustered_interval(tasks: Sequence[str], sums: Sequence[float], counts: Sequence[int]) -> list[float] | None:
    """A 95% bootstrap interval on sum / count. Whole tasks are drawn, since a task's examples are not independent."""
    names, task_of = np.unique(np.array(tasks, dtype=object), return_inverse=True)
    if len(names) < 2:
        return None
    task_sums, task_counts = np.bincount(task_of, sums), np.bincount(task_of, counts)
    generator = np.random.default_rng(0)
    draws = (generator.integers(len(names), size=len(names)) for _ in range(_RESAMPLES))
    means = [task_sums[drawn].sum() / task_counts[drawn].sum() for drawn in draws]
    return [float(bound) for bound in np.percentile(means, [2.5, 97.5])]

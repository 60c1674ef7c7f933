"""Bootstrap intervals, and shares over many cases with their intervals. It loads no torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_RESAMPLES = 4000


class Tally(NamedTuple):
    """One case's count: `part` out of `whole`."""

    cluster: str
    """Cases of one cluster are not independent, and are drawn together."""
    part: float
    whole: int


def share_of(tallies: Sequence[Tally]) -> dict[str, Any]:
    """Return the share over all of the tallies, its 95% interval, and what it is a share of."""
    counted = [tally for tally in tallies if tally.whole]
    if not counted:
        return {"share": None, "ci95": None, "of": 0}
    clusters, parts, wholes = zip(*counted, strict=True)
    interval = clustered_interval(clusters, parts, wholes)
    return {"share": sum(parts) / sum(wholes), "ci95": interval, "of": sum(wholes)}


def clustered_interval(
    tasks: Sequence[str], sums: Sequence[float], counts: Sequence[int]
) -> list[float] | None:
    """Return a 95% bootstrap interval on sum / count, or None with fewer than two tasks.

    Whole tasks are drawn, since a task's examples are not independent.
    """
    names, task_numbers = np.unique(np.array(tasks, dtype=object), return_inverse=True)
    if len(names) < 2:
        return None
    task_sums = np.bincount(task_numbers, sums)
    task_counts = np.bincount(task_numbers, counts)
    generator = np.random.default_rng(0)
    means = []
    for _ in range(_RESAMPLES):
        drawn = generator.integers(len(names), size=len(names))
        means.append(task_sums[drawn].sum() / task_counts[drawn].sum())
    return [float(bound) for bound in np.percentile(means, [2.5, 97.5])]


def mean_of(values: Sequence[float]) -> dict[str, Any]:
    """Return the mean of independent cases, and its 95% interval."""
    names = [str(number) for number in range(len(values))]
    interval = clustered_interval(names, values, [1] * len(values))
    return {"mean": float(np.mean(values)), "ci95": interval}

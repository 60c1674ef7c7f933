"""Measuring two things side by side."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

Side = Callable[[], float]
"""One side of a comparison. It does its work once, and returns the seconds that it took."""


@dataclass(frozen=True)
class Figure:
    """One measured value: a row of the table, and a key of the JSON line."""

    key: str
    value: float
    """NaN if this machine cannot measure it."""
    detail: str = ""


@dataclass(frozen=True)
class Rounds:
    """The numbers of the rounds to run, from 0 and at most `most` of them.

    The first round always runs. A later one is left out if it would end past the deadline.
    """

    most: int
    deadline: float = math.inf

    def __iter__(self) -> Iterator[int]:
        for number in range(self.most):
            began = time.monotonic()
            yield number
            ended = time.monotonic()
            if ended + (ended - began) > self.deadline:
                return


def say(line: str) -> None:
    """Report progress on standard error, apart from the results."""
    print(line, file=sys.stderr, flush=True)


def seconds(work: Callable[[], object]) -> float:
    """Do the work once, and return how long it took."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def ratio(key: str, over: Side, under: Side, rounds: Rounds) -> Figure:
    """Run both sides in each round, and return the median time of `over` divided by `under`'s.

    The sides take turns to go first, so that a machine whose speed drifts favours neither.
    """
    over_times = []
    under_times = []
    for number in rounds:
        if number % 2 == 0:
            over_times.append(over())
            under_times.append(under())
        else:
            under_times.append(under())
            over_times.append(over())
    return ratio_of(key, over_times, under_times, unit="s")


def ratio_of(key: str, over: list[float], under: list[float], unit: str) -> Figure:
    """Return the ratio of two sides' medians, with the range of the rounds' own ratios."""
    by_round = [one / other for one, other in zip(over, under, strict=True)]
    if len(by_round) > 1:
        spread = f"{len(by_round)} rounds gave {min(by_round):.2f} to {max(by_round):.2f}"
    else:
        spread = "one round"
    over_median = statistics.median(over)
    under_median = statistics.median(under)
    detail = f"{over_median:.3g} {unit} / {under_median:.3g} {unit}; {spread}"
    return Figure(key, over_median / under_median, detail)


def percentile(values: Iterable[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]

"""Measuring two things side by side."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

Side = Callable[[], float]
"""Does the work once, and gives what it cost."""


@dataclass(frozen=True)
class Figure:
    key: str
    value: float
    detail: str = ""


@dataclass(frozen=True)
class Rounds:
    """Counts from 0. After the first round, it leaves out those that would end past the deadline."""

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
    print(line, file=sys.stderr, flush=True)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def ratio(key: str, over: Side, under: Side, rounds: Rounds) -> Figure:
    """The sides take turns to go first, so that a drifting machine favours neither."""
    costs: tuple[list[float], list[float]] = ([], [])
    for number in rounds:
        for side in (0, 1) if number % 2 == 0 else (1, 0):
            costs[side].append((over, under)[side]())
    return ratio_of(key, *costs, unit="s")


def ratio_of(key: str, over: list[float], under: list[float], unit: str) -> Figure:
    first, second = statistics.median(over), statistics.median(under)
    each = [one / other for one, other in zip(over, under, strict=True)]
    spread = f"{len(each)} rounds gave {min(each):.2f} to {max(each):.2f}" if len(each) > 1 else "one round"
    return Figure(key, first / second, f"{first:.3g} {unit} / {second:.3g} {unit}; {spread}")


def percentile(values: Iterable[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]

"""Measuring two things side by side."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

Side = Callable[[], float]
"""Does the work once, and gives what it cost."""


@dataclass(frozen=True)
class Figure:
    key: str
    value: float
    detail: str = ""


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def ratio(key: str, over: Side, under: Side, rounds: int) -> Figure:
    """The sides take turns to go first, so that a drifting machine favours neither."""
    costs: tuple[list[float], list[float]] = ([], [])
    for number in range(rounds):
        for side in (0, 1) if number % 2 == 0 else (1, 0):
            costs[side].append((over, under)[side]())
    return ratio_of(key, *costs, unit="s")


def ratio_of(key: str, over: list[float], under: list[float], unit: str) -> Figure:
    first, second = statistics.median(over), statistics.median(under)
    each = [one / other for one, other in zip(over, under, strict=True)]
    detail = f"{first:.3g} {unit} / {second:.3g} {unit}; {len(each)} rounds gave {min(each):.2f} to {max(each):.2f}"
    return Figure(key, first / second, detail)


def percentile(values: Iterable[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]

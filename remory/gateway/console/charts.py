"""The geometry of a session's sawtooth. A template draws it as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

from remory.savings.calls import Point
from remory.store.records import Manifest

_LEFT = 64
_RIGHT = 940
_TOP = 28
_BOTTOM = 250
_TICKS = 5
_LABEL_WIDTH = 34


class Mark(NamedTuple):
    """Where a version came into use."""

    x: float
    y: float
    version: int
    has_label: bool


@dataclass(frozen=True)
class Sawtooth:
    points: Sequence[Point]
    unit: str
    """What the horizontal axis counts."""

    left = _LEFT
    right = _RIGHT
    top = _TOP
    bottom = _BOTTOM

    @classmethod
    def of_calls(cls, points: Sequence[Point]) -> Self:
        return cls(points, "call")

    @classmethod
    def of_versions(cls, newest_first: Sequence[Manifest]) -> Self | None:
        """For an agent whose calls we do not see: its prompts before and after each version."""
        points = []
        previous = None
        for manifest in reversed(newest_first):
            messages = manifest.history.count
            whole = manifest.history_tokens
            if previous is None or messages < previous.history.count:
                # After a rewind, the earlier versions are of another history.
                points = [Point(0, 0, 0, None)]
                previous = None
            folded = previous.history_tokens - previous.context_tokens if previous else 0
            points.append(Point(messages, max(0, whole - folded), whole, points[-1].version))
            version = manifest.version if manifest.fold else None
            points.append(Point(messages, manifest.context_tokens, whole, version))
            previous = manifest
        return cls(points, "message") if points else None

    @property
    def sent(self) -> str:
        return " ".join(f"{self._x(each.call)},{self._y(each.tokens)}" for each in self.points)

    @property
    def uncompacted(self) -> str:
        return " ".join(
            f"{self._x(each.call)},{self._y(each.uncompacted_tokens)}" for each in self.points
        )

    @property
    def under_sent(self) -> str:
        first = self._x(self.points[0].call)
        last = self._x(self.points[-1].call)
        return f"{first},{_BOTTOM} {self.sent} {last},{_BOTTOM}"

    @property
    def marks(self) -> list[Mark]:
        marks = []
        labelled_x = -math.inf
        for before, point in pairwise([Point(0, 0, 0, None), *self.points]):
            if point.version and point.version != before.version:
                x = self._x(point.call)
                has_label = x - labelled_x >= _LABEL_WIDTH
                labelled_x = x if has_label else labelled_x
                marks.append(Mark(x, self._y(point.tokens), point.version, has_label))
        return marks

    @property
    def x_ticks(self) -> list[tuple[float, int]]:
        last = self._last_call
        return [(self._x(value), value) for value in range(0, last + 1, _round_step(last))]

    @property
    def y_ticks(self) -> list[tuple[float, int]]:
        return [(self._y(value), value) for value in range(0, self._ceiling + 1, self._token_step)]

    @cached_property
    def _last_call(self) -> int:
        return max(1, *(each.call for each in self.points))

    @cached_property
    def _most_tokens(self) -> int:
        return max(1, *(max(each.tokens, each.uncompacted_tokens) for each in self.points))

    @property
    def _token_step(self) -> int:
        return _round_step(self._most_tokens)

    @property
    def _ceiling(self) -> int:
        return math.ceil(self._most_tokens / self._token_step) * self._token_step

    def _x(self, call: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * call / self._last_call, 1)

    def _y(self, tokens: int) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * tokens / self._ceiling, 1)


def _round_step(largest: int) -> int:
    """Return 1, 2 or 5 times a power of ten, such that an axis has only a few ticks."""
    power: int = 10 ** max(0, math.floor(math.log10(largest / _TICKS)))
    return next(power * each for each in (1, 2, 5, 10) if largest <= power * each * _TICKS)

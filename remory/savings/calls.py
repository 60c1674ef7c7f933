"""A session's calls to its model, as the proxy or the middleware saw them.

Each record holds all that came before it, so reading takes two requests however long the session.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel, Field

from remory.errors import CorruptDataError, NewerFormatError
from remory.ledger.repeats import Repeats
from remory.store.records import Record
from remory.store.session import Series, Session

_MOST_POINTS = 600
_MOST_LACKED = 100
_RECORDS_KEPT = 3


class Point(NamedTuple):
    """One call on a session's chart."""

    call: int
    """Counted from 1."""
    tokens: int
    uncompacted_tokens: int
    version: int | None


class Lacked(BaseModel, frozen=True):
    """A value that the agent used in shadow mode, and that its context would not have had."""

    value: str
    position: int
    version: int


class ObservedCall(BaseModel, frozen=True):
    tokens: int
    """The prompt as it was sent, or in shadow mode as it would have been."""
    uncompacted_tokens: int
    lookup_tokens: int = 0
    """The further prompts that the model's lookups in the archive took."""
    version: int | None = None
    has_waited: bool = False
    is_estimated: bool = False
    is_shadow: bool = False
    num_needed: int = 0
    lacked: list[Lacked] = []

    def counts(self) -> Counter[str]:
        """Shadow mode saves nothing, so it has counters of its own."""
        counts = {
            "calls": 1,
            "prompt_tokens": self.tokens + self.lookup_tokens,
            "uncompacted_tokens": self.uncompacted_tokens,
            "estimated_calls": int(self.is_estimated),
        }
        if not self.is_shadow:
            return Counter(counts | {"waited_calls": int(self.has_waited)})
        counts |= {"needed_values": self.num_needed, "lacked_values": len(self.lacked)}
        return Counter({f"shadow_{name}": count for name, count in counts.items()})


class CallLog(Record, frozen=True):
    counts: dict[str, int] = Field(default_factory=dict)
    points: list[Point] = Field(default_factory=list)
    lacked: list[Lacked] = Field(default_factory=list)
    newest_version: int | None = None
    since_newest: Repeats | None = None
    """The tool calls after that version, which no job has been sent yet."""


def read_calls(session: Session) -> CallLog:
    """A damaged log counts as empty, since nothing else depends on it."""
    with suppress(CorruptDataError):
        return series_of(session).last() or CallLog()
    return CallLog()


def series_of(session: Session) -> Series[CallLog]:
    return Series(session.bucket, session.keys.calls, CallLog)


def append_calls(session: Session, calls: Sequence[ObservedCall], since: Repeats | None) -> None:
    """Add calls to the log. `since` are the tool calls after the last one's version."""
    series = series_of(session)
    while True:
        numbers = list(series.numbers())
        last = numbers[0] if numbers else 0
        log: CallLog | None = CallLog()
        # A damaged log is begun again.
        with suppress(CorruptDataError):
            try:
                log = series.get(last) if last else log
            except NewerFormatError:
                return
        if log is not None and series.create(last + 1, _extended(log, calls, since)):
            break
    # A deletion that ran meanwhile may have missed the new record.
    stale = numbers[_RECORDS_KEPT:] if session.is_live() else [last + 1]
    session.bucket.delete_all(map(series.key, stale))


def _extended(log: CallLog, calls: Sequence[ObservedCall], since: Repeats | None) -> CallLog:
    counts = Counter(log.counts)
    points = list(log.points)
    lacked = list(log.lacked)
    for call in calls:
        counts.update(call.counts())
        number = counts["calls"] + counts["shadow_calls"]
        points.append(Point(number, call.tokens, call.uncompacted_tokens, call.version))
        lacked += call.lacked
    if since is None and calls[-1].version == log.newest_version:
        since = log.since_newest
    return CallLog(
        counts=counts,
        points=_thinned(points),
        lacked=lacked[-_MOST_LACKED:],
        newest_version=calls[-1].version,
        since_newest=since,
    )


def _thinned(points: list[Point]) -> list[Point]:
    """Halve the points if there are too many. The sawtooth's corners stay while they can."""
    if len(points) <= _MOST_POINTS:
        return points
    inner = zip(points, points[1:], points[2:], strict=False)
    kept = [
        point
        for index, (before, point, after) in enumerate(inner)
        if index % 2 or not before.version == point.version == after.version
    ]
    if len(kept) > _MOST_POINTS * 3 // 4:
        kept = kept[::2]
    return _thinned([points[0], *kept, points[-1]])

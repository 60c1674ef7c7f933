"""What a pick costs beyond its own text: a fence, a caveat, and the marks for what is left out."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from remory.context.notes.note import FEWEST_LINES_IN_A_PASSAGE, Fragment, Note

_FENCE_TOKENS = 6
_GAP_TOKENS = 3
_LINE_NUMBER_TOKENS = 6
_MENTIONS_TOKENS = 5


class _Neighbours(NamedTuple):
    """The nearest fragments on both sides, past the slight lines that bridge a gap."""

    before: Fragment | None
    after: Fragment | None


class Marks:
    """Estimates the marks that `Note.write` would add, given the fragments that are `kept`."""

    def __init__(self, kept: set[Fragment], count_tokens: Callable[[str], int]) -> None:
        self._kept = kept
        self._count_tokens = cache(count_tokens)
        self._neighbours_in = cache(_neighbours_in)
        self._fenced: set[Note] = set()
        self._mentioning: set[Note] = set()

    def record(self, note: Note, fragment: Fragment) -> None:
        """Remember the marks that a newly kept fragment has paid for."""
        if fragment.quotes:
            self._mentioning.add(note)
        if fragment is not note.heading:
            self._fenced.add(note)

    def tokens(self, note: Note, group: Sequence[Fragment]) -> int:
        """Return what the group would add. That is negative if it closes a gap."""
        if group[0] is note.heading:
            has_result = note.heading.needs and note.style == "lines"
            return _GAP_TOKENS + self._count_tokens(note.caveat) if has_result else 0
        opening = 0
        if note not in self._fenced and note.style != "prose":
            opening = _FENCE_TOKENS + self._count_tokens(note.caveat)
        if group[0].quotes:
            return opening + (0 if note in self._mentioning else _MENTIONS_TOKENS)
        return opening + (0 if group[0].is_field else self._gaps(note, group))

    def _gaps(self, note: Note, group: Sequence[Fragment]) -> int:
        """The group takes the place of the gaps that it lies in, and may leave one on each side."""
        neighbours = self._neighbours_in(note)
        before = neighbours[group[0]].before
        after = neighbours[group[-1]].after
        has_gap_before = before is not None and self._kept.isdisjoint((before, group[0]))
        has_gap_after = after is not None and self._kept.isdisjoint((after, group[-1]))

        num_gaps = has_gap_before + has_gap_after
        if note in self._fenced:
            are_kept = (fragment in self._kept for fragment in group if not fragment.is_slight)
            num_gaps -= sum(not is_kept for is_kept, _ in groupby(are_kept))
        is_passage = len(group) >= FEWEST_LINES_IN_A_PASSAGE
        is_numbered = has_gap_before and is_passage and group[0].line_number
        return num_gaps * _GAP_TOKENS + (_LINE_NUMBER_TOKENS if is_numbered else 0)


def _neighbours_in(note: Note) -> dict[Fragment, _Neighbours]:
    text = [fragment for fragment in note.body if not fragment.quotes]
    before = _nearest_before(text)
    after = reversed(list(_nearest_before(text[::-1])))
    return dict(zip(text, map(_Neighbours, before, after), strict=True))


def _nearest_before(fragments: Sequence[Fragment]) -> Iterator[Fragment | None]:
    nearest = None
    for fragment in fragments:
        yield nearest
        if not fragment.is_slight:
            nearest = fragment

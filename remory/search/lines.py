"""Finding the whole line that a query was made from, though it runs past a passage or its words are reordered."""

from collections.abc import Collection, Iterator

from remory.search.bm25 import terms_of
from remory.search.escapes import Unescaped

_FEWEST_TERMS = 3
_LONGEST_LINE = 3000
_SHORT_LINE = 250
_LEAST_SHARE = 0.25
"""Of a longer line's terms. One that merely happens to hold a few keywords is not worth most of a budget."""


def lines_holding(terms: Collection[str], text: str, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Of the lines that overlap `start` to `end`, those with every term: how many others each has, and its bounds."""
    if len(terms) < _FEWEST_TERMS:
        return
    earliest = max(0, start - _LONGEST_LINE - 1)
    at = text.rfind("\n", earliest, start) + 1 or earliest
    for line in text[at : end + _LONGEST_LINE + 1].split("\n"):
        if at >= end:
            return
        if len(line) <= _LONGEST_LINE:
            own = set(terms_of(line + " " + Unescaped(line).text if "\\" in line else line))
            if own.issuperset(terms) and (len(line) <= _SHORT_LINE or len(terms) >= _LEAST_SHARE * len(own)):
                yield len(own) - len(terms), at, at + len(line)
        at += len(line) + 1

"""Finding a query as it is written. It is text, never a pattern."""

from collections.abc import Iterator
from typing import NamedTuple

from remory.search.escapes import Unescaped


class Occurrence(NamedTuple):
    start: int
    end: int
    looseness: int
    """0 is best. Another case adds 1; being part of a longer word, as `QX-7` is of `QX-71`, adds 2."""


class Haystack:
    """A text that is searched both as it stands and through its JSON escapes."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._unescaped = Unescaped(text) if "\\" in text else None

    def find(self, query: str) -> Iterator[Occurrence]:
        if len(query) > len(self.text):
            return
        yield from _occurrences(self.text, query)
        if self._unescaped:
            original = self._unescaped.original_index
            for start, end, looseness in _occurrences(self._unescaped.text, query):
                yield Occurrence(original(start), original(end), looseness)


def _occurrences(text: str, query: str) -> Iterator[Occurrence]:
    lower_text, lower_query, end = _lower(text), _lower(query), 0
    while (start := lower_text.find(lower_query, end)) >= 0:
        end = start + len(query)
        in_a_word = _splits_word(text, start) or _splits_word(text, end)
        yield Occurrence(start, end, 2 * in_a_word + (not text.startswith(query, start)))


def _lower(text: str) -> str:
    # Dotted I is the one letter that grows when lowered, and sigma the one that depends on its neighbours.
    return text.replace("\u0130", "i").lower().replace("\u03c2", "\u03c3")


def _splits_word(text: str, at: int) -> bool:
    return 0 < at < len(text) and text[at - 1 : at + 1].replace("_", "a").isalnum()

"""Matching a query by its words: by BM25, exactly, and by whole lines.

The query is text, never a pattern. BM25 is our own, because importing the bm25s library starts JAX
wherever that is installed, and searches run in the agent's process.
"""

import json
import math
import re
import unicodedata
from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from remory.history.messages import valid_unicode

# BM25's k1 and b.
_SATURATION = 1.2
_LENGTH_WEIGHT = 0.75

# What makes an exact match looser.
_OTHER_CASE = 1
_INSIDE_A_WORD = 2

# Limits on matching by whole lines. A line's length is in characters.
_FEWEST_TERMS = 3
_LONGEST_LINE = 3000
_SHORT_LINE = 250
_LEAST_SHARE = 0.25
"""The query must make up this share of a longer line's terms. A line that merely happens to hold a
few keywords is not worth most of a budget."""

# Scripts in which a space does not end each word.
_UNSPACED = (
    "\u0e00-\u0eff"  # Thai and Lao
    "\u1000-\u109f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3040-\u30ff"  # Kana
    "\u3400-\u9fff"  # Han
    "\uac00-\ud7af"  # Hangul
    "\uf900-\ufaff\U00020000-\U000323af"  # Rarer Han
)
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
# Letters and digits of any other script. An underscore parts two words.
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+")
_CAMEL_HUMP = re.compile("(?<=[a-z])(?=[A-Z][a-z])")
_JSON_ESCAPE = re.compile(
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"  # A surrogate pair
    r"|\\u[0-9a-fA-F]{4}"
    r'|\\["\\/bfnrt]'
)


def terms_of(text: str) -> list[str]:
    """Return a text's words in lower case, with identifiers taken apart.

    A script without spaces gives each character, and each pair of neighbours.
    """
    text = _CAMEL_HUMP.sub(" ", unicodedata.normalize("NFKC", text)).casefold()
    terms: list[str] = _WORD.findall(text)
    for run in _UNSPACED_RUN.findall(text):
        terms.extend(run)
        terms.extend(run[at : at + 2] for at in range(len(run) - 1))
    return terms


class Bm25:
    """Scores a fixed list of texts by the terms that they share with a query."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._lengths: list[int] = []
        self._occurrences: defaultdict[str, list[int]] = defaultdict(list)
        """For each term, a text's index for each time that the text uses it."""
        for index, text in enumerate(texts):
            terms = terms_of(text)
            self._lengths.append(len(terms))
            for term in terms:
                self._occurrences[term].append(index)
        self._num_texts = sum(1 for length in self._lengths if length > 0)
        self._mean_length = sum(self._lengths) / max(self._num_texts, 1)

    def known_terms(self, query: str) -> list[str]:
        """Return the query's terms that some text has, rarest first."""
        terms = [term for term in dict.fromkeys(terms_of(query)) if term in self._occurrences]
        return sorted(terms, key=lambda term: len(self._occurrences[term]))

    def scores(self, query: str) -> dict[int, float]:
        """Return the score of each text that shares a term with the query, by the text's index."""
        scores: defaultdict[int, float] = defaultdict(float)
        for term in self.known_terms(query):
            counts = Counter(self._occurrences[term])
            rarity = math.log(1 + (self._num_texts - len(counts) + 0.5) / (len(counts) + 0.5))
            for index, count in counts.items():
                length_penalty = _LENGTH_WEIGHT * self._lengths[index] / self._mean_length
                length_norm = 1 - _LENGTH_WEIGHT + length_penalty
                scores[index] += rarity * count / (count + _SATURATION * length_norm)
        return dict(scores)


class Unescaped:
    """A text with each JSON escape replaced by its character. It need not be JSON at all."""

    def __init__(self, original: str) -> None:
        # Where each stretch that follows an escape begins, in both texts.
        self._starts = array("q", [0])
        self._original_starts = array("q", [0])
        self.text = valid_unicode(_JSON_ESCAPE.sub(self._replace, original))

    def original_index(self, index: int) -> int:
        """Return where the character at `index` stood in the original text."""
        stretch = bisect_right(self._starts, index) - 1
        return self._original_starts[stretch] + index - self._starts[stretch]

    def _replace(self, escape: re.Match[str]) -> str:
        """Return the escape's character, and record where the next stretch begins."""
        stretch_length = escape.start() - self._original_starts[-1]
        self._starts.append(self._starts[-1] + stretch_length + 1)
        self._original_starts.append(escape.end())
        return str(json.loads(f'"{escape[0]}"'))


class Occurrence(NamedTuple):
    """A place where a text holds the query itself."""

    start: int
    end: int
    looseness: int
    """0 is best. Another case adds 1. Being in a longer word, as `QX-7` is in `QX-71`, adds 2."""


class Haystack:
    """A text that is searched both as it stands and through its JSON escapes."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._unescaped = Unescaped(text) if "\\" in text else None

    def find(self, query: str) -> Iterator[Occurrence]:
        """Yield each occurrence of the query, in any case, with its bounds in `text`."""
        if len(query) > len(self.text):
            return
        yield from _occurrences(self.text, query)
        if self._unescaped:
            original_index = self._unescaped.original_index
            for start, end, looseness in _occurrences(self._unescaped.text, query):
                yield Occurrence(original_index(start), original_index(end), looseness)


def lines_holding(
    terms: Collection[str], text: str, start: int, end: int
) -> Iterator[tuple[int, int, int]]:
    """Find the lines that overlap `start` to `end` and hold every term.

    For each, yield how many other terms it has, its start and its end.
    """
    if len(terms) < _FEWEST_TERMS:
        return
    earliest = max(0, start - _LONGEST_LINE - 1)
    line_break = text.rfind("\n", earliest, start)
    line_start = line_break + 1 if line_break >= 0 else earliest
    for line in text[line_start : end + _LONGEST_LINE + 1].split("\n"):
        if line_start >= end:
            return
        if len(line) <= _LONGEST_LINE:
            line_terms = _terms_with_unescaped(line)
            is_worth_it = len(line) <= _SHORT_LINE or len(terms) >= _LEAST_SHARE * len(line_terms)
            if line_terms.issuperset(terms) and is_worth_it:
                yield len(line_terms) - len(terms), line_start, line_start + len(line)
        line_start += len(line) + 1


def _terms_with_unescaped(line: str) -> set[str]:
    """Return a line's terms, both as it stands and through its JSON escapes."""
    if "\\" in line:
        line = f"{line} {Unescaped(line).text}"
    return set(terms_of(line))


def _occurrences(text: str, query: str) -> Iterator[Occurrence]:
    lower_text = _lower(text)
    lower_query = _lower(query)
    start = lower_text.find(lower_query)
    while start >= 0:
        end = start + len(query)
        looseness = 0
        if not text.startswith(query, start):
            looseness += _OTHER_CASE
        if _splits_word(text, start) or _splits_word(text, end):
            looseness += _INSIDE_A_WORD
        yield Occurrence(start, end, looseness)
        start = lower_text.find(lower_query, end)


def _lower(text: str) -> str:
    """Lower the case letter for letter, so that an index means the same in both texts."""
    # Dotted I is the one letter that grows when lowered, and sigma the one that depends on its
    # neighbours.
    return text.replace("\u0130", "i").lower().replace("\u03c2", "\u03c3")


def _splits_word(text: str, at: int) -> bool:
    """Return whether there is a letter, a digit or an underscore on both sides of `at`."""
    return 0 < at < len(text) and text[at - 1 : at + 1].replace("_", "a").isalnum()

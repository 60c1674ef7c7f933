"""Matching a query by its words: exactly, by whole lines, and by BM25. The query is text, never a pattern.

BM25 is our own, because importing the bm25s library starts JAX wherever that is installed, here in the agent's process.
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

_ESCAPE = re.compile(r'\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]')


class Unescaped:
    """A text with each escape replaced by its character. It need not be valid JSON, or JSON at all."""

    def __init__(self, original: str) -> None:
        # Where each stretch that follows an escape begins, in both texts.
        self._starts, self._original_starts = array("q", [0]), array("q", [0])
        self.text = valid_unicode(_ESCAPE.sub(self._replace, original))

    def original_index(self, index: int) -> int:
        stretch = bisect_right(self._starts, index) - 1
        return self._original_starts[stretch] + index - self._starts[stretch]

    def _replace(self, escape: re.Match[str]) -> str:
        self._starts.append(self._starts[-1] + escape.start() - self._original_starts[-1] + 1)
        self._original_starts.append(escape.end())
        return str(json.loads(f'"{escape[0]}"'))


_SATURATION = 1.2
_LENGTH_WEIGHT = 0.75

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: scripts in which a space does not end each word.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U000323af"
)
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+")
_CAMEL_HUMP = re.compile("(?<=[a-z])(?=[A-Z][a-z])")


def terms_of(text: str) -> list[str]:
    """Words, with identifiers taken apart. Unspaced scripts give each character and each pair of them."""
    text = _CAMEL_HUMP.sub(" ", unicodedata.normalize("NFKC", text)).casefold()
    terms: list[str] = _WORD.findall(text)
    for run in _UNSPACED_RUN.findall(text):
        terms += [*run, *(run[at : at + 2] for at in range(len(run) - 1))]
    return terms


class Bm25:
    def __init__(self, texts: Iterable[str]) -> None:
        self._lengths: list[int] = []
        self._occurrences: defaultdict[str, list[int]] = defaultdict(list)
        for index, text in enumerate(texts):
            terms = terms_of(text)
            self._lengths.append(len(terms))
            for term in terms:
                self._occurrences[term].append(index)
        self._num_texts = sum(map(bool, self._lengths))
        self._mean_length = sum(self._lengths) / max(self._num_texts, 1)

    def known_terms(self, query: str) -> list[str]:
        """The query's terms that some text has, rarest first."""
        terms = [term for term in dict.fromkeys(terms_of(query)) if term in self._occurrences]
        return sorted(terms, key=lambda term: len(self._occurrences[term]))

    def scores(self, query: str) -> dict[int, float]:
        """By the text's index. Texts that share no term with the query are left out."""
        scores: defaultdict[int, float] = defaultdict(float)
        for term in self.known_terms(query):
            counts = Counter(self._occurrences[term])
            rarity = math.log(1 + (self._num_texts - len(counts) + 0.5) / (len(counts) + 0.5))
            for index, count in counts.items():
                length = 1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * self._lengths[index] / self._mean_length
                scores[index] += rarity * count / (count + _SATURATION * length)
        return dict(scores)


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

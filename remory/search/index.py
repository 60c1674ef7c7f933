"""Where a query occurs in a history, best first."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from remory.search.bm25 import Bm25, terms_of
from remory.search.escapes import Unescaped
from remory.search.exact import Haystack, Occurrence
from remory.search.lines import lines_holding
from remory.search.pieces import Piece

_PASSAGE_CHARACTERS = 500
"""About 256 tokens of a log or of code, and fewer of prose."""
_PASSAGES_FOR_LINES = 40
_MOST_LINES = 3


class Passage(NamedTuple):
    """What is ranked: a few lines of one piece. An exact match may run past its end."""

    position: int
    piece: Piece
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.piece.text[self.start : self.end]

    @property
    def place(self) -> tuple[int, int]:
        return self.position, self.piece.offset + self.start

    @property
    def is_chunk(self) -> bool:
        """Whether it has a meaning to embed, as a call's id has not."""
        return self.piece.kind == "text" and not self.text.isspace()

    @property
    def readable(self) -> str:
        return Unescaped(self.text).text


class Match(NamedTuple):
    passage: Passage
    start: int
    end: int
    exact: bool


class Found(NamedTuple):
    certain: list[Match]
    """Exact matches, at most one a passage and best first. Then a few whole lines that hold all the query's words."""
    similar: list[Passage]
    """The others that share a word with the query, by BM25. The newer wins a tie."""


def passages_of(position: int, piece: Piece) -> list[Passage]:
    return [Passage(position, piece, *bounds) for bounds in _cut(piece.text)]


class Index:
    def __init__(self, messages: Sequence[Sequence[Piece]], echoes: Container[int]) -> None:
        """`echoes` are the positions of messages that only repeat others, and so rank after them."""
        self._echoes = echoes
        self._passages: list[Passage] = []
        self._haystacks: list[tuple[Haystack, range]] = []
        for position, pieces in enumerate(messages):
            for piece in pieces:
                if piece.kind != "label":
                    first = len(self._passages)
                    self._passages += passages_of(position, piece)
                    self._haystacks.append((Haystack(piece.text), range(first, len(self._passages))))
        # A tool's name is so short that BM25 would put each of its calls first.
        self._bm25 = Bm25(each.readable if each.piece.kind == "text" else "" for each in self._passages)

    def find(self, query: str) -> Found:
        scores, exact = self._bm25.scores(query), self._exact(query)
        by_score = sorted(scores.keys() | exact.keys(), key=lambda at: (self._is_echo(at), -scores.get(at, 0), -at))
        in_turns = self._in_turns([at for at in by_score if at in exact], exact)
        matches = [Match(self._passages[at], exact[at].start, exact[at].end, exact=True) for at in in_turns]
        similar = [self._passages[at] for at in by_score if at not in exact]
        return Found(matches + self._lines(query, similar), similar)

    def matches(self, query: str) -> Iterator[Match]:
        """The certain ones come first, then those by BM25."""
        found, terms = self.find(query), self._bm25.known_terms(query)
        yield from found.certain
        yield from (_rarest_term_in(passage, terms) for passage in found.similar)

    @cached_property
    def chunks(self) -> dict[tuple[int, int], Passage]:
        """By place, oldest first, and without the echoes."""
        return {each.place: each for each in self._passages if each.is_chunk and each.position not in self._echoes}

    def _lines(self, query: str, similar: Sequence[Passage]) -> list[Match]:
        """Those with the fewest other words first."""
        terms, found = set(terms_of(query)), dict[str, tuple[int, Match]]()
        for passage in (each for each in similar[:_PASSAGES_FOR_LINES] if each.position not in self._echoes):
            for others, start, end in lines_holding(terms, passage.piece.text, passage.start, passage.end):
                found.setdefault(passage.piece.text[start:end], (others, Match(passage, start, end, exact=False)))
        return [match for _, match in sorted(found.values(), key=lambda each: each[0])[:_MOST_LINES]]

    def _exact(self, query: str) -> dict[int, Occurrence]:
        best: dict[int, Occurrence] = {}
        for haystack, passages in self._haystacks:
            starts = [self._passages[at].start for at in passages]
            for found in haystack.find(query):
                at = passages[bisect_right(starts, found.start) - 1]
                if at not in best or found.looseness < best[at].looseness:
                    best[at] = found
        return best

    def _in_turns(self, by_score: list[int], exact: dict[int, Occurrence]) -> list[int]:
        """Among equally close matches each message gets a turn, so that one long log cannot crowd out the rest."""
        turns: Counter[tuple[int, int]] = Counter()
        ranks = {}
        for at in by_score:
            group = (self._passages[at].position, exact[at].looseness)
            turns[group] += 1
            ranks[at] = (self._is_echo(at), exact[at].looseness, turns[group])
        return sorted(by_score, key=ranks.__getitem__)

    def _is_echo(self, at: int) -> bool:
        return self._passages[at].position in self._echoes


def _cut(text: str) -> Iterator[tuple[int, int]]:
    """After a line where that is possible, else after a word."""
    start = 0
    while (limit := start + _PASSAGE_CHARACTERS) < len(text):
        breaks = ((text.rfind(mark, (start + limit) // 2, limit), mark) for mark in ("\n", "\\n", " ", ",", "。"))
        end = next((at + len(mark) for at, mark in breaks if at >= 0), limit)
        yield start, end
        start = end
    yield start, len(text)


def _rarest_term_in(passage: Passage, terms: Sequence[str]) -> Match:
    haystack = Haystack(passage.text)
    for term in terms:
        if found := min(haystack.find(term), key=lambda each: each.looseness, default=None):
            return Match(passage, passage.start + found.start, passage.start + found.end, exact=False)
    # Normalising gave the term a spelling that the text does not have.
    return Match(passage, passage.start, passage.start + 1, exact=False)

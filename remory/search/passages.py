"""Cutting messages into passages, and finding the passages that match a query's words."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

from remory.history.media import base64_spans
from remory.history.messages import MEDIA_PARTS, TEXT_PARTS, Message, calls_of, valid_unicode
from remory.search.keywords import Bm25, Haystack, Occurrence, Unescaped, lines_holding, terms_of

Kind = Literal["text", "name", "label"]


class Piece(NamedTuple):
    offset: int
    end: int
    text: str
    kind: Kind
    """`text` and `name` (a tool's, or a call's id) are the message's own. A `label` is ours, and is not searched."""


def pieces_of(message: Message) -> list[Piece]:
    """Base64 becomes a label but keeps its width, so that an offset in string content is also an index into it."""
    pieces, offset = [], 0
    for text, kind in _fields(message):
        done = 0
        for span in base64_spans(text) if kind == "text" else ():
            pieces.append(Piece(offset + done, offset + span.start, valid_unicode(text[done : span.start]), kind))
            pieces.append(Piece(offset + span.start, offset + span.end, f"[{span.kind} data]", "label"))
            done = span.end
        pieces.append(Piece(offset + done, offset + len(text), valid_unicode(text[done:]), kind))
        offset += len(text)
    return [piece for piece in pieces if piece.text]


def _fields(message: Message) -> Iterator[tuple[str, Kind]]:
    content = message.get("content")
    if isinstance(content, str):
        yield content, "text"
    for index, part in enumerate(content if isinstance(content, list) else ()):
        yield "\n" if index else "", "label"
        yield from _part_fields(part)
    for key in ("refusal", "reasoning_content", "reasoning"):
        if isinstance(text := message.get(key), str) and text:
            yield from ((f"\n[{key.removesuffix('_content')}]\n", "label"), (text, "text"))
    for call in calls_of(message):
        yield from (("\n[call to ", "label"), (call.name, "name"))
        if call.id:
            yield from ((", id ", "label"), (str(call.id), "name"))
        yield from (("]\n", "label"), (call.arguments, "text"))
    if call_id := message.get("tool_call_id"):
        yield from (("\n[result of ", "label"), (str(call_id), "name"), ("]", "label"))
    if message.get("exit_code") is not None:
        yield f"\n[exit code {message['exit_code']}]", "label"
    elif message.get("is_error"):
        yield "\n[marked as an error]", "label"


def _part_fields(part: dict[str, Any]) -> Iterator[tuple[str, Kind]]:
    kind = part["type"]
    if kind in TEXT_PARTS:
        yield part[kind], "text"
        return
    yield f"[{MEDIA_PARTS[kind]}]", "label"
    media = part.get(kind)
    source = media.get("url") or media.get("filename") if isinstance(media, dict) else None
    if isinstance(source, str) and not source.startswith("data:"):
        yield from ((" ", "label"), (source, "text"))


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

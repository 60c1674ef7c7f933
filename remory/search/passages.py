"""Cutting messages into passages, and finding the passages that match a query's words.

A message is laid out as pieces: its content, its reasoning, its calls, and our labels between them.
A piece is cut into passages of a few lines. A passage that is worth embedding is called a chunk.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

from remory.history.media import base64_spans
from remory.history.messages import MEDIA_PARTS, TEXT_PARTS, Message, calls_of, valid_unicode
from remory.search.keywords import Bm25, Haystack, Occurrence, Unescaped, lines_holding, terms_of

_PASSAGE_CHARACTERS = 500
"""About 256 tokens of a log or of code, and fewer of prose."""
_BREAKS = ("\n", "\\n", " ", ",", "。")
"""What a passage may end with, best first."""
_PASSAGES_FOR_LINES = 40
"""How many of BM25's best passages are searched for a line that holds all the query's words."""
_MOST_LINES = 3

Kind = Literal["text", "name", "label"]


class Piece(NamedTuple):
    """A stretch of a message, from `offset` up to `end`."""

    offset: int
    end: int
    text: str
    kind: Kind
    """A `text` or a `name` (a tool's, or a call's id) is the message's own. A `label` is ours, and
    is not searched."""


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
        """Its message's position, and its offset in that message."""
        return self.position, self.piece.offset + self.start

    @property
    def is_chunk(self) -> bool:
        """Whether it has a meaning to embed. A call's id, for one, has none."""
        return self.piece.kind == "text" and not self.text.isspace()

    @property
    def readable(self) -> str:
        """Its text with the JSON escapes undone."""
        return Unescaped(self.text).text


class Match(NamedTuple):
    """What made a passage match. Its bounds are in the text of the passage's piece."""

    passage: Passage
    start: int
    end: int
    exact: bool


class Found(NamedTuple):
    """What a query's words found."""

    certain: list[Match]
    """The exact matches, at most one a passage and best first. Then come a few whole lines that
    hold all the query's words."""
    similar: list[Passage]
    """The other passages that share a word with the query, ranked by BM25. The newer wins a tie."""


class Index:
    """A history's passages, indexed by their words. Inside it, a passage goes by its number."""

    def __init__(self, messages: Sequence[Sequence[Piece]], echoes: Container[int]) -> None:
        """`echoes` are the positions of messages that only repeat others, and so rank last."""
        self._echoes = echoes
        self._passages: list[Passage] = []
        self._haystacks: list[tuple[Haystack, range]] = []
        """Each piece's text, with the numbers of its passages."""
        for position, pieces in enumerate(messages):
            for piece in pieces:
                if piece.kind == "label":
                    continue
                first = len(self._passages)
                self._passages += passages_of(position, piece)
                self._haystacks.append((Haystack(piece.text), range(first, len(self._passages))))
        # A tool's name is so short that BM25 would put each of its calls first.
        texts = (each.readable if each.piece.kind == "text" else "" for each in self._passages)
        self._bm25 = Bm25(texts)

    @cached_property
    def chunks(self) -> dict[tuple[int, int], Passage]:
        """The chunks by their place, oldest first, and without the echoes."""
        return {
            passage.place: passage
            for passage in self._passages
            if passage.is_chunk and passage.position not in self._echoes
        }

    def find(self, query: str) -> Found:
        scores = self._bm25.scores(query)
        occurrences = self._closest_occurrences(query)

        def rank(number: int) -> tuple[bool, float, int]:
            return self._is_echo(number), -scores.get(number, 0), -number

        ranked = sorted(scores.keys() | occurrences.keys(), key=rank)
        exact = [number for number in ranked if number in occurrences]
        similar = [self._passages[number] for number in ranked if number not in occurrences]

        matches = []
        for number in self._interleave_messages(exact, occurrences):
            start, end, _ = occurrences[number]
            matches.append(Match(self._passages[number], start, end, exact=True))
        return Found(matches + self._matching_lines(query, similar), similar)

    def matches(self, query: str) -> Iterator[Match]:
        """Yield the certain matches, and then one for each similar passage."""
        found = self.find(query)
        terms = self._bm25.known_terms(query)
        yield from found.certain
        for passage in found.similar:
            yield _rarest_term_in(passage, terms)

    def _closest_occurrences(self, query: str) -> dict[int, Occurrence]:
        """Return the least loose occurrence that starts in each passage, by its number."""
        closest: dict[int, Occurrence] = {}
        for haystack, numbers in self._haystacks:
            starts = [self._passages[number].start for number in numbers]
            for found in haystack.find(query):
                number = numbers[bisect_right(starts, found.start) - 1]
                if number not in closest or found.looseness < closest[number].looseness:
                    closest[number] = found
        return closest

    def _interleave_messages(
        self, ranked: list[int], occurrences: dict[int, Occurrence]
    ) -> list[int]:
        """Order exact matches by looseness, and let messages take turns among equally close ones.

        That way one long log cannot crowd out the rest.
        """
        turns: Counter[tuple[int, int]] = Counter()
        ranks = {}
        for number in ranked:
            position = self._passages[number].position
            looseness = occurrences[number].looseness
            turns[position, looseness] += 1
            ranks[number] = (self._is_echo(number), looseness, turns[position, looseness])
        return sorted(ranked, key=lambda number: ranks[number])

    def _matching_lines(self, query: str, similar: Sequence[Passage]) -> list[Match]:
        """Return a few distinct lines with all the query's words, and the fewest others first."""
        terms = set(terms_of(query))
        by_line: dict[str, tuple[int, Match]] = {}
        for passage in similar[:_PASSAGES_FOR_LINES]:
            if passage.position in self._echoes:
                continue
            text = passage.piece.text
            for num_others, start, end in lines_holding(terms, text, passage.start, passage.end):
                match = Match(passage, start, end, exact=False)
                by_line.setdefault(text[start:end], (num_others, match))
        fewest_others_first = sorted(by_line.values(), key=lambda each: each[0])
        return [match for _, match in fewest_others_first[:_MOST_LINES]]

    def _is_echo(self, number: int) -> bool:
        return self._passages[number].position in self._echoes


def pieces_of(message: Message) -> list[Piece]:
    """Lay a message out as pieces.

    Base64 becomes a label but keeps its width, so that an offset in string content is also an index
    into it.
    """
    pieces = []
    offset = 0
    for text, kind in _fields(message):
        spans = base64_spans(text) if kind == "text" else ()
        done = 0
        for span in spans:
            before = valid_unicode(text[done : span.start])
            label = f"[{span.kind} data]"
            pieces.append(Piece(offset + done, offset + span.start, before, kind))
            pieces.append(Piece(offset + span.start, offset + span.end, label, "label"))
            done = span.end
        pieces.append(Piece(offset + done, offset + len(text), valid_unicode(text[done:]), kind))
        offset += len(text)
    return [piece for piece in pieces if piece.text]


def passages_of(position: int, piece: Piece) -> list[Passage]:
    """Cut a piece into passages: after a line where that is possible, else after a word."""
    passages = []
    start = 0
    while start + _PASSAGE_CHARACTERS < len(piece.text):
        end = _passage_end(piece.text, start)
        passages.append(Passage(position, piece, start, end))
        start = end
    passages.append(Passage(position, piece, start, len(piece.text)))
    return passages


def _passage_end(text: str, start: int) -> int:
    """Return the end of the best break in a full passage's second half, or else its full length."""
    limit = start + _PASSAGE_CHARACTERS
    halfway = (start + limit) // 2
    for mark in _BREAKS:
        at = text.rfind(mark, halfway, limit)
        if at >= 0:
            return at + len(mark)
    return limit


def _fields(message: Message) -> Iterator[tuple[str, Kind]]:
    """Yield all that a message says, in order, with our labels in between."""
    content = message.get("content")
    if isinstance(content, str):
        yield content, "text"
    elif isinstance(content, list):
        for index, part in enumerate(content):
            if index > 0:
                yield "\n", "label"
            yield from _part_fields(part)

    for key in ("refusal", "reasoning_content", "reasoning"):
        text = message.get(key)
        if isinstance(text, str) and text:
            yield f"\n[{key.removesuffix('_content')}]\n", "label"
            yield text, "text"

    for call in calls_of(message):
        yield "\n[call to ", "label"
        yield call.name, "name"
        if call.id:
            yield ", id ", "label"
            yield str(call.id), "name"
        yield "]\n", "label"
        yield call.arguments, "text"

    if message.get("tool_call_id"):
        yield "\n[result of ", "label"
        yield str(message["tool_call_id"]), "name"
        yield "]", "label"
    if message.get("exit_code") is not None:
        yield f"\n[exit code {message['exit_code']}]", "label"
    elif message.get("is_error"):
        yield "\n[marked as an error]", "label"


def _part_fields(part: dict[str, Any]) -> Iterator[tuple[str, Kind]]:
    """Yield a content part's text, or a label for an image or a file with its address or name."""
    part_type = part["type"]
    if part_type in TEXT_PARTS:
        yield part[part_type], "text"
        return
    yield f"[{MEDIA_PARTS[part_type]}]", "label"
    media = part.get(part_type)
    if not isinstance(media, dict):
        return
    source = media.get("url") or media.get("filename")
    if isinstance(source, str) and not source.startswith("data:"):
        yield " ", "label"
        yield source, "text"


def _rarest_term_in(passage: Passage, terms: Sequence[str]) -> Match:
    """Return where the passage holds the first of `terms` that it has. They come rarest first."""
    haystack = Haystack(passage.text)
    for term in terms:
        found = min(haystack.find(term), key=lambda each: each.looseness, default=None)
        if found:
            start = passage.start + found.start
            end = passage.start + found.end
            return Match(passage, start, end, exact=False)
    # Normalising gave the term a spelling that the text does not have.
    return Match(passage, passage.start, passage.start + 1, exact=False)

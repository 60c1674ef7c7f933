"""A raw history that can be searched and read by position, and a cache of recent ones."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cached_property
from typing import Any

from remory.caching import SharedCache
from remory.errors import InvalidInputError
from remory.history.estimate import MOST_CHARACTERS_PER_TOKEN, CountTokens, estimate_tokens
from remory.history.messages import RESULT_ROLES, Message, calls_of, valid_unicode
from remory.history.shorten import largest_fitting
from remory.search.hits import Hit, pack_chunks, pack_hits
from remory.search.passages import Index, Passage, Piece, pieces_of
from remory.search.ranking import Method, Tuning, fuse
from remory.search.vectors import EmbeddedQuery, Place

DEFAULT_BUDGET = 2000
SEARCH_TOOL = "search_raw_history"
READ_TOOL = "read_raw_history"
_FUSED_RANKS = 200
_LEAST_COSINE = 0.2
"""Some chunk is nearest to any query. Below this it is noise, and no hit is the better answer."""
_TUNED = Tuning()


def check_query(query: object, name: str = "query") -> str:
    if not isinstance(query, str) or not query.strip():
        raise InvalidInputError(f"{name} must be some text to look for, got {query!r:.40}")
    return valid_unicode(query.strip())


class Archive:
    """One raw history. It never changes, so threads may share it. The first search indexes it."""

    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages

    def __len__(self) -> int:
        return len(self.messages)

    @property
    def chunks(self) -> dict[Place, Passage]:
        return self._index.chunks

    def search(
        self,
        query: object,
        budget: int = DEFAULT_BUDGET,
        method: Method = "bm25",
        embedded: EmbeddedQuery | None = None,
        count: CountTokens = estimate_tokens,
        tuning: Tuning = _TUNED,
    ) -> list[Hit]:
        """Return the best hits that fit `budget`.

        A method that needs the `embedded` query, and is not given it, searches by keywords.
        """
        text = check_query(query)
        if method == "recency":
            hits = pack_chunks(reversed(self.chunks.values()), {}, self.messages, budget, count)
            return sorted(hits, key=lambda hit: (hit.position, hit.offset))
        if embedded is None or method == "bm25":
            return pack_hits(self._index.matches(text), self.messages, budget, count)
        if method == "fusion":
            hits = self._fused(text, embedded, budget, count, tuning)
            # A budget too small for a whole chunk still holds a part of one.
            return hits or self.search(text, budget, count=count)

        index = embedded.index
        if method == "rsm":
            order = index.by_atom(embedded.query, singular=tuning.singular)
            atoms = index.atoms
        else:
            order = index.nearest(embedded.query)
            atoms = {}
        places = (index.places[chunk] for chunk in order)
        ranking = (self.chunks[place] for place in places if place in self.chunks)
        return pack_chunks(ranking, atoms, self.messages, budget, count)

    def read(self, position: object) -> Message:
        return deepcopy(self._message_at(position))

    def page(self, position: object, offset: object, budget: int) -> tuple[str, int | None]:
        """Return a message's text from `offset` on, and the next page's offset if there is one."""
        pieces = pieces_of(self._message_at(position))
        length = pieces[-1].end if pieces else 0
        if type(offset) is not int or not 0 <= offset <= length:
            raise InvalidInputError(
                f"offset must be a whole number from 0 to {length}, got {offset!r:.40}"
            )
        texts = []
        for piece in pieces:
            if piece.end <= offset:
                continue
            text, offset = _what_fits_of(piece, offset, budget)
            texts.append(text)
            budget -= estimate_tokens(text)
            if offset < piece.end:
                return "".join(texts), offset
        return "".join(texts), None

    def _fused(
        self, query: str, embedded: EmbeddedQuery, budget: int, count: CountTokens, tuning: Tuning
    ) -> list[Hit]:
        """Return the exact matches, then the chunks that rank best by both words and meaning."""
        index = embedded.index
        found = self._index.find(query)
        is_related = index.vectors @ embedded.query >= _LEAST_COSINE

        def related(order: list[int]) -> list[Place]:
            places = (index.places[chunk] for chunk in order[:_FUSED_RANKS] if is_related[chunk])
            return [place for place in places if place in self.chunks]

        nearest = related(index.nearest(embedded.query))
        if tuning.fuses_atoms:
            by_meaning = related(index.by_atom(embedded.query, singular=tuning.singular))
        else:
            by_meaning = nearest
        by_words = [passage.place for passage in found.similar[:_FUSED_RANKS] if passage.is_chunk]
        fused = fuse([by_words, by_meaning], tuning.rank_constant, [tuning.keyword_weight, 1])
        # The nearest chunk goes first. A paraphrase shares no word with its answer, so chunks that
        # are middling in both rankings would crowd that answer out.
        places = [*nearest[:1], *fused]
        ranking = (self.chunks[place] for place in places if place in self.chunks)
        certain = pack_hits(found.certain, self.messages, budget, count)
        return pack_chunks(ranking, index.atoms, self.messages, budget, count, certain)

    def _message_at(self, position: object) -> Message:
        if type(position) is not int or not 0 <= position < len(self):
            raise InvalidInputError(
                f"position must be a whole number from 0 to {len(self) - 1}, the raw history's "
                f"last message, got {position!r:.40}"
            )
        return self.messages[position]

    @cached_property
    def _index(self) -> Index:
        return Index([pieces_of(message) for message in self.messages], set(self._own_lookups()))

    def _own_lookups(self) -> Iterator[int]:
        """Yield the positions of the agent's own calls to the archive, and of their results."""
        is_lookup: dict[str, bool] = {}
        for position, message in enumerate(self.messages):
            calls = {
                str(call.id): call.name in (SEARCH_TOOL, READ_TOOL) for call in calls_of(message)
            }
            is_lookup |= calls
            only_looks_up = calls and all(calls.values())
            is_result = message["role"] in RESULT_ROLES
            if only_looks_up or (is_result and is_lookup.get(str(message.get("tool_call_id")))):
                yield position


class ArchiveCache:
    """Keeps one history a session, so that an unchanged one is downloaded and indexed once."""

    def __init__(self, max_archives: int = 32, max_characters: int = 16_000_000) -> None:
        self._archives: SharedCache[tuple[str, Archive]] = SharedCache(max_characters)
        # Even a tiny archive weighs this much, which bounds their number too.
        self._least_weight = max(1, max_characters // max_archives)

    def get(self, session: str, chain: str, load: Callable[[], list[Message]]) -> Archive:
        """Return the archive of the history with this hash chain, calling `load` if need be."""
        cached = self._archives.get(session)
        if cached is not None and cached[0] == chain:
            return cached[1]
        archive = Archive(load())
        weight = max(self._least_weight, _num_characters(archive.messages))
        self._archives.put(session, (chain, archive), weight)
        return archive


def _what_fits_of(piece: Piece, offset: int, budget: int) -> tuple[str, int]:
    """Return what fits of the piece from `offset` on, and the offset after that."""
    if len(piece.text) != piece.end - piece.offset:
        # It stands for base64, so it is shown whole or left for the next page.
        return (piece.text, piece.end) if estimate_tokens(piece.text) <= budget else ("", offset)
    start = offset - piece.offset
    text = piece.text[start : start + budget * MOST_CHARACTERS_PER_TOKEN]
    length = largest_fitting(len(text), lambda size: estimate_tokens(text[:size]) <= budget) or 0
    if offset + length < piece.end:
        # End the page with a whole line, if that keeps at least half of it.
        length = text.rfind("\n", length // 2, length) + 1 or length
    return text[:length], offset + length


def _num_characters(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return sum(_num_characters(item) for item in value)
    return len(value) if isinstance(value, str) else 1

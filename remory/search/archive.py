"""A raw history that can be searched and read by position, and the cache of those that were used last."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cached_property
from typing import Any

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
"""Some chunk is nearest to any query. Below this it is noise, and finding nothing is the better answer."""
_TUNED = Tuning()


def check_query(query: object, name: str = "query") -> str:
    if not isinstance(query, str) or not query.strip():
        raise InvalidInputError(f"{name} must be some text to look for, got {query!r:.40}")
    return valid_unicode(query.strip())


class Archive:
    """It never changes, so threads may share it. The first search builds its index."""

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
        meaning: EmbeddedQuery | None = None,
        count: CountTokens = estimate_tokens,
        tuning: Tuning = _TUNED,
    ) -> list[Hit]:
        """A method that needs a `meaning` and has none searches by keywords."""
        text = check_query(query)
        if method == "recency":
            hits = pack_chunks(reversed(self.chunks.values()), {}, self.messages, budget, count)
            return sorted(hits, key=lambda hit: (hit.position, hit.offset))
        if meaning is None or method == "bm25":
            return pack_hits(self._index.matches(text), self.messages, budget, count)
        if method == "fusion":
            # A budget too small for a whole chunk still holds a part of one.
            return self._fused(text, meaning, budget, count, tuning) or self.search(text, budget, count=count)
        index = meaning.index
        order = (
            index.by_atom(meaning.query, singular=tuning.singular) if method == "rsm" else index.nearest(meaning.query)
        )
        ranking = (self.chunks[place] for chunk in order if (place := index.places[chunk]) in self.chunks)
        return pack_chunks(ranking, index.atoms if method == "rsm" else {}, self.messages, budget, count)

    def read(self, position: object) -> Message:
        return deepcopy(self._at(position))

    def page(self, position: object, offset: object, budget: int) -> tuple[str, int | None]:
        """A message's text from `offset` on, and the offset of the next page if there is one."""
        pieces = pieces_of(self._at(position))
        length = pieces[-1].end if pieces else 0
        if type(offset) is not int or not 0 <= offset <= length:
            raise InvalidInputError(f"offset must be a whole number from 0 to {length}, got {offset!r:.40}")
        texts = []
        for piece in pieces:
            if piece.end <= offset:
                continue
            text, offset = _beginning(piece, offset, budget)
            texts.append(text)
            budget -= estimate_tokens(text)
            if offset < piece.end:
                return "".join(texts), offset
        return "".join(texts), None

    def _fused(self, query: str, meaning: EmbeddedQuery, budget: int, count: CountTokens, tuning: Tuning) -> list[Hit]:
        index, found = meaning.index, self._index.find(query)
        is_related = index.vectors @ meaning.query >= _LEAST_COSINE

        def related(order: list[int]) -> list[Place]:
            places = (index.places[chunk] for chunk in order[:_FUSED_RANKS] if is_related[chunk])
            return [place for place in places if place in self.chunks]

        nearest = related(index.nearest(meaning.query))
        by_meaning = related(index.by_atom(meaning.query, singular=tuning.singular)) if tuning.fuses_atoms else nearest
        by_words = [passage.place for passage in found.similar[:_FUSED_RANKS] if passage.is_chunk]
        places = fuse([by_words, by_meaning], tuning.rank_constant, [tuning.keyword_weight, 1])
        # A paraphrase shares no word with its answer, which chunks that both rankings half like would crowd out.
        ranking = (self.chunks[place] for place in [*nearest[:1], *places] if place in self.chunks)
        certain = pack_hits(found.certain, self.messages, budget, count)
        return pack_chunks(ranking, index.atoms, self.messages, budget, count, certain)

    def _at(self, position: object) -> Message:
        if type(position) is not int or not 0 <= position < len(self):
            raise InvalidInputError(
                f"position must be a whole number from 0 to {len(self) - 1}, the raw history's last message, "
                f"got {position!r:.40}"
            )
        return self.messages[position]

    @cached_property
    def _index(self) -> Index:
        return Index([pieces_of(message) for message in self.messages], set(self._lookups()))

    def _lookups(self) -> Iterator[int]:
        """The positions of the agent's own uses of the archive, and of what they returned."""
        is_lookup: dict[str, bool] = {}
        for position, message in enumerate(self.messages):
            calls = {str(call.id): call.name in (SEARCH_TOOL, READ_TOOL) for call in calls_of(message)}
            is_lookup |= calls
            is_result = message["role"] in RESULT_ROLES
            if (calls and all(calls.values())) or (is_result and is_lookup.get(str(message.get("tool_call_id")))):
                yield position


def _beginning(piece: Piece, offset: int, budget: int) -> tuple[str, int]:
    """What fits of the piece from `offset` on, and the offset after that."""
    if len(piece.text) != piece.end - piece.offset:
        # It stands for base64, so it is shown whole or left for the next page.
        return (piece.text, piece.end) if estimate_tokens(piece.text) <= budget else ("", offset)
    start = offset - piece.offset
    text = piece.text[start : start + budget * MOST_CHARACTERS_PER_TOKEN]
    length = largest_fitting(len(text), lambda length: estimate_tokens(text[:length]) <= budget) or 0
    if offset + length < piece.end:
        length = text.rfind("\n", length // 2, length) + 1 or length
    return text[:length], offset + length


class ArchiveCache:
    def __init__(self, max_archives: int = 32, max_characters: int = 16_000_000) -> None:
        self._max_archives, self._max_characters = max_archives, max_characters
        self._entries: OrderedDict[str, tuple[str, Archive, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, session: str, chain: str, load: Callable[[], list[Message]]) -> Archive:
        """Holds one history a session. The one used last stays, however large it is."""
        with self._lock:
            entry = self._entries.get(session)
        if entry is None or entry[0] != chain:
            # Outside the lock, so that one download holds up no other session.
            messages = load()
            entry = (chain, Archive(messages), _num_characters(messages))
        with self._lock:
            self._entries[session] = entry
            self._entries.move_to_end(session)
            while len(self._entries) > 1 and self._is_over_limit():
                self._entries.popitem(last=False)
        return entry[1]

    def _is_over_limit(self) -> bool:
        num_characters = sum(size for _, _, size in self._entries.values())
        return len(self._entries) > self._max_archives or num_characters > self._max_characters


def _num_characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_num_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1

"""One raw history, to be searched and read back by position."""

from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property

from remory.errors import InvalidInputError
from remory.history.messages import RESULT_ROLES, Message, calls_of, valid_unicode
from remory.history.shorten import largest
from remory.recall.estimate import MOST_CHARACTERS_PER_TOKEN, estimate_tokens
from remory.recall.hits import Hit, pack_hits
from remory.recall.index import Index
from remory.recall.pieces import Piece, pieces_of

DEFAULT_BUDGET = 2000
SEARCH_TOOL = "search_raw_history"
READ_TOOL = "read_raw_history"


class Archive:
    """It never changes, so threads may share it. The first search builds its index."""

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages

    def __len__(self) -> int:
        return len(self._messages)

    def search(self, query: object, budget: int = DEFAULT_BUDGET) -> list[Hit]:
        if not isinstance(query, str) or not query.strip():
            raise InvalidInputError(f"query must be some text to look for, got {query!r:.40}")
        return pack_hits(self._index.matches(valid_unicode(query.strip())), self._messages, budget)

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

    def _at(self, position: object) -> Message:
        if type(position) is not int or not 0 <= position < len(self):
            raise InvalidInputError(
                f"position must be a whole number from 0 to {len(self) - 1}, the raw history's last message, "
                f"got {position!r:.40}"
            )
        return self._messages[position]

    @cached_property
    def _index(self) -> Index:
        return Index([pieces_of(message) for message in self._messages], set(self._lookups()))

    def _lookups(self) -> Iterator[int]:
        """The positions of the agent's own uses of the archive, and of what they returned."""
        is_lookup: dict[str, bool] = {}
        for position, message in enumerate(self._messages):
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
    length = largest(len(text), lambda length: estimate_tokens(text[:length]) <= budget) or 0
    if offset + length < piece.end:
        length = text.rfind("\n", length // 2, length) + 1 or length
    return text[:length], offset + length

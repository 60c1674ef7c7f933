"""The raw history as pages of about 2,048 tokens, as in the GAM method. Only base64 is left out."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from remory.hashing import hash_json
from remory.history.chain import hash_chain
from remory.history.estimate import estimate_tokens
from remory.history.messages import Message
from remory.search.passages import Passage, passages_of, pieces_of

PAGE_TOKENS = 2048
_HEADING_TOKENS = 16
"""Charged for the line above each message on a page."""


@dataclass(frozen=True, kw_only=True)
class Page:
    """A run of the raw history: what a memo describes, and what the researcher reads."""

    number: int
    name: str
    """A hash that changes with the page's text and with anything before it, so that a memo is never
    shown for another history."""
    start: tuple[int, int]
    """Its first message's position, and the offset in that message."""
    parts: dict[int, str]
    """Each message's text, by its position. Of a long message it may be only a stretch."""
    roles: dict[int, str]

    @cached_property
    def content(self) -> str:
        """The page as a model reads it."""
        return "\n".join(
            f"[message {at}, {self.roles[at]}]\n{text}" for at, text in self.parts.items()
        )


def pages_of(messages: Sequence[Message]) -> list[Page]:
    """Cut a history into pages from its start, so that it keeps all but the last as it grows."""
    chain = hash_chain(messages)
    pages = []
    for number, passages in enumerate(_passages_by_page(messages)):
        parts = {}
        for position, of_message in groupby(passages, key=lambda passage: passage.position):
            parts[position] = "".join(passage.text for passage in of_message)
        roles = {position: messages[position]["role"] for position in parts}
        first = passages[0]
        last = passages[-1]
        name = hash_json([chain[last.position + 1], first.place, last.place])[:32]
        pages.append(Page(number=number, name=name, start=first.place, parts=parts, roles=roles))
    return pages


def page_at(pages: Sequence[Page], place: tuple[int, int]) -> int:
    """Return the number of the page that holds a message's position and an offset in it."""
    return max(0, bisect_right(pages, place, key=lambda page: page.start) - 1)


def _passages_by_page(messages: Sequence[Message]) -> Iterator[list[Passage]]:
    empty_page_room = PAGE_TOKENS - _HEADING_TOKENS
    page: list[Passage] = []
    room = PAGE_TOKENS
    for position, message in enumerate(messages):
        passages = [each for piece in pieces_of(message) for each in passages_of(position, piece)]
        costs = [estimate_tokens(passage.text) for passage in passages]
        message_cost = sum(costs)
        room -= _HEADING_TOKENS
        for index, (passage, cost) in enumerate(zip(passages, costs, strict=True)):
            # A message that a page can hold is not split.
            needed = message_cost if index == 0 and message_cost <= empty_page_room else cost
            if page and needed > room:
                yield page
                page = []
                room = empty_page_room
            page.append(passage)
            room -= cost
    if page:
        yield page

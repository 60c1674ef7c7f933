"""GAM's pages: the raw history in runs of about 2,048 tokens, with nothing left out but base64."""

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


@dataclass(frozen=True, kw_only=True)
class Page:
    number: int
    name: str
    """Changes with the page's text and with anything before it, so a memo is never shown for another history."""
    start: tuple[int, int]
    parts: dict[int, str]
    """By position: a whole message, or a stretch of a long one."""
    roles: dict[int, str]

    @cached_property
    def content(self) -> str:
        return "\n".join(f"[message {at}, {self.roles[at]}]\n{text}" for at, text in self.parts.items())


def pages_of(messages: Sequence[Message]) -> list[Page]:
    """Cut from the start, so that a grown history keeps all its pages but the last."""
    chain, pages = hash_chain(messages), []
    for number, run in enumerate(_runs(messages)):
        parts = {at: "".join(each.text for each in part) for at, part in groupby(run, key=lambda each: each.position)}
        name = hash_json([chain[run[-1].position + 1], run[0].place, run[-1].place])[:32]
        roles = {at: messages[at]["role"] for at in parts}
        pages.append(Page(number=number, name=name, start=run[0].place, parts=parts, roles=roles))
    return pages


def page_at(pages: Sequence[Page], place: tuple[int, int]) -> int:
    return max(0, bisect_right(pages, place, key=lambda page: page.start) - 1)


def _runs(messages: Sequence[Message]) -> Iterator[list[Passage]]:
    run: list[Passage] = []
    room = PAGE_TOKENS
    for position, message in enumerate(messages):
        passages = [passage for piece in pieces_of(message) for passage in passages_of(position, piece)]
        costs = [estimate_tokens(passage.text) for passage in passages]
        room -= _HEADING_TOKENS
        for index, (passage, cost) in enumerate(zip(passages, costs, strict=True)):
            # A message that a page can hold is not split.
            needed = sum(costs) if index == 0 and sum(costs) <= PAGE_TOKENS - _HEADING_TOKENS else cost
            if run and needed > room:
                yield run
                run, room = [], PAGE_TOKENS - _HEADING_TOKENS
            run.append(passage)
            room -= cost
    if run:
        yield run

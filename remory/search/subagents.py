"""A session's archive together with those of its sub-agents."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from remory.history.estimate import CountTokens
from remory.history.messages import Message
from remory.search.archive import Archive
from remory.search.hits import HEADING_TOKENS, Hit
from remory.store.records import POSITIONS_PER_SUBAGENT, Subagent
from remory.store.subagents import without_replaced


class JoinedArchive(Archive):
    """Reads a sub-agent's positions too. Sub-agents are searched by words alone."""

    def __init__(
        self, own: Archive, subagents: Sequence[Subagent], load: Callable[[Subagent], Archive]
    ) -> None:
        super().__init__(own.messages)
        self.own = own
        self.subagents = {each.number: each for each in subagents}
        self.load = load

    def has_message(self, position: int) -> bool:
        return 0 <= position < len(self) or self.subagent_at(position) is not None

    def subagent_at(self, position: int) -> Subagent | None:
        """Return the sub-agent that has a message at this position, if any does."""
        number, within = divmod(position, POSITIONS_PER_SUBAGENT)
        subagent = self.subagents.get(number)
        return subagent if subagent and within < subagent.history.count else None

    def with_subagents_hits(
        self, own_hits: list[Hit], query: object, budget: int, count: CountTokens
    ) -> list[Hit]:
        """Let the archives take turns at the budget, with all exact matches first."""
        if not self.subagents:
            return own_hits
        newest_first = reversed(without_replaced(list(self.subagents.values())))
        lists = [
            own_hits,
            *(list(self._hits_in(each, query, budget, count)) for each in newest_first),
        ]
        in_turns = [hit for turn in zip_longest(*lists) for hit in turn if hit is not None]
        kept = []
        for hit in sorted(in_turns, key=lambda hit: not hit.exact):
            tokens = count(hit.text)
            if tokens <= budget:
                # Taking turns parts an atom's hits, which would then each need its heading.
                kept.append(replace(hit, atom=None))
                budget -= tokens + HEADING_TOKENS
        return kept

    def _hits_in(
        self, subagent: Subagent, query: object, budget: int, count: CountTokens
    ) -> Iterator[Hit]:
        for hit in self.load(subagent).search(query, budget, count=count):
            position = subagent.first_position + hit.position
            yield replace(hit, position=position, subagent=subagent.session)

    def _message_at(self, position: object) -> Message:
        if type(position) is int and (subagent := self.subagent_at(position)):
            return self.load(subagent).messages[position - subagent.first_position]
        return super()._message_at(position)

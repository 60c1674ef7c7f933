"""Choosing the tail: the newest messages, which stay as they were and are not folded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from remory.context.notes.ranking import Pick
from remory.errors import BudgetError
from remory.history.exchanges import native_exchanges
from remory.history.messages import MEDIA_PARTS, Message, has_media
from remory.history.shorten import largest_fitting, shorten_message, shrink

ASSURED_SHARE = 1 / 3
"""The last turn may take this share of the room before it has to compete with the notes."""
_UNSEEN = 3.0
"""The weight of the rest of that turn, which the model has not yet answered."""
_CONTINUITY_SHARE = 1 / 10
"""The share of the room that is spent on showing turns whole, beyond what notes of them take."""


class Tail(NamedTuple):
    start: int
    messages: list[Message]
    tokens: int


class Tails:
    """The tails that one history can have. One of n turns begins at `cuts[n]`."""

    def __init__(
        self,
        raw: list[Message],
        readable: list[Message],
        cuts: list[int],
        count_tokens: Callable[[list[Message]], int],
    ) -> None:
        self._raw = raw
        self._readable = readable
        self._cuts = cuts
        self._count_tokens = count_tokens

    def shortest(self, room: int, most: int) -> Tail:
        """Return the last turn within its assured share, or no tail if it cannot be so short.

        Calls that are still running cannot be folded, so they may take up to `most` tokens.
        """
        if len(self._cuts) == 1:
            return self._whole(0)
        tail = self._last_turn(room * ASSURED_SHARE)
        if tail is not None:
            return tail
        running = [each.call_at for each in native_exchanges(self._readable) if each.is_running]
        if not running:
            return self._whole(0)
        tail = self._last_turn(most)
        if tail is None:
            raise BudgetError(
                f"the calls of message {running[0]} are still running and must be kept, "
                "but they do not fit the budget even when shortened"
            )
        return tail

    def grown(
        self, tail: Tail, ranked: Sequence[Pick], room: int, replaced_reads: Sequence[int]
    ) -> Tail:
        """Lengthen the shortest tail, as far as it is worth more than the notes that it displaces.

        `room` is for the tail and the notes together.
        """
        if len(self._cuts) == 1:
            return tail
        essential = sum(pick.tokens for pick in ranked if pick.note.is_essential)
        urgent = sum(
            pick.tokens for pick in ranked if pick.note.is_essential or pick.priority > _UNSEEN
        )
        last_turn = self._whole(1)
        if tail != last_turn:
            cap = max(room - urgent, tail.tokens)
            tail = self._last_turn(cap) or tail
        if tail == last_turn:
            tail = self._with_earlier_turns(tail, ranked, room, replaced_reads)
        return self._with_media(tail, room - essential)

    def _whole(self, num_turns: int) -> Tail:
        start = self._cuts[num_turns]
        messages = self._readable[start:]
        return Tail(start, messages, self._count_tokens(messages))

    def _last_turn(self, cap: float) -> Tail | None:
        start = self._cuts[1]
        whole = self._readable[start:]

        def shortened(keep: int) -> list[Message]:
            return [shorten_message(message, keep, at) for at, message in enumerate(whole, start)]

        messages = shrink(whole, shortened, lambda messages: self._count_tokens(messages) <= cap)
        return None if messages is None else Tail(start, messages, self._count_tokens(messages))

    def _with_earlier_turns(
        self, last_turn: Tail, ranked: Sequence[Pick], room: int, replaced_reads: Sequence[int]
    ) -> Tail:
        """Add the turns of which the notes would have quoted nearly everything anyway."""
        spare = room - last_turn.tokens
        kept = []
        for pick in ranked:
            spare -= pick.tokens
            if spare >= 0 or pick.note.is_essential:
                kept.append(pick)

        def is_worth_it(num_more: int) -> bool:
            tail = self._whole(1 + num_more)
            older = [pick for pick in kept if pick.note.position < tail.start]
            essential = sum(pick.tokens for pick in older if pick.note.is_essential)
            displaced = tail.tokens + sum(pick.tokens for pick in older) - room
            # A file's obsolete text gets only room that nothing else wants.
            shows_obsolete = any(at >= tail.start for at in replaced_reads)
            allowed = 0 if shows_obsolete else room * _CONTINUITY_SHARE
            return displaced <= allowed and tail.tokens + essential <= room

        num_more = largest_fitting(len(self._cuts) - 2, is_worth_it)
        return self._whole(1 + num_more) if num_more else last_turn

    def _with_media(self, tail: Tail, cap: int) -> Tail:
        """Put back the images that the model has not yet answered, the newest first."""
        for at in reversed(range(tail.start, len(self._raw))):
            original = self._raw[at]
            if original["role"] == "assistant":
                break
            if not has_media(original):
                continue
            messages = list(tail.messages)
            messages[at - tail.start] = _with_parts_of(original, messages[at - tail.start])
            tokens = self._count_tokens(messages)
            if tokens <= cap:
                tail = Tail(tail.start, messages, tokens)
        return tail


def _with_parts_of(original: Message, readable: Message) -> Message:
    """Return the original, or if its text had to change, that text followed by its media."""
    parts = original["content"]
    texts = [part[part["type"]] for part in parts if part["type"] not in MEDIA_PARTS]
    if all(text in readable["content"] for text in texts):
        return original
    media = [part for part in parts if part["type"] in MEDIA_PARTS]
    return readable | {"content": [{"type": "text", "text": readable["content"]}, *media]}

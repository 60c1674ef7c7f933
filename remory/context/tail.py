"""Choosing the tail: the newest messages, which stay as they were and are not folded."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from remory.context.notes.message import Notes
from remory.context.notes.note import Fragment, Note
from remory.context.notes.ranking import Pick, tokens_before
from remory.errors import BudgetError
from remory.history.exchanges import native_exchanges
from remory.history.messages import MEDIA_PARTS, RESULT_ROLES, Message, calls_of, has_media, text_of
from remory.history.notices import split_trailing_notices
from remory.history.shorten import archived_at, largest_fitting, shorten_message, shrink
from remory.history.turns import origin_of

_ASSURED_SHARE = 1 / 4
"""The last turn may take this share of the room before it has to compete with the notes."""
_UNSEEN = 3.0
"""The weight of the rest of that turn, unless it is a result that has a note to weigh it."""
_OWN_CALLS = 1.0
"""The same, if that rest is only what the model itself wrote."""
_CONTINUITY_SHARE = 1 / 20
"""The share of the room that is spent on showing turns whole, beyond what notes of them take."""
_PICTURED_SHARE = 2 / 3
"""The most that the tail may grow by, as a share of the room, to show the request's image."""


class Tail(NamedTuple):
    start: int
    messages: list[Message]
    tokens: int


class Room(NamedTuple):
    """What the prefix leaves of the budget, in tokens."""

    total: int
    most_for_tail: int
    """Less the shortest summary."""
    as_text: int
    """Less the expected summary."""
    beside_rows: int
    """Less the expected summary and the soft tokens."""
    for_last_turn: int
    """Less the expected summary, and the soft tokens that the last turn may not push out."""


class Tails:
    """The tails that one history can have. One of n turns begins at `cuts[n]`."""

    def __init__(
        self,
        raw: list[Message],
        readable: list[Message],
        masked: list[Message],
        cuts: list[int],
        count_tokens: Callable[[list[Message]], int],
    ) -> None:
        self._raw = raw
        self._readable = readable
        self._masked = masked
        self._cuts = cuts
        self._count_tokens = count_tokens
        self._whole_tails: dict[int, Tail] = {}

    def choose(self, notes: Notes, opening: list[Message], room: Room) -> tuple[Tail, list[Pick]]:
        """Return the tail, and the notes that text alone would have room for, the best first.

        The tail is as long as it is worth more than the notes that it displaces.
        """
        tail = self._shortest(room)
        has_last_turn = len(self._cuts) > 1
        unread = []
        if tail.messages and tail != self._whole(1):
            unread = [note for note in notes.unread() if self._can_excerpt(note, tail)]
        pointers = {note.position: _excerpt(note, ()) for note in unread}
        if unread:
            tail = self._last_turn(room.total * _ASSURED_SHARE, pointers) or tail

        shown = [*opening, *tail.messages]
        ranked = notes.pick(tail.start, room.as_text - tail.tokens, shown, unread=unread)
        if not has_last_turn:
            return tail, ranked

        kept = _fitting(ranked, room.beside_rows - tail.tokens)
        essential = sum(pick.tokens for pick in ranked if pick.note.is_essential)
        longer = self._whole_turns(kept, room.beside_rows, notes.replaced_reads)
        if longer and longer.tokens >= tail.tokens:
            tail = longer
        elif not tail.messages or tail != self._whole(1):
            # The next reply answers this turn, so it comes before most of the soft tokens.
            kept = _fitting(ranked, room.for_last_turn - tail.tokens)
            longer = self._whole_turns(kept, room.for_last_turn, notes.replaced_reads)
            if longer and longer.tokens >= tail.tokens:
                tail = self._whole(1)
            else:
                tail = self._grown(tail, kept, unread, room.for_last_turn)
        cap = room.for_last_turn - essential
        tail = self._with_media(tail, cap)
        return self._with_pictured_request(tail, cap), ranked

    def _shortest(self, room: Room) -> Tail:
        """Return the last turn within its assured share, or no tail if it needs over half the room.

        Calls that are still running cannot be folded, so they may take all that they need.
        """
        if len(self._cuts) == 1:
            return self._whole(0)
        tail = self._last_turn(room.total * _ASSURED_SHARE) or self._last_turn(room.total / 2)
        if tail is not None:
            return tail
        running = [each.call_at for each in native_exchanges(self._readable) if each.is_running]
        if not running:
            return self._whole(0)
        tail = self._last_turn(room.most_for_tail)
        if tail is None:
            raise BudgetError(
                f"the calls of message {running[0]} are still running and must be kept, "
                "but they do not fit the budget even when shortened"
            )
        return tail

    def _can_excerpt(self, note: Note, tail: Tail) -> bool:
        """A note lacks a result's credentials, images and notices, which are yet to be seen."""
        at = note.position
        if at < tail.start or self._masked[at] != self._readable[at] or has_media(self._raw[at]):
            return False
        _, notices = split_trailing_notices(text_of(self._readable[at]))
        return not notices and tail.messages[at - tail.start] != self._readable[at]

    def _whole(self, num_turns: int) -> Tail:
        """Return the last turns as they are. A huge result is slow to count, so each is kept."""
        if num_turns not in self._whole_tails:
            start = self._cuts[num_turns]
            messages = self._readable[start:]
            self._whole_tails[num_turns] = Tail(start, messages, self._count_tokens(messages))
        return self._whole_tails[num_turns]

    def _last_turn(self, cap: float, excerpts: Mapping[int, str] | None = None) -> Tail | None:
        """Return the last turn, shortened to `cap` tokens. `excerpts` stand for some results."""
        start = self._cuts[1]
        fixed = {
            at: self._readable[at] | {"content": text} for at, text in (excerpts or {}).items()
        }
        whole = [fixed.get(at, each) for at, each in enumerate(self._readable[start:], start)]

        def shortened(keep: int) -> list[Message]:
            return [
                message if at in fixed else shorten_message(message, keep, at)
                for at, message in enumerate(whole, start)
            ]

        messages = shrink(whole, shortened, lambda messages: self._count_tokens(messages) <= cap)
        return None if messages is None else Tail(start, messages, self._count_tokens(messages))

    def _grown(self, tail: Tail, kept: Sequence[Pick], unread: Sequence[Note], room: int) -> Tail:
        """Give a shortened last turn the excerpts that it won, and what no urgent note needs."""
        fragments = {fragment for pick in kept for fragment in pick.fragments}
        excerpts = {note.position: _excerpt(note, fragments) for note in unread}
        folded = [pick for pick in kept if pick.note not in unread]
        won = sum(pick.tokens for pick in kept) - sum(pick.tokens for pick in folded)
        cut_short = [
            message
            for at, message in enumerate(tail.messages, tail.start)
            if message != self._readable[at] and at not in excerpts
        ]
        is_own = all(message["role"] == "assistant" for message in cut_short)
        weight = _OWN_CALLS if is_own else _UNSEEN
        urgent = [pick for pick in folded if pick.note.is_essential or pick.priority > weight]
        cap = max(room - sum(pick.tokens for pick in urgent), tail.tokens + won)
        return self._last_turn(cap, excerpts) or self._last_turn(cap) or tail

    def _whole_turns(
        self, kept: Sequence[Pick], room: int, replaced_reads: Sequence[int]
    ) -> Tail | None:
        """Return the turns of which the notes would have quoted nearly everything anyway."""

        def is_worth_it(num_more: int) -> bool:
            tail = self._whole(1 + num_more)
            older = [pick for pick in kept if pick.note.position < tail.start]
            essential = sum(pick.tokens for pick in older if pick.note.is_essential)
            displaced = tail.tokens + tokens_before(kept, tail.start) - room
            # A file's obsolete text gets only room that nothing else wants.
            shows_obsolete = any(at >= tail.start for at in replaced_reads)
            allowed = 0 if shows_obsolete else room * _CONTINUITY_SHARE
            return displaced <= allowed and tail.tokens + essential <= room

        num_more = largest_fitting(len(self._cuts) - 2, is_worth_it)
        if num_more is None:
            return None
        if num_more and self._sets_a_bad_example(self._whole(1 + num_more)):
            num_more -= 1
        return self._whole(1 + num_more)

    def _sets_a_bad_example(self, tail: Tail) -> bool:
        """Tell whether a tail opens with a report of some result, and shows no call at all.

        A small model imitates that, and reports on the next request without calling any tool.
        """
        first = tail.messages[0]
        if not _is_final_reply(first) or any(map(calls_of, tail.messages)):
            return False
        return self._raw[tail.start - 1]["role"] in RESULT_ROLES and "?" not in text_of(first)

    def _with_pictured_request(self, tail: Tail, cap: int) -> Tail:
        """Reach back to the current request if it has an image, which no note could stand for."""
        requests = (at for at in reversed(range(len(self._raw))) if self._is_request(at))
        at = next(requests, -1)
        if at < self._cuts[-1] or not has_media(self._raw[at]):
            return tail
        is_answered = any(_is_final_reply(message) for message in self._raw[at:])
        start = min(tail.start, next(cut for cut in self._cuts if cut <= at))
        messages = [*self._readable[start : tail.start], *tail.messages]
        if is_answered or has_media(messages[at - start]):
            return tail
        messages[at - start] = _with_parts_of(self._raw[at], messages[at - start])
        tokens = self._count_tokens(messages)
        fits = tokens <= min(cap, tail.tokens + cap * _PICTURED_SHARE)
        return Tail(start, messages, tokens) if fits else tail

    def _is_request(self, at: int) -> bool:
        return self._raw[at]["role"] == "user" and origin_of(self._raw, at) == "user"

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


def _is_final_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not calls_of(message)


def _fitting(ranked: Sequence[Pick], room: int) -> list[Pick]:
    """Return the best picks that fit, and the essential ones whether they fit or not."""
    kept = []
    for pick in ranked:
        room -= pick.tokens
        if room >= 0 or pick.note.is_essential:
            kept.append(pick)
    return kept


def _excerpt(note: Note, kept: Collection[Fragment]) -> str:
    pointer = f"[The result, shortened; see {archived_at(note.position)}]"
    return f"{pointer}\n{note.excerpt(kept)}".strip()


def _with_parts_of(original: Message, readable: Message) -> Message:
    """Return the original, or if its text had to change, that text followed by its media."""
    parts = original["content"]
    texts = [part[part["type"]] for part in parts if part["type"] not in MEDIA_PARTS]
    if all(text in readable["content"] for text in texts):
        return original
    media = [part for part in parts if part["type"] in MEDIA_PARTS]
    return readable | {"content": [{"type": "text", "text": readable["content"]}, *media]}

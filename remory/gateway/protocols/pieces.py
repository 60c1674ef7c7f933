"""A request's history in pieces, so that a context can be put back into the agent's protocol."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from remory.history.chain import hash_message
from remory.history.formats.fields import Record
from remory.history.messages import SIGNED_REASONING, Message, calls_of


@dataclass(frozen=True, kw_only=True)
class Piece:
    """The least part of a history that can be read alone, such as a reply or one call's result."""

    entries: list[Record]
    """As the agent sent it. A system prompt that has a field of its own has none."""
    messages: list[Message]
    unsupported: list[str] = field(default_factory=list)
    """What in it chat completions cannot say."""
    outlasts_folding: bool = False
    """Whether only the provider can read it, so that no summary can stand for it."""
    continues_entry: bool = False
    """Whether it is a later part of the same entry as the piece before it."""


Rewrite = Callable[[Message, Piece | None], list[Record]]
"""Writes a chat message in a protocol. The piece is what the message is a shortened form of."""


def context_pieces(
    pieces: Sequence[Piece],
    context: tuple[list[Message], list[Message], list[Message]],
    rewrite: Rewrite,
) -> list[Piece]:
    """Return a context's pieces: the agent's own, wherever its messages are kept unchanged.

    `context` is the prefix, the messages that we wrote, and the tail.
    """
    prefix, written, tail = context
    owners: dict[str, list[int]] = defaultdict(list)
    for number, piece in enumerate(pieces):
        for message in piece.messages:
            owners[_identity(message)].append(number)

    def take_owner(message: Message, end: int) -> int | None:
        found = owners[_identity(message)]
        return found.pop(end) if found else None

    # Equal messages are told apart by their order: the prefix has the first, and the tail the last.
    of_prefix = [take_owner(message, 0) for message in prefix]
    of_tail = [take_owner(message, -1) for message in reversed(tail)][::-1]
    prefix_end = max((each for each in of_prefix if each is not None), default=-1)
    tail_start = next((each for each in of_tail if each is not None), len(pieces))

    # Pieces that no message brings along, last first.
    others = [
        number
        for number, piece in reversed(list(enumerate(pieces)))
        if number not in of_prefix
        and (piece.outlasts_folding if prefix_end < number < tail_start else not piece.messages)
    ]
    result = []
    owned = zip(
        [*of_prefix, *[None] * len(written), *of_tail], prefix + written + tail, strict=True
    )
    for owner, group in groupby(owned, key=lambda pair: pair[0]):
        while others and owner is not None and others[-1] < owner:
            result.append(pieces[others.pop()])
        messages = [message for _, message in group]
        result += _pieces_for(messages, None if owner is None else pieces[owner], rewrite)
    return result + [pieces[number] for number in reversed(others)]


def keeps_reasoning(shortened: Message, original: Piece) -> bool:
    """Tell whether a shortened reply still has its reasoning, which is kept whole or not at all."""
    thought = original.messages[0].get("reasoning_content")
    return SIGNED_REASONING in shortened or shortened.get("reasoning_content") == thought


def _pieces_for(messages: list[Message], original: Piece | None, rewrite: Rewrite) -> list[Piece]:
    if original is not None:
        # A reply that reads as several messages is not cut, since its reasoning belongs to all.
        is_unchanged = _hashes(messages) == _hashes(original.messages[-len(messages) :])
        has_several = len(original.messages) > 1
        if is_unchanged or (has_several and calls_of(original.messages[-1])):
            return [original]
        if not has_several:
            entries = rewrite(messages[0], original)
            return [replace(original, entries=entries, messages=messages)]
    return [Piece(entries=rewrite(message, None), messages=[message]) for message in messages]


def _identity(message: Message) -> str:
    """Calls and results are known by their ids, which shortening leaves alone."""
    ids = [message.get("tool_call_id"), *(call.id for call in calls_of(message))]
    return ascii(ids) if any(ids) else hash_message(message)


def _hashes(messages: list[Message]) -> list[str]:
    return [hash_message(message) for message in messages]

"""The usual ways to shorten a history, to set beside ours. Each gets the whole budget."""

from collections.abc import Callable, Sequence

from remory.context.repair import repair_tail
from remory.evaluation.cuts import Run
from remory.history.messages import Message, calls_of, text_of
from remory.history.shorten import shorten_message
from remory.history.turns import origin_of

Peer = Callable[[Run, list[Message], int], list[Message]]
"""Shortens the messages after a run's prefix. What it leaves over the room is dropped for it."""

_MASK = "[omitted]"
_AIM = 0.99
"""A shortened message aims at this share of the room, so that a near miss ends the search."""


def peer_context(peer: Peer, run: Run, positions: Sequence[int], room: int) -> list[Message]:
    """Shorten at each position in turn, as the history grows, and return the last context."""
    shortened: list[Message] = []
    start = run.start
    for position in positions:
        kept = _newest_that_fit(run, shortened, room)
        added = [_with_origin(run.messages, at) for at in range(start, position)]
        shortened = peer(run, kept + added, room)
        start = position

    # Messages' own counts need not add up exactly, so the whole prompt has the last word.
    allowance = room
    while True:
        tail = repair_tail(_newest_that_fit(run, shortened, allowance), alternates=False)
        context = run.opening + [placed.message for placed in tail]
        excess = run.room_used(context) - room
        if excess <= 0 or not tail:
            return context
        allowance -= excess


def keep_newest(run: Run, messages: list[Message], room: int) -> list[Message]:
    """Change nothing, so that the newest messages that fit are kept."""
    return messages


def mask_oldest(run: Run, messages: list[Message], room: int) -> list[Message]:
    """Mask observations from the oldest on, until the messages fit.

    Those after the last reply are spared, since the agent has yet to read them.
    """
    masked = list(messages)
    excess = sum(map(run.tokens_of, messages)) - room
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    for at, message in enumerate(messages[: max(replies, default=0)]):
        if excess <= 0:
            break
        if not is_observation(message):
            continue
        mask = message | {"content": _MASK}
        saved = run.tokens_of(message) - run.tokens_of(mask)
        if saved > 0:
            masked[at] = mask
            excess -= saved
    return masked


def is_observation(message: Message) -> bool:
    return origin_of([message], 0) == "observation"


def _with_origin(history: Sequence[Message], at: int) -> Message:
    """Mark a result that was sent as a user turn, so that it is known whatever its text becomes."""
    message = history[at]
    if message["role"] == "user" and origin_of(history, at) == "observation":
        return message | {"origin": "observation"}
    return message


def _newest_that_fit(run: Run, messages: list[Message], room: int) -> list[Message]:
    """Return the newest messages. What room they leave goes to the next one, shortened."""
    start = len(messages)
    while start and run.tokens_of(messages[start - 1]) <= room:
        start -= 1
        room -= run.tokens_of(messages[start])
    if not start:
        return messages
    return [*_shortened_to(room, run, messages[start - 1], start - 1), *messages[start:]]


def _shortened_to(room: int, run: Run, message: Message, position: int) -> list[Message]:
    """Return the message's start and end in about `room` tokens, or nothing if that is too few."""
    keep = len(text_of(message)) + sum(len(call.arguments) for call in calls_of(message))
    short = message
    # Scaling takes two or three counts where a bisection would take twenty.
    while run.tokens_of(short) > room:
        keep = int(keep * _AIM * room / run.tokens_of(short))
        if keep <= 0:
            return []
        short = shorten_message(message, keep, position)
    return [short]

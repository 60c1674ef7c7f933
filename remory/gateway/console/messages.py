"""A message as the console shows it."""

from collections.abc import Sequence
from typing import NamedTuple

from remory.history.media import without_base64
from remory.history.messages import FLAGS, Call, Message, calls_of, reasoning_of, text_of
from remory.history.turns import origin_of


class Shown(NamedTuple):
    role: str
    remarks: list[str]
    """Whatever else the message states, such as the call that it answers."""
    reasoning: str
    text: str
    calls: list[Call]
    is_cut: bool = False


def as_sent(message: Message) -> Shown:
    """Show all of a message's text."""
    remarks = [
        f"{name}: {message[name]}"
        for name in ("name", "tool_call_id", *FLAGS)
        if message.get(name) is not None
    ]
    return Shown(
        message["role"], remarks, reasoning_of(message), text_of(message), calls_of(message)
    )


def in_brief(history: Sequence[Message], at: int, most_characters: int) -> Shown:
    """Show the beginning of each of a message's texts, and say who really wrote a user turn."""
    whole = as_sent(history[at])
    origin = origin_of(history, at)
    if whole.role == "user" and origin != "user" and "origin" not in history[at]:
        whole.remarks.append(f"read as: {origin}")
    share = most_characters // max(1, len(whole.calls))
    texts = [whole.reasoning, whole.text]
    is_cut = any(len(text) > most_characters for text in texts)
    is_cut |= any(len(call.arguments) > share for call in whole.calls)
    return whole._replace(
        reasoning=whole.reasoning[:most_characters],
        text=without_base64(whole.text[:most_characters]),
        calls=[call._replace(arguments=call.arguments[:share]) for call in whole.calls],
        is_cut=is_cut,
    )

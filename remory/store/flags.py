"""A history's flags: its messages' `is_error`, `exit_code` and `origin`.

The hash chain ignores them, so a stored segment has the flags that it was first submitted with.
Each submission therefore records its own, which take their place when the history is read.
"""

from collections import defaultdict
from collections.abc import Sequence

from pydantic import BaseModel

from remory.history.messages import FLAGS, Message

_Value = bool | int | str


class Flag(BaseModel, frozen=True):
    """One value of one flag, and the messages that have it."""

    name: str
    value: _Value
    positions: list[int]


def flags_of(messages: Sequence[Message]) -> list[Flag]:
    positions: dict[tuple[str, _Value], list[int]] = defaultdict(list)
    for position, message in enumerate(messages):
        for name in FLAGS:
            if message.get(name) is not None:
                positions[name, message[name]].append(position)
    return [Flag(name=name, value=value, positions=at) for (name, value), at in positions.items()]


def with_flags(messages: Sequence[Message], flags: Sequence[Flag]) -> list[Message]:
    """Return the messages with these flags and no others. Later positions are passed over."""
    stated: dict[int, Message] = defaultdict(dict)
    for flag in flags:
        for position in flag.positions:
            stated[position][flag.name] = flag.value
    return [_flagged(message, stated[position]) for position, message in enumerate(messages)]


def _flagged(message: Message, stated: Message) -> Message:
    if all(message.get(name) == stated.get(name) for name in FLAGS):
        return message
    return {key: value for key, value in message.items() if key not in FLAGS} | stated

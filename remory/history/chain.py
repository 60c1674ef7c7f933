"""The hash chain that identifies a history and each of its beginnings."""

from collections.abc import Iterable
from itertools import accumulate

from remory.hashing import hash_json
from remory.history.messages import Message

EMPTY_CHAIN = "0" * 64


def hash_message(message: Message) -> str:
    # SDKs differ on whether an unset field is null or absent.
    return hash_json({key: value for key, value in message.items() if value is not None})


def hash_chain(messages: Iterable[Message], start: str = EMPTY_CHAIN) -> list[str]:
    """Entry n identifies the first n messages."""
    return list(accumulate(messages, lambda link, message: hash_json([link, hash_message(message)]), initial=start))

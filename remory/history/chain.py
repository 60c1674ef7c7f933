"""The hash chain that identifies a history and each of its beginnings."""

from collections.abc import Iterable
from itertools import accumulate

from remory.hashing import hash_json
from remory.history.messages import ANNOTATIONS, Message

EMPTY_CHAIN = "0" * 64
_PASSING_KEYS = (*ANNOTATIONS, "cache_control")


def hash_message(message: Message) -> str:
    """Leaves out what differs between two sendings of one message: null fields, annotations and cache marks."""
    fields = _lasting(message)
    if isinstance(fields.get("content"), list):
        parts = [_lasting(part) if isinstance(part, dict) else part for part in fields["content"]]
        # A string is made into a list to carry a cache mark.
        is_lone_text = len(parts) == 1 and isinstance(parts[0], dict) and parts[0].keys() == {"type", "text"}
        fields["content"] = parts[0]["text"] if is_lone_text else parts
    return hash_json(fields)


def _lasting(fields: Message) -> Message:
    return {key: value for key, value in fields.items() if value is not None and key not in _PASSING_KEYS}


def hash_chain(messages: Iterable[Message], start: str = EMPTY_CHAIN) -> list[str]:
    """Entry n identifies the first n messages."""
    return list(accumulate(messages, lambda link, message: hash_json([link, hash_message(message)]), initial=start))

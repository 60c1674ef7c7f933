"""The hash chain that identifies a history and each of its prefixes."""

from collections.abc import Iterable

from remory.hashing import hash_json
from remory.history.messages import ANNOTATIONS, Message

EMPTY_CHAIN = "0" * 64
_UNHASHED_KEYS = (*ANNOTATIONS, "cache_control")


def hash_message(message: Message) -> str:
    """Hash a message so that it has the same hash each time a client sends it.

    Null fields, annotations and cache marks may differ between two sendings, and are left out.
    """
    fields = _hashed_fields(message)
    content = fields.get("content")
    if isinstance(content, list):
        parts = [_hashed_fields(part) if isinstance(part, dict) else part for part in content]
        # Clients turn a string into a list of one part so that it can carry a cache mark.
        is_lone_text = (
            len(parts) == 1 and isinstance(parts[0], dict) and parts[0].keys() == {"type", "text"}
        )
        fields["content"] = parts[0]["text"] if is_lone_text else parts
    return hash_json(fields)


def hash_chain(messages: Iterable[Message], start: str = EMPTY_CHAIN) -> list[str]:
    """Return a hash for each prefix: entry n identifies the first n messages after `start`."""
    chain = [start]
    for message in messages:
        chain.append(hash_json([chain[-1], hash_message(message)]))
    return chain


def _hashed_fields(fields: Message) -> Message:
    return {
        key: value
        for key, value in fields.items()
        if value is not None and key not in _UNHASHED_KEYS
    }

"""Refusing what a reader would otherwise lose: turns, calls and results in a form it does not know.

Programs add new bookkeeping all the time, so whatever else is unknown is only counted.
"""

import re
from collections.abc import Collection
from typing import Any

from remory.errors import InvalidInputError
from remory.history.formats.fields import Record, tag

_SPEAKERS = ("user", "human", "assistant", "ai", "model", "bot", "gpt", "gemini", "tool")
_SPEAKER_KEYS = ("role", "speaker", "author", "sender", "from", "type")
_BODY_KEYS = (
    *("content", "text", "message", "parts", "value", "data", "payload"),
    *("arguments", "args", "input", "parameters", "output", "result"),
)
# These match names in lower case and without punctuation: `toolCalls` as well as `tool_calls`.
_CALL_OR_RESULT = re.compile(
    r"(tool|function)(call|use|invocation|request|result|response|output|return)s?\Z"
)
_TURN = re.compile(rf"(({'|'.join(_SPEAKERS)})(message|turn|prompt|input|response)?|message)\Z")
_CALL_ID = re.compile(r"(tool|toolcall|tooluse|call)id\Z")


def check_record(record: Record, kind: str) -> None:
    """Raise `InvalidInputError` if a record of unknown type is a turn, a call or a result."""
    has_body = any(record.get(key) for key in _BODY_KEYS)
    inner = [record[key] for key in _BODY_KEYS if isinstance(record.get(key), dict)]
    name = _plain(kind)
    is_named_as_one = _TURN.match(name) or _CALL_OR_RESULT.search(name)
    if has_body and (is_named_as_one or any(map(_has_speaker, [record, *inner]))):
        what = f"its type {kind!r:.40} is unknown" if kind else "it has no known type"
        raise InvalidInputError(f"{what}, and leaving it out would lose a turn, a call or a result")


def check_block(block: Record) -> None:
    """Raise `InvalidInputError` if a block of unknown type is a call or a result."""
    for name in [tag(block)] if tag(block) else block:
        if _CALL_OR_RESULT.search(_plain(name)):
            raise InvalidInputError(f"it has a call or a result in an unknown form: {name!r:.40}")


def check_fields(message: Any, known_keys: Collection[str]) -> None:
    """Raise `InvalidInputError` if a turn has its calls or results where the reader does not look.

    `known_keys` are the fields in which it does.
    """
    if not _has_speaker(message) or tag(message, "role") == "tool":
        return
    # Beside calls that are read, another such field only repeats them.
    if any(message.get(key) for key in known_keys):
        return
    role = tag(message, "role") or tag(message)
    is_users = role == "user" and not message.get("origin")
    for key, value in message.items():
        name = _plain(key)
        is_unread = _CALL_OR_RESULT.match(name) or (name == "parts" and not message.get("content"))
        if is_unread and value and isinstance(value, list | dict):
            raise InvalidInputError(f"its {key:.40} are in a form that no reader knows")
        if is_users and value and _CALL_ID.match(name):
            raise InvalidInputError(
                f"it is a user's turn with a {key}, so it may be a tool's result"
            )


def _has_speaker(record: Any) -> bool:
    return any(tag(record, key).lower() in _SPEAKERS for key in _SPEAKER_KEYS)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()

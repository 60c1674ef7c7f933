"""OpenAI chat messages: what makes one valid, and the old form of calls."""

from typing import Any

from remory.errors import InvalidInputError
from remory.history.formats.fields import describe, optional, tag
from remory.history.formats.reading import Reading, tool_call
from remory.history.messages import (
    MEDIA_PARTS,
    RESULT_ROLES,
    SIGNED_REASONING,
    SYSTEM_ROLES,
    TEXT_PARTS,
    Message,
)
from remory.history.signatures import is_list_of_details

_ROLES = (*SYSTEM_ROLES, "user", "assistant", *RESULT_ROLES)
_FIELD_TYPES = {
    "name": str,
    "refusal": str,
    "reasoning_content": str,
    "is_error": bool,
    "exit_code": int,
    "origin": str,
}


def check_message(message: Message) -> None:
    """Raise `InvalidInputError` unless this is a valid OpenAI chat message."""
    role = message.get("role")
    if role not in _ROLES:
        raise InvalidInputError(f"its role is {role!r:.40}, not one of {', '.join(_ROLES)}")
    if "content" not in message and role != "assistant":
        raise InvalidInputError("it has no content")
    _check_content(message.get("content"))
    for key, kind in _FIELD_TYPES.items():
        optional(message, key, kind)
    _check_calls(message)
    if not is_list_of_details(message.get(SIGNED_REASONING) or []):
        raise InvalidInputError(f"its {SIGNED_REASONING} is not a list of objects with text fields")


def is_named(function: Any) -> bool:
    """Tell whether a call's or a tool's `function` is an object whose name is text."""
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def with_tool_calls(messages: list[Message], reading: Reading) -> list[Message]:
    """Rewrite `function_call` and the role `function` as `tool_calls` and the role `tool`."""
    rewritten = []
    waiting_id = None
    for message in messages:
        function = message.get("function_call")
        if function and not message.get("tool_calls"):
            waiting_id = reading.make_id()
            call = tool_call(waiting_id, function["name"], function.get("arguments"))
            rest = {key: value for key, value in message.items() if key != "function_call"}
            rewritten.append(rest | {"tool_calls": [call]})
        elif message["role"] != "function":
            rewritten.append(message)
        elif waiting_id:
            rewritten.append(message | {"role": "tool", "tool_call_id": waiting_id})
            waiting_id = None
        else:
            rewritten.append(message | {"role": "user", "origin": "observation"})
    return rewritten


def _check_content(content: Any) -> None:
    if isinstance(content, str | None):
        return
    if not isinstance(content, list):
        raise InvalidInputError(f"its content is {describe(content)}, not text or a list of parts")
    for part in content:
        kind = tag(part)
        if kind not in (*TEXT_PARTS, *MEDIA_PARTS):
            raise InvalidInputError(f"it has a content part of the unknown type {kind!r:.40}")
        if kind in TEXT_PARTS and not isinstance(part.get(kind), str):
            raise InvalidInputError(f"its {kind} part has no {kind}")


def _check_calls(message: Message) -> None:
    calls = message.get("tool_calls") or []
    are_all_named = isinstance(calls, list) and all(
        isinstance(call, dict) and is_named(call.get("function")) for call in calls
    )
    if not are_all_named:
        raise InvalidInputError("each of its tool_calls needs a function.name that is text")
    if message.get("function_call") and not is_named(message["function_call"]):
        raise InvalidInputError("its function_call needs a name that is text")
    call_ids = [call.get("id") for call in calls]
    for call_id in (message.get("tool_call_id"), *call_ids):
        if not isinstance(call_id, str | int | None):
            raise InvalidInputError(f"it has a call id that is {describe(call_id)}, not text")

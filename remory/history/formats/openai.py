"""OpenAI chat messages: what makes one valid, and the old form of calls."""

from typing import Any

from remory.errors import InvalidInputError
from remory.history.formats.fields import Record, describe, optional, tag
from remory.history.formats.reading import Reading, tool_call
from remory.history.messages import MEDIA_PARTS, RESULT_ROLES, SYSTEM_ROLES, TEXT_PARTS, Message

_ROLES = (*SYSTEM_ROLES, "user", "assistant", *RESULT_ROLES)
_FIELDS = {"name": str, "refusal": str, "reasoning_content": str, "is_error": bool, "exit_code": int, "origin": str}


def check_message(message: Message) -> None:
    if message.get("role") not in _ROLES:
        raise InvalidInputError(f"its role is {message.get('role')!r:.40}, not one of {', '.join(_ROLES)}")
    if "content" not in message and message["role"] != "assistant":
        raise InvalidInputError("it has no content")
    _check_content(message.get("content"))
    for key, kind in _FIELDS.items():
        optional(message, key, kind)
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(c, dict) and is_named(c.get("function")) for c in calls):
        raise InvalidInputError("each of its tool_calls needs a function.name that is text")
    if message.get("function_call") and not is_named(message["function_call"]):
        raise InvalidInputError("its function_call needs a name that is text")
    for call_id in (message.get("tool_call_id"), *(call.get("id") for call in calls)):
        if not isinstance(call_id, str | int | None):
            raise InvalidInputError(f"it has a call id that is {describe(call_id)}, not text")


def is_named(function: Any) -> bool:
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def with_tool_calls(messages: list[Message], reading: Reading) -> list[Message]:
    """`function_call` and the role `function`, rewritten as `tool_calls` and the role `tool`."""
    rewritten, waiting = [], None
    for message in messages:
        if (function := message.get("function_call")) and not message.get("tool_calls"):
            waiting = reading.make_id()
            call = tool_call(waiting, function["name"], function.get("arguments"))
            message = {key: message[key] for key in message if key != "function_call"} | {"tool_calls": [call]}
        elif message["role"] == "function":
            answer: Record = {"role": "tool", "tool_call_id": waiting}
            message, waiting = message | (answer if waiting else {"role": "user", "origin": "observation"}), None
        rewritten.append(message)
    return rewritten


def _check_content(content: Any) -> None:
    if not isinstance(content, str | list | None):
        raise InvalidInputError(f"its content is {describe(content)}, not text or a list of parts")
    for part in content if isinstance(content, list) else ():
        kind = tag(part)
        if kind not in (*TEXT_PARTS, *MEDIA_PARTS):
            raise InvalidInputError(f"it has a content part of the unknown type {kind!r:.40}")
        if kind in TEXT_PARTS and not isinstance(part.get(kind), str):
            raise InvalidInputError(f"its {kind} part has no {kind}")

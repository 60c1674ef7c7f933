"""Checking that messages and tools are OpenAI's, before anything is stored."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from remory.errors import InvalidInputError
from remory.history.messages import MEDIA_PARTS, RESULT_ROLES, SYSTEM_ROLES, TEXT_PARTS, Message, Tool

_ROLES = (*SYSTEM_ROLES, "user", "assistant", *RESULT_ROLES)


def check_messages(messages: Iterable[Any]) -> list[Message]:
    """Plain JSON copies of `messages`, which may be dicts or the OpenAI SDK's objects."""
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InvalidInputError(f"messages must be a list of chat messages, got {type(messages).__name__}")
    checked = [_as_json(message, f"message {position}") for position, message in enumerate(messages)]
    if not checked:
        raise InvalidInputError("the history has no messages")
    for position, message in enumerate(checked):
        if problem := _problem_with(message):
            raise InvalidInputError(f"message {position} is not an OpenAI chat message: {problem}")
    return checked


def check_tools(tools: Sequence[Any] | None) -> list[Tool]:
    checked = _as_json([] if tools is None else tools, "tools")
    if not isinstance(checked, list):
        raise InvalidInputError(f"tools must be a list of tool definitions, got {type(tools).__name__}")
    for index, tool in enumerate(checked):
        if not isinstance(tool, dict) or not _is_named(tool.get("function", tool)):
            raise InvalidInputError(f"tool {index} is not an OpenAI tool definition: it has no function.name")
    return checked


def _as_json(value: Any, what: str) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=_dump_model))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{what} cannot be written as JSON: {error}") from error


def _dump_model(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _is_named(function: Any) -> bool:
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _problem_with(message: Any) -> str | None:
    if not isinstance(message, dict):
        return f"it is a {type(message).__name__}, not an object"
    if message.get("role") not in _ROLES:
        return f"its role is {message.get('role')!r:.40}, not one of {', '.join(_ROLES)}"
    content = message.get("content")
    if not isinstance(content, str | list | None):
        return f"its content is a {type(content).__name__}, not text or a list of parts"
    if "content" not in message and message["role"] != "assistant":
        return "it has no content"
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in (*TEXT_PARTS, *MEDIA_PARTS):
            return f"it has a content part of the unknown type {kind!r:.40}"
        if kind in TEXT_PARTS and not isinstance(part.get(kind), str):
            return f"its {kind} part has no {kind}"
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(c, dict) and _is_named(c.get("function")) for c in calls):
        return "each of its tool_calls needs a function.name"
    if message.get("function_call") and not _is_named(message["function_call"]):
        return "its function_call has no name"
    return None

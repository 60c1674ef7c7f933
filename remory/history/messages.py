"""OpenAI chat messages: checking them, and reading their text and calls."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from remory.errors import InvalidInputError

Message = dict[str, Any]
Tool = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function")
_ROLES = (*SYSTEM_ROLES, "user", "assistant", *RESULT_ROLES)
_MOST_GREETINGS = 2
_TEXT_PARTS = ("text", "refusal")
_MEDIA_PARTS = {"image_url": "image", "input_audio": "audio", "video_url": "video", "file": "file"}
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
# Agents without native tool calls hand results back as user turns.
_OBSERVATION = re.compile(r"\s*(<returncode>|<tool_response>|<tool_result>|observation:|execution result of)", re.I)


class Call(NamedTuple):
    id: str | None
    name: str
    arguments: str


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
        if kind not in (*_TEXT_PARTS, *_MEDIA_PARTS):
            return f"it has a content part of the unknown type {kind!r:.40}"
        if kind in _TEXT_PARTS and not isinstance(part.get(kind), str):
            return f"its {kind} part has no {kind}"
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(c, dict) and _is_named(c.get("function")) for c in calls):
        return "each of its tool_calls needs a function.name"
    if message.get("function_call") and not _is_named(message["function_call"]):
        return "its function_call has no name"
    return None


def text_of(message: Message) -> str:
    """The content as one string, with a placeholder for each image or other file."""
    content = message.get("content")
    if not isinstance(content, list):
        return str(content or message.get("refusal") or "")
    return "\n".join(
        part[part["type"]] if part["type"] in _TEXT_PARTS else f"[{_MEDIA_PARTS[part['type']]}]" for part in content
    )


def has_media(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(part["type"] in _MEDIA_PARTS for part in content)


def calls_of(message: Message) -> list[Call]:
    calls = message.get("tool_calls") or []
    if not calls and message.get("function_call"):
        calls = [{"function": message["function_call"]}]
    return [Call(call.get("id"), call["function"]["name"], _arguments_of(call["function"])) for call in calls]


def _arguments_of(function: dict[str, Any]) -> str:
    arguments = function.get("arguments") or "{}"
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def parse_arguments(arguments: str) -> dict[str, Any] | None:
    """None where a model wrote something other than a JSON object."""
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def is_result(message: Message) -> bool:
    return message["role"] in RESULT_ROLES or (message["role"] == "user" and bool(_OBSERVATION.match(text_of(message))))


def is_instruction(message: Message) -> bool:
    return message["role"] in (*SYSTEM_ROLES, "user") and not is_result(message)


def prefix_length(messages: Sequence[Message]) -> int:
    """The system prompt and the first task, with any greeting in between."""
    greetings = 0
    for position, message in enumerate(messages):
        if message["role"] == "user":
            return position + 1
        greetings += message["role"] == "assistant"
        if calls_of(message) or message["role"] in RESULT_ROLES or greetings > _MOST_GREETINGS:
            break
    return next((i for i, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES), len(messages))


def valid_unicode(text: str) -> str:
    """Tokenizers and UTF-8 both refuse half an emoji."""
    return _LONE_SURROGATE.sub("\ufffd", text)


def map_strings(value: Any, change: Callable[[str], str], change_key: Callable[[str], str] = str) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change_key(key): map_strings(item, change, change_key) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change, change_key) for item in value]
    return value

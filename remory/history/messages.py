"""OpenAI chat messages: reading their text and calls, and the annotations that we add to them."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from remory.history.limits import MAX_DEPTH, depth_of

Message = dict[str, Any]
Tool = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function")
ANNOTATIONS = ("is_error", "exit_code", "origin")
"""What other formats know and OpenAI's cannot say. A result may have the first two. A user turn that no user wrote
has an `origin`: `observation`, `summary` (another tool's) or `harness` (text that the agent's program put in)."""
TEXT_PARTS = ("text", "refusal")
MEDIA_PARTS = {"image_url": "image", "input_audio": "audio", "video_url": "video", "file": "file"}
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class Call(NamedTuple):
    id: str | None
    name: str
    arguments: str


def text_of(message: Message) -> str:
    """The content as one string, with a placeholder for each image or other file."""
    content = message.get("content")
    if not isinstance(content, list):
        return str(content or message.get("refusal") or "")
    return "\n".join(
        part[part["type"]] if part["type"] in TEXT_PARTS else f"[{MEDIA_PARTS[part['type']]}]" for part in content
    )


def has_media(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(part["type"] in MEDIA_PARTS for part in content)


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
    return parsed if isinstance(parsed, dict) and depth_of(parsed) <= MAX_DEPTH else None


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


_WRITTEN_FLAG = re.compile(r"\n\[call failed(?: with exit code (-?\d{1,10}))?\]\Z")


def without_annotations(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in ANNOTATIONS}


def flags_as_text(message: Message) -> Message:
    plain, code, content = without_annotations(message), message.get("exit_code"), message.get("content") or ""
    if not code and not message.get("is_error"):
        return plain
    flag = f"\n[call failed with exit code {code}]" if code else "\n[call failed]"
    return plain | {
        "content": content + flag if isinstance(content, str) else [*content, {"type": "text", "text": flag}]
    }


def flags_from_text(message: Message) -> Message:
    """Undoes `flags_as_text`."""
    content = message.get("content")
    if message["role"] == "assistant" or not content:
        return message
    is_text = isinstance(content, str)
    found = _WRITTEN_FLAG.search(content) if is_text else _WRITTEN_FLAG.match(str(content[-1].get("text")))
    if not found:
        return message
    rest = content[: found.start() if is_text else -1]
    return message | {"content": rest} | ({"exit_code": int(found[1])} if found[1] else {"is_error": True})

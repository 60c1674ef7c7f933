"""OpenAI chat messages: reading their text and calls, and the annotations that we add to them."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from remory.history.json_size import has_too_many_values
from remory.history.limits import MAX_DEPTH, depth_of

Message = dict[str, Any]
Tool = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function")
SIGNED_REASONING = "signed_reasoning"
FLAGS = ("is_error", "exit_code", "origin")
ANNOTATIONS = (*FLAGS, SIGNED_REASONING)
"""Fields for what other formats know and OpenAI's cannot say.

A result may have `is_error` and `exit_code`. A user turn that no user wrote has an `origin`:
`observation`, `summary` (another tool's) or `harness` (text that the agent's program put in).
A reply may have `signed_reasoning`, which the module `signatures` describes.
"""
TEXT_PARTS = ("text", "refusal")
MEDIA_PARTS = {"image_url": "image", "input_audio": "audio", "video_url": "video", "file": "file"}

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
# The last line that `flags_as_text` writes.
_WRITTEN_FLAG = re.compile(r"\n\[call failed(?: with exit code (-?\d{1,10}))?\]\Z")


class Call(NamedTuple):
    """A tool call. Its arguments are text, which may not be valid JSON."""

    id: str | None
    name: str
    arguments: str


def text_of(message: Message) -> str:
    """Return the content as one string, with a placeholder for each image or other medium."""
    content = message.get("content")
    if not isinstance(content, list):
        return str(content or message.get("refusal") or "")
    return "\n".join(_text_of_part(part) for part in content)


def has_media(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(part["type"] in MEDIA_PARTS for part in content)


def reasoning_of(message: Message) -> str:
    """Return a reply's reasoning, under either of the names that servers give it."""
    return str(message.get("reasoning_content") or message.get("reasoning") or "")


def calls_of(message: Message) -> list[Call]:
    """Return the calls in `tool_calls`, or else the one in the older `function_call`."""
    calls = message.get("tool_calls") or []
    if not calls and message.get("function_call"):
        calls = [{"function": message["function_call"]}]
    return [
        Call(call.get("id"), call["function"]["name"], arguments_of(call["function"]))
        for call in calls
    ]


def arguments_of(function: dict[str, Any]) -> str:
    """Return a call's arguments as text, whether they were given as text or as an object."""
    arguments = function.get("arguments") or "{}"
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def parse_arguments(arguments: str) -> dict[str, Any] | None:
    """Parse a JSON object. Return None if the text is anything else, or is past a limit."""
    if has_too_many_values(arguments):
        return None
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) and depth_of(parsed) <= MAX_DEPTH else None


def valid_unicode(text: str) -> str:
    """Replace lone surrogates, such as half an emoji, which tokenizers and UTF-8 both refuse."""
    return _LONE_SURROGATE.sub("\ufffd", text)


def map_strings(
    value: Any, change: Callable[[str], str], change_key: Callable[[str], str] = str
) -> Any:
    """Copy a JSON value, with `change` applied to each string and `change_key` to each key."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {
            change_key(key): map_strings(item, change, change_key) for key, item in value.items()
        }
    if isinstance(value, list):
        return [map_strings(item, change, change_key) for item in value]
    return value


def without_annotations(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in ANNOTATIONS}


def flags_as_text(message: Message) -> Message:
    """Drop the annotations. If they say that a call failed, say so in the content's last line."""
    plain = without_annotations(message)
    exit_code = message.get("exit_code")
    if not exit_code and not message.get("is_error"):
        return plain
    flag = f"\n[call failed with exit code {exit_code}]" if exit_code else "\n[call failed]"
    content = message.get("content") or ""
    if isinstance(content, str):
        return plain | {"content": content + flag}
    return plain | {"content": [*content, {"type": "text", "text": flag}]}


def flags_from_text(message: Message) -> Message:
    """Turn the line that `flags_as_text` wrote back into `exit_code` or `is_error`."""
    content = message.get("content")
    if message["role"] == "assistant" or not content:
        return message
    if isinstance(content, str):
        flag = _WRITTEN_FLAG.search(content)
    else:
        flag = _WRITTEN_FLAG.match(str(content[-1].get("text")))
    if not flag:
        return message
    rest = content[: flag.start()] if isinstance(content, str) else content[:-1]
    annotation = {"exit_code": int(flag[1])} if flag[1] else {"is_error": True}
    return message | {"content": rest} | annotation


def _text_of_part(part: dict[str, Any]) -> str:
    kind = part["type"]
    text: str = part[kind] if kind in TEXT_PARTS else f"[{MEDIA_PARTS[kind]}]"
    return text

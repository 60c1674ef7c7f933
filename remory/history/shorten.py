"""Making text and messages smaller. Whatever is left out says so, and says where the original is."""

import json
import re
from collections.abc import Callable
from typing import Any

from remory.history.messages import Message, has_media, map_strings, parse_arguments, text_of, valid_unicode

_DATA_URL = re.compile(r"data:([\w.+-]{1,40}/[\w.+-]{1,80});base64,[A-Za-z0-9+/=]{64,}")


def largest(limit: int, fits: Callable[[int], bool]) -> int | None:
    """The largest size up to `limit` that fits, or None if 0 does not. It doubles first, so trials stay small."""
    if not fits(0):
        return None
    good, bad = 0, limit + 1
    while bad - good > 1:
        trial = min(good * 2 + 1, limit) if bad > limit else (good + bad) // 2
        good, bad = (trial, bad) if fits(trial) else (good, trial)
    return good


def shorten_text(text: str, keep: int, original: str) -> str:
    """Keep the start and the end, where commands and their errors are."""
    note = f" [... {len(text) - keep} characters left out; see {original} ...] "
    if len(text) <= keep + len(note):
        return text
    return text[: keep - keep // 3] + note + text[len(text) - keep // 3 :]


def archived_at(position: int) -> str:
    return f"message {position} of the raw history"


def clean_text(text: str) -> str:
    return _DATA_URL.sub(r"[\1 data]", valid_unicode(text))


def clean_message(message: Message) -> Message:
    """Text only, in valid Unicode. An ordinary message comes back equal to itself."""
    cleaned: Message = map_strings(
        {**message, "content": text_of(message)} if has_media(message) else message, clean_text
    )
    return cleaned


def shorten_message(message: Message, keep: int, position: int) -> Message:
    """Limit each text in the message to about `keep` characters. Ids stay, and arguments stay JSON."""

    def shorten(text: str) -> str:
        return shorten_text(text, keep, archived_at(position))

    def shorten_call(function: dict[str, Any]) -> dict[str, Any]:
        arguments = function.get("arguments")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        if shorten(text) == text:
            return function
        shortened = json.dumps(map_strings(parse_arguments(text), shorten), ensure_ascii=False)
        # Values are shortened one by one where that is enough, so that the argument names survive.
        if shortened == "null" or len(shortened) > 4 * len(shorten(text)):
            shortened = json.dumps({"arguments": shorten(text)}, ensure_ascii=False)
        return {**function, "arguments": valid_unicode(shortened)}

    short = dict(message)
    if (content := shorten(text_of(message))) != text_of(message):
        short["content"] = content
    for key in ("reasoning_content", "reasoning"):
        if isinstance(message.get(key), str):
            short[key] = shorten(message[key])
    if message.get("tool_calls"):
        short["tool_calls"] = [{**call, "function": shorten_call(call["function"])} for call in message["tool_calls"]]
    if message.get("function_call"):
        short["function_call"] = shorten_call(message["function_call"])
    return short

"""Making text and messages smaller. Whatever is left out says so, and says where the original is."""

import json
import re
from collections.abc import Callable
from typing import Any

from remory.history.media import without_base64
from remory.history.messages import (
    MEDIA_PARTS,
    Message,
    has_media,
    map_strings,
    parse_arguments,
    text_of,
    valid_unicode,
)
from remory.history.turns import origin_of

LONGEST_RULE = 200
_RULE = re.compile(
    r"\b(never|always|must|(?<!\bI )(do not|don['\u2019]t)|avoid|from now on|going forward|make sure|remember|no matter"
    r"|under no|not allowed|off.limits|forbidden|only use|stop \w+ing"
    r"|nunca|siempre|sempre|jamais|toujours|niemals|immer)\b"
    r"|(^|[.!,] |please )(use|leave|keep|prefer|stick)\b|不要|禁止|必须|务必|絶対|必ず|ないで",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=\u3002)|\n")


def is_rule(text: str) -> bool:
    return bool(_RULE.search(text))


def rules_in(text: str, most_characters: int) -> list[str]:
    """Its first sentences that read like rules."""
    rules: dict[str, None] = {}
    for sentence in map(str.strip, _SENTENCE_END.split(text)):
        if sentence not in rules and len(sentence) <= min(LONGEST_RULE, most_characters) and is_rule(sentence):
            rules[sentence] = None
            most_characters -= len(sentence)
    return list(rules)


_REASONING_KEYS = ("reasoning_content", "reasoning")


def largest_fitting(limit: int, fits: Callable[[int], bool], likely: int = 0) -> int | None:
    """The largest size up to `limit` that fits, or None if 0 does not. It doubles first, so trials stay small.

    If `likely` fits, no smaller size is tried.
    """
    if 0 < likely <= limit and fits(likely):
        good = likely
    elif fits(0):
        good = 0
    else:
        return None
    bad = limit + 1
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


def shorten_users_text(text: str, keep: int, original: str) -> str:
    """Rules in the part that is left out are quoted at the end."""
    short = shorten_text(text, keep, original)
    if short == text:
        return text
    middle = text[max(0, keep - keep // 3 - LONGEST_RULE) : len(text) - keep // 3 + LONGEST_RULE]
    buried = [rule for rule in rules_in(middle, keep) if rule not in short]
    return min(text, " ".join([short, "[From the part left out:]", *buried]), key=len) if buried else short


def archived_at(position: int) -> str:
    return f"message {position} of the raw history"


def clean_message(message: Message, position: int) -> Message:
    """Text only, in valid Unicode, with arguments that a template can render. Ids and signatures stay."""

    def clean(text: str) -> str:
        return without_base64(valid_unicode(text), archived_at(position))

    def clean_call(function: dict[str, Any]) -> dict[str, Any]:
        given = function.get("arguments") or "{}"
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        parsed = parse_arguments(text)
        cleaned = map_strings({"arguments": text} if parsed is None else parsed, clean, valid_unicode)
        return {**function, "arguments": text if cleaned == parsed else json.dumps(cleaned, ensure_ascii=False)}

    cleaned = _with_texts_changed(message, clean, clean_call)
    if has_media(message):
        cleaned["content"] = "\n".join(
            f"[{MEDIA_PARTS[part['type']]}; see {archived_at(position)}]"
            if part["type"] in MEDIA_PARTS
            else clean(part[part["type"]])
            for part in message["content"]
        )
    elif not isinstance(cleaned.get("content"), str):
        # Many templates join the content to a string, which fails on null or a list.
        cleaned["content"] = text_of(message)
    valid: Message = map_strings(cleaned, valid_unicode, valid_unicode)
    return valid


def shorten_message(message: Message, keep: int, position: int) -> Message:
    """Limit each text in the message to about `keep` characters. Ids stay, and arguments stay JSON."""

    is_users = origin_of([message], 0) == "user"

    def shorten(text: str) -> str:
        return (shorten_users_text if is_users else shorten_text)(text, keep, archived_at(position))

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

    return _with_texts_changed(message, shorten, shorten_call)


def _with_texts_changed(
    message: Message, change: Callable[[str], str], change_call: Callable[[dict[str, Any]], dict[str, Any]]
) -> Message:
    changed = dict(message)
    if (content := change(text_of(message))) != text_of(message):
        changed["content"] = content
    changed |= {key: change(message[key]) for key in _REASONING_KEYS if isinstance(message.get(key), str)}
    if message.get("tool_calls"):
        changed["tool_calls"] = [{**call, "function": change_call(call["function"])} for call in message["tool_calls"]]
    if message.get("function_call"):
        changed["function_call"] = change_call(message["function_call"])
    return changed


def one_line(text: str, limit: int) -> str:
    text = " ".join(without_base64(valid_unicode(text)).split())
    return text if len(text) <= limit else text[:limit] + "..."

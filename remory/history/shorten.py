"""Making text and messages smaller, with a note of what was left out and where the original is."""

import json
import re
from collections.abc import Callable
from typing import Any

from remory.history.media import without_base64
from remory.history.messages import (
    MEDIA_PARTS,
    Message,
    arguments_of,
    has_media,
    map_strings,
    parse_arguments,
    text_of,
    valid_unicode,
)
from remory.history.terminal import as_displayed
from remory.history.turns import origin_of

LONGEST_RULE = 200
_RULE = re.compile(
    # Words that bind the agent from then on. "I don't" is only a statement.
    r"\b(never|always|must|(?<!\bI )(do not|don['\u2019]t)|avoid|from now on|going forward"
    r"|make sure|remember|no matter|under no|not allowed|off.limits|forbidden|only use|stop \w+ing"
    # "Never" and "always" in Spanish, Portuguese, French and German.
    r"|nunca|siempre|sempre|jamais|toujours|niemals|immer)\b"
    # An imperative that opens a clause.
    r"|(^|[.!,] |please )(use|leave|keep|prefer|stick)\b"
    # "Do not" and "must" in Chinese and Japanese.
    r"|不要|禁止|必须|务必|絶対|必ず|ないで",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=\u3002)|\n")
# Doubling from 0 also reaches this size, so starting here finds the same cut and spares ten
# renderings.
_LIKELY_KEPT_CHARACTERS = 1023
_REASONING_KEYS = ("reasoning_content", "reasoning")


def largest_fitting(limit: int, fits: Callable[[int], bool], likely: int = 0) -> int | None:
    """Return the largest size up to `limit` that fits, or None if even 0 does not.

    The search doubles before it bisects, so that its trials stay small. If `likely` fits, no
    smaller size is tried.
    """
    if 0 < likely <= limit and fits(likely):
        good = likely
    elif fits(0):
        good = 0
    else:
        return None
    bad = limit + 1
    while bad - good > 1:
        is_doubling = bad > limit
        trial = min(good * 2 + 1, limit) if is_doubling else (good + bad) // 2
        if fits(trial):
            good = trial
        else:
            bad = trial
    return good


def shorten_text(text: str, keep: int, original: str) -> str:
    """Keep `keep` characters from the start and the end, where commands and their errors are.

    A note that points to `original` replaces the middle, unless that would save nothing.
    """
    note = f" [... {len(text) - keep} characters left out; see {original} ...] "
    if len(text) <= keep + len(note):
        return text
    start, end = _span_left_out(text, keep)
    return text[:start] + note + text[end:]


def shorten_users_text(text: str, keep: int, original: str) -> str:
    """Shorten as `shorten_text` does, and then quote the user's rules that were left out."""
    short = shorten_text(text, keep, original)
    if short == text:
        return text
    start, end = _span_left_out(text, keep)
    middle = text[max(0, start - LONGEST_RULE) : end + LONGEST_RULE]
    lost_rules = [rule for rule in rules_in(middle, keep) if rule not in short]
    if not lost_rules:
        return short
    with_rules = " ".join([short, "[From the part left out:]", *lost_rules])
    return min(text, with_rules, key=len)


def one_line(text: str, limit: int) -> str:
    """Put the text on one line, without base64, and cut it off after `limit` characters."""
    text = " ".join(without_base64(valid_unicode(text)).split())
    return text if len(text) <= limit else text[:limit] + "..."


def is_rule(text: str) -> bool:
    """Tell whether the text reads like a standing instruction, such as "Never push to main"."""
    return bool(_RULE.search(text))


def rules_in(text: str, most_characters: int) -> list[str]:
    """Return the first sentences that read like rules, each once, up to a total length."""
    rules: dict[str, None] = {}
    room = most_characters
    for piece in _SENTENCE_END.split(text):
        sentence = piece.strip()
        if sentence not in rules and len(sentence) <= min(LONGEST_RULE, room) and is_rule(sentence):
            rules[sentence] = None
            room -= len(sentence)
    return list(rules)


def archived_at(position: int) -> str:
    """Return the words that tell the agent where a message's original is."""
    return f"message {position} of the raw history"


def clean_message(message: Message, position: int) -> Message:
    """Return the message as text only, in valid Unicode, with arguments that a template can render.

    A terminal's colours and redrawn lines are dropped. Ids and signatures stay as they are.
    """
    original = archived_at(position)

    is_output = origin_of([message], 0) != "assistant"

    def clean(text: str) -> str:
        if is_output:
            text = as_displayed(text)
        return without_base64(valid_unicode(text), original)

    def clean_part(part: dict[str, Any]) -> str:
        kind = part["type"]
        if kind in MEDIA_PARTS:
            return f"[{MEDIA_PARTS[kind]}; see {original}]"
        return clean(part[kind])

    def clean_call(function: dict[str, Any]) -> dict[str, Any]:
        text = arguments_of(function)
        parsed = parse_arguments(text)
        arguments = {"arguments": text} if parsed is None else parsed
        cleaned = map_strings(arguments, clean, valid_unicode)
        if cleaned != parsed:
            text = json.dumps(cleaned, ensure_ascii=False)
        return {**function, "arguments": text}

    cleaned = _with_texts_changed(message, clean, clean_call)
    if has_media(message):
        cleaned["content"] = "\n".join(clean_part(part) for part in message["content"])
    elif not isinstance(cleaned.get("content"), str):
        # Many templates join the content to a string, which fails on null or a list.
        cleaned["content"] = text_of(message)
    valid: Message = map_strings(cleaned, valid_unicode, valid_unicode)
    return valid


def shorten_message(message: Message, keep: int, position: int) -> Message:
    """Limit each text in the message to about `keep` characters.

    Ids stay as they are, and arguments stay valid JSON.
    """
    is_from_user = origin_of([message], 0) == "user"

    def shorten(text: str) -> str:
        if is_from_user:
            return shorten_users_text(text, keep, archived_at(position))
        return shorten_text(text, keep, archived_at(position))

    def shorten_call(function: dict[str, Any]) -> dict[str, Any]:
        arguments = function.get("arguments")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        short_text = shorten(text)
        if short_text == text:
            return function
        # Values are shortened one by one where that is enough, so that the argument names survive.
        parsed = parse_arguments(text)
        shortened = json.dumps(map_strings(parsed, shorten), ensure_ascii=False)
        if parsed is None or len(shortened) > 4 * len(short_text):
            shortened = json.dumps({"arguments": short_text}, ensure_ascii=False)
        return {**function, "arguments": valid_unicode(shortened)}

    return _with_texts_changed(message, shorten, shorten_call)


def shrink(
    whole: list[Message],
    shortened: Callable[[int], list[Message]],
    fits: Callable[[list[Message]], bool],
) -> list[Message] | None:
    """Return the messages, shortened as little as it takes to fit, or None if they cannot fit.

    `shortened` takes the number of characters to keep of each text.
    """
    if fits(whole):
        return whole
    longest = max((len(str(message)) for message in whole), default=0)
    keep = largest_fitting(
        longest, lambda keep: fits(shortened(keep)), likely=_LIKELY_KEPT_CHARACTERS
    )
    return None if keep is None else shortened(keep)


def _span_left_out(text: str, keep: int) -> tuple[int, int]:
    """Return the span to drop, so that two thirds of what is kept come from the text's start."""
    tail_length = keep // 3
    return keep - tail_length, len(text) - tail_length


def _with_texts_changed(
    message: Message,
    change: Callable[[str], str],
    change_call: Callable[[dict[str, Any]], dict[str, Any]],
) -> Message:
    """Copy a message. `change` gets its content and reasoning, and `change_call` each call."""
    changed = dict(message)
    text = text_of(message)
    changed_text = change(text)
    if changed_text != text:
        changed["content"] = changed_text
    for key in _REASONING_KEYS:
        if isinstance(message.get(key), str):
            changed[key] = change(message[key])
    if message.get("tool_calls"):
        changed["tool_calls"] = [
            {**call, "function": change_call(call["function"])} for call in message["tool_calls"]
        ]
    if message.get("function_call"):
        changed["function_call"] = change_call(message["function_call"])
    return changed

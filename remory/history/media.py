"""Finding images and base64, so that they are never summarised, encoded or indexed."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from remory.history.messages import MEDIA_PARTS, Message, calls_of, text_of

# What an image costs depends on a model that we do not see, but it is far from free.
TOKENS_PER_MEDIA_PART = 1000

# JSON inside a result may escape each slash and line break, so the patterns allow for both.
_DIGIT = "[A-Za-z0-9+/_-]"
_DATA_URL = (
    r"data:(?P<type>[\w.+-]{1,40}\\?/[\w.+-]{1,80})"  # data:image/png
    r"(?:;[\w=.-]{1,40}){0,4}"  # ;charset=utf-8
    r";base64,(?:[\w+/=-]++|\\/)++"
)
# Four or more lines of 60 to 76 digits, as in e-mail and PEM, and a padded last line.
_WRAPPED = rf"(?:{_DIGIT}{{60,76}}+(?:\r?\n|(?:\\r)?\\n)){{4,}}+(?:{_DIGIT}{{0,76}}+={{1,2}})?"
# One run of at least 32 digits, and its padding.
_UNBROKEN = rf"(?={_DIGIT}{{32}})(?:{_DIGIT}++|\\/)++={{0,2}}"
_BASE64 = re.compile(rf"{_DATA_URL}|(?<!{_DIGIT})(?:{_WRAPPED}|{_UNBROKEN})", re.ASCII)
_SHORTEST_DATA_URL = 96
_SHORTEST_BARE = 256
"""Longer than any hash, key or id that an agent may need to repeat."""
_LEAST_UPPER_CASE = 0.25
_LEAST_LOWER_CASE = 0.1


class Base64Span(NamedTuple):
    """Where a text holds base64."""

    start: int
    end: int
    kind: str
    """A media type, or `base64`."""


class Media(NamedTuple):
    """What one message holds besides text."""

    position: int
    kind: str
    parts: int
    base64_characters: int


def find_media(history: Sequence[Message]) -> list[Media]:
    """Describe each message that has media parts, or base64 in its text or its calls."""
    found = []
    for at, message in enumerate(history):
        content = message.get("content")
        parts = content if isinstance(content, list) else []
        kinds = [MEDIA_PARTS[part["type"]] for part in parts if part["type"] in MEDIA_PARTS]
        spans = list(base64_spans(text_of(message)))
        for call in calls_of(message):
            spans += base64_spans(call.arguments)
        if kinds or spans:
            kind = kinds[0] if kinds else spans[0].kind.partition("/")[0]
            num_characters = sum(span.end - span.start for span in spans)
            found.append(Media(at, kind, len(kinds), num_characters))
    return found


def base64_spans(text: str) -> Iterator[Base64Span]:
    """Find the data URLs and the bare base64 that are long enough to be data."""
    for found in _BASE64.finditer(text):
        if found["type"] and len(found[0]) >= _SHORTEST_DATA_URL:
            yield Base64Span(found.start(), found.end(), found["type"].replace("\\", ""))
        elif len(found[0]) >= _SHORTEST_BARE and _looks_like_base64(found[0]):
            yield Base64Span(found.start(), found.end(), "base64")


def without_base64(text: str, original: str = "") -> str:
    """Replace base64 by placeholders. `original` tells their reader where the data can be had."""
    pointer = f"; see {original}" if original else ""
    pieces = []
    copied_to = 0
    for span in base64_spans(text):
        pieces.append(text[copied_to : span.start])
        pieces.append(f"[{span.kind} data{pointer}]")
        copied_to = span.end
    pieces.append(text[copied_to:])
    return "".join(pieces)


def _looks_like_base64(run: str) -> bool:
    """Tell whether a run mixes upper case, lower case and digits.

    Hex digests, DNA, rulers and lists of paths use the same characters, but not all three kinds.
    """
    sample = run[:1024]
    num_upper = sum(map(str.isupper, sample))
    num_lower = sum(map(str.islower, sample))
    return (
        any(map(str.isdigit, sample))
        and num_upper >= _LEAST_UPPER_CASE * len(sample)
        and num_lower >= _LEAST_LOWER_CASE * len(sample)
    )

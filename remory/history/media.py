"""Finding images and base64, so that they are never summarised, encoded or indexed."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from remory.history.messages import MEDIA_PARTS, Message, calls_of, text_of

_DIGIT = "[A-Za-z0-9+/_-]"
# JSON inside a result may escape each slash and line break.
_DATA_URL = r"data:(?P<type>[\w.+-]{1,40}\\?/[\w.+-]{1,80})(?:;[\w=.-]{1,40}){0,4};base64,(?:[\w+/=-]++|\\/)++"
_WRAPPED = rf"(?:{_DIGIT}{{60,76}}+(?:\r?\n|(?:\\r)?\\n)){{4,}}+(?:{_DIGIT}{{0,76}}+={{1,2}})?"
_UNBROKEN = rf"(?:{_DIGIT}++|\\/)++={{0,2}}"
_BASE64 = re.compile(rf"{_DATA_URL}|(?<!{_DIGIT})(?:{_WRAPPED}|(?={_DIGIT}{{32}}){_UNBROKEN})", re.ASCII)
_SHORTEST_DATA_URL = 96
_SHORTEST_BARE = 256
"""Longer than any hash, key or id that an agent may need to repeat."""
_MOST_PLACEHOLDERS = 32
_LEAST_UPPER_CASE = 0.25
_LEAST_LOWER_CASE = 0.1
# What an image costs depends on a model that we do not see, but it is far from free.
TOKENS_PER_MEDIA_PART = 1000


class Base64Span(NamedTuple):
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
    found = []
    for at, message in enumerate(history):
        content = message.get("content")
        types = [part["type"] for part in content] if isinstance(content, list) else []
        parts = [MEDIA_PARTS[each] for each in types if each in MEDIA_PARTS]
        texts = [text_of(message), *(call.arguments for call in calls_of(message))]
        spans = [span for text in texts for span in base64_spans(text)]
        if parts or spans:
            kind = parts[0] if parts else spans[0].kind.partition("/")[0]
            found.append(Media(at, kind, len(parts), sum(span.end - span.start for span in spans)))
    return found


def point_to_media(media: Sequence[Media], fits: Callable[[str], bool]) -> str | None:
    """One line with a placeholder for each, or for the newest that fit."""
    count = min(len(media), _MOST_PLACEHOLDERS)
    while count:
        placeholders = " ".join(f"[{each.kind} #{each.position}]" for each in media[-count:])
        earlier = f" and {len(media) - count} earlier" if count < len(media) else ""
        if fits(line := f"In the raw history: {placeholders}{earlier}"):
            return line
        count //= 2
    return None


def base64_spans(text: str) -> Iterator[Base64Span]:
    for found in _BASE64.finditer(text):
        if found["type"] and len(found[0]) >= _SHORTEST_DATA_URL:
            yield Base64Span(*found.span(), found["type"].replace("\\", ""))
        elif len(found[0]) >= _SHORTEST_BARE and _is_mixed(found[0]):
            yield Base64Span(*found.span(), "base64")


def without_base64(text: str, original: str = "") -> str:
    """`original` says where the data can be had."""
    pieces, done = [], 0
    for span in base64_spans(text):
        pieces += [text[done : span.start], f"[{span.kind} data{original and f'; see {original}'}]"]
        done = span.end
    return "".join([*pieces, text[done:]])


def _is_mixed(run: str) -> bool:
    """Hex digests, DNA, rulers and lists of paths use the same characters, but not all kinds of them."""
    sample = run[:1024]
    upper, lower, digits = (sum(map(kind, sample)) for kind in (str.isupper, str.islower, str.isdigit))
    return digits > 0 and upper >= _LEAST_UPPER_CASE * len(sample) and lower >= _LEAST_LOWER_CASE * len(sample)

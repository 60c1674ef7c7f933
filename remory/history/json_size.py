"""Counting the values of a JSON text without parsing it.

A limit on bytes does not bound what parsing costs: the three bytes of `[],` become a list of 64.
"""

import codecs
import json
from collections.abc import Iterable, Iterator

from remory.errors import InvalidInputError
from remory.history.limits import MAX_VALUES

_SLICE = 1 << 16
"""Characters that are counted at once. It bounds the memory that counting takes."""


def check_values(text: str | bytes, what: str, limit: int = MAX_VALUES) -> None:
    """Refuse a JSON text that holds too many values. Whether it is valid is left to the parser."""
    if has_too_many_values(text, limit):
        raise too_many_values(what, limit)


def too_many_values(what: str, limit: int) -> InvalidInputError:
    return InvalidInputError(f"{what} holds too many JSON values; the limit is {limit:,}")


def has_too_many_values(text: str | bytes, limit: int = MAX_VALUES) -> bool:
    """Count the commas and opening brackets outside strings, and stop at the limit.

    One of them stands before every value but the outermost. An empty list or object counts twice.
    """
    if len(text) <= limit:
        return False
    count = 0
    for markup in _outside_strings(_slices(text)):
        count += markup.count(",") + markup.count("[") + markup.count("{")
        if count > limit:
            return True
    return False


def _slices(text: str | bytes) -> Iterable[str]:
    starts = range(0, len(text), _SLICE)
    if isinstance(text, str):
        return (text[start : start + _SLICE] for start in starts)
    # `json.loads` also reads UTF-16 and UTF-32, where other characters hold the byte of a quote.
    encoding = json.detect_encoding(text)
    encoded = (text[start : start + _SLICE] for start in starts)
    return codecs.iterdecode(encoded, encoding, errors="replace")


def _outside_strings(slices: Iterable[str]) -> Iterator[str]:
    """Yield each slice without its strings, which may begin in one slice and end in another."""
    is_in_string = False
    open_escape = ""
    for text in slices:
        plain = (open_escape + text).replace("\\\\", "").replace('\\"', "")
        open_escape = "\\" if plain.endswith("\\") else ""
        # Every quote that is left opens or closes a string.
        parts = plain.split('"')
        first_outside = 1 if is_in_string else 0
        yield "".join(parts[first_outside::2])
        num_quotes = len(parts) - 1
        if num_quotes % 2:
            is_in_string = not is_in_string

"""Parsing one JSON document, or several one after another, as programs and editors leave them."""

import io
import json
import re
import sys
from typing import Any, NamedTuple

from remory.errors import InvalidInputError
from remory.history.json_size import check_values, too_many_values
from remory.history.limits import too_deep

# A byte order mark turns up mid-file where logs were joined, Ctrl-Z at the end on Windows, and
# NUL after a crash.
_BLANKS = re.compile(r"[\s\ufeff\x1a\x00]*")
# The next two patterns match strings first, so that nothing inside a string is taken for a fault.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
# Comments, the fence around JSON that was pasted from a chat, and blanks that JSON does not know.
_COMMENT = re.compile(rf"({_STRING})|//.*|```.*|/\*[\s\S]*?(?:\*/|\Z)|[\xa0\ufeff]")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
_LINE = re.compile(".+")
# What the parser may be left with when the text stops early: nothing, or the start of a token.
_CUT_TOKEN = re.compile(
    r"(t|tr|tru|f|fa|fal|fals|n|nu|nul"
    r"|[-.]|[eE][-+]?"  # A number's sign, point or exponent.
    r"|\\?u[0-9a-fA-F]{0,4}(\\u?[0-9a-fA-F]{0,4})?)?"  # A Unicode escape, or a pair of them.
)


class Parsed(NamedTuple):
    """The JSON values of a text."""

    values: list[Any]
    lines: list[int]
    """The line on which each value begins."""
    cut_line: int | None
    """The last line's number, if it stops in the middle of a value."""


def parse_values(text: str, most_values: int = sys.maxsize) -> Parsed:
    """Parse every JSON value in the text, or raise `InvalidInputError` with the fault's place.

    Comments, trailing commas and a last line that is cut off are tolerated.
    """
    try:
        return _parse_leniently(text, most_values)
    except InvalidInputError:
        raise
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InvalidInputError(f"{place}: not JSON: {error.msg}") from error
    except RecursionError as error:
        raise too_deep("its JSON") from error
    except ValueError as error:
        raise InvalidInputError(f"not JSON: {error}") from error


def _parse_leniently(text: str, most_values: int) -> Parsed:
    try:
        return _parse(text, most_values)
    except json.JSONDecodeError:
        text = _blanked(_COMMENT, text)
        text = _blanked(_TRAILING_COMMA, text)
        return _parse(text, most_values)


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """Replace each match but a string by spaces, which keeps lines and columns for messages."""
    # `sub` would hold an object for each of what may be millions of matches.
    blanked = io.StringIO()
    copied_to = 0
    for found in pattern.finditer(text):
        if not found[1]:
            blanked.write(text[copied_to : found.start()])
            blanked.write(_LINE.sub(lambda line: " " * len(line[0]), found[0]))
            copied_to = found.end()
    blanked.write(text[copied_to:])
    return blanked.getvalue()


def _parse(text: str, most_values: int) -> Parsed:
    check_values(text, "it", most_values)
    text = text.rstrip(" \t\n\x1a\x00")
    decoder = json.JSONDecoder()
    values: list[Any] = []
    lines: list[int] = []
    start = _skip_blanks(text, 0)
    line = 1 + text.count("\n", 0, start)
    while start < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if values and error.lineno == line and text[start] in "{[" and _stops_early(error):
                return Parsed(values, lines, line)
            if values and error.lineno > line and lines[-1] == line - 1:
                # In JSON Lines the fault is on the record's own line, not on the next one, where
                # the parser met it.
                line_end = text.index("\n", start)
                raise json.JSONDecodeError("the record is not closed", text, line_end) from error
            raise
        values.append(value)
        lines.append(line)
        # Bare values that follow one another have no comma or bracket by which to count them.
        if len(values) > most_values:
            raise too_many_values("it", most_values)
        next_start = _skip_blanks(text, end)
        line += text.count("\n", start, next_start)
        start = next_start
    return Parsed(values, lines, None)


def _skip_blanks(text: str, start: int) -> int:
    blanks = _BLANKS.match(text, start)
    return blanks.end() if blanks else start


def _stops_early(error: json.JSONDecodeError) -> bool:
    """Tell whether the parser failed only because the text ran out."""
    if error.msg.startswith("Unterminated string"):
        return True
    return bool(_CUT_TOKEN.fullmatch(error.doc, error.pos))

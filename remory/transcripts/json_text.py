"""Parsing one JSON document, or several one after another, as programs and editors leave them."""

import json
import re
from typing import Any, NamedTuple

from remory.errors import InvalidInputError
from remory.history.limits import too_deep

# A byte order mark turns up mid-file where logs were joined, Ctrl-Z at the end on Windows, and NUL after a crash.
_BLANKS = re.compile(r"[\s\ufeff\x1a\x00]*")
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
# Comments, the fence around JSON that was pasted from a chat, and blanks that JSON does not know.
_COMMENT = re.compile(rf"({_STRING})|//.*|```.*|/\*[\s\S]*?(?:\*/|\Z)|[\xa0\ufeff]")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
_CUT_TOKEN = re.compile(
    r"(t|tr|tru|f|fa|fal|fals|n|nu|nul|[-.]|[eE][-+]?|\\?u[0-9a-fA-F]{0,4}(\\u?[0-9a-fA-F]{0,4})?)?"
)


class Parsed(NamedTuple):
    values: list[Any]
    lines: list[int]
    """Where each value begins."""
    cut_line: int | None
    """The last line, if it stops in the middle of a value."""


def parse_values(text: str) -> Parsed:
    try:
        try:
            return _parse(text)
        except json.JSONDecodeError:
            return _parse(_LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, text)))
    except json.JSONDecodeError as error:
        raise InvalidInputError(f"line {error.lineno}, column {error.colno}: not JSON: {error.msg}") from error
    except RecursionError as error:
        raise too_deep("its JSON") from error
    except ValueError as error:
        raise InvalidInputError(f"not JSON: {error}") from error


def _blank(found: re.Match[str]) -> str:
    """Strings stay, and the rest keeps its lines and columns for error messages."""
    return found[1] or re.sub(".", " ", found[0])


def _parse(text: str) -> Parsed:
    text = text.rstrip(" \t\n\x1a\x00")
    decoder = json.JSONDecoder()
    values: list[Any] = []
    lines: list[int] = []
    line, counted, end = 1, 0, 0
    while (start := _BLANKS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if values and error.lineno == line and text[start] in "{[" and _stops_early(error):
                return Parsed(values, lines, line)
            if values and error.lineno > line and lines[-1] == line - 1:
                # In JSON Lines the fault is on the record's own line, not on the next where the parser met it.
                raise json.JSONDecodeError("the record is not closed", text, text.index("\n", start)) from error
            raise
        values.append(value)
        lines.append(line)
    return Parsed(values, lines, None)


def _stops_early(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or bool(_CUT_TOKEN.fullmatch(error.doc, error.pos))

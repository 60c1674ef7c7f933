"""Reading a history, or a summary, from a user's file."""

import codecs
import gzip
import json
import sys
import zlib
from pathlib import Path
from typing import Any

from remory.errors import InvalidInputError
from remory.history.checks import check_messages, check_tools
from remory.history.messages import Message, Tool

_EXPECTED = 'a JSON list of OpenAI chat messages, an object with "messages", or one message a line'


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, gzipped or not. `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        return codecs.decode(data, json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InvalidInputError(f"{path}, line {line}: not valid {error.encoding}; save the file as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def read_history(path: Path) -> tuple[list[Message], list[Tool]]:
    values = read_json_values(path)
    try:
        messages, tools = _unwrap(values)
        return check_messages(messages), check_tools(tools)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from error


def read_json_values(path: Path) -> list[Any]:
    text = read_text(path)
    try:
        return _parse(text)
    except json.JSONDecodeError as error:
        raise InvalidInputError(f"{path}, line {error.lineno}, column {error.colno}: not JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path}: {error}") from error


def _parse(text: str) -> list[Any]:
    """Every JSON value in the text, so that one document and JSON Lines are read alike."""
    decoder, values = json.JSONDecoder(), []
    position = _skip_blanks(text, 0)
    while position < len(text):
        value, position = decoder.raw_decode(text, position)
        values.append(value)
        position = _skip_blanks(text, position)
    return values


def _skip_blanks(text: str, position: int) -> int:
    # A byte order mark turns up mid-file where logs were joined, and Ctrl-Z at the end of files from Windows.
    while position < len(text) and (text[position].isspace() or text[position] in "\ufeff\x1a"):
        position += 1
    return position


def _unwrap(values: list[Any]) -> tuple[Any, Any]:
    if not values:
        raise InvalidInputError(f"it is empty; expected {_EXPECTED}")
    first = values[0]
    if isinstance(first, dict) and "role" in first:
        return values, None
    if not isinstance(first, list) and not (isinstance(first, dict) and "messages" in first):
        raise InvalidInputError(f"its format is not recognised; expected {_EXPECTED}")
    if len(values) > 1:
        raise InvalidInputError(f"it holds {len(values)} conversations; pass one of them at a time")
    if isinstance(first, list):
        return first, None
    if first.get("system"):
        raise InvalidInputError(f'its top-level "system" prompt would be lost; expected {_EXPECTED}')
    return first["messages"], first.get("tools") or first.get("functions")

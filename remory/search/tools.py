"""The archive as two tools that a model can call."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from remory.errors import InvalidInputError
from remory.history.messages import Tool, parse_arguments, valid_unicode
from remory.search.archive import READ_TOOL, SEARCH_TOOL, Archive
from remory.search.hits import Hit, render_hits

Search = Callable[[Archive, object, int], list[Hit]]

SMALLEST_BUDGET = 300
_FRAME_TOKENS = 100
"""Kept back for the lines that say what a reply holds and how to go on."""


def archive_tools() -> list[Tool]:
    """OpenAI tool definitions with which a model searches and reads its raw history. `Client.call_tool` runs them."""
    query = {"type": "string", "description": "An id, path or error string, or a few keywords. Not a pattern."}
    position = {"type": "integer", "description": "The N of 'message N'."}
    offset = {"type": "integer", "description": "The character to start at. Default 0."}
    return [
        _definition(
            SEARCH_TOOL,
            "Search the raw history: this conversation as it was before it was summarised or shortened. "
            "Returns original passages, exact matches first.",
            {"query": query},
            required="query",
        ),
        _definition(
            READ_TOOL,
            "Read message N of the raw history in its original form. A long one comes in pages.",
            {"position": position, "offset": offset},
            required="position",
        ),
    ]


def run_tool(
    call: Any, find_archive: Callable[[], Archive | None], budget: int, search: Search = Archive.search
) -> str:
    """The reply to a tool call. The model's mistakes are replies too, so that it can correct them."""
    name, arguments = _name_and_arguments(call)
    if name not in (SEARCH_TOOL, READ_TOOL):
        return f"Error: there is no tool {name!a:.60} here, only {SEARCH_TOOL} and {READ_TOOL}."
    example = '{"query": "timed out"}' if name == SEARCH_TOOL else '{"position": 1}'
    if arguments is None:
        return f"Error: the arguments must be a JSON object, such as {example}."
    archive = find_archive()
    if archive is None:
        return "Nothing has been archived yet, so the conversation that you see is complete."
    try:
        if name == SEARCH_TOOL:
            return _search(archive, arguments, budget - _FRAME_TOKENS, search)
        return _read(archive, arguments, budget - _FRAME_TOKENS)
    except InvalidInputError as error:
        return valid_unicode(f"Error: {error}. Arguments look like {example}.")


def _search(archive: Archive, arguments: Mapping[str, Any], budget: int, search: Search) -> str:
    query = arguments.get("query")
    # Models write an order's number as a number.
    hits = search(archive, str(query) if type(query) is int else query, budget)
    if not hits:
        return f"No match in the raw history's {len(archive)} messages. Try other words, or a part of the text."
    opening = "" if hits[0].exact else "No exact match. "
    return f"{opening}Read on with {READ_TOOL}.\n\n{render_hits(hits)}"


def _read(archive: Archive, arguments: Mapping[str, Any], budget: int) -> str:
    position, offset = _as_number(arguments.get("position")), _as_number(arguments.get("offset") or 0)
    text, next_offset = archive.page(position, offset, budget)
    ending = "end of message" if next_offset is None else f"more: read position {position} with offset {next_offset}"
    return f"[message {position}, {archive.read(position)['role']}, offset {offset}]\n{text}\n[{ending}]"


def _definition(name: str, description: str, properties: dict[str, Any], required: str) -> Tool:
    parameters = {"type": "object", "properties": properties, "required": [required]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _name_and_arguments(call: Any) -> tuple[str, Mapping[str, Any] | None]:
    def field(holder: Any, name: str) -> Any:
        return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)

    function = field(call, "function") or call
    name, arguments = field(function, "name"), field(function, "arguments") or {}
    if not isinstance(name, str):
        raise InvalidInputError(
            f"call must be one of a message's tool_calls, but this {type(call).__name__} has no function.name"
        )
    if isinstance(arguments, str):
        return name, parse_arguments(arguments)
    return name, arguments if isinstance(arguments, Mapping) else None


def _as_number(value: object) -> object:
    """Models also write 12 as "12" and as 12.0."""
    is_whole = isinstance(value, str | float) and re.fullmatch(r"\s*[0-9]{1,15}(\.0)?\s*", str(value))
    return int(float(str(value))) if is_whole else value

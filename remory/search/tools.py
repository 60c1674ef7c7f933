"""The archive as two tools that a model can call."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from remory.errors import InvalidInputError
from remory.history.messages import Tool, parse_arguments, valid_unicode
from remory.search.archive import READ_TOOL, SEARCH_TOOL, Archive
from remory.search.hits import Hit, render_hits

SMALLEST_BUDGET = 300
_FRAME_TOKENS = 100
"""Kept back for the lines that say what a reply holds and how to go on."""
_WHOLE_NUMBER = re.compile(r"\s*[0-9]{1,15}(\.0)?\s*")

MISTAKE = "Error: "
"""Opens a reply that explains a mistake of the model's, and no other."""
DESCRIPTIONS = {
    SEARCH_TOOL: (
        "Search the raw history: this conversation as it was before it was summarised or "
        "shortened. Returns original passages, exact matches first."
    ),
    READ_TOOL: "Read message N of the raw history in its original form. A long one comes in pages.",
}
ARGUMENTS = {
    "query": "An id, path or error string, or a few keywords. Not a pattern.",
    "position": "The N of 'message N'.",
    "offset": "The character to start at. Default 0.",
}

Search = Callable[[Archive, object, int], list[Hit]]
"""Takes an archive, a query and a budget."""


def archive_tools() -> list[Tool]:
    """Return OpenAI tool definitions with which a model searches and reads its raw history.

    `Client.call_tool` runs the calls.
    """
    return [
        _definition(SEARCH_TOOL, {"query": "string"}, required="query"),
        _definition(READ_TOOL, {"position": "integer", "offset": "integer"}, required="position"),
    ]


def run_tool(
    call: Any,
    find_archive: Callable[[], Archive | None],
    budget: int,
    search: Search = Archive.search,
) -> str:
    """Run a tool call and return the reply.

    The model's mistakes are replies too, and are not raised, so that it can correct them.
    """
    name, arguments = _name_and_arguments(call)
    if name not in (SEARCH_TOOL, READ_TOOL):
        return f"{MISTAKE}there is no tool {name!a:.60} here, only {SEARCH_TOOL} and {READ_TOOL}."
    example = '{"query": "timed out"}' if name == SEARCH_TOOL else '{"position": 1}'
    if arguments is None:
        return f"{MISTAKE}the arguments must be a JSON object, such as {example}."
    archive = find_archive()
    if archive is None:
        return "Nothing has been archived yet, so the conversation that you see is complete."
    try:
        if name == SEARCH_TOOL:
            return _search(archive, arguments, budget - _FRAME_TOKENS, search)
        return _read(archive, arguments, budget - _FRAME_TOKENS)
    except InvalidInputError as error:
        return valid_unicode(f"{MISTAKE}{error}. Arguments look like {example}.")


def _definition(name: str, types: dict[str, str], required: str) -> Tool:
    properties = {
        argument: {"type": kind, "description": ARGUMENTS[argument]}
        for argument, kind in types.items()
    }
    parameters = {"type": "object", "properties": properties, "required": [required]}
    function = {"name": name, "description": DESCRIPTIONS[name], "parameters": parameters}
    return {"type": "function", "function": function}


def _search(archive: Archive, arguments: Mapping[str, Any], budget: int, search: Search) -> str:
    query = arguments.get("query")
    if type(query) is int:
        # Models write an order's number as a number.
        query = str(query)
    hits = search(archive, query, budget)
    if not hits:
        return (
            f"No match in the raw history's {len(archive)} messages. "
            "Try other words, or a part of the text."
        )
    opening = "" if hits[0].exact else "No exact match. "
    return f"{opening}Read on with {READ_TOOL}.\n\n{render_hits(hits)}"


def _read(archive: Archive, arguments: Mapping[str, Any], budget: int) -> str:
    position = _as_number(arguments.get("position"))
    offset = _as_number(arguments.get("offset") or 0)
    text, next_offset = archive.page(position, offset, budget)
    role = archive.read(position)["role"]
    if next_offset is None:
        ending = "end of message"
    else:
        ending = f"more: read position {position} with offset {next_offset}"
    return f"[message {position}, {role}, offset {offset}]\n{text}\n[{ending}]"


def _name_and_arguments(call: Any) -> tuple[str, Mapping[str, Any] | None]:
    """Read a call, be it a dict or an SDK's object. Arguments that are no object become None."""
    function = _field(call, "function") or call
    name = _field(function, "name")
    if not isinstance(name, str):
        raise InvalidInputError(
            "call must be one of a message's tool_calls, "
            f"but this {type(call).__name__} has no function.name"
        )
    arguments = _field(function, "arguments") or {}
    if isinstance(arguments, str):
        return name, parse_arguments(arguments)
    if isinstance(arguments, Mapping):
        return name, arguments
    return name, None


def _field(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def _as_number(value: object) -> object:
    """Turn "12" and 12.0 into 12, since models write all three. Any other value stays as it is."""
    if isinstance(value, str | float) and _WHOLE_NUMBER.fullmatch(str(value)):
        return int(float(value))
    return value

"""Recognising a reply in which the model goes on with the agent's work by calling a tool."""

import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any

_LONGEST_LEAD_IN = 300
_MOST_OPENINGS = 20

_CALL_WORD = r"(?:tool|function)[_▁ -]?(?:call|use|request|code)s?"
# What follows a marker that is used, and not only mentioned.
_PAYLOAD = r"(?=\s*(?:[{\[<`]|[\w.:-]+[({\[<\n]))"
_MARKED_CALLS = (
    rf"<(?P<tag>(?:\w+[:_])?{_CALL_WORD}|tool|function|invoke)(?:[ =][^<>\n]{{0,200}})?>"
    rf"{_PAYLOAD}.*?(?:</(?P=tag)>|\Z)",
    rf"<[|\uff5c][\w▁\uff5c]{{0,20}}(?:tool|function|python|action)[\w▁]{{0,30}}[|\uff5c]?>{_PAYLOAD}.*",
    rf"\[{_CALL_WORD}\]{_PAYLOAD}.*",
    r"(?:<\|start\|>)?(?:assistant)?(?:<\|channel\|>)?(?:commentary)? ?"
    r"to=(?:functions|browser)\..*",
    rf"```{_CALL_WORD}\n.*?(?:```|\Z)",
    rf"\[{_CALL_WORD}: ?[\w.-]+[(\]][^\n]*",
    r"Action: ?[\w.-]+\s+Action Input:.*",
    # How the summariser is shown the history's calls.
    r"\[calls [\w.-]+\([^\n]*",
)
_MARKED_CALL = re.compile(
    rf"(?:^[ \t]*|(?<=[.:。!])[ \t]*)(?:{'|'.join(_MARKED_CALLS)})",
    re.DOTALL | re.MULTILINE | re.IGNORECASE,
)
# A summary may quote these too, so they count only if nothing else is said.
_PLAIN_CALLS = (
    r"```(?:\w*bash\w*|sh|shell|console|python|py)\n.*?(?:```|\Z)",
    r"<(?P<tag>(?:apply|ask|attempt|browser|create|edit|execute|get|list|read|replace|run|search"
    r"|str|use|write)_\w+|bash|shell|execute|command)\b.*?(?:</(?P=tag)>|\Z)",
    r"(?:(?:Action|Call|Calling|Tool|Tool call|Function call): ?)?\[?[A-Za-z_][\w.]*+"
    # Words after the first closing bracket make a sentence about a function.
    r"""(?![^\n"')]*\) \w)"""
    r"(?:\([^\n]*\)|\(\n.*?(?:^\)|\Z)| ?\{[^\n]*\})\]?;?[ \t]*$",
)
_PLAIN_CALL = re.compile(rf"^[ \t]*(?:{'|'.join(_PLAIN_CALLS)})", re.DOTALL | re.MULTILINE)
_ANNOUNCEMENT = re.compile(
    r"thought:|(?:(?:ok(?:ay)?|now|next|first),? )*(?:let me|let's|i'll|i will|i need to)\b",
    re.IGNORECASE,
)
_JSON_OPENING = re.compile(r"^[ \t]*(?:```\w*\s*)?(?=[{\[])", re.MULTILINE)
_NAME_KEYS = {"name", "tool", "tool_name", "toolName", "function", "action", "recipient_name"}
_ARGUMENT_KEYS = {
    "arguments",
    "args",
    "parameters",
    "params",
    "input",
    "tool_input",
    "action_input",
    "command",
}
_WRAPPER_KEYS = {
    "tool_calls",
    "tool_call",
    "tool_uses",
    "function",
    "function_call",
    "functionCall",
    "toolUse",
    "content",
}


def is_tool_call(text: str) -> bool:
    """Tell whether the text is one or more calls, with at most a few words around them."""
    prose = _without_json_calls(_MARKED_CALL.sub("", text))
    if prose != text and len(prose.strip()) <= _LONGEST_LEAD_IN:
        return True
    prose = _PLAIN_CALL.sub("", text).strip()
    if prose == text:
        return False
    return not prose or (len(prose) <= _LONGEST_LEAD_IN and bool(_ANNOUNCEMENT.match(prose)))


def without_last_calls(text: str) -> str:
    """Drop the calls with which a model went back to work after its summary."""
    end = len(text)
    for call in reversed(list(_MARKED_CALL.finditer(text))):
        if text[call.end() : end].strip():
            break
        end = call.start()
    return text[:end].rstrip()


def _without_json_calls(text: str) -> str:
    kept = []
    done = 0
    for opening in islice(_JSON_OPENING.finditer(text), _MOST_OPENINGS):
        if opening.start() < done:
            continue
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder(strict=False).raw_decode(text, opening.end())
            # A summary in JSON is passed over whole, since it may list the calls that were made.
            kept.append(text[done : opening.start() if _is_json_call(value) else end])
            done = end
    return "".join([*kept, text[done:]])


def _is_json_call(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(_is_json_call(item) for item in value)
    if not isinstance(value, dict):
        return False
    if value.keys() & _NAME_KEYS and value.keys() & _ARGUMENT_KEYS:
        return True
    is_wrapper = value.keys() <= _WRAPPER_KEYS | {"role", "type", "id", "index"}
    return is_wrapper and any(_is_json_call(value.get(key)) for key in _WRAPPER_KEYS)

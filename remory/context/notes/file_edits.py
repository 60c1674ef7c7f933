"""What a call to a file tool puts into its file: a whole text, or some passages for others."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from remory.context.notes.step import Step
from remory.ledger.actions import words_of

OLD_TEXT_KEYS = ("old_string", "old_str", "oldText", "oldString", "old_text")
_NEW_TEXT_KEYS = ("new_string", "new_str", "newText", "newString", "new_text")
_CONTENT_KEYS = ("content", "file_text", "contents")
_OPERATION_KEYS = ("command", "operation", "action")
_WHOLE_OPERATIONS = {"create", "overwrite", "rewrite"}
# With one of these words in a call's operation, or in an argument's name, the text is only a part.
_PARTIAL_OPERATIONS = {"append", "prepend", "insert", "edit", "patch", "replace"}
_PLACES = {
    *("append", "prepend", "insert", "start", "end", "range", "offset", "position", "anchor"),
    *("after", "before", "old", "search", "pattern", "cell"),
}
_LINE_KEYS = ("line", "lines", "line_number", "lineNumber")
_APPENDING_MODE = re.compile(r"a[bt+]*|(?:append|prepend|insert)\w*")
# Claude Code and Gemini CLI let the user alter a change before accepting it.
_ALTERED_BY_THE_USER = re.compile(r"user modified (?:your proposed changes|the `\w+`)", re.I)


class Replacement(NamedTuple):
    old: str
    new: str
    is_everywhere: bool


def is_written_as_asked(step: Step) -> bool:
    """Tell whether a file tool has done just what the call's arguments say."""
    is_done = step.status == "done" and step.action.kind == "write"
    return is_done and not _ALTERED_BY_THE_USER.search(step.output)


def whole_content(step: Step) -> str | None:
    """Return the text with which a call replaces all of a file, if it does that."""
    if _writes_a_part(step):
        return None
    contents = (step.arguments.get(key) for key in _CONTENT_KEYS)
    return next((each for each in contents if isinstance(each, str)), None)


def replacements(step: Step) -> Iterator[Replacement]:
    listed = step.arguments.get("edits")
    for edit in listed if isinstance(listed, list) else [step.arguments]:
        if not isinstance(edit, dict):
            continue
        is_everywhere = edit.get("replace_all") is True or edit.get("replaceAll") is True
        for old_key, new_key in zip(OLD_TEXT_KEYS, _NEW_TEXT_KEYS, strict=True):
            old = edit.get(old_key)
            new = edit.get(new_key)
            if old and isinstance(old, str) and isinstance(new, str):
                yield Replacement(old, new, is_everywhere)


def _writes_a_part(step: Step) -> bool:
    # Line 0 is a place too, so only these two values mean that an argument is not set.
    given = {
        key: value
        for key, value in step.arguments.items()
        if value is not None and value is not False
    }
    operations = (str(given[key]) for key in _OPERATION_KEYS if key in given)
    operation = next(operations, step.exchange.call.name)
    mode = str(given.get("mode")).lower()
    words = words_of(operation)
    if _APPENDING_MODE.fullmatch(mode) or given.get("append") is True or "append" in words:
        return True
    # Models fill in the arguments of a tool's other operations too, with blanks.
    if mode in _WHOLE_OPERATIONS or _creates_a_file(words):
        return False
    if _PARTIAL_OPERATIONS.intersection(words):
        return True
    return any(key in _LINE_KEYS or _PLACES.intersection(words_of(key)) for key in given)


def _creates_a_file(operation: list[str]) -> bool:
    """Tell `create` and `create_or_replace_file` from `create_cell`."""
    names_a_file = len(operation) == 1 or "file" in operation[-1:]
    return names_a_file and not _WHOLE_OPERATIONS.isdisjoint(operation)

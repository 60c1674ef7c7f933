"""What a call does and to what, as far as its name and arguments tell."""

import json
import re
import shlex
from typing import Any, Literal, NamedTuple

from remory.history.messages import Call, parse_arguments

Kind = Literal["command", "code", "read", "write", "url", "lookup", "action"]

_COMMAND_KEYS = ("command", "cmd", "commands", "keystrokes", "script", "code")
_PATH_KEYS = ("path", "file_path", "filePath", "filepath", "filename", "file_name", "file", "notebook_path")
_URL_KEYS = ("url", "uri", "link", "href")
_FOLDER_KEYS = ("workdir", "cwd", "working_directory", "directory")
_QUERY_KEYS = ("pattern", "query", "regex", "search_term")
_SHELL_WORDS = {"bash", "shell", "sh", "terminal", "exec", "execute", "run", "cmd"}
_CODE_WORDS = {"python", "ipython", "interpreter", "sql", "javascript", "code"}
_READ_WORDS = {"read", "view", "open", "cat", "ls", "list", "get", "load", "show", "head", "tail"}
_WRITE_WORDS = {
    *("write", "edit", "create", "replace", "insert", "patch", "append", "save", "update", "modify", "undo"),
    *("delete", "remove", "move", "rename", "mkdir"),
}
_LOOKUP_WORDS = {
    *_READ_WORDS,
    *("search", "find", "grep", "glob", "check", "lookup", "look", "query", "fetch", "retrieve", "describe", "status"),
    *("think", "calculate", "can", "is", "has", "count", "test", "info", "details", "output", "wait", "ask", "scroll"),
    *("browse", "browser", "surfer", "screenshot"),
}
_ACTION_WORDS = {*_WRITE_WORDS, "send", "post", "book", "cancel", "pay", "refund", "submit", "publish", "set", "add"}
_AGENTS_OWN_NOTES = re.compile(r"todo ?\w*|\w+ todos?|update plan|\w+ plan mode|task tracker|finish")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_STRING_ARGUMENT = re.compile(r'"(\w{1,40})"\s*:\s*("(?:[^"\\]|\\.)*+")')
_PATCHED_FILE = re.compile(r"^\*\*\* (?:Add|Update|Delete) File: (.+)", re.MULTILINE)


class Action(NamedTuple):
    kind: Kind
    """`lookup` and `action` are calls to other tools, which change nothing or may change something."""
    target: str
    """The exact command, code, path or URL; otherwise the tool's name with its arguments."""
    folder: str = ""
    """Where a command ran, if the call says."""


def actions_of(call: Call) -> list[Action]:
    """One for each file of a patch, and otherwise just one."""
    parsed = parse_arguments(call.arguments)
    arguments = _complete_strings(call.arguments) if parsed is None else parsed
    words = [word.lower() for word in _WORD.findall(call.name)]
    path, url, command = _first(arguments, _PATH_KEYS), _first(arguments, _URL_KEYS), _command(arguments)
    patch = command or _first(arguments, ("input", "patch", "arguments")) or call.arguments
    if "patch" in words or patch.startswith("apply_patch"):
        files = _PATCHED_FILE.findall(patch)
        if files:
            return [Action("write", file.strip()) for file in files]
    if path and not _first(arguments, _QUERY_KEYS if _WRITE_WORDS.isdisjoint(words) else ()):
        # An editor tool names its operation in `command`.
        verbs = command.split("_") if command and command.isidentifier() else words
        if not _WRITE_WORDS.isdisjoint(verbs):
            return [Action("write", path)]
        if not _READ_WORDS.isdisjoint(verbs):
            return [Action("read", path)]
    if not (_SHELL_WORDS | _CODE_WORDS).isdisjoint(words):
        command = command or (call.arguments.strip() if parsed is None else None)
    elif not arguments.keys() & {"command", "cmd"} or (path and command and command.isidentifier()):
        command = None
    if command:
        kind: Kind = "command" if _CODE_WORDS.isdisjoint(words) else "code"
        return [Action(kind, command, _first(arguments, _FOLDER_KEYS) or "")]
    sends = str(arguments.get("method", "GET")).upper() not in ("GET", "HEAD") or not _ACTION_WORDS.isdisjoint(words)
    if url and not sends:
        return [Action("url", url)]
    written = call.arguments if parsed is None else json.dumps(parsed, ensure_ascii=False, sort_keys=True)
    target = call.name if written == "{}" else f"{call.name} {written}"
    return [Action("action" if url or _may_change_things(words) else "lookup", target)]


def _may_change_things(words: list[str]) -> bool:
    """An unknown verb counts, since repeating a payment is worse than a needless line in the ledger."""
    if _AGENTS_OWN_NOTES.fullmatch(" ".join(words)):
        return False
    verb = next((word for word in words if word in _LOOKUP_WORDS or word in _ACTION_WORDS), None)
    return verb not in _LOOKUP_WORDS


def _complete_strings(cut_off: str) -> dict[str, Any]:
    """The arguments that a model had finished before its JSON broke off."""
    found: dict[str, Any] = {}
    for key, literal in _STRING_ARGUMENT.findall(cut_off):
        if key not in found:
            found |= parse_arguments(f'{{"{key}": {literal}}}') or {}
    return found


def _first(arguments: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((value for key in keys if isinstance(value := arguments.get(key), str) and value.strip()), None)


def _command(arguments: dict[str, Any]) -> str | None:
    for key in _COMMAND_KEYS:
        value = arguments.get(key)
        if isinstance(value, str) and value.strip():
            return value.strip()
        if value and isinstance(value, list) and all(isinstance(word, str) for word in value):
            if key == "commands":
                return "\n".join(value)
            if len(value) == 3 and value[1] in ("-c", "-lc") and value[0].endswith("sh"):
                return str(value[2]).strip()
            return " ".join(value) if value[0] == "apply_patch" else shlex.join(value)
    return None

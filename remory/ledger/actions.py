"""What a call does and to what, as far as its name and arguments tell."""

import json
import re
import shlex
from typing import Any, Literal, NamedTuple

from remory.history.messages import Call, parse_arguments

Kind = Literal["command", "code", "read", "write", "url", "lookup", "action"]

_LONGEST_NAME = 256

# The names that tools give to their arguments.
_COMMAND_KEYS = ("command", "cmd", "commands", "keystrokes", "script", "code")
_PATH_KEYS = (
    "path",
    "file_path",
    "filePath",
    "filepath",
    "filename",
    "file_name",
    "file",
    "notebook_path",
)
_URL_KEYS = ("url", "uri", "link", "href")
_FOLDER_KEYS = ("workdir", "cwd", "working_directory", "directory")
_QUERY_KEYS = ("pattern", "query", "regex", "search_term")
_PATCH_KEYS = ("input", "patch", "arguments")
_DRY_RUN_KEYS = ("dryRun", "dry_run")

# The words in tools' names that tell what they do.
_SHELL_WORDS = {"bash", "shell", "sh", "terminal", "exec", "execute", "run", "cmd"}
_CODE_WORDS = {"python", "ipython", "interpreter", "sql", "javascript", "code"}
_READ_WORDS = {"read", "view", "open", "cat", "ls", "list", "get", "load", "show", "head", "tail"}
_WRITE_WORDS = {
    *("write", "edit", "create", "replace", "insert", "patch", "append", "save", "update"),
    *("modify", "undo", "delete", "remove", "move", "rename", "mkdir"),
}
_LOOKUP_WORDS = {
    *_READ_WORDS,
    *("search", "find", "grep", "glob", "check", "lookup", "look", "query", "fetch", "retrieve"),
    *("describe", "status", "think", "calculate", "can", "is", "has", "count", "test", "info"),
    *("details", "output", "wait", "ask", "scroll", "browse", "browser", "surfer", "screenshot"),
}
_ACTION_WORDS = {
    *_WRITE_WORDS,
    *("send", "post", "book", "cancel", "pay", "refund", "submit", "publish", "set", "add"),
}
# These are matched against a name's words, with spaces between them.
_AGENTS_OWN_NOTES = re.compile(
    r"(?:\w+ )*(?:todo\w*(?: \w+)?|update plan|plan mode|task tracker)|task (?:create|update)"
    r"|finish|attempt completion|(?:(?:load|use|activate|invoke|read|get|run) )?skills?"
)
_QUESTION = re.compile(
    r"(?>(?:\w++ )*?"
    r"(?:ask (?:user|human|followup|question|clarif)|(?:request|get) (?:user|human) input))"
    r"[\w ]*|ask|question|human|clarify|prompt user"
)
_DELEGATION = re.compile(r"task|assistant|(?:\w+ )?(?:sub ?)?agent|delegate[\w ]*")
_EDIT_OF_OPEN_FILE = re.compile(r"edit|insert|str replace|multi edit")

# One word of a name in snake_case or CamelCase.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# "key": "value" in JSON. The second group keeps the value's quotes.
_STRING_ARGUMENT = re.compile(r'"(\w{1,40})"\s*:\s*("(?:[^"\\]|\\.)*+")')
_PATCHED_FILE = re.compile(r"^\*\*\* (?:Add|Update|Delete) File: (.+)", re.MULTILINE)


class Action(NamedTuple):
    """One thing that a call does. Equal actions are attempts at the same thing."""

    kind: Kind
    """Calls to other tools are a `lookup` if they change nothing, and otherwise an `action`."""
    target: str
    """The exact command, code, path or URL; otherwise the tool's name with its arguments."""
    folder: str = ""
    """Where a command ran, if the call says."""

    @property
    def verb(self) -> str:
        """The first word of the tool's own name, if the target holds that name."""
        return self._tool_words.partition(" ")[0]

    @property
    def is_question(self) -> bool:
        """Whether it asks the user, so that its result is the user's words."""
        return bool(_QUESTION.fullmatch(self._tool_words))

    @property
    def is_delegation(self) -> bool:
        """Whether it hands work to another agent, whose report is its result."""
        return bool(_DELEGATION.fullmatch(self._tool_words))

    @property
    def edits_open_file(self) -> bool:
        return bool(_EDIT_OF_OPEN_FILE.fullmatch(self._tool_words))

    @property
    def _tool_words(self) -> str:
        if self.kind not in ("action", "lookup"):
            return ""
        # An MCP tool's name begins with its server's.
        return " ".join(words_of(self.target.partition(" ")[0].rpartition("__")[2]))


def words_of(name: str) -> list[str]:
    """Split a tool's name into lower-case words."""
    return [word.lower() for word in _WORD.findall(name[:_LONGEST_NAME])]


def actions_of(call: Call) -> list[Action]:
    """Return what the call does: one action for each file of a patch, and otherwise just one."""
    parsed = parse_arguments(call.arguments)
    arguments = _complete_strings(call.arguments) if parsed is None else parsed
    words = words_of(call.name)
    command = _command_in(arguments)

    patch = command or _first_text(arguments, _PATCH_KEYS) or call.arguments
    if "patch" in words or patch.startswith("apply_patch"):
        files = _PATCHED_FILE.findall(patch)
        if files:
            return [Action("write", file.strip()) for file in files]

    bare_text = call.arguments.strip() if parsed is None else None
    action = (
        _file_action(words, arguments, command)
        or _command_action(words, arguments, command, bare_text)
        or _url_action(words, arguments)
    )
    is_dry_run = any(arguments.get(key) is True for key in _DRY_RUN_KEYS)
    if action and not (is_dry_run and action.kind == "write"):
        return [action]

    written = call.arguments
    if parsed is not None:
        written = json.dumps(parsed, ensure_ascii=False, sort_keys=True)
    target = call.name if written == "{}" else f"{call.name} {written}"
    # A URL that was not merely visited had something sent to it.
    if not is_dry_run and (_first_text(arguments, _URL_KEYS) or _may_change_things(words)):
        return [Action("action", target)]
    return [Action("lookup", target)]


def _file_action(words: list[str], arguments: dict[str, Any], command: str | None) -> Action | None:
    """Return the call's action if it writes or reads one file. A search in a path is neither."""
    path = _first_text(arguments, _PATH_KEYS)
    is_search = _first_text(arguments, _QUERY_KEYS) and not _WRITE_WORDS.intersection(words)
    if not path or is_search:
        return None
    # An editor tool names its operation in `command`.
    verbs = command.split("_") if command and command.isidentifier() else words
    if _WRITE_WORDS.intersection(verbs):
        return Action("write", path)
    if _READ_WORDS.intersection(verbs):
        return Action("read", path)
    return None


def _command_action(
    words: list[str], arguments: dict[str, Any], command: str | None, bare_text: str | None
) -> Action | None:
    """Return the call's action if it runs a command or code.

    `bare_text` is what the call gave as its arguments, if that was not a JSON object.
    """
    runs_code = _CODE_WORDS.intersection(words)
    if runs_code or _SHELL_WORDS.intersection(words):
        command = command or bare_text
    else:
        has_command_key = "command" in arguments or "cmd" in arguments
        is_editors_verb = command and command.isidentifier() and _first_text(arguments, _PATH_KEYS)
        if not has_command_key or is_editors_verb:
            return None
    if not command:
        return None
    folder = _first_text(arguments, _FOLDER_KEYS) or ""
    return Action("code" if runs_code else "command", command, folder)


def _url_action(words: list[str], arguments: dict[str, Any]) -> Action | None:
    """Return the call's action if it visits a URL and sends nothing to it."""
    url = _first_text(arguments, _URL_KEYS)
    method = str(arguments.get("method", "GET")).upper()
    if url and method in ("GET", "HEAD") and not _ACTION_WORDS.intersection(words):
        return Action("url", url)
    return None


def _may_change_things(words: list[str]) -> bool:
    """Judge a tool by the first known verb in its name.

    A name without one counts, since repeating a payment is worse than a needless ledger line.
    """
    name = " ".join(words)
    if _AGENTS_OWN_NOTES.fullmatch(name) or _QUESTION.fullmatch(name):
        return False
    for word in words:
        if word in _LOOKUP_WORDS:
            return False
        if word in _ACTION_WORDS:
            return True
    return True


def _complete_strings(cut_off: str) -> dict[str, Any]:
    """Return the string arguments that a model had finished before its JSON broke off."""
    found: dict[str, Any] = {}
    for key, literal in _STRING_ARGUMENT.findall(cut_off):
        if key not in found:
            found |= parse_arguments(f'{{"{key}": {literal}}}') or {}
    return found


def _first_text(arguments: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    """Return the first of these arguments that is a string and not blank."""
    for key in keys:
        value = arguments.get(key)
        if isinstance(value, str) and value.strip():
            return value
    return None


def _command_in(arguments: dict[str, Any]) -> str | None:
    """Return the command as one string, whether it was given as one or as a list."""
    for key in _COMMAND_KEYS:
        value = arguments.get(key)
        if isinstance(value, str) and value.strip():
            return value.strip()
        if value and isinstance(value, list) and all(isinstance(word, str) for word in value):
            return "\n".join(value) if key == "commands" else _join_argv(value)
    return None


def _join_argv(argv: list[str]) -> str:
    is_shell_wrapper = len(argv) == 3 and argv[0].endswith("sh") and argv[1] in ("-c", "-lc")
    if is_shell_wrapper:
        return argv[2].strip()
    return " ".join(argv) if argv[0] == "apply_patch" else shlex.join(argv)

"""What a tool's result states outright: an exit code, or an error in its JSON fields."""

import ast
import re
from typing import Any

from remory.history.messages import parse_arguments

_LONGEST_PYTHON_LITERAL = 10_000
_LAST_CHARACTERS = 400
_EXIT_KEYS = ("exit_code", "exitCode", "returncode", "return_code", "exit_status", "rc")
_OUTPUT_KEYS = ("output", "stdout", "stderr", "error")
_FAILED_STATUSES = ("error", "failed", "failure", "declined", "rejected", "denied")

# "Exit code: 1", "[The command completed with exit code 1", "Process exited with code 1".
_STATED_EXIT = (
    r"[\[(]?(?:(?:the )?(?:command|process|script) )?"
    r"(?:(?:finished|completed|failed|exited) with )?"
    r"(?:(?:exit|return)[ _]?(?:code|status)|(?<=exited with )(?:code|status))"
    r"[:= ]{1,3}(-?\d{1,10})"
)
# At the start, the code may follow header lines, and may be in a <returncode> element.
_EXIT_AT_START = re.compile(
    r"(?:(?:Chunk ID|Wall time): .*\n|<exception>.*\n|Error: )*"
    rf"(?:<returncode>(-?\d{{1,10}})</returncode>|{_STATED_EXIT})",
    re.IGNORECASE,
)
# At the end, the words must have a line of their own, or be in brackets.
_EXIT_AT_END = re.compile(
    rf"(?:^|(?=[\[(])){_STATED_EXIT}\.?[\])]?\Z", re.IGNORECASE | re.MULTILINE
)
# Gemini CLI lists more facts after the code, one "Name: value" a line.
_EXIT_BEFORE_FACTS = re.compile(
    r"^Exit Code: (-?\d{1,10})(?:\n[A-Z][\w ]{1,30}: .*){1,4}\Z", re.MULTILINE
)


def fields_of(text: str) -> dict[str, Any]:
    """Parse a JSON object, or a dict as Python prints it. Any other text has no fields."""
    if not text.startswith("{"):
        return {}
    fields = parse_arguments(text)
    if fields is not None:
        return fields
    # Python would warn of backslashes that are misused, so all are taken out.
    literal = text[:_LONGEST_PYTHON_LITERAL].replace("\\'", "").replace("\\", " ")
    try:
        printed = ast.literal_eval(literal)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return {}
    return printed if isinstance(printed, dict) else {}


def unwrapped(text: str) -> str:
    """Return the text of MCP content parts that were passed on as JSON. Other text stays."""
    if not text.startswith("["):
        return text
    parsed = parse_arguments(f'{{"parts": {text}}}') or {}
    parts = parsed.get("parts")
    if not parts or not isinstance(parts, list):
        return text
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        return text
    return "\n".join(str(part.get("text")) for part in parts)


def split_exit_code(text: str, fields: dict[str, Any]) -> tuple[int | None, str]:
    """Return the exit code, if any, and the output without the words that state it.

    `fields` is what `fields_of` gives for the text.
    """
    code = _exit_code_in(fields)
    if code is not None:
        outputs = [str(fields[key]) for key in _OUTPUT_KEYS if fields.get(key)]
        return code, "\n".join(outputs).strip()
    found = _EXIT_AT_START.match(text)
    if found:
        output = text[found.end() :].lstrip("])").strip()
        return int(found[1] or found[2]), output
    code, output = _split_ending(text)
    if code is not None:
        _, output = _split_ending(output)  # OpenHands states the code twice.
    return code, output


def reported_error(fields: dict[str, Any], *, is_lookup: bool) -> str | None:
    """Return the error that a result's fields report, or None if they report none."""
    error = fields.get("error")
    if not error and isinstance(fields.get("errors"), list):
        error = fields["errors"]
    if not error and not _flags_failure(fields, is_lookup):
        inner = fields.get("result")
        if isinstance(inner, dict) and not is_lookup:
            return reported_error(inner, is_lookup=False)
        return None

    if error and isinstance(error, list):
        error = error[0]
    if error and isinstance(error, str):
        return error
    details = error if isinstance(error, dict) else fields
    message = details.get("message") or details.get("detail") or details.get("reason")
    return str(message or details)


def _exit_code_in(fields: dict[str, Any]) -> int | None:
    metadata = fields.get("metadata")
    details = fields | metadata if isinstance(metadata, dict) else fields
    # A field that is merely called `code` is an exit code only beside a process's output.
    has_streams = "stdout" in fields or "stderr" in fields
    keys = (*_EXIT_KEYS, "code") if has_streams else _EXIT_KEYS
    for key in keys:
        code = details.get(key)
        if type(code) is int:
            return code
    return None


def _split_ending(text: str) -> tuple[int | None, str]:
    start = max(0, len(text) - _LAST_CHARACTERS)
    found = _EXIT_AT_END.search(text, start) or _EXIT_BEFORE_FACTS.search(text, start)
    if not found:
        return None, text
    return int(found[1]), text[: found.start()].rstrip()


def _flags_failure(fields: dict[str, Any], is_lookup: bool) -> bool:
    """Tell whether a flag or a status among the fields says that the call failed."""
    if fields.get("success") is False or fields.get("ok") is False:
        return True
    if fields.get("is_error") is True or fields.get("isError") is True:
        return True
    status = fields.get("status_code", fields.get("statusCode", fields.get("status")))
    if type(status) is int:
        return 400 <= status < 600
    # A payment that was looked up may have the status `failed`, though the lookup worked.
    failed_statuses = ("error",) if is_lookup else _FAILED_STATUSES
    return str(status).lower() in failed_statuses

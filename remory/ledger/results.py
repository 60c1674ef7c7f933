"""What a tool's result states outright: an exit code, or an error in its JSON fields."""

import ast
import json
import re
from typing import Any, NamedTuple

from remory.history.messages import parse_arguments
from remory.ledger.wording import ERROR_OPENING

_LONGEST_PYTHON_LITERAL = 10_000
_LAST_CHARACTERS = 400
_EXIT_KEYS = ("exit_code", "exitCode", "returncode", "return_code", "exit_status", "rc")
_OUTPUT_KEYS = ("output", "stdout", "stderr", "error")
_ERROR_KEYS = (
    *("error", "Error", "err", "error_message", "errorMessage", "errmsg", "exception"),
    *("error_code", "errorCode", "errcode", "fehler", "erreur", "错误"),
    *("Err", "error_description", "errorType", "Fault", "fault", "errors", "userErrors"),
)
_FAILED_STATUSES = (
    *("error", "failed", "failure", "fail", "declined", "rejected", "denied", "blocked"),
    *("forbidden", "unauthorized", "timeout", "not_found", "permission_denied"),
    *("deny", "fehler", "erreur"),
)
_STATUS_KEYS = ("status", "state", "outcome", "decision")
_OUTCOME_KEYS = ("success", "ok", "succeeded", "sent", "created", "updated", "deleted", "approved")
# An envelope holds a result under one of these keys, and beside it only keys of the second kind.
_PAYLOAD_KEYS = ("content", "result", "output", "response", "data", "text", "message", "detail")
_ENVELOPE_KEYS = {
    *_PAYLOAD_KEYS,
    *("isError", "is_error", "success", "ok", "type", "jsonrpc", "_meta", "meta", "annotations"),
    *("structuredContent", "structured_content", "tool", "server", "toolName", "tool_name"),
}
_MOST_ENVELOPES = 12
# An MCP result as Python prints its objects.
_PRINTED_MCP = re.compile(r"(?:CallToolResult\(|meta=|\[TextContent\(|content=\[)")
_PRINTED_TEXT = re.compile(r"""\btext=(['"])((?:\\.|(?!\1).)*+)\1""")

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


class Payload(NamedTuple):
    """A result without the envelopes that MCP servers and their clients put around it."""

    text: str
    is_error: bool = False
    """Whether any of the envelopes is marked as an error."""
    is_vouched_for: bool = False
    """Whether the innermost envelope says `success` or `ok`."""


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


def unwrapped(text: str) -> Payload:
    """Take a result out of its envelopes, however they are nested. Other text stays."""
    if _PRINTED_MCP.match(text):
        texts = [found[2] for found in _PRINTED_TEXT.finditer(text)]
        return Payload("\n".join(texts) or text, bool(re.search("is_?[eE]rror=True", text)))
    payload = Payload(text)
    for _ in range(_MOST_ENVELOPES):
        inner = _opened(payload.text)
        if inner is None:
            break
        payload = inner._replace(is_error=inner.is_error or payload.is_error)
    return payload


def _opened(text: str) -> Payload | None:
    """Return what is in the outermost envelope, or None if the text is not one."""
    if text.startswith(("[", '"')):
        return _opened_parts((fields_of(f'{{"parts": {text}}}')).get("parts"))
    fields = fields_of(text)
    keys = fields.keys() - {"id"} if "jsonrpc" in fields else fields.keys()
    filled = [key for key in _PAYLOAD_KEYS if fields.get(key)]
    is_mcp = "isError" in fields and filled == ["content"]
    if len(filled) != 1 or not (is_mcp or keys <= _ENVELOPE_KEYS):
        return None
    inner = fields[filled[0]]
    structured = fields.get("structuredContent")
    has_error_inside = isinstance(structured, dict) and reported_error(structured, is_lookup=True)
    return Payload(
        inner.strip() if isinstance(inner, str) else _as_json(inner),
        is_error=_flags_failure(fields, is_lookup=True) or bool(has_error_inside),
        is_vouched_for=fields.get("success") is True or fields.get("ok") is True,
    )


def _opened_parts(parts: object) -> Payload | None:
    if isinstance(parts, str):
        return Payload(parts.strip())
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        return None
    texts = [str(part.get("text")) for part in parts if part.get("type") == "text"]
    if texts:
        return Payload("\n".join(texts).strip())
    is_lone_result = len(parts) == 1 and "isError" in parts[0]
    return Payload(_as_json(parts[0])) if is_lone_result else None


def _as_json(value: object) -> str:
    # A dict that Python printed may hold values that JSON lacks.
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)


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
    keys = [key for key in _ERROR_KEYS if _is_set(fields.get(key))]
    # What a lookup found may count errors, as a day's statistics do.
    if is_lookup and "errors" in keys and not isinstance(fields["errors"], list):
        keys.remove("errors")
    error = fields[keys[0]] if keys else None
    if not error and not _flags_failure(fields, is_lookup):
        # What a lookup found may be the record of some other error.
        return None if is_lookup else _nested_error(fields)

    if error and isinstance(error, list):
        error = error[0]
    if error and isinstance(error, str):
        return error
    details = error if isinstance(error, dict) else fields
    message = details.get("message") or details.get("detail") or details.get("reason")
    content = unwrapped(_as_json(details["content"])).text if details.get("content") else None
    return str(message or content or details)


def _is_set(error: object) -> bool:
    return bool(error) and str(error).lower() not in ("0", "ok", "none", "null", "false", "success")


def _nested_error(fields: dict[str, Any]) -> str | None:
    """Look into the fields that may hold another result, as an object or as text."""
    for key, value in fields.items():
        is_result = isinstance(value, dict) and ("isError" in value or "userErrors" in value)
        if not value or not (key in (*_PAYLOAD_KEYS, "body", "results") or is_result):
            continue
        for each in value if key == "results" and isinstance(value, list) else [value]:
            payload = unwrapped(each if isinstance(each, str) else _as_json(each))
            # A record's own text, such as a comment that was posted, may say anything.
            is_own_text = isinstance(each, str) and key not in ("result", "output")
            if payload.is_error or (ERROR_OPENING.match(payload.text) and not is_own_text):
                return payload.text
            error = reported_error(fields_of(payload.text), is_lookup=False)
            if error:
                return error
    return None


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
    outcome_keys = ("success", "ok") if is_lookup else _OUTCOME_KEYS
    # In a whole record, `deleted: false` describes the thing and not the call.
    is_record = any(key.lower().endswith("id") for key in map(str, fields))
    flags = [fields.get(key) for key in (("success", "ok") if is_record else outcome_keys)]
    if any(flag is False or flag == "false" for flag in flags):
        return True
    if fields.get("is_error") is True or fields.get("isError") is True:
        return True
    is_refused = fields.get("blocked") is True or fields.get("denied") is True
    if is_refused and not (is_lookup or is_record):
        return True
    status = fields.get("status_code", fields.get("statusCode", fields.get("status")))
    if status is None and "message" in fields:
        status = fields.get("code")
    if type(status) is int:
        return 400 <= status < 600
    # A payment that was looked up may have the status `failed`, though the lookup worked.
    failed_statuses = ("error",) if is_lookup else _FAILED_STATUSES
    status_keys = ("status",) if is_lookup else _STATUS_KEYS
    statuses = [status, *(fields.get(key) for key in status_keys)]
    return any(str(each).lower() in failed_statuses for each in statuses)

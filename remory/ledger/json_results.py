"""Results that are data, and the errors that they report."""

import ast
from typing import Any

from remory.history.messages import parse_arguments

_LONGEST_PYTHON_LITERAL = 10_000
_FAILED_STATUSES = ("error", "failed", "failure", "declined", "rejected", "denied")


def fields_of(text: str) -> dict[str, Any]:
    """A JSON object, or a dict as Python prints it. Empty for any other text."""
    if not text.startswith("{"):
        return {}
    if (fields := parse_arguments(text)) is not None:
        return fields
    try:
        # Without backslashes, whose misuse Python would warn of.
        printed = ast.literal_eval(text[:_LONGEST_PYTHON_LITERAL].replace("\\'", "").replace("\\", " "))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return {}
    return printed if isinstance(printed, dict) else {}


def unwrapped(text: str) -> str:
    """The text of MCP content parts that were passed on as JSON."""
    parts = (parse_arguments(f'{{"parts": {text}}}') or {}).get("parts") if text.startswith("[") else None
    if (
        parts
        and isinstance(parts, list)
        and all(isinstance(part, dict) and part.get("type") == "text" for part in parts)
    ):
        return "\n".join(str(part.get("text")) for part in parts)
    return text


def reported_error(fields: dict[str, Any], *, is_lookup: bool) -> str | None:
    error = fields.get("error") or (fields.get("errors") if isinstance(fields.get("errors"), list) else None)
    status = fields.get("status_code", fields.get("statusCode", fields.get("status")))
    is_flagged = (
        any(fields.get(key) is False for key in ("success", "ok"))
        or any(fields.get(key) is True for key in ("is_error", "isError"))
        or (type(status) is int and 400 <= status < 600)
        # A payment that was looked up may have the status `failed`, though the lookup worked.
        or str(status).lower() in (("error",) if is_lookup else _FAILED_STATUSES)
    )
    if not error and not is_flagged:
        inner = fields.get("result")
        return reported_error(inner, is_lookup=False) if isinstance(inner, dict) and not is_lookup else None
    error = error[0] if error and isinstance(error, list) else error
    detail = error if isinstance(error, dict) else fields
    message = next((detail[key] for key in ("message", "detail", "reason") if detail.get(key)), None)
    return str(error if error and isinstance(error, str) else message or detail)

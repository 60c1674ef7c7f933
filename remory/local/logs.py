"""Finding, in a service's log, why it did not start."""

import json
import re
from contextlib import suppress
from pathlib import Path

_OUR_ERROR = re.compile(r"\b(Config|ModelMismatch|InvalidInput)Error: ")
_ANY_ERROR = re.compile(r"(\w+Error|ERROR|FATAL)\b")
# Triton logs a message as a JSON string: `E1226 13:11:02.1 42 backend_model.cc:692] "..."`.
_TRITON_LINE = re.compile(r'[IWE]\d{4} [^\]]*\] (".*")')
# Its Python backend puts this between an error's message and its frames.
_FRAMES_HEADING = "\n\nAt:\n"


def cause_in(log: Path) -> str:
    """Return the error that stopped a service, without its traceback."""
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines() if line.strip()]
    from_triton = [_triton_message(line) for line in lines]
    messages = [decoded or line for decoded, line in zip(from_triton, lines, strict=True)]

    for message in messages:
        found = _OUR_ERROR.search(message)
        if found:
            return message[found.start() :]
    # Triton's first error says why, and its last only that a model failed. Python's last says why.
    for message in [*from_triton, *reversed(messages)]:
        if _ANY_ERROR.search(message):
            return message
    return messages[-1] if messages else "it wrote nothing"


def _triton_message(line: str) -> str:
    """Return the message of a line of Triton's, or an empty string for any other line."""
    found = _TRITON_LINE.fullmatch(line)
    with suppress(ValueError):
        if found:
            return str(json.loads(found[1])).partition(_FRAMES_HEADING)[0]
    return ""

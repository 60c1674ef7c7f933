"""Finding the exit code in a command's output, however the agent's harness words it."""

import re
from typing import Any

_LAST_CHARACTERS = 400
_STATED_EXIT = (
    r"[\[(]?(?:(?:the )?(?:command|process|script) )?(?:(?:finished|completed|failed|exited) with )?"
    r"(?:(?:exit|return)[ _]?(?:code|status)|(?<=exited with )(?:code|status))[:= ]{1,3}(-?\d{1,10})"
)
_EXIT_AT_START = re.compile(
    rf"(?:(?:Chunk ID|Wall time): .*\n|<exception>.*\n|Error: )*"
    rf"(?:<returncode>(-?\d{{1,10}})</returncode>|{_STATED_EXIT})",
    re.IGNORECASE,
)
_EXIT_AT_END = re.compile(rf"(?:^|(?=[\[(])){_STATED_EXIT}\.?[\])]?\Z", re.IGNORECASE | re.MULTILINE)
# Gemini CLI lists more facts after it.
_EXIT_BEFORE_FACTS = re.compile(r"^Exit Code: (-?\d{1,10})(?:\n[A-Z][\w ]{1,30}: .*){1,4}\Z", re.MULTILINE)
_EXIT_KEYS = ("exit_code", "exitCode", "returncode", "return_code", "exit_status", "rc")


def split_exit_code(text: str, fields: dict[str, Any]) -> tuple[int | None, str]:
    """The code, and the output without the words that state it. `fields` is the text as JSON, if it is that."""
    details = fields | fields["metadata"] if isinstance(fields.get("metadata"), dict) else fields
    keys = (*_EXIT_KEYS, "code") if fields.keys() & {"stdout", "stderr"} else _EXIT_KEYS
    if stated := [details[key] for key in keys if type(details.get(key)) is int]:
        output = (str(fields[key]) for key in ("output", "stdout", "stderr", "error") if fields.get(key))
        return stated[0], "\n".join(output).strip()
    if found := _EXIT_AT_START.match(text):
        return int(found[1] or found[2]), text[found.end() :].lstrip("])").strip()
    code, text = _split_ending(text)
    # OpenHands states it twice.
    return code, text if code is None else _split_ending(text)[1]


def _split_ending(text: str) -> tuple[int | None, str]:
    start = max(0, len(text) - _LAST_CHARACTERS)
    found = _EXIT_AT_END.search(text, start) or _EXIT_BEFORE_FACTS.search(text, start)
    return (int(found[1]), text[: found.start()].rstrip()) if found else (None, text)

"""Whether a call failed, and why, from its result alone: an exit code, an error field or an error's text."""

import ast
import re
from typing import Any, Literal, NamedTuple

from remory.history.messages import Message, flags_from_text, parse_arguments, text_of
from remory.history.shorten import one_line
from remory.ledger.actions import Action
from remory.ledger.shell import Program, programs_in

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


_REASON_CHARACTERS = 200
_SHORT_CHARACTERS = 400
_EXCERPT_CHARACTERS = 60
_SHORT_LINES = 3

_WRAPPING = re.compile(
    r"\A\s*(?:observation ?\d*:|EXECUTION RESULT of \[[^\]]{0,80}\]:|New Terminal Output:)|\x1b\[[0-9;?]{0,20}[A-Za-z]"
    r"|</?(?:tool_response|tool_result|observation|output|output_head|output_tail)>"
    r"|^\((?:Open file|Current directory): .*\)$|^bash-\$ ?$"
    r"|^\[(?:Current working directory|Python interpreter): .*\]$",
    re.IGNORECASE | re.MULTILINE,
)
_INTERRUPTED = re.compile(
    r"\[?(?:Request interrupted|Interrupted by user"
    r"|Tool (?:call|execution) (?:was )?(?:interrupted|cancell?ed|aborted))"
    r"|The user doesn't want to (?:proceed|take)|<tool_use_error>Sibling tool call errored|aborted(?: by user|\Z)"
    r"|(?:The )?user (?:rejected|denied|declined|cancell?ed)\b",
    re.IGNORECASE,
)
_STILL_RUNNING = re.compile(
    r"(?:(?:Chunk ID|Wall time): .*\n)*"
    r"(?:Process running with session ID|Command (?:is )?running in (?:the )?background)"
)
_ABORTED = "Command aborted"
_TIMED_OUT = re.compile(r"The last command <command>|.*Command timed out after \d+ \w+\.?\Z", re.DOTALL)
_FLAGGED = re.compile(r"<tool_use_error>|<error>|Your proposed edit has introduced|No replacement was performed")
_ERROR_OPENING = re.compile(
    r"\W{0,3}(?:[\w.]{0,80}(?:error|exception)(?::|\]|\Z| \d| \(| (?:occurred|while|when|\w+ing\b)(?<!handling))"
    r"|(?:fatal|failed|failure)(?::|\Z| to )|(?:could not|couldn't|unable to|cannot|invalid|unknown tool|timed out)\b"
    r"|an error occurred|permission denied|access denied|no such file|(?:\w+ )?not found|ENOENT|EACCES"
    r"|rate limit|quota exceeded|unauthori[sz]ed|forbidden|错误|失败|エラー|(?:fehler|erreur|erro|ошибка) ?:)",
    re.IGNORECASE,
)
_SUCCESS_OPENING = re.compile(r"(?:success|created|sent|added|updated|posted|saved|ok\b)", re.IGNORECASE)
_ERROR_LINE = re.compile(
    r"^(?:(?:error(?:\[\w+\])?|fatal): |npm (?:ERR!|error) |make(?:\[\d+\])?: \*\*\* ).*", re.MULTILINE
)
_ERROR_PHRASE = re.compile(
    r"(?<!\d )\bfailed(?::| with | to )|: (?:command not found|No such file or directory|Permission denied)"
    r"|\b(?:timed out|connection refused|does not exist)\b|\*\*\* ",
    re.IGNORECASE,
)
_FILE_TROUBLE = re.compile(
    r"no such|not found|not exist|denied|directory|exceeds|too large|invalid|must|ENOENT|EACCES|argument|read|open",
    re.IGNORECASE,
)
_SEARCH_TOOL = re.compile(r"\w*(?:grep|search|glob)", re.IGNORECASE)
_HTTP_ERROR = re.compile(
    r"(?:HTTP(?:/[\d.]+| error| status)?:? |status(?: code)?:? )[45]\d\d\b"
    r"|[45]\d\d:? (?:Not Found|Forbidden|Unauthorized|Bad |Too Many|Internal Server|Service Unav|Gateway|\w+ Error)",
    re.IGNORECASE,
)
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)*+(.*)", re.MULTILINE)
_FAILED_TESTS = re.compile(
    r"^(?:=+ )?(?:\d+ \w+, ){0,6}[1-9]\d* (?:failed|errors?)\b.* in [\d.]+ ?s.*|^FAILED \((?:failures|errors)=.*"
    r"|^(?:\d+ \w+, ){1,6}[1-9]\d* failures?\b.*|^Tests: +[1-9]\d* failed.*|^test result: FAILED.*",
    re.MULTILINE,
)
# From the most telling kind of line to the least.
_REASONS = [
    re.compile(r"^(?:E +|- E\d+ )?[\w.]*(?:Error|Exception)\b(?!\()"),
    re.compile(r"\b(?:error|fatal)\b[:\] ]|\*\*\*|denied|not found|no such|refused|timed? ?out", re.IGNORECASE),
    re.compile(r"fail|error|cannot|could not|invalid", re.IGNORECASE),
]


class Outcome(NamedTuple):
    status: Literal["done", "failed", "interrupted", "running"]
    reason: str = ""
    """For `done`, how the result begins if nothing but its wording says that the call worked."""


def outcome_of(action: Action, result: Message) -> Outcome:
    result = flags_from_text(result)
    text = unwrapped(_WRAPPING.sub("", text_of(result).replace("\r\n", "\n")).strip())
    if _INTERRUPTED.match(text) or text.endswith(_ABORTED):
        return Outcome("interrupted", "interrupted")
    if action.kind != "read" and _STILL_RUNNING.match(text):
        return Outcome("running", "in the background")
    reason = _read_failure(action.target, text, result) if action.kind == "read" else _failure(action, text, result)
    if reason is not None:
        return Outcome("failed", one_line(reason, _REASON_CHARACTERS))
    is_sure = fields_of(text) or result.get("exit_code") == 0 or split_exit_code(text, {})[0] == 0
    return Outcome("done", "" if is_sure else one_line(text[:_SHORT_CHARACTERS], _EXCERPT_CHARACTERS))


def _read_failure(path: str, text: str, result: Message) -> str | None:
    """A file may hold anything, so only the tool's own few words about the file count."""
    if result.get("is_error") is True or _FLAGGED.match(text):
        return _reason_in(text) or "the tool reported an error"
    if not _is_short(text):
        return None
    complaint = reported_error(fields_of(text), is_lookup=True) if path in text or "file" in text.lower() else None
    is_complaint = complaint or _ERROR_OPENING.match(text) or re.match(r"(?:The )?(?:file|path) .*not", text, re.I)
    return complaint or text if is_complaint and _FILE_TROUBLE.search(text) else None


def _failure(action: Action, text: str, result: Message) -> str | None:
    """The surest signs come first. Wording counts only where there is no exit code."""
    programs = programs_in(action.target) if action.kind == "command" else []
    only_reads = bool(programs) and all(program.only_reads for program in programs)
    fields = fields_of(text)
    code, text = split_exit_code(text, fields)
    if type(result.get("exit_code")) is int:
        code = result["exit_code"]
    elif only_reads and result.get("is_error") is False:
        code = 0
    if code == 1 and _only_found_nothing(programs, text):
        return None
    if code:
        return f"{_reason_in(text)} (exit code {code})" if text else f"exit code {code}"
    if _TIMED_OUT.match(text):
        return "timed out"
    if result.get("is_error") is True or _FLAGGED.match(text):
        return _reason_in(text) or "the tool reported an error"
    names = [program.name for program in programs]
    if only_reads and "curl" not in names:
        # As in `cat: notes.md: No such file or directory`.
        is_complaint = _is_short(text) and text.partition(": ")[0] in (*names, "bash", "sh", "fatal")
        return text if code is None and is_complaint else None
    if _HTTP_ERROR.match(text):
        return text.partition("\n")[0]
    ran_code = (programs and not only_reads) or action.kind == "code" or text.startswith("Traceback")
    if ran_code and (found := [*_TRACEBACK.finditer(text)] or [*_FAILED_TESTS.finditer(text)]):
        return _reason_in(found[-1][0])
    # A pipe's exit code is that of its last program.
    if ran_code and (code is None or "|" in action.target) and (line := _ERROR_LINE.search(text)):
        return line[0]
    if fields:
        return reported_error(fields, is_lookup=action.kind in ("lookup", "url"))
    return None if code == 0 else _worded_failure(action, text)


def _only_found_nothing(programs: list[Program], output: str) -> bool:
    """Searches exit with 1 when nothing matches, and comparisons when the files differ."""
    if programs and programs[-1].searches:
        return not _REASONS[1].search(output) and "Traceback" not in output and "FAILED" not in output
    return bool(programs) and programs[-1].compares and all(program.only_reads for program in programs)


def _worded_failure(action: Action, text: str) -> str | None:
    is_short, may_quote = _is_short(text), action.kind in ("lookup", "url")
    if _ERROR_OPENING.match(text) and (is_short or not may_quote):
        return text
    if _SUCCESS_OPENING.match(text):
        return None
    is_list = text.startswith("[") or (may_quote and _SEARCH_TOOL.match(action.target))
    return text if is_short and not is_list and _ERROR_PHRASE.search(text) else None


def _reason_in(output: str) -> str:
    lines = [line.strip()[: 2 * _REASON_CHARACTERS] for line in re.sub(r"</?\w*error>", "", output).splitlines()]
    lines = [line for line in reversed(lines) if line]
    telling = (line for kind in _REASONS for line in lines if kind.search(line))
    return re.sub(r"^E +", "", next(telling, lines[0] if lines else ""))


def _is_short(text: str) -> bool:
    return len(text) <= _SHORT_CHARACTERS and text.count("\n") < _SHORT_LINES

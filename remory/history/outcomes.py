"""Whether a call failed, and why, from its result alone."""

import re
from typing import Any, Literal, NamedTuple

from remory.history.actions import Action
from remory.history.media import without_base64
from remory.history.messages import Message, parse_arguments, text_of, valid_unicode
from remory.history.shell import programs_in

_EDGE_CHARACTERS = 400
_REASON_CHARACTERS = 200
_SHORT_LINES = 3

_WRAPPING = re.compile(
    r"\A\s*(?:observation ?\d*:|EXECUTION RESULT of \[[^\]]{0,80}\]:|New Terminal Output:)|\x1b\[[0-9;?]{0,20}[A-Za-z]"
    r"|</?(?:tool_response|tool_result|observation|output|output_head|output_tail)>"
    r"|^\((?:Open file|Current directory): .*\)$|^bash-\$ ?$"
    r"|^\[(?:Current working directory|Python interpreter): .*\]$",
    re.IGNORECASE | re.MULTILINE,
)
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
_EXIT_KEYS = ("exit_code", "exitCode", "returncode", "return_code", "exit_status")

_INTERRUPTED = re.compile(
    r"\[?(?:Request interrupted|Interrupted by user"
    r"|Tool (?:call|execution) (?:was )?(?:interrupted|cancell?ed|aborted))"
    r"|The user doesn't want to (?:proceed|take)|<tool_use_error>Sibling tool call errored|aborted(?: by user|\Z)",
    re.IGNORECASE,
)
_ABORTED = "Command aborted"
_TIMED_OUT = re.compile(r"The last command <command>|.*Command timed out after \d+ \w+\.?\Z", re.DOTALL)
_FLAGGED = re.compile(r"<tool_use_error>|<error>|Your proposed edit has introduced|No replacement was performed")
_ERROR_OPENING = re.compile(
    r"\W{0,3}(?:[\w.]{0,80}(?:error|exception)(?::|\]|\Z| \d| \(| (?:occurred|while|when|\w+ing\b)(?<!handling))"
    r"|(?:fatal|failed|failure)(?::|\Z| to )|(?:could not|couldn't|unable to|cannot|invalid|unknown tool|timed out)\b"
    r"|an error occurred|permission denied|access denied|no such file|(?:\w+ )?not found|ENOENT|EACCES)",
    re.IGNORECASE,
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
_HTTP_ERROR = re.compile(
    r"(?:HTTP(?:/[\d.]+| error| status)?:? |status(?: code)?:? )[45]\d\d\b"
    r"|[45]\d\d:? (?:Not Found|Forbidden|Unauthorized|Bad |Too Many|Internal Server|Service Unav|Gateway|\w+ Error)",
    re.IGNORECASE,
)
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)*+(.*)", re.MULTILINE)
_FAILED_TESTS = re.compile(
    r"^(?:=+ )?(?:\d+ \w+, )*[1-9]\d* (?:failed|errors?)\b.* in [\d.]+ ?s.*|^FAILED \((?:failures|errors)=.*"
    r"|^(?:\d+ \w+, )+[1-9]\d* failures?\b.*|^Tests: +[1-9]\d* failed.*|^test result: FAILED.*",
    re.MULTILINE,
)
# From the most telling kind of line to the least.
_REASONS = [
    re.compile(r"^(?:E +)?[\w.]*(?:Error|Exception)\b(?!\()"),
    re.compile(r"\b(?:error|fatal)\b[:\] ]|\*\*\*|denied|not found|no such|refused|timed? ?out", re.IGNORECASE),
    re.compile(r"fail|error|cannot|could not|invalid", re.IGNORECASE),
]


class Outcome(NamedTuple):
    status: Literal["done", "failed", "interrupted"]
    reason: str = ""


def outcome_of(action: Action, result: Message) -> Outcome:
    text = _WRAPPING.sub("", text_of(result).replace("\r\n", "\n")).strip()
    if _INTERRUPTED.match(text) or text.endswith(_ABORTED):
        return Outcome("interrupted", "interrupted")
    reason = _read_failure(text, result) if action.kind == "read" else _failure(action, text, result)
    return Outcome("done") if reason is None else Outcome("failed", one_line(reason, _REASON_CHARACTERS))


def one_line(text: str, limit: int) -> str:
    text = " ".join(without_base64(valid_unicode(text)).split())
    return text if len(text) <= limit else text[:limit] + "..."


def _read_failure(text: str, result: Message) -> str | None:
    """A file may hold anything, so only the tool's own few words about the file count."""
    if result.get("is_error") is True or _FLAGGED.match(text):
        return _reason_in(text) or "the tool reported an error"
    if result.get("is_error") is False or not _is_short(text):
        return None
    complaint = _json_failure(parse_arguments(text) or {}, is_lookup=True)
    is_complaint = complaint or _ERROR_OPENING.match(text) or re.match(r"(?:The )?(?:file|path) .*not", text, re.I)
    return complaint or text if is_complaint and _FILE_TROUBLE.search(text) else None


def _failure(action: Action, text: str, result: Message) -> str | None:
    fields = parse_arguments(text) or {} if text.startswith("{") else {}
    code, text = _exit_code(text, fields, result)
    programs = programs_in(action.target) if action.kind == "command" else []
    only_reads = bool(programs) and all(program.only_reads for program in programs)
    if code == 1 and programs:
        last = programs[-1]
        # These exit with 1 to say that nothing matched, or that the files differ.
        if (last.searches and not _REASONS[1].search(text) and not _TRACEBACK.search(text)) or (
            last.compares and only_reads
        ):
            return None
    if code:
        return f"{_reason_in(text)} (exit code {code})".strip() if text else f"exit code {code}"
    if _TIMED_OUT.match(text):
        return "timed out"
    if result.get("is_error") is True or _FLAGGED.match(text):
        return _reason_in(text) or "the tool reported an error"
    uses_http = any(program.name == "curl" for program in programs)
    if _HTTP_ERROR.match(text) and (uses_http or not only_reads):
        return text.partition("\n")[0]
    if only_reads and not uses_http:
        return text if code is None and _is_short(text) and _names_a_program(text, [p.name for p in programs]) else None
    ran_code = (programs and not only_reads) or text.startswith("Traceback")
    if ran_code and (found := [*_TRACEBACK.finditer(text)] or [*_FAILED_TESTS.finditer(text)]):
        return _reason_in(found[-1][0])
    if complaint := _json_failure(fields, is_lookup=action.kind in ("lookup", "url")):
        return complaint
    if code == 0 or result.get("is_error") is False or fields:
        return None
    is_short, may_quote = _is_short(text), action.kind in ("lookup", "url")
    if _ERROR_OPENING.match(text) and (is_short or not may_quote):
        return text if is_short else text[: _REASON_CHARACTERS + 1]
    is_search = may_quote and re.match(r"(?i)\w*(grep|search|glob)", action.target)
    return text if is_short and not is_search and text[:1] != "[" and _ERROR_PHRASE.search(text) else None


def _exit_code(text: str, fields: dict[str, Any], result: Message) -> tuple[int | None, str]:
    """The code, and the output without the words that state it."""
    code = None
    details = fields | fields["metadata"] if isinstance(fields.get("metadata"), dict) else fields
    if stated := [details[key] for key in _EXIT_KEYS if type(details.get(key)) is int]:
        code = stated[0]
        text = "\n".join(str(fields[key]) for key in ("output", "stdout", "stderr", "error") if fields.get(key))
    elif found := _EXIT_AT_START.match(text):
        code, text = int(found[1] or found[2]), text[found.end() :].lstrip("])")
    else:
        # Some agents state it twice.
        while found := _EXIT_AT_END.search(text, max(0, len(text) - _EDGE_CHARACTERS)):
            is_repeat, code = code is not None, int(found[1]) if code is None else code
            text = text[: found.start()].rstrip()
            if is_repeat:
                break
    return result["exit_code"] if type(result.get("exit_code")) is int else code, text.strip()


def _json_failure(fields: dict[str, Any], *, is_lookup: bool) -> str | None:
    error = fields.get("error") or (fields.get("errors") if isinstance(fields.get("errors"), list) else None)
    status = fields.get("status_code", fields.get("statusCode", fields.get("status")))
    is_flagged = (
        any(fields.get(key) is False for key in ("success", "ok"))
        or any(fields.get(key) is True for key in ("is_error", "isError"))
        or (type(status) is int and 400 <= status < 600)
        # A payment that was looked up may have the status `failed`, though the lookup worked.
        or str(status).lower() in (("error",) if is_lookup else ("error", "failed", "failure"))
    )
    if not error and not is_flagged:
        return None
    error = error[0] if error and isinstance(error, list) else error
    detail = error if isinstance(error, dict) else fields
    message = next((detail[key] for key in ("message", "detail", "reason") if detail.get(key)), None)
    return str(error if error and isinstance(error, str) else message or detail)


def _reason_in(output: str) -> str:
    lines = [line.strip()[: 2 * _REASON_CHARACTERS] for line in re.sub(r"</?\w*error>", "", output).splitlines()]
    lines = [line for line in reversed(lines) if line]
    telling = (line for kind in _REASONS for line in lines if kind.search(line))
    return re.sub(r"^E +", "", next(telling, lines[0] if lines else ""))


def _is_short(text: str) -> bool:
    return len(text) <= _EDGE_CHARACTERS and text.count("\n") < _SHORT_LINES


def _names_a_program(text: str, programs: list[str]) -> bool:
    """As in `cat: notes.md: No such file or directory`."""
    return text.partition(": ")[0] in (*programs, "bash", "sh", "fatal")

"""Whether a call failed, and why, judged by its result's exit code, error fields or wording."""

import re
from typing import Literal, NamedTuple

from remory.history.messages import Message, flags_from_text, text_of
from remory.history.shorten import one_line
from remory.ledger.actions import Action
from remory.ledger.results import fields_of, reported_error, split_exit_code, unwrapped
from remory.ledger.shell import Program, programs_in

_REASON_CHARACTERS = 200
_EXCERPT_CHARACTERS = 60
_SHORT_CHARACTERS = 400
_SHORT_LINES = 3

# What harnesses and terminals put around a tool's own output.
_WRAPPING = re.compile(
    r"\A\s*(?:observation ?\d*:|EXECUTION RESULT of \[[^\]]{0,80}\]:|New Terminal Output:)"
    r"|\x1b\[[0-9;?]{0,20}[A-Za-z]"  # An ANSI escape, such as a colour.
    r"|</?(?:tool_response|tool_result|observation|output|output_head|output_tail)>"
    r"|^\((?:Open file|Current directory): .*\)$|^bash-\$ ?$"  # SWE-agent's footer.
    r"|^\[(?:Current working directory|Python interpreter): .*\]$",  # OpenHands' footer.
    re.IGNORECASE | re.MULTILINE,
)

# What harnesses say in place of a result.
_INTERRUPTED = re.compile(
    r"\[?(?:Request interrupted|Interrupted by user"
    r"|Tool (?:call|execution) (?:was )?(?:interrupted|cancell?ed|aborted))"
    r"|The user doesn't want to (?:proceed|take)|<tool_use_error>Sibling tool call errored"
    r"|aborted(?: by user|\Z)"
    r"|(?:The )?user (?:rejected|denied|declined|cancell?ed)\b",
    re.IGNORECASE,
)
_ABORTED = "Command aborted"
_STILL_RUNNING = re.compile(
    r"(?:(?:Chunk ID|Wall time): .*\n)*"
    r"(?:Process running with session ID|Command (?:is )?running in (?:the )?background)"
)
_TIMED_OUT = re.compile(
    r"The last command <command>|.*Command timed out after \d+ \w+\.?\Z", re.DOTALL
)
_FLAGGED = re.compile(
    r"<tool_use_error>|<error>|Your proposed edit has introduced|No replacement was performed"
)

# How a result begins that is an error message, after up to three marks such as "** ".
_ERROR_OPENING = re.compile(
    r"\W{0,3}(?:"
    # "ValueError:", "Error 42" or "Error reading", but not "Error handling".
    r"[\w.]{0,80}(?:error|exception)"
    r"(?::|\]|\Z| \d| \(| (?:occurred|while|when|\w+ing\b)(?<!handling))"
    r"|(?:fatal|failed|failure)(?::|\Z| to )"
    r"|(?:could not|couldn't|unable to|cannot|invalid|unknown tool|timed out)\b"
    r"|an error occurred|permission denied|access denied|no such file|(?:\w+ )?not found"
    r"|ENOENT|EACCES|rate limit|quota exceeded|unauthori[sz]ed|forbidden"
    # "Error" and "failed" in other languages.
    r"|错误|失败|エラー|(?:fehler|erreur|erro|ошибка) ?:)",
    re.IGNORECASE,
)
_SUCCESS_OPENING = re.compile(
    r"(?:success|created|sent|added|updated|posted|saved|ok\b)", re.IGNORECASE
)
# Words that show an error anywhere in a short result. A count, as in "0 failed", does not.
_ERROR_PHRASE = re.compile(
    r"(?<!\d )\bfailed(?::| with | to )"
    r"|: (?:command not found|No such file or directory|Permission denied)"
    r"|\b(?:timed out|connection refused|does not exist)\b|\*\*\* ",
    re.IGNORECASE,
)
_FILE_IS_NOT = re.compile(r"(?:The )?(?:file|path) .*not", re.IGNORECASE)
_FILE_TROUBLE = re.compile(
    r"no such|not found|not exist|denied|directory|exceeds|too large|invalid|must|ENOENT|EACCES"
    r"|argument|read|open",
    re.IGNORECASE,
)
_SEARCH_TOOL = re.compile(r"\w*(?:grep|search|glob)", re.IGNORECASE)
_HTTP_ERROR = re.compile(
    r"(?:HTTP(?:/[\d.]+| error| status)?:? |status(?: code)?:? )[45]\d\d\b"  # HTTP/1.1 404
    r"|[45]\d\d:? (?:Not Found|Forbidden|Unauthorized|Bad |Too Many|Internal Server"
    r"|Service Unav|Gateway|\w+ Error)",
    re.IGNORECASE,
)

# What programs print when they fail. First, an error line of a compiler, git, npm or make.
_ERROR_LINE = re.compile(
    r"^(?:(?:error(?:\[\w+\])?|fatal): |npm (?:ERR!|error) |make(?:\[\d+\])?: \*\*\* ).*",
    re.MULTILINE,
)
# Python's heading, the indented frames, and the exception's line.
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)*+(.*)", re.MULTILINE)
_FAILED_TESTS = re.compile(
    r"^(?:=+ )?(?:\d+ \w+, ){0,6}[1-9]\d* (?:failed|errors?)\b.* in [\d.]+ ?s.*"  # pytest
    r"|^FAILED \((?:failures|errors)=.*"  # unittest
    r"|^(?:\d+ \w+, ){1,6}[1-9]\d* failures?\b.*"  # RSpec and its like
    r"|^Tests: +[1-9]\d* failed.*"  # Jest
    r"|^test result: FAILED.*",  # cargo
    re.MULTILINE,
)

# The lines of an output that may give a failure's reason, from the most telling to the least.
_EXCEPTION_LINE = re.compile(r"^(?:E +|- E\d+ )?[\w.]*(?:Error|Exception)\b(?!\()")
_CLEAR_ERROR_WORDS = re.compile(
    r"\b(?:error|fatal)\b[:\] ]|\*\*\*|denied|not found|no such|refused|timed? ?out", re.IGNORECASE
)
_VAGUE_ERROR_WORDS = re.compile(r"fail|error|cannot|could not|invalid", re.IGNORECASE)
_ERROR_TAG = re.compile(r"</?\w*error>")
_PYTEST_MARGIN = re.compile(r"^E +")


class Outcome(NamedTuple):
    """How a call ended."""

    status: Literal["done", "failed", "interrupted", "running"]
    reason: str = ""
    """Why it failed. For `done`, the result's first words if only wording says that it worked."""


def outcome_of(action: Action, result: Message) -> Outcome:
    """Judge how an action ended, from its result alone."""
    result = flags_from_text(result)
    text = text_of(result).replace("\r\n", "\n")
    text = unwrapped(_WRAPPING.sub("", text).strip())
    if _INTERRUPTED.match(text) or text.endswith(_ABORTED):
        return Outcome("interrupted", "interrupted")

    if action.kind == "read":
        reason = _read_failure(action.target, text, result)
    elif _STILL_RUNNING.match(text):
        return Outcome("running", "in the background")
    else:
        reason = _failure(action, text, result)
    if reason is not None:
        return Outcome("failed", one_line(reason, _REASON_CHARACTERS))

    if fields_of(text) or result.get("exit_code") == 0:
        return Outcome("done")
    stated_code, _ = split_exit_code(text, {})
    if stated_code == 0:
        return Outcome("done")
    return Outcome("done", one_line(text[:_SHORT_CHARACTERS], _EXCERPT_CHARACTERS))


def _read_failure(path: str, text: str, result: Message) -> str | None:
    """Return why a file could not be read, or None if it was.

    A file may hold anything, so only the tool's own few words about the file count.
    """
    flagged = _flagged_failure(text, result)
    if flagged:
        return flagged
    if not _is_short(text) or not _FILE_TROUBLE.search(text):
        return None
    if path in text or "file" in text.lower():
        error = reported_error(fields_of(text), is_lookup=True)
        if error:
            return error
    return text if _ERROR_OPENING.match(text) or _FILE_IS_NOT.match(text) else None


def _failure(action: Action, text: str, result: Message) -> str | None:
    """Return why any other action failed, or None if it worked.

    The surest signs come first. Wording counts only where there is no exit code.
    """
    programs = programs_in(action.target) if action.kind == "command" else []
    only_reads = bool(programs) and all(program.only_reads for program in programs)
    fields = fields_of(text)
    code, output = split_exit_code(text, fields)
    if type(result.get("exit_code")) is int:
        code = result["exit_code"]
    elif only_reads and result.get("is_error") is False:
        code = 0

    if code == 1 and _only_found_nothing(programs, output):
        return None
    if code:
        return f"{_reason_in(output)} (exit code {code})" if output else f"exit code {code}"
    if _TIMED_OUT.match(output):
        return "timed out"
    flagged = _flagged_failure(output, result)
    if flagged:
        return flagged

    names = [program.name for program in programs]
    if only_reads and "curl" not in names:
        return output if code is None and _is_complaint_of(names, output) else None
    if _HTTP_ERROR.match(output):
        return output.partition("\n")[0]
    ran_program = programs and not only_reads
    if ran_program or action.kind == "code" or output.startswith("Traceback"):
        printed = _printed_failure(action, output, code)
        if printed is not None:
            return printed
    if fields:
        return reported_error(fields, is_lookup=action.kind in ("lookup", "url"))
    return None if code == 0 else _worded_failure(action, output)


def _flagged_failure(text: str, result: Message) -> str | None:
    """Return the reason if the harness itself has marked the result as an error."""
    if result.get("is_error") is True or _FLAGGED.match(text):
        return _reason_in(text) or "the tool reported an error"
    return None


def _only_found_nothing(programs: list[Program], output: str) -> bool:
    """Tell whether exit code 1 means only that nothing matched, or that two files differ."""
    if not programs:
        return False
    if programs[-1].searches:
        shows_error = _CLEAR_ERROR_WORDS.search(output) or "Traceback" in output
        return not shows_error and "FAILED" not in output
    return programs[-1].compares and all(program.only_reads for program in programs)


def _is_complaint_of(names: list[str], output: str) -> bool:
    """Recognise a program's own complaint, as in `cat: notes.md: No such file or directory`."""
    speaker = output.partition(": ")[0]
    return _is_short(output) and speaker in (*names, "bash", "sh", "fatal")


def _printed_failure(action: Action, output: str, code: int | None) -> str | None:
    """Find a traceback, failed tests or an error line in what a program printed."""
    reports = list(_TRACEBACK.finditer(output)) or list(_FAILED_TESTS.finditer(output))
    if reports:
        return _reason_in(reports[-1][0])
    # A pipe's exit code is that of its last program, so 0 does not clear the others.
    if code is None or "|" in action.target:
        line = _ERROR_LINE.search(output)
        if line:
            return line[0]
    return None


def _worded_failure(action: Action, text: str) -> str | None:
    """Return the text if it reads like an error message, and not like a quotation of one."""
    is_short = _is_short(text)
    may_quote = action.kind in ("lookup", "url")
    if _ERROR_OPENING.match(text) and (is_short or not may_quote):
        return text
    if _SUCCESS_OPENING.match(text):
        return None
    is_list = text.startswith("[") or (may_quote and _SEARCH_TOOL.match(action.target))
    return text if is_short and not is_list and _ERROR_PHRASE.search(text) else None


def _reason_in(output: str) -> str:
    """Return the last line of the most telling kind, or else the output's last line."""
    lines = [line.strip() for line in _ERROR_TAG.sub("", output).splitlines()]
    last_first = [line[: 2 * _REASON_CHARACTERS] for line in reversed(lines) if line]
    for pattern in (_EXCEPTION_LINE, _CLEAR_ERROR_WORDS, _VAGUE_ERROR_WORDS):
        for line in last_first:
            if pattern.search(line):
                return _PYTEST_MARGIN.sub("", line)
    return _PYTEST_MARGIN.sub("", last_first[0]) if last_first else ""


def _is_short(text: str) -> bool:
    return len(text) <= _SHORT_CHARACTERS and text.count("\n") < _SHORT_LINES

"""Finding that a call has failed, and why, in its result's exit code, flags, fields or words."""

import re

from remory.history.messages import Message
from remory.ledger import wording
from remory.ledger.actions import Action
from remory.ledger.effects import changed_files, is_once_only
from remory.ledger.evidence import unvouched_once_only
from remory.ledger.reasons import CLEAR_ERROR_WORDS, reason_in
from remory.ledger.results import fields_of, reported_error, split_exit_code
from remory.ledger.shell import Program, programs_in

_TIMED_OUT = re.compile(
    r"The last command <command>|.*Command timed out after \d+ \w+\.?\Z", re.DOTALL
)
_FLAGGED = re.compile(
    r"<tool_use_error>|<error>|Your proposed edit has introduced|No replacement was performed"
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

_ERROR_PAGE = re.compile(r"<title>([45]\d\d [^<]{1,80})</title>")

# A line such as "rm: cannot remove 'a'" or "bash: line 1: out/a: Permission denied".
_COMPLAINT = re.compile(
    r"^(?P<speaker>\w+): (?:line \d+: )?(?!warning)(?P<subject>[^:\n]*).*", re.MULTILINE
)
# In the output of a push or a deployment, such a line is no quotation.
_ONCE_ONLY_ERROR = re.compile(
    r"^ *+! \[[\w ]*rejected\]|^(?:Error|ERROR)(?::| from server)|^(?:Schwerwiegend|Fehler): ",
    re.MULTILINE,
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


def failure_in(action: Action, text: str, result: Message) -> str | None:
    """Return why the action failed, or None if nothing shows that. `text` is the tool's own."""
    if action.is_question:
        return _flagged_failure(text, result)
    if action.kind == "read":
        return _read_failure(action.target, text, result)
    return _failure(action, text, result)


def _read_failure(path: str, text: str, result: Message) -> str | None:
    """Return why a file could not be read, or None if it was.

    A file may hold anything, so only the tool's own few words about the file count.
    """
    flagged = _flagged_failure(text, result)
    if flagged:
        return flagged
    if "\n" not in text and wording.is_short(text) and wording.is_refusal(text):
        return text
    if not wording.is_short(text) or not _FILE_TROUBLE.search(text):
        return None
    if path in text or "file" in text.lower():
        error = reported_error(fields_of(text), is_lookup=True)
        if error:
            return error
    return text if wording.ERROR_OPENING.match(text) or _FILE_IS_NOT.match(text) else None


def _failure(action: Action, text: str, result: Message) -> str | None:
    """Return why any other action failed, or None.

    The surest signs come first. Wording counts only where there is no exit code.
    """
    programs = programs_in(action.target) if action.kind == "command" else []
    prints = not all(program.is_silent for program in programs)
    only_reads = prints and all(program.only_reads for program in programs)
    quotes = only_reads or action.kind in ("lookup", "url")
    fields = fields_of(text)
    code, output = split_exit_code(text, fields)
    if type(result.get("exit_code")) is int:
        code = result["exit_code"]
    elif only_reads and result.get("is_error") is False:
        code = 0

    if code == 1 and _only_found_nothing(programs, output):
        return None
    if code:
        return f"{reason_in(output)} (exit code {code})" if output else f"exit code {code}"
    if _TIMED_OUT.match(output):
        return "timed out"
    flagged = _flagged_failure(output, result)
    if flagged:
        return flagged
    if code is None and wording.is_refusal(output) and (wording.is_short(output) or not quotes):
        return output

    complaint = _complaint_of_change(programs, output)
    if complaint:
        return complaint
    names = [program.name for program in programs]
    if only_reads and "curl" not in names:
        return output if code is None and _is_complaint_of(names, output) else None
    if _HTTP_ERROR.match(output):
        return output.partition("\n")[0]
    error_page = _ERROR_PAGE.search(output) if "curl" in names or action.kind == "url" else None
    if error_page:
        return error_page[1]
    ran_program = programs and not only_reads
    if ran_program or action.kind == "code" or output.startswith("Traceback"):
        printed = _printed_failure(action, output, code)
        if printed is not None:
            return printed
    if "curl" in names:
        # curl exits with 0 whatever the server answers.
        fields = fields_of(output)
    if fields:
        return reported_error(fields, is_lookup=action.kind in ("lookup", "url"))
    sends_data = "curl" in names and any(is_once_only(program) for program in programs)
    return None if code == 0 and not sends_data else _worded_failure(action, output)


def _flagged_failure(text: str, result: Message) -> str | None:
    """Return the reason if the harness itself has marked the result as an error."""
    if result.get("is_error") is True or _FLAGGED.match(text):
        return reason_in(text) or "the tool reported an error"
    return None


def _only_found_nothing(programs: list[Program], output: str) -> bool:
    """Tell whether exit code 1 means only that nothing matched, or that two files differ."""
    if not programs:
        return False
    if programs[-1].searches:
        shows_error = CLEAR_ERROR_WORDS.search(output) or "Traceback" in output
        return not shows_error and "FAILED" not in output
    return programs[-1].compares and all(program.only_reads for program in programs)


def _is_complaint_of(names: list[str], output: str) -> bool:
    """Recognise a program's own complaint, as in `cat: notes.md: No such file or directory`."""
    speaker = output.partition(": ")[0]
    return wording.is_short(output) and speaker in (*names, "bash", "sh", "fatal")


def _complaint_of_change(programs: list[Program], output: str) -> str | None:
    """Find that a file was not changed, or a URL not fetched, whatever came of later programs."""
    speakers = {each.name for each in programs if changed_files(each) and not each.outputs}
    speakers |= {each.name for each in programs if each.name == "curl"}
    redirected_to = {file for each in programs for file in each.outputs}
    if not speakers and not redirected_to:
        return None
    for line in _COMPLAINT.finditer(output):
        is_from_shell = line["speaker"] in ("bash", "sh") and line["subject"] in redirected_to
        if is_from_shell or line["speaker"] in speakers:
            return line[0]
    return None


def _printed_failure(action: Action, output: str, code: int | None) -> str | None:
    """Find a traceback, failed tests or an error line in what a program printed."""
    reports = list(_TRACEBACK.finditer(output)) or list(_FAILED_TESTS.finditer(output))
    if reports:
        # A program's own heading may come between the frames and the exception.
        is_cut_short = reports[-1][0].endswith(":")
        return reason_in(output if is_cut_short else reports[-1][0])
    programs = programs_in(action.target) if action.kind == "command" else []
    if code is None and any(is_once_only(program) for program in programs):
        is_in_doubt = True
    else:
        is_in_doubt = bool(unvouched_once_only(programs))
    if is_in_doubt and _ONCE_ONLY_ERROR.search(output):
        return reason_in(output)
    # A pipe's exit code is that of its last program, so 0 does not clear the others.
    may_hide_failure = code is None or "|" in action.target or is_in_doubt
    if may_hide_failure and _ERROR_LINE.search(output):
        return reason_in(output)
    return None


def _worded_failure(action: Action, text: str) -> str | None:
    """Return the error if the text reads like an error message, and not like a quotation of one."""
    may_quote = action.kind in ("lookup", "url")
    is_short = wording.is_short(text)
    if wording.ERROR_OPENING.match(text) and (is_short or not may_quote):
        return text
    if text.startswith("[") or (may_quote and _SEARCH_TOOL.match(action.target)):
        return None
    if wording.blames_a_step(text) and action.kind != "url":
        return text if is_short else reason_in(text)
    return text if wording.mentions_error(text) else None

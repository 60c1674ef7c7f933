"""How a call ended, judged by its result's exit code, error fields or wording."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from remory.history.messages import Message, flags_from_text, text_of
from remory.history.secrets import mask_secrets
from remory.history.shorten import one_line
from remory.ledger import wording
from remory.ledger.actions import Action
from remory.ledger.background import started_job
from remory.ledger.effects import is_once_only
from remory.ledger.reasons import CLEAR_ERROR_WORDS, reason_in
from remory.ledger.results import Payload, fields_of, reported_error, split_exit_code, unwrapped
from remory.ledger.shell import Program, programs_in

Status = Literal["done", "failed", "interrupted", "running", "unconfirmed"]

_REASON_CHARACTERS = 200
_UNCONFIRMED_CHARACTERS = 120
_EXCERPT_CHARACTERS = 60
_QUOTED_CHARACTERS = 1000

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

# A record that holds only these says no more than its words do.
_WORDS_ONLY_KEYS = {"message", "msg", "detail", "reason", "status", "code", "hint", "warning"}


class Outcome(NamedTuple):
    """How a call ended."""

    status: Status
    reason: str = ""
    """Why it failed, the handle of what still runs, or the result's first words if they are all
    that there is to go by."""


def outcome_of(
    action: Action,
    result: Message,
    *,
    mask: Callable[[str], str] = mask_secrets,
    tool_reports_failures: bool = False,
) -> Outcome:
    """Judge how an action ended. It is `done` only if its result shows that.

    `tool_reports_failures` says that the tool marks its failures, so that the lack of a mark
    means something.
    """
    result = flags_from_text(result)
    payload = _payload_of(action, result)
    # A credential that has been cut short can no longer be recognised.
    text = mask(payload.text)
    if _INTERRUPTED.match(text) or text.endswith(_ABORTED):
        return Outcome("interrupted", "interrupted")
    if payload.is_error:
        result = result | {"is_error": True}

    handle = started_job(action, payload.text)
    if handle is not None:
        named = f", {handle.label} {handle.value}" if handle.value else ""
        return Outcome("running", one_line(f"in the background{named}", _REASON_CHARACTERS))
    if action.is_question:
        reason = _flagged_failure(text, result)
    elif action.kind == "read":
        reason = _read_failure(action.target, text, result)
    else:
        reason = _failure(action, text, result)
    if reason is not None:
        return Outcome("failed", one_line(reason, _REASON_CHARACTERS))

    if result.get("exit_code") == 0 or _states_success(text):
        return Outcome("done")
    is_marked = result.get("is_error") is False or payload.is_vouched_for
    words = text[:_QUOTED_CHARACTERS]
    if is_marked or _shows_success(action, text, tool_reports_failures):
        return Outcome("done", one_line(words, _EXCERPT_CHARACTERS))
    return Outcome("unconfirmed", one_line(words, _UNCONFIRMED_CHARACTERS) or "an empty result")


def result_text(action: Action, result: Message) -> str:
    """Return what the tool itself said, without what its harness put around that."""
    return _payload_of(action, flags_from_text(result)).text


def is_marked_failure(result: Message) -> bool:
    """Tell whether the harness has marked a result as a failure, by a flag or an exit code."""
    result = flags_from_text(result)
    if result.get("is_error") or result.get("exit_code"):
        return True
    return bool(split_exit_code(text_of(result).strip(), {})[0])


def _payload_of(action: Action, result: Message) -> Payload:
    text = _WRAPPING.sub("", text_of(result).replace("\r\n", "\n")).strip()
    payload = unwrapped(text)
    # A file may hold JSON that looks like an envelope.
    is_files_own_text = action.kind == "read" and '"text"' not in text
    return Payload(text) if is_files_own_text else payload


def _states_success(text: str) -> bool:
    """Tell whether the result has exit code 0, or is a record that reports no error."""
    fields = fields_of(text)
    if split_exit_code(text, fields)[0] == 0:
        return True
    if text in ("{}", "[]") or (text.startswith("[{") and text.endswith("}]")):
        return True
    if fields and fields.keys() <= _WORDS_ONLY_KEYS:
        return any(wording.says_it_worked(str(value)) for value in fields.values())
    return bool(fields)


def _shows_success(action: Action, text: str, tool_reports_failures: bool) -> bool:
    """Weigh a result that has neither an error nor a mark of success."""
    if action.kind in ("read", "lookup", "url"):
        return True
    if wording.has_receipt(text) or wording.says_it_worked(text, action.verb):
        return True
    if wording.is_silence(text):
        # A program that fails says so. Another tool may just have lost its result.
        return action.kind in ("command", "code") or tool_reports_failures
    if action.kind == "command":
        return _output_shows_success(action.target, text, tool_reports_failures)
    if action.kind == "code":
        return tool_reports_failures
    return action.is_delegation and not wording.is_short(text)


def _output_shows_success(command: str, output: str, tool_reports_failures: bool) -> bool:
    programs = programs_in(command)
    echoed = {" ".join(each.arguments) for each in programs if each.name == "echo"}
    if all(line in echoed for line in output.splitlines()) and "||" not in command:
        return True
    # A harness's refusal has no exit code either, and is a few words in any language.
    if any(is_once_only(program) for program in programs):
        return tool_reports_failures and not wording.is_short(output)
    if all(program.is_silent for program in programs):
        return False
    only_shows = all(program.only_reads and not program.is_silent for program in programs)
    return only_shows or tool_reports_failures


def _read_failure(path: str, text: str, result: Message) -> str | None:
    """Return why a file could not be read, or None if it was.

    A file may hold anything, so only the tool's own few words about the file count.
    """
    flagged = _flagged_failure(text, result)
    if flagged:
        return flagged
    if not wording.is_short(text) or not _FILE_TROUBLE.search(text):
        return None
    if path in text or "file" in text.lower():
        error = reported_error(fields_of(text), is_lookup=True)
        if error:
            return error
    return text if wording.ERROR_OPENING.match(text) or _FILE_IS_NOT.match(text) else None


def _failure(action: Action, text: str, result: Message) -> str | None:
    """Return why any other action failed, or None if it worked.

    The surest signs come first. Wording counts only where there is no exit code.
    """
    programs = programs_in(action.target) if action.kind == "command" else []
    only_reads = bool(programs) and all(program.only_reads for program in programs)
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
    if "curl" in names:
        # curl exits with 0 whatever the server answers.
        fields = fields_of(output)
    if fields:
        return reported_error(fields, is_lookup=action.kind in ("lookup", "url"))
    return None if code == 0 else _worded_failure(action, output)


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


def _printed_failure(action: Action, output: str, code: int | None) -> str | None:
    """Find a traceback, failed tests or an error line in what a program printed."""
    reports = list(_TRACEBACK.finditer(output)) or list(_FAILED_TESTS.finditer(output))
    if reports:
        return reason_in(reports[-1][0])
    # A pipe's exit code is that of its last program, so 0 does not clear the others.
    may_hide_failure = code is None or "|" in action.target or _goes_on_after_once_only(action)
    if may_hide_failure and _ERROR_LINE.search(output):
        return reason_in(output)
    return None


def _goes_on_after_once_only(action: Action) -> bool:
    """Recognise `git push; echo done`, whose exit code says nothing of the push."""
    if action.kind != "command":
        return False
    return any(is_once_only(program) for program in programs_in(action.target)[:-1])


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

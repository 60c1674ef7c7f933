"""What counts as evidence that a call has worked, once no failure has been found in its result."""

import re
from typing import Any

from remory.history.messages import Message
from remory.ledger import wording
from remory.ledger.actions import Action
from remory.ledger.effects import is_once_only, must_not_repeat
from remory.ledger.results import fields_of, reported_error, split_exit_code
from remory.ledger.shell import Program, programs_in

_FEWEST_FIELDS_OF_RECORD = 4
_WORDS_KEYS = ("message", "msg", "detail", "reason", "status", "statusCode", "status_code", "code")
# The fields by which a server names what it has made or changed.
_NAMING_KEY = re.compile(r"(?:.*_)?(?:id|uuid|sid|sha|number|key|path|file)s?|.*[a-z]I[Dd]s?|url")
# A refusal has these too.
_TRACING_KEY = re.compile("request|trace|correlation|log", re.IGNORECASE)
# The fields that flag a success, or count what was done.
_SUCCESS_KEY = re.compile(
    r"success|^ok$|acknowledged|sent|created|updated|modified|deleted|inserted|written|affected",
    re.IGNORECASE,
)
_DOUBTFUL_KEY = re.compile(r"failed|dry_?run|(?:requires|needs)_?(?:approval|confirmation)", re.I)
_HELD_BACK_STATUS = re.compile(r"(?:pending|awaiting|needs|requires)[_ ]\w+", re.I)


def shows_success(
    action: Action, text: str, result: Message, *, tool_reports_failures: bool
) -> bool:
    """Tell whether a result shows that the action worked. `text` is the tool's own."""
    code, output = split_exit_code(text, fields_of(text))
    if type(result.get("exit_code")) is int:
        code = result["exit_code"]
    is_marked = result.get("is_error") is False
    if action.kind == "command":
        if code and must_not_repeat(action):
            # A search that found nothing may have kept the rest of the command from running.
            return bool(wording.receipt_in(output))
        # A shell tool's mark of success stands for exit code 0, unless the words speak against it.
        has_exited_well = code == 0 or (is_marked and not wording.hints_at_setback(output))
        return _command_worked(action.target, output, has_exited_well, tool_reports_failures)
    if code == 0 or action.kind in ("read", "lookup"):
        return True
    if action.kind == "url":
        return not wording.hints_at_setback(text)

    if text.startswith(("{", "[{")) or text == "[]":
        return _json_shows_success(text, is_marked)
    if wording.receipt_in(text) or wording.says_it_worked(text, action.verb):
        return True
    if wording.is_silence(text):
        # A program that fails says so. Another tool may just have lost its result.
        return action.kind == "code" or is_marked or tool_reports_failures
    # Many frameworks mark every result a success that raised no exception.
    if is_marked or (action.kind == "code" and tool_reports_failures):
        return not wording.hints_at_setback(text)
    return action.is_delegation and not wording.is_short(text)


def unvouched_once_only(programs: list[Program]) -> list[Program]:
    """Return the once-only programs that may have failed although the command exited with 0.

    The exit code is the last program's. It speaks for another only if `&&` joins the two.
    """
    settings = [word for each in programs if each.name == "set" for word in each.arguments]
    vouching = {"&&", ""}
    if any(re.match("-[a-z]*e", word) for word in settings):
        vouching.add(";")
    if "pipefail" in settings:
        vouching.add("|")

    unvouched = []
    is_vouched_for = True
    for at in reversed(range(len(programs))):
        program = programs[at]
        is_last = at == len(programs) - 1
        if program.ending == "&" or not (is_last or program.ending in vouching):
            is_vouched_for = False
        # curl exits with 0 whatever the server answers.
        if is_once_only(program) and (not is_vouched_for or _ignores_http_errors(program)):
            unvouched.append(program)
    return unvouched


def _ignores_http_errors(program: Program) -> bool:
    fails_on_them = any(re.match("--fail|-[sSL]*f", word) for word in program.arguments)
    return program.name == "curl" and not fails_on_them


def _command_worked(
    command: str, output: str, has_exited_well: bool, tool_reports_failures: bool
) -> bool:
    programs = programs_in(command)
    if has_exited_well:
        in_doubt = unvouched_once_only(programs)
    else:
        in_doubt = [program for program in programs if is_once_only(program)]
    if in_doubt:
        trusts_long_output = tool_reports_failures and not unvouched_once_only(programs)
        return _output_confirms(in_doubt, programs, output, trusts_long_output)

    if has_exited_well or _is_quiet(programs, output):
        return True
    if wording.receipt_in(output) or wording.says_it_worked(output):
        return True
    if all(program.is_silent for program in programs):
        return False
    if all(program.only_reads and not program.is_silent for program in programs):
        return True
    if output.startswith("{"):
        return _json_shows_success(output, tool_reports_failures)
    return tool_reports_failures and not wording.hints_at_setback(output)


def _output_confirms(
    in_doubt: list[Program], programs: list[Program], output: str, trusts_long_output: bool
) -> bool:
    """Tell whether the output shows that the once-only programs `in_doubt` have done their work."""
    if _is_quiet(programs, output):
        return not any(each.ending in ("&", "||") for each in programs)
    # A harness's refusal has no exit code either, but is only a few words in any language.
    if trusts_long_output and not wording.is_short(output):
        return True
    if any(each.name == "git push" for each in in_doubt):
        return wording.has_push_receipt(output)
    if output.startswith(("{", "[{")):
        return _json_shows_success(output, is_marked=False)
    own_words = "\n".join(_lines_not_echoed(programs, output))
    return bool(wording.receipt_in(output)) or wording.says_it_worked(own_words)


def _is_quiet(programs: list[Program], output: str) -> bool:
    """A program that fails says so. So it has worked if the output is only what was echoed."""
    has_fallback = any(each.ending == "||" for each in programs)
    return wording.is_silence(output) or not (has_fallback or _lines_not_echoed(programs, output))


def _lines_not_echoed(programs: list[Program], output: str) -> list[str]:
    echoed = {" ".join(each.arguments) for each in programs if each.name == "echo"}
    return [line for line in output.splitlines() if line not in echoed]


def _json_shows_success(text: str, is_marked: bool) -> bool:
    """Judge a record, or each of a list of them. An empty one is a usual reply to a change."""
    parsed = fields_of(f'{{"value": {text}}}')
    if not parsed:
        # A harness may have cut a long record short.
        return is_marked or not wording.is_short(text)
    value = parsed["value"]
    records = value if isinstance(value, list) else [value]
    return all(
        isinstance(each, dict) and (not each or _record_shows_success(each, is_marked))
        for each in records
    )


def _record_shows_success(fields: dict[str, Any], is_marked: bool) -> bool:
    filled = {str(key): value for key, value in fields.items() if value}
    if _record_raises_doubt(fields):
        return False
    flags_and_counts = [key for key, value in filled.items() if isinstance(value, int)]
    if any(_SUCCESS_KEY.search(key) for key in flags_and_counts):
        return True
    words = [str(filled[key]) for key in _WORDS_KEYS if key in filled]
    if any(wording.says_it_worked(each) or wording.receipt_in(each) for each in words):
        return True
    if any(_NAMING_KEY.fullmatch(key) and not _TRACING_KEY.match(key) for key in filled):
        return True
    if any(wording.hints_at_setback(each) for each in words):
        return False
    # A server may put the record under one key, as in `{"order": {...}}`.
    inner = [value for value in filled.values() if isinstance(value, dict)]
    if len(inner) == 1 and any(_NAMING_KEY.fullmatch(str(key)) for key in inner[0]):
        return True
    # A `code` that says no success is likely to be an error's.
    is_whole_record = len(filled) >= _FEWEST_FIELDS_OF_RECORD and "code" not in filled
    return is_marked or is_whole_record


def _record_raises_doubt(fields: dict[str, Any]) -> bool:
    """Recognise a call that was held back or partly failed, whatever its record names."""
    status = str(fields.get("status", ""))
    if _HELD_BACK_STATUS.fullmatch(status) or wording.hints_at_setback(status):
        return True
    if any(value and _DOUBTFUL_KEY.fullmatch(str(key)) for key, value in fields.items()):
        return True
    if fields.get("approved") is False or wording.ERROR_OPENING.match(str(fields.get("message"))):
        return True
    return reported_error(fields, is_lookup=False) is not None

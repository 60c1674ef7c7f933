"""How a call ended, judged by its result's exit code, error fields or wording."""

import re
from typing import Literal, NamedTuple

from remory.history.media import without_base64
from remory.history.messages import Message, flags_from_text, text_of
from remory.history.secrets import Mask, mask_secrets
from remory.history.shorten import one_line
from remory.history.terminal import as_displayed
from remory.ledger import wording
from remory.ledger.actions import Action
from remory.ledger.background import started_job
from remory.ledger.evidence import shows_success
from remory.ledger.failures import failure_in
from remory.ledger.results import Payload, fields_of, split_exit_code, unwrapped

Status = Literal["done", "failed", "interrupted", "running", "unconfirmed"]

_REASON_CHARACTERS = 200
_UNCONFIRMED_CHARACTERS = 120
_EXCERPT_CHARACTERS = 60
_QUOTED_CHARACTERS = 1000

# What harnesses and terminals put around a tool's own output.
_WRAPPING = re.compile(
    r"\A\s*(?:observation ?\d*:|EXECUTION RESULT of \[[^\]]{0,80}\]:|New Terminal Output:)"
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
    mask: Mask = mask_secrets,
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
        return Outcome("running", one_line(mask(handle.reason), _REASON_CHARACTERS))
    reason = failure_in(action, text, result)
    if reason is not None:
        return Outcome("failed", one_line(reason, _REASON_CHARACTERS))

    if payload.is_vouched_for:
        result = result | {"is_error": False}
    if shows_success(action, text, result, tool_reports_failures=tool_reports_failures):
        return Outcome("done", _excerpt(text, result))
    words = one_line(text[:_QUOTED_CHARACTERS], _UNCONFIRMED_CHARACTERS)
    return Outcome("unconfirmed", words or "an empty result")


def result_text(action: Action, result: Message) -> str:
    """Return what the tool itself said, without what its harness put around that."""
    return _payload_of(action, flags_from_text(result)).text


def is_marked_failure(result: Message) -> bool:
    """Tell whether the harness has marked a result as a failure, by a flag or an exit code."""
    result = flags_from_text(result)
    if result.get("is_error") or result.get("exit_code"):
        return True
    return bool(split_exit_code(text_of(result).strip(), {})[0])


def _excerpt(text: str, result: Message) -> str:
    """Quote the words that a success rests on. An exit code or a record needs none."""
    has_exit_code = "exit_code" in result or split_exit_code(text, fields_of(text))[0] is not None
    if has_exit_code or text.startswith(("{", "[{", "[]")):
        return ""
    words = wording.receipt_in(text) or text
    return one_line(words[:_QUOTED_CHARACTERS], _EXCERPT_CHARACTERS)


def _payload_of(action: Action, result: Message) -> Payload:
    # A screenshot has no words to judge it by, and would take most of the time.
    text = without_base64(text_of(result))
    text = _WRAPPING.sub("", as_displayed(text).replace("\r\n", "\n")).strip()
    payload = unwrapped(text)
    # A file may hold JSON that looks like an envelope.
    is_files_own_text = action.kind == "read" and '"text"' not in text
    return Payload(text) if is_files_own_text else payload

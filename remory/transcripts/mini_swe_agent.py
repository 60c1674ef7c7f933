"""mini-swe-agent's trajectories. Commands are text in version 1, and also tool calls from 2."""

import re

from remory.history.formats import mixed, responses
from remory.history.formats.blocks import output_parts, parts_of
from remory.history.formats.fields import Record, child, children, optional, tag, text
from remory.history.formats.reading import Reading, plain_text
from remory.transcripts.log import Log

# A command's output opens with its return code, perhaps after an exception.
_RETURN_CODE = re.compile(
    r"\s*(?:<exception>.{0,2000}?</exception>\s*)?<returncode>(-?\d{1,9})</returncode>", re.DOTALL
)
_COMMAND = re.compile(r"```(bash|mswea_bash_command)\s|<(mswea_)?bash_command>")
_FORMAT_ERROR = re.compile(
    r"\s*(Please always provide EXACTLY ONE action|Format error|Tool call error)"
)
_TIMEOUT = re.compile(r"\s*The last command <command>")
_USERS_WORDS = re.compile(
    r"\s*(The user added a new task|Interrupted by user|Command not executed\. The user rejected)"
)


def recognises(log: Log) -> bool:
    if tag(log.envelope, "trajectory_format").startswith("mini-swe-agent"):
        return True
    # Its early files are bare lists. A request body stays as it was sent, whichever agent sent it.
    if log.envelope and "info" not in log.envelope:
        return False
    return any(_is_exit_or_output(record) for record in log.objects())


def read(log: Log, reading: Reading) -> None:
    after_command = False
    for record in reading.each(log.records, "message"):
        role = tag(record, "role")
        extra = child(record, "extra")
        if role == "user":
            parts = parts_of(record.get("content"), reading)
            annotations = _user_annotations(plain_text(parts), extra, after_command)
            reading.add("user", parts, **annotations)
        elif role == "tool" or tag(record) == "function_call_output":
            parts = output_parts(record.get("content", record.get("output")), reading)
            call_id = text(record, "tool_call_id", "call_id")
            reading.result(call_id, parts, **_outcome(plain_text(parts), extra))
        elif role == "exit":
            content = text(record, "content") or text(extra, "exit_status")
            reading.add("user", content, origin="harness")
        elif record.get("object") == "response":
            for item in children(record, "output"):
                responses.read_item(item, reading)
        else:
            mixed.read_message(_without_extra(record), reading)
        after_command = role == "assistant" and bool(_COMMAND.search(str(record.get("content"))))


def _is_exit_or_output(record: Record) -> bool:
    if record.get("role") == "user":
        return bool(_RETURN_CODE.match(tag(record, "content")))
    return record.get("role") == "exit"


def _user_annotations(words: str, extra: Record, after_command: bool) -> Record:
    """Mark a user turn as the harness's or as a command's output, unless the user wrote it."""
    if _USERS_WORDS.match(words):
        return {}
    if _FORMAT_ERROR.match(words):
        return {"origin": "harness"}
    outcome = _outcome(words, extra)
    is_output = after_command or any(value is not None for value in outcome.values())
    return {"origin": "observation", **outcome} if is_output else {}


def _outcome(words: str, extra: Record) -> Record:
    found = _RETURN_CODE.match(words)
    exit_code = int(found[1]) if found else optional(extra, "returncode", int)
    has_failed = bool(extra.get("exception_info") or _TIMEOUT.match(words))
    return {"exit_code": exit_code, "is_error": has_failed or None}


def _without_extra(record: Record) -> Record:
    """Drop `extra`, the provider's whole response, but keep its reasoning, which is only there."""
    message = {key: value for key, value in record.items() if key not in ("extra", "timestamp")}
    response = child(record, "extra").get("response")
    choices = children(response, "choices") if isinstance(response, dict) else []
    if choices:
        thought = text(child(choices[0], "message"), "reasoning_content", "reasoning")
        if thought:
            message["reasoning_content"] = thought
    return message

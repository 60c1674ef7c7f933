"""mini-swe-agent's trajectories: commands as text in version 1, and also as tool calls from version 2."""

import re

from remory.history.formats import mixed, responses
from remory.history.formats.blocks import output_parts, parts_of
from remory.history.formats.fields import Record, child, children, optional, tag, text
from remory.history.formats.reading import Log, Reading, plain_text

_RETURN_CODE = re.compile(
    r"\s*(?:<exception>.{0,2000}?</exception>\s*)?<returncode>(-?\d{1,9})</returncode>", re.DOTALL
)
_COMMAND = re.compile(r"```(bash|mswea_bash_command)\s|<(mswea_)?bash_command>")
_FORMAT_ERROR = re.compile(r"\s*(Please always provide EXACTLY ONE action|Format error|Tool call error)")
_TIMEOUT = re.compile(r"\s*The last command <command>")
_USERS_WORDS = re.compile(
    r"\s*(The user added a new task|Interrupted by user|Command not executed\. The user rejected)"
)


def recognises(log: Log) -> bool:
    if tag(log.envelope, "trajectory_format").startswith("mini-swe-agent"):
        return True
    # Its early files are bare lists. A request body stays as it was sent, whichever agent sent it.
    return (not log.envelope or "info" in log.envelope) and any(
        record.get("role") == "exit" or (record.get("role") == "user" and _RETURN_CODE.match(tag(record, "content")))
        for record in log.objects()
    )


def read(log: Log, reading: Reading) -> None:
    after_command = False
    for record in reading.each(log.records, "message"):
        role, extra = tag(record, "role"), child(record, "extra")
        if role == "user":
            parts = parts_of(record.get("content"), reading)
            reading.add("user", parts, **_annotations(plain_text(parts), extra, after_command))
        elif role == "tool" or tag(record) == "function_call_output":
            parts = output_parts(record.get("content", record.get("output")), reading)
            reading.result(text(record, "tool_call_id", "call_id"), parts, **_outcome(plain_text(parts), extra))
        elif role == "exit":
            reading.add("user", text(record, "content") or text(extra, "exit_status"), origin="harness")
        elif record.get("object") == "response":
            for item in children(record, "output"):
                responses.read_item(item, reading)
        else:
            mixed.read_message(_without_extra(record), reading)
        after_command = role == "assistant" and bool(_COMMAND.search(str(record.get("content"))))


def _annotations(words: str, extra: Record, after_command: bool) -> Record:
    if _USERS_WORDS.match(words):
        return {}
    if _FORMAT_ERROR.match(words):
        return {"origin": "harness"}
    outcome = _outcome(words, extra)
    is_output = after_command or any(value is not None for value in outcome.values())
    return {"origin": "observation", **outcome} if is_output else {}


def _outcome(words: str, extra: Record) -> Record:
    found = _RETURN_CODE.match(words)
    return {
        "exit_code": int(found[1]) if found else optional(extra, "returncode", int),
        "is_error": bool(extra.get("exception_info") or _TIMEOUT.match(words)) or None,
    }


def _without_extra(record: Record) -> Record:
    """`extra` holds the provider's whole response, of which only the reasoning is not in the message."""
    message = {key: value for key, value in record.items() if key not in ("extra", "timestamp")}
    response = child(record, "extra").get("response")
    for choice in children(response, "choices")[:1] if isinstance(response, dict) else ():
        if thought := text(child(choice, "message"), "reasoning_content", "reasoning"):
            message["reasoning_content"] = thought
    return message

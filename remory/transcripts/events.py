"""Event logs that no one agent owns, with a record for each message.

Either the record wraps an API's message in `message`, or it is an OpenAI message whose `type` names
the speaker. Other records are left out, unless they seem to hold a turn, a call or a result.
"""

from remory.errors import InvalidInputError
from remory.history.formats import mixed, responses
from remory.history.formats.blocks import add_to_reply, blocks_of, output_parts
from remory.history.formats.fields import (
    Record,
    child,
    children,
    first_present,
    optional,
    required,
    tag,
    text,
)
from remory.history.formats.reading import Reading
from remory.transcripts import gemini
from remory.transcripts.log import Log

_RESULTS = ("tool", "tool_result")
_HEADERS = ("session_start", "session_end")


def recognises(log: Log) -> bool:
    return any(_is_typed_turn(record) or _wrapped_in(record) for record in log.objects())


def read(log: Log, reading: Reading) -> None:
    gemini_turns = gemini.Turns(reading)
    for record in reading.each(log.records, "record"):
        kind = tag(record)
        message = _wrapped_in(record)
        if gemini.is_content(message):
            gemini_turns.add(message)
        elif message:
            mixed.read_message(message, reading)
        elif "role" in record or responses.is_item(record):
            mixed.read_message(record, reading)
        elif kind == "assistant":
            _read_reply(record, reading)
        elif kind in ("system", "user") and "content" in record:
            mixed.read_message({"role": kind, "content": record["content"]}, reading)
        elif kind in _RESULTS:
            _read_result(record, reading)
        else:
            reading.leave_out(record, _HEADERS)


def _is_typed_turn(record: Record) -> bool:
    return tag(record) in ("user", "assistant") and "content" in record and "role" not in record


def _wrapped_in(record: Record) -> Record:
    """Return the message that a record wraps, with its role, or else an empty object."""
    message = record.get("message")
    if not isinstance(message, dict) or "content" in record:
        return {}
    role = tag(message, "role") or tag(record, "role")
    has_body = any(key in message for key in ("content", "parts", "tool_calls"))
    return message | {"role": role} if role and has_body else {}


def _read_reply(record: Record, reading: Reading) -> None:
    calls = children(record, "tool_calls")
    if "content" not in record and not calls:
        raise InvalidInputError("it has no content")
    reply = reading.reply()
    reply.think(tag(record, "reasoning_content") or tag(record, "reasoning"))
    for block in blocks_of(record.get("content")):
        add_to_reply(block, reply, reading)
    for call in calls:
        function = child(call, "function") or call
        arguments = first_present(function, "arguments", "args", "input", "parameters")
        reply.call(required(call, "id", str), required(function, "name", str), arguments)


def _read_result(record: Record, reading: Reading) -> None:
    call_id = text(record, "tool_use_id", "call_id") or required(record, "tool_call_id", str)
    if "content" not in record and "output" not in record:
        raise InvalidInputError("it has no content")
    content = output_parts(first_present(record, "content", "output"), reading)
    has_failed = record.get("isError") is True or tag(record, "status") in ("error", "failed")
    is_error = has_failed or optional(record, "is_error", bool)
    exit_code = optional(record, "exit_code", int)
    reading.result(call_id, content, is_error=is_error, exit_code=exit_code)

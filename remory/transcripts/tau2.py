"""Simulations of tau2-bench, in which the user calls tools too.

The user's calls and results are kept as text, so that they are never taken for the agent's.
"""

from remory.history.formats.fields import (
    Record,
    as_text,
    child,
    children,
    optional,
    required,
    tag,
    text,
)
from remory.history.formats.reading import Reading
from remory.transcripts.log import Log


def recognises(log: Log) -> bool:
    return "simulations" in log.envelope or any(_is_message(record) for record in log.objects())


def read(log: Log, reading: Reading) -> None:
    environment = child(log.envelope, "info", "environment_info")
    policy = text(log.envelope, "policy") or text(environment, "policy")
    if policy and not any(tag(record, "role") == "system" for record in log.records):
        reading.add("system", policy)
    definitions = child(environment, "tool_defs")
    for name in definitions:
        tool = child(definitions, name)
        reading.tools.append(
            {"name": name, "description": text(tool, "doc"), "parameters": child(tool, "params")}
        )
    for record in reading.each(log.records, "message"):
        for message in children(record, "tool_messages") or [record]:
            _read_message(message, reading)


def _is_message(record: Record) -> bool:
    is_numbered = "turn_idx" in record and "timestamp" in record
    return "role" in record and ("requestor" in record or is_numbered)


def _read_message(message: Record, reading: Reading) -> None:
    role = required(message, "role", str)
    content = text(message, "content")
    calls = children(message, "tool_calls")
    if role == "assistant":
        reply = reading.reply()
        reply.say(content)
        reply.think(tag(message, "reasoning"))
        for call in calls:
            call_id = text(call, "id") or reading.make_id()
            reply.call(call_id, required(call, "name", str), call.get("arguments"))
    elif role == "tool" and message.get("requestor") != "user":
        reading.result(text(message, "id"), content, is_error=optional(message, "error", bool))
    elif role == "tool":
        notice = f"The user's tool returned: {content}"
        reading.add("user", notice, origin="harness", is_error=optional(message, "error", bool))
    else:
        if content or not calls:
            reading.add(role, content)
        for call in calls:
            name = required(call, "name", str)
            arguments = as_text(call.get("arguments") or {})
            reading.add("user", f"The user called {name}({arguments})", origin="harness")

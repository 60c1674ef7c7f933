"""Simulations of tau2-bench, in which the user calls tools too."""

from remory.history.formats.fields import Record, as_text, child, children, optional, required, tag, text
from remory.history.formats.reading import Log, Reading


def recognises(log: Log) -> bool:
    return "simulations" in log.envelope or any(
        "role" in record and ("requestor" in record or {"turn_idx", "timestamp"} <= record.keys())
        for record in log.objects()
    )


def read(log: Log, reading: Reading) -> None:
    environment = child(log.envelope, "info", "environment_info")
    policy = text(log.envelope, "policy") or text(environment, "policy")
    if policy and not any(tag(record, "role") == "system" for record in log.records):
        reading.add("system", policy)
    definitions = child(environment, "tool_defs")
    for name in definitions:
        tool = child(definitions, name)
        reading.tools.append({"name": name, "description": text(tool, "doc"), "parameters": child(tool, "params")})
    for record in reading.each(log.records, "message"):
        for message in children(record, "tool_messages") or [record]:
            _read_message(message, reading)


def _read_message(message: Record, reading: Reading) -> None:
    role, content, calls = required(message, "role", str), text(message, "content"), children(message, "tool_calls")
    if role == "assistant":
        reply = reading.reply()
        reply.say(content)
        reply.think(tag(message, "reasoning"))
        for call in calls:
            reply.call(text(call, "id") or reading.make_id(), required(call, "name", str), call.get("arguments"))
    elif role == "tool" and message.get("requestor") != "user":
        reading.result(text(message, "id"), content, is_error=optional(message, "error", bool))
    elif role == "tool":
        # What the user does is kept as text, so that it is never taken for something the agent did.
        is_error = optional(message, "error", bool)
        reading.add("user", f"The user's tool returned: {content}", origin="harness", is_error=is_error)
    else:
        if content or not calls:
            reading.add(role, content)
        for call in calls:
            called = f"{required(call, 'name', str)}({as_text(call.get('arguments') or {})})"
            reading.add("user", f"The user called {called}", origin="harness")

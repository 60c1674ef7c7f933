"""SWE-agent's `.traj` files."""

from remory.history.formats import openai
from remory.history.formats.blocks import parts_of, thought_of
from remory.history.formats.fields import Record, children, optional, required, text
from remory.history.formats.reading import Log, Reading, Reply, simplest
from remory.history.messages import Message

_MARKS = {"message_type", "tool_call_ids", "is_demo"}


def recognises(log: Log) -> bool:
    return any(
        ("role" in record and (_MARKS & record.keys() or {"thought", "action"} <= record.keys()))
        or ("role" in record and "agent" in record and "history" in log.envelope)
        or {"response", "action", "observation"} <= record.keys()
        for record in log.objects()
    )


def read(log: Log, reading: Reading) -> None:
    if "role" not in next(log.objects()):
        _read_steps(log, reading)
        return
    last: Message = {}
    for entry in reading.each(log.records, "message"):
        message = _as_message(entry, reading)
        if entry.get("is_demo") or entry.get("message_type") == "demonstration":
            message["origin"] = "harness"
        elif message["role"] == "user" and last.get("role") == "assistant" and "origin" not in last:
            message["origin"] = "observation"
        if message["role"] == "tool" and not message["tool_call_id"]:
            message["tool_call_id"] = _last_call_id(last)
        openai.check_message(message)
        reading.keep(last := message)
    # The history stops before the answer to the last command, which only the trajectory has.
    steps = children(log.envelope, "trajectory")
    if last.get("role") == "assistant" and steps and text(steps[-1], "response") == (last["content"] or ""):
        reading.result(_last_call_id(last), text(steps[-1], "observation"))


def _as_message(entry: Record, reading: Reading) -> Message:
    role, parts = required(entry, "role", str), parts_of(entry.get("content"), reading)
    if role == "assistant":
        reply = Reply(parts=parts, calls=children(entry, "tool_calls"))
        thoughts = [thought_of(block) for block in children(entry, "thinking_blocks")]
        reply.think(text(entry, "reasoning_content") or "\n\n".join(thoughts))
        return reply.as_message()
    message = {"role": role, "content": simplest(parts)}
    call_ids = optional(entry, "tool_call_ids", list) or [entry.get("tool_call_id")]
    return message | {"tool_call_id": call_ids[0]} if role == "tool" else message


def _last_call_id(message: Message) -> str | None:
    return message["tool_calls"][-1].get("id") if message.get("tool_calls") else None


def _read_steps(log: Log, reading: Reading) -> None:
    reading.notes.append("The file has steps but no history, so the system prompt and the task are missing.")
    for step in reading.each(log.records, "step"):
        reading.add("assistant", text(step, "response", "action"))
        reading.result(None, text(step, "observation"))

"""SWE-agent's `.traj` files, which hold a history of messages, a trajectory of steps, or both."""

from remory.history.formats import openai
from remory.history.formats.blocks import parts_of, signed_reasoning_of, thought_of
from remory.history.formats.fields import Record, children, optional, required, text
from remory.history.formats.reading import Reading, Reply, simplest
from remory.history.messages import Message
from remory.transcripts.log import Log

_TELLTALE_KEYS = {"message_type", "tool_call_ids", "is_demo"}
_STEP_KEYS = {"response", "action", "observation"}


def recognises(log: Log) -> bool:
    return any(
        _is_history_entry(record, log.envelope) or record.keys() >= _STEP_KEYS
        for record in log.objects()
    )


def read(log: Log, reading: Reading) -> None:
    if "role" in next(log.objects()):
        _read_history(log, reading)
    else:
        _read_steps(log, reading)


def _is_history_entry(record: Record, envelope: Record) -> bool:
    return "role" in record and (
        any(key in record for key in _TELLTALE_KEYS)
        or ("thought" in record and "action" in record)
        or ("agent" in record and "history" in envelope)
    )


def _read_history(log: Log, reading: Reading) -> None:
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
        reading.keep(message)
        last = message

    # The history stops before the answer to the last command, which only the trajectory has.
    steps = children(log.envelope, "trajectory")
    if steps and last.get("role") == "assistant":
        last_step = steps[-1]
        if text(last_step, "response") == (last["content"] or ""):
            reading.result(_last_call_id(last), text(last_step, "observation"))


def _as_message(entry: Record, reading: Reading) -> Message:
    role = required(entry, "role", str)
    parts = parts_of(entry.get("content"), reading)
    if role == "assistant":
        reply = Reply(parts=parts, calls=children(entry, "tool_calls"))
        thoughts = []
        for block in children(entry, "thinking_blocks"):
            thoughts.append(thought_of(block))
            reply.signed += signed_reasoning_of(block)
        reply.think(text(entry, "reasoning_content") or "\n\n".join(thoughts))
        return reply.as_message()
    message: Message = {"role": role, "content": simplest(parts)}
    call_ids = optional(entry, "tool_call_ids", list)
    if role == "tool":
        message["tool_call_id"] = call_ids[0] if call_ids else entry.get("tool_call_id")
    return message


def _last_call_id(message: Message) -> str | None:
    return message["tool_calls"][-1].get("id") if message.get("tool_calls") else None


def _read_steps(log: Log, reading: Reading) -> None:
    reading.notes.append(
        "The file has steps but no history, so the system prompt and the task are missing."
    )
    for step in reading.each(log.records, "step"):
        reading.add("assistant", text(step, "response", "action"))
        reading.result(None, text(step, "observation"))

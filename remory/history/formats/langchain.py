"""LangChain messages, as `dumpd` or `messages_to_dict` writes them, or as the objects' fields."""

from typing import Any

from remory.history.formats.blocks import add_to_reply, blocks_of, output_parts, parts_of
from remory.history.formats.fields import Record, child, children, optional, required, tag, text
from remory.history.formats.reading import Reading

_ROLES = {
    "human": "user",
    "ai": "assistant",
    "system": "system",
    "tool": "tool",
    "function": "function",
}
_KINDS = (*_ROLES, "chat", "remove")
_CALL_BLOCKS = (
    "tool_use",
    "tool_call",
    "function_call",
    "custom_tool_call",
    "invalid_tool_call",
    "tool_call_chunk",
)
_SERVER_CALL_BLOCKS = ("server_tool_call", "server_tool_result")
_SERVER_CALL_SUFFIXES = ("_tool_use", "_tool_result", "_search_call")
_IS_ERROR_BY_STATUS = {"error": True, "success": False}


def is_message(record: Record) -> bool:
    """Tell whether the record is a LangChain message, by its class, its role or its calls."""
    if "role" not in record:
        has_fields = "lc" in record or "data" in record or "content" in record
        return has_fields and _kind_of(record) in _KINDS
    calls = record.get("tool_calls")
    has_own_calls = isinstance(calls, list) and any(_is_langchain_call(call) for call in calls)
    return has_own_calls or record["role"] in ("human", "ai")


def read_message(record: Record, reading: Reading) -> None:
    fields = record if "content" in record else child(record, "kwargs") or child(record, "data")
    kind = _kind_of(record)
    extra = child(fields, "additional_kwargs")
    role = text(fields, "role") or kind
    role = _ROLES.get(role, role)
    if kind == "remove":
        reading.skipped["RemoveMessage"] += 1
    elif role == "assistant":
        _read_reply(fields, reading)
    elif role == "tool":
        _read_result(required(fields, "tool_call_id", str), fields, reading)
    elif role == "function":
        _read_result(_last_call_id(reading), fields, reading)
    else:
        is_summary = role == "user" and extra.get("lc_source") == "summarization"
        parts = parts_of(fields.get("content"), reading)
        reading.add(role, parts, origin="summary" if is_summary else None)


def _is_langchain_call(call: Any) -> bool:
    return bool(tag(call, "name")) and "args" in call and "function" not in call


def _kind_of(record: Record) -> str:
    """Return the message's class in short: `ai` for `AIMessage` and `AIMessageChunk`."""
    class_path = record.get("id")
    if "lc" in record and isinstance(class_path, list) and class_path:
        name = str(class_path[-1])
    else:
        name = tag(record)
    return name.removesuffix("Chunk").removesuffix("Message").lower()


def _read_reply(fields: Record, reading: Reading) -> None:
    reply = reading.reply()
    extra = child(fields, "additional_kwargs")
    calls = children(fields, "tool_calls") + children(fields, "invalid_tool_calls")
    if not calls:
        calls = children(extra, "tool_calls")
    if not calls and extra.get("function_call"):
        calls = [child(extra, "function_call")]

    reply.think(tag(extra, "reasoning_content"))
    for block in blocks_of(fields.get("content")):
        kind = tag(block)
        if calls and kind in _CALL_BLOCKS:
            continue  # The content repeats each call in the provider's own form.
        if kind in _SERVER_CALL_BLOCKS or kind.endswith(_SERVER_CALL_SUFFIXES):
            # What the provider ran needs no answer from the agent, so it must not look like an
            # open call.
            reply.say(output_parts(block, reading))
        else:
            add_to_reply(block, reply, reading)

    for call in calls:
        function = child(call, "function") or call
        call_id = text(call, "id") or reading.make_id()
        arguments = function.get("args", function.get("arguments"))
        reply.call(call_id, text(function, "name") or "unnamed", arguments)


def _read_result(call_id: str | None, fields: Record, reading: Reading) -> None:
    content = output_parts(fields.get("content"), reading)
    is_error = _IS_ERROR_BY_STATUS.get(tag(fields, "status"))
    reading.result(call_id, content, name=optional(fields, "name", str), is_error=is_error)


def _last_call_id(reading: Reading) -> str | None:
    reply = reading.open_reply
    return reply.calls[-1]["id"] if reply and reply.calls else None

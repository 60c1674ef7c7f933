"""LangChain messages: as `dumpd` writes them, as `messages_to_dict` does, or as the objects' own fields."""

from remory.history.formats.blocks import add_to_reply, blocks_of, output_parts, parts_of
from remory.history.formats.fields import Record, child, children, optional, required, tag, text
from remory.history.formats.reading import Reading

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "function"}
_KINDS = (*_ROLES, "chat", "remove")
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call", "custom_tool_call", "invalid_tool_call", "tool_call_chunk")
_SERVER_CALL_BLOCKS = ("server_tool_call", "server_tool_result")
_OUTCOMES = {"error": True, "success": False}


def is_message(record: Record) -> bool:
    if "role" not in record:
        return _kind_of(record) in _KINDS and ("lc" in record or "data" in record or "content" in record)
    calls = record.get("tool_calls")
    has_own_calls = isinstance(calls, list) and any(
        tag(c, "name") and "args" in c and "function" not in c for c in calls
    )
    return has_own_calls or record["role"] in ("human", "ai")


def read_message(record: Record, reading: Reading) -> None:
    fields = record if "content" in record else child(record, "kwargs") or child(record, "data")
    kind, extra = _kind_of(record), child(fields, "additional_kwargs")
    role = text(fields, "role") or kind
    role = _ROLES.get(role, role)
    if kind == "remove":
        reading.skipped["RemoveMessage"] += 1
    elif role == "assistant":
        _read_reply(fields, reading)
    elif role in ("tool", "function"):
        call_id = required(fields, "tool_call_id", str) if role == "tool" else _last_call_id(reading)
        content, is_error = output_parts(fields.get("content"), reading), _OUTCOMES.get(tag(fields, "status"))
        reading.result(call_id, content, name=optional(fields, "name", str), is_error=is_error)
    else:
        origin = "summary" if role == "user" and extra.get("lc_source") == "summarization" else None
        reading.add(role, parts_of(fields.get("content"), reading), origin=origin)


def _kind_of(record: Record) -> str:
    path = record.get("id")
    name = str(path[-1]) if "lc" in record and isinstance(path, list) and path else tag(record)
    return name.removesuffix("Chunk").removesuffix("Message").lower()


def _read_reply(fields: Record, reading: Reading) -> None:
    reply, extra = reading.reply(), child(fields, "additional_kwargs")
    calls = children(fields, "tool_calls") + children(fields, "invalid_tool_calls") or children(extra, "tool_calls")
    if not calls and extra.get("function_call"):
        calls = [child(extra, "function_call")]
    reply.think(tag(extra, "reasoning_content"))
    for block in blocks_of(fields.get("content")):
        kind = tag(block)
        if kind in _SERVER_CALL_BLOCKS or kind.endswith(("_tool_use", "_tool_result", "_search_call")):
            # What the provider ran needs no answer from the agent, so it must not look like an open call.
            reply.say(output_parts(block, reading))
        elif not (calls and kind in _CALL_BLOCKS):  # The content repeats each call in the provider's own form.
            add_to_reply(block, reply, reading)
    for call in calls:
        function = child(call, "function") or call
        arguments = function.get("args", function.get("arguments"))
        reply.call(text(call, "id") or reading.make_id(), text(function, "name") or "unnamed", arguments)


def _last_call_id(reading: Reading) -> str | None:
    return reading.open_reply.calls[-1]["id"] if reading.open_reply and reading.open_reply.calls else None

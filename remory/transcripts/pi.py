"""The pi coding agent's session logs, with and without parent links, and its JSON event stream."""

import re

from remory.history.formats import anthropic
from remory.history.formats.blocks import blocks_of, parts_of, signed_reasoning_of
from remory.history.formats.fields import Record, embedded_json, optional, required, tag, text
from remory.history.formats.reading import Reading, plain_text
from remory.history.signatures import Detail, redacted_thinking, signed_thinking, thought_signature
from remory.transcripts.log import Log, Node

_MESSAGES = ("message", "message_end")
_BOOKKEEPING = {
    *("session", "session_info", "model_change", "thinking_level_change", "label", "custom"),
    *("agent_start", "agent_end", "turn_start", "turn_end", "message_start", "message_update"),
    *("tool_execution_start", "tool_execution_update", "tool_execution_end"),
}
_OWN_ROLES = ("toolResult", "bashExecution")
_THINKING_APIS = ("anthropic-messages", "bedrock-converse-stream")
_EXIT_CODE = re.compile(r"Command exited with code (-?\d{1,9})\s*\Z")


def recognises(log: Log) -> bool:
    """Tell pi's logs from other agents', which wrap their messages in the same way."""
    messages = [_message_in(record) for record in log.objects()]
    has_header = any(tag(record) == "session" for record in log.objects())
    return any(_is_own(message) or (has_header and message) for message in messages)


def tips(log: Log) -> list[Node]:
    """Return the end of each branch, the newest first."""
    by_id: dict[str, Node] = {}
    ends: dict[Node, None] = {}
    header = None
    last = None
    for record in log.records:
        if tag(record) == "session":
            node = Node(record, None)
            header = node
        elif isinstance(record, dict) and record.get("parentId", "") is None:
            node = Node(record, header)
        else:
            node = Node(record, by_id.get(tag(record, "parentId"), last))
        entry_id = tag(record, "id")
        if entry_id:
            by_id[entry_id] = node
        if node.parent:
            ends.pop(node.parent, None)
        ends[node] = None
        last = node
    return list(reversed(ends))


def read(log: Log, reading: Reading) -> None:
    for record in reading.each(log.records, "record"):
        kind = tag(record)
        if "role" in record:
            _read_message(record, reading)
        elif kind in _MESSAGES:
            _read_message(required(record, "message", dict), reading)
        elif kind in ("compaction", "branch_summary"):
            reading.add("user", required(record, "summary", str), origin="summary")
        elif kind == "custom_message":
            reading.add("user", parts_of(record.get("content"), reading), origin="harness")
        else:
            reading.leave_out(record, _BOOKKEEPING)


def _message_in(record: Record) -> Record:
    """Return the message that a record wraps, or a bare result, or else an empty object."""
    message = record.get("message")
    if tag(record) in _MESSAGES and isinstance(message, dict):
        return message
    return record if record.get("role") == "toolResult" else {}


def _is_own(message: Record) -> bool:
    content = message.get("content")
    has_call = isinstance(content, list) and any(tag(block) == "toolCall" for block in content)
    return has_call or "stopReason" in message or tag(message, "role") in _OWN_ROLES


def _read_message(message: Record, reading: Reading) -> None:
    role = required(message, "role", str)
    if role == "assistant":
        _read_reply(message, reading)
    elif role == "toolResult":
        _read_result(message, reading)
    elif role == "bashExecution":
        notice = f"The user ran `{text(message, 'command')}`\n{text(message, 'output')}"
        reading.add("user", notice, origin="harness", exit_code=optional(message, "exitCode", int))
    elif role in ("compactionSummary", "branchSummary"):
        reading.add("user", required(message, "summary", str), origin="summary")
    elif role in ("custom", "hookMessage"):
        reading.add("user", parts_of(message.get("content"), reading), origin="harness")
    elif role in ("user", "system"):
        reading.add(role, parts_of(message.get("content"), reading))
    else:
        reading.leave_out(message, kind=f"{role} message")


def _read_reply(message: Record, reading: Reading) -> None:
    turn = object()
    reply = reading.reply(turn)  # An aborted reply may be empty, and is counted even so.
    for block in blocks_of(message.get("content")):
        reply.signed += _signed_reasoning(block, tag(message, "api"))
    anthropic.read_reply(message.get("content"), reading, turn)
    stop_reason = text(message, "stopReason")
    if stop_reason in ("aborted", "error"):
        cause = text(message, "errorMessage") or stop_reason
        reading.add("user", f"[The reply ended early: {cause}]", origin="harness")


def _signed_reasoning(block: Record, api: str) -> list[Detail]:
    """Read a block's signature, which pi keeps in one field whatever the provider makes of it."""
    if tag(block) == "toolCall" and api.startswith("google"):
        return thought_signature(tag(block, "thoughtSignature"), tag(block, "id"))
    signature = tag(block, "thinkingSignature")
    if api in _THINKING_APIS and block.get("redacted"):
        return redacted_thinking(signature)
    if api in _THINKING_APIS:
        return signed_thinking(tag(block, "thinking"), signature)
    responses_item = embedded_json(signature)
    return signed_reasoning_of(responses_item) if tag(responses_item) == "reasoning" else []


def _read_result(message: Record, reading: Reading) -> None:
    parts = parts_of(message.get("content"), reading)
    is_error = optional(message, "isError", bool)
    found = _EXIT_CODE.search(plain_text(parts)[-100:]) if is_error else None
    exit_code = int(found[1]) if found else None
    call_id = required(message, "toolCallId", str)
    name = optional(message, "toolName", str)
    reading.result(call_id, parts, name=name, is_error=is_error, exit_code=exit_code)

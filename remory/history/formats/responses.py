"""Items of OpenAI's Responses API, where reasoning, each call and each result is an item of its own."""

import re
from typing import Any

from remory.history.formats.blocks import data_part, image_part, output_parts, parts_of, thought_of
from remory.history.formats.fields import Record, child, children, embedded_json, optional, required, tag, text
from remory.history.formats.reading import Content, Reading, Reply, plain_text
from remory.history.messages import RESULT_ROLES

COMPACTIONS = ("compaction", "compaction_summary")
ENCRYPTED_SUMMARY = "[An encrypted summary of the earlier conversation, which only its provider can read.]"

_PARTS = ("input_text", "output_text", "input_image", "input_file")
_BOOKKEEPING = {
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "additional_tools", "ghost_snapshot"),
    *("compaction_trigger", "configuration_update", "current_time_reminder", "reasoning_deadline"),
}
_NOT_ARGUMENTS = ("type", "id", "call_id", "status", "name", "output", "outputs", "result", "results", "error")
# The header that Codex puts above a command's output.
_EXIT_CODE = re.compile(r"(?:(?:Chunk ID|Wall time): .*\n){0,2}(?:Exit code:|Process exited with code) (-?\d{1,9})\b")


def is_item(record: Record) -> bool:
    """A message whose content is a string is an OpenAI chat message too, and is left as one."""
    kind, content = tag(record), record.get("content")
    if "role" in record:
        is_chats = record["role"] in RESULT_ROLES or record.get("tool_calls")
        return not is_chats and isinstance(content, list) and any(tag(part) in _PARTS for part in content)
    return kind.endswith(("_call", "_output")) or kind in ("reasoning", *COMPACTIONS, *_BOOKKEEPING)


def read_item(item: Record, reading: Reading) -> None:
    kind = tag(item) or "message"
    if kind == "message" and item.get("role") == "assistant":
        _reply_to_write_in(reading).say(parts_of(item.get("content"), reading))
    elif kind == "message":
        reading.add(required(item, "role", str), parts_of(item.get("content"), reading))
    elif kind == "reasoning" and (thought := thought_of(item)):
        _reply_to_write_in(reading).think(thought)
    elif kind == "reasoning":
        reading.skipped["encrypted reasoning"] += 1
    elif kind.endswith("_call") or kind == "program":
        _read_call(item, reading)
    elif kind.endswith("_output"):
        _read_output(text(item, "call_id", "id"), item, *_output_of(item, reading), reading)
    elif kind in COMPACTIONS:
        reading.add("user", ENCRYPTED_SUMMARY, origin="summary")
    else:
        (reading.skipped if kind in _BOOKKEEPING else reading.unknown)[kind] += 1


def _reply_to_write_in(reading: Reading) -> Reply:
    """A finished answer is never extended by more text, so that a longer history begins with the shorter one."""
    if reading.open_reply and reading.open_reply.parts and not reading.open_reply.calls:
        reading.open_reply = None
    return reading.reply("response")


def _read_call(item: Record, reading: Reading) -> None:
    kind = item["type"]
    call_id = text(item, "call_id", "id") or reading.make_id()
    name = required(item, "name", str) if kind == "function_call" else text(item, "name") or kind.removesuffix("_call")
    rest = {key: value for key, value in item.items() if key not in _NOT_ARGUMENTS}
    arguments = next((item[key] for key in ("arguments", "action", "operation") if key in item), rest)
    reading.reply("response").call(call_id, name, arguments)
    if item.get("call_id") or kind in ("function_call", "custom_tool_call", "local_shell_call"):
        return
    # A tool that ran at the provider has its outcome in the same item.
    outcome = next((item[key] for key in ("error", "output", "outputs", "results", "result") if item.get(key)), None)
    if kind == "image_generation_call" and isinstance(outcome, str):
        outcome = [image_part(f"data:image/{text(item, 'output_format') or 'png'};base64,{outcome}")]
    _read_output(call_id, item, output_parts(outcome or text(item, "status"), reading), None, reading)


def _read_output(call_id: str, item: Record, content: Content, exit_code: int | None, reading: Reading) -> None:
    is_error = tag(item, "status") == "failed" or bool(item.get("error")) or None
    reading.result(call_id, content, is_error=is_error, exit_code=exit_code)
    reading.open_reply = None


def _output_of(item: Record, reading: Reading) -> tuple[Content, int | None]:
    if "output" not in item:
        return [data_part({key: item[key] for key in item if key not in ("type", "id", "call_id")})], None
    output = item["output"]
    if item["type"] == "shell_call_output" and isinstance(output, list):
        runs = children(item, "output")
        codes = [optional(child(run, "outcome"), "exit_code", int) for run in runs]
        printed = "\n".join(text(run, "stdout") + text(run, "stderr") for run in runs)
        return printed, next(filter(None, codes), codes[-1] if codes else None)
    if _is_wrapped(wrapped := embedded_json(output)):
        return wrapped["output"], wrapped["metadata"]["exit_code"]
    parts = output_parts([output] if tag(output) == "computer_screenshot" else output, reading)
    found = _EXIT_CODE.match(plain_text(parts))
    return parts, int(found[1]) if found else None


def _is_wrapped(output: Any) -> bool:
    return (
        isinstance(output, dict)
        and output.keys() == {"output", "metadata"}
        and isinstance(output["output"], str)
        and isinstance(output["metadata"], dict)
        and type(output["metadata"].get("exit_code")) is int
    )

"""OpenAI's Responses API, where reasoning, each call and each result is an item of its own."""

import re
from typing import Any

from remory.history.formats.blocks import (
    data_part,
    image_part,
    output_parts,
    parts_of,
    signed_reasoning_of,
    thought_of,
)
from remory.history.formats.fields import (
    Record,
    child,
    children,
    embedded_json,
    first_present,
    optional,
    required,
    tag,
    text,
)
from remory.history.formats.reading import Content, Reading, Reply, plain_text
from remory.history.messages import RESULT_ROLES

COMPACTIONS = ("compaction", "compaction_summary")
ENCRYPTED_SUMMARY = (
    "[An encrypted summary of the earlier conversation, which only its provider can read.]"
)

_PARTS = ("input_text", "output_text", "input_image", "input_file")
_BOOKKEEPING = {
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "additional_tools"),
    *("ghost_snapshot", "compaction_trigger", "configuration_update", "current_time_reminder"),
    "reasoning_deadline",
}
_CLIENT_CALLS = ("function_call", "custom_tool_call", "local_shell_call")
_ID_KEYS = ("type", "id", "call_id")
_OUTCOME_KEYS = ("error", "output", "outputs", "results", "result")
_NOT_ARGUMENTS = (*_ID_KEYS, "status", "name", *_OUTCOME_KEYS)
# The header that Codex puts above a command's output.
_EXIT_CODE = re.compile(
    r"(?:(?:Chunk ID|Wall time): .*\n){0,2}"
    r"(?:Exit code:|Process exited with code) (-?\d{1,9})\b"
)


def is_item(record: Record) -> bool:
    """Tell whether the record is a Responses item.

    A message whose content is a string is an OpenAI chat message too, and is left as one.
    """
    if "role" not in record:
        kind = tag(record)
        is_call_or_output = kind.endswith(("_call", "_output"))
        return is_call_or_output or kind in ("reasoning", *COMPACTIONS, *_BOOKKEEPING)
    if record["role"] in RESULT_ROLES or record.get("tool_calls"):
        return False
    content = record.get("content")
    return isinstance(content, list) and any(tag(part) in _PARTS for part in content)


def read_item(item: Record, reading: Reading) -> None:
    """Add one item. The reasoning, text and calls of one response join in a single reply."""
    kind = tag(item) or "message"
    if kind == "message" and item.get("role") == "assistant":
        _reply_to_write_in(reading).say(parts_of(item.get("content"), reading))
    elif kind == "message":
        reading.add(required(item, "role", str), parts_of(item.get("content"), reading))
    elif kind == "reasoning":
        _read_reasoning(item, reading)
    elif kind.endswith("_call") or kind == "program":
        _read_call(item, reading)
    elif kind.endswith("_output"):
        call_id = text(item, "call_id", "id")
        content, exit_code = _output_of(item, reading)
        _add_result(call_id, item, content, exit_code, reading)
    elif kind in COMPACTIONS:
        reading.add("user", ENCRYPTED_SUMMARY, origin="summary")
    else:
        reading.leave_out(item, _BOOKKEEPING)


def _reply_to_write_in(reading: Reading) -> Reply:
    """Return the open reply, or a new one if that is a finished answer.

    A finished answer is never extended, so that a longer history begins with the shorter one.
    """
    if reading.open_reply and reading.open_reply.parts and not reading.open_reply.calls:
        reading.open_reply = None
    return reading.reply("response")


def _read_reasoning(item: Record, reading: Reading) -> None:
    thought = thought_of(item)
    signed = signed_reasoning_of(item)
    # An item without text must not start a reply: stored hashes rest on where replies are split.
    reading.signed_ahead += signed
    if thought:
        _reply_to_write_in(reading).think(thought)
    elif not signed:
        reading.skipped["encrypted reasoning"] += 1


def _read_call(item: Record, reading: Reading) -> None:
    kind = item["type"]
    call_id = text(item, "call_id", "id") or reading.make_id()
    if kind == "function_call":
        name = required(item, "name", str)
    else:
        name = text(item, "name") or kind.removesuffix("_call")
    other_fields = {key: value for key, value in item.items() if key not in _NOT_ARGUMENTS}
    arguments = first_present(item, "arguments", "action", "operation", default=other_fields)
    reading.reply("response").call(call_id, name, arguments)
    if item.get("call_id") or kind in _CLIENT_CALLS:
        return

    # A tool that ran at the provider has its outcome in the same item.
    outcome = next((item[key] for key in _OUTCOME_KEYS if item.get(key)), None)
    if kind == "image_generation_call" and isinstance(outcome, str):
        image_format = text(item, "output_format") or "png"
        outcome = [image_part(f"data:image/{image_format};base64,{outcome}")]
    content = output_parts(outcome or text(item, "status"), reading)
    _add_result(call_id, item, content, None, reading)


def _add_result(
    call_id: str, item: Record, content: Content, exit_code: int | None, reading: Reading
) -> None:
    has_failed = tag(item, "status") == "failed" or bool(item.get("error"))
    reading.result(call_id, content, is_error=has_failed or None, exit_code=exit_code)
    reading.open_reply = None


def _output_of(item: Record, reading: Reading) -> tuple[Content, int | None]:
    """Return an output item's content, and its exit code if it states one."""
    if "output" not in item:
        fields = {key: value for key, value in item.items() if key not in _ID_KEYS}
        return [data_part(fields)], None
    output = item["output"]
    if item["type"] == "shell_call_output" and isinstance(output, list):
        return _shell_output(children(item, "output"))
    parsed = embedded_json(output)
    if _is_output_with_metadata(parsed):
        return parsed["output"], parsed["metadata"]["exit_code"]
    if tag(output) == "computer_screenshot":
        output = [output]
    parts = output_parts(output, reading)
    header = _EXIT_CODE.match(plain_text(parts))
    return parts, int(header[1]) if header else None


def _shell_output(runs: list[Record]) -> tuple[str, int | None]:
    """Join what several commands printed. The exit code is the first failure's, or the last."""
    exit_code = None
    for run in runs:
        code = optional(child(run, "outcome"), "exit_code", int)
        exit_code = exit_code or code
    printed = "\n".join(text(run, "stdout") + text(run, "stderr") for run in runs)
    return printed, exit_code


def _is_output_with_metadata(output: Any) -> bool:
    return (
        isinstance(output, dict)
        and output.keys() == {"output", "metadata"}
        and isinstance(output["output"], str)
        and isinstance(output["metadata"], dict)
        and type(output["metadata"].get("exit_code")) is int
    )

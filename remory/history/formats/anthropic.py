"""Anthropic Messages, where calls and results are blocks inside the content."""

from collections.abc import Callable
from itertools import groupby

from remory.history.formats.blocks import add_to_reply, blocks_of, output_parts, parts_of
from remory.history.formats.fields import Record, optional, required, tag, text
from remory.history.formats.reading import Part, Reading
from remory.history.messages import MEDIA_PARTS, TEXT_PARTS

_ROLES = ("user", "assistant", "system", "developer")


def is_message(record: Record) -> bool:
    """Tell whether the record is a message with blocks that OpenAI chat does not have.

    A message of text alone is an OpenAI message too, and is left as one.
    """
    content = record.get("content")
    return (
        tag(record, "role") in _ROLES
        and not record.get("tool_calls")
        and isinstance(content, list)
        and any(tag(block) not in (*TEXT_PARTS, *MEDIA_PARTS) for block in content)
    )


def read_message(record: Record, reading: Reading) -> None:
    """Add one message. The results in it become messages of their own, ahead of its text."""
    if record["role"] == "assistant":
        read_reply(record["content"], reading, turn=object())
        return
    blocks = blocks_of(record["content"])
    for block in blocks:
        if is_result(block):
            read_result(block, reading)
    add_turns(record["role"], blocks, reading, lambda part: None)


def read_reply(content: object, reading: Reading, turn: object) -> None:
    """Add an assistant's blocks to the reply that `turn` identifies."""
    for block in blocks_of(content):
        if is_result(block):
            # A tool that ran at the provider is answered inside the reply.
            read_result(block, reading)
            reading.open_reply = None
        elif tag(block) == "compaction":
            reading.add("user", text(block, "content"), origin="summary")
        else:
            add_to_reply(block, reading.reply(turn), reading)


def is_result(block: Record) -> bool:
    return tag(block).endswith("tool_result")


def read_result(block: Record, reading: Reading, exit_code: int | None = None) -> None:
    """Add a result block as a tool message. A provider's own tool states its own exit code."""
    content = block.get("content")
    is_error = optional(block, "is_error", bool)
    if isinstance(content, dict):
        exit_code = optional(content, "return_code", int)
        is_error = tag(content).endswith("_error") or is_error
    call_id = required(block, "tool_use_id", str)
    reading.result(call_id, output_parts(content, reading), is_error=is_error, exit_code=exit_code)


def add_turns(
    role: str, blocks: list[Record], reading: Reading, origin_of: Callable[[Part], str | None]
) -> None:
    """Add all blocks but the results, as one turn for each run of parts with the same origin."""
    parts = parts_of([block for block in blocks if not is_result(block)], reading)
    for origin, run in groupby(parts, origin_of):
        reading.add(role, list(run), origin=origin)

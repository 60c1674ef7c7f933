"""Codex rollouts: Responses items, each in an envelope or, in early versions, bare."""

import re
from typing import Any

from remory.history.formats import anthropic, responses
from remory.history.formats.blocks import blocks_of
from remory.history.formats.fields import Record, child, required, tag, text
from remory.history.formats.reading import Log, Part, Reading
from remory.transcripts.branches import Node

_HARNESS = re.compile(
    r"\s*(# AGENTS\.md instructions|<(environment_context|user_instructions|user_shell_command|user_action"
    r"|turn_aborted|subagent_notification|skill)>)"
)
_SUMMARY = re.compile(r"Another language model started to solve this problem|You were originally given instructions")


def recognises(log: Log) -> bool:
    return {"session", "items"} <= log.envelope.keys() or any(
        (tag(record) in ("session_meta", "response_item") and "payload" in record)
        or "record_type" in record
        or _is_early_header(record)
        for record in log.objects()
    )


def tips(log: Log) -> list[Node]:
    """The conversation as it ended, then what each rollback left behind."""
    last: Node | None = None
    before_prompts: list[Node | None] = []
    abandoned: list[Node] = []
    for record in log.records:
        payload = record.get("payload") if isinstance(record, dict) else None
        if _is_prompt(payload):
            before_prompts.append(last)
        elif isinstance(payload, dict) and tag(payload) == "thread_rolled_back" and last and before_prompts:
            num_turns = payload.get("num_turns")
            if isinstance(num_turns, int) and num_turns > 0:
                abandoned.append(last)
                last = before_prompts[-num_turns:][0]
                del before_prompts[-num_turns:]
        last = Node(record, last)
    return [*([last] if last else []), *reversed(abandoned)]


def read(log: Log, reading: Reading) -> None:
    for record in reading.each(log.records, "record"):
        kind = tag(record)
        if kind == "response_item":
            _read_item(required(record, "payload", dict), reading)
        elif kind == "session_meta" or _is_early_header(record):
            _read_header(child(record, "payload") or record, reading)
        elif kind == "compacted":
            summary = text(child(record, "payload"), "message") or responses.ENCRYPTED_SUMMARY
            reading.add("user", summary, origin="summary")
        elif kind in ("event_msg", "turn_context") or "record_type" in record:
            # Events repeat the items for the screen.
            reading.skipped[kind or "state"] += 1
        elif "payload" in record or not (kind or "role" in record):
            reading.unknown[kind or "untyped"] += 1
        else:
            _read_item(record, reading)


def _is_early_header(record: Record) -> bool:
    return "type" not in record and {"id", "timestamp", "instructions"} <= record.keys()


def _is_prompt(item: Any) -> bool:
    content = item.get("content") if tag(item, "role") == "user" else None
    return isinstance(content, list) and not all(map(_origin_of, content))


def _read_header(header: Record, reading: Reading) -> None:
    base = header.get("base_instructions")
    instructions = tag(base, "text") or tag(header, "base_instructions") or text(header, "instructions")
    if instructions and not len(reading):
        reading.add("system", instructions)
    else:
        reading.skipped["session_meta"] += 1


def _read_item(item: Record, reading: Reading) -> None:
    if item.get("role") == "user":
        anthropic.add_turns("user", blocks_of(item.get("content")) or blocks_of(""), reading, _origin_of)
    else:
        responses.read_item(item, reading)


def _origin_of(part: Part) -> str | None:
    words = tag(part, "text")
    return "harness" if _HARNESS.match(words) else "summary" if _SUMMARY.match(words) else None

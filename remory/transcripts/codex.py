"""Codex rollouts: Responses items, each in an envelope or, in early versions, bare."""

import re
from typing import Any

from remory.history.formats import anthropic, responses
from remory.history.formats.blocks import blocks_of
from remory.history.formats.fields import Record, child, required, tag, text
from remory.history.formats.reading import Part, Reading
from remory.transcripts.log import Log, Node

# How the texts begin that Codex itself writes into user turns.
_HARNESS = re.compile(
    r"\s*(# AGENTS\.md instructions|<(environment_context|user_instructions|user_shell_command"
    r"|user_action|turn_aborted|subagent_notification|skill)>)"
)
_SUMMARY = re.compile(
    r"Another language model started to solve this problem|You were originally given instructions"
)


def recognises(log: Log) -> bool:
    if "session" in log.envelope and "items" in log.envelope:
        return True
    return any(_is_codex_record(record) for record in log.objects())


def tips(log: Log) -> list[Node]:
    """Return the end of the conversation, and then the end of what each rollback left behind."""
    last: Node | None = None
    before_prompts: list[Node | None] = []
    abandoned: list[Node] = []
    for record in log.records:
        payload = record.get("payload") if isinstance(record, dict) else None
        num_turns = _num_turns_rolled_back(payload)
        if _is_prompt(payload):
            before_prompts.append(last)
        elif num_turns > 0 and last and before_prompts:
            abandoned.append(last)
            first_undone = max(len(before_prompts) - num_turns, 0)
            last = before_prompts[first_undone]
            del before_prompts[first_undone:]
        last = Node(record, last)
    return [last, *reversed(abandoned)] if last else []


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
        elif kind in ("event_msg", "turn_context") or _is_early_state(record):
            # Events repeat the items for the screen.
            reading.skipped[kind or "state"] += 1
        elif "payload" not in record and (kind or "role" in record):
            _read_item(record, reading)
        else:
            reading.leave_out(record)


def _is_codex_record(record: Record) -> bool:
    is_envelope = tag(record) in ("session_meta", "response_item") and "payload" in record
    return is_envelope or _is_early_state(record) or _is_early_header(record)


def _is_early_state(record: Record) -> bool:
    return tag(record, "record_type") == "state"


def _is_early_header(record: Record) -> bool:
    return "type" not in record and {"id", "timestamp", "instructions"} <= record.keys()


def _is_prompt(item: Any) -> bool:
    """Tell whether the item holds something that the user wrote."""
    content = item.get("content") if tag(item, "role") == "user" else None
    return isinstance(content, list) and any(_origin_of(part) is None for part in content)


def _num_turns_rolled_back(payload: Any) -> int:
    num_turns = payload.get("num_turns") if tag(payload) == "thread_rolled_back" else None
    return num_turns if isinstance(num_turns, int) else 0


def _read_header(header: Record, reading: Reading) -> None:
    instructions = (
        tag(header.get("base_instructions"), "text")
        or tag(header, "base_instructions")
        or text(header, "instructions")
    )
    if instructions and len(reading) == 0:
        reading.add("system", instructions)
    else:
        reading.skipped["session_meta"] += 1


def _read_item(item: Record, reading: Reading) -> None:
    if item.get("role") == "user":
        blocks = blocks_of(item.get("content")) or blocks_of("")
        anthropic.add_turns("user", blocks, reading, _origin_of)
    else:
        responses.read_item(item, reading)


def _origin_of(part: Part) -> str | None:
    """Return the origin that a part's wording shows, or None for the user's own words."""
    words = tag(part, "text")
    if _HARNESS.match(words):
        return "harness"
    return "summary" if _SUMMARY.match(words) else None

"""Claude Code's session logs, and its `stream-json` output."""

import re
from collections.abc import Iterator
from typing import Any

from remory.history.formats import anthropic
from remory.history.formats.blocks import blocks_of, parts_of
from remory.history.formats.fields import Record, child, required, tag, text
from remory.history.formats.reading import Log, Part, Reading
from remory.transcripts.branches import Node

_BOOKKEEPING = {
    *("summary", "system", "progress", "attachment", "result", "stream_event", "rate_limit_event", "tool_progress"),
    *("file-history-snapshot", "attribution-snapshot", "queue-operation", "permission-mode", "last-prompt"),
    *("custom-title", "ai-title", "tag", "agent-name", "agent-color", "agent-setting", "pr-link", "mode"),
}
_HARNESS = re.compile(
    r"\s*(\[Request interrupted by user|Caveat: The messages below|Stop hook feedback:"
    r"|<(command-(name|message)|local-command-\w+|bash-(input|stdout|stderr)|task-notification"
    r"|user-prompt-submit-hook|ide_\w+)>)"
)
# The arguments of a custom slash command are the user's own words.
_COMMAND_WITH_WORDS = re.compile(r"\s*<command-message>.*<command-args>\s*+[^<]", re.DOTALL)
_SUMMARY = "This session is being continued from a previous conversation"
_EXIT_CODE = re.compile(r"(?:Error: )?Exit code (-?\d{1,9})\b")


def recognises(log: Log) -> bool:
    return any(_is_message(record) for record in log.objects())


def tips(log: Log) -> list[Node]:
    """The main conversation as it ended, then what rewinds left behind, then each subagent's."""
    main: Node | None = None
    abandoned: list[Node] = []
    subagents: dict[str, Node] = {}
    before_prompt: dict[str, Node | None] = {}
    has_main = any(_is_message(record) and not _is_subagents(record) for record in log.objects())
    for record, subagent, follows in _placed(log.records):
        if subagent and has_main:
            subagents[subagent] = Node(record, subagents.get(subagent))
            continue
        # Parallel calls fork the parent links too, and links may dangle. Only a second prompt in one place is a rewind.
        if follows and _is_prompt(record):
            if follows in before_prompt and main:
                abandoned.append(main)
            main = before_prompt.setdefault(follows, main)
        main = Node(record, main)
    return [*([main] if main else []), *reversed(abandoned), *subagents.values()]


def read(log: Log, reading: Reading) -> None:
    seen: set[str] = set()
    for record in reading.each(log.records, "record"):
        kind, uuid = tag(record), text(record, "uuid")
        if uuid and uuid in seen:
            reading.skipped["repeated record"] += 1
        elif kind == "assistant":
            _read_reply(record, reading)
        elif kind == "user":
            _read_user(record, required(record, "message", dict).get("content"), reading)
        elif kind == "system" and record.get("subtype") == "local_command":
            reading.add("user", text(record, "content"), origin="harness")
        elif kind == "attachment" and tag(record.get("attachment")) == "queued_command":
            _read_user(record, record["attachment"].get("prompt"), reading)
        else:
            (reading.skipped if kind in _BOOKKEEPING else reading.unknown)[kind or "untyped"] += 1
        seen.add(uuid)


def _is_message(record: Any) -> bool:
    return tag(record) in ("user", "assistant") and isinstance(record.get("message"), dict)


def _is_subagents(record: Record) -> bool:
    return bool(record.get("isSidechain") or record.get("parent_tool_use_id"))


def _placed(records: list[Any]) -> Iterator[tuple[Any, str, str]]:
    """Each record with its subagent, if any, and the uuid of the message that it follows."""
    subagents: dict[str, str] = {}
    messages: dict[str, str] = {}
    for record in records:
        uuid, parent, subagent = tag(record, "uuid"), tag(record, "parentUuid"), ""
        follows = "" if uuid in messages else messages.get(parent, parent)
        if isinstance(record, dict) and _is_subagents(record):
            subagent = tag(record, "agentId") or tag(record, "parent_tool_use_id") or subagents.get(parent) or uuid
        if uuid:
            subagents[uuid] = subagent
            messages.setdefault(uuid, uuid if _is_message(record) else follows)
        yield record, subagent, follows


def _is_prompt(record: Any) -> bool:
    if tag(record) != "user" or not _is_message(record) or record.get("isMeta") or record.get("isCompactSummary"):
        return False
    content = record["message"].get("content")
    blocks = content if isinstance(content, list) else [{"text": content}]
    return any(tag(block) != "tool_result" and not _origin_of(block) for block in blocks)


def _read_reply(record: Record, reading: Reading) -> None:
    message = required(record, "message", dict)
    if record.get("isApiErrorMessage"):
        reading.add("user", parts_of(message.get("content"), reading), origin="harness")
    else:
        turn = (text(record, "requestId"), message["id"]) if text(message, "id") else object()
        anthropic.read_reply(message.get("content"), reading, turn)


def _read_user(record: Record, content: Any, reading: Reading) -> None:
    blocks = blocks_of(content)
    for block in filter(anthropic.is_result, blocks):
        found = _EXIT_CODE.match(tag(block, "content")) if block.get("is_error") else None
        anthropic.read_result({"is_error": False} | block, reading, exit_code=int(found[1]) if found else None)
    is_meta = record.get("isMeta") or record.get("isSynthetic") or child(record, "attachment").get("isMeta")
    origin = "summary" if record.get("isCompactSummary") else "harness" if is_meta else None
    anthropic.add_turns("user", blocks, reading, lambda part: origin or _origin_of(part))


def _origin_of(part: Part) -> str | None:
    words = tag(part, "text").strip()
    if words.startswith(_SUMMARY):
        return "summary"
    is_reminder = words.startswith("<system-reminder>") and words.endswith("</system-reminder>")
    return "harness" if is_reminder or (_HARNESS.match(words) and not _COMMAND_WITH_WORDS.match(words)) else None

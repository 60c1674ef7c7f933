"""Claude Code's session logs, and its `stream-json` output."""

import re
from collections.abc import Iterator
from typing import Any

from remory.history.formats import anthropic
from remory.history.formats.blocks import blocks_of, parts_of
from remory.history.formats.fields import Record, child, required, tag, text
from remory.history.formats.reading import Part, Reading
from remory.transcripts.log import Log, Node

_BOOKKEEPING = {
    *("summary", "system", "progress", "attachment", "result", "stream_event", "rate_limit_event"),
    *("tool_progress", "file-history-snapshot", "attribution-snapshot", "queue-operation"),
    *("permission-mode", "last-prompt", "custom-title", "ai-title", "tag", "agent-name"),
    *("agent-color", "agent-setting", "pr-link", "mode"),
}
# How the notices and tags begin that Claude Code itself writes into user turns.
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
    return any(_is_message(each) and "content" in each["message"] for each in log.objects())


def tips(log: Log) -> list[Node]:
    """Return the ends of the main conversation, of what rewinds left behind, and of subagents."""
    main: Node | None = None
    abandoned: list[Node] = []
    subagents: dict[str, Node] = {}
    before_prompt: dict[str, Node | None] = {}
    has_main = any(_is_message(each) and not _is_from_subagent(each) for each in log.objects())
    for record, subagent, follows in _with_places(log.records):
        if subagent and has_main:
            subagents[subagent] = Node(record, subagents.get(subagent))
            continue
        # Parallel calls fork the parent links too, and links may dangle. So only a second prompt
        # in one place is a rewind.
        if follows and _is_prompt(record):
            if follows in before_prompt:
                if main:
                    abandoned.append(main)
                main = before_prompt[follows]
            else:
                before_prompt[follows] = main
        main = Node(record, main)
    main_tips = [main] if main else []
    return [*main_tips, *reversed(abandoned), *subagents.values()]


def read(log: Log, reading: Reading) -> None:
    seen: set[str] = set()
    for record in reading.each(log.records, "record"):
        kind = tag(record)
        uuid = text(record, "uuid")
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
            reading.leave_out(record, _BOOKKEEPING)
        seen.add(uuid)


def _is_message(record: Any) -> bool:
    return tag(record) in ("user", "assistant") and isinstance(record.get("message"), dict)


def _is_from_subagent(record: Record) -> bool:
    return bool(record.get("isSidechain") or record.get("parent_tool_use_id"))


def _with_places(records: list[Any]) -> Iterator[tuple[Any, str, str]]:
    """Yield each record with its subagent and the uuid of the message that it follows.

    Either is empty if there is none. A repeated record follows nothing.
    """
    subagent_of: dict[str, str] = {}
    last_message_at: dict[str, str] = {}
    for record in records:
        uuid = tag(record, "uuid")
        parent = tag(record, "parentUuid")
        follows = "" if uuid in last_message_at else last_message_at.get(parent, parent)
        subagent = ""
        if isinstance(record, dict) and _is_from_subagent(record):
            stated = tag(record, "agentId") or tag(record, "parent_tool_use_id")
            subagent = stated or subagent_of.get(parent) or uuid
        if uuid:
            subagent_of[uuid] = subagent
            last_message_at.setdefault(uuid, uuid if _is_message(record) else follows)
        yield record, subagent, follows


def _is_prompt(record: Any) -> bool:
    """Tell whether the record holds something that the user wrote."""
    if tag(record) != "user" or not _is_message(record):
        return False
    if record.get("isMeta") or record.get("isCompactSummary"):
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
    for block in blocks:
        if anthropic.is_result(block):
            result = {"is_error": False} | block
            anthropic.read_result(result, reading, exit_code=_exit_code_of(block))
    origin = _flagged_origin(record)
    anthropic.add_turns("user", blocks, reading, lambda part: origin or _origin_of(part))


def _exit_code_of(result: Record) -> int | None:
    if not result.get("is_error"):
        return None
    found = _EXIT_CODE.match(tag(result, "content"))
    return int(found[1]) if found else None


def _flagged_origin(record: Record) -> str | None:
    """Return the origin that a record's flags give to all of its parts, if any."""
    is_meta = record.get("isMeta") or record.get("isSynthetic")
    is_meta = is_meta or child(record, "attachment").get("isMeta")
    if record.get("isCompactSummary"):
        return "summary"
    return "harness" if is_meta else None


def _origin_of(part: Part) -> str | None:
    """Return the origin that a part's wording shows, or None for the user's own words."""
    words = tag(part, "text").strip()
    if words.startswith(_SUMMARY):
        return "summary"
    if words.startswith("<system-reminder>") and words.endswith("</system-reminder>"):
        return "harness"
    if _HARNESS.match(words) and not _COMMAND_WITH_WORDS.match(words):
        return "harness"
    return None

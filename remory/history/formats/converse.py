"""Bedrock's Converse API, whose blocks have no type: each is an object with one key.

Its messages are otherwise laid out like Anthropic's, so the blocks are translated to those.
"""

from typing import Any

from remory.history.formats import anthropic
from remory.history.formats.blocks import blocks_of, data_part, data_url, media_part
from remory.history.formats.fields import Record, child, children, required, tag, text
from remory.history.formats.reading import Reading, text_part

_MEDIA = ("image", "document", "video", "audio")
_DATA = ("json", "searchResult", "toolAddition", "toolRemoval")
_KINDS = (
    *("toolUse", "toolResult", "reasoningContent", "guardContent", "citationsContent"),
    *("cachePoint", *_MEDIA, *_DATA),
)
_IS_ERROR_BY_STATUS = {"error": True, "success": False}


def is_message(record: Any) -> bool:
    """Tell whether the record is a message with a block that only Converse has."""
    if tag(record, "role") not in ("user", "assistant", "system") or record.get("tool_calls"):
        return False
    return has_blocks(record.get("content"))


def has_blocks(content: Any) -> bool:
    """Tell whether content has one of Converse's blocks. Plain text is not enough to go by."""
    return isinstance(content, list) and any(_kind_of(block) for block in content)


def read_message(record: Record, reading: Reading) -> None:
    content = translated(record["content"])
    anthropic.read_message({"role": record["role"], "content": content}, reading)


def translated(content: Any) -> list[Record]:
    """Return the blocks in Anthropic's form. One that is not Converse's stays as it is."""
    blocks = []
    for block in blocks_of(content):
        blocks += _translated_block(block)
    return blocks


def _kind_of(block: Any) -> str:
    if not isinstance(block, dict) or "type" in block:
        return ""
    kinds = [kind for kind in _KINDS if isinstance(block.get(kind), dict)]
    if kinds:
        return kinds[0]
    return "json" if "json" in block else ""


def _translated_block(block: Record) -> list[Record]:
    kind = _kind_of(block)
    if not kind:
        is_text = "type" not in block and "text" in block
        return [text_part(required(block, "text", str))] if is_text else [block]
    if kind in _DATA:
        return [data_part(block[kind])]
    body = block[kind]
    if kind == "toolUse":
        call = {"id": required(body, "toolUseId", str), "name": required(body, "name", str)}
        return [{"type": "tool_use", **call, "input": body.get("input")}]
    if kind == "toolResult":
        return [_result(body)]
    if kind == "reasoningContent":
        return [_thinking(body)]
    if kind == "citationsContent":
        return translated(body.get("content"))
    if kind == "guardContent":
        return _media("image", child(body, "image")) if "image" in body else _guarded_text(body)
    if kind == "cachePoint":
        return []
    return _media(kind, body)


def _result(body: Record) -> Record:
    return {
        "type": "tool_result",
        "tool_use_id": required(body, "toolUseId", str),
        "content": translated(body.get("content")),
        "is_error": _IS_ERROR_BY_STATUS.get(text(body, "status")),
    }


def _thinking(body: Record) -> Record:
    if "redactedContent" in body:
        return {"type": "redacted_thinking", "data": text(body, "redactedContent")}
    reasoning = child(body, "reasoningText")
    thought = text(reasoning, "text")
    return {"type": "thinking", "thinking": thought, "signature": text(reasoning, "signature")}


def _guarded_text(body: Record) -> list[Record]:
    return [text_part(text(child(body, "text"), "text"))]


def _media(kind: str, body: Record) -> list[Record]:
    source = child(body, "source")
    if "text" in source:
        return [text_part(text(source, "text"))]
    if "content" in source:
        return translated(children(source, "content"))
    family = "application" if kind == "document" else kind
    media_type = f"{family}/{text(body, 'format')}"
    data = text(source, "bytes")
    url = data_url(media_type, data) if data else text(child(source, "s3Location"), "uri")
    return [media_part(media_type, url, text(body, "name"))]

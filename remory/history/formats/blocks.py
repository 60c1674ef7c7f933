"""Content blocks as OpenAI's parts. Frameworks pass on the blocks of any provider, so the readers share this."""

from typing import Any

from remory.errors import InvalidInputError
from remory.history.formats.fields import Record, as_text, child, children, describe, optional, required, tag, text
from remory.history.formats.reading import Part, Reading, Reply, text_part
from remory.history.messages import MEDIA_PARTS

_TEXT = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "text-plain")
_IMAGES = ("image", "input_image", "computer_screenshot")
_FILES = ("document", "file", "input_file", "audio", "video")
_THINKING = ("thinking", "reasoning", "redacted_thinking")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "toolCall", "tool_call")
_DATA = (
    *("search_result", "web_search_result", "container_upload", "json", "fallback"),
    *("tool_reference", "tool_addition", "tool_removal", "mcp_tool_listing"),
)
_OPAQUE_KEYS = ("encrypted_content", "cache_control")


def blocks_of(content: Any) -> list[Record]:
    if not isinstance(content, str | list | None):
        raise InvalidInputError(f"its content is {describe(content)}, not text or a list of parts")
    items = [content] if isinstance(content, str) else content or []
    return children({"content": [text_part(item) if isinstance(item, str) else item for item in items]}, "content")


def parts_of(content: Any, reading: Reading) -> list[Part]:
    return [part for block in blocks_of(content) for part in _parts(block, reading)]


def output_parts(output: Any, reading: Reading) -> list[Part]:
    """A tool may return any JSON value instead of blocks."""
    is_blocks = isinstance(output, list) and (not output or any(map(_is_block, output)))
    if isinstance(output, str | None) or (is_blocks and all(isinstance(item, str) or tag(item) for item in output)):
        return parts_of(output, reading)
    return [data_part(output)]


def add_to_reply(block: Record, reply: Reply, reading: Reading) -> None:
    if tag(block) in _CALLS:
        arguments = next((block[key] for key in ("input", "arguments", "args") if key in block), None)
        reply.call(text(block, "id") or reading.make_id(), required(block, "name", str), arguments)
    elif tag(block) not in _THINKING:
        reply.say(_parts(block, reading))
    elif thought := thought_of(block):
        reply.think(thought)
    else:
        reading.skipped["encrypted reasoning"] += 1


def thought_of(block: Record) -> str:
    pieces = [text(piece, "text") for piece in blocks_of(block.get("content") or block.get("summary"))]
    return text(block, "thinking", "reasoning", "text") or "\n\n".join(pieces)


def image_part(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


def data_part(value: Any) -> Part:
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if key not in _OPAQUE_KEYS}
    return text_part(as_text(value))


def _is_block(item: Any) -> bool:
    return isinstance(item, str) or tag(item) in (*_TEXT, *_IMAGES, *_FILES, *_DATA, *MEDIA_PARTS)


def _parts(block: Record, reading: Reading) -> list[Part]:
    kind = tag(block) or ("text" if "text" in block else "")
    if kind in _TEXT or kind == "refusal":
        return [text_part(required(block, "refusal" if kind == "refusal" else "text", str))]
    if kind in MEDIA_PARTS and kind in block:
        return [image_part(block[kind]) if kind == "image_url" and tag(block, kind) else block]
    if kind in _IMAGES:
        return [image_part(url) for url in optional(block, "image_urls", list) or [_url_of(block)]]
    if kind in _FILES:
        return _file_parts(block, reading)
    if kind not in _DATA:
        reading.unknown[f"{kind or 'untyped'} block"] += 1
    return [data_part(block)]


def _file_parts(block: Record, reading: Reading) -> list[Part]:
    source = child(block, "source")
    if tag(source) in ("text", "content"):
        return parts_of(source.get("data") or source.get("content"), reading)
    url = _url_of(block)
    file = {"file_data" if url.startswith("data:") else "file_id": url, "filename": text(block, "filename", "title")}
    return [{"type": "file", "file": {key: value for key, value in file.items() if value}}]


def _url_of(block: Record) -> str:
    source = child(block, "source") or block
    if data := text(source, "data", "base64"):
        media_type = text(source, "media_type", "mime_type", "mimeType") or "application/octet-stream"
        return f"data:{media_type};base64,{data}"
    return text(source, "url", "image_url", "file_data", "file_url", "path", "file_id", "id")

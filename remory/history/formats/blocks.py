"""Converting any provider's content blocks to OpenAI's content parts.

Frameworks pass on the blocks of whichever provider they called, so all readers share this.
"""

from typing import Any

from remory.errors import InvalidInputError
from remory.history.formats import unread
from remory.history.formats.fields import (
    Record,
    as_text,
    child,
    children,
    describe,
    first_present,
    optional,
    required,
    tag,
    text,
)
from remory.history.formats.reading import Part, Reading, Reply, text_part
from remory.history.messages import MEDIA_PARTS
from remory.history.signatures import (
    Detail,
    encrypted_reasoning,
    redacted_thinking,
    signed_thinking,
)

_TEXT = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "text-plain")
_IMAGES = ("image", "input_image", "computer_screenshot")
_FILES = ("document", "file", "input_file", "audio", "video")
_THINKING = ("thinking", "reasoning", "redacted_thinking")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "toolCall", "tool_call")
_DATA = (
    *("search_result", "web_search_result", "container_upload", "json", "fallback"),
    *("tool_reference", "tool_addition", "tool_removal", "mcp_tool_listing"),
)
_CONTENT_TYPES = (*_TEXT, *_IMAGES, *_FILES, *_DATA, *MEDIA_PARTS)
_OPAQUE_KEYS = ("encrypted_content", "cache_control")


def blocks_of(content: Any) -> list[Record]:
    """Return a message's content as a list of blocks. Each string becomes a text block."""
    if not isinstance(content, str | list | None):
        raise InvalidInputError(f"its content is {describe(content)}, not text or a list of parts")
    items = [content] if isinstance(content, str) else content or []
    blocks = [text_part(item) if isinstance(item, str) else item for item in items]
    return children({"content": blocks}, "content")


def parts_of(content: Any, reading: Reading) -> list[Part]:
    """Convert content to parts. A block of unknown type is counted, and kept as JSON text."""
    parts = []
    for block in blocks_of(content):
        parts += _block_parts(block, reading)
    return parts


def output_parts(output: Any, reading: Reading) -> list[Part]:
    """Convert a tool's output to parts. It may be text, blocks or any other JSON value."""
    if isinstance(output, str | None) or _is_list_of_blocks(output):
        return parts_of(output, reading)
    return [data_part(output)]


def add_to_reply(block: Record, reply: Reply, reading: Reading) -> None:
    """Add one of an assistant's blocks to its reply: as a call, as reasoning or as content."""
    kind = tag(block)
    if kind in _CALLS:
        call_id = text(block, "id") or reading.make_id()
        arguments = first_present(block, "input", "arguments", "args")
        reply.call(call_id, required(block, "name", str), arguments)
    elif kind in _THINKING:
        thought = thought_of(block)
        signed = signed_reasoning_of(block)
        reply.think(thought)
        reply.signed += signed
        if not thought and not signed:
            reading.skipped["encrypted reasoning"] += 1
    else:
        reply.say(_block_parts(block, reading))


def thought_of(block: Record) -> str:
    """Return the readable text of a reasoning block, which is empty if it is encrypted."""
    pieces = blocks_of(block.get("content") or block.get("summary"))
    texts = [text(piece, "text") for piece in pieces]
    return text(block, "thinking", "reasoning", "text") or "\n\n".join(texts)


def signed_reasoning_of(block: Record) -> list[Detail]:
    """Return what the provider needs back of a reasoning block. An unsigned one gives nothing."""
    if tag(block) == "redacted_thinking":
        return redacted_thinking(tag(block, "data"))
    if tag(block, "encrypted_content"):
        summary = block.get("summary")
        summaries = [tag(piece, "text") for piece in summary] if isinstance(summary, list) else []
        return encrypted_reasoning(tag(block, "id"), summaries, block["encrypted_content"])
    return signed_thinking(thought_of(block), tag(block, "signature"))


def media_part(media_type: str, url: str, filename: str = "") -> Part:
    """Make an image part or a file part. `url` is a data URL, an address or a provider's id."""
    if media_type.startswith("image"):
        return image_part(url)
    file = {}
    if url:
        url_key = "file_data" if url.startswith("data:") else "file_id"
        file[url_key] = url
    if filename:
        file["filename"] = filename
    return {"type": "file", "file": file}


def data_url(media_type: str, base64: str) -> str:
    return f"data:{media_type or 'application/octet-stream'};base64,{base64}"


def image_part(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


def data_part(value: Any) -> Part:
    """Write any JSON value as a text part, without the fields that only a provider can use."""
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if key not in _OPAQUE_KEYS}
    return text_part(as_text(value))


def _is_list_of_blocks(output: Any) -> bool:
    """Tell blocks from a list of data: all items have a type, and at least one is a known one."""
    if not isinstance(output, list):
        return False
    kinds = ["text" if isinstance(item, str) else tag(item) for item in output]
    return not kinds or (all(kinds) and any(kind in _CONTENT_TYPES for kind in kinds))


def _block_parts(block: Record, reading: Reading) -> list[Part]:
    kind = tag(block)
    if kind in _TEXT or (not kind and "text" in block):
        return [text_part(required(block, "text", str))]
    if kind == "refusal":
        return [text_part(required(block, "refusal", str))]
    if kind == "image_url" and tag(block, "image_url"):
        return [image_part(block["image_url"])]  # The URL is a bare string here, not an object.
    if kind in MEDIA_PARTS and kind in block:
        return [block]
    if kind in _IMAGES:
        urls = optional(block, "image_urls", list) or [_url_of(block)]
        return [image_part(url) for url in urls]
    if kind in _FILES:
        return _file_parts(block, reading)
    if kind not in _DATA:
        unread.check_block(block)
        reading.unknown[f"{kind or 'untyped'} block"] += 1
    return [data_part(block)]


def _file_parts(block: Record, reading: Reading) -> list[Part]:
    source = child(block, "source")
    if tag(source) in ("text", "content"):
        return parts_of(source.get("data") or source.get("content"), reading)
    return [media_part("", _url_of(block), text(block, "filename", "title"))]


def _url_of(block: Record) -> str:
    """Return a block's inline data as a data URL, or else whatever address or id it gives."""
    source = child(block, "source") or block
    data = text(source, "data", "base64")
    if data:
        return data_url(text(source, "media_type", "mime_type", "mimeType"), data)
    return text(source, "url", "image_url", "file_data", "file_url", "path", "file_id", "id")

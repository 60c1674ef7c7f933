"""Reading a Messages request's history in pieces, and writing chat messages back as its own."""

import re
from collections.abc import Sequence

from remory.errors import InvalidInputError
from remory.gateway.protocols.pieces import Piece, keeps_reasoning
from remory.history.formats.anthropic import is_result, read_message
from remory.history.formats.blocks import blocks_of
from remory.history.formats.fields import Record, children, required, tag
from remory.history.formats.reading import Part, Reading
from remory.history.messages import Message, calls_of, parse_arguments, text_of

THOUGHTS = ("thinking", "redacted_thinking")
# Claude Code opens its system prompt with a line for Anthropic's billing, new in every request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def read_pieces(fields: Record) -> list[Piece]:
    texts = [required(block, "text", str) for block in blocks_of(fields.get("system"))]
    prompt = "\n\n".join(filter(None, (_BILLING_LINE.sub("", text) for text in texts)))
    pieces = [Piece(entries=[], messages=[{"role": "system", "content": prompt}])] if prompt else []
    for position, message in enumerate(children(fields, "messages")):
        try:
            for number, part in enumerate(_split(message)):
                pieces.append(_read(part, continues_entry=number > 0))
        except InvalidInputError as error:
            raise InvalidInputError(f"message {position}: {error}") from None
    return pieces


def join(pieces: Sequence[Piece]) -> list[Record]:
    messages: list[Record] = []
    for piece in pieces:
        for message in piece.entries:
            if piece.continues_entry and messages and _ends_with_result(messages[-1]):
                messages[-1]["content"] += blocks_of(message["content"])
            elif isinstance(message["content"], list):
                messages.append(message | {"content": list(message["content"])})
            else:
                messages.append(message)
    return messages


def rewrite(message: Message, original: Piece | None) -> list[Record]:
    old_blocks = blocks_of(original.entries[0]["content"]) if original else []
    content = message.get("content") or ""
    written = [_block(part) for part in content] if isinstance(content, list) else content
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": written}
        return [{"role": "user", "content": [old_blocks[0] | result if old_blocks else result]}]
    if message["role"] != "assistant":
        return [{"role": "user", "content": written}]

    blocks = []
    if original and keeps_reasoning(message, original):
        blocks = [block for block in old_blocks if tag(block) in THOUGHTS]
    if text_of(message):
        blocks.append({"type": "text", "text": text_of(message)})
    for call in calls_of(message):
        arguments = parse_arguments(call.arguments) or {}
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
    return [{"role": "assistant", "content": blocks}] if blocks else []


def _split(message: Record) -> list[Record]:
    """Make a message of each result, since a context may shorten one and keep the next."""
    blocks = blocks_of(message.get("content"))
    results = [block for block in blocks if is_result(block)]
    if required(message, "role", str) == "assistant" or not results:
        return [{"content": ""} | message]
    rest = [block for block in blocks if not is_result(block)]
    groups = [[result] for result in results] + ([rest] if rest else [])
    return [message | {"content": group} for group in groups]


def _read(message: Record, continues_entry: bool) -> Piece:
    reading = Reading()
    blocks = [each for block in blocks_of(message["content"]) for each in _with_caption(block)]
    read_message(message | {"content": blocks}, reading)
    return Piece(
        entries=[message],
        messages=reading.finish(),
        unsupported=list(reading.unknown),
        continues_entry=continues_entry,
    )


def _with_caption(block: Record) -> list[Record]:
    """Chat completions has no field for a document's title and context, so they go before it."""
    lines = [tag(block, name) for name in ("title", "context") if tag(block) == "document"]
    caption = "\n".join(filter(None, lines))
    return [{"type": "text", "text": caption}, block] if caption else [block]


def _ends_with_result(message: Record) -> bool:
    content = message["content"]
    return (
        message["role"] == "user"
        and isinstance(content, list)
        and any(map(is_result, content[-1:]))
    )


def _block(part: Part) -> Record:
    if part["type"] == "image_url":
        return {"type": "image", "source": _source(part["image_url"]["url"])}
    if part["type"] == "file":
        file = part["file"]
        return {
            "type": "document",
            "source": _source(file.get("file_data") or file.get("file_id", "")),
        }
    return part


def _source(url: str) -> Record:
    if url.startswith("data:"):
        media_type, _, data = url.removeprefix("data:").partition(";base64,")
        return {"type": "base64", "media_type": media_type, "data": data}
    return {"type": "url", "url": url} if ":" in url else {"type": "file", "file_id": url}

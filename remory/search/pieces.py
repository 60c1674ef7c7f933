"""A message laid out as one text, which is what an offset counts in: content, reasoning, then calls."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from remory.history.media import base64_spans
from remory.history.messages import MEDIA_PARTS, TEXT_PARTS, Message, calls_of, valid_unicode

Kind = Literal["text", "name", "label"]


class Piece(NamedTuple):
    offset: int
    end: int
    text: str
    kind: Kind
    """`text` and `name` (a tool's, or a call's id) are the message's own. A `label` is ours, and is not searched."""


def pieces_of(message: Message) -> list[Piece]:
    """Base64 becomes a label but keeps its width, so that an offset in string content is also an index into it."""
    pieces, offset = [], 0
    for text, kind in _fields(message):
        done = 0
        for span in base64_spans(text) if kind == "text" else ():
            pieces.append(Piece(offset + done, offset + span.start, valid_unicode(text[done : span.start]), kind))
            pieces.append(Piece(offset + span.start, offset + span.end, f"[{span.kind} data]", "label"))
            done = span.end
        pieces.append(Piece(offset + done, offset + len(text), valid_unicode(text[done:]), kind))
        offset += len(text)
    return [piece for piece in pieces if piece.text]


def _fields(message: Message) -> Iterator[tuple[str, Kind]]:
    content = message.get("content")
    if isinstance(content, str):
        yield content, "text"
    for index, part in enumerate(content if isinstance(content, list) else ()):
        yield "\n" if index else "", "label"
        yield from _part_fields(part)
    for key in ("refusal", "reasoning_content", "reasoning"):
        if isinstance(text := message.get(key), str) and text:
            yield from ((f"\n[{key.removesuffix('_content')}]\n", "label"), (text, "text"))
    for call in calls_of(message):
        yield from (("\n[call to ", "label"), (call.name, "name"))
        if call.id:
            yield from ((", id ", "label"), (str(call.id), "name"))
        yield from (("]\n", "label"), (call.arguments, "text"))
    if call_id := message.get("tool_call_id"):
        yield from (("\n[result of ", "label"), (str(call_id), "name"), ("]", "label"))
    if message.get("exit_code") is not None:
        yield f"\n[exit code {message['exit_code']}]", "label"
    elif message.get("is_error"):
        yield "\n[marked as an error]", "label"


def _part_fields(part: dict[str, Any]) -> Iterator[tuple[str, Kind]]:
    kind = part["type"]
    if kind in TEXT_PARTS:
        yield part[kind], "text"
        return
    yield f"[{MEDIA_PARTS[kind]}]", "label"
    media = part.get(kind)
    source = media.get("url") or media.get("filename") if isinstance(media, dict) else None
    if isinstance(source, str) and not source.startswith("data:"):
        yield from ((" ", "label"), (source, "text"))

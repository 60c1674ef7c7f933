"""The Vercel AI SDK's model messages, whose calls and results are parts of the content.

They are laid out like Anthropic's messages, so the parts are translated to its blocks.
`ai_sdk_ui` reads the SDK's other kind of message.
"""

import re
from typing import Any

from remory.history.formats import anthropic
from remory.history.formats.blocks import (
    add_to_reply,
    blocks_of,
    data_part,
    data_url,
    media_part,
    output_parts,
)
from remory.history.formats.fields import (
    Record,
    child,
    children,
    first_present,
    required,
    tag,
    text,
)
from remory.history.formats.reading import Part, Reading, Reply, text_part
from remory.history.signatures import (
    Detail,
    encrypted_reasoning,
    redacted_thinking,
    signed_thinking,
    thought_signature,
)

_APPROVALS = ("tool-approval-request", "tool-approval-response")
_OWN_TYPES = ("tool-call", "tool-result", "redacted-reasoning", *_APPROVALS)
_MEDIA = (
    *("image", "file", "media", "image-data", "image-url", "image-file-id"),
    *("file-data", "file-url", "file-id"),
)
_METADATA_KEYS = (
    *("providerOptions", "providerMetadata", "callProviderMetadata"),
    "experimental_providerMetadata",
)
_URL = re.compile(r"[A-Za-z][\w+.-]*:")


def is_message(record: Record) -> bool:
    """Tell whether the record is a message with a part that only the AI SDK has."""
    content = record.get("content")
    return (
        tag(record, "role") in ("user", "assistant", "tool")
        and not record.get("tool_calls")
        and isinstance(content, list)
        and any(_is_own_part(part) for part in content)
    )


def read_message(record: Record, reading: Reading) -> None:
    role = record["role"]
    turn = object()
    said = []
    for part in blocks_of(record["content"]):
        kind = tag(part)
        if kind in _APPROVALS:
            reading.skipped[kind] += 1  # A denial comes again, as the call's result.
        elif kind == "tool-result":
            _read_result(part, reading)
            reading.open_reply = None
        elif role == "assistant":
            add_part(part, reading.reply(turn), reading)
        else:
            said.append(as_block(part))
    origin = "observation" if role == "tool" else None
    anthropic.add_turns("user", said, reading, lambda part: origin)


def add_part(part: Record, reply: Reply, reading: Reading) -> None:
    """Add an assistant's text, file, reasoning or call to its reply, with any signature."""
    kind = tag(part)
    if kind == "tool-call":
        add_call(part, required(part, "toolName", str), reply)
        return
    if kind in ("reasoning", "redacted-reasoning"):
        thought = text(part, "text", "reasoning")
        reply.think(thought)
        reply.signed += _signed_reasoning(part, thought)
    else:
        add_to_reply(as_block(part), reply, reading)
    reply.signed += thought_signature(_from_provider(part, "thoughtSignature"))


def add_call(call: Record, name: str, reply: Reply) -> None:
    call_id = required(call, "toolCallId", str)
    arguments = first_present(call, "input", "args")
    reply.call(call_id, name, call.get("rawInput") if arguments is None else arguments)
    reply.signed += thought_signature(_from_provider(call, "thoughtSignature"), call_id)


def as_block(part: Record) -> Record:
    """Turn an image or a file into OpenAI's part. Any other part comes back as it is."""
    kind = tag(part)
    if kind not in _MEDIA:
        return part
    assumed_type = "image/*" if kind.startswith("image") else ""
    media_type = text(part, "mediaType", "mimeType", "contentType") or assumed_type
    source = first_present(part, "image", "data", "url", "fileId")
    if tag(source) == "text":
        return text_part(text(source, "text"))
    if isinstance(source, dict):
        source = first_present(source, "data", "url")
    url = source if isinstance(source, str) else ""
    if url and "fileId" not in part and not _URL.match(url):
        url = data_url(media_type, url)
    return media_part(media_type, url, text(part, "filename", "name"))


def denial(reason: str) -> str:
    """Return the result of a call that was not allowed to run."""
    return f"The call was denied: {reason}" if reason else "The call was denied."


def _is_own_part(part: Any) -> bool:
    kind = tag(part)
    if kind == "reasoning":
        return "text" in part and any(key in part for key in ("signature", *_METADATA_KEYS))
    if kind == "file":
        return "mediaType" in part
    return kind in _OWN_TYPES or (kind == "image" and "image" in part)


def _read_result(part: Record, reading: Reading) -> None:
    output = child(part, "output")
    kind = tag(output)
    has_failed = part.get("isError") is True or kind.startswith(("error-", "execution-denied"))
    content = _output(output, reading) if output else output_parts(part.get("result"), reading)
    reading.result(required(part, "toolCallId", str), content, is_error=has_failed or None)


def _output(output: Record, reading: Reading) -> list[Part]:
    kind = tag(output)
    if kind == "execution-denied":
        return [text_part(denial(text(output, "reason")))]
    if kind == "content":
        return output_parts([as_block(part) for part in children(output, "value")], reading)
    return [data_part(output.get("value", output))]


def _signed_reasoning(part: Record, thought: str) -> list[Detail]:
    # Version 4 has signatures in the part, or in its `details`. Later ones have them by provider.
    signed = signed_thinking(thought, tag(part, "signature") or _from_provider(part, "signature"))
    signed += redacted_thinking(tag(part, "data") or _from_provider(part, "redactedData"))
    for detail in children(part, "details"):
        signed += _signed_reasoning(detail, text(detail, "text"))
    secret = _from_provider(part, "reasoningEncryptedContent")
    return signed + encrypted_reasoning(_from_provider(part, "itemId"), [thought], secret)


def _from_provider(part: Record, key: str) -> str:
    """Return a field of the part's metadata, under whichever provider's name it is."""
    for metadata_key in _METADATA_KEYS:
        for fields in child(part, metadata_key).values():
            if tag(fields, key):
                return tag(fields, key)
    return ""

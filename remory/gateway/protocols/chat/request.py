"""Making chat messages that were read from another protocol into ones that any server takes."""

from remory.context.repair import repair_tail
from remory.gateway.protocols.base import UnsupportedError
from remory.history.formats.fields import child, text
from remory.history.formats.reading import Part, simplest, text_part
from remory.history.messages import MEDIA_PARTS, SYSTEM_ROLES, Message, flags_as_text, text_of
from remory.history.turns import split_system

# Signed reasoning is not among them, since only its own provider can read it.
_SENT_FIELDS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id")
_MOVED_MEDIA = "[The attachment follows the results.]"


def with_results_in_place(history: list[Message]) -> list[Message]:
    """Put each result straight after its call. Other protocols allow a message in between."""
    system, rest = split_system(history)
    return [*system, *(each.message for each in repair_tail(rest, alternates=False))]


def plain_chat(messages: list[Message]) -> list[Message]:
    """Return the messages with one system prompt, and with images in users' turns only."""
    system, rest = split_system(messages)
    plain: list[Message] = (
        [{"role": "system", "content": "\n\n".join(map(text_of, system))}] if system else []
    )
    moved: list[Part] = []
    for message in map(flags_as_text, rest):
        sent = {name: message[name] for name in _SENT_FIELDS if name in message}
        role = sent["role"]
        if moved and role != "tool":
            plain.append({"role": "user", "content": moved})
            moved = []
        media = _media_in(sent)
        if role == "tool" and media:
            moved += [text_part(f"Attached to the result of {sent['tool_call_id']}:"), *media]
            texts = [part for part in sent["content"] if part["type"] not in MEDIA_PARTS]
            sent["content"] = simplest([*texts, text_part(_MOVED_MEDIA)])
        elif role in SYSTEM_ROLES:
            # Many templates refuse a system message in mid-history.
            sent["role"] = "user"
        plain.append(sent)
    return [*plain, {"role": "user", "content": moved}] if moved else plain


def _media_in(message: Message) -> list[Part]:
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    media = [part for part in parts if part["type"] in MEDIA_PARTS]
    for part in media:
        if part["type"] == "file" and "file_data" not in child(part, "file"):
            raise UnsupportedError(["a file given by file_id or URL"])
        if part["type"] == "image_url" and ":" not in text(child(part, "image_url"), "url"):
            raise UnsupportedError(["an image given by file_id"])
    return media

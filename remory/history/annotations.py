"""OpenAI's format has no error flag, so a context carries it as text that can be read back."""

import re

from remory.history.messages import ANNOTATIONS, Message

_WRITTEN_FLAG = re.compile(r"\n\[call failed(?: with exit code (-?\d{1,10}))?\]\Z")


def without_annotations(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in ANNOTATIONS}


def flags_as_text(message: Message) -> Message:
    plain, code, content = without_annotations(message), message.get("exit_code"), message.get("content") or ""
    if not code and not message.get("is_error"):
        return plain
    flag = f"\n[call failed with exit code {code}]" if code else "\n[call failed]"
    return plain | {
        "content": content + flag if isinstance(content, str) else [*content, {"type": "text", "text": flag}]
    }


def flags_from_text(message: Message) -> Message:
    """Undoes `flags_as_text`."""
    content = message.get("content")
    if message["role"] == "assistant" or not content:
        return message
    is_text = isinstance(content, str)
    found = _WRITTEN_FLAG.search(content) if is_text else _WRITTEN_FLAG.match(str(content[-1].get("text")))
    if not found:
        return message
    rest = content[: found.start() if is_text else -1]
    return message | {"content": rest} | ({"exit_code": int(found[1])} if found[1] else {"is_error": True})

"""Lists in which each message may be of another API or SDK."""

from remory.errors import InvalidInputError
from remory.history.formats import (
    ai_sdk,
    ai_sdk_ui,
    anthropic,
    converse,
    langchain,
    openai,
    responses,
)
from remory.history.formats.blocks import add_to_reply, blocks_of, output_parts
from remory.history.formats.fields import Record, tag
from remory.history.formats.reading import Reading, Reply
from remory.history.messages import MEDIA_PARTS, TEXT_PARTS, Message
from remory.history.signatures import signatures_from_fields

CALL_FIELDS = ("tool_calls", "function_call", "toolInvocations", "parts")
"""The fields beside `content` in which these readers look for calls."""


def read_message(record: Record, reading: Reading) -> None:
    """Add one message, with the reader that its shape calls for."""
    if langchain.is_message(record):
        langchain.read_message(record, reading)
    elif responses.is_item(record) or (tag(record) and "role" not in record):
        responses.read_item(record, reading)
    elif ai_sdk_ui.is_message(record):
        ai_sdk_ui.read_message(record, reading)
    elif ai_sdk.is_message(record):
        ai_sdk.read_message(record, reading)
    elif converse.is_message(record):
        converse.read_message(record, reading)
    elif anthropic.is_message(record):
        anthropic.read_message(record, reading)
    elif record.get("parts") and not record.get("content") and not record.get("tool_calls"):
        raise InvalidInputError(
            "it has parts that are not the AI SDK's; Gemini's are read only from a log file"
        )
    else:
        message = _with_openai_parts(record, reading)
        openai.check_message(message)
        reading.keep(signatures_from_fields(message))


def _with_openai_parts(message: Message, reading: Reading) -> Message:
    """Convert the provider's blocks that gateways such as LiteLLM put into OpenAI messages."""
    content = message.get("content")
    if not isinstance(content, list):
        return message
    if all(tag(part) in (*TEXT_PARTS, *MEDIA_PARTS) for part in content):
        return message
    if message.get("role") != "assistant":
        return message | {"content": output_parts(content, reading)}
    reply = Reply()
    for block in blocks_of(content):
        add_to_reply(block, reply, reading)
    return message | reply.as_message() | {"tool_calls": message["tool_calls"]}

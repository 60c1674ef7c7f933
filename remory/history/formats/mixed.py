"""Lists in which each message may be OpenAI's, Anthropic's, LangChain's or a Responses item."""

from remory.history.formats import anthropic, langchain, openai, responses
from remory.history.formats.blocks import add_to_reply, blocks_of, output_parts
from remory.history.formats.fields import Record, tag
from remory.history.formats.reading import Reading, Reply
from remory.history.messages import MEDIA_PARTS, TEXT_PARTS, Message


def read_message(record: Record, reading: Reading) -> None:
    """Add one message, with the reader that its shape calls for."""
    if langchain.is_message(record):
        langchain.read_message(record, reading)
    elif responses.is_item(record) or (tag(record) and "role" not in record):
        responses.read_item(record, reading)
    elif anthropic.is_message(record):
        anthropic.read_message(record, reading)
    else:
        message = _with_openai_parts(record, reading)
        openai.check_message(message)
        reading.keep(message)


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

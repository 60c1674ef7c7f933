"""The body of a request to a chat API, or a bare list of its messages."""

from typing import Any

from remory.history.formats import (
    ai_sdk,
    ai_sdk_ui,
    anthropic,
    converse,
    langchain,
    mixed,
    responses,
)
from remory.history.formats.blocks import parts_of
from remory.history.formats.fields import Record, child, children, tag
from remory.history.formats.reading import Reading
from remory.transcripts.log import Log


def is_langchain(log: Log) -> bool:
    return any(map(langchain.is_message, log.objects()))


def is_responses(log: Log) -> bool:
    body = log.envelope
    is_responses_body = "messages" not in body and ("input" in body or "output" in body)
    return is_responses_body or any(map(responses.is_item, log.objects()))


def is_ai_sdk(log: Log) -> bool:
    return any(ai_sdk_ui.is_message(each) or ai_sdk.is_message(each) for each in log.objects())


def is_converse(log: Log) -> bool:
    has_own_fields = any(
        key in log.envelope for key in ("modelId", "toolConfig", "inferenceConfig")
    )
    is_converse_body = has_own_fields and "messages" in log.envelope
    return is_converse_body or any(map(converse.is_message, log.objects()))


def is_anthropic(log: Log) -> bool:
    return bool(log.envelope.get("system")) or any(map(anthropic.is_message, log.objects()))


def is_openai(log: Log) -> bool:
    return "messages" in log.envelope or any("role" in record for record in log.objects())


def read(log: Log, reading: Reading) -> None:
    read_system(log.envelope, reading)
    reading.tools = converse_tools(log.envelope)
    records = [*log.records, *reply_in(log.envelope.get("response"))]
    for record in reading.each(records, "message"):
        mixed.read_message(record, reading)
    if log.envelope.get("previous_response_id"):
        reading.notes.append(
            "The request continues an earlier response, whose messages are not in the file."
        )


def read_system(body: Record, reading: Reading) -> None:
    """Add the system prompt that most APIs' bodies keep beside the messages."""
    system = body.get("system") or body.get("instructions")
    if system:
        reading.add("system", parts_of(converse.translated(system), reading))


def converse_tools(body: Record) -> list[Record]:
    return children(child(body, "toolConfig"), "tools")


def reply_in(response: Any) -> list[Record]:
    """Return the messages or items in a response's body, of whichever API."""
    if not isinstance(response, dict):
        return []
    if tag(response, "role"):
        return [{"role": response["role"], "content": response.get("content")}]
    choices = children(response, "choices")
    if choices:
        return [child(choices[0], "message")]
    if isinstance(response.get("output"), dict):
        return [child(response, "output", "message")]
    return children(response, "output")

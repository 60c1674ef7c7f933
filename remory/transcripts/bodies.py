"""The body of a request to a chat API, or a bare list of its messages."""

from typing import Any

from remory.history.formats import anthropic, langchain, mixed, responses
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


def is_anthropic(log: Log) -> bool:
    return bool(log.envelope.get("system")) or any(map(anthropic.is_message, log.objects()))


def is_openai(log: Log) -> bool:
    return "messages" in log.envelope or any("role" in record for record in log.objects())


def read(log: Log, reading: Reading) -> None:
    read_system(log.envelope, reading)
    records = [*log.records, *reply_in(log.envelope.get("response"))]
    for record in reading.each(records, "message"):
        mixed.read_message(record, reading)
    if log.envelope.get("previous_response_id"):
        reading.notes.append(
            "The request continues an earlier response, whose messages are not in the file."
        )


def read_system(body: Record, reading: Reading) -> None:
    """Add the system prompt that Anthropic's and Responses' bodies keep beside the messages."""
    system = body.get("system") or body.get("instructions")
    if system:
        reading.add("system", parts_of(system, reading))


def reply_in(response: Any) -> list[Record]:
    """Return the messages or items in a response's body, of any of the three APIs."""
    if not isinstance(response, dict):
        return []
    if tag(response, "role"):
        return [{"role": response["role"], "content": response.get("content")}]
    choices = children(response, "choices")
    if choices:
        return [child(choices[0], "message")]
    return children(response, "output")

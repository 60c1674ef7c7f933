"""Recorded API traffic: pairs of `request` and `response`, in which each request repeats the history so far."""

from itertools import takewhile
from typing import Any

from remory.history.formats import mixed, responses
from remory.history.formats.fields import Record, children, required, tag
from remory.history.formats.reading import Log, Reading
from remory.history.messages import RESULT_ROLES, SYSTEM_ROLES, Message, calls_of, text_of
from remory.transcripts import bodies
from remory.transcripts.branches import Node

Atom = tuple[str, object]
"""A text, call or result: what stays the same when a client sends a message again in another form."""


def is_responses(log: Log) -> bool:
    return any("input" in request for request in _requests(log))


def is_anthropic(log: Log) -> bool:
    return any(bodies.is_anthropic(Log(_sent(request), request)) for request in _requests(log))


def is_openai(log: Log) -> bool:
    return any("messages" in request for request in _requests(log))


def tips(log: Log) -> list[Node]:
    """Requests that open with the same words are one conversation, unless one says that it continues the last."""
    ends: dict[str, Node] = {}
    opening = ""
    for exchange in log.records:
        request = _body(exchange, "request")
        sent = _sent(request)
        if sent and not request.get("previous_response_id") and not any(map(_is_compaction, sent)):
            opening = next((_words(item) for item in sent if tag(item, "role") not in SYSTEM_ROLES), "")
        ends[opening] = Node(exchange, ends.get(opening))
    return list(ends.values())


def read(log: Log, reading: Reading) -> None:
    known: list[Atom] = []
    summaries: set[str] = set()
    for exchange in reading.each(log.records, "exchange"):
        required(exchange, "request", dict)
        request, response = _body(exchange, "request"), _body(exchange, "response")
        if not len(reading):
            bodies.read_system(request, reading)
        reading.tools = children(request, "tools") or children(request, "functions") or reading.tools
        sent = _messages(_after_compaction(_sent(request), summaries), reading)
        _keep_new(sent, [] if request.get("previous_response_id") else known, reading)

        reply = bodies.reply_in(response)
        compactions = list(filter(_is_compaction, reply))
        # Beside its summary, the compaction endpoint returns only messages that it was sent.
        answers = _messages(compactions if response.get("object") == "response.compaction" else reply, reading)
        _keep_new(answers, [], reading)
        summaries.update(tag(item, "encrypted_content") for item in compactions)
        resent = _messages(_after_compaction(reply, summaries), Reading()) if compactions else sent + answers
        known = [atom for message in resent for atom in _atoms(message)]


def _requests(log: Log) -> list[Record]:
    return [_body(exchange, "request") for exchange in log.objects() if "role" not in exchange]


def _body(exchange: Any, side: str) -> Record:
    body = exchange.get(side) if isinstance(exchange, dict) else None
    if isinstance(body, dict) and isinstance(body.get("body"), dict):
        body = body["body"]
    return body if isinstance(body, dict) else {}


def _sent(request: Record) -> list[Any]:
    sent = request.get("messages", request.get("input")) or []
    return sent if isinstance(sent, list) else [{"role": "user", "content": sent}]


def _words(item: Any) -> str:
    content = item.get("content") if isinstance(item, dict) else None
    return "".join(tag(part, "text") for part in content) if isinstance(content, list) else tag(item, "content")


def _is_compaction(item: Any) -> bool:
    return tag(item) in responses.COMPACTIONS


def _after_compaction(items: list[Any], summaries: set[str]) -> list[Any]:
    """What precedes a summary that was read already is a selection of earlier messages."""
    ends = [
        at + 1 for at, item in enumerate(items) if _is_compaction(item) and tag(item, "encrypted_content") in summaries
    ]
    return items[max(ends, default=0) :]


def _messages(items: list[Any], reading: Reading) -> list[Message]:
    part = Reading()
    for item in part.each(items, "item"):
        mixed.read_message(item, part)
    reading.unknown |= part.unknown
    reading.skipped |= part.skipped
    return part.finish()


def _atoms(message: Message) -> list[Atom]:
    if message["role"] in RESULT_ROLES:
        return [("result", message.get("tool_call_id"))]
    said: list[Atom] = [(message["role"], words)] if (words := text_of(message).strip()) else []
    return said + [("call", call.id) for call in calls_of(message)]


def _keep_new(messages: list[Message], known: list[Atom], reading: Reading) -> None:
    atoms = [atom for message in messages for atom in _atoms(message)]
    num_repeated = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(atoms, known, strict=False))))
    for message in messages:
        is_repeated = num_repeated >= max(len(_atoms(message)), 1)
        num_repeated -= len(_atoms(message))
        if is_repeated:
            reading.skipped["repeated message"] += 1
        else:
            reading.keep(message)

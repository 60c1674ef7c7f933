"""Recorded API traffic: pairs of `request` and `response`.

Each request repeats the history so far, so only what is new in it is kept.
"""

from typing import Any

from remory.history.formats import mixed, responses, unread
from remory.history.formats.fields import Record, children, required, tag
from remory.history.formats.reading import Reading
from remory.history.messages import RESULT_ROLES, SYSTEM_ROLES, Message, calls_of, text_of
from remory.transcripts import bodies
from remory.transcripts.log import Log, Node

Atom = tuple[str, object]
"""A text, call or result: what stays the same when a message is sent again in another form."""


def is_responses(log: Log) -> bool:
    return any("input" in request for request in _requests(log))


def is_converse(log: Log) -> bool:
    return any(bodies.is_converse(sent) for sent in _sent_logs(log))


def is_anthropic(log: Log) -> bool:
    return any(bodies.is_anthropic(sent) for sent in _sent_logs(log))


def is_openai(log: Log) -> bool:
    return any("messages" in request for request in _requests(log))


def tips(log: Log) -> list[Node]:
    """Return the last exchange of each conversation.

    Requests that open with the same words are one conversation. A request that says that it
    continues an earlier one belongs with the request before it.
    """
    ends: dict[str, Node] = {}
    opening = ""
    for exchange in log.records:
        request = _body(exchange, "request")
        sent = _sent_items(request)
        is_continuation = request.get("previous_response_id") or any(map(_is_compaction, sent))
        if sent and not is_continuation:
            opening = _opening_words(sent)
        ends[opening] = Node(exchange, ends.get(opening))
    return list(ends.values())


def read(log: Log, reading: Reading) -> None:
    known: list[Atom] = []  # What the next request is expected to repeat.
    summaries: set[str] = set()
    for exchange in reading.each(log.records, "exchange"):
        required(exchange, "request", dict)
        request = _body(exchange, "request")
        if len(reading) == 0:
            bodies.read_system(request, reading)
        tools = children(request, "tools") or children(request, "functions")
        tools = tools or bodies.converse_tools(request)
        if tools:
            reading.tools = tools
        sent = _as_messages(_after_compaction(_sent_items(request), summaries), reading)
        _keep_new(sent, [] if request.get("previous_response_id") else known, reading)

        response = _body(exchange, "response")
        reply = bodies.reply_in(response)
        compactions = [item for item in reply if _is_compaction(item)]
        # Beside its summary, the compaction endpoint returns only messages that it was sent.
        new_items = compactions if response.get("object") == "response.compaction" else reply
        answers = _as_messages(new_items, reading)
        _keep_new(answers, [], reading)

        if compactions:
            summaries.update(tag(item, "encrypted_content") for item in compactions)
            known = _atoms(_as_messages(_after_compaction(reply, summaries), Reading()))
        else:
            known = _atoms(sent + answers)


def _requests(log: Log) -> list[Record]:
    return [_body(exchange, "request") for exchange in log.objects() if "role" not in exchange]


def _sent_logs(log: Log) -> list[Log]:
    return [Log(_sent_items(request), request) for request in _requests(log)]


def _body(exchange: Any, side: str) -> Record:
    """Return the body of an exchange's `request` or `response`, or an empty one."""
    body = exchange.get(side) if isinstance(exchange, dict) else None
    if isinstance(body, dict) and isinstance(body.get("body"), dict):
        body = body["body"]
    return body if isinstance(body, dict) else {}


def _sent_items(request: Record) -> list[Any]:
    sent = request.get("messages", request.get("input")) or []
    return sent if isinstance(sent, list) else [{"role": "user", "content": sent}]


def _opening_words(items: list[Any]) -> str:
    """Return the text of the first item after the system prompt."""
    first = next((item for item in items if tag(item, "role") not in SYSTEM_ROLES), None)
    content = first.get("content") if isinstance(first, dict) else None
    if isinstance(content, list):
        return "".join(tag(part, "text") for part in content)
    return tag(first, "content")


def _is_compaction(item: Any) -> bool:
    return tag(item) in responses.COMPACTIONS


def _after_compaction(items: list[Any], summaries: set[str]) -> list[Any]:
    """Return the items after the last summary that was read already.

    What precedes such a summary is only a selection of earlier messages.
    """
    start = 0
    for at, item in enumerate(items):
        if _is_compaction(item) and tag(item, "encrypted_content") in summaries:
            start = at + 1
    return items[start:]


def _as_messages(items: list[Any], reading: Reading) -> list[Message]:
    """Convert items to messages. `reading` gets only the counts of what was left out."""
    scratch = Reading()
    for item in scratch.each(items, "item"):
        unread.check_fields(item, mixed.CALL_FIELDS)
        mixed.read_message(item, scratch)
    reading.unknown |= scratch.unknown
    reading.skipped |= scratch.skipped
    return scratch.finish()


def _atoms(messages: list[Message]) -> list[Atom]:
    atoms: list[Atom] = []
    for message in messages:
        if message["role"] in RESULT_ROLES:
            atoms.append(("result", message.get("tool_call_id")))
            continue
        words = text_of(message).strip()
        if words:
            atoms.append((message["role"], words))
        atoms += [("call", call.id) for call in calls_of(message)]
    return atoms


def _keep_new(messages: list[Message], known: list[Atom], reading: Reading) -> None:
    """Add the messages, except for those at the start that only repeat `known`."""
    num_repeated = 0
    for atom, known_atom in zip(_atoms(messages), known, strict=False):
        if atom != known_atom:
            break
        num_repeated += 1
    for message in messages:
        num_atoms = len(_atoms([message]))
        if num_repeated >= max(num_atoms, 1):
            reading.skipped["repeated message"] += 1
        else:
            reading.keep(message)
        num_repeated -= num_atoms

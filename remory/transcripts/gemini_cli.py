"""Gemini CLI's saved sessions.

An early one is a JSON object with `messages`. A later one is JSON Lines, and is replayed: a message
is written again whenever it changes, and other lines rewind, patch or replace the messages.
"""

from contextlib import suppress

from remory.errors import InvalidInputError
from remory.history.formats.fields import Record, child, children, optional, required, tag, text
from remory.history.formats.reading import Reading, Reply
from remory.transcripts import gemini
from remory.transcripts.log import Log, Node

_NOTICES = ("info", "warning", "error")
"""What was shown on the screen, and never to the model."""
_FAILED = ("error", "cancelled")


class _Replay:
    """The messages as the lines so far leave them, by id and in order."""

    def __init__(self) -> None:
        self.messages: dict[object, Record] = {}

    def apply(self, line: Record) -> bool:
        """Apply one line. Return whether that took messages out of the conversation."""
        if "$rewindTo" in line:
            return self._rewind(required(line, "$rewindTo", str))
        if "$patch" in line:
            return self._patch(required(line, "$patch", dict))
        if "$set" not in line and not is_header(line):
            self._put(line)
            return False
        fields = child(line, "$set") or line
        if "messages" not in fields:
            return False
        before = self.messages
        self.messages = {}
        for message in children(fields, "messages"):
            self._put(message)
        return not before.keys() <= self.messages.keys()

    def _put(self, message: Record) -> None:
        self.messages[tag(message, "id") or object()] = message

    def _rewind(self, message_id: str) -> bool:
        """Drop that message and all after it. For an unknown id, the CLI drops them all."""
        had_messages = bool(self.messages)
        while self.messages:
            dropped_id, _ = self.messages.popitem()
            if dropped_id == message_id:
                break
        return had_messages

    def _patch(self, patch: Record) -> bool:
        for update in [patch, *children(patch, "updates")]:
            message_id = text(update, "id")
            if message_id in self.messages:
                self.messages[message_id] = _updated(self.messages[message_id], update)
        num_before = len(self.messages)
        for removed_id in optional(patch, "removeIds", list) or []:
            self.messages.pop(str(removed_id), None)
        for moved_id in map(str, optional(patch, "orderIds", list) or []):
            if moved_id in self.messages:
                self.messages[moved_id] = self.messages.pop(moved_id)
        return len(self.messages) < num_before


def recognises(log: Log) -> bool:
    if "sessionId" in log.envelope and "projectHash" in log.envelope:
        return True
    return any(tag(record) == "gemini" or is_header(record) for record in log.objects())


def is_header(record: object) -> bool:
    if not isinstance(record, dict) or "type" in record:
        return False
    return "sessionId" in record and "projectHash" in record


def tips(log: Log) -> list[Node]:
    """Return the last line, and then each line after which messages were taken out."""
    replay = _Replay()
    last: Node | None = None
    abandoned: list[Node] = []
    for line in log.records:
        # `read` reports a bad line, with its number.
        with suppress(InvalidInputError):
            if isinstance(line, dict) and replay.apply(line) and last:
                abandoned.append(last)
        last = Node(line, last)
    return [last, *reversed(abandoned)] if last else []


def read(log: Log, reading: Reading) -> None:
    replay = _Replay()
    for line in reading.each(log.records, "message"):
        replay.apply(line)
    turns = gemini.Turns(reading)
    for message in reading.each(list(replay.messages.values()), "message"):
        kind = tag(message)
        if kind == "user":
            if "content" not in message:
                raise InvalidInputError("it has no content")
            turns.add_user_turn(gemini.parts_in(message["content"]))
        elif kind == "gemini":
            _read_reply(message, turns, reading.reply())
        else:
            reading.leave_out(message, _NOTICES)


def _updated(message: Record, update: Record) -> Record:
    """Return a copy of the message with a patch's content and results."""
    changes = {"content": update["content"]} if "content" in update else {}
    results = {
        text(call, "id"): {"result": call["result"]}
        for call in children(update, "toolCalls")
        if "result" in call
    }
    if results:
        calls = children(message, "toolCalls")
        changes["toolCalls"] = [call | results.get(text(call, "id"), {}) for call in calls]
    return message | changes


def _read_reply(message: Record, turns: gemini.Turns, reply: Reply) -> None:
    parts = gemini.parts_in(message.get("content"))
    turns.add_to_reply(parts, reply)
    if not reply.thoughts:
        for thought in children(message, "thoughts"):
            lines = [text(thought, "subject"), text(thought, "description")]
            reply.think("\n".join(line for line in lines if line))

    # The content may hold the calls too, with their signatures but perhaps without ids.
    in_content = {call["id"]: call["function"]["name"] for call in reply.calls}
    answered = []
    for call in children(message, "toolCalls"):
        call_id = gemini.matching_call(in_content, call) or turns.add_call(call, reply)
        in_content.pop(call_id, None)
        if call.get("result") is not None or tag(call, "status") in _FAILED:
            answered.append((call_id, call))
    for call_id, call in answered:
        result = call.get("result") or tag(call, "resultDisplay") or tag(call, "status")
        turns.add_result(call_id, gemini.parts_in(result), failed=tag(call, "status") in _FAILED)

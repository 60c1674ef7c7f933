"""The conversation that a reader builds up, record by record, as OpenAI chat messages."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from remory.errors import InvalidInputError
from remory.history.formats import unread
from remory.history.formats.fields import Record, as_text, describe, tag
from remory.history.limits import check_count
from remory.history.messages import SIGNED_REASONING, SYSTEM_ROLES, Message
from remory.history.signatures import Detail

Part = dict[str, Any]
Content = str | list[Part]

_SHARED_OUTPUT = "[The output of this call is part of the last result of this turn.]"


@dataclass
class Reply:
    """An assistant message in the making, since many formats spread one over several records."""

    turn: object = None
    """Any value that the records of one reply have in common, such as a response's id."""
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Record] = field(default_factory=list)
    signed: list[Detail] = field(default_factory=list)
    """Its signed or encrypted reasoning. This alone does not make a message."""

    def say(self, content: Content) -> None:
        """Add content, leaving out blank text."""
        parts = [text_part(content)] if isinstance(content, str) else content
        self.parts += [part for part in parts if part["type"] != "text" or part["text"].strip()]

    def think(self, thought: str) -> None:
        """Add reasoning, unless it is blank."""
        if thought.strip():
            self.thoughts.append(thought)

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        """Add a tool call."""
        self.calls.append(tool_call(call_id, name, arguments))

    def as_message(self) -> Message:
        message: Message = {"role": "assistant", "content": simplest(self.parts)}
        if self.thoughts:
            message["reasoning_content"] = "\n\n".join(self.thoughts)
        if self.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = self.calls
        if self.signed:
            message[SIGNED_REASONING] = self.signed
        return message


class Reading:
    """The messages of one conversation, and an account of the records that did not become one."""

    def __init__(self, lines: Mapping[int, int] | None = None) -> None:
        """`lines` maps the `id()` of a record to the line number that errors should give for it."""
        self.tools: list[Any] = []
        self.skipped: Counter[str] = Counter()
        """Records that are known to hold nothing for the conversation, by type."""
        self.unknown: Counter[str] = Counter()
        """Records and blocks that no reader knows, by type."""
        self.notes: list[str] = []
        self.place = ""
        """The record being read, for error messages."""
        self.open_reply: Reply | None = None
        """The reply that later records may still add to."""
        self.signed_ahead: list[Detail] = []
        """Encrypted reasoning that waits for the text or the call that it led to."""
        self._lines = lines or {}
        self._turns: list[Message | Reply] = []
        self._num_made_ids = 0

    def __len__(self) -> int:
        return len(self._turns)

    def each(self, records: Sequence[Any], noun: str) -> Iterator[Record]:
        """Yield each record, and keep `place` pointing at it by its line or as `noun` and index."""
        for index, record in enumerate(records):
            line = self._lines.get(id(record))
            self.place = f"line {line}" if line else f"{noun} {index}"
            if not isinstance(record, dict):
                raise InvalidInputError(f"it is {describe(record)}, not an object")
            yield record
            check_count(len(self))
        self.place = ""

    def keep(self, message: Message) -> None:
        """Add a finished message as it is. This closes the open reply."""
        self._turns.append(message)
        self.open_reply = None
        self.signed_ahead = []

    def add(self, role: str, content: Content, **annotations: Any) -> None:
        """Add a system, user or assistant turn. Annotations that are None are left out."""
        if role == "assistant":
            self.reply().say(content)
        elif role in (*SYSTEM_ROLES, "user"):
            self.keep({"role": role, "content": simplest(content), **_without_nulls(annotations)})
        else:
            raise InvalidInputError(
                f"its role is {role!r:.40}, not system, developer, user or assistant"
            )

    def reply(self, turn: object = None) -> Reply:
        """Return the open reply if it belongs to `turn`, or else start a new one.

        A result leaves the reply open, since tools may start before the reply has ended.
        """
        if self.open_reply is None or not turn or self.open_reply.turn != turn:
            self.open_reply = Reply(turn)
            self._turns.append(self.open_reply)
        self.open_reply.signed += self.signed_ahead
        self.signed_ahead = []
        return self.open_reply

    def result(self, call_id: str | None, content: Content, **annotations: Any) -> None:
        """Add a tool's result. With no call to answer, it is a user turn marked as observation."""
        if call_id:
            result = {"role": "tool", "tool_call_id": call_id, "content": simplest(content)}
            self._turns.append(result | _without_nulls(annotations))
        else:
            self.add("user", content, origin="observation", **annotations)

    def results_in_order(
        self, call_ids: Sequence[str], results: Sequence[tuple[Content, Record]]
    ) -> None:
        """Add results that name no call, pairing them with `call_ids` by order.

        If there are fewer results than calls, they cover the whole batch: the last calls get
        them, and the others get a note that says so.
        """
        if not results:
            return
        num_shared = max(len(call_ids) - len(results), 0)
        for call_id in call_ids[:num_shared]:
            self.result(call_id, _SHARED_OUTPUT)
        remaining_ids = iter(call_ids[num_shared:])
        for content, annotations in results:
            self.result(next(remaining_ids, None), content, **annotations)

    def leave_out(self, record: Record, known_kinds: Container[str] = (), kind: str = "") -> None:
        """Count a record that gives no message: as skipped if its type is known, or as unknown.

        An unknown one that holds a turn, a call or a result is refused. `kind` is its type, if that
        is not in the field `type`.
        """
        kind = kind or tag(record)
        if kind in known_kinds:
            self.skipped[kind] += 1
        else:
            unread.check_record(record, kind)
            self.unknown[kind or "untyped"] += 1

    def make_id(self) -> str:
        """Make an id for a call that has none. It stays the same when the conversation grows."""
        self._num_made_ids += 1
        return f"call_remory_{self._num_made_ids}"

    def finish(self) -> list[Message]:
        """Return the messages. Replies that stayed empty are counted as skipped."""
        messages = []
        for turn in self._turns:
            if not isinstance(turn, Reply):
                messages.append(turn)
            elif turn.parts or turn.thoughts or turn.calls:
                messages.append(turn.as_message())
            else:
                self.skipped["empty reply"] += 1
        return messages


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def tool_call(call_id: str, name: str, arguments: Any) -> Record:
    """Make an item of `tool_calls`, with its arguments as text."""
    function = {"name": name, "arguments": "{}" if arguments is None else as_text(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def plain_text(parts: list[Part]) -> str:
    """Join the text parts, and ignore the others."""
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


def simplest(content: Content) -> Content:
    """Return the content as one string if it is all text, and otherwise as it is."""
    if isinstance(content, str) or any(part["type"] != "text" for part in content):
        return content
    return plain_text(content)


def _without_nulls(fields: Record) -> Record:
    return {key: value for key, value in fields.items() if value is not None}

"""What a reader is given, and what it writes into."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from remory.errors import InvalidInputError
from remory.history.formats.fields import Record, as_text, describe
from remory.history.limits import check_count
from remory.history.messages import SYSTEM_ROLES, Message

Part = dict[str, Any]
Content = str | list[Part]

_SAMPLE_SIZE = 5_000
_SHARED_OUTPUT = "[The output of this call is part of the last result of this turn.]"


class Log(NamedTuple):
    records: list[Any]
    envelope: Record
    """The object that held the records, if any."""

    def objects(self) -> Iterator[Record]:
        """Enough records to tell the format by."""
        return (record for record in self.records[:_SAMPLE_SIZE] if isinstance(record, dict))


@dataclass
class Reply:
    """An assistant message, which many formats spread over several records."""

    turn: object = None
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Record] = field(default_factory=list)

    def say(self, content: Content) -> None:
        parts = [text_part(content)] if isinstance(content, str) else content
        self.parts += [part for part in parts if part["type"] != "text" or part["text"].strip()]

    def think(self, thought: str) -> None:
        if thought.strip():
            self.thoughts.append(thought)

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        self.calls.append(tool_call(call_id, name, arguments))

    def as_message(self) -> Message:
        message: Message = {"role": "assistant", "content": simplest(self.parts) or (None if self.calls else "")}
        return message | _given(reasoning_content="\n\n".join(self.thoughts) or None, tool_calls=self.calls or None)


class Reading:
    """The messages of one conversation, and an account of the records that did not become one."""

    def __init__(self, lines: Mapping[int, int] | None = None) -> None:
        """`lines` maps the `id()` of a record to its line in the file."""
        self.tools: list[Any] = []
        self.skipped: Counter[str] = Counter()
        self.unknown: Counter[str] = Counter()
        self.notes: list[str] = []
        self.place = ""
        """The record being read, for error messages."""
        self.open_reply: Reply | None = None
        self._lines = lines or {}
        self._turns: list[Message | Reply] = []
        self._num_made_ids = 0

    def __len__(self) -> int:
        return len(self._turns)

    def each(self, records: Sequence[Any], noun: str) -> Iterator[Record]:
        for index, record in enumerate(records):
            line = self._lines.get(id(record))
            self.place = f"line {line}" if line else f"{noun} {index}"
            if not isinstance(record, dict):
                raise InvalidInputError(f"it is {describe(record)}, not an object")
            yield record
            check_count(len(self))
        self.place = ""

    def keep(self, message: Message) -> None:
        self._turns.append(message)
        self.open_reply = None

    def add(self, role: str, content: Content, **annotations: Any) -> None:
        if role == "assistant":
            self.reply().say(content)
        elif role in (*SYSTEM_ROLES, "user"):
            self.keep({"role": role, "content": simplest(content), **_given(**annotations)})
        else:
            raise InvalidInputError(f"its role is {role!r:.40}, not system, developer, user or assistant")

    def reply(self, turn: object = None) -> Reply:
        """The open reply if it belongs to `turn`, or a new one. Results leave it open, since tools start early."""
        if self.open_reply is None or not turn or self.open_reply.turn != turn:
            self.open_reply = Reply(turn)
            self._turns.append(self.open_reply)
        return self.open_reply

    def result(self, call_id: str | None, content: Content, **annotations: Any) -> None:
        """Without a call to answer, it is a user turn that no user wrote."""
        if call_id:
            result = {"role": "tool", "tool_call_id": call_id, "content": simplest(content)}
            self._turns.append(result | _given(**annotations))
        else:
            self.add("user", content, origin="observation", **annotations)

    def results_in_order(self, call_ids: Sequence[str], results: Sequence[tuple[Content, Record]]) -> None:
        """Pair results that name no call. Where there are fewer than calls, they cover the whole batch."""
        num_shared = max(len(call_ids) - len(results), 0) if results else 0
        for call_id in call_ids[:num_shared]:
            self.result(call_id, _SHARED_OUTPUT)
        rest = iter(call_ids[num_shared:])
        for content, annotations in results:
            self.result(next(rest, None), content, **annotations)

    def make_id(self) -> str:
        """For a call that has none. It stays the same when the log grows."""
        self._num_made_ids += 1
        return f"call_remory_{self._num_made_ids}"

    def finish(self) -> list[Message]:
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
    function = {"name": name, "arguments": "{}" if arguments is None else as_text(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def plain_text(parts: list[Part]) -> str:
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


def simplest(content: Content) -> Content:
    return content if isinstance(content, str) or any(p["type"] != "text" for p in content) else plain_text(content)


def _given(**fields: Any) -> Record:
    return {key: value for key, value in fields.items() if value is not None}

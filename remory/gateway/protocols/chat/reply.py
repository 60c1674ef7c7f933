"""A chat completion's first choice, put together from a stream's chunks or read whole."""

import secrets
from dataclasses import dataclass, field

from remory.history.formats.blocks import blocks_of
from remory.history.formats.fields import Record, child, children, optional, tag, text
from remory.history.formats.reading import tool_call
from remory.history.messages import Call, Message, arguments_of

_READ_FIELDS = ("role", "content", "refusal", "tool_calls")
_READ_FIELDS_OF_CALL = ("index", "id", "type", "function")


@dataclass
class _CallSoFar:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    other_fields: Record = field(default_factory=dict)


class ChatReply:
    """Its methods raise `InvalidInputError` if the upstream's reply is malformed."""

    def __init__(self) -> None:
        self.choice: Record = {}
        """The choice that has the reason for finishing."""
        self.usage: Record = {}
        self._other_fields: Record = {}
        self._texts: list[str] = []
        self._calls: list[_CallSoFar] = []
        self._by_index: dict[int | None, _CallSoFar] = {}

    def add(self, chunk: Record) -> tuple[str, str]:
        """Take a chunk or a whole completion. Return the thought and the text that it adds."""
        self.usage = child(chunk, "usage") or self.usage
        choice = first_choice(chunk)
        if choice.get("finish_reason"):
            self.choice = choice
        delta = child(choice, "delta") or child(choice, "message")
        for part in children(delta, "tool_calls"):
            self._add_to_call(part)
        _gather(self._other_fields, delta, _READ_FIELDS)
        thought = text(delta, "reasoning_content", "reasoning")
        if isinstance(delta.get("content"), list):
            # Mistral's reasoning models answer in parts.
            parts = children(delta, "content")
            thought += "".join(_text_in(part.get("thinking")) for part in parts)
            self._texts.append(_text_in(parts))
        else:
            self._texts.append(text(delta, "content", "refusal"))
        return thought, self._texts[-1]

    @property
    def finish_reason(self) -> str:
        return tag(self.choice, "finish_reason")

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def calls(self) -> list[Call]:
        return [Call(each.id, each.name, "".join(each.arguments) or "{}") for each in self._calls]

    def count(self, *path: str) -> int:
        """Return a figure of the usage, or 0 if the upstream did not give it."""
        return optional(child(self.usage, *path[:-1]), path[-1], int) or 0

    def as_message(self) -> Message:
        """Return the reply to send back, with the reasoning and signatures that it came with."""
        message: Message = {"role": "assistant", "content": self.text or None}
        calls = [
            tool_call(each.id, call.name, call.arguments) | each.other_fields
            for each, call in zip(self._calls, self.calls, strict=True)
        ]
        return message | self._other_fields | ({"tool_calls": calls} if calls else {})

    def _add_to_call(self, part: Record) -> None:
        index = optional(part, "index", int)
        function = child(part, "function")
        call = self._by_index.get(index)
        # Some servers give no index, or the same one to every call.
        has_other_id = call is not None and text(part, "id") not in ("", call.id)
        if call is None or (text(function, "name") and (has_other_id or index is None)):
            call = _CallSoFar(id=text(part, "id") or f"call_{secrets.token_hex(12)}")
            self._by_index[index] = call
            self._calls.append(call)
        call.name = call.name or text(function, "name")
        _gather(call.other_fields, part, _READ_FIELDS_OF_CALL)
        if function.get("arguments"):
            call.arguments.append(arguments_of(function))


def _gather(gathered: Record, delta: Record, but: tuple[str, ...]) -> None:
    """Add a delta's other fields. Texts and lists arrive in pieces, and anything else whole."""
    for name, value in delta.items():
        if name in but or value is None:
            continue
        if isinstance(value, str | list) and type(gathered.get(name)) is type(value):
            value = gathered[name] + value
        gathered[name] = value


def _text_in(content: object) -> str:
    return "".join(text(block, "text") for block in blocks_of(content))


def first_choice(chunk: Record) -> Record:
    choices = children(chunk, "choices")
    return choices[0] if choices else {}

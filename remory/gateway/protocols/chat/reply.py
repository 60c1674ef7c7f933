"""A chat completion's first choice, put together from a stream's chunks or read whole."""

import secrets
from dataclasses import dataclass, field

from remory.history.formats.fields import Record, child, children, optional, tag, text
from remory.history.formats.reading import tool_call
from remory.history.messages import Call, Message, arguments_of


@dataclass
class _CallSoFar:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class ChatReply:
    """Its methods raise `InvalidInputError` if the upstream's reply is malformed."""

    def __init__(self) -> None:
        self.choice: Record = {}
        """The choice that has the reason for finishing."""
        self.usage: Record = {}
        self._thoughts: list[str] = []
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
        self._thoughts.append(text(delta, "reasoning_content", "reasoning"))
        self._texts.append(text(delta, "content", "refusal"))
        return self._thoughts[-1], self._texts[-1]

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
        message: Message = {"role": "assistant", "content": self.text or None}
        if any(self._thoughts):
            message["reasoning_content"] = "".join(self._thoughts)
        calls = [tool_call(call.id or "", call.name, call.arguments) for call in self.calls]
        return message | {"tool_calls": calls} if calls else message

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
        if function.get("arguments"):
            call.arguments.append(arguments_of(function))


def first_choice(chunk: Record) -> Record:
    choices = children(chunk, "choices")
    return choices[0] if choices else {}

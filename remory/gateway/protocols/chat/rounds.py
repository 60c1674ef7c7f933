"""Hiding calls in chat completions."""

from collections.abc import Collection

from remory.gateway.protocols.chat.reply import ChatReply, first_choice
from remory.gateway.protocols.rounds import Answered, Rounds
from remory.history.formats.fields import Record, child, children, optional, text
from remory.history.messages import Call


def _name_in(call: Record) -> str:
    return text(child(call, "function"), "name")


class ChatRounds(Rounds):
    def __init__(self, hidden_tools: Collection[str]) -> None:
        super().__init__(hidden_tools)
        self._first_id: object = None
        self._has_named_role = False
        self._earlier_text = ""
        self._earlier_output_tokens = 0
        self._reset()

    def _reset(self) -> None:
        self._reply = ChatReply()
        self._closing: list[Record] = []
        self._ids: dict[int | None, str] = {}
        self._shown: dict[int | None, int | None] = {}
        self._num_shown = 0

    def take(self, event: Record) -> list[Record]:
        self._reply.add(event)
        self._first_id = self._first_id or event.get("id")
        chunk = event | {"id": self._first_id}
        choice = first_choice(chunk)
        if not choice:
            if chunk.get("usage"):
                self._closing.append(chunk)
                return []
            return [chunk]

        delta = dict(child(choice, "delta"))
        if self._has_named_role:
            # Each round names it anew, and OpenAI's SDK would join the two into one word.
            delta.pop("role", None)
        self._has_named_role |= bool(delta.get("role"))
        parts = [self._shown_part(part) for part in children(delta, "tool_calls")]
        delta.pop("tool_calls", None)
        if any(parts):
            delta["tool_calls"] = [part for part in parts if part]
        if choice.get("finish_reason"):
            # Whether this ends the agent's reply is known only when the round is over.
            self._closing.append(chunk | {"choices": [choice | {"delta": {}, "logprobs": None}]})
            chunk = {name: value for name, value in chunk.items() if name != "usage"}
            if not delta:
                return []
        return [chunk | {"choices": [choice | {"delta": delta, "finish_reason": None}]}]

    def take_whole(self, reply: Record) -> None:
        self._reply.add(reply)
        self._closing = [reply]

    def lookups(self) -> list[Call]:
        calls = self._reply.calls
        return calls if all(call.name in self._hidden_tools for call in calls) else []

    def next_round(self, answered: Answered) -> list[Record]:
        message = self._reply.as_message()
        self._earlier_text += self._reply.text
        self._earlier_output_tokens += self._reply.count("completion_tokens")
        self._reset()
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": result}
            for call, result in answered
        ]
        return [message, *results]

    def ending(self) -> list[Record]:
        return [self._as_of_all_rounds(chunk) for chunk in self._closing]

    def whole(self) -> Record:
        reply = self._as_of_all_rounds(self._closing[0])
        choice = first_choice(reply)
        message = dict(child(choice, "message"))
        if self._earlier_text and not isinstance(message.get("content"), list):
            message["content"] = self._earlier_text + self._reply.text
        calls = children(message, "tool_calls")
        shown = [call for call in calls if not self._is_hidden(call)]
        if shown:
            message["tool_calls"] = shown
        elif calls:
            del message["tool_calls"]
            message["content"] = message.get("content") or ""
        return reply | {"choices": [choice | {"message": message}]} if choice else reply

    def _as_of_all_rounds(self, chunk: Record) -> Record:
        chunk = dict(chunk)
        choice = first_choice(chunk)
        if self.lookups() and choice.get("finish_reason") == "tool_calls":
            chunk["choices"] = [choice | {"finish_reason": "stop"}]
        if chunk.get("usage") and self._earlier_output_tokens:
            # The prompt's count stays the last round's, since agents take it for a length.
            usage = chunk["usage"]
            chunk["usage"] = usage | {
                name: (optional(usage, name, int) or 0) + self._earlier_output_tokens
                for name in ("completion_tokens", "total_tokens")
            }
        return chunk

    def _shown_part(self, part: Record) -> Record | None:
        """Return a part of a call under the index that the agent sees, or None if it is hidden."""
        number = optional(part, "index", int)
        has_other_id = text(part, "id") not in ("", self._ids.get(number))
        is_new_call = number not in self._shown or (has_other_id and _name_in(part))
        if is_new_call:
            self._ids[number] = text(part, "id")
            self._shown[number] = None if self._is_hidden(part) else self._num_shown
            self._num_shown += not self._is_hidden(part)
        index = self._shown.get(number)
        return None if index is None else part | {"index": index}

    def _is_hidden(self, call: Record) -> bool:
        return _name_in(call) in self._hidden_tools

"""Hiding calls in the Responses API."""

from collections.abc import Collection
from itertools import count

from remory.gateway.protocols.rounds import Answered, BlockRounds
from remory.history.formats.fields import Record, child, tag, text
from remory.history.messages import Call

OPENING_EVENTS = ("response.created", "response.queued", "response.in_progress")


class ResponseRounds(BlockRounds):
    blocks_field = "output"
    index_field = "output_index"
    opening_events = OPENING_EVENTS
    closing_events = ("response.completed", "response.incomplete", "response.failed")
    thought_types = ("reasoning",)

    def __init__(self, hidden_tools: Collection[str]) -> None:
        super().__init__(hidden_tools)
        self._numbers = count()
        self._first_id = ""

    def take(self, event: Record) -> list[Record]:
        self._first_id = self._first_id or tag(event.get("response"), "id")
        return self._in_sequence(super().take(event))

    def next_round(self, answered: Answered) -> list[Record]:
        response = child(self._closing[-1], "response") if self._closing else self._reply
        items = self._end_round(child(response, "usage"))
        if response.get("store") is False:
            # Such an item is only an id, which an upstream that stored nothing would refuse.
            items = [item for item in items if not _is_empty_thought(item)]
        return items + [
            {"type": "function_call_output", "call_id": call.id, "output": result}
            for call, result in answered
        ]

    def ending(self) -> list[Record]:
        events = self._release_last_thoughts()
        for event in self._closing:
            # Clients refuse a stream whose response changes its id.
            response = self._joined(child(event, "response")) | {"id": self._first_id}
            events.append(event | {"response": response})
        return self._in_sequence(events)

    def _joined(self, reply: Record) -> Record:
        joined = super()._joined(reply)
        if isinstance(reply.get("tools"), list):
            tools = reply["tools"]
            joined["tools"] = [
                each for each in tools if tag(each, "name") not in self._hidden_tools
            ]
        return joined

    def _assemble(self, block: Record | None, event: Record) -> Record:
        return child(event, "item") or block or {}

    def _call_in(self, block: Record) -> Call | None:
        needs_answer = "call_id" in block or tag(block) == "mcp_approval_request"
        if not needs_answer:
            return None
        if tag(block) != "function_call":
            return Call(None, tag(block), "")
        return Call(text(block, "call_id"), text(block, "name"), text(block, "arguments"))

    def _in_sequence(self, events: list[Record]) -> list[Record]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]


def _is_empty_thought(item: Record) -> bool:
    return tag(item) == "reasoning" and not (item.get("encrypted_content") or item.get("content"))

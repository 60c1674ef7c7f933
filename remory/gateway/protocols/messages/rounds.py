"""Hiding calls in the Messages API."""

from remory.gateway.protocols.messages.history import THOUGHTS
from remory.gateway.protocols.rounds import Answered, BlockRounds
from remory.history.formats.fields import Record, as_text, child, tag, text
from remory.history.messages import Call, parse_arguments

_GROWING_FIELDS = ("text", "thinking", "signature", "partial_json")


class MessageRounds(BlockRounds):
    blocks_field = "content"
    index_field = "index"
    opening_events = ("message_start",)
    closing_events = ("message_delta", "message_stop")
    thought_types = THOUGHTS

    def next_round(self, answered: Answered) -> list[Record]:
        counted = self._closing[0] if self._closing else self._reply
        blocks = self._end_round(child(counted, "usage"))
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": result}
            for call, result in answered
        ]
        return [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]

    def ending(self) -> list[Record]:
        events = self._release_last_thoughts()
        for event in self._closing:
            if "delta" in event:
                event = self._with_all_output(event) | {"delta": self._ended(event["delta"])}
            events.append(event)
        return events

    def whole(self) -> Record:
        return self._ended(super().whole())

    def _ended(self, holder: Record) -> Record:
        """If the only calls are hidden ones that go unanswered, the agent has none to run."""
        return holder | {"stop_reason": "end_turn"} if self.lookups() else holder

    def _assemble(self, block: Record | None, event: Record) -> Record:
        if block is None:
            return dict(child(event, "content_block"))
        delta = child(event, "delta")
        for name in delta.keys() & _GROWING_FIELDS:
            block[name] = text(block, name) + text(delta, name)
        if "citation" in delta:
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        if tag(event) == "content_block_stop" and "partial_json" in block:
            block["input"] = parse_arguments(block.pop("partial_json")) or {}
        return block

    def _call_in(self, block: Record) -> Call | None:
        if tag(block) != "tool_use":
            return None
        return Call(text(block, "id"), text(block, "name"), as_text(block.get("input")))

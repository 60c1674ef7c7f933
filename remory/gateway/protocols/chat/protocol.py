"""`POST /v1/chat/completions`."""

from collections.abc import Collection
from typing import Any

from remory.gateway.protocols.base import Protocol
from remory.gateway.protocols.chat.rounds import ChatRounds
from remory.gateway.protocols.rounds import Rounds
from remory.history.formats.fields import Record, child, optional
from remory.history.messages import Tool


class _Chat(Protocol):
    route = "chat/completions"
    history_field = "messages"
    names_events = False

    def reply_tokens(self, fields: Record) -> Any:
        return fields.get("max_completion_tokens") or fields.get("max_tokens")

    def prompt_tokens(self, event: Record) -> int:
        return optional(child(event, "usage"), "prompt_tokens", int) or 0

    def definition(self, tool: Tool) -> Record:
        return tool

    def rounds(self, hidden_tools: Collection[str]) -> Rounds:
        return ChatRounds(hidden_tools)

    def failure(self, message: str, first: Record, num_sent: int) -> Record:
        return {"error": {"message": message, "type": "BadGateway", "code": 502}}


CHAT = _Chat()

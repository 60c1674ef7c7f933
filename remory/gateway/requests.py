"""An agent's request, and the forms in which it can go to the upstream."""

import json
from dataclasses import dataclass, field

from remory.autocompact.call import Prompt
from remory.autocompact.history import History
from remory.errors import InvalidInputError
from remory.gateway.protocols.base import Protocol, Translatable, UnsupportedError
from remory.gateway.protocols.chat.request import plain_chat, with_results_in_place
from remory.gateway.protocols.pieces import Piece
from remory.history.checks import check_messages
from remory.history.formats.fields import Record, child, children, tag
from remory.history.limits import MAX_DEPTH, depth_of
from remory.history.messages import Message, Tool
from remory.search.tools import DESCRIPTIONS

_NEED_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")


def parse(body: bytes) -> Record:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or depth_of(fields) > 2 * MAX_DEPTH:
        raise InvalidInputError("the body must be a JSON object, and not nested too deeply")
    return fields


@dataclass(kw_only=True)
class AgentRequest:
    protocol: Protocol
    fields: Record
    messages: list[Message] = field(default_factory=list)
    """The history as chat messages. Those of chat completions are not checked yet."""
    tools: list[Tool] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    fault: InvalidInputError | None = None
    """Why it cannot be read. An upstream that speaks its protocol may know better."""

    @classmethod
    def read(cls, protocol: Protocol, fields: Record) -> "AgentRequest":
        request = cls(protocol=protocol, fields=fields)
        if not isinstance(protocol, Translatable):
            request.messages = fields.get("messages") or []
            request.tools = fields.get("tools") or fields.get("functions") or []
            return request
        try:
            request.pieces = protocol.pieces(fields)
            request.tools, request.unsupported = protocol.chat_tools(fields)
        except InvalidInputError as error:
            request.fault = error
        for piece in request.pieces:
            request.messages += piece.messages
            request.unsupported += piece.unsupported
        return request

    @property
    def can_be_compacted(self) -> bool:
        if not isinstance(self.protocol, Translatable):
            return True
        return self.fault is None and self.protocol.has_whole_history(self.fields)

    @property
    def takes_archive_tools(self) -> bool:
        """Whether the proxy can add them. It must be able to read the one reply, and ask again."""
        try:
            tools = children({"tools": self.tools}, "tools")
            names = {tag(child(tool, "function"), "name") for tool in tools}
        except InvalidInputError:
            return False
        is_plain = self.fields.get("n") in (None, 1) and not self.fields.get("background")
        return is_plain and not self.fields.get("functions") and names.isdisjoint(DESCRIPTIONS)

    def in_own_protocol(self, prompt: Prompt, history: History | None) -> Record:
        """Return the request with the prompt's memory applied, and otherwise as it came."""
        protocol = self.protocol
        if prompt.messages is None or history is None:
            return self.fields
        if not isinstance(protocol, Translatable):
            return self.fields | {"messages": prompt.messages}
        return self.fields | {
            protocol.history_field: protocol.context_entries(self.pieces, history)
        }

    def as_chat(self, prompt: Prompt) -> Record:
        """Translate the request, or raise `InvalidInputError` naming what stands in the way."""
        assert isinstance(self.protocol, Translatable)
        if self.fault:
            raise self.fault
        fields = self.protocol.chat_options(self.fields)
        if self.unsupported:
            raise UnsupportedError(self.unsupported)
        if not self.messages:
            raise InvalidInputError(f"{self.protocol.history_field} is missing or empty")
        messages = prompt.messages or with_results_in_place(check_messages(self.messages))
        fields |= {"messages": plain_chat(messages), "tools": self.tools}
        if fields.get("stream"):
            fields["stream_options"] = {"include_usage": True}
        if self.tools:
            return fields
        return {name: value for name, value in fields.items() if name not in _NEED_TOOLS}

"""`POST /v1/responses`."""

from collections.abc import Callable, Collection
from typing import Any

from remory.autocompact.model_server import is_overflow
from remory.gateway.protocols.base import ReplyWriter, Translatable, UnsupportedError, other_options
from remory.gateway.protocols.pieces import Piece
from remory.gateway.protocols.responses import history, tools
from remory.gateway.protocols.responses.rounds import OPENING_EVENTS, ResponseRounds
from remory.gateway.protocols.responses.writer import ResponseWriter
from remory.gateway.protocols.rounds import Rounds
from remory.history.formats.fields import Record, child, optional, tag
from remory.history.messages import Message, Tool

_TRANSLATED = ("input", "instructions", "max_output_tokens", "reasoning", "text", "tool_choice")
# These steer a provider's storage, caching and billing, or ask for what we do anyway.
_WITHOUT_EFFECT = (
    *("store", "metadata", "client_metadata", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_options"),
    *("truncation", "context_management", "max_tool_calls"),
)
_KEPT_UPSTREAM = ("previous_response_id", "conversation")
_REFUSED: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys((*_KEPT_UPSTREAM, "background", "prompt", "top_logprobs"), bool),
    **dict.fromkeys(("moderation", "image", "storage_routing", "access_programs"), bool),
    "include": lambda names: "logprobs" in str(names),
}


class _Responses(Translatable):
    route = "responses"
    history_field = "input"

    def reply_tokens(self, fields: Record) -> Any:
        return fields.get("max_output_tokens")

    def prompt_tokens(self, event: Record) -> int:
        usage = child(child(event, "response") or event, "usage")
        return optional(usage, "input_tokens", int) or 0

    def definition(self, tool: Tool) -> Record:
        return {"type": "function", **tool["function"], "strict": False}

    def rounds(self, hidden_tools: Collection[str]) -> Rounds:
        return ResponseRounds(hidden_tools)

    def failure(self, message: str, first: Record, num_sent: int) -> Record:
        error = {"code": "server_error", "message": message}
        response = child(first, "response") | {"status": "failed", "error": error}
        return {"type": "response.failed", "sequence_number": num_sent, "response": response}

    def error_in(self, event: Record) -> Any:
        return event if tag(event) == "error" else child(event, "response").get("error")

    def is_preamble(self, event: Record) -> bool:
        return tag(event) in OPENING_EVENTS

    def has_whole_history(self, fields: Record) -> bool:
        if any(fields.get(name) for name in _KEPT_UPSTREAM):
            return False
        return not any(map(history.is_reference, history.input_items(fields)))

    def pieces(self, fields: Record) -> list[Piece]:
        return history.read_pieces(fields)

    def rewrite(self, message: Message, original: Piece | None) -> list[Record]:
        return history.rewrite(message, original)

    def chat_tools(self, fields: Record) -> tuple[list[Tool], list[str]]:
        return tools.chat_tools(fields)

    def chat_options(self, fields: Record) -> Record:
        options = other_options(fields, (*_TRANSLATED, *_WITHOUT_EFFECT), _REFUSED)
        translated = {
            "max_tokens": fields.get("max_output_tokens"),
            "reasoning_effort": child(fields, "reasoning").get("effort"),
            "verbosity": child(fields, "text").get("verbosity"),
            "response_format": _response_format(child(fields, "text", "format")),
            "tool_choice": _tool_choice(fields.get("tool_choice")),
        }
        return options | {name: value for name, value in translated.items() if value is not None}

    def writer(self, fields: Record) -> ReplyWriter:
        return ResponseWriter(fields)

    def error(self, status: int, message: str) -> Record:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        code = "context_length_exceeded" if is_overflow(message) else None
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _response_format(given: Record) -> Record | None:
    if tag(given) == "json_schema":
        schema = {name: value for name, value in given.items() if name != "type"}
        return {"type": "json_schema", "json_schema": schema}
    return None if tag(given) in ("", "text") else given


def _tool_choice(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    if tag(given) not in ("function", "custom"):
        raise UnsupportedError([f"tool_choice {tag(given)}"])
    return {"type": "function", "function": {"name": tools.flat_name(given)}}


RESPONSES = _Responses()

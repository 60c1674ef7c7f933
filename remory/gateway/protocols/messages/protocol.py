"""`POST /v1/messages`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from remory.autocompact.model_server import is_overflow
from remory.gateway.protocols.base import ReplyWriter, Translatable, UnsupportedError, other_options
from remory.gateway.protocols.messages import history
from remory.gateway.protocols.messages.rounds import MessageRounds
from remory.gateway.protocols.messages.writer import MessageWriter, error_body
from remory.gateway.protocols.pieces import Piece
from remory.gateway.protocols.rounds import Rounds
from remory.history.formats.fields import (
    Record,
    as_text,
    child,
    children,
    optional,
    required,
    tag,
    text,
)
from remory.history.messages import Message, Tool

_TRANSLATED = ("system", "stop_sequences", "thinking", "output_config", "tool_choice")
# These steer a provider's caching and billing, or ask for the compaction that we do anyway.
_WITHOUT_EFFECT = (
    *("metadata", "cache_control", "service_tier", "speed", "billing_policy", "diagnostics"),
    "context_management",
)
_REFUSED: dict[str, Callable[[Any], object]] = dict.fromkeys(
    (
        "container",
        "mcp_servers",
        "inference_geo",
        "compaction",
        "fallbacks",
        "resumption",
        "thread",
    ),
    bool,
)
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORTS = {"xhigh": "high", "max": "high"}
_MOST_THINKING_TOKENS = {"low": 4096, "medium": 16_384}
# Anthropic's clients know an overflow by these words.
_OVERFLOW = "prompt is too long"


class _Messages(Translatable):
    route = "messages"
    history_field = "messages"

    def reply_tokens(self, fields: Record) -> Any:
        return fields.get("max_tokens")

    def prompt_tokens(self, event: Record) -> int:
        usage = child(child(event, "message") or event, "usage")
        return sum(optional(usage, name, int) or 0 for name in _INPUT_COUNTS)

    def definition(self, tool: Tool) -> Record:
        function = dict(tool["function"])
        schema = function.pop("parameters")
        return {**function, "input_schema": schema}

    def rounds(self, hidden_tools: Collection[str]) -> Rounds:
        return MessageRounds(hidden_tools)

    def failure(self, message: str, first: Record, num_sent: int) -> Record:
        return error_body(502, message)

    def has_whole_history(self, fields: Record) -> bool:
        return not fields.get("thread")

    def pieces(self, fields: Record) -> list[Piece]:
        return history.read_pieces(fields)

    def rewrite(self, message: Message, original: Piece | None) -> list[Record]:
        return history.rewrite(message, original)

    def join(self, pieces: Sequence[Piece]) -> list[Record]:
        return history.join(pieces)

    def chat_tools(self, fields: Record) -> tuple[list[Tool], list[str]]:
        tools = []
        unsupported = []
        for tool in children(fields, "tools"):
            if "input_schema" not in tool:
                # Anthropic runs such a tool, or has trained its models on a schema that we lack.
                unsupported.append(f"the tool {tag(tool) or tag(tool, 'name')}")
                continue
            tools.append({"type": "function", "function": _function_of(tool)})
        return tools, unsupported

    def chat_options(self, fields: Record) -> Record:
        options = other_options(fields, (*_TRANSLATED, *_WITHOUT_EFFECT), _REFUSED)
        if any(tag(last, "role") == "assistant" for last in children(fields, "messages")[-1:]):
            raise UnsupportedError(["a prefilled assistant turn"])
        choice = child(fields, "tool_choice")
        translated = {
            "stop": optional(fields, "stop_sequences", list) or None,
            "reasoning_effort": _effort(fields),
            "response_format": _response_format(child(fields, "output_config", "format")),
            "tool_choice": _tool_choice(choice),
            "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
        }
        return options | {name: value for name, value in translated.items() if value is not None}

    def writer(self, fields: Record) -> ReplyWriter:
        return MessageWriter(fields)

    def error(self, status: int, message: str) -> Record:
        if is_overflow(message) and _OVERFLOW not in message:
            message = f"{_OVERFLOW}: {message}"
        return error_body(status, message)


def _function_of(tool: Record) -> Record:
    function = {name: tool[name] for name in ("description", "strict") if tool.get(name)}
    if tool.get("input_examples"):
        examples = f"Examples of its input: {as_text(tool['input_examples'])}"
        function["description"] = f"{text(tool, 'description')}\n{examples}".strip()
    return {"name": required(tool, "name", str), **function, "parameters": tool["input_schema"]}


def _effort(fields: Record) -> str | None:
    thinking = child(fields, "thinking")
    if tag(thinking) == "disabled":
        return "none"
    effort = tag(child(fields, "output_config"), "effort")
    budget = optional(thinking, "budget_tokens", int)
    if effort or not budget:
        return _EFFORTS.get(effort, effort) or None
    return next((name for name, most in _MOST_THINKING_TOKENS.items() if budget <= most), "high")


def _response_format(given: Record) -> Record | None:
    if not given:
        return None
    schema = {"name": "reply", "schema": required(given, "schema", dict)}
    return {"type": "json_schema", "json_schema": schema}


def _tool_choice(given: Record) -> Any:
    if not given:
        return None
    if tag(given) == "tool":
        return {"type": "function", "function": {"name": required(given, "name", str)}}
    if tag(given) not in _TOOL_CHOICES:
        raise UnsupportedError([f"tool_choice {tag(given)}"])
    return _TOOL_CHOICES[tag(given)]


MESSAGES = _Messages()

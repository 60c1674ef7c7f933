"""Writing a chat reply as a message of Anthropic's, and as its events."""

import json
import secrets

from remory.gateway.protocols.base import ReplyWriter
from remory.gateway.protocols.chat.reply import ChatReply
from remory.history.formats.fields import Record, tag
from remory.history.messages import Call, parse_arguments

_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# Some clients drop a thought that has no signature. This one is never sent to a chat upstream.
_SIGNATURE = "remory-unsigned"


def error_body(status: int, message: str) -> Record:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageWriter(ReplyWriter):
    def __init__(self, fields: Record) -> None:
        self._stop_sequences = fields.get("stop_sequences") or []
        self._open: Record | None = None
        """The thought or the text that is being written."""
        self._texts: list[str] = []
        self.whole = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": fields.get("model") or "",
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            # A chat stream gives its counts last.
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }

    def start(self) -> list[Record]:
        return [{"type": "message_start", "message": self.whole | {"content": []}}]

    def keep_alive(self) -> list[Record]:
        return [{"type": "ping"}]

    def think(self, text: str) -> list[Record]:
        return self._write({"type": "thinking", "thinking": "", "signature": ""}, text)

    def say(self, text: str) -> list[Record]:
        return self._write({"type": "text", "text": ""}, text)

    def finish(self, reply: ChatReply) -> list[Record]:
        events = self._close()
        stop_reason = _STOP_REASONS.get(reply.finish_reason)
        for call in reply.calls:
            events += self._call(call)
        # Only vLLM says which sequence stopped the model.
        matched = reply.choice.get("stop_reason")
        stop_sequence = matched if matched in self._stop_sequences else None
        if stop_reason is None:
            ended = "stop_sequence" if stop_sequence else "end_turn"
            stop_reason = "tool_use" if reply.calls else ended

        cached = reply.count("prompt_tokens_details", "cached_tokens")
        usage = {
            "input_tokens": reply.count("prompt_tokens") - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.count("completion_tokens"),
        }
        delta = {"stop_reason": stop_reason, "stop_sequence": stop_sequence}
        self.whole |= delta | {"usage": usage}
        events.append({"type": "message_delta", "delta": delta, "usage": usage})
        return [*events, {"type": "message_stop"}]

    def fail(self, message: str) -> list[Record]:
        return [error_body(502, message)]

    def _write(self, empty: Record, text: str) -> list[Record]:
        kind = empty["type"]
        events = [] if tag(self._open) == kind else self._begin(empty)
        self._texts.append(text)
        return [*events, self._delta({"type": f"{kind}_delta", kind: text})]

    def _call(self, call: Call) -> list[Record]:
        arguments = parse_arguments(call.arguments)
        if arguments is None:
            # `input` must be an object. The agent refuses this one, and the model can try again.
            arguments = {"invalid_json": call.arguments}
        block: Record = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        events = self._begin(block)
        block["input"] = arguments
        events.append(
            self._delta({"type": "input_json_delta", "partial_json": json.dumps(arguments)})
        )
        return events + self._close()

    def _begin(self, block: Record) -> list[Record]:
        events = self._close()
        self._open = block
        self._texts = []
        self.whole["content"].append(block)
        start = {"type": "content_block_start", "index": self._index, "content_block": dict(block)}
        return [*events, start]

    def _close(self) -> list[Record]:
        if self._open is None:
            return []
        events = []
        kind = self._open["type"]
        if self._texts:
            self._open[kind] = "".join(self._texts)
        if kind == "thinking":
            self._open["signature"] = _SIGNATURE
            events.append(self._delta({"type": "signature_delta", "signature": _SIGNATURE}))
        self._open = None
        return [*events, {"type": "content_block_stop", "index": self._index}]

    def _delta(self, delta: Record) -> Record:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    @property
    def _index(self) -> int:
        return len(self.whole["content"]) - 1

"""Writing a chat reply as a response, and as its events."""

import copy
import secrets
import time
from itertools import count
from typing import Any

from remory.gateway.protocols.base import ReplyWriter
from remory.gateway.protocols.chat.reply import ChatReply
from remory.gateway.protocols.responses.tools import flat_name, flat_tools
from remory.history.formats.fields import Record, tag
from remory.history.messages import Call, parse_arguments

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
# What a response repeats of its request, with the defaults.
_ECHOED: Record = {
    "model": "",
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(16)}"


def usage_of(reply: ChatReply) -> Record:
    input_tokens = reply.count("prompt_tokens")
    output_tokens = reply.count("completion_tokens")
    cached = reply.count("prompt_tokens_details", "cached_tokens")
    reasoning = reply.count("completion_tokens_details", "reasoning_tokens")
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": input_tokens + output_tokens,
    }


class ResponseWriter(ReplyWriter):
    def __init__(self, fields: Record) -> None:
        self._tools = {flat_name(tool): tool for tool in flat_tools(fields) if "name" in tool}
        self._numbers = count()
        self._open: Record | None = None
        """The thought or the message that is being written."""
        self._texts: list[str] = []
        echoed = {
            name: default if fields.get(name) is None else fields[name]
            for name, default in _ECHOED.items()
        }
        self.whole = echoed | {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            "usage": None,
        }

    def start(self) -> list[Record]:
        return [self._event("created", response=self.whole), *self.keep_alive()]

    def keep_alive(self) -> list[Record]:
        return [self._event("in_progress", response=self.whole)]

    def think(self, text: str) -> list[Record]:
        events = []
        if tag(self._open) != "reasoning":
            events = self._begin({"type": "reasoning", "id": new_id("rs"), "summary": []})
            events.append(self._of_text("reasoning_summary_part.added", part=_summary("")))
        self._texts.append(text)
        return [*events, self._of_text("reasoning_summary_text.delta", delta=text)]

    def say(self, text: str) -> list[Record]:
        events = []
        if tag(self._open) != "message":
            message = {"type": "message", "id": new_id("msg"), "role": "assistant", "content": []}
            events = self._begin(message | {"status": "in_progress"})
            events.append(self._of_text("content_part.added", part=_output_text("")))
        self._texts.append(text)
        return [*events, self._of_text("output_text.delta", delta=text, logprobs=[])]

    def add(self, item: Record) -> list[Record]:
        """Write an item that has no parts."""
        return [*self._begin(item), self._done()]

    def finish(self, reply: ChatReply) -> list[Record]:
        reason = _INCOMPLETE_REASONS.get(reply.finish_reason)
        status = "incomplete" if reason else "completed"
        events = self._close(status)
        for call in reply.calls:
            is_cut_off = reason and parse_arguments(call.arguments) is None
            events += self._call(call, "incomplete" if is_cut_off else "completed")
        details = {"reason": reason} if reason else None
        self.whole |= {"status": status, "incomplete_details": details, "usage": usage_of(reply)}
        return [*events, self._event(status, response=self.whole)]

    def fail(self, message: str) -> list[Record]:
        error = {"code": "server_error", "message": message}
        self.whole |= {"status": "failed", "error": error}
        return [self._event("failed", response=self.whole)]

    def _call(self, call: Call, status: str) -> list[Record]:
        tool = self._tools.get(call.name, {"name": call.name})
        item: Record = {name: tool[name] for name in ("name", "namespace") if name in tool}
        if tag(tool) == "custom":
            given = (parse_arguments(call.arguments) or {}).get("input")
            value = given if isinstance(given, str) else call.arguments
            item |= {"type": "custom_tool_call", "id": new_id("ctc")}
            field = "input"
        else:
            value = call.arguments
            item |= {"type": "function_call", "id": new_id("fc")}
            field = "arguments"
        item |= {"call_id": call.id, field: "", "status": "in_progress"}
        events = self._begin(item)
        events.append(self._of_item(f"{item['type']}_{field}.delta", delta=value))
        events.append(self._of_item(f"{item['type']}_{field}.done", **{field: value}))
        item |= {field: value, "status": status}
        return [*events, self._done()]

    def _begin(self, item: Record) -> list[Record]:
        events = self._close("completed")
        self._open = item
        self._texts = []
        self.whole["output"].append(item)
        return [*events, self._event("output_item.added", output_index=self._index, item=item)]

    def _close(self, status: str) -> list[Record]:
        """End the thought or the message that is being written, if there is one."""
        if self._open is None:
            return []
        text = "".join(self._texts)
        if tag(self._open) == "reasoning":
            self._open["summary"] = [_summary(text)]
            events = [
                self._of_text("reasoning_summary_text.done", text=text),
                self._of_text("reasoning_summary_part.done", part=_summary(text)),
            ]
        else:
            self._open |= {"content": [_output_text(text)], "status": status}
            events = [
                self._of_text("output_text.done", text=text, logprobs=[]),
                self._of_text("content_part.done", part=_output_text(text)),
            ]
        return [*events, self._done()]

    def _done(self) -> Record:
        event = self._event("output_item.done", output_index=self._index, item=self._open)
        self._open = None
        return event

    @property
    def _index(self) -> int:
        return len(self.whole["output"]) - 1

    def _of_text(self, kind: str, **fields: Any) -> Record:
        part_index = "summary_index" if tag(self._open) == "reasoning" else "content_index"
        return self._of_item(kind, **fields, **{part_index: 0})

    def _of_item(self, kind: str, **fields: Any) -> Record:
        return self._event(kind, item_id=tag(self._open, "id"), output_index=self._index, **fields)

    def _event(self, kind: str, **fields: Any) -> Record:
        # Copied, since the response and its items go on changing.
        numbered = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return numbered | copy.deepcopy(fields)


def _summary(text: str) -> Record:
    return {"type": "summary_text", "text": text}


def _output_text(text: str) -> Record:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

"""A model server with a scripted model, which speaks any of the three protocols and is as strict as providers are."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from itertools import count

from tests.support.loopback import serving_for

CHAT, RESPONSES, MESSAGES = "chat/completions", "responses", "messages"
CHAT_FIELDS = {
    "role",
    "content",
    "reasoning_content",
    "tool_calls",
    "tool_call_id",
    "refusal",
    "name",
    "reasoning_details",
}
_ids = count(1)


@dataclass
class Turn:
    """What the model says. A call is a name and its arguments."""

    text: str = ""
    calls: list = field(default_factory=list)
    thought: str = ""
    is_cut_off: bool = False
    edit: Callable = lambda message: None
    """Changes a chat message, or the first delta of its stream."""


class RefusedError(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


def history_of(body):
    history = body.get("messages", body.get("input"))
    return [{"role": "user", "content": history}] if isinstance(history, str) else history


def tool_names(body):
    return [tool.get("function", tool).get("name") for tool in body.get("tools") or ()]


def prompt_of(body):
    """The prompt as a template would write it: one text, which a longer history extends."""
    parts = [body.get("tools"), body.get("system"), body.get("instructions"), *history_of(body)]
    return "".join(json.dumps(part, ensure_ascii=False) for part in parts if part)


class Upstream:
    def __init__(self, routes, context_tokens):
        self.routes = routes
        self.context_tokens = context_tokens
        self.reset()

    def reset(self):
        self.requests = []
        self.script = lambda _: Turn("OK.")
        self.count = lambda body: len(prompt_of(body)) // 4
        self.events_sent = None
        """How many of a stream's events to send before hanging up. None sends all."""

    @property
    def answered(self):
        return [each["body"] for each in self.requests if "num_tokens" in each]

    def running(self):
        return serving_for(self, _Handler)

    def answer(self, request):
        """Return the whole reply, and its events."""
        route = request["route"]
        body = request["body"]
        if route.removesuffix("/count_tokens") not in self.routes:
            raise RefusedError("Not Found", 404)
        _require("model" in body, "model is required")
        check, write = _PROTOCOLS[route.removesuffix("/count_tokens")]
        check(body)
        num_tokens = self.count(body)
        if route.endswith("/count_tokens"):
            return {"input_tokens": num_tokens}, []
        if num_tokens > self.context_tokens:
            message = f"This model's maximum context length is {self.context_tokens} tokens."
            if route == RESPONSES and body.get("stream"):
                failed = {"error": {"code": "context_length_exceeded", "message": message}}
                return {}, [
                    {"type": "response.created", "response": {}},
                    {"type": "response.failed", "response": failed},
                ]
            raise RefusedError(message)
        _require(len(self.requests) < 200, "the agent is going round in circles")
        turn = self.script(body)
        request["num_tokens"] = num_tokens
        calls = [(f"call_{next(_ids)}", name, json.dumps(arguments)) for name, arguments in turn.calls]
        return write(body, turn, calls, num_tokens)


def _require(condition, message):
    if not condition:
        raise RefusedError(message)


def _check_chat(body):
    waiting = set()
    for position, message in enumerate(body["messages"]):
        role = message["role"]
        _require(role in ("user", "assistant", "tool") or (role, position) == ("system", 0), f"bad role {role}")
        _require(message.keys() <= CHAT_FIELDS, f"unknown fields {message.keys() - CHAT_FIELDS}")
        if role == "tool":
            _require(message["tool_call_id"] in waiting, "a result has no call")
            _require("image_url" not in json.dumps(message), "only users send images")
            waiting.remove(message["tool_call_id"])
        else:
            _require(not waiting, "a call has no result")
            waiting = {call["id"] for call in message.get("tool_calls") or ()}
    _require(not waiting, "a call has no result")
    _require(body.get("tools") or "tool_choice" not in body, "tool_choice needs tools")


def _check_responses(body):
    waiting = {}
    items = history_of(body)
    for item, following in zip(items, [*items[1:], {}], strict=True):
        kind = item.get("type", "message")
        if kind == "reasoning":
            _require(item["encrypted_content"] == f"sealed {item['id']}", "the reasoning was changed")
            _require(following.get("id", "").endswith(item["id"]), "reasoning lacks its following item")
        elif kind.endswith("_call") and "call_id" in item:
            waiting[item["call_id"]] = kind
        elif kind.endswith("_output"):
            _require(f"{waiting.pop(item['call_id'], None)}_output" == kind, "an output has no call of its kind")
    _require(not waiting, "a call has no output")


def _check_messages(body):
    waiting = set()
    for message in body["messages"]:
        _require(message.keys() == {"role", "content"}, "a message has other fields")
        blocks = message["content"] if isinstance(message["content"], list) else []
        results = {block["tool_use_id"] for block in blocks if block["type"] == "tool_result"}
        _require(results == waiting, "each tool_use needs its tool_result in the next message")
        waiting = {block["id"] for block in blocks if block["type"] == "tool_use"}
        for block in blocks:
            _require(
                block["type"] != "thinking" or block["signature"] == f"signed {block['thinking']}", "bad signature"
            )


def _halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def _write_chat(body, turn, calls, num_tokens):
    head = {"id": f"chat_{next(_ids)}", "created": 1, "model": body["model"]}
    usage = {"prompt_tokens": num_tokens, "completion_tokens": 7, "total_tokens": num_tokens + 7}
    usage["prompt_tokens_details"] = {"cached_tokens": 2}
    finish = "length" if turn.is_cut_off else "tool_calls" if calls else "stop"
    message = {"role": "assistant", "content": turn.text or None}
    if turn.thought:
        message["reasoning_content"] = turn.thought
    if calls:
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in calls
        ]
    choice = {"index": 0, "message": message, "finish_reason": finish}

    deltas = [{"role": "assistant"}]
    turn.edit(message)
    turn.edit(deltas[0])
    deltas += [{"reasoning_content": half} for half in _halves(turn.thought)]
    deltas += [{"content": half} for half in _halves(turn.text)]
    for index, (call_id, name, _) in enumerate(calls):
        opening = {"index": index, "id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
        deltas.append({"tool_calls": [opening]})
    # Parallel calls' arguments arrive interleaved.
    for half in (0, 1):
        for index, (_, _, arguments) in enumerate(calls):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": _halves(arguments)[half]}}]})
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    whole = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
    return whole, [head | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]


def _write_responses(body, turn, calls, num_tokens):
    thought_id = f"rs_{next(_ids)}"
    items = []
    if turn.thought:
        summary = [{"type": "summary_text", "text": turn.thought}]
        items.append(
            {"type": "reasoning", "id": thought_id, "summary": summary, "encrypted_content": f"sealed {thought_id}"}
        )
    if turn.text:
        content = [{"type": "output_text", "text": turn.text, "annotations": []}]
        items.append(
            {
                "type": "message",
                "id": f"msg_{thought_id}",
                "role": "assistant",
                "status": "completed",
                "content": content,
            }
        )
    for call_id, name, arguments in calls:
        named = {"id": f"fc_{call_id}_{thought_id}", "call_id": call_id, "name": name}
        items.append({"type": "function_call", **named, "arguments": arguments, "status": "completed"})
    usage = {"input_tokens": num_tokens, "output_tokens": 7, "total_tokens": num_tokens + 7}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    begun = {"id": f"resp_{thought_id}", "object": "response", "created_at": 1, "model": body["model"], "output": []}
    begun |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": body.get("tools") or []}
    whole = begun | {"output": items, "usage": usage, "status": "completed", "novel": 1}

    events = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(items):
        at = {"output_index": index}
        inside = at | {"item_id": item["id"]}
        empty = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        events.append({"type": "response.output_item.added", **at, "item": item | empty})
        if item["type"] == "message":
            inside["content_index"] = 0
            events.append({"type": "response.content_part.added", **inside, "part": item["content"][0] | {"text": ""}})
            events += [
                {"type": "response.output_text.delta", **inside, "delta": half, "logprobs": []}
                for half in _halves(turn.text)
            ]
        elif item["type"] == "function_call":
            kind = "response.function_call_arguments.delta"
            events += [{"type": kind, **inside, "delta": half} for half in _halves(item["arguments"])]
        events.append({"type": "response.output_item.done", **at, "item": item})
    events.append({"type": "response.completed", "response": whole})
    return whole, [event | {"sequence_number": number} for number, event in enumerate(events)]


def _write_messages(body, turn, calls, num_tokens):
    written = []
    if turn.thought:
        block = {"type": "thinking", "thinking": turn.thought, "signature": f"signed {turn.thought}"}
        deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(turn.thought)]
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
        written.append((block, {"thinking": "", "signature": ""}, deltas))
    if turn.text:
        deltas = [{"type": "text_delta", "text": half} for half in _halves(turn.text)]
        written.append(({"type": "text", "text": turn.text}, {"text": ""}, deltas))
    for call_id, name, arguments in calls:
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(arguments)]
        written.append(
            ({"type": "tool_use", "id": call_id, "name": name, "input": json.loads(arguments)}, {"input": {}}, deltas)
        )
    usage = {"input_tokens": 3, "cache_read_input_tokens": num_tokens - 3, "output_tokens": 7}
    begun = {"id": f"msg_{next(_ids)}", "type": "message", "role": "assistant", "model": body["model"], "usage": usage}
    ending = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}

    events = [{"type": "message_start", "message": begun | {"content": []}}]
    for index, (block, empty, deltas) in enumerate(written):
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": ending, "usage": {"output_tokens": 7}}, {"type": "message_stop"}]
    return begun | ending | {"content": [block for block, _, _ in written], "novel": 1}, events


_PROTOCOLS = {
    CHAT: (_check_chat, _write_chat),
    RESPONSES: (_check_responses, _write_responses),
    MESSAGES: (_check_messages, _write_messages),
}


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        cards = [{"id": "model", "max_model_len": self.owner.context_tokens}]
        self._send(200, "application/json", json.dumps({"object": "list", "data": cards}))

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        route = self.path.partition("?")[0].removeprefix("/v1/")
        request = {"route": route, "path": self.path, "headers": self.headers, "raw": raw, "body": json.loads(raw)}
        self.owner.requests.append(request)
        try:
            whole, events = self.owner.answer(request)
        except RefusedError as error:
            return self._send(error.status, "application/json", json.dumps({"error": {"message": str(error)}}))
        if not request["body"].get("stream"):
            return self._send(200, "application/json", json.dumps(whole))
        lines = []
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            lines.append(f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n")
        if route == CHAT:
            lines.append("data: [DONE]\n\n")
        return self._send(200, "text/event-stream", "".join(lines[: self.owner.events_sent]))

    def _send(self, status, content_type, text):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Retry-After", "7")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass

"""A model server with no model, which is as strict about a request's fields as real ones are."""

import base64
import io
import json
import zipfile
from http.server import BaseHTTPRequestHandler

from tests.support.loopback import serving_for

SUMMARY = "Reports were checked against the statement, and every invoice so far is in it."
WIDTH_OF_STARTER = 576


def error(status, message):
    return status, {"error": {"message": message}}


class Upstream:
    """`kind` is `vllm`, which takes any field, or `closed`, which refuses as OpenAI's reasoning models do.

    `embeddings` is `refused`, `ignored` or `read`.
    A test may set `fault` to a function of the request's body, which gives an error or nothing.
    """

    def __init__(self, cards, *, kind="vllm", key=None, embeddings="refused", width=WIDTH_OF_STARTER):
        self.cards, self.kind, self.key, self.embeddings, self.width = cards, kind, key, embeddings, width
        self.requests = []
        self.fault = None

    def running(self):
        return serving_for(self, _Handler)

    @property
    def summary_requests(self):
        return [body for body in self.requests if asks_for_summary(body)]

    def answer(self, path, authorization, body):
        if self.key and authorization != f"Bearer {self.key}":
            return error(401, f"Incorrect API key provided: {authorization}")
        route = path.partition("?")[0]
        if route == "/v1/models" and self.cards is not None:
            return 200, {"object": "list", "data": self.cards}
        if route != "/v1/chat/completions":
            return error(404, "Not Found")
        self.requests.append(body)
        return (self.fault and self.fault(body)) or self._refusal(body) or self._completion(body)

    def _refusal(self, body):
        if self.cards and body["model"] not in [card["id"] for card in self.cards]:
            return error(404, f"The model `{body['model']}` does not exist.")
        if self.embeddings == "refused" and _rows_in(body):
            return error(400, "Unknown part type: prompt_embeds")
        if self.kind != "closed":
            return None
        if "chat_template_kwargs" in body:
            return error(400, "Unrecognized request argument supplied: chat_template_kwargs")
        if "max_tokens" in body:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if body.get("temperature", 1) != 1:
            return error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        return None

    def _completion(self, body):
        texts = [part.get("text", "") for part in _parts_in(body)]
        num_tokens = sum(len(text) // 4 + 4 for text in texts)
        if self.embeddings == "read":
            num_tokens += sum(len(rows) // (4 * self.width) for rows in _rows_in(body))
        limit = (self.cards or [{}])[0].get("max_model_len")
        if limit and num_tokens > limit:
            return error(400, f"This model's maximum context length is {limit} tokens.")

        message = {"role": "assistant", "content": SUMMARY if asks_for_summary(body) else "Next."}
        if "Use your tool" in texts[-1]:
            function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"number": "0003"}'}
            message["tool_calls"] = [{"id": "call_1", "type": "function", "function": function}]
        usage = {"prompt_tokens": num_tokens, "completion_tokens": 2, "total_tokens": num_tokens + 2}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return 200, {"id": "1", "created": 1, "model": body["model"], "choices": [choice], "usage": usage}


def asks_for_summary(body):
    return "nothing but the summary" in json.dumps(body["messages"][-1])


def _parts_in(body):
    for message in body["messages"]:
        content = message.get("content") or ""
        yield from [{"type": "text", "text": content}] if isinstance(content, str) else content


def _rows_in(body):
    """The bytes of each tensor."""
    files = [base64.b64decode(part["data"]) for part in _parts_in(body) if part["type"] == "prompt_embeds"]
    return [zipfile.ZipFile(io.BytesIO(file)).read("archive/data/0") for file in files]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(None)

    def do_POST(self):
        self._reply(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _reply(self, body):
        status, value = self.owner.answer(self.path, self.headers["Authorization"], body)
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass

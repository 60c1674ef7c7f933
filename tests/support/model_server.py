"""A small OpenAI-compatible server that builds prompts as vLLM does, and runs Transformers on them."""

import base64
import copy
import io
import json
import threading
from http.server import BaseHTTPRequestHandler

import torch

from tests.support.loopback import serving_for

PLACEHOLDER = "<prompt_embeds>"


class RefusedError(Exception):
    pass


def assemble(tokenizer, messages, tools=None, takes_parts=False):
    """The prompt's ids with None for each row, and the rows."""
    turns, tensors = copy.deepcopy(messages), []
    for turn in turns:
        content, texts = turn.get("content") or "", []
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if part["type"] == "prompt_embeds":
                file = io.BytesIO(base64.b64decode(part["data"], validate=True))
                tensors.append(torch.load(file, weights_only=True))
            texts.append(PLACEHOLDER if part["type"] == "prompt_embeds" else part["text"])
        texts = list(filter(None, texts))
        turn["content"] = [{"type": "text", "text": text} for text in texts] if takes_parts else "\n".join(texts)
        for call in turn.get("tool_calls") or ():
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    text = tokenizer.apply_chat_template(turns, tools=tools or None, add_generation_prompt=True, tokenize=False)
    first, *others = (tokenizer.encode(each, add_special_tokens=False) for each in text.split(PLACEHOLDER))
    if len(others) != len(tensors):
        raise RefusedError(f"Text content may not contain the reserved placeholder {PLACEHOLDER}")
    for rows, ids in zip(tensors, others, strict=True):
        first += [None] * len(rows) + ids
    return first, torch.cat(tensors) if tensors else None


class ModelServer:
    """A test may set `script` to a function of the request that gives the reply, since a tiny model calls no tools."""

    def __init__(self, model, tokenizer, name, context_tokens):
        self.model, self.tokenizer, self.context_tokens = model, tokenizer, context_tokens
        self.cards = [
            {"id": name, "root": name, "max_model_len": context_tokens},
            {"id": "alias", "root": name, "max_model_len": context_tokens},
            {"id": "other", "root": "example/other-model", "max_model_len": context_tokens},
            {"id": "unmeasured", "root": name},
        ]
        self._lock = threading.Lock()
        self.reset()

    def reset(self):
        self.requests, self.script, self.may_finish, self.was_cut_off = [], None, threading.Event(), threading.Event()
        self.may_finish.set()

    @property
    def answered(self):
        return [each for each in self.requests if "num_tokens" in each]

    def running(self):
        return serving_for(self, _Handler)

    def complete(self, request):
        body = request["body"]
        with self._lock:
            ids, rows = assemble(self.tokenizer, body["messages"], body.get("tools"))
            if len(ids) + (body.get("max_tokens") or body.get("max_completion_tokens") or 1) > self.context_tokens:
                raise RefusedError(f"This model's maximum context length is {self.context_tokens} tokens.")
            request |= {"num_tokens": len(ids), "num_rows": ids.count(None)}
            with torch.no_grad():
                embeddings = self.model.get_input_embeddings()(torch.tensor([each or 0 for each in ids]))
                if rows is not None:
                    embeddings[torch.tensor([each is None for each in ids])] = rows.to(embeddings)
                logprobs = self.model(inputs_embeds=embeddings[None], logits_to_keep=1).logits[0, -1].log_softmax(-1)
        token = int(logprobs.argmax())
        message = {"role": "assistant", "content": f"token {token}"} | ((self.script and self.script(body)) or {})
        chosen = {"token": f"token_id:{token}", "logprob": float(logprobs[token]), "top_logprobs": []}
        choice = {"index": 0, "message": message, "logprobs": {"content": [chosen]}, "finish_reason": "stop"}
        usage = {"prompt_tokens": len(ids), "completion_tokens": 1, "total_tokens": len(ids) + 1}
        return {"id": "1", "created": 1, "model": body["model"], "choices": [choice], "usage": usage, "novel": [1.5]}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._reply(200, {"object": "list", "data": self.owner.cards})

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        request = {"path": self.path, "headers": self.headers, "raw": raw}
        self.owner.requests.append(request)
        if self.path in ("/v1/embeddings", "/v1/completions"):
            return self._reply(200, {"answered": self.path})
        try:
            request["body"] = json.loads(request["raw"])
            completion = self.owner.complete(request)
        except (RefusedError, ValueError, LookupError) as error:
            return self._reply(400, {"error": {"message": str(error), "type": "BadRequestError", "code": 400}})
        return self._stream(completion) if request["body"].get("stream") else self._reply(200, completion)

    def _reply(self, status, value):
        body = json.dumps(value).encode()
        self._begin(status, {"Content-Type": "application/json", "Content-Length": len(body)})
        self.wfile.write(body)

    def _stream(self, completion):
        """Holds back its last event until `may_finish` is set."""
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        delta = completion["choices"][0]["message"]
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta.get("tool_calls", ()))]
        try:
            self._send_piece(f"data: {json.dumps(completion | {'choices': [{'index': 0, 'delta': delta}]})}\n\n")
            while not self.owner.may_finish.wait(0.05):
                self._send_piece(": waiting\n\n")
            self._send_piece("data: [DONE]\n\n")
            self._send_piece("")
        except OSError:
            self.close_connection = True
            self.owner.was_cut_off.set()

    def _send_piece(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Request-Id": "upstream-1"}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass

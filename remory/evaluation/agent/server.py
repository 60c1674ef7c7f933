"""Asking an OpenAI-compatible server, and keeping each reply so that a killed run can resume."""

import json
import re
import ssl
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import httpx
from pydantic import BaseModel, ValidationError

from remory.errors import ConfigError, InvalidInputError, UnavailableError
from remory.evaluation.agent.tasks import Action
from remory.hashing import hash_json
from remory.history.estimate import estimate_tokens
from remory.history.messages import calls_of, map_strings, parse_arguments, text_of, valid_unicode
from remory.history.shorten import one_line
from remory.summary.dialect import Dialect

_TRIES = 4
_FIRST_PAUSE_S = 0.5
_TIMEOUT = httpx.Timeout(1800, connect=10)
_QUOTED_CHARACTERS = 300
# A server without a parser for the model's format leaves its calls in the text.
_WRITTEN_CALLS = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


class NotAskedError(Exception):
    """A server that only replays has no reply to this request."""


class _RefusedError(Exception):
    """The server answered with an error that may be about one request alone."""


class Reply(BaseModel, frozen=True):
    text: str
    actions: list[Action]
    is_cut_off: bool
    tokens: int
    """Of the prompt and the reply together."""
    is_estimated: bool
    """Whether the server left out its count."""
    refusal: str | None = None
    """What the server said, if it fails on this request and not on others."""


@dataclass(frozen=True, kw_only=True)
class ModelServer:
    """Threads may share it. The same request always gets the same reply, and is sent once."""

    url: str
    model: str
    replies: Path
    """A folder, with a file for each request."""
    max_tokens: int
    api_key: str | None = field(default=None, repr=False)
    only_replays: bool = False
    stopping: threading.Event = field(default_factory=threading.Event)
    dialect: Dialect = field(default_factory=Dialect)

    def ask(self, fields: Mapping[str, Any]) -> Reply:
        body = {"model": self.model, "temperature": 0, **fields}
        body["max_tokens"] = min(self.max_tokens, body.get("max_tokens", self.max_tokens))
        file = self.replies / f"{hash_json(body)}.json"
        # A kill may have left half a file, and that request is then made again.
        with suppress(FileNotFoundError, ValidationError):
            return Reply.model_validate_json(file.read_bytes())
        if self.only_replays or self.stopping.is_set():
            raise NotAskedError
        reply = self._reply_to(body)
        self.keep(file, reply.model_dump())
        return reply

    def keep(self, file: Path, record: Mapping[str, Any]) -> None:
        try:
            self.replies.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(record), encoding="ascii")
        except OSError as error:
            raise ConfigError(f"{self.replies} cannot be written: {error.strerror}") from None

    def _reply_to(self, body: dict[str, Any]) -> Reply:
        try:
            return _read_reply(self._post(body), body)
        except _RefusedError as refused:
            # A prompt may be too long, or a reply too much for the server's parser. That would
            # happen again on resuming, so it fails one episode, provided that the server is well.
            try:
                self._post(
                    body | {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 1}
                )
            except _RefusedError:
                raise ConfigError(f"the model server {refused}") from None
            return Reply(
                text="",
                actions=[],
                is_cut_off=False,
                tokens=0,
                is_estimated=False,
                refusal=str(refused),
            )

    def _post(self, body: dict[str, Any]) -> httpx.Response:
        base, question_mark, query = self.url.partition("?")
        url = f"{base.rstrip('/')}/chat/completions{question_mark}{query}"
        headers = {"Authorization": f"Bearer {self.api_key.strip()}"} if self.api_key else {}
        for number in range(_TRIES):
            if number:
                time.sleep(_FIRST_PAUSE_S * 2 ** (number - 1))
            try:
                with httpx.Client(
                    timeout=_TIMEOUT, headers=headers, verify=_certificates()
                ) as http:
                    response = self.dialect.post(lambda each: http.post(url, json=each), body)
            except httpx.RequestError as error:
                problem = f"did not answer ({type(error).__name__})"
                continue
            if response.is_success:
                return response
            problem = f"answered {response.status_code}: {self._quoted(response)}"
            is_last_try = number == _TRIES - 1
            if response.status_code in (400, 413, 422) or (
                response.status_code == 500 and is_last_try
            ):
                raise _RefusedError(problem)
            if response.status_code < 500 and response.status_code not in (408, 429):
                raise ConfigError(f"the model server {problem}")
        raise UnavailableError(f"the model server {problem}. Repeat the command to resume")

    def _quoted(self, response: httpx.Response) -> str:
        text = response.text.replace(self.api_key.strip(), "***") if self.api_key else response.text
        return one_line(text, _QUOTED_CHARACTERS)


@cache
def _certificates() -> ssl.SSLContext:
    """Loading them takes longer than a fast server's reply."""
    return httpx.create_ssl_context()


def check_url(url: str) -> None:
    with suppress(httpx.InvalidURL):
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host:
            return
    raise InvalidInputError("--url must look like http://127.0.0.1:8000/v1")


def _read_reply(response: httpx.Response, body: Mapping[str, Any]) -> Reply:
    try:
        completion = response.json()
        choice = completion["choices"][0]
        message = choice["message"]
        text = text_of(message)
        actions = [_action(call.name, call.arguments) for call in calls_of(message)]
        usage = completion.get("usage") or {}
        counted = (usage.get("prompt_tokens") or 0) + (usage.get("completion_tokens") or 0)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ConfigError("the model server's reply was not a chat completion") from None
    if "tools" in body and not actions:
        actions = _written_actions(text)
        text = _WRITTEN_CALLS.sub("", text).strip() if actions else text
    exchanged = json.dumps([body["messages"], body.get("tools"), message], ensure_ascii=False)
    return Reply(
        text=valid_unicode(text),
        actions=actions,
        is_cut_off=choice.get("finish_reason") == "length",
        tokens=counted or estimate_tokens(exchanged),
        is_estimated=not counted,
    )


def _written_actions(text: str) -> list[Action]:
    """Read calls in `<tool_call>` tags, each of which holds one JSON object or a list of them."""
    calls = []
    for written in _WRITTEN_CALLS.findall(text):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(written)
            calls += parsed if isinstance(parsed, list) else [parsed]
    return [
        _action(call["name"], call.get("arguments"))
        for call in calls
        if isinstance(call, dict) and isinstance(call.get("name"), str)
    ]


def _action(name: str, arguments: object) -> Action:
    """Arguments that are no JSON object count as none, so that the tool answers with an error."""
    parsed = parse_arguments(arguments) if isinstance(arguments, str) else arguments
    fields = parsed if isinstance(parsed, dict) else {}
    return Action(valid_unicode(name), map_strings(fields, valid_unicode, valid_unicode))

"""Fitting a chat completion request to a server that refuses some of its fields."""

import re
from collections.abc import Callable
from typing import Any

import httpx

Body = dict[str, Any]

THINKING_OFF: Body = {
    # For Ollama, and for closed APIs whose model can do without thinking.
    "reasoning_effort": "none",
    # For vLLM, SGLang and llama.cpp. DeepSeek's and Kimi's templates read the second name.
    "chat_template_kwargs": {"enable_thinking": False, "thinking": False},
}
# The words with which a server complains of each field that a request can do without.
_COMPLAINTS = {
    "reasoning_effort": r"reasoning.effort",
    "chat_template_kwargs": r"chat_template_kwargs",
    "temperature": r"temperature",
    "max_tokens": r"max_completion_tokens",
}
_BAD_REQUEST = (400, 422)
# llama.cpp gives this status to a field that the chat template refuses.
_TEMPLATE_FAILED = 500
# Further on, an error may quote the request.
_OPENING_CHARACTERS = 600


class Dialect:
    """Learns what one model refuses, so that only its first request has to be repeated.

    OpenAI's reasoning models, for one, take no temperature and no unknown field, and know
    `max_tokens` by another name.
    """

    def __init__(self) -> None:
        self._refused: frozenset[str] = frozenset()

    def post(self, send: Callable[[Body], httpx.Response], body: Body) -> httpx.Response:
        """Send the body, and again without each field that is refused. Return the last reply."""
        refused = self._refused
        while True:
            fitted = _without(body, refused)
            response = send(fitted)
            field = _field_to_blame(response, fitted)
            if field is None:
                break
            refused |= {field}
        # A field may have been blamed for another fault, so only a success teaches anything.
        if response.is_success:
            self._refused = refused
        return response


def _without(body: Body, refused: frozenset[str]) -> Body:
    fitted = {name: value for name, value in body.items() if name not in refused}
    if "max_tokens" in refused and "max_tokens" in body:
        fitted["max_completion_tokens"] = body["max_tokens"]
    return fitted


def _field_to_blame(response: httpx.Response, body: Body) -> str | None:
    if response.status_code not in (*_BAD_REQUEST, _TEMPLATE_FAILED):
        return None
    complaint = response.text[:_OPENING_CHARACTERS]
    for field, words in _COMPLAINTS.items():
        if field in body and re.search(words, complaint, re.IGNORECASE):
            return field
    if response.status_code == _TEMPLATE_FAILED:
        return None
    # Not every server names the field that it does not know.
    return next((field for field in THINKING_OFF if field in body), None)

"""Small real requests to the upstream. No error that they raise holds a secret."""

from typing import Any

import httpx

from remory.autocompact.model_server import listing_headers
from remory.errors import ConfigError, UnavailableError
from remory.history.messages import Message
from remory.settings import GatewaySettings
from remory.summary.dialect import THINKING_OFF, Dialect

_CONNECT_TIMEOUT_S = 5
_LISTING_TIMEOUT_S = 10
# A server such as Ollama loads its model on the first request.
_COMPLETION_TIMEOUT_S = 60
_LONGEST_COMPLAINT = 300
_GREETING: list[Message] = [{"role": "user", "content": "Say OK."}]
# A shorter value in an address, such as a version, is no secret and would mask other words.
_SHORTEST_QUERY_SECRET = 12


class RefusedError(ConfigError):
    """The upstream answered, but not with what was asked for."""


class KeyRefusedError(RefusedError):
    """The upstream wants a key, or another one."""


class Probe:
    """Each request raises `RefusedError`, or `UnavailableError` if no answer comes."""

    def __init__(self, settings: GatewaySettings) -> None:
        given = httpx.URL(str(settings.upstream_url))
        self.url = given.copy_with(path=given.path.rstrip("/") or "/v1")
        key = settings.upstream_api_key
        self._key = key.get_secret_value().strip() if key else ""
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError("REMORY_UPSTREAM_API_KEY holds a character that no header can carry")
        self._dialect = Dialect()

    @property
    def address(self) -> str:
        """The upstream's address, without the parts that may hold a secret."""
        return str(self.url.copy_with(userinfo=b"", query=None))

    def list_models(self) -> list[dict[str, Any]]:
        """Return the cards of `/v1/models` that have a name."""
        listing = self._read(self._send("GET", "models", None, _LISTING_TIMEOUT_S))
        cards = listing.get("data")
        if not isinstance(cards, list):
            raise RefusedError("its reply holds no list of models")
        return [
            card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)
        ]

    def complete(
        self, model: str, messages: list[Message] = _GREETING, max_tokens: int = 16, **fields: Any
    ) -> dict[str, Any]:
        """Return a chat completion whose first choice has a message."""

        def send(body: dict[str, Any]) -> httpx.Response:
            return self._send("POST", "chat/completions", body, _COMPLETION_TIMEOUT_S)

        body = {"model": model, "messages": messages, "max_tokens": max_tokens}
        completion = self._read(self._dialect.post(send, body | THINKING_OFF | fields))
        try:
            has_message = isinstance(completion["choices"][0]["message"], dict)
        except (LookupError, TypeError):
            has_message = False
        if not has_message:
            raise RefusedError("its reply is not a chat completion")
        return completion

    def _send(self, method: str, route: str, body: Any, timeout_s: float) -> httpx.Response:
        url = self.url.copy_with(path=f"{self.url.path}/{route}")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        if route == "models":
            headers |= listing_headers(self._key)
        timeout = httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S)
        try:
            return httpx.request(method, url, json=body, headers=headers, timeout=timeout)
        except httpx.RequestError as error:
            problem = f"the upstream at {self.address} did not answer ({type(error).__name__})"
            raise UnavailableError(problem) from None

    def _read(self, response: httpx.Response) -> dict[str, Any]:
        status = f"{response.status_code} {response.reason_phrase}"
        if response.status_code in (401, 403):
            # Its own words are left out, since they often quote a part of the key.
            fault = "refused the key in" if self._key else "wants a key: set"
            raise KeyRefusedError(f"the upstream {fault} REMORY_UPSTREAM_API_KEY ({status})")
        try:
            reply = response.json()
        except ValueError:
            reply = None
        if not response.is_success:
            raise RefusedError(f"it answered {status}{self._complaint_in(reply)}")
        if not isinstance(reply, dict):
            raise RefusedError("its reply is not a JSON object")
        return reply

    def _complaint_in(self, reply: Any) -> str:
        """Return a colon and the server's own words for an error, or nothing if it gives none."""
        error = reply.get("error", reply) if isinstance(reply, dict) else None
        words = error.get("message") if isinstance(error, dict) else error
        if not isinstance(words, str):
            return ""
        in_query = [
            each for each in self.url.params.values() if len(each) >= _SHORTEST_QUERY_SECRET
        ]
        for secret in filter(None, (self._key, self.url.password, *in_query)):
            words = words.replace(secret, "[masked]")
        return f": {' '.join(words.split())[:_LONGEST_COMPLAINT]}"

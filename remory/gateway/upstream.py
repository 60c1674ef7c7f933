"""The model server behind the proxy. Traffic either way changes as little as HTTP allows."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import Any

import httpx
from fastapi import HTTPException, Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from remory.autocompact.model_server import UpstreamModel, listing_headers, read_listing
from remory.gateway.bodies import Body
from remory.gateway.guard import callers_key
from remory.settings import GatewaySettings

EMBEDDINGS = "prompt_embeds"
MAX_TOKENS = "max_tokens"

_OF_ONE_CONNECTION = {
    "connection",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "expect",
    "host",
}
_CREDENTIALS = {"authorization", "proxy-authorization", "api-key", "x-api-key", "cookie"}
_NOT_SENT = _OF_ONE_CONNECTION | _CREDENTIALS | {"content-length", "accept-encoding"}
# The body is decoded on its way. A cookie would belong to the upstream's key, which tenants share.
_NOT_RETURNED = _OF_ONE_CONNECTION | {"content-length", "content-encoding", "date", "set-cookie"}
_OF_OTHER_PROTOCOLS = (b"anthropic-", b"openai-beta")
_NO_ROUTE_STATUSES = (404, 405, 501)
_LACK_LIFE_S = 600
_LARGE_SENDS_AT_ONCE = 4
_LISTING_LIFE_S = 60
_LISTING_RETRY_S = 5
_LISTING_TIMEOUT_S = 5


class Upstream:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._url = httpx.URL(str(settings.upstream_url))
        key = settings.upstream_api_key
        self._key = key.get_secret_value().strip() if key else ""
        self._own_headers = {"accept-encoding": "identity"}
        if self._key:
            self._own_headers["authorization"] = f"Bearer {self._key}"
        self._http = httpx.AsyncClient(
            timeout=httpx.Timeout(settings.upstream_timeout_s, connect=10),
            # The upstream does the queueing. We close idle connections before it would, at 5 s.
            limits=httpx.Limits(
                max_connections=None, max_keepalive_connections=64, keepalive_expiry=3
            ),
        )
        self.large_sends = asyncio.Semaphore(_LARGE_SENDS_AT_ONCE)
        """Held while a large memory's soft tokens are loaded and sent, to bound their memory."""
        self._lacking_until: dict[str, float] = {}
        self._cards: Any = None
        self._stale_at = -math.inf
        self._listing: asyncio.Task[None] | None = None

    async def send(
        self,
        request: Request,
        route: str,
        body: Body | bytes | None = None,
        is_translated: bool = False,
    ) -> httpx.Response:
        """Forward a request, and return at the reply's headers. The caller closes it."""
        key = callers_key(request.headers).encode("latin-1")
        allowed = _without(request.headers.raw, _NOT_SENT)
        # The caller's key is for us, in whichever header it is repeated.
        headers = [(name, value) for name, value in allowed if key not in value.split()]
        query = _query_without_key(request, key)
        if is_translated:
            headers = [each for each in headers if not each[0].startswith(_OF_OTHER_PROTOCOLS)]
            query = [each for each in query if each[0] != "beta"]
        headers += httpx.Headers(self._own_headers).raw
        if self._key and route.startswith("messages"):
            # Anthropic reads this header, and vLLM's copy of its API reads the usual one.
            headers.append((b"x-api-key", self._key.encode()))
        if isinstance(body, Body):
            # Without it httpx would send the body in chunks, which some servers refuse.
            headers.append((b"content-length", b"%d" % body.num_bytes))
        return await self._send(request.method, self._url_of(route, query), headers, body)

    def may_have(self, route: str) -> bool:
        """Tell whether to try a route of another protocol than chat completions."""
        return not self._lacks(route) and not self._settings.upstream_chat_only

    async def has_route(self, request: Request, route: str, reply: httpx.Response) -> bool:
        """Tell from its reply whether a route exists, and remember for a while if it does not."""
        if reply.status_code not in _NO_ROUTE_STATUSES:
            return True
        # A wrong model's name or an expired id gets 404 too, but an empty request does not.
        trial = await self.send(request, route, b"{}")
        await trial.aclose()
        if trial.status_code in _NO_ROUTE_STATUSES:
            self.note_lack_of(route)
        return not self._lacks(route)

    def note_lack_of(self, ability: str) -> None:
        """Remember that the upstream lacks a route, `EMBEDDINGS` or `MAX_TOKENS`."""
        self._lacking_until[ability] = time.monotonic() + _LACK_LIFE_S

    @property
    def takes_max_tokens(self) -> bool:
        return not self._lacks(MAX_TOKENS)

    def _lacks(self, ability: str) -> bool:
        return time.monotonic() < self._lacking_until.get(ability, 0)

    async def describe(self, model: str) -> UpstreamModel:
        """Describe a model from the upstream's listing.

        Only the first calls wait for that listing. Later it is renewed in the background.
        """
        if time.monotonic() > self._stale_at:
            self._stale_at = math.inf
            self._listing = asyncio.create_task(self._list_models())
        if self._cards is None and self._listing:
            await asyncio.shield(self._listing)
        names, context_tokens = read_listing(self._cards, model)
        return UpstreamModel(
            names=names,
            context_tokens=self._settings.upstream_context_tokens or context_tokens,
            takes_embeddings=not self._settings.proxy_text_only and not self._lacks(EMBEDDINGS),
            is_actor=model in self._settings.upstream_actor_names,
        )

    async def _list_models(self) -> None:
        life_s = _LISTING_RETRY_S
        with suppress(HTTPException, TimeoutError, ValueError, LookupError, TypeError):
            async with asyncio.timeout(_LISTING_TIMEOUT_S):
                url = self._url_of("models")
                headers = self._own_headers | listing_headers(self._key)
                response = await self._send("GET", url, headers, None, stream=False)
            self._cards = response.json()["data"]
            life_s = _LISTING_LIFE_S
        self._cards = self._cards or []
        self._stale_at = time.monotonic() + life_s

    def _url_of(self, route: str, query: Iterable[tuple[str, str]] = ()) -> httpx.URL:
        path = f"{self._url.path.rstrip('/') or '/v1'}/{route}"
        # The configured URL's own parameters win over the caller's.
        params = httpx.QueryParams(tuple(query)).merge(self._url.params)
        return self._url.copy_with(path=path, params=params or None)

    async def _send(
        self,
        method: str,
        url: httpx.URL,
        headers: Any,
        body: Body | bytes | None,
        stream: bool = True,
    ) -> httpx.Response:
        # Not `build_request`, which would add the cookies of other tenants' replies.
        request = httpx.Request(method, url, headers=headers, content=body)
        try:
            return await self._http.send(request, stream=stream)
        except httpx.RequestError as error:
            raise no_answer(error) from None


def no_answer(error: httpx.RequestError) -> HTTPException:
    """Return the error for the caller. The cause's text is left out: it may quote our key."""
    status = 504 if isinstance(error, httpx.TimeoutException) else 502
    return HTTPException(status, f"the upstream did not answer ({type(error).__name__})")


class Relayed(StreamingResponse):
    """The upstream's reply, passed on piece by piece.

    If either side breaks off, so does the other, and the model stops writing.
    """

    def __init__(
        self, reply: httpx.Response, watch: Callable[[bytes], object] = lambda _: None
    ) -> None:
        async def pieces() -> AsyncIterator[bytes]:
            async for piece in reply.aiter_bytes():
                watch(piece)
                yield piece

        super().__init__(pieces(), reply.status_code)
        self.raw_headers += returned_headers(reply)
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self._reply.aclose()


def returned_headers(reply: httpx.Response, but: str = "") -> list[tuple[bytes, bytes]]:
    return _without(reply.headers.raw, _NOT_RETURNED | {but})


def _query_without_key(request: Request, key: bytes) -> list[tuple[str, str]]:
    return [
        (name, value)
        for name, value in request.query_params.multi_items()
        if name.lower() not in _CREDENTIALS and key not in value.encode().split()
    ]


def _without(
    headers: Iterable[tuple[bytes, bytes]], withheld: set[str]
) -> list[tuple[bytes, bytes]]:
    """Return the headers but for those named and our own, with their names in lower case."""
    kept = []
    for raw_name, value in headers:
        name = raw_name.decode("latin-1").lower()
        if name not in withheld and not name.startswith("x-remory-"):
            kept.append((name.encode(), value))
    return kept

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

from remory.autocompact.model_server import UpstreamModel, read_listing
from remory.gateway.guard import bearer_key
from remory.settings import GatewaySettings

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
_LISTING_LIFE_S = 60
_LISTING_RETRY_S = 5
_LISTING_TIMEOUT_S = 5


class Upstream:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._url = httpx.URL(str(settings.upstream_url))
        self._own_headers = {"accept-encoding": "identity"}
        if settings.upstream_api_key:
            key = settings.upstream_api_key.get_secret_value().strip()
            self._own_headers["authorization"] = f"Bearer {key}"
        self._http = httpx.AsyncClient(
            timeout=httpx.Timeout(settings.upstream_timeout_s, connect=10),
            # The upstream does the queueing. We close idle connections before it would, at 5 s.
            limits=httpx.Limits(
                max_connections=None, max_keepalive_connections=64, keepalive_expiry=3
            ),
        )
        self._cards: Any = None
        self._stale_at = -math.inf
        self._listing: asyncio.Task[None] | None = None

    async def send(self, request: Request, route: str, body: bytes | None = None) -> httpx.Response:
        """Forward a request, and return at the reply's headers. The caller closes it."""
        key = bearer_key(request.headers).encode("latin-1")
        allowed = _without(request.headers.raw, _NOT_SENT)
        # The caller's key is for us, in whichever header it is repeated.
        headers = [(name, value) for name, value in allowed if key not in value.split()]
        headers += httpx.Headers(self._own_headers).raw
        url = self._url_of(route, _query_without_key(request, key))
        return await self._send(request.method, url, headers, body)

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
            takes_embeddings=not self._settings.proxy_text_only,
            is_actor=model in self._settings.upstream_actor_names,
        )

    async def _list_models(self) -> None:
        life_s = _LISTING_RETRY_S
        with suppress(HTTPException, TimeoutError, ValueError, LookupError, TypeError):
            async with asyncio.timeout(_LISTING_TIMEOUT_S):
                url = self._url_of("models")
                response = await self._send("GET", url, self._own_headers, None, stream=False)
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
        self, method: str, url: httpx.URL, headers: Any, body: bytes | None, stream: bool = True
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
        self.raw_headers += _without(reply.headers.raw, _NOT_RETURNED)
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self._reply.aclose()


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

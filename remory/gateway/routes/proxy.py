"""The proxy's routes, which are those that OpenAI's and Anthropic's clients call."""

from collections.abc import Awaitable
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Request, Response

from remory.gateway.dependencies import (
    CallersTenant,
    hung_up,
    run_until_interrupted,
    session_in_header,
)
from remory.gateway.protocols.base import Protocol
from remory.gateway.protocols.chat.protocol import CHAT
from remory.gateway.protocols.messages.protocol import MESSAGES
from remory.gateway.protocols.responses.protocol import RESPONSES
from remory.gateway.proxy import Proxy
from remory.gateway.responses import documented
from remory.gateway.upstream import Relayed
from remory.tenant import Tenant

_ANY_OBJECT = {"application/json": {"schema": {"type": "object"}}}
_TAKES_ANY_OBJECT: dict[str, Any] = {
    "response_class": Response,
    "openapi_extra": {"requestBody": {"required": True, "content": _ANY_OBJECT}},
}
_OF_UPSTREAM: dict[int | str, dict[str, Any]] = {
    "default": {"description": "The upstream's reply, as it came"}
}
_OWN_ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"description": "An error in the protocol's own shape", "content": _ANY_OBJECT}
    for status in (400, 401, 404, 413, 422, 429, 502, 503)
}
_CALLER_LEFT = 499

router = APIRouter(prefix="/v1", tags=["proxy"], responses=documented(413, 502) | _OF_UPSTREAM)

SessionHeader = Annotated[
    str, Header(description="Names the conversation. Needed unless the proxy finds sessions.")
]


@router.post("/chat/completions", responses=documented(429), **_TAKES_ANY_OBJECT)
async def chat_completions(
    request: Request,
    tenant: CallersTenant,
    x_remory_session: SessionHeader = "",
) -> Response:
    """OpenAI's chat completions. Send the whole history, and the upstream gets it compacted."""
    return await _complete(CHAT, request, tenant, x_remory_session)


@router.post("/responses", responses=_OWN_ERRORS, **_TAKES_ANY_OBJECT)
async def responses(
    request: Request, tenant: CallersTenant, x_remory_session: SessionHeader = ""
) -> Response:
    """OpenAI's Responses API, compacted as chat completions are."""
    return await _complete(RESPONSES, request, tenant, x_remory_session)


@router.post("/responses/compact", responses=_OWN_ERRORS, **_TAKES_ANY_OBJECT)
async def compact_response(
    request: Request, tenant: CallersTenant, x_remory_session: SessionHeader = ""
) -> Response:
    """Compact `input` now, into one opaque item that a later `input` can begin with."""
    proxy = _proxy(request)
    session = session_in_header(x_remory_session)
    body = await request.body()
    return await _unless_caller_leaves(request, proxy.compact(body, tenant, session))


@router.post("/messages", responses=_OWN_ERRORS, **_TAKES_ANY_OBJECT)
async def messages(
    request: Request, tenant: CallersTenant, x_remory_session: SessionHeader = ""
) -> Response:
    """Anthropic's Messages API, compacted as chat completions are."""
    return await _complete(MESSAGES, request, tenant, x_remory_session)


@router.post("/messages/count_tokens", responses=_OWN_ERRORS, **_TAKES_ANY_OBJECT)
async def count_tokens(request: Request, _: CallersTenant) -> Response:
    """The length of a Messages request before compaction, by the upstream or by an estimate."""
    proxy = _proxy(request)
    body = await request.body()
    return await _unless_caller_leaves(request, proxy.count_tokens(request, body))


@router.post("/completions", **_TAKES_ANY_OBJECT)
async def completions(request: Request, _: CallersTenant) -> Response:
    """OpenAI's plain completions, passed through. A prompt has no turns to fold."""
    return await _pass_through(request, "completions")


@router.post("/embeddings", **_TAKES_ANY_OBJECT)
async def embeddings(request: Request, _: CallersTenant) -> Response:
    """OpenAI's embeddings, passed through."""
    return await _pass_through(request, "embeddings")


@router.get("/models", response_class=Response)
async def list_models(request: Request, _: CallersTenant) -> Response:
    """The upstream's models."""
    return Relayed(await _proxy(request).upstream.send(request, "models"))


async def _complete(protocol: Protocol, request: Request, tenant: Tenant, header: str) -> Response:
    proxy = _proxy(request)
    session = session_in_header(header)
    body = await request.body()
    reply = proxy.complete(protocol, request, body, tenant, session)
    return await _unless_caller_leaves(request, reply)


async def _pass_through(request: Request, route: str) -> Response:
    upstream = _proxy(request).upstream
    body = await request.body()

    async def relayed() -> Response:
        return Relayed(await upstream.send(request, route, body))

    return await _unless_caller_leaves(request, relayed())


async def _unless_caller_leaves(request: Request, reply: Awaitable[Response]) -> Response:
    response = await run_until_interrupted(reply, hung_up(request))
    return response or Response(status_code=_CALLER_LEFT)


def _proxy(request: Request) -> Proxy:
    proxy: Proxy | None = request.app.state.proxy
    if proxy is None:
        raise HTTPException(404, "the proxy is off: set REMORY_UPSTREAM_URL")
    return proxy

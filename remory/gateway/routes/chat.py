"""The proxy's routes, which are those that OpenAI's clients call."""

from collections.abc import Awaitable
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Request, Response

from remory.gateway.dependencies import (
    CallersTenant,
    hung_up,
    run_until_interrupted,
    session_in_header,
)
from remory.gateway.proxy import Proxy
from remory.gateway.responses import documented
from remory.gateway.upstream import Relayed

_ANY_OBJECT = {"application/json": {"schema": {"type": "object"}}}
_TAKES_ANY_OBJECT: dict[str, Any] = {
    "response_class": Response,
    "openapi_extra": {"requestBody": {"required": True, "content": _ANY_OBJECT}},
}
_OF_UPSTREAM: dict[int | str, dict[str, Any]] = {
    "default": {"description": "The upstream's reply, as it came"}
}
_CALLER_LEFT = 499

router = APIRouter(prefix="/v1", tags=["proxy"], responses=documented(413, 502) | _OF_UPSTREAM)

SessionHeader = Annotated[
    str, Header(description="Names the conversation. Without it nothing is folded.")
]


@router.post("/chat/completions", responses=documented(429), **_TAKES_ANY_OBJECT)
async def chat_completions(
    request: Request,
    tenant: CallersTenant,
    x_remory_session: SessionHeader = "",
) -> Response:
    """OpenAI's chat completions. Send the whole history, and the upstream gets it compacted."""
    proxy = _proxy(request)
    body = await request.body()
    session = session_in_header(x_remory_session)
    return await _unless_caller_leaves(request, proxy.complete(request, body, tenant, session))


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

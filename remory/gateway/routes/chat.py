"""The proxy's routes, which are those that OpenAI's clients call."""

from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Request, Response

from remory.errors import InvalidInputError
from remory.gateway.dependencies import CallersTenant, hung_up, run_until_interrupted
from remory.gateway.proxy import Proxy
from remory.gateway.responses import documented
from remory.gateway.upstream import Relayed

_ANY_OBJECT = {"application/json": {"schema": {"type": "object"}}}
_OF_UPSTREAM: dict[int | str, dict[str, Any]] = {
    "default": {"description": "The upstream's reply, as it came"}
}
_CALLER_LEFT = 499

router = APIRouter(prefix="/v1", tags=["proxy"], responses=documented(502) | _OF_UPSTREAM)

SessionHeader = Annotated[
    str, Header(description="Names the conversation. Without it nothing is folded.")
]


@router.post(
    "/chat/completions",
    response_class=Response,
    responses=documented(413, 429),
    openapi_extra={"requestBody": {"required": True, "content": _ANY_OBJECT}},
)
async def chat_completions(
    request: Request,
    tenant: CallersTenant,
    x_remory_session: SessionHeader = "",
) -> Response:
    """OpenAI's chat completions. Send the whole history, and the upstream gets it compacted."""
    proxy = _proxy(request)
    body = await request.body()
    try:
        session = x_remory_session.encode("latin-1").decode()
    except UnicodeDecodeError:
        raise InvalidInputError("X-Remory-Session must be UTF-8") from None
    completion = proxy.complete(request, body, tenant, session)
    response = await run_until_interrupted(completion, hung_up(request))
    return response or Response(status_code=_CALLER_LEFT)


@router.get("/models", response_class=Response)
async def list_models(request: Request, _: CallersTenant) -> Response:
    """The upstream's models."""
    return Relayed(await _proxy(request).upstream.send(request, "models"))


def _proxy(request: Request) -> Proxy:
    proxy: Proxy | None = request.app.state.proxy
    if proxy is None:
        raise HTTPException(404, "the proxy is off: set REMORY_UPSTREAM_URL")
    return proxy

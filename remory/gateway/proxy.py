"""Forwarding a chat completion, with the session's memory in the place of what it folded."""

import json
import re
from functools import partial
from typing import Any

import httpx
from fastapi import Request, Response

from remory.autocompact.call import ModelCall, ModelRequest, Prompt
from remory.autocompact.compactor import Compactor
from remory.autocompact.model_server import REFUSAL_STATUSES, is_overflow
from remory.autocompact.sizes import Limits
from remory.context.vllm import escape_reserved
from remory.gateway.metrics import PROXY_EVENTS
from remory.gateway.upstream import Relayed, Upstream, no_answer
from remory.history.limits import MAX_DEPTH, depth_of
from remory.settings import GatewaySettings
from remory.tenant import Tenant

_ROUTE = "chat/completions"
# Within a JSON string the quotes would be escaped, so nothing that the model writes can match.
_USAGE = re.compile(rb'"prompt_tokens":\s*([0-9]{1,9})\s*[,}]')
_TEMPLATED_FIELDS = ("messages", "tools", "functions")


class Proxy:
    def __init__(self, settings: GatewaySettings) -> None:
        self.upstream = Upstream(settings)
        self._escapes_placeholder = not settings.proxy_text_only
        limits = Limits(
            threshold=settings.proxy_threshold,
            budget=settings.proxy_budget,
            wait_s=settings.proxy_wait_s,
        )
        self._compactor = Compactor(limits, settings.proxy_cache_bytes, _count_event)

    async def complete(
        self, request: Request, body: bytes, tenant: Tenant, session: str
    ) -> Response:
        """Forward one request. It is sent again, shorter, while the upstream finds it too long."""
        fields = await self._compactor.compute(partial(_parse, body)) if session else None
        if fields is None:
            return Relayed(await self.upstream.send(request, _ROUTE, body))

        call = ModelCall(self._compactor, await self._model_request(fields, tenant, session))
        prompt = await call.first()
        while True:
            sent = await self._compactor.compute(partial(self._rewritten, body, fields, prompt))
            reply = await self.upstream.send(request, _ROUTE, sent)
            complaint = await _read(reply) if reply.status_code in REFUSAL_STATUSES else ""
            shorter = await call.shorter(complaint) if is_overflow(complaint) else None
            if shorter is None:
                break
            prompt = shorter

        response = Relayed(reply, partial(_note_usage, call))
        if prompt.version:
            _count_event("applied")
            response.headers["X-Remory-Version"] = str(prompt.version)
            response.headers["X-Remory-Soft-Tokens"] = str(prompt.num_soft_tokens)
        return response

    async def _model_request(
        self, fields: dict[str, Any], tenant: Tenant, session: str
    ) -> ModelRequest:
        reply_tokens = fields.get("max_completion_tokens") or fields.get("max_tokens")
        return ModelRequest(
            tenant=tenant,
            session=session,
            messages=fields.get("messages"),
            tools=fields.get("tools") or fields.get("functions"),
            reply_tokens=max(reply_tokens, 0) if type(reply_tokens) is int else 0,
            model=await self.upstream.describe(str(fields.get("model") or "")),
        )

    def _rewritten(self, body: bytes, fields: dict[str, Any], prompt: Prompt) -> bytes:
        """Return the body to send: the very bytes that came, unless something had to change."""
        changed = dict(fields)
        if self._escapes_placeholder and b"prompt_embeds" in body:
            for name in _TEMPLATED_FIELDS:
                if name in fields:
                    changed[name] = escape_reserved(fields[name])
        if prompt.messages is not None:
            changed["messages"] = prompt.messages
        return body if changed == fields else json.dumps(changed).encode()


def _count_event(event: str) -> None:
    PROXY_EVENTS.labels(event).inc()


def _parse(body: bytes) -> dict[str, Any] | None:
    """Return the request's fields, or None if it is malformed, which the upstream will say."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) and depth_of(fields) <= 2 * MAX_DEPTH else None


async def _read(reply: httpx.Response) -> str:
    try:
        return (await reply.aread()).decode(errors="replace")
    except httpx.RequestError as error:
        raise no_answer(error) from None


def _note_usage(call: ModelCall, piece: bytes) -> None:
    found = _USAGE.search(piece)
    if found:
        call.was_counted(int(found[1]))

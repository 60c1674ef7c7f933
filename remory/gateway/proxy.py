"""Forwarding a chat completion, with the session's memory in the place of what it folded."""

import json
import re
from functools import partial
from typing import Any

import httpx
from fastapi import Request, Response

from remory.autocompact.call import Call, ModelCall, Prompt
from remory.autocompact.compactor import Compactor
from remory.autocompact.model_server import REFUSAL_STATUSES, is_overflow
from remory.autocompact.sizes import Limits
from remory.client.client import Client
from remory.context.vllm import escape_reserved
from remory.gateway.metrics import PROXY_EVENTS
from remory.gateway.upstream import Relayed, Upstream, no_answer
from remory.history.limits import MAX_DEPTH, depth_of
from remory.settings import GatewaySettings

_ROUTE = "chat/completions"
# Within a JSON string the quotes would be escaped, so nothing that the model writes can match.
_USAGE = re.compile(rb'"prompt_tokens":\s*([0-9]{1,9})\s*[,}]')
_TEMPLATED_FIELDS = ("messages", "tools", "functions")


class Proxy:
    def __init__(self, settings: GatewaySettings) -> None:
        self.upstream, self._escapes = Upstream(settings), not settings.proxy_text_only
        limits = Limits(threshold=settings.proxy_threshold, budget=settings.proxy_budget, wait_s=settings.proxy_wait_s)
        self._policy = Compactor(limits, settings.proxy_cache_bytes, lambda event: PROXY_EVENTS.labels(event).inc())

    async def complete(self, request: Request, body: bytes, client: Client, session: str) -> Response:
        fields = await self._policy.compute(partial(_parse, body)) if session else None
        if fields is None:
            return Relayed(await self.upstream.send(request, _ROUTE, body))
        reply_tokens = fields.get("max_completion_tokens") or fields.get("max_tokens")
        call = Call(
            client=client,
            session=session,
            messages=fields.get("messages"),
            tools=fields.get("tools") or fields.get("functions"),
            reply_tokens=max(reply_tokens, 0) if type(reply_tokens) is int else 0,
            model=await self.upstream.describe(str(fields.get("model") or "")),
        )
        turn = ModelCall(self._policy, call)
        prompt = await turn.first()
        while True:
            sent = await self._policy.compute(partial(self._rewritten, body, fields, prompt))
            reply = await self.upstream.send(request, _ROUTE, sent)
            complaint = await _read(reply) if reply.status_code in REFUSAL_STATUSES else ""
            if not is_overflow(complaint) or (shorter := await turn.shorter(complaint)) is None:
                break
            prompt = shorter
        response = Relayed(reply, partial(_read_usage, turn))
        if prompt.version:
            self._policy.note("applied")
            response.headers["X-Remory-Version"] = str(prompt.version)
            response.headers["X-Remory-Soft-Tokens"] = str(prompt.num_soft_tokens)
        return response

    def _rewritten(self, body: bytes, fields: dict[str, Any], prompt: Prompt) -> bytes:
        """The very bytes that came, unless something had to change."""
        changed = dict(fields)
        if self._escapes and b"prompt_embeds" in body:
            changed |= {name: escape_reserved(fields[name]) for name in _TEMPLATED_FIELDS if name in fields}
        if prompt.messages is not None:
            changed["messages"] = prompt.messages
        return body if changed == fields else json.dumps(changed).encode()


def _parse(body: bytes) -> dict[str, Any] | None:
    """None for what is no request. It is the upstream's to refuse."""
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


def _read_usage(turn: ModelCall, piece: bytes) -> None:
    if found := _USAGE.search(piece):
        turn.was_counted(int(found[1]))

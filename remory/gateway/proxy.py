"""What the proxy's routes do: forward a call, compact on request, and count tokens."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import partial

from fastapi import Request, Response

from remory.autocompact.call import ModelCall, ModelRequest
from remory.autocompact.compactor import Compactor
from remory.autocompact.shadow import ShadowCall
from remory.autocompact.sizes import Limits, estimate
from remory.errors import InvalidInputError
from remory.gateway.answers import EventStream
from remory.gateway.forwarding import Forwarding, name_session
from remory.gateway.metrics import PROXY_EVENTS, count_savings
from remory.gateway.protocols.base import Protocol, UnsupportedError
from remory.gateway.protocols.chat.protocol import CHAT
from remory.gateway.protocols.chat.reply import ChatReply
from remory.gateway.protocols.messages.protocol import MESSAGES
from remory.gateway.protocols.responses.compaction import compaction_item, expanded, without_trigger
from remory.gateway.protocols.responses.protocol import RESPONSES
from remory.gateway.protocols.responses.writer import ResponseWriter, new_id, usage_of
from remory.gateway.requests import AgentRequest, parse
from remory.gateway.responses import Json
from remory.gateway.upstream import Relayed, Upstream
from remory.history.formats.fields import Record
from remory.search.tools import archive_tools
from remory.settings import GatewaySettings
from remory.tenant import Tenant

_COUNTING_ROUTE = "messages/count_tokens"
_ARCHIVE_TOOLS_TOKENS = estimate((), archive_tools()).most


class Proxy:
    def __init__(self, settings: GatewaySettings) -> None:
        self.upstream = Upstream(settings)
        self._settings = settings
        limits = Limits(
            threshold=settings.proxy_threshold,
            budget=settings.proxy_budget,
            wait_s=settings.proxy_wait_s,
        )
        self._compactor = Compactor(limits, settings.proxy_cache_bytes, _count_event, count_savings)

    async def complete(
        self, protocol: Protocol, http_request: Request, body: bytes, tenant: Tenant, session: str
    ) -> Response:
        """Forward one call to the model. `session` is empty if the agent named none."""
        compute = self._compactor.compute
        if protocol is CHAT and not session and not self._settings.proxy_find_sessions:
            return Relayed(await self.upstream.send(http_request, CHAT.route, body))
        try:
            given = await compute(partial(parse, body))
        except InvalidInputError:
            if protocol is not CHAT:
                raise
            return Relayed(await self.upstream.send(http_request, CHAT.route, body))

        fields = given
        if protocol is RESPONSES:
            fields, session = await self._expanded(given, session)
            to_compact = without_trigger(fields)
            if to_compact is not None:
                return await self._compact_as_response(to_compact, tenant, session)

        request = await compute(partial(AgentRequest.read, protocol, fields))
        has_session = bool(session) or self._settings.proxy_find_sessions
        call = None
        if has_session and request.can_be_compacted:
            kind = ShadowCall if self._settings.proxy_shadow else ModelCall
            call = kind(self._compactor, await self._model_request(request, tenant, session))
        forwarding = Forwarding(
            settings=self._settings,
            upstream=self.upstream,
            compactor=self._compactor,
            http_request=http_request,
            body=body if fields is given else None,
            request=request,
            tenant=tenant,
            call=call,
            may_recall=self._may_recall(request),
        )
        return await forwarding.run()

    def flush_savings(self) -> None:
        """Write the calls that are not recorded yet, so that a report includes them."""
        self._compactor.recorder.flush_briefly()

    async def compact(self, body: bytes, tenant: Tenant, session: str) -> Response:
        """Answer `/v1/responses/compact`."""
        given = await self._compactor.compute(partial(parse, body))
        fields, session = await self._expanded(given, session)
        item, session = await self._compaction_item(fields, tenant, session)
        compacted = {
            "id": new_id("resp"),
            "object": "response.compaction",
            "created_at": int(time.time()),
            "output": [item],
            "usage": usage_of(ChatReply()),
        }
        response = Json(compacted)
        name_session(response, session)
        return response

    async def count_tokens(self, http_request: Request, body: bytes) -> Response:
        """Answer `/v1/messages/count_tokens` by the upstream's count, or else by an estimate."""
        if self.upstream.may_have(_COUNTING_ROUTE):
            reply = await self.upstream.send(http_request, _COUNTING_ROUTE, body)
            if await self.upstream.has_route(http_request, _COUNTING_ROUTE, reply):
                return Relayed(reply)
            await reply.aclose()
        tokens = await self._compactor.compute(partial(_estimated_tokens, body))
        return Json({"input_tokens": tokens}, headers={"X-Remory-Estimated": "true"})

    async def _compact_as_response(self, fields: Record, tenant: Tenant, session: str) -> Response:
        """Answer a request to `/v1/responses` whose last item asked for a compaction."""
        item, session = await self._compaction_item(fields, tenant, session)
        writer = ResponseWriter(fields)
        events = [*writer.start(), *writer.add(item), *writer.finish(ChatReply())]

        async def stream() -> AsyncIterator[Record]:
            for event in events:
                yield event

        response: Response = Json(writer.whole)
        if fields.get("stream"):
            response = EventStream(RESPONSES, stream(), AsyncExitStack())
        name_session(response, session)
        return response

    async def _compaction_item(
        self, fields: Record, tenant: Tenant, session: str
    ) -> tuple[Record, str]:
        request = await self._compactor.compute(partial(AgentRequest.read, RESPONSES, fields))
        if request.fault:
            raise request.fault
        if not request.can_be_compacted:
            raise InvalidInputError(
                "a compaction needs the whole input, with no previous_response_id, conversation "
                "or item_reference"
            )
        call = ModelCall(self._compactor, await self._model_request(request, tenant, session))
        await call.compact_now()

        def pack() -> Record:
            items = RESPONSES.context_entries(request.pieces, call.history)
            return compaction_item(call.session, items)

        return await self._compactor.compute(pack), call.session

    async def _expanded(self, fields: Record, session: str) -> tuple[Record, str]:
        expand = partial(expanded, fields, self._settings.max_body_bytes)
        fields, session_of_item = await self._compactor.compute(expand)
        return fields, session or session_of_item

    async def _model_request(
        self, request: AgentRequest, tenant: Tenant, session: str
    ) -> ModelRequest:
        reply_tokens = request.protocol.reply_tokens(request.fields)
        # The archive tools come with the first fold, whose budget must leave them room.
        ours = archive_tools() if self._may_recall(request) else []
        return ModelRequest(
            tenant=tenant,
            session=session,
            messages=request.messages,
            tools=[*request.tools, *ours] if ours else request.tools,
            archive_tools_tokens=_ARCHIVE_TOOLS_TOKENS if ours else 0,
            reply_tokens=max(reply_tokens, 0) if type(reply_tokens) is int else 0,
            model=await self.upstream.describe(str(request.fields.get("model") or "")),
        )

    def _may_recall(self, request: AgentRequest) -> bool:
        return self._settings.proxy_recall_rounds > 0 and request.takes_archive_tools


def _estimated_tokens(body: bytes) -> int:
    request = AgentRequest.read(MESSAGES, parse(body))
    if request.fault:
        raise request.fault
    if request.unsupported:
        raise UnsupportedError(request.unsupported)
    return estimate(request.messages, request.tools).likely


def _count_event(event: str) -> None:
    PROXY_EVENTS.labels(event).inc()

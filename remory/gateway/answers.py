"""The upstream's answers as objects and events, and sending those on to the agent."""

import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

import httpx
from fastapi import HTTPException, Response
from fastapi.responses import StreamingResponse
from httpx_sse import EventSource
from starlette.types import Receive, Scope, Send

from remory.errors import InvalidInputError
from remory.gateway.protocols.base import Protocol, ReplyWriter
from remory.gateway.protocols.chat.reply import ChatReply
from remory.gateway.responses import Json
from remory.gateway.upstream import no_answer, returned_headers
from remory.history.formats.fields import Record, as_text, tag
from remory.history.messages import parse_arguments

_KEEP_ALIVE_S = 5
_LONGEST_ERROR = 2000
_END = "[DONE]"


@dataclass(frozen=True)
class Answer:
    """A successful reply: `events` if it is a stream, and else `whole`."""

    reply: httpx.Response
    whole: Record
    events: AsyncIterator[Record] | None = None
    error: str = ""
    """What the stream reported before it had any content."""


async def read_answer(
    protocol: Protocol, reply: httpx.Response, watch: Callable[[Record], object]
) -> Answer:
    """Read a whole reply, or a stream up to its first content. `watch` sees it, or each event."""
    if "text/event-stream" not in reply.headers.get("content-type", ""):
        whole = _parsed(await read_text(reply))
        watch(whole)
        return Answer(reply, whole)

    events = _events_in(reply, watch)
    opening = []
    async for event in events:
        opening.append(event)
        if not protocol.is_preamble(event):
            break
    error = protocol.error_in(opening[-1]) if opening else None

    async def all_events() -> AsyncIterator[Record]:
        for event in opening:
            yield event
        async for event in events:
            yield event

    return Answer(reply, {}, all_events(), as_text(error) if error else "")


async def read_text(reply: httpx.Response) -> str:
    try:
        return (await reply.aread()).decode(errors="replace")
    except httpx.RequestError as error:
        raise no_answer(error) from None


def error_message(error: Any) -> str:
    """Return the words of an upstream's error, in whichever of the usual fields it has them."""
    body = parse_arguments(error) if isinstance(error, str) else error
    if isinstance(body, dict):
        for holder in (body.get("error"), body):
            words = tag(holder, "message") or tag(holder, "detail") or tag(holder, "error")
            if words:
                return words[:_LONGEST_ERROR]
    return as_text(error)[:_LONGEST_ERROR]


def translated(answer: Answer, writer: ReplyWriter) -> Answer:
    """Return a chat answer in the writer's protocol."""
    if answer.events is not None:
        return replace(answer, events=_translated_events(answer.events, writer))
    if not answer.whole.get("choices"):
        raise HTTPException(502, f"the upstream gave no completion: {error_message(answer.whole)}")
    reply = ChatReply()
    _write(answer.whole, reply, writer)
    writer.finish(reply)
    return replace(answer, whole=writer.whole)


def as_response(protocol: Protocol, answer: Answer, open_replies: AsyncExitStack) -> Response:
    """Return the answer for the agent. A stream closes `open_replies` when either side ends it."""
    response: Response
    if answer.events is None:
        response = Json(answer.whole, answer.reply.status_code)
    else:
        response = EventStream(protocol, answer.events, open_replies)
    response.raw_headers += returned_headers(answer.reply, but="content-type")
    return response


class EventStream(StreamingResponse):
    def __init__(
        self, protocol: Protocol, events: AsyncIterator[Record], open_replies: AsyncExitStack
    ) -> None:
        def encoded(event: Record) -> str:
            # An event's name is a line of its own, so the upstream's word is not trusted to be one.
            name = "".join(tag(event).split())
            heading = f"event: {name}\n" if protocol.names_events else ""
            return f"{heading}data: {json.dumps(event)}\n\n"

        async def lines() -> AsyncIterator[str]:
            first: Record = {}
            num_sent = 0
            try:
                async for event in events:
                    first = first or event
                    num_sent += 1
                    yield encoded(event)
            except (HTTPException, InvalidInputError) as error:
                yield encoded(protocol.failure(_cause(error), first, num_sent))
            if not protocol.names_events:
                yield f"data: {_END}\n\n"

        super().__init__(lines(), media_type="text/event-stream")
        self._open_replies = open_replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._open_replies:
            await super().__call__(scope, receive, send)


async def _events_in(
    reply: httpx.Response, watch: Callable[[Record], object]
) -> AsyncIterator[Record]:
    try:
        async for sent in EventSource(reply).aiter_sse():
            if sent.data.strip() not in ("", _END):
                event = _parsed(sent.data)
                watch(event)
                yield event
    except httpx.RequestError as error:
        raise no_answer(error) from None


async def _translated_events(
    chunks: AsyncIterator[Record], writer: ReplyWriter
) -> AsyncIterator[Record]:
    reply = ChatReply()
    for event in writer.start():
        yield event
    sent_at = time.monotonic()
    try:
        async for chunk in chunks:
            if chunk.get("error"):
                raise HTTPException(502, error_message(chunk))
            events = _write(chunk, reply, writer)
            if events or time.monotonic() - sent_at > _KEEP_ALIVE_S:
                sent_at = time.monotonic()
                for event in events or writer.keep_alive():
                    yield event
        if not reply.finish_reason and not reply.usage:
            raise HTTPException(502, "the upstream's stream ended before its reply did")
        ending = writer.finish(reply)
    except (HTTPException, InvalidInputError) as error:
        ending = writer.fail(_cause(error))
    for event in ending:
        yield event


def _write(chunk: Record, reply: ChatReply, writer: ReplyWriter) -> list[Record]:
    thought, text = reply.add(chunk)
    return (writer.think(thought) if thought else []) + (writer.say(text) if text else [])


def _parsed(text: str) -> Record:
    parsed = parse_arguments(text)
    if parsed is None:
        raise HTTPException(502, "the upstream's reply is not a JSON object")
    return parsed


def malformed(error: InvalidInputError) -> HTTPException:
    return HTTPException(502, f"the upstream's reply is malformed: {error}")


def _cause(error: HTTPException | InvalidInputError) -> str:
    return (error if isinstance(error, HTTPException) else malformed(error)).detail

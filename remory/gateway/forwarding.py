"""One request's way to the upstream and back, with the session's memory for what it folded."""

import json
import re
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial

import httpx
import structlog
from fastapi import HTTPException, Request, Response
from starlette.types import Receive, Scope, Send

from remory.autocompact.call import ModelCall, Prompt
from remory.autocompact.compactor import Compactor
from remory.autocompact.model_server import REFUSAL_STATUSES, is_overflow
from remory.autocompact.rows import PLACEHOLDER
from remory.context.vllm import escape_reserved
from remory.errors import InvalidInputError, UnavailableError
from remory.gateway import answers
from remory.gateway.bodies import Body
from remory.gateway.lookups import Lookups, with_archive_tools
from remory.gateway.protocols.base import Protocol, Translatable
from remory.gateway.protocols.chat.protocol import CHAT
from remory.gateway.requests import AgentRequest
from remory.gateway.responses import Json
from remory.gateway.upstream import EMBEDDINGS, MAX_TOKENS, Relayed, Upstream, returned_headers
from remory.history.formats.fields import Record
from remory.settings import GatewaySettings
from remory.tenant import Tenant

# Within a JSON string the quotes would be escaped, so nothing that the model writes can match.
_USAGE = re.compile(rb'"prompt_tokens":\s*([0-9]{1,9})\s*[,}]')
_OF_EMBEDDINGS = re.compile("prompt[-_]embeds")
_NEWER_MAX_TOKENS = "max_completion_tokens"
_TEMPLATED_FIELDS = ("messages", "input", "system", "instructions", "tools", "functions")
# A model that has no such dial does right to go on without it.
_DIALS = ("reasoning_effort", "verbosity")
_LARGE_MEMORY_VALUES = 1_000_000
_log = structlog.get_logger(__name__)


class _NoRowsError(UnavailableError):
    """The soft tokens are damaged, or S3 does not answer."""


@dataclass(frozen=True, kw_only=True)
class _Attempt:
    """What was sent for one prompt, and what came back."""

    protocol: Protocol
    fields: Record
    """Without the archive tools."""
    has_archive_tools: bool
    reply: httpx.Response
    complaint: str = ""
    answer: answers.Answer | None = None
    """None if the reply is an error, or can go to the agent byte for byte."""


class _Then(Response):
    """A response, and what to do once it has been sent or broken off."""

    def __init__(self, response: Response, afterwards: Callable[[], Awaitable[object]]) -> None:
        super().__init__()
        self._response = response
        self._afterwards = afterwards

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._response(scope, receive, send)
        finally:
            await self._afterwards()


@dataclass(kw_only=True)
class Forwarding:
    settings: GatewaySettings
    upstream: Upstream
    compactor: Compactor
    http_request: Request
    body: bytes | None
    """The bytes of `request.fields`, if the agent sent exactly those."""
    request: AgentRequest
    tenant: Tenant
    call: ModelCall | None
    """None if the request is not to be compacted."""
    may_recall: bool

    def __post_init__(self) -> None:
        self._open_replies = AsyncExitStack()
        self._left_out: list[str] = []

    async def run(self) -> Response:
        """Forward the request. It is sent again, shorter, while the upstream finds it too long."""
        call = self.call
        try:
            prompt = await call.first() if call else Prompt()
            while True:
                try:
                    attempt = await self._attempt(prompt)
                except _NoRowsError:
                    assert call is not None
                    prompt = await call.without_soft_tokens()
                    continue
                mended = await self._next_prompt(prompt, attempt.complaint)
                if mended is None:
                    break
                prompt = mended
            response = await self._response(attempt)
        except BaseException:
            await self._open_replies.aclose()
            raise

        if call and call.session:
            name_session(response, call.session)
        if prompt.version:
            self.compactor.count_event("applied")
            response.headers["X-Remory-Version"] = str(prompt.version)
            response.headers["X-Remory-Soft-Tokens"] = str(prompt.num_soft_tokens)
        if self._left_out:
            response.headers["X-Remory-Left-Out"] = ", ".join(self._left_out)
        # A stream states its usage last.
        return _Then(response, call.record) if call and attempt.reply.is_success else response

    async def _attempt(self, prompt: Prompt) -> _Attempt:
        """Send a prompt in the agent's protocol if the upstream has it, and else translated."""
        request = self.request
        protocol = request.protocol
        compute = self.compactor.compute
        history = self.call.history if self.call else None
        in_own_protocol = partial(request.in_own_protocol, prompt, history)
        if protocol is CHAT:
            return await self._send(CHAT, in_own_protocol(), prompt)

        chat = None
        if prompt.num_soft_tokens:
            # Only chat completions can carry soft tokens.
            with suppress(InvalidInputError):
                chat = await compute(partial(request.as_chat, prompt))
        if chat is None and self.upstream.may_have(protocol.route):
            attempt = await self._send(protocol, await compute(in_own_protocol), prompt)
            if await self.upstream.has_route(self.http_request, protocol.route, attempt.reply):
                return attempt
        chat = chat or await compute(partial(request.as_chat, prompt))
        return await self._send(CHAT, chat, prompt)

    async def _send(self, protocol: Protocol, fields: Record, prompt: Prompt) -> _Attempt:
        """Send one request, and again without anything of our own making that is refused."""
        is_translated = protocol is not self.request.protocol
        if is_translated:
            fields = {name: value for name, value in fields.items() if name not in self._left_out}
            if MAX_TOKENS in fields and not self.upstream.takes_max_tokens:
                fields[_NEWER_MAX_TOKENS] = fields.pop(MAX_TOKENS)
        has_tools = self.may_recall and prompt.version is not None
        reply = await self._post(
            protocol, with_archive_tools(protocol, fields) if has_tools else fields
        )
        attempt = partial(_Attempt, protocol=protocol, fields=fields, has_archive_tools=has_tools)
        if reply.is_success:
            if not is_translated and not has_tools and (protocol is CHAT or self.call is None):
                return attempt(reply=reply)
            answer = await answers.read_answer(protocol, reply, partial(self._note_count, protocol))
            return attempt(reply=reply, answer=answer, complaint=answer.error)

        complaint = await answers.read_text(reply)
        if reply.status_code not in REFUSAL_STATUSES:
            return attempt(reply=reply)
        if not is_overflow(complaint) and self._learns_from(
            complaint, fields, is_translated, has_tools
        ):
            return await self._send(protocol, fields, prompt)
        return attempt(reply=reply, complaint=complaint)

    def _learns_from(
        self, complaint: str, fields: Record, is_translated: bool, has_tools: bool
    ) -> bool:
        """Return whether a refusal is of something that we added, and can do without."""
        if is_translated:
            dials = [name for name in _DIALS if name in fields and name in complaint]
            if dials:
                self._left_out += dials
                return True
            if MAX_TOKENS in fields and _NEWER_MAX_TOKENS in complaint:
                self.upstream.note_lack_of(MAX_TOKENS)
                return True
        # vLLM without a tool parser, for one, takes no tools at all.
        if has_tools and not self.request.tools and "tool" in complaint.lower():
            self.may_recall = False
            return True
        return False

    async def _next_prompt(self, prompt: Prompt, complaint: str) -> Prompt | None:
        """Return a prompt that may mend what the upstream complained of, if there is one."""
        if self.call is None:
            return None
        if is_overflow(complaint):
            return await self.call.shorter(complaint)
        if prompt.num_soft_tokens and _OF_EMBEDDINGS.search(complaint):
            _log.warning("soft_tokens_refused", fix="start vLLM with --enable-prompt-embeds")
            self.compactor.count_event("soft_tokens_refused")
            self.upstream.note_lack_of(EMBEDDINGS)
            return await self.call.without_soft_tokens()
        return None

    async def _post(self, protocol: Protocol, fields: Record) -> httpx.Response:
        # Each reply is done with by the time that another is asked for.
        await self._open_replies.aclose()
        text = await self.compactor.compute(partial(self._encoded, fields))
        is_translated = protocol is not self.request.protocol
        with ExitStack() as turn, closing(await self._body(text, turn)) as body:
            reply = await self.upstream.send(self.http_request, protocol.route, body, is_translated)
        self._open_replies.push_async_callback(reply.aclose)
        return reply

    async def _body(self, text: bytes, turn: ExitStack) -> Body:
        """Put the soft tokens in their place. Large ones wait for a turn, which ends once sent."""
        before, placeholder, after = text.partition(PLACEHOLDER.encode())
        if not placeholder:
            return Body(text)
        assert self.call is not None
        assert self.call.history.memory is not None
        manifest = self.call.history.memory.manifest
        if manifest.soft_tokens.count * manifest.model.width > _LARGE_MEMORY_VALUES:
            await self.upstream.large_sends.acquire()
            turn.callback(self.upstream.large_sends.release)
        rows = await self.call.encoded_rows()
        if rows is None:
            raise _NoRowsError("the session's soft tokens cannot be read now")
        return Body(before, rows, after, when_sent=turn.close)

    def _encoded(self, fields: Record) -> bytes:
        """Return the body to send: the very bytes that came, unless something had to change."""
        is_unchanged = fields is self.request.fields
        body = self.body if is_unchanged and self.body else json.dumps(fields).encode()
        adds_no_rows = self.settings.proxy_text_only or self.settings.proxy_shadow
        if adds_no_rows or b"prompt_embeds" not in body:
            return body
        escaped = {
            name: escape_reserved(fields[name]) for name in _TEMPLATED_FIELDS if name in fields
        }
        return body if fields | escaped == fields else json.dumps(fields | escaped).encode()

    async def _response(self, attempt: _Attempt) -> Response:
        protocol = self.request.protocol
        is_translated = protocol is not attempt.protocol
        translator = protocol if is_translated and isinstance(protocol, Translatable) else None
        answer = attempt.answer
        if answer is None:
            if translator:
                return _translated_error(translator, attempt.reply)
            return Relayed(attempt.reply, self._note_count_in_bytes)

        try:
            if attempt.has_archive_tools:
                answer = await self._lookups(attempt).hidden_from(answer)
            if translator:
                answer = answers.translated(answer, translator.writer(self.request.fields))
        except InvalidInputError as error:
            raise answers.malformed(error) from None
        return answers.as_response(protocol, answer, self._open_replies)

    def _lookups(self, attempt: _Attempt) -> Lookups:
        assert self.call is not None
        return Lookups(
            protocol=attempt.protocol,
            fields=attempt.fields,
            ask=partial(self._ask_again, attempt.protocol),
            compactor=self.compactor,
            tenant=self.tenant,
            call=self.call,
            most_rounds=self.settings.proxy_recall_rounds,
        )

    async def _ask_again(self, protocol: Protocol, fields: Record) -> answers.Answer:
        try:
            reply = await self._post(protocol, fields)
        except _NoRowsError as error:
            raise HTTPException(503, str(error)) from None
        if not reply.is_success:
            cause = answers.error_message(await answers.read_text(reply))
            # The agent's request was sound, so only a refusal that passes is its to handle.
            status = reply.status_code if reply.status_code in (429, 503) else 502
            headers = {
                name: value for name, value in reply.headers.items() if name == "retry-after"
            }
            message = f"the upstream failed after a lookup in the history: {cause}"
            raise HTTPException(status, message, headers)
        return await answers.read_answer(protocol, reply, lambda _: None)

    def _note_count(self, protocol: Protocol, event: Record) -> None:
        with suppress(InvalidInputError):
            tokens = protocol.prompt_tokens(event)
            if tokens and self.call:
                self.call.was_counted(tokens)

    def _note_count_in_bytes(self, piece: bytes) -> None:
        found = _USAGE.search(piece)
        if found and self.call:
            self.call.was_counted(int(found[1]))


def name_session(response: Response, session: str) -> None:
    # An id from a header goes back as its bytes came. One from a compaction item could be anything.
    if session.isprintable() and session == session.strip():
        response.raw_headers.append((b"x-remory-session", session.encode()))


def _translated_error(protocol: Translatable, reply: httpx.Response) -> Response:
    message = answers.error_message(reply.content.decode(errors="replace"))
    response = Json(protocol.error(reply.status_code, message), reply.status_code)
    response.raw_headers += returned_headers(reply, but="content-type")
    return response

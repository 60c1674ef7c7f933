"""Middleware for LangChain's `create_agent`. It needs the `langchain` extra."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.config import get_config

from remory.arguments import check_session
from remory.autocompact.call import ModelCall, Prompt
from remory.autocompact.call import ModelRequest as OurModelRequest
from remory.autocompact.compactor import Compactor
from remory.autocompact.model_server import (
    REFUSAL_STATUSES,
    UpstreamModel,
    is_overflow,
    read_listing,
)
from remory.autocompact.sizes import Limits
from remory.caching import SharedCache
from remory.cancellation import stoppable
from remory.client.client import Client, tenant_of
from remory.context.fold import message_gist
from remory.context.vllm import escape_reserved
from remory.errors import ConfigError, InvalidInputError, UnavailableError
from remory.hashing import hash_json
from remory.history.checks import check_messages
from remory.history.messages import (
    RESULT_ROLES,
    SYSTEM_ROLES,
    Message,
    Tool,
    calls_of,
    parse_arguments,
)
from remory.search.archive import DEFAULT_BUDGET
from remory.search.tools import SMALLEST_BUDGET, archive_tools

__all__ = ["RemoryMiddleware"]

T = TypeVar("T")

_LISTING_LIFE_S = 300
_LISTING_RETRY_S = 30
_LISTING_TIMEOUT_S = 5
_SERVERS_REMEMBERED = 64
_SESSIONS_REMEMBERED = 10_000
_TOOL_REPLY_SHARE = 1 / 8
_ARCHIVE_IS_AWAY = (
    "Error: the raw history cannot be reached just now. Go on without it, or try again later."
)


class RemoryMiddleware(AgentMiddleware):
    """Compacts an agent's history in the background, and gives it tools to search what was folded.

    Only what the model is sent changes. The agent's state keeps every message, and no tensor.

    `session` defaults to the run's `thread_id`, and `context_tokens` to what the model's profile or
    server says. A compaction begins past `threshold` tokens and makes a context of `budget`. A
    prompt that cannot fit waits up to `wait_s` for it.

    Soft tokens go only to the actor. Set `soft_tokens=False` if its server takes no embeddings, and
    `actor_names` if it is served under a name that does not show it.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        session: str | None = None,
        context_tokens: int | None = None,
        threshold: int | None = None,
        budget: int | None = None,
        wait_s: float = 300,
        soft_tokens: bool = True,
        actor_names: Sequence[str] = (),
    ) -> None:
        if session is not None:
            check_session(session)
        sizes = {"context_tokens": context_tokens, "threshold": threshold, "budget": budget}
        for name, tokens in sizes.items():
            if tokens is not None and (type(tokens) is not int or tokens < 1):
                raise InvalidInputError(f"{name} must be a number of tokens, got {tokens!r}")
        if budget and threshold and budget >= threshold:
            raise InvalidInputError(f"budget must be below threshold, got {budget} and {threshold}")
        self._client = client or Client()
        self._session = session
        self._context_tokens = context_tokens
        self._soft_tokens = soft_tokens
        self._actor_names = {actor_names} if isinstance(actor_names, str) else set(actor_names)
        self._compactor = Compactor(Limits(threshold=threshold, budget=budget, wait_s=wait_s))
        self._listings: SharedCache[tuple[float, Any]] = SharedCache(_SERVERS_REMEMBERED)
        self._tool_budgets: SharedCache[int] = SharedCache(_SESSIONS_REMEMBERED)
        self.tools = [self._archive_tool(tool["function"]) for tool in archive_tools()]

    def wrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]
    ) -> ModelResponse:
        call = self._model_call(request)
        prompt = _run(call.first())
        while True:
            prompt = _run(call.with_rows_in_place(prompt))
            try:
                response = handler(self._rewritten(request, prompt))
            except Exception as error:
                shorter = _run(call.shorter(str(error))) if _is_overflow(error) else None
                if shorter is None:
                    raise
                prompt = shorter
            else:
                _note_usage(call, response)
                _run(call.record())
                return response

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        call = await asyncio.to_thread(self._model_call, request)
        prompt = await call.first()
        while True:
            prompt = await call.with_rows_in_place(prompt)
            try:
                response = await handler(await asyncio.to_thread(self._rewritten, request, prompt))
            except Exception as error:
                shorter = await call.shorter(str(error)) if _is_overflow(error) else None
                if shorter is None:
                    raise
                prompt = shorter
            else:
                _note_usage(call, response)
                await call.record()
                return response

    def _model_call(self, request: ModelRequest) -> ModelCall:
        model = self._describe(request.model)
        session = self._session_id()
        self._tool_budgets.put(session, _tool_reply_budget(model.context_tokens))
        reply_tokens = (
            request.model_settings.get("max_completion_tokens")
            or request.model_settings.get("max_tokens")
            or getattr(request.model, "max_tokens", None)
        )
        ours = OurModelRequest(
            tenant=tenant_of(self._client),
            session=session,
            messages=_messages_of(request),
            tools=[_as_openai(tool) for tool in request.tools],
            reply_tokens=reply_tokens or 0,
            model=model,
        )
        return ModelCall(self._compactor, ours)

    def _session_id(self) -> str:
        session = self._session or get_config().get("configurable", {}).get("thread_id")
        if session in (None, ""):
            raise ConfigError(
                "RemoryMiddleware needs session=, or a run with "
                '{"configurable": {"thread_id": ...}}'
            )
        return str(session)

    def _describe(self, model: Any) -> UpstreamModel:
        name = str(getattr(model, "model_name", ""))
        # Only `ChatOpenAI` can carry embeddings, and has a client with which to ask its server.
        openai = getattr(model, "root_client", None)
        carries_embeddings = openai is not None and not getattr(model, "use_responses_api", None)
        profiled_tokens = (getattr(model, "profile", None) or {}).get("max_input_tokens")
        # A model with a profile is a provider's own, whose listing says nothing of lengths.
        cards = self._listing(openai) if openai and not profiled_tokens else None
        names, listed_tokens = read_listing(cards, name)
        return UpstreamModel(
            names=names,
            context_tokens=self._context_tokens or listed_tokens or profiled_tokens,
            takes_embeddings=self._soft_tokens and carries_embeddings,
            is_actor=name in self._actor_names,
        )

    def _listing(self, openai: Any) -> Any:
        """Return the server's list of models, which is asked for again every few minutes."""
        server = str(openai.base_url)
        stale_at, cards = self._listings.get(server) or (0.0, None)
        if time.monotonic() >= stale_at:
            # Whatever is wrong with the server, the call to the model will report it.
            with suppress(Exception):
                impatient = openai.with_options(timeout=_LISTING_TIMEOUT_S, max_retries=0)
                cards = [card.to_dict(warnings=False) for card in impatient.models.list().data]
            life_s = _LISTING_LIFE_S if cards else _LISTING_RETRY_S
            self._listings.put(server, (time.monotonic() + life_s, cards))
        return cards

    def _rewritten(self, request: ModelRequest, prompt: Prompt) -> ModelRequest:
        messages = _messages_of(request)
        tools = request.tools
        may_be_vllm = self._soft_tokens and hasattr(request.model, "root_client")
        if prompt.messages is not None:
            messages = _from_openai(prompt.messages, messages)
        elif may_be_vllm:
            messages = [_escaped_message(message) for message in messages]
        if may_be_vllm:
            tools = [_escaped_tool(tool) for tool in tools]
        if messages and isinstance(messages[0], SystemMessage):
            return request.override(system_message=messages[0], messages=messages[1:], tools=tools)
        return request.override(system_message=None, messages=messages, tools=tools)

    def _archive_tool(self, function: Tool) -> BaseTool:
        def run(**arguments: Any) -> str:
            session = self._session_id()
            call = {"name": function["name"], "arguments": arguments}
            budget = self._tool_budgets.get(session) or DEFAULT_BUDGET
            try:
                return self._client.call_tool(session, call, budget=budget)
            except UnavailableError:
                return _ARCHIVE_IS_AWAY

        return StructuredTool(
            name=function["name"],
            description=function["description"],
            args_schema=function["parameters"],
            func=run,
        )


def _run(step: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine in a thread of its own, since a notebook's already has an event loop."""
    return stoppable(lambda: asyncio.run(step), cancel=lambda: None)


def _tool_reply_budget(context_tokens: int | None) -> int:
    if not context_tokens:
        return DEFAULT_BUDGET
    return max(SMALLEST_BUDGET, min(DEFAULT_BUDGET, int(context_tokens * _TOOL_REPLY_SHARE)))


def _is_overflow(error: Exception) -> bool:
    is_refusal = getattr(error, "status_code", 400) in REFUSAL_STATUSES
    return isinstance(error, ContextOverflowError) or (is_refusal and is_overflow(str(error)))


def _note_usage(call: ModelCall, response: ModelResponse) -> None:
    reply = next((each for each in response.result if isinstance(each, AIMessage)), None)
    if reply and reply.usage_metadata:
        call.was_counted(reply.usage_metadata["input_tokens"])


def _messages_of(request: ModelRequest) -> list[AnyMessage]:
    if request.system_message:
        return [request.system_message, *request.messages]
    return list(request.messages)


def _as_openai(tool: BaseTool | Tool) -> Tool:
    return tool if isinstance(tool, dict) else convert_to_openai_tool(tool)


def _escaped_tool(tool: BaseTool | Tool) -> BaseTool | Tool:
    definition = _as_openai(tool)
    escaped = escape_reserved(definition)
    return tool if escaped == definition else escaped


def _escaped_message(message: AnyMessage) -> AnyMessage:
    names = [name for name in ("content", "tool_calls") if hasattr(message, name)]
    fields = {name: getattr(message, name) for name in names}
    escaped = escape_reserved(fields)
    return message if escaped == fields else message.model_copy(update=escaped)


def _from_openai(context: list[Message], originals: list[AnyMessage]) -> list[AnyMessage]:
    """Turn a context into LangChain's messages.

    One that compaction left alone is sent as the agent has it, with its provider's blocks and ids.
    """
    # Only the system prompt, the task and the latest messages can have been left alone.
    candidates = [*originals[:2], *originals[2:][-len(context) :]]
    unclaimed: defaultdict[str, list[AnyMessage]] = defaultdict(list)
    for original in candidates:
        with suppress(InvalidInputError):
            unclaimed[_match_key(check_messages([original])[0])].append(original)

    # From the end, so that of several equal messages the latest are the ones that are matched.
    backwards = []
    for message in reversed(context):
        same = unclaimed[_match_key(message)]
        backwards.append(same.pop() if same else _as_langchain(message))
    return backwards[::-1]


def _match_key(message: Message) -> str:
    """Return what two forms of one message have in common."""
    # The gist reads content as text, and two messages may differ only in their images or rows.
    content = message.get("content")
    if isinstance(content, list):
        return message_gist(message | {"content": hash_json(content)})
    return message_gist(message)


def _as_langchain(message: Message) -> AnyMessage:
    role = message["role"]
    content = message.get("content") or ""
    if role in SYSTEM_ROLES:
        return SystemMessage(content)
    if role in RESULT_ROLES:
        return ToolMessage(content, tool_call_id=message.get("tool_call_id") or "")
    if role == "user":
        return HumanMessage(content)
    calls = [
        {"id": call.id, "name": call.name, "args": parse_arguments(call.arguments) or {}}
        for call in calls_of(message)
    ]
    reasoning = message.get("reasoning_content")
    extra = {"reasoning_content": reasoning} if reasoning else {}
    return AIMessage(content, tool_calls=calls, additional_kwargs=extra)

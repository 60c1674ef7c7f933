"""Middleware for LangChain's `create_agent`. It needs the `langchain` extra, and `import remory` does not load it."""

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

from remory.autocompact.call import Call, ModelCall, Prompt
from remory.autocompact.compactor import Compactor
from remory.autocompact.lru import Lru
from remory.autocompact.model_server import REFUSAL_STATUSES, UpstreamModel, is_overflow, read_listing
from remory.autocompact.sizes import Limits
from remory.cancellation import stoppable
from remory.client.client import Client, check_session
from remory.context.vllm import escape_reserved
from remory.errors import ConfigError, InvalidInputError, UnavailableError
from remory.hashing import hash_json
from remory.history.checks import check_messages
from remory.history.messages import RESULT_ROLES, SYSTEM_ROLES, Message, Tool, calls_of, parse_arguments
from remory.search.archive import DEFAULT_BUDGET
from remory.search.tools import SMALLEST_BUDGET, archive_tools

__all__ = ["RemoryMiddleware"]

T = TypeVar("T")

_LISTING_LIFE_S = 300
_LISTING_TIMEOUT_S = 5
_SERVERS_REMEMBERED = 64
_SESSIONS_REMEMBERED = 10_000
_TOOL_REPLY_SHARE = 1 / 8


class RemoryMiddleware(AgentMiddleware):
    """Compacts an agent's history in the background, and gives it tools to search what was folded.

    Only what the model is sent changes. The agent's state keeps every message, and no tensor.

    `session` defaults to the run's `thread_id`. `context_tokens` defaults to what the model's profile or server says.
    A compaction begins past `threshold` tokens and makes a context of `budget`; a prompt that cannot fit waits up to
    `wait_s` for it. Soft tokens go only to the actor. Set `soft_tokens=False` if its server takes no embeddings, and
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
        for name, tokens in {"context_tokens": context_tokens, "threshold": threshold, "budget": budget}.items():
            if tokens is not None and (type(tokens) is not int or tokens < 1):
                raise InvalidInputError(f"{name} must be a number of tokens, got {tokens!r}")
        if budget and threshold and budget >= threshold:
            raise InvalidInputError(f"budget must be below threshold, got {budget} and {threshold}")
        self._client, self._session, self._context_tokens = client or Client(), session, context_tokens
        self._soft_tokens = soft_tokens
        self._actor_names = {actor_names} if isinstance(actor_names, str) else set(actor_names)
        self._policy = Compactor(Limits(threshold=threshold, budget=budget, wait_s=wait_s))
        self._listings: Lru[tuple[float, Any]] = Lru(_SERVERS_REMEMBERED)
        self._tool_budgets: Lru[int] = Lru(_SESSIONS_REMEMBERED)
        self.tools = [self._archive_tool(tool["function"]) for tool in archive_tools()]

    def wrap_model_call(self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]) -> ModelResponse:
        turn = self._turn(request)
        prompt = _run(turn.first())
        while True:
            try:
                return _counted(turn, handler(self._rewritten(request, prompt)))
            except Exception as error:
                if not _is_overflow(error) or (shorter := _run(turn.shorter(str(error)))) is None:
                    raise
            prompt = shorter

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        turn = await asyncio.to_thread(self._turn, request)
        prompt = await turn.first()
        while True:
            try:
                return _counted(turn, await handler(await asyncio.to_thread(self._rewritten, request, prompt)))
            except Exception as error:
                if not _is_overflow(error) or (shorter := await turn.shorter(str(error))) is None:
                    raise
            prompt = shorter

    def _turn(self, request: ModelRequest) -> ModelCall:
        settings, model = request.model_settings, self._describe(request.model)
        reply_tokens = settings.get("max_completion_tokens") or settings.get("max_tokens")
        share = int(model.context_tokens * _TOOL_REPLY_SHARE) if model.context_tokens else DEFAULT_BUDGET
        self._tool_budgets.put(self._session_id(), max(SMALLEST_BUDGET, min(DEFAULT_BUDGET, share)))
        call = Call(
            client=self._client,
            session=self._session_id(),
            messages=_messages_of(request),
            tools=[_as_openai(tool) for tool in request.tools],
            reply_tokens=reply_tokens or getattr(request.model, "max_tokens", None) or 0,
            model=model,
        )
        return ModelCall(self._policy, call)

    def _session_id(self) -> str:
        session = self._session or get_config().get("configurable", {}).get("thread_id")
        if session in (None, ""):
            raise ConfigError('RemoryMiddleware needs session=, or a run with {"configurable": {"thread_id": ...}}')
        return str(session)

    def _describe(self, model: Any) -> UpstreamModel:
        """`ChatOpenAI` alone can carry embeddings, and has a client with which to ask its server."""
        name, openai = str(getattr(model, "model_name", "")), getattr(model, "root_client", None)
        profiled = (getattr(model, "profile", None) or {}).get("max_input_tokens")
        # A model with a profile is a provider's own, whose list says nothing of lengths.
        names, listed = read_listing(self._listing(openai) if openai and not profiled else None, name)
        return UpstreamModel(
            names=names,
            context_tokens=self._context_tokens or listed or profiled,
            takes_embeddings=self._soft_tokens and openai is not None and not getattr(model, "use_responses_api", None),
            is_actor=name in self._actor_names,
        )

    def _listing(self, openai: Any) -> Any:
        stale_at, cards = self._listings.get(str(openai.base_url)) or (0.0, None)
        if time.monotonic() >= stale_at:
            # Whatever is wrong with the server, the call to the model will report it.
            with suppress(Exception):
                listed = openai.with_options(timeout=_LISTING_TIMEOUT_S, max_retries=0).models.list()
                cards = [card.to_dict(warnings=False) for card in listed.data]
            life_s = _LISTING_LIFE_S if cards else _LISTING_LIFE_S / 10
            self._listings.put(str(openai.base_url), (time.monotonic() + life_s, cards))
        return cards

    def _rewritten(self, request: ModelRequest, prompt: Prompt) -> ModelRequest:
        messages, tools = _messages_of(request), request.tools
        escapes = self._soft_tokens and hasattr(request.model, "root_client")
        if prompt.messages is not None:
            messages = _from_openai(prompt.messages, messages)
        elif escapes:
            messages = [_escaped(message) for message in messages]
        if escapes:
            tools = [tool if (safe := escape_reserved(given := _as_openai(tool))) == given else safe for tool in tools]
        system = messages[0] if messages and isinstance(messages[0], SystemMessage) else None
        return request.override(system_message=system, messages=messages[bool(system) :], tools=tools)

    def _archive_tool(self, function: Tool) -> BaseTool:
        def run(**arguments: Any) -> str:
            session, call = self._session_id(), {"name": function["name"], "arguments": arguments}
            try:
                return self._client.call_tool(session, call, budget=self._tool_budgets.get(session) or DEFAULT_BUDGET)
            except UnavailableError:
                return "Error: the raw history cannot be reached just now. Go on without it, or try again later."

        return StructuredTool(
            name=function["name"], description=function["description"], args_schema=function["parameters"], func=run
        )


def _run(step: Coroutine[Any, Any, T]) -> T:
    """In a thread of its own, since a notebook's thread already has an event loop."""
    return stoppable(lambda: asyncio.run(step), cancel=lambda: None)


def _is_overflow(error: Exception) -> bool:
    is_refusal = getattr(error, "status_code", 400) in REFUSAL_STATUSES
    return isinstance(error, ContextOverflowError) or (is_refusal and is_overflow(str(error)))


def _counted(turn: ModelCall, response: ModelResponse) -> ModelResponse:
    if usage := next((each.usage_metadata for each in response.result if isinstance(each, AIMessage)), None):
        turn.was_counted(usage["input_tokens"])
    return response


def _messages_of(request: ModelRequest) -> list[AnyMessage]:
    return [request.system_message, *request.messages] if request.system_message else list(request.messages)


def _as_openai(tool: BaseTool | Tool) -> Tool:
    return tool if isinstance(tool, dict) else convert_to_openai_tool(tool)


def _escaped(message: AnyMessage) -> AnyMessage:
    fields = {name: getattr(message, name) for name in ("content", "tool_calls") if hasattr(message, name)}
    return message if (safe := escape_reserved(fields)) == fields else message.model_copy(update=safe)


def _from_openai(context: list[Message], originals: list[AnyMessage]) -> list[AnyMessage]:
    """A message that compaction left alone is sent as the agent has it, with its provider's own blocks and ids."""
    unclaimed: defaultdict[str, list[AnyMessage]] = defaultdict(list)
    for original in [*originals[:2], *originals[2:][-len(context) :]]:
        with suppress(InvalidInputError):
            unclaimed[_gist(check_messages([original])[0])].append(original)
    backwards = [same.pop() if (same := unclaimed[_gist(each)]) else _as_langchain(each) for each in reversed(context)]
    return backwards[::-1]


def _gist(message: Message) -> str:
    calls = [(call.id, call.name, parse_arguments(call.arguments)) for call in calls_of(message)]
    return hash_json([calls, *(message.get(key) or "" for key in ("role", "content", "tool_call_id"))])


def _as_langchain(message: Message) -> AnyMessage:
    role, content = message["role"], message.get("content") or ""
    if role in SYSTEM_ROLES:
        return SystemMessage(content)
    if role in RESULT_ROLES:
        return ToolMessage(content, tool_call_id=message.get("tool_call_id") or "")
    if role == "user":
        return HumanMessage(content)
    calls = [{"id": c.id, "name": c.name, "args": parse_arguments(c.arguments) or {}} for c in calls_of(message)]
    thought = {key: message[key] for key in ("reasoning_content",) if message.get(key)}
    return AIMessage(content, tool_calls=calls, additional_kwargs=thought)

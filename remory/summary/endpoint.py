"""Summaries from an OpenAI-compatible server, in production the agents' own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx

from remory.cancellation import stoppable
from remory.context.render import Prefix
from remory.context.vllm import escape_reserved
from remory.envelopes import SUMMARY_HEADING
from remory.errors import ConfigError, UnavailableError
from remory.history.messages import Message, calls_of, text_of
from remory.history.secrets import secret_masker
from remory.settings import WorkerSettings
from remory.summary.checks import UnusableSummaryError, check_written_summary
from remory.summary.dialect import THINKING_OFF, Dialect
from remory.summary.task import SummaryTask, summarise_in_windows

# Only this share of the context is used, since the server's tokenizer and template may not be the
# actor's.
_USABLE_CONTEXT_SHARE = 0.9
_FINISHED_REASONS = ("stop", "eos", "eos_token", "end_turn", None)
"""How servers say that the model ended its reply itself."""


@dataclass(frozen=True, kw_only=True)
class EndpointSummariser:
    """Asks a server for a summary.

    The history goes as the text of one user turn, which any server and template accepts.
    """

    settings: WorkerSettings
    model: str
    context_tokens: int
    output_schema: dict[str, Any] | None = None
    send: Callable[[WorkerSettings, dict[str, Any]], tuple[str, bool]] | None = None
    """Takes the place of `complete`."""

    def __call__(self, task: SummaryTask) -> str:
        renderer = task.prefix.renderer
        max_tokens = min(self.settings.summary_max_tokens, self.context_tokens // 4)
        mask = secret_masker([*task.prefix.turns, *task.history])
        # Masked before it is cut, since half a credential would not be recognised.
        goal_ids = renderer.encode(mask(_last_user_text(task.prefix)))
        goal = renderer.decode(goal_ids[: self.context_tokens // 8])

        def prompt(previous: str | None, transcript: str) -> str:
            earlier = SUMMARY_HEADING + mask(previous) if previous else ""
            parts = [f"user: {goal}", earlier, transcript, task.prompt]
            text = "\n\n".join(part for part in parts if part)
            # The server would read special tokens in the history as real ones, and vLLM reserves
            # one string.
            escaped: str = escape_reserved(renderer.defuse(text))
            return escaped

        def room(previous: str | None) -> int:
            used = len(renderer.encode(prompt(previous, "")))
            return int(self.context_tokens * _USABLE_CONTEXT_SHARE) - max_tokens - used

        def summarise(previous: str | None, window: Sequence[int]) -> str:
            return self._request_summary(prompt(previous, renderer.decode(window)), max_tokens)

        transcript = renderer.defuse("\n\n".join(_as_text(message) for message in task.messages))
        return summarise_in_windows(renderer.encode(transcript), task.previous, room, summarise)

    def _request_summary(self, prompt: str, max_tokens: int) -> str:
        body: dict[str, Any] = {
            "model": self.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": max_tokens,
            "temperature": 0,
        }
        if self.output_schema:
            schema = {"name": "summary", "schema": self.output_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        reply, finished = (self.send or complete)(self.settings, body)
        return check_written_summary(reply, finished=finished)


def complete(settings: WorkerSettings, body: dict[str, Any]) -> tuple[str, bool]:
    """Request a chat completion. Return its text, and whether the model finished it."""
    if not settings.summary_thinking:
        body = body | THINKING_OFF
    response = _post(settings, body | settings.summary_extra_body)
    try:
        choice = response.json()["choices"][0]
        # `text_of` would take a refusal for the reply.
        reply = text_of(choice["message"] | {"refusal": None})
        finish_reason = choice.get("finish_reason")
    except (ValueError, LookupError, TypeError) as error:
        raise UnusableSummaryError(
            "the summary endpoint's reply was not a chat completion"
        ) from error
    return reply, finish_reason in _FINISHED_REASONS


def _post(settings: WorkerSettings, body: dict[str, Any]) -> httpx.Response:
    """Send the request.

    No error gives details of the request or the reply, which may quote the key or the history.
    """
    # Some services, such as Azure's, have a query in their address.
    base, question_mark, query = str(settings.summary_url).partition("?")
    url = f"{base.rstrip('/')}/chat/completions{question_mark}{query}"
    dialect = _dialect_of(url, str(body["model"]))
    key = settings.summary_api_key
    headers = {"Authorization": f"Bearer {key.get_secret_value().strip()}"} if key else {}
    try:
        with httpx.Client(timeout=httpx.Timeout(settings.summary_timeout_s, connect=10)) as http:

            def send(fitted: dict[str, Any]) -> httpx.Response:
                return stoppable(lambda: http.post(url, json=fitted, headers=headers), http.close)

            response = dialect.post(send, body)
    except httpx.RequestError as error:
        problem = f"the summary endpoint did not answer ({type(error).__name__})"
        raise UnavailableError(problem) from None
    problem = f"the summary endpoint answered {response.status_code} {response.reason_phrase}"
    if response.status_code >= 500 or response.status_code in (408, 429):
        raise UnavailableError(problem)
    if not response.is_success:
        raise ConfigError(
            f"{problem}; check REMORY_SUMMARY_URL, _MODEL, _API_KEY and _CONTEXT_TOKENS"
        )
    return response


@cache
def _dialect_of(url: str, model: str) -> Dialect:
    return Dialect()


def _last_user_text(prefix: Prefix) -> str:
    """Return the agent's task, which is the prefix's last user turn."""
    for turn in reversed(prefix.turns):
        if turn["role"] == "user":
            return text_of(turn)
    return ""


def _as_text(message: Message) -> str:
    calls = [f"[calls {call.name}({call.arguments})]" for call in calls_of(message)]
    text = "\n".join(line for line in (text_of(message), *calls) if line)
    return f"{message['role']}: {text}"

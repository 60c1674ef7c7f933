"""Summaries from an OpenAI-compatible server, in production the agents' own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from remory.cancellation import stoppable
from remory.envelopes import SUMMARY_HEADING
from remory.errors import ConfigError, UnavailableError
from remory.history.messages import Message, calls_of, text_of
from remory.settings import WorkerSettings
from remory.summary.checks import UnusableSummaryError, check_written_summary
from remory.summary.task import SummaryTask, summarise_in_windows

# The server's tokenizer and template may not be the actor's.
_CONTEXT_MARGIN = 0.9


@dataclass(frozen=True, kw_only=True)
class EndpointSummariser:
    settings: WorkerSettings
    model: str
    context_tokens: int
    output_schema: dict[str, Any] | None = None

    def __call__(self, task: SummaryTask) -> str:
        """The history goes as the text of one user turn, which any server and template accepts."""
        renderer = task.prefix.renderer
        max_tokens = min(self.settings.summary_max_tokens, self.context_tokens // 4)
        task_turn = next((turn for turn in reversed(task.prefix.turns) if turn["role"] == "user"), None)
        goal = renderer.decode(renderer.encode(text_of(task_turn) if task_turn else "")[: self.context_tokens // 8])

        def prompt(previous: str | None, transcript: str) -> str:
            parts = [f"user: {goal}", previous and SUMMARY_HEADING + previous, transcript, task.prompt]
            # The server would read special tokens in the history as real ones, and vLLM reserves one string.
            return renderer.defuse("\n\n".join(filter(None, parts))).replace("<prompt_embeds>", "&lt;prompt_embeds>")

        def room(previous: str | None) -> int:
            used = len(renderer.encode(prompt(previous, "")))
            return int(self.context_tokens * _CONTEXT_MARGIN) - max_tokens - used

        def summarise(previous: str | None, window: Sequence[int]) -> str:
            return self._complete(prompt(previous, renderer.decode(window)), max_tokens)

        transcript = renderer.defuse("\n\n".join(map(_as_text, task.messages)))
        return summarise_in_windows(renderer.encode(transcript), task.previous, room, summarise)

    def _complete(self, prompt: str, max_tokens: int) -> str:
        body: dict[str, Any] = {
            "model": self.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": max_tokens,
            "temperature": 0,
        }
        if self.output_schema:
            schema = {"name": "summary", "schema": self.output_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        reply, finished = complete(self.settings, body)
        return check_written_summary(reply, finished=finished)


def complete(settings: WorkerSettings, body: dict[str, Any]) -> tuple[str, bool]:
    """A chat completion's text, and whether the model finished it."""
    response = _post(settings, body | settings.summary_extra_body)
    try:
        choice = response.json()["choices"][0]
        reply, reason = text_of(choice["message"] | {"refusal": None}), choice.get("finish_reason")
    except (ValueError, LookupError, TypeError) as error:
        raise UnusableSummaryError("the summary endpoint's reply was not a chat completion") from error
    return reply, reason in ("stop", "eos", "eos_token", "end_turn", None)


def _post(settings: WorkerSettings, body: dict[str, Any]) -> httpx.Response:
    key = settings.summary_api_key
    url = f"{str(settings.summary_url).rstrip('/')}/chat/completions"
    headers = {"Authorization": f"Bearer {key.get_secret_value().strip()}"} if key else {}
    try:
        with httpx.Client(timeout=httpx.Timeout(settings.summary_timeout_s, connect=10)) as http:
            response = stoppable(lambda: http.post(url, json=body, headers=headers), http.close)
    except httpx.RequestError as error:
        # Here and below, no detail from the request or the reply: it may quote the key or the history.
        raise UnavailableError(f"the summary endpoint did not answer ({type(error).__name__})") from None
    problem = f"the summary endpoint answered {response.status_code} {response.reason_phrase}"
    if response.status_code >= 500 or response.status_code in (408, 429):
        raise UnavailableError(problem)
    if not response.is_success:
        raise ConfigError(f"{problem}; check REMORY_SUMMARY_URL, _MODEL, _API_KEY and _CONTEXT_TOKENS")
    return response


def _as_text(message: Message) -> str:
    calls = [f"[calls {call.name}({call.arguments})]" for call in calls_of(message)]
    return f"{message['role']}: " + "\n".join(filter(None, [text_of(message), *calls]))

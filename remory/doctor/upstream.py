"""Checking the model server behind the proxy."""

from collections.abc import Iterator
from typing import Any

from remory.context.render import Renderer
from remory.doctor.findings import Finding
from remory.engine.stand_in import StandInTokenizer
from remory.errors import ConfigError, RemoryError, UnavailableError
from remory.history.messages import Message, Tool
from remory.launch.models import Cards, ChosenModel, choose_model, what_is_listed
from remory.launch.plan import summary_variables
from remory.launch.probe import KeyRefusedError, Probe, RefusedError
from remory.launch.soft_tokens import decide_soft_tokens
from remory.settings import GatewaySettings, WorkerSettings, load
from remory.summary.endpoint import EndpointSummariser
from remory.summary.task import SummaryTask
from worker.smoke import made_up_history

_NEED_A_COMPLETION = ("context length", "tool calls", "embeddings", "summaries")
_KEY_FIX = "Put a key that may use this model in REMORY_UPSTREAM_API_KEY."
_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "look_up_invoice",
        "description": "Returns an invoice's total.",
        "parameters": {
            "type": "object",
            "properties": {"number": {"type": "string"}},
            "required": ["number"],
        },
    },
}
_TOOL_REQUEST: Message = {"role": "user", "content": "Use your tool to look up invoice 0003."}
# Enough for a model that cannot be kept from thinking first.
_TOOL_REPLY_TOKENS = 1024
_SUMMARISED_MESSAGES = 8
_SUMMARY_TARGET_TOKENS = 120
_ASSUMED_CONTEXT_TOKENS = 32_768


def check_upstream(
    settings: GatewaySettings, named: str | None, timeout_s: float
) -> Iterator[Finding]:
    """`timeout_s` limits the wait for a summary."""
    probe = Probe(settings)
    cards, listing = _check_listing(probe, named)
    yield listing
    if listing.status == "failed":
        yield from _skipped(("completion", *_NEED_A_COMPLETION), "it needs the upstream")
        return

    model = choose_model(cards, named, settings)
    completion = _check_completion(probe, model, cards)
    yield completion
    if model is None or completion.status == "failed":
        yield from _skipped(_NEED_A_COMPLETION, "it needs a completion")
        return

    yield _check_context_length(model)
    yield _check_tool_calls(probe, model)
    yield _check_embeddings(probe, model, settings)
    yield _check_summaries(probe, model, settings, timeout_s)


def _skipped(names: tuple[str, ...], reason: str) -> list[Finding]:
    return [Finding(name, "skipped", reason) for name in names]


def _check_listing(probe: Probe, named: str | None) -> tuple[Cards, Finding]:
    try:
        cards = probe.list_models()
    except UnavailableError as error:
        fix = "Start the model server, or correct --upstream."
        return [], Finding("listing", "failed", str(error), fix)
    except RefusedError as error:
        if isinstance(error, KeyRefusedError) and not named:
            return [], Finding("listing", "failed", str(error), _KEY_FIX)
        fix = f"Check that the API is at {probe.address}. A server need not list its models."
        return [], Finding("listing", "warning", str(error), fix)
    return cards, Finding("listing", "ok", f"{probe.address} lists {what_is_listed(cards)}")


def _check_completion(probe: Probe, model: ChosenModel | None, cards: Cards) -> Finding:
    model_fix = (
        f"Pass --model with the name that your agent uses. It lists {what_is_listed(cards)}."
    )
    if model is None:
        return Finding("completion", "failed", "the upstream has no single model", model_fix)
    try:
        probe.complete(model.name)
    except KeyRefusedError as error:
        return Finding("completion", "failed", str(error), _KEY_FIX)
    except RemoryError as error:
        fix = "Read the model server's log." if model.is_listed else model_fix
        return Finding("completion", "failed", str(error), fix)
    return Finding("completion", "ok", f"{model.name} answers")


def _check_context_length(model: ChosenModel) -> Finding:
    if model.context_tokens is None:
        fix = "Set REMORY_UPSTREAM_CONTEXT_TOKENS, above all if the server truncates long prompts."
        return Finding("context length", "warning", "the listing does not give it", fix)
    return Finding("context length", "ok", f"{model.context_tokens:,} tokens")


def _check_tool_calls(probe: Probe, model: ChosenModel) -> Finding:
    fix = (
        "Serve a model that calls tools. vLLM needs --enable-auto-tool-choice and "
        "--tool-call-parser, and llama.cpp needs --jinja."
    )
    max_tokens = min(_TOOL_REPLY_TOKENS, (model.context_tokens or _ASSUMED_CONTEXT_TOKENS) // 2)
    try:
        completion = probe.complete(model.name, [_TOOL_REQUEST], max_tokens, tools=[_TOOL])
    except RemoryError as error:
        return Finding("tool calls", "failed", str(error), fix)
    if not completion["choices"][0]["message"].get("tool_calls"):
        return Finding("tool calls", "warning", "the model answered without calling its tool", fix)
    return Finding("tool calls", "ok", "the model called its tool")


def _check_embeddings(probe: Probe, model: ChosenModel, settings: GatewaySettings) -> Finding:
    try:
        soft_tokens = decide_soft_tokens(probe, model, settings)
    except ConfigError as error:
        return Finding("embeddings", "failed", str(error), "Correct or unset that setting.")
    if soft_tokens.are_on:
        return Finding("embeddings", "ok", f"soft tokens are on: {soft_tokens.reason}")
    if soft_tokens.could_be_on:
        fix = f"Text works alone. For soft tokens, mend this: {soft_tokens.reason}."
        return Finding("embeddings", "warning", "a checkpoint fits, and is not used", fix)
    return Finding("embeddings", "skipped", f"soft tokens are off: {soft_tokens.reason}")


def _check_summaries(
    probe: Probe, model: ChosenModel, gateway: GatewaySettings, timeout_s: float
) -> Finding:
    """Ask for a summary just as a worker of `remory proxy` would."""
    variables = summary_variables(probe, model, gateway)
    given: dict[str, Any] = {
        name.removeprefix("REMORY_").lower(): value for name, value in variables.items()
    }
    given["summary_timeout_s"] = timeout_s
    settings = load(WorkerSettings, **given)
    summariser = EndpointSummariser(
        settings=settings,
        model=settings.summary_model or model.loaded_from,
        context_tokens=settings.summary_context_tokens or _ASSUMED_CONTEXT_TOKENS,
    )
    try:
        summary = summariser(_summary_task())
    except RemoryError as error:
        fix = (
            "Until this is mended, rules write the summaries. Choose another model with "
            "REMORY_SUMMARY_MODEL, or another server with REMORY_SUMMARY_URL."
        )
        return Finding("summaries", "failed", str(error), fix)
    return Finding("summaries", "ok", f"{summariser.model} wrote {len(summary.split())} words")


def _summary_task() -> SummaryTask:
    history = made_up_history()
    return SummaryTask(
        prefix=Renderer(StandInTokenizer()).prefix(history[:1], []),
        history=history,
        start=1,
        end=1 + _SUMMARISED_MESSAGES,
        previous=None,
        target_tokens=_SUMMARY_TARGET_TOKENS,
    )

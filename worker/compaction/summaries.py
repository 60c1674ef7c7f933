"""Choosing who writes a job's summary."""

from collections.abc import Callable
from typing import Any, NamedTuple

from remory.engine.protocol import Description
from remory.engine.served import EngineClient
from remory.errors import ConfigError, UnavailableError
from remory.settings import WorkerSettings
from remory.summary.actor import ActorSummariser
from remory.summary.checks import UnusableSummaryError
from remory.summary.endpoint import EndpointSummariser, complete
from remory.summary.extractive import summarise_extractively
from remory.summary.task import SummaryTask
from worker.compaction.engine_calls import EncoderInput


class Summary(NamedTuple):
    text: str
    source: str | None
    fallback_reason: str | None = None
    tokens: int = 0
    """What a model read and wrote for it, also in vain, by the actor's tokenizer."""


def write_summary(
    task: SummaryTask,
    settings: WorkerSettings,
    engine: EngineClient,
    served: Description,
    same_input: EncoderInput | None = None,
) -> Summary:
    """Have the configured summariser write a summary, or else write one by rules.

    `same_input` is what the encoder will read, if that is also what the task asks to summarise.
    """
    source = choose_source(settings, served)
    spent: list[int] = []
    summarise = _summariser(source, task, settings, engine, served, same_input, spent.append)
    try:
        return Summary(summarise(task), source, tokens=sum(spent))
    except UnusableSummaryError as error:
        if not settings.summary_fallback:
            raise
        # Decoding is greedy, so a retry would give the same text, and the agent still needs room.
        return Summary(summarise_extractively(task), "extractive", str(error), sum(spent))
    except (ConfigError, UnavailableError) as error:
        if source != "endpoint" or not settings.summary_fallback_on_error:
            raise
        # Retries would take minutes, for which an agent may be waiting.
        return Summary(summarise_extractively(task), "extractive", str(error), sum(spent))


def choose_source(settings: WorkerSettings, served: Description) -> str:
    if settings.summary_source != "auto":
        return settings.summary_source
    if settings.summary_url:
        return "endpoint"
    return "actor" if served.actor_summarises else "extractive"


def _summariser(
    source: str,
    task: SummaryTask,
    settings: WorkerSettings,
    engine: EngineClient,
    served: Description,
    same_input: EncoderInput | None,
    spend: Callable[[int], object],
) -> Callable[[SummaryTask], str]:
    """`spend` is called with the tokens of each request to a model."""

    def send(settings: WorkerSettings, body: dict[str, Any]) -> tuple[str, bool]:
        reply, finished = complete(settings, body)
        spend(len(task.prefix.renderer.encode(body["messages"][0]["content"] + reply)))
        return reply, finished

    def generate(prompt_ids: list[int], max_tokens: int) -> tuple[list[int], bool]:
        reply_ids, finished = engine.generate(served.model.fingerprint, prompt_ids, max_tokens)
        spend(len(prompt_ids) + len(reply_ids))
        return reply_ids, finished

    def in_one_pass(request_ids: list[int], max_tokens: int) -> tuple[list[int], bool] | None:
        assert same_input is not None
        generated = same_input.summarise(request_ids, max_tokens)
        # The history is read once, and counts as the encoder's.
        spend(len(request_ids) + len(generated[0]) if generated else 0)
        return generated

    if source == "endpoint":
        return EndpointSummariser(
            settings=settings,
            model=settings.summary_model or served.model.actor,
            context_tokens=settings.summary_context_tokens or served.context_limit,
            output_schema=served.summary_schema,
            send=send,
        )
    if source == "actor":
        return ActorSummariser(
            generate=generate,
            layout=served.model.layout,
            context_tokens=served.context_limit,
            max_tokens=settings.summary_max_tokens,
            suffix_ids=served.summary_suffix_ids,
            in_one_pass=in_one_pass if same_input else None,
        )
    return summarise_extractively

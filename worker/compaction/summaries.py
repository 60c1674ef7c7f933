"""Choosing who writes a job's summary."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from remory.engine.protocol import Description
from remory.engine.served import EngineClient
from remory.errors import ConfigError, UnavailableError
from remory.settings import WorkerSettings
from remory.summary.actor import ActorSummariser
from remory.summary.checks import UnusableSummaryError
from remory.summary.endpoint import EndpointSummariser
from remory.summary.extractive import summarise_extractively
from remory.summary.task import SummaryTask
from worker.compaction.engine_calls import EncoderInput


class Summary(NamedTuple):
    text: str
    source: str | None
    fallback_reason: str | None = None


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
    summarise = _summariser(source, settings, engine, served, same_input)
    try:
        return Summary(summarise(task), source)
    except UnusableSummaryError as error:
        if not settings.summary_fallback:
            raise
        # Decoding is greedy, so a retry would give the same text, and the agent still needs room.
        return Summary(summarise_extractively(task), "extractive", str(error))
    except (ConfigError, UnavailableError) as error:
        if source != "endpoint" or not settings.summary_fallback_on_error:
            raise
        # Retries would take minutes, for which an agent may be waiting.
        return Summary(summarise_extractively(task), "extractive", str(error))


def choose_source(settings: WorkerSettings, served: Description) -> str:
    if settings.summary_source != "auto":
        return settings.summary_source
    if settings.summary_url:
        return "endpoint"
    return "actor" if served.actor_summarises else "extractive"


def _summariser(
    source: str,
    settings: WorkerSettings,
    engine: EngineClient,
    served: Description,
    same_input: EncoderInput | None,
) -> Callable[[SummaryTask], str]:
    if source == "endpoint":
        return EndpointSummariser(
            settings=settings,
            model=settings.summary_model or served.model.actor,
            context_tokens=settings.summary_context_tokens or served.context_limit,
            output_schema=served.summary_schema,
        )
    if source == "actor":
        return ActorSummariser(
            generate=partial(engine.generate, served.model.fingerprint),
            layout=served.model.layout,
            context_tokens=served.context_limit,
            max_tokens=settings.summary_max_tokens,
            suffix_ids=served.summary_suffix_ids,
            in_one_pass=same_input.summarise if same_input else None,
        )
    return summarise_extractively

"""Summaries for examples that bring none, from the service's own summarisers."""

from collections.abc import Callable
from pathlib import Path

from remory.errors import ConfigError
from remory.hashing import hash_json
from remory.model.actor import Actor
from remory.model.config import CheckpointConfig
from remory.model.tokens import Tokens
from remory.settings import WorkerSettings, load
from remory.summary.actor import ActorSummariser
from remory.summary.endpoint import EndpointSummariser
from remory.summary.extractive import summarise_extractively
from remory.summary.task import SummaryTask
from remory.training.options import SummarySource

Summariser = Callable[[SummaryTask], str]


def choose_summariser(source: SummarySource, actor: Actor, config: CheckpointConfig) -> Summariser:
    settings = load(WorkerSettings)
    if source == "actor":
        return ActorSummariser(
            generate=lambda ids, limit: actor.generate(Tokens(ids), limit, config.stop_ids),
            layout=config.layout,
            context_tokens=actor.context_limit,
            max_tokens=settings.summary_max_tokens,
            suffix_ids=config.summary.suffix_ids,
        )
    if source == "endpoint":
        if not settings.summary_url:
            raise ConfigError("--summary-source endpoint needs REMORY_SUMMARY_URL")
        return EndpointSummariser(
            settings=settings,
            model=settings.summary_model or config.target_model,
            context_tokens=settings.summary_context_tokens or actor.context_limit,
            output_schema=config.summary.output_schema,
        )
    return summarise_extractively


def remembered(summarise: Summariser, folder: Path) -> Summariser:
    """Return a summariser that keeps each summary in `folder`, for a resumed run to read back.

    A model's summaries are slow to write, and may not come out the same twice.
    """

    def summarise_once(task: SummaryTask) -> str:
        key = hash_json([task.prefix.ids, task.messages, task.previous, task.prompt])
        file = folder / f"{key}.txt"
        if not file.exists():
            folder.mkdir(exist_ok=True)
            partial_file = file.with_suffix(".partial")
            partial_file.write_bytes(summarise(task).encode())
            partial_file.replace(file)
        return file.read_bytes().decode()

    return summarise_once

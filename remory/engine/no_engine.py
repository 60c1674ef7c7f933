"""What a worker has in place of the engine, to make text-only memories: a tokenizer, no more."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from remory.context.render import Renderer
from remory.context.template_check import check_template
from remory.engine.checkpoint_names import choose_revision
from remory.engine.protocol import Description
from remory.engine.served import ServedModel
from remory.engine.small_files import find_folder, is_folder, read_config
from remory.engine.stand_in import STAND_IN_VERSION, StandInTokenizer
from remory.errors import ConfigError, InvalidInputError
from remory.hashing import hash_file, hash_json
from remory.settings import ModelSettings
from remory.store.records import ModelInfo

UNNAMED_ACTOR = "unnamed"
_ASSUMED_CONTEXT_TOKENS = 32_768
_VOCABULARY_FILES = ["tokenizer*", "*.model", "vocab.*"]
_TOKENIZER_FILES = [*_VOCABULARY_FILES, "config.json", "*.jinja", "merges.txt", "*_tokens*.json"]


class NoEngine:
    """An `EngineClient` that describes a model, and cannot run it."""

    def __init__(self, served: ServedModel) -> None:
        self._served = served

    @contextmanager
    def one_replica(self) -> Iterator["NoEngine"]:
        yield self

    def describe(self, timeout_s: float | None = None) -> Description:
        return self._served.description

    def served_model(self) -> ServedModel:
        return self._served

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError("this needs the engine, and the workers have REMORY_WITHOUT_ENGINE=true")

    generate = call = infer = _refuse


def load_without_weights(settings: ModelSettings) -> ServedModel:
    """Load the actor's tokenizer and chat template, or the stand-in if they cannot be had.

    Raises `ConfigError` for a template that cannot work.
    """
    name = settings.actor
    if not name:
        return with_stand_in(settings, "REMORY_ACTOR names no model")
    try:
        folder = find_folder(name, choose_revision(name, settings.actor_revision), _TOKENIZER_FILES)
        tokenizer = _load_tokenizer(folder)
    except ConfigError as error:
        return with_stand_in(settings, f"the tokenizer of {name} cannot be had ({error})")

    renderer = _checked_renderer(tokenizer, name)
    hashes = {path.name: hash_file(path) for path in _files_in(folder, _TOKENIZER_FILES)}
    description = _describe(
        settings,
        renderer,
        fingerprint=hash_json(hashes),
        # The hub's cache names each folder for its commit.
        revision=None if is_folder(name) else folder.name,
        config=read_config(folder),
    )
    return ServedModel(description, renderer, has_engine=False)


def with_stand_in(settings: ModelSettings, reason: str) -> ServedModel:
    renderer = Renderer(StandInTokenizer())
    fingerprint = hash_json(["stand-in", STAND_IN_VERSION])
    description = _describe(settings, renderer, fingerprint=fingerprint, revision=None, config={})
    return ServedModel(description, renderer, has_engine=False, why_estimated=reason)


def _load_tokenizer(folder: Path) -> Any:
    # Given only a config, Transformers would make a tokenizer with an empty vocabulary.
    if not _files_in(folder, _VOCABULARY_FILES):
        raise ConfigError("it has no tokenizer's files")
    # Transformers takes seconds to import, and the stand-in has no use for it.
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Damaged files and missing packages raise errors of every kind.
        raise ConfigError(f"Transformers cannot load it: {type(error).__name__}") from error


def _checked_renderer(tokenizer: Any, name: str) -> Renderer:
    try:
        renderer = Renderer(tokenizer)
        check_template(renderer)
    except InvalidInputError as error:
        # Not chained: the local stack reports the first error in a log, and this one has the fix.
        raise ConfigError(
            f"{name} cannot be used, since on a trial history {error}. Set REMORY_ACTOR to a "
            f"folder with another chat_template.jinja, or to `{UNNAMED_ACTOR}` to estimate tokens"
        ) from None
    return renderer


def _files_in(folder: Path, patterns: list[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def _describe(
    settings: ModelSettings,
    renderer: Renderer,
    *,
    fingerprint: str,
    revision: str | None,
    config: dict[str, Any],
) -> Description:
    # A model that also reads images keeps its language model's numbers apart.
    config = config.get("text_config") or config
    model = ModelInfo(
        fingerprint=fingerprint,
        actor=settings.actor or UNNAMED_ACTOR,
        actor_revision=revision,
        model_type=config.get("model_type") or "unknown",
        checkpoint=None,
        trained=False,
        width=config.get("hidden_size") or 0,
        dtype="float32",
        layout=renderer.derive_layout(),
    )
    stated_limit = config.get("max_position_embeddings")
    return Description(
        model=model,
        device="none",
        context_limit=settings.context_limit or stated_limit or _ASSUMED_CONTEXT_TOKENS,
        node_rows=0,
        actor_summarises=False,
        summary_prompt=None,
        summary_schema=None,
        summary_suffix_ids=None,
        tokenizer_files={},
    )

"""Deciding whether the upstream can be sent soft tokens."""

import base64
from typing import NamedTuple

import numpy as np

from remory.context.vllm import as_torch_file
from remory.engine.checkpoint_names import STARTER, checkpoint_location, choose_checkpoint
from remory.engine.small_files import find_folder, read_config
from remory.errors import ConfigError, UnavailableError
from remory.launch.models import ChosenModel
from remory.launch.probe import Probe, RefusedError
from remory.local.extras import missing_package
from remory.settings import GatewaySettings, ModelSettings, ServiceSettings, WorkerSettings, load
from remory.store.model_names import is_same_model

_MORE_ROWS = 8


class SoftTokens(NamedTuple):
    are_on: bool
    reason: str
    could_be_on: bool = False
    """Whether a checkpoint fits the model, and only the server or the install is in the way."""


class _Checkpoint(NamedTuple):
    name: str
    actor: str
    width: int


def decide_soft_tokens(
    probe: Probe, model: ChosenModel | None, settings: GatewaySettings
) -> SoftTokens:
    services = load(ServiceSettings)
    if settings.proxy_text_only:
        return SoftTokens(False, "REMORY_PROXY_TEXT_ONLY is true")
    if not services.soft_tokens:
        return SoftTokens(False, "REMORY_SOFT_TOKENS is false")
    # The endpoint's address may be yet to come, so the summaries' source is not checked here.
    if load(WorkerSettings, summary_source="auto").without_engine:
        return SoftTokens(False, "REMORY_WITHOUT_ENGINE is true")
    if model is None:
        return SoftTokens(False, "no model is chosen")

    wanted = load(ModelSettings)
    checkpoint_name = choose_checkpoint(wanted)
    if checkpoint_name is None:
        return SoftTokens(False, f"REMORY_CHECKPOINT names no checkpoint for {wanted.actor}")
    checkpoint = _read_checkpoint(checkpoint_name, wanted.checkpoint_revision)
    actor = wanted.actor or checkpoint.actor
    is_actor = any(is_same_model(name, actor) for name in (model.name, model.loaded_from))
    if not is_actor and model.name not in settings.upstream_actor_names:
        return SoftTokens(False, _why_no_checkpoint(model, checkpoint))

    # Configured services have their own engine.
    if not services.is_configured and missing_package("local"):
        return SoftTokens(False, "the engine needs remory-service[local]", could_be_on=True)
    problem = _why_no_embeddings(probe, model.name, checkpoint.width)
    if problem:
        reason = f"the upstream takes no prompt embeddings ({problem}); "
        return SoftTokens(False, f"{reason}vLLM needs --enable-prompt-embeds", could_be_on=True)
    return SoftTokens(True, f"the upstream takes those of the checkpoint {checkpoint.name}")


def _read_checkpoint(name: str, revision: str | None) -> _Checkpoint:
    """Read only the config, since the weights may take gigabytes and prove to be of no use."""
    try:
        folder = find_folder(checkpoint_location(name), revision, ["config.json"])
    except ConfigError as error:
        raise ConfigError(f"REMORY_CHECKPOINT names {name}, but {error}") from error
    config = read_config(folder)
    try:
        width = int(config["compressor"]["target_hidden_size"])
        return _Checkpoint(name, str(config["target_model"]), width)
    except (LookupError, TypeError, ValueError):
        raise ConfigError(f"REMORY_CHECKPOINT names {name}, which is no checkpoint") from None


def _why_no_checkpoint(model: ChosenModel, checkpoint: _Checkpoint) -> str:
    if checkpoint.name == STARTER:
        return f"REMORY_CHECKPOINT names no checkpoint for {model.name}"
    return (
        f"the checkpoint is for {checkpoint.actor}; "
        f"if {model.name} is that model, list it in REMORY_UPSTREAM_ACTOR_NAMES"
    )


def _why_no_embeddings(probe: Probe, model: str, width: int) -> str | None:
    """A success proves nothing, since some servers drop a part that they do not know.

    So two prompts are sent, and the server's count must grow by the rows that the second adds.
    """
    try:
        shorter = _count_prompt(probe, model, 1, width)
        longer = _count_prompt(probe, model, 1 + _MORE_ROWS, width)
    except (RefusedError, UnavailableError) as error:
        return str(error)
    return None if longer - shorter == _MORE_ROWS else "it ignores them"


def _count_prompt(probe: Probe, model: str, num_rows: int, width: int) -> int:
    rows = np.full((num_rows, width), 0.01, dtype=np.float32)
    part = {"type": "prompt_embeds", "data": base64.b64encode(as_torch_file(rows)).decode()}
    turn = {"role": "user", "content": [{"type": "text", "text": "Say OK."}, part]}
    completion = probe.complete(model, [turn], max_tokens=1)
    try:
        return int(completion["usage"]["prompt_tokens"])
    except (LookupError, TypeError, ValueError):
        raise RefusedError("its reply does not count the prompt") from None

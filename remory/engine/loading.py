"""From settings to a loaded actor and memory network."""

import base64
from pathlib import Path

import torch
from transformers import AutoTokenizer

from remory.context.render import Renderer
from remory.context.template_check import check_template
from remory.engine.checkpoint_names import checkpoint_location, choose_checkpoint, choose_revision
from remory.engine.protocol import Description
from remory.errors import ConfigError, InvalidInputError, ModelMismatchError
from remory.hashing import hash_json
from remory.model import loading
from remory.model.actor import Actor
from remory.model.architectures import AnyEncoder, make_encoder
from remory.model.checkpoint import Checkpoint, load_checkpoint
from remory.model.config import CheckpointConfig
from remory.model.loading import is_folder, locate
from remory.model.untrained import untrained_checkpoint
from remory.settings import DEFAULT_ACTOR, ModelSettings
from remory.store.records import ModelInfo


def load_encoder(
    settings: ModelSettings, *, for_speed: bool = False
) -> tuple[AnyEncoder, Description, Renderer]:
    """Load the actor and its checkpoint. An actor that has none gets an untrained network.

    `for_speed` computes in bfloat16 on a CPU that has it. The description names the same dtype and
    fingerprint on any CPU, so that replicas and stored sessions go on from each other's memories.
    """
    device = loading.choose_device(settings.device)
    stored_dtype = loading.choose_dtype(settings.dtype, device)
    dtype = loading.fastest_dtype(settings.dtype, device) if for_speed else stored_dtype

    # The network goes first, so that the actor's device map sees the memory that it leaves.
    checkpoint = None
    checkpoint_name = choose_checkpoint(settings)
    if checkpoint_name:
        location = checkpoint_location(checkpoint_name)
        checkpoint = load_checkpoint(
            location, settings.checkpoint_revision, device=device, dtype=dtype
        )
    name, revision = choose_actor(settings, checkpoint.config if checkpoint else None)
    actor, renderer, folder = load_actor(name, revision, settings, device, dtype)
    if checkpoint is None:
        checkpoint = untrained_checkpoint(actor, name, renderer.derive_layout(), device)

    # On a CPU a larger batch takes more memory and is no faster.
    blocks_per_batch = settings.blocks_per_batch or (2 if device.type == "cpu" else 8)
    encoder = make_encoder(actor, checkpoint, blocks_per_batch)

    dtype_name = str(stored_dtype).removeprefix("torch.")
    model = ModelInfo(
        fingerprint=_fingerprint(folder, checkpoint, dtype_name),
        actor=name,
        # The hub's cache names each folder for its commit.
        actor_revision=None if is_folder(name) else folder.name,
        model_type=actor.model.config.get_text_config(decoder=True).model_type,
        checkpoint=checkpoint_name,
        trained=checkpoint.trained,
        width=actor.width,
        dtype=dtype_name,
        layout=checkpoint.config.layout,
    )
    return encoder, _describe(model, encoder, device, folder), renderer


def choose_actor(
    settings: ModelSettings, config: CheckpointConfig | None
) -> tuple[str, str | None]:
    """Return the actor's name and revision.

    A checkpoint names its own actor, and another hub name is refused unless the settings allow it.
    A folder is accepted, since it can be checked by shape only.
    """
    if config is None:
        name = settings.actor or DEFAULT_ACTOR
        return name, choose_revision(name, settings.actor_revision)
    name = settings.actor or config.target_model
    if name.lower() == config.target_model.lower():
        return name, settings.actor_revision or config.target_revision
    if not is_folder(name) and not settings.allow_other_actor:
        raise ModelMismatchError(
            f"the checkpoint was trained for {config.target_model}, not {name}; "
            f"if that is a copy of the same model, set REMORY_ALLOW_OTHER_ACTOR=true"
        )
    return name, settings.actor_revision


def load_actor(
    name: str,
    revision: str | None,
    settings: ModelSettings,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Actor, Renderer, Path]:
    """Return the actor, a renderer for its chat template, and the folder of its files."""
    folder = locate(name, revision, loading.ACTOR_FILES)
    renderer = _load_renderer(folder)
    # Transformers wants a GPU's number as an integer, and "cpu" as a string.
    limits = settings.max_memory or {}
    max_memory = {int(key) if key.isdigit() else key: size for key, size in limits.items()}
    model = loading.load_model(
        folder,
        dtype=dtype,
        device_map=settings.device_map or str(device),
        max_memory=max_memory or None,
    )
    actor = Actor(model, chunk_tokens=settings.chunk_tokens, context_limit=settings.context_limit)
    return actor, renderer, folder


def _load_renderer(folder: Path) -> Renderer:
    files = loading.matching_files(folder, loading.TOKENIZER_FILES)
    if all(path.name == "config.json" for path in files):
        raise ConfigError(f"the actor in {folder} has no tokenizer")
    try:
        renderer = Renderer(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    except (OSError, ValueError) as error:
        raise ConfigError(f"the tokenizer in {folder} cannot be loaded: {error}") from error
    try:
        check_template(renderer)
    except InvalidInputError as error:
        raise ConfigError(
            f"{folder} cannot be used, since on a trial history {error}. "
            "Serve a copy of that folder with another chat_template.jinja"
        ) from error
    return renderer


def _fingerprint(actor_folder: Path, checkpoint: Checkpoint, dtype_name: str) -> str:
    """Hash everything that a memory depends on: weights, tokenizer, network and dtype."""
    weights_hash = loading.hash_files(actor_folder, loading.WEIGHT_FILES)
    tokenizer_hash = loading.hash_files(actor_folder, loading.TOKENIZER_FILES)
    return hash_json([weights_hash, tokenizer_hash, checkpoint.digest, dtype_name])


def _describe(
    model: ModelInfo, encoder: AnyEncoder, device: torch.device, actor_folder: Path
) -> Description:
    config = encoder.config
    tokenizer_files = {
        path.name: base64.b64encode(path.read_bytes()).decode()
        for path in loading.matching_files(actor_folder, loading.TOKENIZER_FILES)
    }
    suffix_ids = config.summary.suffix_ids
    return Description(
        model=model,
        device=str(device),
        context_limit=encoder.actor.context_limit,
        node_rows=config.node_rows,
        keeps_frontier=config.keeps_frontier,
        packs=config.variant == "packs",
        budget_share=config.budget_share,
        max_soft_tokens=config.memory_budget,
        actor_summarises=model.trained and not config.summary.extractive,
        summary_prompt=config.summary.prompt,
        summary_schema=config.summary.output_schema,
        summary_suffix_ids=list(suffix_ids) if suffix_ids else None,
        tokenizer_files=tokenizer_files,
    )

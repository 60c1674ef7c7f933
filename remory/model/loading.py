"""Finding a model's files, in a folder or on the hub, and loading the actor from them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from remory.errors import ConfigError, ModelMismatchError
from remory.hashing import hash_file, hash_json
from remory.model.actor import Actor
from remory.model.config import CheckpointConfig, NetworkConfig
from remory.model.taps import has_stream_mix

TOKENIZER_FILES = (
    "config.json",
    "tokenizer*",
    "*.jinja",
    "*.model",
    "vocab.*",
    "merges.txt",
    "*_tokens*.json",
)
WEIGHT_FILES = ("config.json", "*.safetensors")
ACTOR_FILES = (
    *TOKENIZER_FILES,
    *WEIGHT_FILES,
    "*.safetensors.index.json",
    "generation_config.json",
)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def locate(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Return the folder that holds a model's files.

    If `name` is not itself a folder, the hub's top-level files that match are downloaded once.
    """
    if is_folder(name):
        return Path(name).expanduser()
    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"
        )
    except Exception as error:  # The hub client's errors share no base class.
        wanted = f"{name!r} at revision {revision!r}" if revision else repr(name)
        raise ConfigError(
            f"{wanted} is not a folder, and the hub did not serve it: {error}"
        ) from error
    return Path(folder)


def matching_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(path for path in paths if path.is_file())


def hash_files(folder: Path, patterns: tuple[str, ...]) -> str:
    """Return one hash of the matching files' names and contents, wherever the folder lies."""
    paths = matching_files(folder, patterns)
    with ThreadPoolExecutor(max_workers=8) as pool:
        hashes = list(pool.map(hash_file, paths))
    return hash_json({path.name: digest for path, digest in zip(paths, hashes, strict=True)})


def choose_device(name: str) -> torch.device:
    """Return the named device, having tried it. "auto" is the first GPU, or else the CPU."""
    if name == "auto":
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:  # A torch built without CUDA asserts.
        raise ConfigError(f"the device {name!r} cannot be used: {error}") from error


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the named dtype. "auto" is float32 on a CPU, and bfloat16 elsewhere."""
    if name == "auto":
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    return _DTYPES[name]


def fastest_dtype(name: str, device: torch.device) -> torch.dtype:
    """Like `choose_dtype`, but "auto" is bfloat16 on a CPU that has instructions for it too."""
    if name == "auto" and device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"):
            return torch.bfloat16
    return choose_dtype(name, device)


def load_model(
    folder: Path,
    *,
    dtype: torch.dtype,
    device_map: str | dict[str, Any],
    max_memory: dict[int | str, str] | None = None,
) -> PreTrainedModel:
    """Load the actor's model. Only safetensors are read, and no code in the folder is run."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder model, and the actor must be a decoder")
        # GLM-5.3 exists in Transformers only together with its vision tower.
        is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        loader: Any = AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText
        model, report = loader.from_pretrained(
            folder,
            dtype=dtype,
            device_map=device_map,
            max_memory=max_memory,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"the actor in {folder} cannot be loaded: {error}") from error
    missing = sorted(report["missing_keys"])
    if missing:
        raise ConfigError(
            f"the actor in {folder} lacks {len(missing)} of its tensors, such as {missing[0]}"
        )
    return cast(PreTrainedModel, model)


def check_fit(config: CheckpointConfig, actor: Actor) -> None:
    """Raise `ModelMismatchError` unless the checkpoint's network can run on this actor."""
    problem = _why_it_does_not_fit(config, actor)
    if problem:
        raise ModelMismatchError(
            f"the checkpoint, made for {config.target_model}, does not fit the actor: {problem}"
        )


def _why_it_does_not_fit(config: CheckpointConfig, actor: Actor) -> str | None:
    if config.network.width != actor.width:
        return f"its width is {config.network.width} and the actor's is {actor.width}"

    if isinstance(config.network, NetworkConfig):
        deepest_tap = max(config.network.taps)
        # The last layer's output is never a tap, but what enters that layer can be.
        layers_needed = deepest_tap + (1 if config.tap_kind == "stream_mix" else 2)
        if layers_needed > actor.num_layers:
            return (
                f"its tap {deepest_tap} needs {layers_needed} layers "
                f"and the actor has {actor.num_layers}"
            )
    elif config.network.vocabulary_size != actor.vocabulary_size:
        return (
            f"its vocabulary has {config.network.vocabulary_size} tokens "
            f"and the actor's has {actor.vocabulary_size}"
        )
    if config.tap_kind == "stream_mix" and not has_stream_mix(actor.layers[0]):
        return "it reads hyper-connection streams and the actor has none"

    *envelopes, placeholder = astuple(config.layout)
    envelope_ids = [token for envelope in envelopes for token in envelope]
    largest_id = max([placeholder, *envelope_ids])
    if largest_id >= actor.vocabulary_size:
        return f"it uses token {largest_id} and the actor's vocabulary has {actor.vocabulary_size}"

    if config.block_tokens >= actor.context_limit:
        return (
            f"its blocks have {config.block_tokens} tokens "
            f"and the actor's context has {actor.context_limit}"
        )
    return None

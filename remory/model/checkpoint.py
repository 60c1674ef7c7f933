"""Reading and writing checkpoints in the released layout. Their hashes are verified on loading."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from remory.errors import ConfigError
from remory.hashing import hash_bytes, hash_file, hash_json
from remory.model.config import CheckpointConfig, NetworkConfig, PackerConfig, parse_config
from remory.model.loading import locate
from remory.model.network import MemoryNetwork
from remory.model.packing.network import PackingNetwork

Network = MemoryNetwork | PackingNetwork

_FILES = ("config.json", "manifest.json", "model.safetensors")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A memory network with its config."""

    config: CheckpointConfig
    network: Network
    digest: str
    """Identifies the config and the weights, wherever they were loaded from."""
    trained: bool = True
    raw_config: Mapping[str, Any] = field(default_factory=dict)


def load_checkpoint(
    name: str,
    revision: str | None = None,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Checkpoint:
    """Load from a folder or a hub name. Weights of any float type are converted to `dtype`."""
    folder = locate(name, revision, _FILES)
    for file in _FILES:
        if not (folder / file).is_file():
            raise ConfigError(f"the checkpoint {name!r} has no {file}")
    raw_config = _read_json(folder / "config.json")
    manifest = _read_json(folder / "manifest.json")
    weights = folder / "model.safetensors"
    hashes = {"config_sha256": hash_json(raw_config), "safetensors_sha256": hash_file(weights)}
    for key, actual in hashes.items():
        if manifest.get(key) != actual:
            raise ConfigError(
                f"the checkpoint {name!r} is damaged or was edited: its manifest gives {key} as "
                f"{manifest.get(key)}, but the file hashes to {actual}"
            )
    config = parse_config(raw_config)
    network = _load_network(weights, config.network, device, dtype)
    return Checkpoint(
        config=config, network=network, digest=hash_json(hashes), raw_config=raw_config
    )


def save_checkpoint(
    folder: Path, raw_config: Mapping[str, Any], weights: Mapping[str, torch.Tensor]
) -> None:
    """Write a checkpoint's three files into a folder that exists."""
    data = safetensors.torch.save(dict(weights))
    manifest = {
        "schema": "remory.inference.v1",
        "config_sha256": hash_json(raw_config),
        "safetensors_sha256": hash_bytes(data),
    }
    (folder / "model.safetensors").write_bytes(data)
    # The manifest goes last, so a folder that was left half written is refused.
    for name, value in (("config.json", raw_config), ("manifest.json", manifest)):
        (folder / name).write_text(json.dumps(value, indent=2) + "\n")


def build_network(config: NetworkConfig | PackerConfig) -> Network:
    return PackingNetwork(config) if isinstance(config, PackerConfig) else MemoryNetwork(config)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return value


def _load_network(
    path: Path, config: NetworkConfig | PackerConfig, device: torch.device | str, dtype: torch.dtype
) -> Network:
    with torch.device("meta"):
        network = build_network(config)
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            # One tensor at a time, so that 8 GB of float32 is never held beside its bfloat16 copy.
            state = {name: file.get_tensor(name).to(device, dtype) for name in names}
        network.load_state_dict(state, assign=True)
    except torch.OutOfMemoryError:
        # This is a RuntimeError too, but says nothing about the file.
        raise
    except (RuntimeError, SafetensorError) as error:
        raise ConfigError(
            f"{path} does not hold the network that config.json describes: {error}"
        ) from error
    return network.eval().requires_grad_(False)

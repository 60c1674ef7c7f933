"""A freshly initialised network, sized for an actor."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor, nn

from remory.envelopes import PromptLayout
from remory.hashing import hash_bytes, hash_json
from remory.model.actor import Actor
from remory.model.checkpoint import Checkpoint, Network
from remory.model.config import (
    PACKS_ARCHITECTURE,
    Q2_ARCHITECTURE,
    CheckpointConfig,
    NetworkConfig,
    PackerConfig,
    parse_config,
)
from remory.model.layers import GroupedConvolution
from remory.model.network import MemoryNetwork
from remory.model.packing.network import PackingNetwork
from remory.model.tokens import Tokens

# How far a new network moves its picked embeddings, as a share of their size.
_FIRST_CHANGE = 0.2
_LONGEST_SPAN = 64
# Packed rows are never merged, so a node is only the unit in which they are counted.
_PACKED_NODE_ROWS = 8
_MOST_PACKED_ROWS = 512
_VALUE_WORTH = 0.1
_RECENT_WORTH = 0.4


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The choices about a new network that do not follow from its actor."""

    architecture: Literal["packs", "picks", "q1", "q2"] = "q1"
    ratio: int = 16
    num_layers: int = 3
    block_tokens: int = 1024
    writer_width: int = 256


def sized_config(
    actor: Actor, name: str, revision: str | None, layout: PromptLayout, shape: Shape
) -> dict[str, Any]:
    """Return the `config.json` of a network that suits this actor, in the released layout."""
    if shape.architecture == "packs":
        compressor = _packer_sizes(actor, shape)
        block_tokens = _PACKED_NODE_ROWS * shape.ratio
        memory_budget = _MOST_PACKED_ROWS
    else:
        # A block leaves room for the prefix even in a very short context.
        node_rows = min(shape.block_tokens, actor.context_limit // 2) // shape.ratio
        compressor = _network_sizes(actor, shape, node_rows)
        block_tokens = node_rows * shape.ratio
        memory_budget = 4096
    return {
        "target_model": name,
        "target_revision": revision,
        "compressor": compressor,
        "residual": {
            "block_tokens": block_tokens,
            "memory_budget": memory_budget,
            "compression_ratio": shape.ratio,
        },
        "summary_contract": {
            "student_summary_before_ids": list(layout.summary_before),
            "student_summary_after_ids": list(layout.summary_after),
            "student_memory_before_ids": list(layout.memory_before),
            "student_memory_after_ids": list(layout.memory_after),
            "end_token_id": layout.placeholder,
        },
    }


def _packer_sizes(actor: Actor, shape: Shape) -> dict[str, Any]:
    return {
        "architecture": PACKS_ARCHITECTURE,
        "target_hidden_size": actor.width,
        "vocab_size": actor.vocabulary_size,
        "compression_ratio": shape.ratio,
        "hidden_size": shape.writer_width,
        "intermediate_size": 2 * shape.writer_width,
        "num_hidden_layers": shape.num_layers,
        "scorer_size": 64,
        "value_worth": _VALUE_WORTH,
        "recent_worth": _RECENT_WORTH,
    }


def _network_sizes(actor: Actor, shape: Shape, node_rows: int) -> dict[str, Any]:
    deepest_tap = max(0, actor.num_layers * 2 // 3 - 1)
    num_heads = max(4, actor.width // 512 * 4)
    compressor: dict[str, Any] = {
        "hidden_size": actor.width,
        "target_hidden_size": actor.width,
        "intermediate_size": actor.width,
        "num_hidden_layers": shape.num_layers,
        "layer_types": ["sliding_attention"] * (shape.num_layers - 1) + ["full_attention"],
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_heads // 2,
        "head_dim": 64,
        "target_layer_ids": sorted({deepest_tap * step // 3 for step in range(4)}),
        "compression_ratio": shape.ratio,
        "local_window": 2048,
        "max_depth": 8,
    }
    if shape.architecture == "q2":
        compressor["architecture"] = Q2_ARCHITECTURE
        group_size = next(size for size in (16, 8, 4, 2, 1) if actor.width % size == 0)
        compressor["dflash2"] = {
            "block_size": 8,
            "conv_kernel_size": 2,
            "conv_group_size": group_size,
        }
    if shape.architecture == "picks":
        compressor["picker"] = {
            "hidden_size": 64,
            "kernel_size": 9,
            "span": max(1, min(_LONGEST_SPAN, node_rows // 2)),
            "recent_rows": 0,
            "whole_spans": True,
        }
    return compressor


def untrained_checkpoint(
    actor: Actor, actor_name: str, layout: PromptLayout, device: torch.device
) -> Checkpoint:
    """Make a random network. It is seeded, so every replica and restart has the same weights."""
    raw_config = sized_config(actor, actor_name, None, layout, Shape())
    config = parse_config(raw_config)
    network = new_network(config, actor)
    weights_hash = hash_bytes(safetensors.torch.save(network.state_dict()))
    return Checkpoint(
        config=config,
        network=network.to(device, actor.dtype).eval().requires_grad_(False),
        digest=hash_json([raw_config | {"target_model": None}, weights_hash]),
        trained=False,
    )


@torch.no_grad()
def new_network(config: CheckpointConfig, actor: Actor, kinds: Tensor | None = None) -> Network:
    """Return a network with its initial weights, which depend on the config's seed and the actor.

    One that packs needs the `kinds` of the vocabulary's tokens.
    """
    if isinstance(config.network, NetworkConfig):
        return _new_memory_network(config.network, actor, config.layout, config.seed)
    assert kinds is not None
    return _new_packing_network(config.network, actor, kinds, config.seed)


def as_before_training(checkpoint: Checkpoint, actor: Actor) -> Checkpoint:
    """Return a checkpoint that chooses as this one does, but writes with its initial weights."""
    trained = checkpoint.network
    if isinstance(trained, PackingNetwork):
        network = new_network(checkpoint.config, actor, trained.kinds)
        choosing: tuple[str, ...] = ("scorer.",)
    else:
        network = new_network(checkpoint.config, actor)
        choosing = "picker.fc.", "picker.context.", "picker.score.", "picker.recency"
    kept = {name: each for name, each in trained.state_dict().items() if name.startswith(choosing)}
    network.load_state_dict(kept, strict=False)
    network = network.to(next(trained.parameters())).eval().requires_grad_(False)
    return replace(checkpoint, network=network, trained=False)


def _new_packing_network(
    config: PackerConfig, actor: Actor, kinds: Tensor, seed: int
) -> PackingNetwork:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = PackingNetwork(config)
    embeddings = actor.sample_embeddings()
    mean = embeddings.mean(dim=0)
    # These are rounded as a checkpoint will round them, since training cannot correct for that.
    network.embedding_mean.copy_(mean.bfloat16())
    network.embedding_deviation.copy_((embeddings - mean).std().bfloat16())
    network.kinds.copy_(kinds)
    return network


def _new_memory_network(
    config: NetworkConfig, actor: Actor, layout: PromptLayout, seed: int
) -> MemoryNetwork:
    network = MemoryNetwork(config)
    generator = torch.Generator().manual_seed(seed)
    network.mask_embedding.normal_(std=0.02, generator=generator)
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.Conv1d):
            module.weight.normal_(std=0.02, generator=generator)
            if module.bias is not None:
                module.bias.zero_()
        elif isinstance(module, nn.Embedding):
            module.weight.zero_()
    # Each convolution starts as the identity.
    for module in network.modules():
        if isinstance(module, GroupedConvolution):
            module.base_kernel[:, 0] = 1
            module.kernel_projection.weight.zero_()
    if network.picker:
        network.norm.weight.fill_(_FIRST_CHANGE)
        network.picker.filler.copy_(actor.embed(Tokens(layout.memory_before[-1:]))[0])
    # A sum's last digits vary with the thread count, and the weights' hash must not.
    embedding_rms = float(actor.sample_embeddings().square().mean().sqrt())
    network.output_embedding_rms.fill_(float(f"{embedding_rms:.3g}"))
    return network

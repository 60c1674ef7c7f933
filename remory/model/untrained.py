"""A freshly initialised network, sized for an actor that has no checkpoint."""

from dataclasses import asdict

import safetensors.torch
import torch
from torch import nn

from remory.hashing import hash_bytes, hash_json
from remory.layout import PromptLayout
from remory.model.actor import Actor
from remory.model.checkpoint import Checkpoint
from remory.model.config import CheckpointConfig, NetworkConfig, SummaryContract
from remory.model.network import MemoryNetwork

_SEED = 0
_RATIO = 16


def untrained_checkpoint(actor: Actor, actor_name: str, layout: PromptLayout, device: torch.device) -> Checkpoint:
    """Seeded, so that every replica and every restart serves the same weights."""
    deepest_tap = max(0, actor.num_layers * 2 // 3 - 1)
    network_config = NetworkConfig(
        width=actor.width,
        mlp_width=actor.width,
        num_layers=3,
        num_heads=4,
        num_kv_heads=2,
        head_size=64,
        taps=tuple(sorted({deepest_tap * step // 3 for step in range(4)})),
        ratio=_RATIO,
        local_window=2048,
        max_depth=8,
        convolution=None,
        rounded_rope=True,
    )
    config = CheckpointConfig(
        variant="Q1",
        target_model=actor_name,
        target_revision=None,
        network=network_config,
        tap_kind="layer_output",
        # A block leaves room for the prefix even in a very short context.
        block_tokens=min(1024, actor.context_limit // 2 // _RATIO * _RATIO),
        memory_budget=4096,
        layout=layout,
        stop_ids=(layout.placeholder,),
        summary=SummaryContract(),
    )
    network = _initialise(MemoryNetwork(network_config), actor.embedding_rms())
    weights = hash_bytes(safetensors.torch.save(network.state_dict()))
    return Checkpoint(
        config=config,
        network=network.to(device, actor.dtype).eval().requires_grad_(False),
        digest=hash_json([asdict(network_config), config.block_tokens, asdict(layout), weights]),
        trained=False,
    )


@torch.no_grad()
def _initialise(network: MemoryNetwork, embedding_rms: float) -> MemoryNetwork:
    generator = torch.Generator().manual_seed(_SEED)
    network.mask_embedding.normal_(std=0.02, generator=generator)
    for module in network.modules():
        if isinstance(module, nn.Linear):
            module.weight.normal_(std=0.02, generator=generator)
        elif isinstance(module, nn.Embedding):
            module.weight.zero_()
    # A sum's last digits vary with the thread count, and the weights' hash must not.
    network.output_embedding_rms.fill_(float(f"{embedding_rms:.3g}"))
    return network

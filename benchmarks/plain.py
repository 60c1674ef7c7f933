"""The baselines: the specification as it reads, on a stock Transformers model."""

from typing import Any

import torch
from torch import Tensor

from remory.model.encoder import Encoder


@torch.inference_mode()
def compact_plainly(
    model: Any, encoder: Encoder, prefix: list[int], history: list[int], request: list[int], summary_tokens: int
) -> tuple[list[int], Tensor]:
    """Only the network and its configuration come from `encoder`. The feature passes are spared their logits."""
    network, config = encoder.network, encoder.config
    prompt = torch.tensor([prefix + history + request], device=model.device)
    written = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=summary_tokens, do_sample=False
    )
    summary = written[0, prompt.shape[1] :].tolist()

    def read(ids: list[int]) -> Any:
        return model.model(torch.tensor([ids], device=model.device), output_hidden_states=True, use_cache=False)

    states = read(prefix + history).hidden_states
    layers = [*(tap + 1 for tap in config.network.taps), *([0] if network.picker else [])]
    features = torch.cat([states[layer][0, len(prefix) :] for layer in layers], dim=-1)
    opening = [*prefix, *config.layout.summary_before]
    final = read([*opening, *summary, *config.layout.summary_after]).last_hidden_state
    summary_states = final[0, len(opening) : len(opening) + len(summary)]
    nodes = [
        network([network.project(block)], config.block_tokens, network.read_summary(summary_states), [0])[0]
        for block in features.split(config.block_tokens)
    ]
    return summary, torch.cat(nodes)


@torch.inference_mode()
def read_to_layer(model: Any, ids: list[int], last_layer: int) -> None:
    """One pass, with no cache, no chunks and nothing kept."""
    decoder, layers = model.model, model.model.layers
    decoder.layers = layers[: last_layer + 1]
    try:
        decoder(torch.tensor([ids], device=model.device), use_cache=False)
    finally:
        decoder.layers = layers
